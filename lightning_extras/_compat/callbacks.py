"""The private names and patches of Lightning's callbacks and loggers."""

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    SpikeDetection,
)
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_extras._compat.packages import Callback, is_a
from lightning_extras._compat.patching import intercept, require_names

T = TypeVar("T")
CallbackT = TypeVar("CallbackT", bound=Callback)
STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
)
_FILE_OPERATIONS = ("format_checkpoint_name", "file_exists", "_save_checkpoint", "_remove_checkpoint")
MODEL_CHECKPOINT_NAMES = (
    *_FILE_OPERATIONS,
    "_defer_save_until_validation",
    "_enable_version_counter",
    "_find_last_checkpoints",
    "_last_checkpoint_saved",
    "_last_global_step_saved",
)


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    """Return the trainer's callbacks of one class, in either package."""
    return [callback for callback in trainer.callbacks if is_a(callback, kind)]  # type: ignore[attr-defined]


@functools.lru_cache(1024)
def frameworks_attributes(kind: Any) -> frozenset[str]:
    """Return the attributes of a module, a data module or a callback that torch, Lightning or we set, not the user.

    They are those that the code of such a base class assigns to. The hyperparameters are the user's.
    """
    names = set(vars(nn.Module())) - {"training"} if issubclass(kind, nn.Module) else set()
    for base in kind.__mro__:
        if base.__module__.startswith(("lightning.", "pytorch_lightning.", "lightning_extras.callbacks.")):
            names |= _assigned_in(base) | {"log", "log_dict", "_hparams_initial", *STEP_HOOKS}
    return frozenset(names - {"_hparams"})


@functools.cache
def _assigned_in(kind: type) -> set[str]:
    members = (getattr(member, "fset", member) for member in vars(kind).values())
    functions = (getattr(member, "__wrapped__", member) for member in members)
    steps = (step for one in functions if hasattr(one, "__code__") for step in dis.get_instructions(one))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def lottery_tickets(callback: ModelPruning) -> list[tuple[Tensor, Tensor]]:
    """Return each parameter that the callback prunes, with the first weights that it sets it back to."""
    require_names("AutoResume beside ModelPruning", "lightning", callback, ["_original_layers", "_parameters_to_prune"])
    pairs = []
    for first in (callback._original_layers or {}).values():
        for index, name in first["names"]:
            layer = callback._parameters_to_prune[index][0]
            pairs.append((getattr(layer, f"{name}_orig", getattr(layer, name)), getattr(first["data"], name)))
    return pairs


def check_model_checkpoint(callback: ModelCheckpoint) -> None:
    """Raise if this release of Lightning lacks a name of `ModelCheckpoint` that is used below."""
    require_names("AutoResume beside ModelCheckpoint", "lightning", callback, MODEL_CHECKPOINT_NAMES)


@contextlib.contextmanager
def around_file_operations(callback: ModelCheckpoint, *arounds: Callable[..., Any]) -> Iterator[None]:
    """Intercept how `ModelCheckpoint` names a file, asks if that name is taken, saves a file, and removes one."""
    with contextlib.ExitStack() as patches:
        for name, around in zip(_FILE_OPERATIONS, arounds, strict=True):
            patches.enter_context(intercept(callback, name, around))
        yield


def last_checkpoints(trainer: Trainer) -> list[str]:
    """Return the files of `ModelCheckpoint` among which Lightning chooses for `ckpt_path="last"`."""
    return sorted(
        path for one in callbacks_of(trainer, ModelCheckpoint) for path in one._find_last_checkpoints(trainer)
    )


def counts_versions(callback: ModelCheckpoint) -> bool:
    """Return False if the user has asked the callback to write over any file of the same name."""
    return callback._enable_version_counter


def saving_progress(callback: ModelCheckpoint) -> dict[str, Any]:
    """Return what keeps a `ModelCheckpoint` from saving a step twice, or not at all. Its own state leaves that out."""
    return {
        "step": callback._last_global_step_saved,
        "name": callback._last_checkpoint_saved.removeprefix(str(callback.dirpath)),
        "waits_for_validation": callback._defer_save_until_validation,
    }


def set_saving_progress(
    callback: ModelCheckpoint, step: int, name: str = "", waits_for_validation: bool = False
) -> None:
    """Put back what `saving_progress` returned."""
    callback._last_global_step_saved, callback._defer_save_until_validation = step, waits_for_validation
    callback._last_checkpoint_saved = name and f"{callback.dirpath}{name}"


@contextlib.contextmanager
def without_idle_hooks(callback: Any) -> Iterator[None]:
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


