"""What we add to Lightning's checkpoint. `docs/checkpoints.md` describes it, and every later release must read it."""

from __future__ import annotations

from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, Timer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from lightning_extras._compat import fit_loop
from lightning_extras.distributed import gather
from lightning_extras.resume import random_state
from lightning_extras.resume.loader import stream_workers
from lightning_extras.resume.loaders import ResumableLoaders

KEY = "lightning_extras"
VERSION = 1

T = TypeVar("T")


def read(checkpoint: dict[str, Any], path: str) -> dict[str, Any] | None:
    """Return our part of a checkpoint, or `None` if something else wrote it."""
    state: dict[str, Any] | None = checkpoint.get(KEY)
    if state is not None and state["version"] > VERSION:
        raise RuntimeError(
            f"AutoResume: {path!r} has format version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade lightning-extras."
        )
    return state


def capture(
    trainer: Trainer,
    feed: ResumableLoaders | None,
    *,
    batch: int,
    finished: bool,
    optimizers: dict[str, Any],
    validation_log_steps: dict[int, int],
) -> dict[str, Any]:
    """Return the state after `batch` batches of an epoch, or between two epochs for 0. Every rank must call it."""
    mine = {
        "random": random_state.capture(trainer.strategy.root_device),
        "seed": feed.seed if feed else None,
        "loaders": feed.places(batch) if feed else None,
        "callback_metrics": dict(trainer.callback_metrics),
        "logged_sums": fit_loop.logged_sums(trainer) if batch else {},
        "metrics": {name: one.metric_state for name, one in _metrics(trainer).items() if one.update_called},
    }
    ranks = gather(move_data_to_device(mine, "cpu")) if trainer.world_size > 1 else [mine]
    return {
        "version": VERSION,
        "batch": batch,
        "finished": finished,
        "stopped": trainer.should_stop and not _is_out_of_time(trainer),
        "optimizers": optimizers,
        "layout": layout(trainer),
        "last_reload": fit_loop.last_reload(trainer),
        "validation_log_steps": dict(validation_log_steps),
        "gradients": _pending_gradients(trainer, batch),
        "ranks": ranks,
    }


def layout(trainer: Trainer) -> dict[str, Any]:
    """Return the settings that decide which samples make up which step."""
    loaders = fit_loop.train_loaders(trainer)
    sizes = [getattr(getattr(one, "batch_sampler", one), "batch_size", None) for one in loaders]
    return {
        "world size": trainer.world_size,
        "batch size": [size if type(size) is int else None for size in sizes],
        "batches in an epoch": trainer.num_training_batches,
        "accumulation": None if accumulation_scheduler(trainer) else trainer.accumulate_grad_batches,
        "stream workers": [stream_workers(one) for one in loaders],
    }


def accumulation_scheduler(trainer: Trainer) -> GradientAccumulationScheduler | None:
    """Return the callback that sets `accumulate_grad_batches` at the start of each epoch, if there is one."""
    return next(iter(callbacks_of(trainer, GradientAccumulationScheduler)), None)


def reloads_loaders(trainer: Trainer) -> bool:
    """Return whether the Trainer builds its loaders anew from time to time."""
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]


def callbacks_of(trainer: Trainer, kind: type[T]) -> list[T]:
    """Return the trainer's callbacks of one class."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def _is_out_of_time(trainer: Trainer) -> bool:
    """Return whether `max_time` has passed. Its timer decides again in the next run, so that it can be raised."""
    return any((left := timer.time_remaining()) is not None and left <= 0 for timer in callbacks_of(trainer, Timer))


def _metrics(trainer: Trainer) -> dict[str, Metric]:
    return {name: module for name, module in trainer.lightning_module.named_modules() if isinstance(module, Metric)}


def _pending_gradients(trainer: Trainer, batch: int) -> dict[str, Tensor]:
    """Return the gradients that a later step may add to: under manual optimization there is no telling."""
    module = trainer.lightning_module
    if module.automatic_optimization and batch % trainer.accumulate_grad_batches == 0:
        return {}
    gradients = {name: one.grad for name, one in module.named_parameters() if one.grad is not None}
    return {name: grad for name, grad in gradients.items() if not hasattr(grad, "full_tensor")}  # not shards


def restore_values(trainer: Trainer, state: dict[str, Any], mine: dict[str, Any]) -> None:
    """Put back the logged values, the states of the module's metrics and the pending gradients."""
    device = trainer.strategy.root_device
    trainer.callback_metrics.update(move_data_to_device(mine["callback_metrics"], device))
    for name, metric in _metrics(trainer).items():
        if name in mine["metrics"]:
            for field, value in mine["metrics"][name].items():
                setattr(metric, field, move_data_to_device(value, metric.device))
            fit_loop.mark_updated(metric)
    for name, parameter in trainer.lightning_module.named_parameters():
        if name in state["gradients"]:
            parameter.grad = state["gradients"][name].to(parameter)
