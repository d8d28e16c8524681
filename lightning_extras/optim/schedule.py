"""A scheduler spec, and the scheduler that it becomes: any schedule, joined with a warm-up and fitted to the run."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from lightning_extras.config.specs import ResolvedSpec, accepted_options, check_options, describe, read_spec
from lightning_extras.config.values import choice, integer
from lightning_extras.optim.curves import DEFAULT_INTERVALS, DURATION_OPTIONS
from lightning_extras.optim.group_values import rates, scheduling, set_rate
from lightning_extras.timing.durations import Duration, Unit, parse_duration
from lightning_extras.timing.run_length import RunLength, UpdateBudget

_FIELDS = ("interval", "warmup", "total", "monitor")
_FORMAT = 1


@dataclass(frozen=True)
class ScheduleSetup:
    """A checked scheduler spec. `durations` has the options that are durations; `sized` schedules need the length."""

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
            "warmup": str(self.warmup) if self.warmup.amount else None,
            "total": self.total and str(self.total),
            "monitor": self.monitor,
            **self.spec.options,
            **{key: value and str(value) for key, value in self.durations.items()},
        }
        return {key: value for key, value in settings.items() if value is not None}


def read_schedule(config: Any, config_path: str) -> ScheduleSetup:
    """Check a scheduler spec, as far as that can be done without the optimizer."""
    spec = read_spec("scheduler", config, config_path, fields=_FIELDS)
    if isinstance(spec.target, LRScheduler):
        raise ValueError(
            f"{config_path}: a {describe(spec)} instance belongs to an optimizer already. "
            "Pass its class with options, or pair the two in lx.OptimSched."
        )
    accepted = accepted_options(spec.target, skip=1) or {}
    check_options(spec, skip=1, also=_FIELDS, supplied=["total_steps", *["max_lr"] * (spec.target is OneCycleLR)])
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
    if spec.target in DURATION_OPTIONS:
        key, default = DURATION_OPTIONS[spec.target]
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
    """Return the warm-up in updates (unless it is given), and the schedule's options that are lengths."""
    config_path = setup.spec.config_path

    def known(count: float, what: str) -> int:
        if math.isinf(count):
            raise ValueError(
                f"{config_path}: {what} can't be counted, since the length of the run or of an epoch is unknown. "
                "Give `total` in the unit of the interval, and any warm-up in steps of a per-step schedule."
            )
        return int(count)

    updates = budget.to_updates(setup.total, budget.updates) if setup.total else budget.updates
    if warmup is None:
        warmup = known(budget.to_updates(setup.warmup, updates), f"the warm-up of {setup.warmup}")
        if warmup > updates:
            raise ValueError(
                f"{config_path}.warmup: {str(setup.warmup)!r} is longer than the {updates:.0f} updates of "
                f"{'`total`' if setup.total else 'the run'}. Shorten it, or give a percentage such as 5%."
            )
    if setup.on_epoch:
        convert, warm = budget.to_epochs, budget.epochs_within(warmup)
        whole = budget.to_epochs(setup.total, budget.epochs) if setup.total else budget.epochs
    else:
        convert, warm, whole = budget.to_updates, warmup, updates
    lengths = {
        key: known(convert(duration, whole) if duration else warm, f"the option {key!r}")
        for key, duration in setup.durations.items()
    }
    if setup.sized:
        lengths["total_steps"] = max(1, known(whole, describe(setup.spec)) - known(warm, "the warm-up"))
    return warmup, lengths


def _without_clashes(setup: ScheduleSetup) -> ScheduleSetup:
    """Drop `total` where only the real run can tell whether the other durations fit into it."""
    units = {
        length.unit for length in (setup.warmup, setup.total, *setup.durations.values()) if length and length.amount
    }
    return replace(setup, total=None) if len(units) > 1 else setup


