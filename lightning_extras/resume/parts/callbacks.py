"""What Lightning's own callbacks need for an exact resume."""

from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    ProgressBar,
    SpikeDetection,
    StochasticWeightAveraging,
)

from lightning_extras._compat.callbacks import (
    callbacks_of,
    check_model_checkpoint,
    let_spike_detection_load,
    saving_progress,
    set_saving_progress,
    set_spike_window,
    spike_window,
)
from lightning_extras._compat.packages import is_a
from lightning_extras.resume.data.shared_order import BatchingBase
from lightning_extras.resume.parts.base import SavePoint, StatePart
from lightning_extras.resume.run import Run


class StockCallbacks(StatePart):
    """Repeats the start of a resumed epoch for the callbacks that keep nothing of it in a checkpoint."""

    def on_first_epoch(self) -> None:
        for callback in callbacks_of(self.trainer, Callback) if self.run.batch else ():
            # SWA builds its scheduler there, and knows that it has averaged this epoch's weights already.
            if is_a(callback, GradientAccumulationScheduler, ProgressBar, StochasticWeightAveraging):
                callback.on_train_epoch_start(self.trainer, self.module)


class AveragedWeights(StatePart):
    """Follows `StochasticWeightAveraging`, which takes the rates over, and adds an epoch for the norm layers."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._callbacks = callbacks_of(self.trainer, StochasticWeightAveraging)
        self._loaded: dict[str, Any] = {}  # their states in the checkpoint, until the first batch

    def on_checkpoint_read(self, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks", {})
        self._loaded = {swa.state_key: states[swa.state_key] for swa in self._callbacks if swa.state_key in states}
        self.run.owns_rates &= all(state["scheduler_state"] is None for state in self._loaded.values())

    def on_train_start(self) -> None:
        for swa in self._callbacks:
            state = self._loaded.get(swa.state_key, {})
            if state.get("n_averaged"):
                began = state["latest_update_epoch"] + 1 - state["n_averaged"]
                if began != swa.swa_start:
                    self.run.inexact.append(f"SWA began in epoch {began}, and would now in {swa.swa_start}")

    def on_epoch_start(self) -> None:
        epoch, epochs = self.trainer.current_epoch, self.trainer.max_epochs or 0
        self.run.in_closing_epoch = any(swa.swa_end < epoch < epochs for swa in self._callbacks)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Resumed at its added epoch, SWA doesn't take up its saved scheduler and count, and would leave them out."""
        if self.run.in_closing_epoch:
            checkpoint["callbacks"].update(self._loaded)

    def after_epoch_start(self) -> None:
        self._loaded = {}

    def on_epoch_end(self) -> None:
        self.run.in_closing_epoch = False


class ModelCheckpointProgress(StatePart):
    """How far each `ModelCheckpoint` has got, which keeps it from saving a step twice, or not at all."""

    key = "model_checkpoints"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._callbacks = callbacks_of(self.trainer, ModelCheckpoint)
        for callback in self._callbacks:
            check_model_checkpoint(callback)

    def state_dict(self, save: SavePoint) -> dict[str, dict[str, Any]]:
        return {callback.state_key: saving_progress(callback) for callback in self._callbacks}

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        for callback in self._callbacks:  # one that the state lacks has had its turn at this step, too
            set_saving_progress(callback, **state.get(callback.state_key, {"step": self.trainer.global_step}))


class SpikeWindows(StatePart):
    """The latest losses of each `SpikeDetection`."""

    key = "spike_windows"
    per_rank = True

    def on_checkpoint_read(self, checkpoint: dict[str, Any]) -> None:
        for callback in callbacks_of(self.trainer, SpikeDetection):
            let_spike_detection_load(callback)

    def state_dict(self, save: SavePoint) -> list[dict[str, Any]]:
        return [spike_window(callback) for callback in callbacks_of(self.trainer, SpikeDetection)]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for callback, window in zip(callbacks_of(self.trainer, SpikeDetection), state, strict=False):
            set_spike_window(callback, window, self.trainer.strategy.root_device)


class MicroBatchSizes(StatePart):
    """What `Batching` has found out on each rank. Its own state in the checkpoint is rank 0's."""

    key = "batching"
    per_rank = True

    def state_dict(self, save: SavePoint) -> dict[str, Any] | None:
        return next((callback.state_dict() for callback in self._callbacks()), None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for callback in self._callbacks():
            callback.load_state_dict(state)

    def _callbacks(self) -> list[Any]:
        return callbacks_of(self.trainer, BatchingBase)
