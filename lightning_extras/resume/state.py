"""What `AutoResume` adds to Lightning's checkpoint. `docs/checkpoints.md` describes each key."""

from typing import Any, TypedDict, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, Timer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from lightning_extras._compat import fit_loop
from lightning_extras.distributed import gather
from lightning_extras.resume import random_state
from lightning_extras.resume.loader import Position, stream_workers
from lightning_extras.resume.loaders import ResumableLoaders
from lightning_extras.resume.optimizer_config import OptimizerRecord

KEY = "lightning_extras"
VERSION = 1

T = TypeVar("T")


class RankState(TypedDict):
    """The state of one rank."""

    random: dict[str, Any]
    seed: int | None
    loaders: list[Position] | None
    callback_metrics: dict[str, Tensor]
    logged_sums: dict[str, dict[str, Tensor]]
    metrics: dict[str, dict[str, Any]]


class RunState(TypedDict):
    """The state of a run. It holds only tensors and builtins, and every later release must read it."""

    version: int
    batch: int
    finished: bool
    stopped: bool
    optimizers: OptimizerRecord
    layout: dict[str, Any]
    last_reload: float
    validation_log_steps: dict[int, int]
    gradients: dict[str, Tensor]
    ranks: list[RankState]


def read(checkpoint: dict[str, Any], path: str | None) -> RunState | None:
    """Return our part of a checkpoint, or None if something else wrote it."""
    state: RunState | None = checkpoint.get(KEY)
    if state is not None and state["version"] > VERSION:
        raise RuntimeError(
            f"AutoResume: {path!r} has format version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade lightning-extras."
        )
    return state


def capture(
    trainer: Trainer,
    loaders: ResumableLoaders | None,
    optimizers: OptimizerRecord,
    *,
    batch: int,
    finished: bool,
    pending_log_steps: dict[int, int],
) -> RunState:
    """Return the state after `batch` batches of an epoch, or between two epochs for 0. Every rank must call it.

    `pending_log_steps` are the restored steps at which validation logs, if no validation has used them yet.
    """
    own = RankState(
        random=random_state.capture(trainer.strategy.root_device),
        seed=loaders.seed if loaders else None,
        loaders=loaders.positions(batch) if loaders else None,
        callback_metrics=dict(trainer.callback_metrics),
        logged_sums=fit_loop.logged_sums(trainer) if batch else {},
        metrics={name: metric.metric_state for name, metric in metrics_of(trainer).items() if metric.update_called},
    )
    return RunState(
        version=VERSION,
        batch=batch,
        finished=finished,
        stopped=trainer.should_stop and not _is_out_of_time(trainer),
        optimizers=optimizers,
        layout=data_layout(trainer),
        last_reload=fit_loop.last_reload(trainer),
        validation_log_steps=dict(pending_log_steps or fit_loop.validation_log_steps(trainer)),
        gradients=_pending_gradients(trainer, batch),
        ranks=gather(move_data_to_device(own, "cpu")) if trainer.world_size > 1 else [own],
    )


def data_layout(trainer: Trainer) -> dict[str, Any]:
    """Return the settings that decide which samples make up which step."""
    loaders = fit_loop.train_loaders(trainer)
    sizes = [getattr(getattr(loader, "batch_sampler", loader), "batch_size", None) for loader in loaders]
    is_scheduled = callbacks_of(trainer, GradientAccumulationScheduler)
    return {
        "world size": trainer.world_size,
        "batch size": [size if type(size) is int else None for size in sizes],
        "batches in an epoch": trainer.num_training_batches,
        "accumulation": None if is_scheduled else trainer.accumulate_grad_batches,
        "stream workers": [stream_workers(loader) for loader in loaders],
    }


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    """Return the trainer's callbacks of one class."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def metrics_of(trainer: Trainer) -> dict[str, Metric]:
    """Return the torchmetrics objects in the module, by their paths."""
    return {name: module for name, module in trainer.lightning_module.named_modules() if isinstance(module, Metric)}


def _is_out_of_time(trainer: Trainer) -> bool:
    """Return whether `max_time` has passed. That is not stored as a stop, so that a rerun can raise the limit."""
    remaining = [timer.time_remaining() for timer in callbacks_of(trainer, Timer)]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)


def _pending_gradients(trainer: Trainer, batch: int) -> dict[str, Tensor]:
    """Return the gradients that a later step may add to. Under manual optimization that can be any of them."""
    module = trainer.lightning_module
    if module.automatic_optimization and batch % trainer.accumulate_grad_batches == 0:
        return {}
    gradients = {name: param.grad for name, param in module.named_parameters() if param.grad is not None}
    return {name: grad for name, grad in gradients.items() if not hasattr(grad, "full_tensor")}  # not shards
