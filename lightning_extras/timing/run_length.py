"""How many optimizer steps a run has, to turn epochs and percentages into steps."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lightning_extras.timing.durations import Duration

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


@dataclass(frozen=True)
class RunLength:
    """The limits of a run. Whatever is unknown or unlimited is `math.inf`.

    `accumulation` maps each epoch at which the number of batches in a step changes to that number.

    >>> run = RunLength(batches=7, max_epochs=3, accumulation={0: 1, 1: 4})
    >>> run.steps, run.epochs, run.steps_in(2)
    (11, 3, 9)
    """

    batches: float = math.inf
    max_epochs: float = math.inf
    max_steps: float = math.inf
    accumulation: Mapping[int, int] = field(default_factory=lambda: {0: 1})

    @classmethod
    def of(cls, trainer: Trainer) -> RunLength:
        """Read the limits from `on_train_start` on, when Lightning has counted the batches.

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

    def _stretches(self) -> Iterator[tuple[float, int]]:
        """Yield (epochs, steps in each) for every stretch of epochs with the same accumulation."""
        starts = sorted(self.accumulation)
        for start, end in zip(starts, [*starts[1:], math.inf], strict=True):
            yield end - start, math.ceil(self.batches / self.accumulation[start])

    def steps_in(self, epochs: float) -> float:
        """Return the steps in the first `epochs` epochs."""
        if epochs == 0:
            return 0
        if math.inf in (self.batches, epochs):
            return math.inf
        steps: float = 0
        for length, each in self._stretches():
            steps += min(length, epochs) * each
            epochs -= min(length, epochs)
        return steps

    def epochs_in(self, steps: float) -> float:
        """Return the epochs, with their fraction, that the first `steps` steps take."""
        if steps == 0:
            return 0
        if math.inf in (self.batches, steps):
            return math.inf
        epochs: float = 0
        for length, each in self._stretches():
            taken = min(length * each, steps)
            epochs, steps = epochs + taken / each, steps - taken
        return epochs

    @property
    def steps(self) -> float:
        """The steps of the whole run."""
        return min(self.max_steps, self.steps_in(self.max_epochs))

    @property
    def epochs(self) -> float:
        """The epochs that the run starts."""
        by_steps = self.epochs_in(self.max_steps)
        return min(self.max_epochs, by_steps if math.isinf(by_steps) else math.ceil(by_steps))

    def settle(self, every: Duration, config_path: str) -> Duration:
        """Return an interval in steps, unless it is wall time or whole epochs, which need no count."""
        if every.unit == "seconds" or (every.unit == "epochs" and every.amount % 1 == 0):
            return every
        return Duration(self.to_steps(every, config_path), "steps")

    def to_steps(self, duration: Duration, config_path: str) -> int:
        """Return `duration` in whole steps: the nearest number, but at least one unless the duration is zero."""
        if duration.unit == "steps" or duration.amount == 0:
            return int(duration.amount)
        steps = self.steps_in(duration.amount) if duration.unit == "epochs" else self.steps * duration.amount / 100
        if math.isinf(steps):
            raise ValueError(
                f"{config_path}: {str(duration)!r} can't be counted, since the length of "
                f"{'an epoch' if duration.unit == 'epochs' else 'this run'} is unknown. Give it in steps."
            )
        return max(1, math.floor(steps + 0.5))
