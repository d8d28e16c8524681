"""Which optimizer, and which of its groups, each parameter belongs to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import split_added_groups
from lightning_extras.config.patterns import Names
from lightning_extras.config.specs import ResolvedSpec, describe
from lightning_extras.optim.factories import construct, is_built
from lightning_extras.optim.inspection import listed_params, parameters_of
from lightning_extras.optim.layer_decay import Depth
from lightning_extras.optim.selection import Selection, name_some, without_decay
from lightning_extras.optim.setups import GroupSetup, OptimizerSetup
from lightning_extras.schedules.group_values import Group


@dataclass
class PlannedGroup:
    """A parameter group before it is built. It has the frozen parameters too, which get its settings if they join."""

    name: str
    settings: dict[str, Any]
    params: list[nn.Parameter] = field(default_factory=list)


def assign_parameters(setups: Mapping[str, OptimizerSetup], names: Names) -> dict[str, list[nn.Parameter]]:
    """Return each optimizer's parameters by label. Each trainable parameter must have exactly one optimizer."""
    owners: dict[Tensor, str] = {}
    assigned: dict[str, list[nn.Parameter]] = {label: [] for label in setups}
    rest = None
    for label, setup in setups.items():
        if is_built(setup.spec):
            held = set(parameters_of(setup.spec.target))
            wanted = [param for param in names if param in held]
        elif not setup.selection.is_given:
            rest = label
            continue
        else:
            wanted = setup.selection.choose(names, setup.spec.config_path)
        if twice := [param for param in wanted if param in owners and param.requires_grad]:
            raise ValueError(
                f"{setup.spec.config_path}.params: {name_some(twice, names)} would also be trained by "
                f"{owners[twice[0]]!r}. Narrow the patterns, or drop one `params`, so that it takes the rest."
            )
        assigned[label] = [param for param in wanted if param not in owners]
        owners.update(dict.fromkeys(assigned[label], label))
    left = [param for param in names if param not in owners]
    if rest is not None:
        if not left:
            raise setups[rest].spec.error("no parameter is left for it. Remove it, or leave it some.")
        assigned[rest] = left
    elif untrained := [param for param in left if param.requires_grad]:
        raise ValueError(
            f"optimizer: no optimizer's `params` match {name_some(untrained, names)}. Add a pattern, add an "
            "optimizer without `params` to take the rest, or freeze them with requires_grad_(False)."
        )
    return assigned


def plan_groups(
    label: str, setup: OptimizerSetup, params: list[nn.Parameter], names: Names, model: nn.Module | None
) -> list[PlannedGroup]:
    """Split an optimizer's parameters by `groups`, `layer_decay` and `no_decay`.

    Those in no labelled group come first, and within each the layers run from the head down.
    """
    config_path = setup.spec.config_path
    own = {param: names[param] for param in params}
    group_of = _labelled_groups(setup, own)
    depths = setup.layer_decay.depths(model, params, config_path) if setup.layer_decay else {}
    no_decay = without_decay(setup.no_decay, own, model, f"{config_path}.no_decay")
    members: dict[tuple[int, Depth, bool], list[nn.Parameter]] = {}
    for param in params:
        members.setdefault((group_of.get(param, 0), depths.get(param, Depth()), param in no_decay), []).append(param)

    groups = [("", GroupSetup(Selection(), {})), *setup.groups.items()]
    rate = cache(partial(_rate_to_scale, setup.spec, params))
    plan = []
    for (index, depth, is_spared), chosen in sorted(members.items(), key=lambda item: item[0]):
        key, group = groups[index]
        settings = group.settings | ({"weight_decay": 0.0} if is_spared else {})
        if group.lr_scale is not None:
            settings["lr"] = rate() * group.lr_scale
        if setup.layer_decay and depth.steps:
            settings["lr"] = (settings["lr"] if "lr" in settings else rate()) * setup.layer_decay.factor**depth.steps
        parts = ["/".join(filter(None, (label, key))) or "default", depth.name, "no_decay" if is_spared else ""]
        plan.append(PlannedGroup("/".join(filter(None, parts)), settings, chosen))
    return plan


def _labelled_groups(setup: OptimizerSetup, own: Names) -> dict[Tensor, int]:
    """Return for each parameter in a labelled group the number of that group, from 1."""
    labels = ["", *setup.groups]
    group_of: dict[Tensor, int] = {}
    for index, (label, group) in enumerate(setup.groups.items(), 1):
        config_path = f"{setup.spec.config_path}.groups.{label}"
        matched = group.selection.choose(own, config_path)
        if twice := [param for param in matched if param in group_of]:
            raise ValueError(
                f"{config_path}.params: {name_some(twice, own)} would also be in the group "
                f"{labels[group_of[twice[0]]]!r}. Narrow the patterns."
            )
        group_of.update(dict.fromkeys(matched, index))
    return group_of


def _rate_to_scale(spec: ResolvedSpec, params: list[nn.Parameter]) -> Any:
    """Return the rate that the optimizer gives to a group without one."""
    options = spec.options if "lr" in spec.options else construct(spec, [{"params": params}]).param_groups[0]
    if (rate := options.get("lr")) is None:
        raise spec.error(f"{describe(spec)} has no rate for lr_scale or layer_decay to multiply. Give it an `lr`.")
    return rate


def expect_frozen(optimizer: Optimizer, plan: list[PlannedGroup]) -> list[Tensor]:
    """Return the plan's frozen parameters, and have `add_param_group` give them their planned settings later."""
    frozen: dict[Tensor, PlannedGroup] = {p: group for group in plan for p in group.params if not p.requires_grad}
    if frozen:
        split_added_groups(optimizer, partial(_split_by_plan, optimizer, frozen))
    return list(frozen)


def _split_by_plan(optimizer: Optimizer, plan: Mapping[Tensor, PlannedGroup], group: Group) -> list[Group]:
    """Split a group that is added in mid-run by the groups planned for its parameters. Its own settings win."""
    prefix = group.get("name", f"added{len(optimizer.param_groups)}")
    parts: dict[str, Group] = {}
    for param in listed_params(group):
        planned = plan.get(param, PlannedGroup("", {}))
        name = f"{prefix}/{planned.name}".strip("/")
        part = parts.setdefault(name, {**planned.settings, **group, "name": name, "params": []})
        part["params"].append(param)
    return list(parts.values())