_EARLY = "_lx_was_opened_early"


class _KeepingWriter(ExperimentWriter):
    """Leaves the `metrics.csv` that Lightning's writer would delete, and holds its rows until it is given a file."""

    is_waiting = True

    def _check_log_dir_exists(self) -> None:
        pass

    def save(self) -> None:
        if not self.is_waiting:
            super().save()


class LoggerWatcher:
    """A mixin for a callback, which keeps `CSVLogger`s from deleting their files, and calls `_before_loggers_open`.

    Loggers open ahead of a callback's first hook. Lightning sets the callback's `log` just before that.
    """

    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            trainer = getattr(getattr(value, "__self__", None), "_trainer", None) if name == "log" else None
            for logger in getattr(trainer, "loggers", ()):
                if is_a(logger, CSVLogger):
                    _keep_file(logger)
            if trainer is not None:
                self._before_loggers_open(trainer)


def _keep_file(logger: CSVLogger) -> None:
    require_names("AutoResume beside CSVLogger", "lightning", logger, ["_experiment", "_version"])
    require_names("AutoResume beside CSVLogger", "lightning", ExperimentWriter, ["_check_log_dir_exists"])
    vars(logger).setdefault(_EARLY, logger._experiment is not None)
    if logger._experiment is None and logger._version is not None:  # without a version, it makes a new folder
        logger._experiment = _KeepingWriter(logger.log_dir)


def was_opened_early(logger: CSVLogger) -> bool:
    """Return whether the program had used the logger before the Trainer did."""
    return bool(getattr(logger, _EARLY, False))


def forget_early_opening(logger: CSVLogger) -> None:
    """Have `was_opened_early` return False."""
    setattr(logger, _EARLY, False)


def is_waiting(logger: CSVLogger) -> bool:
    """Return whether the logger has kept the file that it found, and has yet to be told where to write."""
    return bool(getattr(logger.experiment, "is_waiting", False))


def append_csv_to(logger: CSVLogger, path: str, columns: list[str]) -> None:
    """Have the logger add its rows to a file that has these columns."""
    vars(logger.experiment).update(metrics_file_path=path, metrics_keys=columns, is_waiting=False)


def around_csv_flush(logger: CSVLogger, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Intercept the call in which the logger writes the rows that it holds."""
    names = ["save", "metrics", "metrics_file_path", "metrics_keys"]
    require_names("AutoResume beside CSVLogger", "lightning", logger.experiment, names)
    return intercept(logger.experiment, "save", around)


def event_file(logger: TensorBoardLogger) -> str:
    """Return the path of the event file that the logger writes to, after opening one if it has none."""
    return str(logger.experiment._get_file_writer().event_writer._file_name)


def lr_finder_of(trainer: Any) -> Any:
    """Return the Trainer's `LearningRateFinder`, or None. `Tuner.lr_find` adds one."""
    for callback in callbacks_of(trainer, LearningRateFinder):
        require_names("lr_find with OptimizerMixin", "lightning", callback, ["optimal_lr"])
        return callback
    return None


def suggested_rate(finder: Any) -> float | None:
    """Return the rate that a `LearningRateFinder` suggests, or None if it has not run or found none."""
    return None if finder.optimal_lr is None else finder.optimal_lr.suggestion()


def is_sweeping(trainer: Any, callback: object) -> bool:
    """Return whether `lr_find` is trying rates. For that time it takes the Trainer's callbacks, like this one, away."""
    return callback not in trainer.callbacks


def is_tuning(trainer: Trainer) -> bool:
    """Return whether this `fit` is a `Tuner`'s, which ends before any real training."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if is_a(callback, LearningRateFinder, BatchSizeFinder):
            require_names("AutoResume", "lightning", callback, ["_early_exit"])
            if callback._early_exit:
                return True
    return False


class HiddenCallback(Callback):
    """The base of the callbacks that mixins add, since a user's own hook would override a mixin's.

    The hooks of a step are off until a subclass defines one. A Trainer is pickled only on its way to new processes,
    which start a new run, so a copy of the callback is a new one.
    """

    # Lightning skips a hook that isn't callable, but wraps even an empty one in its profiler at every step.
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None
    on_train_batch_start: Any = None
    on_train_batch_end: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def ensure_callback(trainer: Trainer, kind: type[CallbackT]) -> CallbackT:
    """Return the trainer's callback of this class, after putting one ahead of the user's if it has none."""
    if not callbacks_of(trainer, kind):
        trainer.callbacks = [kind(), *trainer.callbacks]  # type: ignore[attr-defined]
    return callbacks_of(trainer, kind)[0]
