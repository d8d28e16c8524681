"""Decide when something that happens "every N" is due."""

import time

from lightning.pytorch import Trainer

from lightning_extras.distributed import Poll
from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import RunLength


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
        """Return whether the coming optimizer step ends an interval. The end of the run ends an interval of epochs."""
        step, epoch = trainer.global_step + 1, trainer.current_epoch
        if self.every.unit != "epochs":
            return self.fires(step, epoch)
        if step == trainer.max_steps:
            return self.fires(step, epoch + int(self.every.amount))
        return trainer.is_last_batch and self.fires(step, epoch + 1)

    def restart(self) -> None:
        """Begin the next interval."""
        now, length = self._now(), self.every.amount
        self._end = now + length if self.every.unit == "seconds" else (now // length + 1) * length

    def _now(self) -> float:
        if self.every.unit == "seconds":
            return time.monotonic()
        step, epoch = self._asked
        return epoch if self.every.unit == "epochs" else step
