"""The start of a fit: choose a checkpoint, read it, and prepare it for Lightning to load."""

import contextlib
import os
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lightning_extras._compat import fit_loop
from lightning_extras.checkpoints import discovery, reading, storage
from lightning_extras.checkpoints.filesystems import Location
from lightning_extras.checkpoints.writers import using_plugin
from lightning_extras.config.errors import list_some
from lightning_extras.distributed import gather, run_on_rank_zero
from lightning_extras.resume import ending, frozen, state, stock_callbacks
from lightning_extras.resume.changes import ChangeCheck
from lightning_extras.resume.finite import FiniteCheck
from lightning_extras.resume.settings import ResumeSettings
from lightning_extras.resume.stock_callbacks import callbacks_of


class Startup:
    """Gives Lightning the checkpoint to restore, and keeps what the rest of the fit needs to know of it.

    Attributes:
        path: The checkpoint that the fit resumes from, if any.
        is_explicit: Whether the user passed that checkpoint as `ckpt_path`.
        saved: Our state in that checkpoint, if it has any.
        had_finished: Whether its run had finished.
        is_over: Whether the Trainer's limits leave it so.
        stays_stopped: Whether something other than a limit had ended that run, and still does.
        as_built: The names of the weights that it leaves as the program builds them, or None for all.
        loads_safely: Whether the user has left torch's safe loader on.
        checkpoint: The checkpoint itself, until training starts.
    """

    def __init__(self, trainer: Trainer, settings: ResumeSettings) -> None:
        self._trainer, self._settings, self._folder = trainer, settings, settings.folder
        self.changes = ChangeCheck(trainer, settings)
        self.path: str | None = None
        self.saved: state.RunState | None = None
        self.is_explicit = self.had_finished = self.is_over = self.stays_stopped = False
        self.as_built: set[str] | None = None
        self.checkpoint: dict[str, Any] = {}
        self.loads_safely = True
        self._fit_has_started = False
        # Their own `setup`, which follows ours, gives these a folder that changes with the logger's version.
        self._without_folder = [one for one in callbacks_of(trainer, ModelCheckpoint) if one.dirpath is None]

    @property
    def is_same_run(self) -> bool:
        """Whether the fit goes on from a file that was saved in this folder, and not from a branch or a copy."""
        return self.saved is not None and not self.is_explicit and self.saved["folder"] == self._settings.folder_id

    def restore(self, restore: Callable[..., None], given: Location | None, weights_only: bool | None = None) -> None:
        """Call Lightning's `restore` with our choice of a checkpoint. `given` is Lightning's own choice."""
        self.loads_safely = weights_only is not False
        self.changes.describe_program()
        self.path, self.is_explicit = run_on_rank_zero(
            self._trainer.strategy, lambda: self._choose(given, weights_only), "AutoResume"
        )
        with fit_loop.around_read(self._trainer, self._read) if self.path else contextlib.nullcontext():
            restore(self.path, weights_only)

    def _choose(self, given: Location | None, weights_only: bool | None) -> tuple[str | None, bool]:
        path = None if given is None else str(given)
        is_requeue = path is not None and path == fit_loop.requeue_checkpoint(self._trainer)
        if path is not None and not is_requeue and not self._is_from_on_exception(path):
            if discovery.has_our_name(path):  # any other file may be meant for a plugin of the user's
                reading.require_valid(path)
            return path, True
        newest = discovery.newest_valid(self._folder, to_resume=True)
        if newest is None or (path is not None and is_requeue and _step_of(path, weights_only) > newest.step):
            return path, False
        return storage.join(self._folder, newest.name), False

    def _is_from_on_exception(self, path: str) -> bool:
        """Return whether `OnExceptionCheckpoint` has made Lightning choose this file, its own or a `last.ckpt`."""
        own = [callback.ckpt_path for callback in callbacks_of(self._trainer, OnExceptionCheckpoint)]
        return path in own or (bool(own) and os.path.basename(path).startswith(ModelCheckpoint.CHECKPOINT_NAME_LAST))

    def _read_finite(self, read: Callable[[str | None], None]) -> None:
        """Read the chosen checkpoint. If it is from after a divergence, go back to the newest that is not."""
        trainer, diverged = self._trainer, {}
        check = FiniteCheck(trainer, {})  # before the read, in which a strategy loads shards into the module
        while True:
            read(self.path)
            if not (faults := self._find_faults(check)):
                break
            diverged[str(self.path)] = f"step {self.checkpoint.get('global_step')} ({faults[0]})"
            self.path = None
            if not self.is_explicit:
                self.path = run_on_rank_zero(trainer.strategy, lambda: self._newest(without=diverged), "AutoResume")
            if self.path is None:
                raise FloatingPointError(
                    f"AutoResume: can't go on from {list_some(list(diverged))}, since the run had diverged by "
                    f"{list(diverged.values())[-1]}.\nResume from an earlier checkpoint, or start afresh in another "
                    "folder. If these values are meant, pass check_finite=False."
                )
        if diverged:
            rank_zero_warn(
                f"AutoResume: passing over {list_some([os.path.basename(path) for path in diverged])}, since the run "
                f"had diverged by {list(diverged.values())[-1]}. Going on from the last good checkpoint, {self.path!r}."
            )

    def _newest(self, without: Collection[str]) -> str | None:
        found = discovery.newest_valid(self._folder, to_resume=True, without=without)
        return None if found is None else storage.join(self._folder, found.name)

    def _find_faults(self, check: FiniteCheck) -> list[str]:
        """Return the non-finite tensors of the checkpoint that was just read, on all ranks."""
        trainer, checkpoint = self._trainer, self.checkpoint
        if (saved := state.read(checkpoint, self.path)) is not None:
            check.allow(saved["nonfinite"])
        if "state_dict" not in checkpoint and trainer.strategy.restore_checkpoint_after_setup:  # it is loaded already
            optimizers = [list(optimizer.state.values()) for optimizer in trainer.optimizers]
            checkpoint = {"state_dict": trainer.strategy.lightning_module_state_dict(), "optimizer_states": optimizers}
        own = check.faults(checkpoint)
        return [fault for found in gather(own) for fault in found] if trainer.world_size > 1 else own

    def _read(self, read: Callable[..., None], _path: Location, *arguments: Any, **options: Any) -> None:
        trainer = self._trainer

        def read_file(path: str | None) -> None:
            # A file that we chose has been verified, and is read as it is, whichever plugin the user has.
            with (
                contextlib.nullcontext() if self.is_explicit else using_plugin(trainer.strategy, reading.PlainReader())
            ):
                read(path, *arguments, **options)
            self.checkpoint = fit_loop.pending_checkpoint(trainer)

        if self._settings.check_finite:
            self._read_finite(read_file)
        else:
            read_file(self.path)
        if self.is_explicit:
            self._warn_of_later_checkpoints(self.checkpoint.get("global_step", 0))
        if (saved := state.read(self.checkpoint, self.path)) is not None:
            self.changes.refuse_early(saved, self.path, is_explicit=self.is_explicit)
            self._prepare(saved)
        elif not self.is_explicit:
            rank_zero_warn(f"AutoResume: going on from {self.path!r}, but not exactly: it has no random state.")
        if saved is None and self._settings.applies_changes:
            rank_zero_warn(
                f"AutoResume: {self.path!r} is not from AutoResume and records no config, so on_change='apply' can't "
                "tell what has changed. Its optimizer values stay in force."
            )
        stock_callbacks.before_load(trainer)
        if isinstance(trainer.precision_plugin, DoublePrecision):  # Lightning would load into single precision first
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        if self.saved is not None:
            frozen.fill_in(self.checkpoint, self.saved["frozen"], trainer.lightning_module)
        if not self._settings.save_frozen:
            self.as_built = frozen.unchanged_by(self.checkpoint, trainer.lightning_module)
        if self._fit_has_started:  # FSDP reads after `on_fit_start`, and any other strategy before it
            self._compare()

    def _prepare(self, saved: state.RunState) -> None:
        """Choose the state before or after the end of a finished run."""
        self.stays_stopped = saved["stopped"] and not self.is_explicit
        self.had_finished = saved["finished"]
        if self.had_finished:
            earlier = ending.before_the_end(self.checkpoint)
            self.is_over = ending.is_over(self._trainer, earlier, stays_stopped=self.stays_stopped)
            self.checkpoint = ending.after_the_end(self.checkpoint) if self.is_over else earlier
            fit_loop.set_pending_checkpoint(self._trainer, self.checkpoint)
        self.saved = self.checkpoint[state.KEY]
        if self.is_same_run:
            for callback in self._without_folder:
                old = self.checkpoint["callbacks"].get(callback.state_key, {})
                callback.dirpath = old.get("dirpath", callback.dirpath)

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
        self._fit_has_started = True
        if self.checkpoint:  # such a finder has made Lightning forget it, which would leave the run at step 0
            fit_loop.set_pending_checkpoint(self._trainer, self.checkpoint)
            self._compare()

    def _compare(self) -> None:
        if self.saved is not None:
            self.changes.compare(self.checkpoint, self.saved, self.path, is_explicit=self.is_explicit)


def load_for_evaluation(module: nn.Module, load: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
    """Call a strategy's `load` for validate, test or predict, and complete a checkpoint of ours."""
    checkpoint = load(path, *arguments, **options)
    if not 2 <= checkpoint.get(state.KEY, {}).get("version", 0) <= state.VERSION:
        return checkpoint
    checkpoint, digests = ending.after_the_end(checkpoint), checkpoint[state.KEY]["frozen"]
    frozen.verify(digests, module, str(path))
    frozen.fill_in(checkpoint, digests, module)
    return checkpoint


def _step_of(path: str, weights_only: bool | None) -> int:
    """Return the step of the checkpoint of a SLURM requeue, whose name doesn't tell, or -1 if it is damaged."""
    if damage := reading.find_damage(path):
        warnings.warn(f"AutoResume: passing over {path!r}, since {damage}.", stacklevel=2)
        return -1
    with reading.open_state(path) as file:
        return int(torch.load(file, map_location="meta", weights_only=weights_only)["global_step"])
