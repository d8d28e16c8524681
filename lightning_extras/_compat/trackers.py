"""The private names and patches of Lightning's `WandbLogger` and `MLFlowLogger`."""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlparse

from lightning.fabric.utilities import logger as utilities
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_extras._compat.packages import both
from lightning_extras._compat.patching import is_instance_of, require_names

WANDB_NAMES = ("_experiment", "_id", "_wandb_init")
MLFLOW_NAMES = ("_experiment_id", "_initialized", "_run_id")
_GUESS = "_lx_guessed_run"


def _is_wandb(logger: Any) -> bool:
    is_wandb = is_instance_of(logger, "WandbLogger")
    require_names(
        f"AutoResume beside {type(logger).__name__}", "lightning", logger, WANDB_NAMES if is_wandb else MLFLOW_NAMES
    )
    return is_wandb


def has_run(logger: Any) -> bool:
    """Return whether a logger has opened a run, or has been told which: by its arguments, a sweep or `wandb.init`."""
    if not _is_wandb(logger):
        return logger._run_id is not None
    is_told = logger._id is not None or "WANDB_RUN_ID" in os.environ or "WANDB_SWEEP_ID" in os.environ
    return is_told or logger._experiment is not None or getattr(sys.modules.get("wandb"), "run", None) is not None


def open_run(logger: Any, run_id: str) -> None:
    """Have a logger go on in an existing run, or raise if it can't."""
    if _is_wandb(logger):
        logger._id = logger._wandb_init["id"] = run_id
        _ = logger.experiment
    else:
        logger._run_id = run_id
        if logger.experiment.get_run(run_id).info.lifecycle_stage != "active":
            raise LookupError("it has been deleted")


def forget_run(logger: Any) -> None:
    """Have a logger open a new run when it is next used."""
    if not _is_wandb(logger):
        logger._run_id, logger._experiment_id, logger._initialized = None, None, False
        return
    if logger._experiment is not None:
        logger._experiment.finish()
    logger._experiment = logger._id = logger._wandb_init["id"] = None


def note_guess(logger: Any, run_id: str | None) -> None:
    """Note that a logger had no run of its own, and which one it was given. It travels with it to spawned ranks."""
    setattr(logger, _GUESS, run_id)


def take_guess(logger: Any) -> str | None:
    """Return the id from `note_guess`, once."""
    guess: str | None = getattr(logger, _GUESS, None)
    if guess is not None:
        note_guess(logger, None)
    return guess


def was_free(logger: Any) -> bool:
    """Return whether `note_guess` has been called."""
    return hasattr(logger, _GUESS)


def as_mlflow_params(params: Any) -> dict[str, str]:
    """Return hyperparameters as `MLFlowLogger` stores them."""
    require_names("AutoResume beside MLFlowLogger", "lightning", utilities, ["_convert_params", "_flatten_dict"])
    return {
        name: str(value)[:250] for name, value in utilities._flatten_dict(utilities._convert_params(params)).items()
    }


@functools.cache
def let_mlflow_take_nested_names() -> None:
    """Have `MLFlowLogger` write `lr/head` as `lr/head_` where it logs `lr/head/no_decay` too, into a local folder.

    There each name is a file's path, and so can't be a folder as well. An optimizer is built before it meets a logger,
    and perhaps without a mixin, so the logger's class is patched.
    """
    for kind in both(MLFlowLogger):
        kind.log_metrics = rank_zero_only(_with_folders_renamed(kind.log_metrics))


def _with_folders_renamed(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def log_metrics(logger: Any, metrics: Mapping[str, Any], step: int | None = None) -> None:
        folders = {name[:end] for name in metrics for end, letter in enumerate(name) if letter == "/"}
        if not folders.isdisjoint(metrics) and urlparse(logger.experiment.tracking_uri).scheme in ("", "file"):
            metrics = {f"{name}_" if name in folders else name: value for name, value in metrics.items()}
        original(logger, metrics, step)

    return log_metrics
