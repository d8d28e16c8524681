"""A run's length in one optimizer's own updates."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import RunLength


@dataclass(frozen=True)
class UpdateBudget:
    """What is left of a run for one optimizer.

    `turns` has its number of updates in each step of a repeating cycle. `start` is the step and the epoch at which it
    was made: not zero in a second `fit` of one Trainer. Whatever is unknown is `math.inf`.

    >>> UpdateBudget(RunLength(batches=10, max_epochs=2), turns=(1, 1, 0)).updates
    14
    """

    run: RunLength = field(default_factory=RunLength)
    turns: tuple[int, ...] = (1,)
    start: tuple[int, int] = (0, 0)

    def _updates_by(self, steps: float) -> float:
        if math.isinf(steps):
            return math.inf
        cycles, rest = divmod(math.floor(steps + 0.5), len(self.turns))
        return cycles * sum(self.turns) + sum(self.turns[:rest])

    @property
    def updates(self) -> float:
        """The updates up to the run's end."""
        return self._updates_by(self.run.steps) - self._updates_by(self.start[0])

    @property
    def epochs(self) -> float:
        """The epochs up to the run's end."""
        return self.run.epochs - self.start[1]

    def updates_in(self, epochs: float) -> float:
        """Return the updates in its first `epochs` epochs."""
        if math.isinf(steps := self.run.steps_in(self.start[1] + epochs)):
            return math.inf
        return self._updates_by(steps) - self._updates_by(self.run.steps_in(self.start[1]))

    def epochs_within(self, updates: float) -> float:
        """Return how many epochs are over after `updates` updates."""
        if updates == 0:
            return 0
        if math.inf in (updates, self.run.batches):
            return math.inf
        epochs = 0
        while self.updates_in(epochs + 1) <= updates:
            epochs += 1
        return epochs

    def to_updates(self, duration: Duration, whole: float) -> float:
        """Return `duration` in updates, at least one unless it is zero. A percentage is of `whole`."""
        if duration.unit == "steps" or duration.amount == 0:
            return int(duration.amount)
        if duration.unit == "epochs":
            return max(1, self.updates_in(duration.amount))
        return _nearest(whole * duration.amount / 100)

    def to_epochs(self, duration: Duration, whole: float) -> float:
        """Return `duration` in started epochs, at least one. A percentage is of `whole`."""
        if duration.unit == "steps":
            return 1 + self.epochs_within(duration.amount - 1)
        if duration.unit == "epochs":
            return math.ceil(duration.amount)
        return _nearest(whole * duration.amount / 100)


def _nearest(count: float) -> float:
    return count if math.isinf(count) else max(1, math.floor(count + 0.5))
