"""Reading a scheduler spec, and converting its durations to counts."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from inspect import Parameter
from numbers import Real
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, MultiStepLR, OneCycleLR, ReduceLROnPlateau

from lightning_extras._migrate.pickles import Pickled
from lightning_extras.config.errors import shown
from lightning_extras.config.other_tools import advice_on_setting, advice_on_timm_scheduler
from lightning_extras.config.registry import is_hugging_face_schedule
from lightning_extras.config.specs import (
    ResolvedSpec,
    accepted_options,
    check_options,
    describe,
    read_config,
    read_spec,
    unwrapped,
)
from lightning_extras.config.values import choice, integer, number
from lightning_extras.schedules.curves import DEFAULT_INTERVALS, DURATION_OPTIONS, FALLING_CURVES
from lightning_extras.timing.durations import Duration, Unit, parse_duration
from lightning_extras.timing.run_length import UpdateBudget

_FIELDS = ("interval", "warmup", "total", "monitor")
MILESTONE = "milestones."  # with its index, the name of a milestone that is a duration
_OWN_WARMUP = "num_warmup_steps"  # of Hugging Face's functions


@dataclass(frozen=True)
class ScheduleSetup(Pickled):
    """A checked scheduler spec. `durations` has its options that are durations.

    `length_option` is the argument that gets the schedule's length, if it has one. A schedule that is `on_validation`
    is `on_epoch` too, since it doesn't step with the updates.
    """

    spec: ResolvedSpec
    on_epoch: bool
    warmup: Duration
    total: Duration | None
    monitor: str | None
    durations: dict[str, Duration | None]
    length_option: str | None
    on_validation: bool

    @property
    def interval(self) -> str:
        """What the schedule steps after: "step", "epoch" or "validation"."""
        if self.on_validation:
            return "validation"
        return "epoch" if self.on_epoch else "step"

    def summary(self) -> dict[str, Any]:
        """Return the settings in one spelling, as builtins."""
        settings = {
            "name": describe(self.spec),
            "interval": self.interval,
            "warmup": self.warmup if self.warmup.amount else None,
            "total": self.total,
            "monitor": self.monitor,
            **self.spec.options,
            **{key: value for key, value in self.durations.items() if not key.startswith(MILESTONE)},
        }
        return as_summary(settings)


def as_summary(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a schedule's settings that are given, with each duration as text."""
    given = {key: value for key, value in settings.items() if value is not None}
    return {key: str(value) if isinstance(value, Duration) else value for key, value in given.items()}


def read_schedule(config: Any, config_path: str) -> ScheduleSetup:
    """Check a scheduler spec, as far as that can be done without the optimizer."""
    spec = read_spec("scheduler", config, config_path, fields=_FIELDS)
    with spec.reporting(ValueError):
        refuse_timm_scheduler(unwrapped(spec.target))
    if isinstance(spec.target, LRScheduler):
        raise ValueError(
            f"{config_path}: a {describe(spec)} instance belongs to an optimizer already. "
            "Pass its class with options, or pair the two in lx.OptimSched."
        )
    accepted = accepted_options(spec.target, skip=1) or {}
    duration_options = DURATION_OPTIONS.get(spec.target, {}) | _hugging_face_durations(spec, accepted)
    length_option = _length_option(spec, accepted)
    _check_options(spec, accepted, supplied=[length_option or "", *duration_options])
    monitor = _read_monitor(spec, config)
    interval = _read_interval(spec, is_watching=monitor is not None)
    unit: Unit = "steps" if interval == "step" else "epochs"

    warmup = parse_duration(spec.fields.get("warmup", 0), f"{config_path}.warmup", allow_zero=True)
    durations: dict[str, Duration | None] = {}
    for key, default in duration_options.items():
        value, path = spec.options.get(key, default), f"{config_path}.options.{key}"
        if key == _OWN_WARMUP and key not in spec.options:  # the function makes the warm-up, in its own shape
            durations[key], warmup = warmup, Duration(0, "steps")
        else:
            durations[key] = None if value is None else parse_duration(value, path, bare=unit)
    if spec.target is MultiStepLR and "milestones" in spec.options:
        durations |= _read_milestones(spec.options["milestones"], f"{config_path}.options.milestones", unit)
    total = spec.fields.get("total")
    return ScheduleSetup(
        spec=spec,
        on_epoch=interval != "step",
        warmup=warmup,
        total=None if total is None else parse_duration(total, f"{config_path}.total", bare=unit),
        monitor=monitor,
        durations=durations,
        length_option=length_option,
        on_validation=interval == "validation",
    )


