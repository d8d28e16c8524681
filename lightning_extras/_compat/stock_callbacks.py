"""The private names and patches that `AutoResume` needs of Lightning's strategies, callbacks and loggers."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, SpikeDetection
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import move_data_to_device

from lightning_extras._compat.names import require_names
from lightning_extras._compat.patching import intercept

STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)


def around_setup_optimizers(trainer: Trainer, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Intercept the building of the optimizers. By `on_fit_start`, other callbacks may have changed them."""
    return intercept(trainer.strategy, "setup_optimizers", around)


def around_load(trainer: Trainer, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Intercept the call that returns a checkpoint. A callback's `on_load_checkpoint` follows the weights' load."""
    return intercept(trainer.strategy, "load_checkpoint", around)


def around_name_check(callback: ModelCheckpoint, around: Callable[..., bool]) -> AbstractContextManager[None]:
    """Intercept the call in which `ModelCheckpoint` asks if the name of its next file is taken."""
    require_names("AutoResume beside ModelCheckpoint", "lightning", callback, ["file_exists"])
    return intercept(callback, "file_exists", around)


@contextlib.contextmanager
def without_idle_hooks(callback: Callback) -> Iterator[None]:
    """Turn off the hooks of a step that a callback lacks. Lightning wraps even an empty one in its profiler."""
    idle = [
        name for name in STEP_HOOKS if getattr(getattr(callback, name), "__func__", None) is getattr(Callback, name)
    ]
    vars(callback).update(dict.fromkeys(idle))
    try:
        yield
    finally:
        for name in idle:
            del vars(callback)[name]


def let_spike_detection_load(callback: Any) -> None:
    """Give `SpikeDetection` the attribute that its `load_state_dict` reads, and that it lacks."""
    require_names("AutoResume beside SpikeDetection", "torchmetrics", callback, ["running_mean._num_vals_seen"])
    callback.running = callback.running_mean


def spike_window(callback: SpikeDetection) -> dict[str, Any]:
    """Return the latest losses of a `SpikeDetection`, which its own state leaves out."""
    return {**callback.running_mean.metric_state, "_num_vals_seen": callback.running_mean._num_vals_seen}


def set_spike_window(callback: SpikeDetection, window: dict[str, Any], device: Any) -> None:
    """Put back what `spike_window` returned."""
    callback.running_mean.to(device)  # the callback does this only at an epoch's first batch
    for name, value in move_data_to_device(window, device).items():
        setattr(callback.running_mean, name, value)


class LoggerWatcher:
    """A mixin for a callback, which notes the `CSVLogger`s that choose a new version for each run.

    By a callback's first hook they have chosen, and look like those with a fixed version. Lightning sets the
    callback's `log` just before that.
    """

    _versioned_logs: tuple[str, ...] = ()  # those loggers' folders

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            trainer = getattr(getattr(value, "__self__", None), "_trainer", None) if name == "log" else None
            for logger in getattr(trainer, "loggers", ()):
                if isinstance(logger, CSVLogger) and getattr(logger, "_version", None) is None:
                    self._versioned_logs += (logger.log_dir,)
