"""Reading a scheduler spec, and converting its durations to counts."""

import math
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from lightning_extras.config.specs import ResolvedSpec, accepted_options, check_options, describe, read_spec
from lightning_extras.config.values import choice, integer
from lightning_extras.optim.curves import DEFAULT_INTERVALS, DURATION_OPTIONS
from lightning_extras.timing.durations import Duration, Unit, parse_duration
from lightning_extras.timing.run_length import UpdateBudget

_FIELDS = ("interval", "warmup", "total", "monitor")


@dataclass(frozen=True)
class ScheduleSetup:
    """A checked scheduler spec. `durations` has its options that are durations. `sized` ones take `total_steps`."""

    spec: ResolvedSpec
    on_epoch: bool
    warmup: Duration
    total: Duration | None
    monitor: str | None
    sized: bool
    durations: dict[str, Duration | None]

    def summary(self) -> dict[str, Any]:
        """Return the settings in one spelling, as builtins."""
        settings = {
            "name": describe(self.spec),
            "interval": "epoch" if self.on_epoch else "step",
            "warmup": self.warmup if self.warmup.amount else None,
            "total": self.total,
            "monitor": self.monitor,
            **self.spec.options,
            **self.durations,
        }
        given = {key: value for key, value in settings.items() if value is not None}
        return {key: str(value) if isinstance(value, Duration) else value for key, value in given.items()}


def read_schedule(config: Any, config_path: str) -> ScheduleSetup:
    """Check a scheduler spec, as far as that can be done without the optimizer."""
    spec = read_spec("scheduler", config, config_path, fields=_FIELDS)
    if isinstance(spec.target, LRScheduler):
        raise ValueError(
            f"{config_path}: a {describe(spec)} instance belongs to an optimizer already. "
            "Pass its class with options, or pair the two in lx.OptimSched."
        )
    accepted = accepted_options(spec.target, skip=1) or {}
    duration_options = DURATION_OPTIONS.get(spec.target, {})
    supplied = ["max_lr"] if spec.target is OneCycleLR else list(duration_options)
    check_options(spec, skip=1, also=_FIELDS, supplied=["total_steps", *supplied])
    if "total_steps" in accepted and (own := {"total_steps", "epochs", "steps_per_epoch"} & set(spec.options)):
        raise ValueError(f"{config_path}: the option {min(own)!r} would ignore the warm-up. Use the field `total`.")
    if "step_size" in spec.options:
        integer(spec.options["step_size"], f"{config_path}.options.step_size", minimum=1)

    interval = spec.fields.get("interval", DEFAULT_INTERVALS.get(spec.name or ""))
    if interval is None:
        raise ValueError(
            f"{config_path}: {describe(spec)} needs an interval, since a wrong guess would ruin the run. "
            "Add `interval: epoch` or `interval: step`."
        )
    on_epoch = choice(interval, f"{config_path}.interval", ("step", "epoch")) == "epoch"
    unit: Unit = "epochs" if on_epoch else "steps"

    monitor = spec.fields.get("monitor")
    if isinstance(spec.target, type) and issubclass(spec.target, ReduceLROnPlateau):
        monitor = monitor or "val_loss"
    elif monitor is not None and spec.name is not None:
        raise ValueError(f"{config_path}.monitor: {spec.name} can't watch {monitor!r}. Remove it, or use plateau.")

    durations = {}
    for key, default in duration_options.items():
        value = spec.options.get(key, default)
        durations[key] = None if value is None else parse_duration(value, f"{config_path}.options.{key}", bare=unit)
    total = spec.fields.get("total")
    return ScheduleSetup(
        spec=spec,
        on_epoch=on_epoch,
        warmup=parse_duration(spec.fields.get("warmup", 0), f"{config_path}.warmup", allow_zero=True),
        total=None if total is None else parse_duration(total, f"{config_path}.total", bare=unit),
        monitor=monitor,
        sized="total_steps" in accepted,
        durations=durations,
    )


def count_lengths(setup: ScheduleSetup, budget: UpdateBudget, warmup: int | None = None) -> tuple[int, dict[str, int]]:
    """Return the warm-up in updates, and the options that are lengths in steps of the schedule's interval.

    A resumed run passes the `warmup` that it began with.
    """
    config_path = setup.spec.config_path

    def counted(count: float, what: str) -> int:
        if math.isinf(count):
            raise ValueError(
                f"{config_path}: {what} can't be counted, since the length of the run or of an epoch is unknown. "
                "Give `total` in the unit of the interval, and any warm-up in steps of a per-step schedule."
            )
        return int(count)

    updates = budget.to_updates(setup.total, budget.updates) if setup.total else budget.updates
    if warmup is None:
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
    if setup.sized:
        lengths["total_steps"] = max(1, counted(whole, describe(setup.spec)) - counted(warmup_steps, "the warm-up"))
    return warmup, lengths