class Schedule(LRScheduler):
    """Runs the warm-up, and then the schedule from its beginning.

    It does nothing until `start` tells it the run's length, which Lightning knows only after it has restored the
    optimizers. A resumed schedule keeps its warm-up, and stretches if the run has become longer.
    """

    def __init__(self, optimizer: Optimizer, setup: ScheduleSetup) -> None:
        self.optimizer, self.setup = optimizer, setup
        self.last_epoch = 0  # torch's name for the number of steps taken
        self._known = len(optimizer.param_groups)
        self._budget: UpdateBudget | None = None
        self._loaded: dict[str, Any] | None = None
        self._inner: Any = None
        self._updates = self._inner_steps = self._warmup = 0
        self._lengths: dict[str, int] = {}
        self._base_rates: list[float] = []
        self._first_rates: list[float] = []

    @property
    def has_separate_warmup(self) -> bool:
        """Whether `count_update` must be called after each update, because `step` is not."""
        return bool(self.setup.warmup.amount) and (self.setup.on_epoch or self.setup.monitor is not None)

    def start(self, budget: UpdateBudget, *, trial: bool = False) -> None:
        """Build the schedule for this run, and set the rates of the next update.

        A `trial` is too short for the durations, or has no length at all, so it begins an endless run.
        """
        saved, self._loaded = self._loaded, None
        if trial:
            budget, self.setup = UpdateBudget(RunLength(batches=10**8, max_epochs=10**4)), _without_clashes(self.setup)
        self._budget = replace(budget, start=tuple(saved["start"])) if saved else budget
        self._warmup, self._lengths = count_lengths(self.setup, self._budget, saved["warmup"] if saved else None)
        with scheduling(self.optimizer, self._known):
            groups = self.optimizer.param_groups
            found, found_rates = [dict(group) for group in groups], rates(groups)
            self._base_rates = saved["base_rates"] if saved else found_rates
            self._build()
            self._updates, self._inner_steps = (saved["updates"], saved["inner_steps"]) if saved else (0, 0)
            self.last_epoch = saved["last_epoch"] if saved else 0
            if saved and saved["lengths"] == self._lengths:
                self._inner.load_state_dict(saved["inner"])
                for group, values in zip(groups, found, strict=True):
                    group.update(values)
                self._set_rates(found_rates)
            else:
                for taken in range(self._inner_steps):
                    self._step_inner(taken, None)
                self._warm_up()

    def _build(self) -> None:
        spec = self.setup.spec
        self._set_rates(self._base_rates)
        for group in self.optimizer.param_groups:
            group.pop("initial_lr", None)
        peak = {"max_lr": self._base_rates} if spec.target is OneCycleLR else {}
        try:
            self._inner = spec.target(self.optimizer, **{**peak, **spec.options, **self._lengths})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{spec.config_path}: {error}") from error
        if isinstance(self._inner, ReduceLROnPlateau) and self.setup.monitor is None:
            raise ValueError(f"{spec.config_path}: a plateau schedule watches a logged value. Add `monitor: val_loss`.")
        self._first_rates = rates(self.optimizer.param_groups)

    def _set_rates(self, values: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, values, strict=True):
            set_rate(group, rate)

    def _warm_up(self) -> None:
        if self._updates < self._warmup:
            self._set_rates([rate * (self._updates + 1) / self._warmup for rate in self._base_rates])

    def _step_inner(self, taken: int, metric: Any) -> None:
        if isinstance(self._inner, OneCycleLR) and taken + 1 >= self._inner.total_steps:
            return  # past its end it would rise again, and then raise
        arguments = () if self.setup.monitor is None else (metric,)
        if taken:
            self._inner.step(*arguments)
            return
        with warnings.catch_warnings():  # the first update may be one that a scaler skipped, or lie before a resume
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._inner.step(*arguments)

    def count_update(self) -> None:
        """Move the warm-up on by one update."""
        if self._inner is None:
            return
        self._updates += 1
        if self._updates <= self._warmup:
            with scheduling(self.optimizer, self._known):
                self._set_rates(self._first_rates)
                self._warm_up()

    def step(self, metric: Any = None) -> None:
        """Take one step of the schedule's interval. Steps inside the warm-up don't reach the schedule."""
        if self._inner is None:
            return
        self.last_epoch += 1
        if not self.has_separate_warmup:
            self.count_update()
        if self._updates > self._warmup:
            with scheduling(self.optimizer, self._known):
                self._step_inner(self._inner_steps, metric)
            self._inner_steps += 1

    def get_last_lr(self) -> list[Any]:
        """Return the rates of the next update."""
        return rates(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as tensors and builtins."""
        if self._budget is None:
            return {"lx_format": _FORMAT, "position": self._loaded}
        position = {
            "start": list(self._budget.start),
            "warmup": self._warmup,
            "lengths": self._lengths,
            "base_rates": self._base_rates,
            "updates": self._updates,
            "last_epoch": self.last_epoch,
            "inner_steps": self._inner_steps,
            "inner": self._inner.state_dict(),
        }
        return {"lx_format": _FORMAT, "position": position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved position; the optimizer's state has the rates."""
        if state_dict.get("lx_format") != _FORMAT:
            raise ValueError(
                f"{self.setup.spec.config_path}: the saved state has format {state_dict.get('lx_format')!r}, not "
                f"{_FORMAT}. It is from another scheduler, or from a newer lightning_extras."
            )
        self._loaded = state_dict["position"]
        if self._budget is not None and self._loaded is not None:
            self.start(self._budget)
