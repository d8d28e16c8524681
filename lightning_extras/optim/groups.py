"""Which optimizer, and which of its groups, each parameter belongs to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat.optimizers import split_added_groups
from lightning_extras.config.errors import list_some
from lightning_extras.config.patterns import Names, select
from lightning_extras.optim.group_values import Group
from lightning_extras.optim.inspection import listed_params, parameters_of
from lightning_extras.optim.setups import OptimizerSetup, is_built


@dataclass
class PlannedGroup:
    """A parameter group before it is built. It has the frozen parameters too, which get its settings if they join."""

    name: str
    settings: dict[str, Any]
    params: list[nn.Parameter] = field(default_factory=list)


def name_some(params: Iterable[nn.Parameter], names: Names) -> str:
    """Name the first few parameters, for a message."""
    return list_some([repr(names[param][0]) if names[param] else f"shape {tuple(param.shape)}" for param in params])


def assign_parameters(setups: Mapping[str, OptimizerSetup], names: Names) -> dict[str, list[nn.Parameter]]:
    """Return each optimizer's parameters by label. Each trainable parameter must have exactly one optimizer."""
    owners: dict[Tensor, str] = {}
    assigned: dict[str, list[nn.Parameter]] = {label: [] for label in setups}
    rest = None
    for label, setup in setups.items():
        if is_built(setup.spec):
            held = set(parameters_of(setup.spec.target))
            wanted = [param for param in names if param in held]
        elif setup.params is None:
            rest = label
            continue
        else:
            wanted = select(names, setup.params, f"{setup.spec.config_path}.params")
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


def plan_groups(label: str, setup: OptimizerSetup, params: list[nn.Parameter], names: Names) -> list[PlannedGroup]:
    """Split an optimizer's parameters by `groups` and `no_decay`. Those in no labelled group come first."""
    config_path = setup.spec.config_path
    own = {param: names[param] for param in params}
    group_of: dict[Tensor, str] = {}
    for group, (patterns, _) in setup.groups.items():
        matched = select(own, patterns, f"{config_path}.groups.{group}.params")
        if twice := [param for param in matched if param in group_of]:
            raise ValueError(
                f"{config_path}.groups.{group}.params: {name_some(twice, names)} would also be in the group "
                f"{group_of[twice[0]]!r}. Narrow the patterns."
            )
        group_of.update(dict.fromkeys(matched, group))

    plan: dict[tuple[str | None, bool], PlannedGroup] = {}
    for key in (None, *setup.groups):
        name = "/".join(part for part in (label, key) if part) or "default"
        settings = {} if key is None else setup.groups[key][1]
        plan[key, False] = PlannedGroup(name, settings)
        plan[key, True] = PlannedGroup(f"{name}/no_decay", settings | {"weight_decay": 0.0})
    no_decay = _without_decay(setup, own)
    for param in params:
        plan[group_of.get(param), param in no_decay].params.append(param)
    return [planned for planned in plan.values() if planned.params]


def _without_decay(setup: OptimizerSetup, own: Names) -> set[Tensor]:
    config_path = f"{setup.spec.config_path}.no_decay"
    if not isinstance(setup.no_decay, bool):
        return set(select(own, setup.no_decay, config_path))
    if not setup.no_decay:
        return set()
    if lazy := [param for param in own if nn.parameter.is_lazy(param)]:
        raise ValueError(
            f"{config_path}: {name_some(lazy, own)} have no shape yet. Run one batch first, or use patterns."
        )
    return {param for param, aliases in own.items() if param.ndim < 2 or any(map(_is_bias, aliases))}


def _is_bias(name: str) -> bool:
    return name.rpartition(".")[2] in ("bias", "bias_k", "bias_v")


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
