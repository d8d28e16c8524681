"""Reading and checking optimizer specs, which needs no model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.nests import to_builtins
from lightning_extras.config import specs
from lightning_extras.config.errors import shown
from lightning_extras.config.other_tools import explaining_spellings
from lightning_extras.config.specs import ResolvedSpec, describe
from lightning_extras.config.types import OPTIMIZER_ONLY, OptimizerSpec, not_in_a_group
from lightning_extras.config.values import number, read_numbers
from lightning_extras.optim.factories import TORCH_CLASSES, checked, dummy_optimizer, is_built
from lightning_extras.optim.layer_decay import LayerDecay
from lightning_extras.optim.selection import NoDecay, Selection, read_no_decay
from lightning_extras.optim.steps import Clipping
from lightning_extras.schedules.rates import Schedule
from lightning_extras.schedules.setups import ScheduleSetup, read_schedule
from lightning_extras.schedules.values import ValueCurve, ValueSchedules, read_value_curves

AnyOptimizerConfig = str | OptimizerSpec | Mapping[str, Any] | Callable[..., Optimizer] | Optimizer

_SELECTION = ("params", "ndim", "exclude")
_FIELDS = (*OPTIMIZER_ONLY, *_SELECTION)
_GROUP_FIELDS = (*_SELECTION, "lr_scale")
_COMMON = ("lr", "weight_decay", "momentum", "betas", "eps", "options")


class GroupSetup(NamedTuple):
    """A checked group. `settings` are the keys that torch's group gets."""

    selection: Selection
    settings: dict[str, Any]
    lr_scale: float | None = None

    def summary(self) -> dict[str, Any]:
        """Return the settings in one spelling."""
        return self.selection.summary() | self.settings | ({} if self.lr_scale is None else {"lr_scale": self.lr_scale})


@dataclass(frozen=True)
class OptimizerSetup(Pickled):
    """A checked optimizer spec."""

    spec: ResolvedSpec
    selection: Selection
    no_decay: NoDecay
    groups: dict[str, GroupSetup]
    schedule: ScheduleSetup | None
    layer_decay: LayerDecay | None = None
    clipping: Clipping | None = None
    value_curves: tuple[ValueCurve, ...] = ()

    def summary(self) -> dict[str, Any]:
        """Return the settings in one spelling, as builtins, to compare with those of an earlier run."""
        settings = {
            "name": describe(self.spec),
            **self.spec.options,
            **self.selection.summary(),
            "no_decay": self.no_decay or None,
            "groups": {label: group.summary() for label, group in self.groups.items()} or None,
            "scheduler": self.schedule.summary() if self.schedule else None,
        }
        if self.layer_decay:
            settings |= {"layer_decay": self.layer_decay.factor, "layers": self.layer_decay.layers}
        if self.clipping:
            settings[self.clipping.field] = self.clipping.limit
        if self.value_curves:
            settings["schedules"] = {curve.key: curve.summary() for curve in self.value_curves}
        return {key: to_builtins(value) for key, value in settings.items() if value is not None}


def read_optimizers(config: Any, config_path: str = "optimizer") -> dict[str, OptimizerSetup]:
    """Check one spec, or a mapping of labels to specs. A lone optimizer's label is empty."""
    config = specs.read_config("optimizer", config, config_path)
    if not specs.is_labelled(config):
        return {"": read_optimizer(config, config_path)}
    with explaining_spellings("optimizer", config, config_path):
        return _read_labelled(config, config_path)


def _read_labelled(config: dict[str, Any], config_path: str) -> dict[str, OptimizerSetup]:
    numbers = [key for key in _FIELDS if isinstance(config.get(key), int | float)]  # those are no labels
    if not config or set(config) <= {"params", "no_decay", "groups", "scheduler", *_COMMON, *numbers}:
        raise ValueError(f"{config_path}: {shown(config)} has no 'name'. Add one, such as `name: adamw`.")
    if stray := [key for key in config if key in (*_COMMON, *numbers) and not isinstance(config[key], dict)]:
        label = next(key for key in config if key not in (*_COMMON, *numbers))
        raise ValueError(
            f"{config_path}.{stray[0]}: {shown(config[stray[0]])} belongs to no optimizer, since they are labelled. "
            f"Put it under one, as in {config_path}.{label}.{stray[0]}, or give a lone optimizer a `name`."
        )
    setups = {str(label): read_optimizer(spec, f"{config_path}.{label}") for label, spec in config.items()}
    take_rest = [label for label, setup in setups.items() if not setup.selection.is_given and not is_built(setup.spec)]
    if len(take_rest) > 1:
        raise ValueError(
            f"{config_path}: {' and '.join(map(repr, take_rest))} have no `params`, and only one can take the rest. "
            "Give the others patterns, such as `params: ['head.*']`."
        )
    return setups


