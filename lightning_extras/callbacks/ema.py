"""The `EMA` callback."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import WeightAveraging
from lightning_extras._compat.patching import require_names
from lightning_extras.checkpoints.nonfinite import WEIGHTS
from lightning_extras.config.errors import shown
from lightning_extras.config.values import flag, integer, number
from lightning_extras.optim.averages import MovingAverage
from lightning_extras.timing.durations import parse_duration
from lightning_extras.timing.run_length import RunLength

# The layout of Lightning's `WeightAveraging`.
_AVERAGE, _LIVE = WEIGHTS
_PROGRESS = "averaging_state"


class EMA(WeightAveraging):
    """Keep an exponential moving average of the weights, and use it for validation, checkpoints and the final model.

    Until the average begins, all of those get the live weights. It is kept in float32 at least. Buffers of floats are
    averaged too, and all others stay as training leaves them.

    Args:
        decay: The share of the average that each of its updates keeps.
        start: When it begins: 500 (steps), "2 epochs" or "50%". It is then the weights after the next update.
        every: The optimizer steps from one of its updates to the next.
        warmup: Limit the decay of its `t`-th update to `(1 + t) / (10 + t)`, so that it soon forgets the first weights.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(max_epochs=90, callbacks=[lx.EMA(0.9999, start="5 epochs")])
    """

    _average: MovingAverage | None = None  # during a fit, once it has begun
    _patches: ExitStack | None = None

    def __init__(self, decay: float = 0.999, *, start: int | str = 0, every: int = 1, warmup: bool = False) -> None:
        super().__init__()
        self.decay = number(decay, "EMA: decay", minimum=0, maximum=1)
        if self.decay == 1:
            raise ValueError(f"EMA: decay: {shown(decay)} would keep the first weights. Use a value such as 0.999.")
        self.start = start
        self._start = parse_duration(start, "EMA: start", allow_zero=True)
        self.every = integer(every, "EMA: every", minimum=1)
        self.warmup = flag(warmup, "EMA: warmup")
        self._count = 0  # the sets of weights in the average
        self._last_step = self._step_before_batch = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.teardown(trainer, pl_module, stage)
        if stage != "fit":
            return
        if len(callbacks_of(trainer, callbacks.WeightAveraging)) > 1:
            raise ValueError("EMA: the Trainer has another WeightAveraging, but a checkpoint holds one. Keep one.")
        if callbacks_of(trainer, callbacks.StochasticWeightAveraging):
            raise ValueError("EMA: StochasticWeightAveraging would also set the final weights. Keep one of the two.")
        if trainer.strategy.restore_checkpoint_after_setup:
            name = type(trainer.strategy).__name__
            raise ValueError(f"EMA: {name} shards the weights, and can't save a second set. Use DDP, or remove EMA.")
        require_names("EMA", "lightning", trainer, loop.EMA_NAMES)
        self._patches = ExitStack()
        self._patches.enter_context(loop.around(trainer, Point.DUMP, self._dump))
        self._patches.enter_context(loop.around(trainer, Point.VALIDATION_EPOCH_END, self._end_validation))
        self._patches.enter_context(loop.before(trainer, Point.EXCEPTION, self._close))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def _close(self) -> None:
        if self._average is not None:
            self._average.take_out_of_module()
        if self._patches is not None:
            self._patches.close()
        self._average, self._patches, self._count = None, None, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settled_start = RunLength.of(trainer).settle(self._start, "EMA: start")
        if self._average is not None:
            self._average.add_new_weights()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._step_before_batch = trainer.global_step
        if self._average is not None:
            self._average.add_unfrozen()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        step, start = trainer.global_step, self._settled_start
        if self._average is None:
            done = trainer.current_epoch if start.unit == "epochs" else step - 1
            if step == self._step_before_batch or done < start.amount:
                return
            self._average = MovingAverage(pl_module)
            self._average.add_new_weights()
        elif step - self._last_step >= self.every:
            limit = (1 + self._count) / (10 + self._count) if self.warmup else 1
            self._average.update(min(self.decay, limit))
        else:
            return
        self._count, self._last_step = self._count + 1, step

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._put_in_module(trainer, for_good=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the average in the module, whose own hook comes later and may compute a score."""

    def _end_validation(self, run_epoch_end_hooks: Callable[[], None]) -> None:
        """Take it out ahead of `on_validation_end`, which may undo what `on_validation_start` did to the weights."""
        run_epoch_end_hooks()
        if self._average is not None:
            self._average.take_out_of_module()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._put_in_module(trainer, for_good=True)

    def _put_in_module(self, trainer: Trainer, *, for_good: bool) -> None:
        if self._average is not None:
            if trainer.world_size > 1:
                self._average.share_buffers(trainer.strategy.broadcast)
            self._average.put_in_module(for_good=for_good)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self._last_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._last_step = state_dict["latest_update_step"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._average is not None:
            checkpoint[_LIVE] = self._average.live(checkpoint[_AVERAGE])
            checkpoint[_AVERAGE] = self._average.averaged(checkpoint[_AVERAGE])
            checkpoint[_PROGRESS] = {"n_averaged": torch.tensor(self._count, device="cpu")}

    def _dump(self, dump: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Put the average into a checkpoint of only weights too, for which Lightning calls no callback."""
        checkpoint = dump(*arguments, **keywords)
        if self._average is not None and _PROGRESS not in checkpoint:
            checkpoint[_AVERAGE] = self._average.averaged(checkpoint[_AVERAGE])
        return checkpoint

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._average, self._count = None, 0
        if trainer.state.fn != "fit" or _LIVE not in checkpoint:
            return
        self._count, self._last_step = int(checkpoint[_PROGRESS]["n_averaged"]), checkpoint["global_step"]
        if self._count:
            self._average = MovingAverage(pl_module)
            self._average.load(checkpoint[_AVERAGE], checkpoint[_LIVE])
        pl_module.load_state_dict(checkpoint[_LIVE], strict=pl_module.strict_loading)
