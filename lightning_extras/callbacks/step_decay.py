"""The `StepDecay` callback."""

import math
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.packages import Callback
from lightning_extras._compat.torch_internals import SchedulerPatch
from lightning_extras._utils.messages import warn
from lightning_extras.config.errors import shown
from lightning_extras.config.values import integer, number
from lightning_extras.schedules.curves import step_decay
from lightning_extras.schedules.group_values import DECAY, set_decay, undecayed
from lightning_extras.timing.durations import parse_duration


class StepDecay(Callback):
    """Multiply every group's rate by `drop` at epochs `first`, `first + every`, ..., on top of any scheduler.

    Args:
        drop: The factor, above 0 and at most 1.
        every: The epochs between drops.
        first: The epoch of the first drop, counted from 0. The default is `every`.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(max_epochs=90, callbacks=[lx.StepDecay(drop=0.1, every=30)])
    """

    def __init__(self, drop: float = 0.75, every: int | str = 10, first: int | str | None = None) -> None:
        self.drop = number(drop, "StepDecay: drop", minimum=0, maximum=1)
        if self.drop == 0:
            raise ValueError(f"StepDecay: drop: {shown(drop)} would stop the training. Use a factor such as 0.75.")
        self.every = _epochs(every, "StepDecay: every", allow_zero=False)
        self.first = None if first is None else _epochs(first, "StepDecay: first", allow_zero=True)
        self._patches: list[SchedulerPatch] = []
        self._applied: tuple[int, int] | None = None  # the epoch and the number of groups at the last change

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A sharded checkpoint loads only the keys that the groups already have.
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                if group.get("lr") is None:
                    raise ValueError(
                        f"StepDecay: {type(optimizer).__name__} has no rate to decay. Give it one, or remove StepDecay."
                    )
                set_decay(group, group.get(DECAY, 1.0))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
        if any(item not in scheduled and "initial_lr" in item.param_groups[0] for item in trainer.optimizers):
            warn(
                "StepDecay: an optimizer has a scheduler that Lightning doesn't know, which may overwrite the decay. "
                "Return that scheduler from configure_optimizers too."
            )
        self._applied = None
        self._apply(trainer, trainer.current_epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply(trainer, trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._apply(trainer, trainer.current_epoch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Set the next epoch's rates now, since a `LearningRateMonitor` may come before this callback.
        self._apply(trainer, trainer.current_epoch + 1)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._unpatch()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._unpatch()

    def _apply(self, trainer: Trainer, epoch: int) -> None:
        """Set the epoch's factor. It replaces the one before, so no resume or second fit can apply a drop twice."""
        for config in trainer.lr_scheduler_configs:
            if not SchedulerPatch.is_on(config.scheduler):
                self._patches.append(SchedulerPatch(config.scheduler, undecayed))
        current = (epoch, sum(len(optimizer.param_groups) for optimizer in trainer.optimizers))
        if current == self._applied:
            return
        self._applied = current
        decays = callbacks_of(trainer, StepDecay)
        factor = math.prod(step_decay(epoch, 1.0, item.drop, item.every, item.first) for item in decays)
        for optimizer in trainer.optimizers:
            included = optimizer.param_groups[0].get(DECAY, 1.0)  # a group added in mid-run has a decayed rate
            for group in optimizer.param_groups:
                set_decay(group, factor, included=included)

    def _unpatch(self) -> None:
        while self._patches:
            self._patches.pop().remove()


def _epochs(value: int | str, config_path: str, *, allow_zero: bool) -> int:
    duration = parse_duration(value, config_path, bare="epochs", units=("epochs",), allow_zero=allow_zero)
    return integer(duration.amount, config_path)
