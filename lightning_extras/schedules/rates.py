"""`Schedule`: the scheduler that a scheduler spec becomes."""

import copy
import functools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_extras._utils.messages import warn
from lightning_extras.config.descriptions import describe_all, differences, show
from lightning_extras.config.errors import clipped, shown
from lightning_extras.schedules.curves import CURVES
from lightning_extras.schedules.group_values import Group, ScheduledGroups, rates, set_values
from lightning_extras.schedules.setups import ScheduleSetup, count_lengths, follow_epochs
from lightning_extras.schedules.torch_schedulers import (
    Metric,
    advance,
    build_scheduler,
    continue_plateau,
    functions_of,
    options_of,
    set_plateau_mode,
    step_plateau,
)
from lightning_extras.timing.run_length import UpdateBudget

_FORMAT = 1


class Schedule(LRScheduler):
    """Sets one optimizer's rates: first the warm-up, then a curve or one of torch's schedulers from its beginning.

    It does nothing until `start` gives it the run's length, which Lightning knows only after it has restored the
    optimizers. A resumed schedule keeps its warm-up, and stretches if the run has become longer. It keeps its place
    in the run if an epoch has other steps.
    """

    def __init__(self, optimizer: Optimizer, setup: ScheduleSetup) -> None:
        self.optimizer, self.setup = optimizer, setup
        self.base_lrs: list[Any] = [group.get("lr") for group in optimizer.param_groups]
        if any(rate is None for rate in self.base_lrs):
            raise setup.spec.error(
                f"{type(optimizer).__name__} has no rate to schedule. Remove the scheduler, or give it an `lr`."
            )
        # For `min_lr`: the optimizer's own rate, and its first group's, before a tuner or a checkpoint changes them.
        self._built_rates = float(optimizer.defaults.get("lr") or self.base_lrs[0]), float(self.base_lrs[0])
        self.last_epoch = 0  # torch's name for the number of calls of `step`
        self.directions: Mapping[str, bool | None] = {}  # whether each logged value is better when higher
        self._groups = ScheduledGroups(optimizer)
        self._budget: UpdateBudget | None = None  # None until `start`
        self._saved: dict[str, Any] | None = None  # a loaded position that waits for `start`
        self._target: tuple[int, int, dict[str, Any] | None] | None = None  # the arguments of `start_at`
        self._factory_options: dict[str, Any] = {}  # of the scheduler in force, if a function has built it
        self._inner: Any = None  # torch's scheduler or the user's, and None for a curve
        self._updates = self._steps_after_warmup = 0
        self._warmup = 0  # in updates
        self._lengths: dict[str, int] = {}  # the options that depend on the run's length
        self._initial_lrs: list[float | Tensor] = []  # what a curve multiplies; a tensor keeps its own precision
        self._rates_after_warmup: list[float] = []
        self._curve_options: dict[str, Any] = {}
        self.validated_at: int | None = None  # the batch of the last validation
        self._has_warned = False

    @property
    def has_separate_warmup(self) -> bool:
        """Whether the warm-up needs `count_update` after each update, since `step` waits for an epoch or a metric."""
        return bool(self.setup.warmup.amount) and (self.setup.on_epoch or self.setup.monitor is not None)

    def start(self, budget: UpdateBudget | None) -> None:
        """Fit the schedule to the run, go to the loaded position if there is one, and set the next update's rates.

        Without a budget it starts as in a very long run, for a check or a `fast_dev_run`.
        """
        if budget is None:
            budget, durations = UpdateBudget.very_long(), (self.setup.warmup, self.setup.total)
            if len({one.unit for one in (*durations, *self.setup.durations.values()) if one and one.amount}) > 1:
                self.setup = replace(self.setup, total=None)  # only the real run can tell whether the others fit in it
        saved, target, self._saved, self._target = self._saved, self._target, None, None
        step, earlier = budget.start[0], saved or (target and target[2])
        if saved or target:
            budget = replace(budget, start=tuple(saved["start"]) if saved else (0, 0))
        if earlier:
            budget, moved = follow_epochs(self.setup, budget, earlier, step)
            saved = saved and moved
        self._budget = budget
        self._warmup, self._lengths = count_lengths(self.setup, budget, saved)
        with self._groups.edit() as groups:
            found_groups, found_rates = [dict(group) for group in groups], rates(groups)
            self.base_lrs = saved["base_rates"] if saved else found_rates
            self._rewind(groups)
            if saved:
                self.last_epoch, self._updates = saved["last_epoch"], saved["updates"]
                self.validated_at = saved.get("validated_at")
            if target:
                self._go_to(groups, budget, *target)
            elif saved and saved["lengths"] == self._lengths and not self._has_other_options(saved):
                # The optimizer's checkpoint has the right values, including any that a callback wrote.
                self._steps_after_warmup = saved["inner_steps"]
                if self._inner:
                    self._inner.load_state_dict(saved["inner"])
                for group, values in zip(groups, found_groups, strict=True):
                    group.update(values)
                set_values(groups, "lr", found_rates)
                return
            elif saved and self.setup.monitor is not None:
                self._continue_plateau(saved)
            else:
                self._advance(groups, saved["inner_steps"] if saved else 0)
            if self._updates < self._warmup:
                set_values(groups, "lr", self._warmup_rates())

    def refit(self, budget: UpdateBudget) -> None:
        """Go on in a run whose epochs have other steps from now on."""
        self._saved = self.state_dict()["position"]
        self.start(budget)

    def start_at(self, step: int, epoch: int, old_state: dict[str, Any] | None) -> None:
        """Have `start` go to where this schedule would be after the Trainer's `step` steps and `epoch` epochs.

        `old_state` is that of the schedule that this one replaces, or None. It has what the counts don't tell.
        """
        self._target = step, epoch, old_state["position"] if old_state else None

    def _go_to(
        self, groups: list[Group], budget: UpdateBudget, step: int, epoch: int, old: dict[str, Any] | None
    ) -> None:
        self._updates = int(budget.updates_between(0, step + budget.run.shift))
        self.last_epoch = epoch if self.setup.on_epoch else self._updates
        in_warmup = budget.epochs_within(self._warmup) if self.setup.on_epoch else self._warmup
        if old and self.setup.monitor is not None:
            self._continue_plateau(old)
        elif math.isinf(in_warmup):  # the epochs of a stream can't be counted from its steps
            self._advance(groups, old["inner_steps"] if old else 0)
        else:
            self._advance(groups, max(0, self.last_epoch - int(in_warmup)))

    def _continue_plateau(self, old: dict[str, Any]) -> None:
        self._steps_after_warmup = old["inner_steps"]
        if self._inner and old["inner_steps"]:
            self._set_mode(old["inner"].get("mode", "min"))
            if getattr(self._inner, "mode", None) != old["inner"].get("mode"):
                raise self.setup.spec.error("its mode has changed, so its best value so far means nothing. Undo that.")
            continue_plateau(self._inner, old["inner"], old["base_rates"])

    def _has_other_options(self, saved: dict[str, Any]) -> bool:
        """Return whether the user's function now gives another schedule, and say so. No config shows that."""
        old = saved.get("options", {})
        changes = differences(old, self._factory_options, shared_keys_only=True)
        if changes:
            warn(f"{self.setup.spec.config_path}: {show(changes)}, which applies from this step on.")
        return bool(changes)

    def _rewind(self, groups: list[Group]) -> None:
        """Go to the first step after the warm-up, building torch's scheduler anew if the spec names one."""
        self.last_epoch = self._updates = self._steps_after_warmup = 0
        set_values(groups, "lr", self.base_lrs)
        try:
            if self.setup.spec.target in CURVES.values():
                for group in groups:
                    group["initial_lr"] = copy.deepcopy(group["lr"])  # as torch's schedulers do, and callbacks expect
                self._initial_lrs = [group["initial_lr"] for group in groups]
                self._curve_options = self._with_final(self.setup.spec.options | self._lengths)
                self._advance(groups, 0)
            else:
                built = self._inner = build_scheduler(self.setup, self.optimizer, self._lengths)
                self._factory_options = functions_of(built)
                if not isinstance(self.setup.spec.target, type | functools.partial):
                    self._factory_options = describe_all({"class": type(built), **options_of(built)})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self.setup.spec.config_path}: {clipped(error)}") from error
        self._rates_after_warmup = rates(groups)

    def _with_final(self, options: dict[str, Any]) -> dict[str, Any]:
        """Replace `min_lr` by `final`, its share of the optimizer's own rate."""
        if "min_lr" in options:
            min_lr, (rate, first_rate) = options.pop("min_lr"), self._built_rates
            if first_rate:
                rate *= self.base_lrs[0] / first_rate
            if min_lr > rate:
                raise ValueError(f"min_lr: {shown(min_lr)} is above the optimizer's rate, {rate:g}. Lower it.")
            options["final"] = min_lr / rate if rate else 0.0
        return options

    def _advance(self, groups: list[Group], steps: int, metric: Metric = None) -> None:
        self._steps_after_warmup += steps
        if steps and isinstance(self._inner, ReduceLROnPlateau):
            step_plateau(self._inner, metric)
        elif self._inner:
            advance(self._inner, steps, *([] if self.setup.monitor is None else [metric]))
        else:
            factor = self.setup.spec.target(self._steps_after_warmup, **self._curve_options)
            set_values(groups, "lr", [float(rate * factor) for rate in self._initial_lrs])

    def _warmup_rates(self) -> list[float]:
        if self._updates == self._warmup:
            return self._rates_after_warmup
        return [rate * (self._updates + 1) / self._warmup for rate in self.base_lrs]

    def count_update(self) -> None:
        """Move the warm-up on by one update."""
        if self._budget is None:
            return
        self._updates += 1
        if self._updates <= self._warmup:
            with self._groups.edit() as groups:
                set_values(groups, "lr", self._warmup_rates())

    def step(self, metric: Metric = None) -> None:
        """Take one step of the schedule's interval. During the warm-up, the schedule that follows it stands still."""
        if self._budget is not None and not self.setup.on_validation:
            self._step(metric)

    def after_validation(self, metric: Metric, batch: int) -> None:
        """Note the validation after `batch`, and take a step of `interval: validation`, unless a resume repeated it."""
        if self._budget is not None and batch != self.validated_at:
            self.validated_at = batch
            if self.setup.on_validation:
                self._step(metric)

    def _step(self, metric: Metric) -> None:
        self.follow_direction()
        self.last_epoch += 1
        if not self.has_separate_warmup:
            self.count_update()
        if self._updates > self._warmup:
            with self._groups.edit() as groups:
                was_still = not any(rates(groups))
                self._advance(groups, 1, metric)
                self._warn_if_run_out(is_still=was_still and not any(rates(groups)) and any(self.base_lrs))

    def _warn_if_run_out(self, *, is_still: bool) -> None:
        """Warn once if training goes on at the rate 0, or beyond what the run's length seemed to be."""
        length = self._lengths.get(self.setup.length_option or "", math.inf)
        if self.setup.total is None and self._steps_after_warmup > length:
            fault = "the run is longer than it seemed at its start"
        elif is_still and self._steps_after_warmup > 1:
            fault = "its length is shorter than the run's"
        else:
            return
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.setup.spec.config_path}: the schedule has run out, and training goes on at the rate "
                f"{self.get_last_lr()[0]:g}: {fault}. Give it the whole run's length, as in `total`."
            )

    def follow_direction(self) -> None:
        """Have a plateau schedule look for a rising value, if that is what `directions` says of the one it watches."""
        if (is_rising := self.directions.get(self.setup.monitor or "")) is not None:
            self._set_mode("max" if is_rising else "min")

    def _set_mode(self, mode: str) -> None:
        spec = self.setup.spec
        if self._inner and spec.target is ReduceLROnPlateau and "mode" not in spec.options:
            set_plateau_mode(self._inner, mode)

    def get_last_lr(self) -> list[Any]:
        """Return the rates of the next update."""
        return rates(self.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as tensors and builtins."""
        if self._budget is None:
            return {"lx_format": _FORMAT, "position": self._saved}
        position: dict[str, Any] = {
            "start": list(self._budget.start),
            "pace": self._budget.run.pace,
            "warmup": self._warmup,
            "lengths": self._lengths,
            "base_rates": self.base_lrs,
            "updates": self._updates,
            "last_epoch": self.last_epoch,
            "inner_steps": self._steps_after_warmup,
            "inner": self._inner.state_dict() if self._inner else {},
            "options": self._factory_options,
        }
        if self.setup.monitor is not None:
            position["validated_at"] = self.validated_at
        return {"lx_format": _FORMAT, "position": position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved position. The rates themselves are in the optimizer's state."""
        if state_dict.get("lx_format") != _FORMAT:
            raise ValueError(
                f"{self.setup.spec.config_path}: the saved state has format {state_dict.get('lx_format')!r}, not "
                f"{_FORMAT}. It is from another scheduler, or from a newer lightning_extras."
            )
        self._saved = state_dict["position"]
        if self._budget is not None and self._saved is not None:
            self.start(self._budget)
