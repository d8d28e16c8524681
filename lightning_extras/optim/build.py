"""Build torch optimizers from specs, and print what each one trains."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import clear_gradients_directly
from lightning_extras._compat.trackers import let_mlflow_take_nested_names
from lightning_extras.config.errors import shown
from lightning_extras.config.other_tools import advice_on_spelling
from lightning_extras.config.patterns import Names, clean_name, parameter_names
from lightning_extras.config.specs import describe, is_labelled, read_config
from lightning_extras.config.values import checked_copy
from lightning_extras.optim.factories import TORCH_CLASSES, construct, is_built
from lightning_extras.optim.fusing import fuse_where_safe
from lightning_extras.optim.groups import PlannedGroup, assign_parameters, expect_frozen, plan_groups
from lightning_extras.optim.inspection import listed_params, wrapped_by
from lightning_extras.optim.selection import name_some
from lightning_extras.optim.setups import AnyOptimizerConfig, OptimizerSetup, read_optimizer
from lightning_extras.schedules.driver import ScheduleDriver
from lightning_extras.schedules.group_values import Group, numbers_in
from lightning_extras.schedules.rates import Schedule


def build_optimizer(
    model_or_params: nn.Module | Iterable[Tensor | tuple[str, Tensor] | Group],
    spec: AnyOptimizerConfig,
    *,
    trainable_only: bool = True,
    **options: Any,
) -> Optimizer:
    """Return the torch optimizer that `spec` names, with torch's defaults, and fused where that is safe.

    Args:
        model_or_params: A module, its parameters (named or not), or torch's parameter groups. Patterns need names.
        spec: A name, mapping, class or factory.
        trainable_only: Leave out frozen parameters.
        **options: Fields and options, which win over the spec's.

    Example:
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> optimizer = lx.build_optimizer(nn.Linear(2, 1), "RMSProp", lr=1e-3)
        >>> type(optimizer)
        <class 'torch.optim.rmsprop.RMSprop'>
    """
    config = read_config("optimizer", spec, "optimizer")
    if is_labelled(config) and any(isinstance(item, dict) for item in config.values()):
        labelled = f"{shown(list(config))} has no 'name'. For labelled ones, use lx.MultiOptim.from_config."
        raise ValueError(f"optimizer: {advice_on_spelling('optimizer', config) or labelled}")
    setup = read_optimizer(config, "optimizer", options)
    if setup.schedule is not None:
        raise ValueError(
            f"optimizer.scheduler: build_optimizer returns no scheduler, so {describe(setup.schedule.spec)!r} would "
            "be lost. Use lx.MultiOptim.from_config or lx.OptimizerMixin."
        )
    if setup.value_curves:
        raise ValueError(
            f"optimizer.schedules: build_optimizer returns no scheduler, so that of {setup.value_curves[0].key!r} "
            "would be lost. Use lx.MultiOptim.from_config or lx.OptimizerMixin."
        )
    names: Names
    model = None
    if isinstance(model_or_params, nn.Module):
        model, names = model_or_params, parameter_names(model_or_params)
    elif isinstance(model_or_params, Tensor):
        raise ValueError("optimizer: got one tensor for the parameters. Put it in a list.")
    else:
        items: list[Any] = list(model_or_params)
        if any(isinstance(item, Mapping) for item in items):
            return _from_groups(setup, items, trainable_only)
        names = _names_of(items)
    selections = [setup.selection, *(group.selection for group in setup.groups.values())]
    has_patterns = any(one.params or one.exclude for one in selections) or isinstance(setup.no_decay, list)
    if has_patterns and not all(names.values()):
        raise ValueError("optimizer: patterns need the parameters' names. Pass the model, or its named_parameters().")
    params = setup.selection.choose(names, "optimizer")
    if not _included(params, trainable_only):
        raise ValueError("optimizer: there is no trainable parameter. Unfreeze some, or pass trainable_only=False.")
    return _from_plan(setup, plan_groups("", setup, params, names, model), names, trainable_only)


def build_drivers(
    model: nn.Module, setups: Mapping[str, OptimizerSetup], trainable_only: bool
) -> dict[str, ScheduleDriver]:
    """Build each optimizer of a config with its schedules, which the caller must `start`. Return them by label."""
    names = parameter_names(model)
    if not _included(names, trainable_only):
        raise ValueError(
            f"optimizer: {type(model).__name__} has no trainable parameter. "
            "Unfreeze some, or call configure_model() first if that builds them."
        )
    drivers = {}
    for label, params in assign_parameters(setups, names).items():
        setup, schedule = setups[label], setups[label].schedule
        plan = plan_groups(label, setup, params, names, model)
        optimizer = _from_plan(setup, plan, names, trainable_only)
        drivers[label] = ScheduleDriver(
            optimizer,
            None if schedule is None else Schedule(optimizer, schedule),
            on_epoch=schedule is not None and schedule.on_epoch,
            monitor=None if schedule is None else schedule.monitor,
            curves=setup.value_curves,
        )
        if trainable_only:
            drivers[label].frozen_params = expect_frozen(optimizer, plan)
    return drivers


def _included(params: Iterable[nn.Parameter], trainable_only: bool) -> list[nn.Parameter]:
    return [param for param in params if param.requires_grad or not trainable_only]


def _from_plan(setup: OptimizerSetup, plan: list[PlannedGroup], names: Names, trainable_only: bool) -> Optimizer:
    """Build the optimizer with those of the planned groups that have anything to train."""
    spec = setup.spec
    if is_built(spec):
        return cast(Optimizer, spec.target)
    let_mlflow_take_nested_names()  # one group's name may be the start of another's
    params = [param for planned in plan for param in planned.params]
    if spec.target is torch.optim.Muon and (others := [p for p in params if p.requires_grad and p.ndim != 2]):
        raise spec.error(
            f"muon trains only matrices, not {name_some(others, names)}. "
            "Give it `params` and `ndim: 2`, and add an optimizer such as adamw for the rest."
        )
    groups = [{"params": _included(item.params, trainable_only), "name": item.name, **item.settings} for item in plan]
    # If all its parameters are frozen, the optimizer keeps one empty group, since they may join later.
    groups = [group for group in groups if group["params"]] or groups[:1]
    if [group["name"] for group in groups] == ["default"]:
        del groups[0]["name"]
    optimizer = _construct(setup, groups)
    if setup.no_decay and not _has_weight_decay(optimizer):
        raise ValueError(f"{spec.config_path}.no_decay: {describe(spec)} has no weight decay. Remove `no_decay`.")
    return optimizer


def _has_weight_decay(optimizer: Optimizer) -> bool:
    """Look into a wrapper too, such as SAM or ZeRO, whose own defaults are only the options that it was given."""
    return any("weight_decay" in item.defaults for item in (optimizer, *wrapped_by(optimizer)))


def _names_of(items: list[Any]) -> Names:
    names: dict[nn.Parameter, list[str]] = {}
    for item in items:
        param = item[-1] if isinstance(item, tuple) else item
        if not isinstance(param, Tensor):
            raise ValueError(f"optimizer: got a {type(param).__name__} among the parameters. Pass a module or tensors.")
        aliases = names.setdefault(cast(nn.Parameter, param), [])
        if isinstance(item, tuple):
            aliases.extend(map(clean_name, item[:-1]))
    return names


def _from_groups(setup: OptimizerSetup, given: list[Group], trainable_only: bool) -> Optimizer:
    if setup.spec.fields:
        raise ValueError(f"optimizer.{min(setup.spec.fields)}: the parameters are in groups already. Pass the model.")
    groups = []
    for group in map(dict, given):
        params = _included(_names_of(listed_params(group)), trainable_only)
        groups.append(checked_copy(group | {"params": None}, "optimizer") | {"params": params})
    return _construct(setup, groups)


def _construct(setup: OptimizerSetup, groups: list[Group]) -> Optimizer:
    """Construct the optimizer with its clipping, and fuse it where that is safe."""
    given = [setup.spec.options, *map(dict, groups)]  # torch adds its defaults to the groups
    optimizer = construct(setup.spec, groups)
    if setup.spec.target in TORCH_CLASSES.values():
        clear_gradients_directly(optimizer)
    if setup.clipping:
        setup.clipping.install(optimizer)
    if isinstance(setup.spec.target, type):  # a partial or another factory may have chosen the kernel
        fuse_where_safe(optimizer, given)
    return optimizer


_COLUMNS = ("group", "optimizer", "tensors", "parameters", "lr", "weight_decay", "schedule")


def format_plan(drivers: Mapping[str, ScheduleDriver], setups: Mapping[str, OptimizerSetup], model: nn.Module) -> str:
    """Return a row for each group, and one for the frozen parameters. A column that is rare shows only if it's used."""
    rows: list[dict[str, str]] = []
    for label, driver in drivers.items():
        setup = setups[label]
        for group in driver.optimizer.param_groups:
            row = {"group": group.get("name", label or "default"), "optimizer": type(driver.optimizer).__name__}
            row |= _counts(group["params"])
            row |= {key: f"{float(group[key]):g}" for key in ("lr", "weight_decay") if group.get(key) is not None}
            if setup.schedule:
                row["schedule"] = _describe(setup.schedule.summary())
            if setup.clipping:
                row["clipping"] = f"{setup.clipping.field} {setup.clipping.limit:g}"
            if curves := [curve for curve in setup.value_curves if numbers_in(group)[curve.key]]:
                row["schedules"] = "; ".join(f"{curve.key}: {_describe(curve.summary())}" for curve in curves)
            rows.append(row)
    if frozen := [param for param in model.parameters() if not param.requires_grad]:
        rows.append({"group": "(frozen)", **_counts(frozen)})
    columns = [*_COLUMNS, *(key for key in ("clipping", "schedules") if any(key in row for row in rows))]
    table = [columns, *([row.get(key, "-") for key in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _describe(summary: dict[str, Any]) -> str:
    name, interval = summary.pop("name"), summary.pop("interval", None)
    return ", ".join([f"{name} per {interval}" if interval else name, *(f"{key} {summary[key]}" for key in summary)])


def _counts(params: list[nn.Parameter]) -> dict[str, str]:
    lazy = any(map(nn.parameter.is_lazy, params))
    return {"tensors": str(len(params)), "parameters": "?" if lazy else f"{sum(param.numel() for param in params):,}"}
