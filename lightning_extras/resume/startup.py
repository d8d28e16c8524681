"""The start of a fit: choose a checkpoint, read it, and check that the optimizers still match it."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from lightning_extras._compat import fit_loop
from lightning_extras.checkpoints import discovery, storage
from lightning_extras.checkpoints.writers import using_plugin
from lightning_extras.distributed import run_on_rank_zero
from lightning_extras.resume import optimizer_config, state
from lightning_extras.resume.optimizer_config import OptimizerRecord


class Startup:
    """Gives Lightning the checkpoint to restore, and keeps what the rest of the fit needs to know of it.

    Attributes:
        path: The checkpoint that the fit resumes from, if any.
        is_explicit: Whether the user passed that checkpoint as `ckpt_path`.
        saved: Our state in that checkpoint, if it has any.
        optimizers: The description of this run's optimizers, once it is known.
    """

    def __init__(self, trainer: Trainer, folder: str, *, rate_was_tuned: bool) -> None:
        self._trainer, self._folder, self._rate_was_tuned = trainer, folder, rate_was_tuned
        self.path: str | None = None
        self.is_explicit = False
        self.saved: state.RunState | None = None
        self.optimizers: OptimizerRecord | None = None
        self._checkpoint: dict[str, Any] = {}

    def restore(
        self, restore: Callable[..., None], given: storage.Location | None, weights_only: bool | None = None
    ) -> None:
        """Call Lightning's `restore` with our choice of a checkpoint. `given` is Lightning's own choice."""
        self.path, self.is_explicit = run_on_rank_zero(
            self._trainer.strategy, lambda: self._choose(given, weights_only), "AutoResume"
        )
        with fit_loop.around_read(self._trainer, self._read) if self.path else contextlib.nullcontext():
            restore(self.path, weights_only)

    def _choose(self, given: storage.Location | None, weights_only: bool | None) -> tuple[str | None, bool]:
        storage.make_folder(self._folder)  # a folder that can't be written fails now, not after the first epoch
        path = None if given is None else str(given)
        if path is not None and path != fit_loop.requeue_checkpoint(self._trainer):
            if discovery.has_our_name(path):  # any other file may be meant for a plugin of the user's
                storage.require_valid(path)
            return path, True
        newest = discovery.newest_valid(self._folder)
        if newest is None or (path is not None and _step_of(path, weights_only) > newest.step):
            return path, False
        return storage.join(self._folder, newest.name), False

    def _read(self, read: Callable[..., None], *arguments: Any, **options: Any) -> None:
        trainer = self._trainer
        # A file that we chose has been verified, and is read as it is, whichever plugin the user has.
        with contextlib.nullcontext() if self.is_explicit else using_plugin(trainer.strategy, TorchCheckpointIO()):
            read(*arguments, **options)
        checkpoint = fit_loop.pending_checkpoint(trainer)
        self.saved = state.read(checkpoint, self.path)
        if self.is_explicit:
            self._warn_of_later_checkpoints(checkpoint.get("global_step", 0))
        elif self.saved is None:
            rank_zero_warn(f"AutoResume: going on from {self.path!r}, but not exactly: it has no random state.")
        if self.optimizers is None:  # FSDP reads after `on_fit_start`, and any other strategy before it
            self._checkpoint = checkpoint
            self.optimizers = optimizer_config.from_mixin(trainer.lightning_module, tuned=self._rate_was_tuned)
        self._compare_optimizers()

    def _warn_of_later_checkpoints(self, step: int) -> None:
        found = discovery.list_checkpoints(self._folder) if self._trainer.is_global_zero else []
        if found and found[0].step > step:
            warnings.warn(
                f"AutoResume: ckpt_path is at step {step}, but {self._folder!r} holds {found[0].name}, which a run "
                "without ckpt_path would go on from. Use another dirpath to keep the two apart.",
                stacklevel=2,
            )

    def on_fit_start(self) -> None:
        """Finish the start-up, now that the optimizers exist and any `LearningRateFinder` has run."""
        trainer, tuned = self._trainer, self._rate_was_tuned
        if self._checkpoint:  # such a finder has made Lightning forget it, which would leave the run at step 0
            fit_loop.set_pending_checkpoint(trainer, self._checkpoint)
            self._checkpoint = {}
        if self.optimizers is None:
            declared = optimizer_config.from_mixin(trainer.lightning_module, tuned=tuned)
            self.optimizers = declared or optimizer_config.from_trainer(trainer, tuned=tuned)
            self._compare_optimizers()

    def _compare_optimizers(self) -> None:
        if self.saved is None or self.optimizers is None:
            return
        changes = optimizer_config.differences(self.saved["optimizers"], self.optimizers)
        message = f"AutoResume: the optimizer config has changed since {self.path!r}: {'; '.join(changes)}.\n"
        if changes and self.is_explicit:
            rank_zero_warn(f"{message}Lightning loads the old values.")
        elif changes:
            raise ValueError(
                f"{message}Resuming would bring the old values back. Undo the change, or use another dirpath."
            )


def _step_of(path: str, weights_only: bool | None) -> int:
    """Return the step of the checkpoint of a SLURM requeue, whose name doesn't tell, or -1 if it is damaged."""
    if damage := storage.find_damage(path):
        warnings.warn(f"AutoResume: passing over {path!r}, since {damage}.", stacklevel=2)
        return -1
    with storage.open_state(path) as file:
        return int(torch.load(file, map_location="meta", weights_only=weights_only)["global_step"])