def read_optimizer(config: Any, config_path: str, overrides: dict[str, Any] | None = None) -> OptimizerSetup:
    """Check one optimizer spec."""
    spec = specs.read_spec("optimizer", config, config_path, fields=_FIELDS, overrides=overrides)
    fields = spec.fields
    if is_built(spec) and (extra := [*spec.options, *(key for key in fields if key != "scheduler")]):
        raise ValueError(f"{config_path}: the {describe(spec)} is built, so {extra[0]!r} can't apply. Pass its class.")
    spec = checked(spec, _FIELDS)
    groups = fields.get("groups", {})
    if not specs.is_labelled(groups):
        raise ValueError(
            f"{config_path}.groups: {shown(groups)} has no labels. Write {{head: {{params: ['head.*'], lr: 1}}}}."
        )
    setup = OptimizerSetup(
        spec=spec,
        selection=Selection.read(fields, config_path),
        no_decay=read_no_decay(fields.get("no_decay", False), f"{config_path}.no_decay"),
        groups={
            str(label): _read_group(spec, group, f"{config_path}.groups.{label}") for label, group in groups.items()
        },
        schedule=read_schedule(fields["scheduler"], f"{config_path}.scheduler") if "scheduler" in fields else None,
        layer_decay=LayerDecay.read(fields, config_path),
        clipping=Clipping.read(fields, config_path),
        value_curves=read_value_curves(fields.get("schedules", {}), f"{config_path}.schedules"),
    )
    _refuse_two_curves_for_momentum(setup)
    _try_schedules(setup)
    return setup


def _read_group(owner: ResolvedSpec, group: Any, config_path: str) -> GroupSetup:
    if not isinstance(group, dict) or all(group.get(key) is None for key in _SELECTION):
        raise ValueError(f"{config_path}: {shown(group)} has no `params`. Write {{params: ['head.*'], lr: 1e-2}}.")
    for key in OPTIMIZER_ONLY:
        if group.get(key) is not None and key not in specs.named_arguments(owner.target):
            raise ValueError(f"{config_path}: {key!r} is no setting of a group. {not_in_a_group(key)}")
    fields = specs.take_fields(group := dict(group), _GROUP_FIELDS, owner.target, config_path)
    settings = specs.merge_options(group, config_path)
    lr_scale = None
    if "lr_scale" in fields:
        lr_scale = number(fields["lr_scale"], f"{config_path}.lr_scale", minimum=0)
        if "lr" in settings:
            raise ValueError(
                f"{config_path}: it has both lr {shown(settings['lr'])} and lr_scale {lr_scale:g}. Keep one."
            )
    as_optimizer = replace(owner, config_path=config_path, options=owner.options | read_numbers(settings))
    options = checked(as_optimizer, _GROUP_FIELDS).options
    return GroupSetup(Selection.read(fields, config_path), {key: options[key] for key in settings}, lr_scale)


def _refuse_two_curves_for_momentum(setup: OptimizerSetup) -> None:
    scheduler = setup.schedule.spec if setup.schedule else None
    cycles = specs.named_arguments(scheduler.target).get("cycle_momentum") if scheduler else None
    if scheduler is None or cycles is None or not scheduler.options.get("cycle_momentum", cycles.default):
        return
    for curve in setup.value_curves:
        if curve.key in ("momentum", "beta1"):
            raise curve.spec.error(
                f"{describe(scheduler)} sets it too. Give that `options: {{cycle_momentum: false}}`."
            )


def _try_schedules(setup: OptimizerSetup) -> None:
    """Build named schedules on a dummy optimizer, so that a bad value stops the program before any data is read."""
    if setup.spec.target not in TORCH_CLASSES.values() or isinstance(setup.spec.options.get("lr"), torch.Tensor):
        return  # a schedule would write into that tensor
    if setup.value_curves and not setup.groups:
        ValueSchedules(dummy_optimizer(setup.spec), setup.value_curves)
    schedule = setup.schedule
    if schedule is None or schedule.spec.name is None:
        return
    if any(isinstance(value, list | tuple) for value in schedule.spec.options.values()):
        return  # a list may have one value for each group, and the groups aren't known yet
    Schedule(dummy_optimizer(setup.spec), schedule).start(None)
