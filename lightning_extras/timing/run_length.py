"""Convert durations to steps and updates by the length of a run, and decide when something "every N" is due."""

from __future__ import annotations

import bisect
import math
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch import Trainer

from lightning_extras._utils.ranks import Poll
from lightning_extras.timing.durations import Duration


@dataclass(frozen=True)
class RunLength:
    """The limits of a run. Whatever is unknown or unlimited is `math.inf`.

    `accumulation` maps each epoch at which the number of batches in a step changes to that number. If the
    steps of an epoch have changed on the way, the run counts as if it had always had today's. It is then `shift` steps
    ahead of the Trainer.

    >>> run = RunLength(batches=7, max_epochs=3, accumulation={0: 1, 1: 4})
    >>> run.steps, run.epochs, run.steps_in(2)
    (11, 3, 9)
    """

    batches: float = math.inf
    max_epochs: float = math.inf
    max_steps: float = math.inf
    accumulation: Mapping[int, int] = field(default_factory=lambda: {0: 1})
    shift: int = 0

    @classmethod
    def of(cls, trainer: Trainer) -> RunLength:
        """Read the Trainer's limits. The batches are known from `on_train_start` on.

        `trainer.estimated_stepping_batches` would ignore a `GradientAccumulationScheduler`, and reading it any earlier
        builds the loader before a resumed position is restored.
        """
        accumulation = {0: trainer.accumulate_grad_batches}
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if hasattr(callback, "get_accumulate_grad_batches"):  # Lightning's, from either of its two packages
                accumulation = dict(callback.scheduling)
        return cls(
            batches=trainer.num_training_batches,
            max_epochs=math.inf if trainer.max_epochs is None or trainer.max_epochs < 0 else trainer.max_epochs,
            max_steps=math.inf if trainer.max_steps < 0 else trainer.max_steps,
            accumulation=accumulation,
        )

    @property
    def pace(self) -> tuple[Any, ...]:
        """What a checkpoint needs in order to tell how far its steps had taken the run."""
        return self.batches, tuple(sorted(self.accumulation.items())), self.shift

    def at_pace(self, pace: tuple[Any, ...] | None) -> RunLength:
        """Return a run with these limits and that `pace`. None is today's."""
        return self if pace is None else replace(self, batches=pace[0], accumulation=dict(pace[1]), shift=pace[2])

    def steps_in(self, epochs: float) -> float:
        """Return the steps in the first `epochs` epochs."""
        if epochs == 0:
            return 0
        if math.inf in (self.batches, epochs):
            return math.inf
        starts = sorted(start for start in self.accumulation if start < epochs)
        periods = zip(starts, [*starts[1:], epochs], strict=True)
        return sum((end - start) * math.ceil(self.batches / self.accumulation[start]) for start, end in periods)

    @property
    def steps(self) -> float:
        """The steps of the whole run."""
        return min(self.max_steps + self.shift, self.steps_in(self.max_epochs))

    @property
    def epochs(self) -> float:
        """The epochs that the run starts."""
        return min(self.max_epochs, UpdateBudget(self).epochs_started(self.max_steps + self.shift))

    def settle(self, every: Duration, config_path: str) -> Duration:
        """Convert an interval to steps. Wall time and whole epochs need no conversion, and are returned as they are."""
        if every.unit == "seconds" or (every.unit == "epochs" and every.amount % 1 == 0):
            return every
        steps = UpdateBudget(self).to_updates(every, self.steps)
        if math.isinf(steps):
            raise ValueError(
                f"{config_path}: {str(every)!r} can't be counted, since the length of "
                f"{'an epoch' if every.unit == 'epochs' else 'this run'} is unknown. Give it in steps."
            )
        return Duration(steps, "steps")


