"""Reading and checking optimizer specs, which needs no model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_extras.config import registry, specs
from lightning_extras.config.nests import to_builtins
from lightning_extras.config.patterns import read_patterns
from lightning_extras.config.specs import ResolvedSpec, describe
from lightning_extras.config.types import OptimizerSpec
from lightning_extras.config.values import number, read_numbers
from lightning_extras.optim.schedule_setup import ScheduleSetup, read_schedule
from lightning_extras.optim.scheduler import Schedule

AnyOptimizerConfig = str | OptimizerSpec | Mapping[str, Any] | Callable[..., Optimizer] | Optimizer

_FIELDS = ("params", "no_decay", "groups", "scheduler")
_COMMON = ("lr", "weight_decay", "momentum", "betas", "eps", "options")
_TORCH_CLASSES = {
    name.lower(): member
    for name in torch.optim.__all__
    if isinstance(member := getattr(torch.optim, name), type) and issubclass(member, Optimizer) and name != "Optimizer"
}
registry.define("optimizer", Optimizer, _TORCH_CLASSES)


@dataclass(frozen=True)
class OptimizerSetup:
    """A checked optimizer spec. `groups` has the patterns and the settings of each labelled group."""

    spec: ResolvedSpec
    params: list[str] | None
    no_decay: bool | list[str]
    groups: dict[str, tuple[list[str], dict[str, Any]]]
    schedule: ScheduleSetup | None

    def summary(self) -> dict[str, Any]:
        """Return the settings in one spelling, as builtins, to compare with those of an earlier run."""
        settings = {
            "name": describe(self.spec),
            **self.spec.options,
            "params": self.params,
            "no_decay": self.no_decay or None,
            "groups": {label: {"params": params, **values} for label, (params, values) in self.groups.items()} or None,
            "scheduler": self.schedule.summary() if self.schedule else None,
        }
        return {key: to_builtins(value) for key, value in settings.items() if value is not None}


def read_optimizers(config: Any, config_path: str = "optimizer") -> dict[str, OptimizerSetup]:
    """Check one spec, or a mapping of labels to specs. A lone optimizer's label is empty."""
    config = specs.plain(config, config_path)
    if not specs.is_labelled(config):
        return {"": read_optimizer(config, config_path)}
    if not config or set(config) <= {*_FIELDS, *_COMMON}:
        raise ValueError(f"{config_path}: {config!r} has no 'name'. Add one, such as `name: adamw`.")
    if stray := [key for key in config if key in _COMMON and not isinstance(config[key], dict)]:
        label = next(key for key in config if key not in _COMMON)
        raise ValueError(
            f"{config_path}.{stray[0]}: {config[stray[0]]!r} belongs to no optimizer, since they are labelled. "
            f"Put it under one, as in {config_path}.{label}.{stray[0]}, or give a lone optimizer a `name`."
        )
    setups = {str(label): read_optimizer(spec, f"{config_path}.{label}") for label, spec in config.items()}
    take_rest = [label for label, setup in setups.items() if setup.params is None and not is_built(setup.spec)]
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
    spec = _checked(spec)
    no_decay = fields.get("no_decay", False)
    groups = fields.get("groups", {})
    if not specs.is_labelled(groups):
        raise ValueError(
            f"{config_path}.groups: {groups!r} has no labels. Write {{head: {{params: ['head.*'], lr: 1}}}}."
        )
    setup = OptimizerSetup(
        spec=spec,
        params=read_patterns(fields["params"], f"{config_path}.params") if "params" in fields else None,
        no_decay=no_decay if isinstance(no_decay, bool) else read_patterns(no_decay, f"{config_path}.no_decay"),
        groups={
            str(label): _read_group(spec, group, f"{config_path}.groups.{label}") for label, group in groups.items()
        },
        schedule=read_schedule(fields["scheduler"], f"{config_path}.scheduler") if "scheduler" in fields else None,
    )
    _try_schedule(setup)
    return setup


def is_built(spec: ResolvedSpec) -> bool:
    """Return whether the user gave an optimizer instance."""
    return isinstance(spec.target, Optimizer)


def construct(spec: ResolvedSpec, groups: list[Any]) -> Optimizer:
    """Call the spec's factory, and name the setting if it refuses."""
    try:
        optimizer = spec.target(groups, **spec.options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{spec.config_path}: {describe(spec)} refuses {spec.options or 'this'}: {error}") from error
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"{spec.config_path}: {describe(spec)} returned {optimizer!r}. It must return an Optimizer.")
    return optimizer


def _read_group(owner: ResolvedSpec, group: Any, config_path: str) -> tuple[list[str], dict[str, Any]]:
    if not isinstance(group, dict) or group.get("params") is None:
        raise ValueError(f"{config_path}: {group!r} has no `params`. Write {{params: ['head.*'], lr: 1e-2}}.")
    settings = specs.merge_options(group, config_path)
    patterns = read_patterns(settings.pop("params"), f"{config_path}.params")
    checked = _checked(replace(owner, config_path=config_path, options=owner.options | read_numbers(settings)))
    return patterns, {key: checked.options[key] for key in settings}


def _checked(spec: ResolvedSpec) -> ResolvedSpec:
    """Check the options. torch's own classes are tried on one parameter, since torch checks nothing in a group."""
    if is_built(spec):
        return spec
    specs.check_options(spec, skip=1, also=_FIELDS)
    for key in ("lr", "weight_decay", "momentum"):
        if key in spec.options and not isinstance(spec.options[key], torch.Tensor):
            number(spec.options[key], f"{spec.config_path}.{key}", minimum=0)
    if isinstance(betas := spec.options.get("betas"), list | tuple):
        betas = tuple(float(beta) if isinstance(beta, int) else beta for beta in betas)  # torch refuses (0, 0.9)
        spec = replace(spec, options=spec.options | {"betas": betas})
    if spec.target in _TORCH_CLASSES.values():
        if betas is not None and (not isinstance(betas, tuple) or len(betas) != 2):
            raise ValueError(f"{spec.config_path}.betas: {betas!r} is not two numbers. Write them like [0.9, 0.999].")
        _dummy_optimizer(spec)
    return spec


def _dummy_optimizer(spec: ResolvedSpec) -> Optimizer:
    return construct(spec, [torch.zeros(2, 2, device="cpu", requires_grad=True)])


def _try_schedule(setup: OptimizerSetup) -> None:
    """Build a named schedule on a dummy optimizer, so that a bad value stops the program before any data is read."""
    schedule = setup.schedule
    if schedule is None or schedule.spec.name is None or setup.spec.target not in _TORCH_CLASSES.values():
        return
    if any(isinstance(value, list | tuple) for value in schedule.spec.options.values()):
        return  # a list may have one value for each group, and the groups aren't known yet
    if isinstance(setup.spec.options.get("lr"), torch.Tensor):
        return  # the schedule would write into it
    Schedule(_dummy_optimizer(setup.spec), schedule).start_dry_run()