def _read_milestones(milestones: Any, config_path: str, unit: Unit) -> dict[str, Duration]:
    """Return those that are given as text, such as "50%". The others are torch's own counts."""
    if not isinstance(milestones, Iterable) or isinstance(milestones, str):
        raise ValueError(f"{config_path}: {shown(milestones)} is not a list. Write [30, 60], or ['50%', '75%'].")
    durations = {}
    for index, value in enumerate(milestones):
        if isinstance(value, str):
            durations[f"{MILESTONE}{index}"] = parse_duration(value, config_path, bare=unit)
        elif not isinstance(value, Real) or float(value) < 0 or float(value) % 1:
            raise ValueError(
                f"{config_path}: {shown(value)} is not a whole number of {unit}. For a share of the run, write '50%'."
            )
    return durations


def refuse_timm_scheduler(scheduler: Any) -> None:
    """Raise if this is one of timm's schedulers, or such a class. Its `step` takes the epoch, which we can't tell."""
    kind = scheduler if isinstance(scheduler, type) else type(scheduler)
    if hasattr(kind, "step_update") and hasattr(kind, "update_groups") and not issubclass(kind, LRScheduler):
        raise ValueError(advice_on_timm_scheduler(kind.__name__))


def _is_bound(spec: ResolvedSpec, key: str) -> bool:
    return key in getattr(spec.target, "keywords", ())  # by a `functools.partial`


def _length_option(spec: ResolvedSpec, accepted: Mapping[str, Parameter]) -> str | None:
    """Return the argument that gets the schedule's length: ours and torch's, or Hugging Face's if it is left open."""
    if "total_steps" in accepted:
        return "total_steps"
    is_given = any(key in spec.options or _is_bound(spec, key) for key in ("num_training_steps", "num_stable_steps"))
    is_open = "num_training_steps" in accepted and accepted["num_training_steps"].default in (Parameter.empty, None)
    return "num_training_steps" if is_open and not is_given else None


def _hugging_face_durations(spec: ResolvedSpec, accepted: Mapping[str, Parameter]) -> dict[str, str | None]:
    """Return those of Hugging Face's counts that are left open, or given as text such as "5%", with their defaults."""
    return {
        key: default
        for key, default in {_OWN_WARMUP: None, "num_decay_steps": "10%"}.items()
        if key in accepted and accepted[key].default is Parameter.empty and isinstance(spec.options.get(key, ""), str)
    }


def _check_options(spec: ResolvedSpec, accepted: Mapping[str, Parameter], supplied: list[str]) -> None:
    config_path, options, also = spec.config_path, dict(spec.options), list(_FIELDS)
    if spec.target in FALLING_CURVES.values():
        also.append("min_lr")
        if "min_lr" in options and "final" in options:
            raise spec.error(
                f"it has both min_lr {shown(options['min_lr'])} and final {shown(options['final'])}. Keep one."
            )
        number(options.pop("min_lr", 0), f"{config_path}.options.min_lr", minimum=0)
    if spec.target is OneCycleLR:
        supplied = [*supplied, "max_lr"]
    check_options(replace(spec, options=options), skip=1, also=also, supplied=supplied, advise=advice_on_setting)
    if "total_steps" in accepted and (own := {"total_steps", "epochs", "steps_per_epoch"} & set(options)):
        raise ValueError(f"{config_path}: the option {min(own)!r} would ignore the warm-up. Use the field `total`.")
    if "step_size" in options:
        integer(options["step_size"], f"{config_path}.options.step_size", minimum=1)
    if isinstance(count := options.get(_OWN_WARMUP), float) and 0 < count < 1:
        raise spec.error(f"{_OWN_WARMUP} counts steps, and is {count!r}. {advice_on_setting(_OWN_WARMUP, count)}")


def _read_monitor(spec: ResolvedSpec, config: Any) -> str | None:
    monitor: str | None = spec.fields.get("monitor")
    if isinstance(spec.target, type) and issubclass(spec.target, ReduceLROnPlateau):
        return monitor or "val_loss"
    if monitor is not None and spec.name is not None and "plateau" not in spec.name:
        rest = {key: value for key, value in read_config("scheduler", config, "").items() if key != "monitor"}
        raise ValueError(
            f"{spec.config_path}.monitor: {spec.name} can't watch {shown(monitor)}. Use plateau, or write "
            f"{shown(rest, 400)}."
        )
    return monitor


