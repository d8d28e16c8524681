"""When the next save is due."""

from __future__ import annotations

import time

from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import RunLength


class Trigger:
    """Divides a run into intervals, and is due once in each.

    Steps and epochs count from the start of the run, so that a resume moves no save. Time counts from the last save.

    >>> cadence = Trigger(Duration(2, "epochs"), RunLength(), "every", step=0, epoch=0)
    >>> cadence.is_due(step=10, epoch=1), cadence.is_due(step=20, epoch=2)
    (False, True)
    """

    def __init__(self, every: Duration, run: RunLength, config_path: str, *, step: int, epoch: int) -> None:
        self._every = run.settle(every, config_path)
        self.restart(step=step, epoch=epoch)

    def restart(self, *, step: int, epoch: int) -> None:
        """Note a save."""
        now, length = self._read(step, epoch), self._every.amount
        self._next = now + length if self._every.unit == "seconds" else (now // length + 1) * length

    def is_due(self, *, step: int, epoch: int) -> bool:
        """Return whether an interval has ended since the last save."""
        return self._read(step, epoch) >= self._next

    def _read(self, step: int, epoch: int) -> float:
        if self._every.unit == "seconds":
            return time.monotonic()
        return epoch if self._every.unit == "epochs" else step