@dataclass(frozen=True)
class UpdateBudget:
    """The updates and epochs that are left for one optimizer. Whatever is unknown is `math.inf`.

    `updates_per_step` has the optimizer's updates in each step of a repeating cycle. `start` is the step and the epoch
    at which the optimizer was built, which are not zero in a second `fit` of one Trainer.

    >>> UpdateBudget(RunLength(batches=10, max_epochs=2), updates_per_step=(1, 1, 0)).updates
    14
    """

    run: RunLength
    updates_per_step: tuple[int, ...] = (1,)
    start: tuple[int, int] = (0, 0)

    @classmethod
    def very_long(cls) -> UpdateBudget:
        """Return a budget into which any duration fits, for a check or a `fast_dev_run`."""
        return cls(RunLength(batches=10**8, max_epochs=10**4))

    def updates_between(self, first_step: float, last_step: float) -> float:
        """Return the updates from one of the Trainer's steps to another."""
        if math.isinf(last_step):
            return math.inf
        return self._updates_before(last_step) - self._updates_before(first_step)

    def _updates_before(self, step: float) -> int:
        cycles, rest = divmod(math.floor(step + 0.5), len(self.updates_per_step))
        return cycles * sum(self.updates_per_step) + sum(self.updates_per_step[:rest])

    @property
    def updates(self) -> float:
        """The updates up to the run's end."""
        return self.updates_between(self.start[0], self.run.steps)

    @property
    def epochs(self) -> float:
        """The epochs up to the run's end."""
        return self.run.epochs - self.start[1]

    def updates_in(self, epochs: float) -> float:
        """Return the updates in the optimizer's first `epochs` epochs."""
        return self.updates_between(self.run.steps_in(self.start[1]), self.run.steps_in(self.start[1] + epochs))

    def epochs_within(self, updates: float) -> float:
        """Return how many epochs are over after `updates` updates."""
        if updates == 0:
            return 0
        if math.inf in (updates, self.run.batches):
            return math.inf
        return bisect.bisect_right(range(1, sys.maxsize), updates, key=self.updates_in)

    def epochs_started(self, updates: float) -> float:
        """Return how many epochs have begun after `updates` updates."""
        return 1 + self.epochs_within(updates - 1) if updates else 0

    def moved(self, updates: int, old: UpdateBudget) -> int:
        """Return the updates that go as far into the epochs as `updates` did in the `old` budget.

        >>> UpdateBudget(RunLength(batches=4)).moved(20, UpdateBudget(RunLength(batches=8)))
        10
        """
        epochs = old.epochs_within(updates)
        (first, last), (old_first, old_last) = (
            (one.updates_in(epochs), one.updates_in(epochs + 1)) for one in (self, old)
        )
        return int(first + (updates - old_first) * (last - first) // max(1, old_last - old_first))

    def resumed(self, pace: tuple[Any, ...] | None, step: int) -> tuple[UpdateBudget, UpdateBudget, UpdateBudget]:
        """Return three budgets for a run that had `pace` up to the Trainer's `step`.

        They are the old one, today's for whatever goes on counting steps, and today's for whatever follows the epochs.
        """
        old = replace(self, run=self.run.at_pace(pace))
        by_steps = replace(self, run=replace(self.run, shift=old.run.shift))
        if by_steps == old or not all(0 < one.run.batches < math.inf for one in (self, old)):
            return by_steps, by_steps, by_steps
        first, now = (
            UpdateBudget(self.run).moved(at, UpdateBudget(old.run)) for at in (self.start[0], step + old.run.shift)
        )
        return old, by_steps, replace(self, run=replace(self.run, shift=now - step), start=(first, self.start[1]))

    def updates_of(self, total: Duration | None) -> float:
        """Return the updates of a schedule with this `total`. None is the rest of the run."""
        return self.to_updates(total, self.updates) if total else self.updates

    def to_updates(self, duration: Duration, whole: float) -> float:
        """Return `duration` in updates, at least one unless it is zero. A percentage is of `whole`."""
        if duration.unit == "steps" or duration.amount == 0:
            return int(duration.amount)
        if duration.unit == "epochs":
            return max(1, self.updates_in(duration.amount))
        return _percent_of(whole, duration.amount)

    def to_epochs(self, duration: Duration, whole: float) -> float:
        """Return `duration` in started epochs, at least one unless it is zero. A percentage is of `whole`."""
        if duration.unit == "steps" or duration.amount == 0:
            return self.epochs_started(duration.amount)
        if duration.unit == "epochs":
            return math.ceil(duration.amount)
        return _percent_of(whole, duration.amount)


def pace_of(layout: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """Return the pace of the data's layout that `AutoResume` has saved, or None if its accumulation had a schedule."""
    return (
        None if layout["accumulation"] is None else (layout["batches in an epoch"], ((0, layout["accumulation"]),), 0)
    )


def _percent_of(whole: float, percent: float) -> float:
    return math.inf if math.isinf(whole) else max(1, math.floor(whole * percent / 100 + 0.5))


class Trigger:
    """Divides a run into intervals, and fires once at the end of each.

    Steps and epochs count from the start of the run, so a resume moves no interval. Time counts from the last restart.
    With `on_all_ranks`, every rank must create it and ask it at the same points, and it fires on all or on none.
    """

    def __init__(self, every: Duration, trainer: Trainer, config_path: str, *, on_all_ranks: bool) -> None:
        self.every = RunLength.of(trainer).settle(every, config_path)
        self._poll = Poll(shared=on_all_ranks and trainer.world_size > 1 and every.unit == "seconds")  # clocks differ
        self._asked = (trainer.global_step, trainer.current_epoch)
        self.restart()

    def fires(self, step: int, epoch: int) -> bool:
        """Return whether an interval ends once `step` steps and `epoch` epochs are done. A repeated call gets False."""
        if (step, epoch) == self._asked:
            return False
        self._asked = (step, epoch)
        fires = self._poll.any_rank(self._now() >= self._end)
        if fires:
            self.restart()
        return fires

    def fires_after_next_step(self, trainer: Trainer) -> bool:
        """Return whether the coming optimizer step ends an interval."""
        return self.fires_within(trainer, 1, ends_epoch=trainer.is_last_batch)

    def fires_within(self, trainer: Trainer, steps: int, *, ends_epoch: bool) -> bool:
        """Return whether one of the next `steps` does so. The end of the run ends an interval of epochs."""
        step, epoch = trainer.global_step + steps, trainer.current_epoch
        if self.every.unit != "epochs":
            return self.fires(step, epoch)
        if trainer.global_step < trainer.max_steps <= step:
            return self.fires(step, epoch + int(self.every.amount))
        return ends_epoch and self.fires(step, epoch + 1)

    def restart(self) -> None:
        """Begin the next interval."""
        now, length = self._now(), self.every.amount
        self._end = now + length if self.every.unit == "seconds" else (now // length + 1) * length

    def _now(self) -> float:
        if self.every.unit == "seconds":
            return time.monotonic()
        step, epoch = self._asked
        return epoch if self.every.unit == "epochs" else step