def _read_interval(spec: ResolvedSpec, *, is_watching: bool) -> str:
    default = DEFAULT_INTERVALS.get(spec.name or "")
    if is_hugging_face_schedule(unwrapped(spec.target)) and not is_watching:
        default = "step"
    if (interval := spec.fields.get("interval", default)) is None:
        raise spec.error(
            f"{describe(spec)} needs an interval, since a wrong guess would ruin the run. "
            "Add `interval: epoch` or `interval: step`."
        )
    interval = choice(interval, f"{spec.config_path}.interval", ("step", "epoch", "validation"))
    if interval == "validation" and not is_watching:
        raise ValueError(
            f"{spec.config_path}.interval: 'validation' is for plateau, not {describe(spec)}. Use step or epoch."
        )
    return interval


def count_lengths(
    setup: ScheduleSetup, budget: UpdateBudget, saved: Mapping[str, Any] | None = None
) -> tuple[int, dict[str, int]]:
    """Return the warm-up in updates, and the options that are lengths in steps of the schedule's interval.

    A resumed run passes its `saved` position, and keeps the warm-up that it began with.
    """
    config_path = setup.spec.config_path

    def counted(count: float, what: str) -> int:
        if math.isinf(count):
            raise ValueError(
                f"{config_path}: {what} can't be counted, since the length of the run or of an epoch is unknown. "
                "Give `total` in the unit of the interval, and any warm-up in steps of a per-step schedule."
            )
        return int(count)

    updates = budget.updates_of(setup.total)
    if saved:
        warmup = saved["warmup"]
    else:
        warmup = counted(budget.to_updates(setup.warmup, updates), f"the warm-up of {setup.warmup}")
        if warmup > updates:
            raise ValueError(
                f"{config_path}.warmup: {str(setup.warmup)!r} is longer than the {updates:.0f} updates of "
                f"{'`total`' if setup.total else 'the run'}. Shorten it, or give a percentage such as 5%."
            )
    if setup.on_epoch:
        convert, warmup_steps = budget.to_epochs, budget.epochs_within(warmup)
        whole = budget.to_epochs(setup.total, budget.epochs) if setup.total else budget.epochs
    else:
        convert, warmup_steps, whole = budget.to_updates, warmup, updates
    lengths = {
        key: counted(convert(duration, whole) if duration else warmup_steps, f"the option {key!r}")
        for key, duration in setup.durations.items()
    }
    for key in [key for key in lengths if key.startswith(MILESTONE)]:  # a point in the run, warm-up included
        lengths[key] = max(0, lengths[key] - counted(warmup_steps, "the warm-up"))
    if saved and _OWN_WARMUP in lengths.keys() & saved["lengths"].keys():
        lengths[_OWN_WARMUP] = saved["lengths"][_OWN_WARMUP]
    if setup.length_option:
        length = counted(whole, describe(setup.spec)) - counted(warmup_steps, "the warm-up")
        lengths[setup.length_option] = max(1, length)
    return warmup, lengths


def follow_epochs(
    setup: ScheduleSetup, budget: UpdateBudget, saved: dict[str, Any], step: int
) -> tuple[UpdateBudget, dict[str, Any]]:
    """Return the budget and the position with which a `saved` one goes on at the Trainer's `step`.

    If the steps of an epoch have changed, a schedule over epochs or over the run goes on from the same share of it.
    """
    old, by_steps, by_epochs = budget.resumed(saved.get("pace"), step)
    if old == by_steps:
        return by_steps, saved
    moved = {key: by_epochs.moved(saved[key], old) for key in ("updates", "warmup")}
    has_milestones = any(key.startswith(MILESTONE) for key in setup.durations)
    if setup.on_epoch or not (setup.length_option or has_milestones):  # only its warm-up counts updates
        is_counting_steps = setup.warmup.unit == "steps" and saved["updates"] < saved["warmup"]
        return by_epochs, saved if is_counting_steps or not saved["warmup"] else saved | moved
    if old.updates_of(setup.total) == by_steps.updates_of(setup.total):  # its length is in steps
        return by_steps, saved
    moved |= {"last_epoch": moved["updates"], "inner_steps": max(0, moved["updates"] - moved["warmup"])}
    lengths = {key: by_epochs.moved(length, old) for key, length in saved["lengths"].items() if key == _OWN_WARMUP}
    return by_epochs, saved | moved | {"lengths": lengths}
