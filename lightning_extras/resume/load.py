"""Choose a checkpoint, read it, and prepare it for Lightning to load."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import DoublePrecision

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import is_a
from lightning_extras._migrate.checkpoints import upgrade
from lightning_extras._utils.messages import warn_on_rank_zero
from lightning_extras._utils.ranks import gather_from, run_on_rank_zero
from lightning_extras.checkpoints.filesystems import Location
from lightning_extras.checkpoints.nonfinite import FiniteCheck
from lightning_extras.checkpoints.reading import CONFIG_KEY, STATE_KEY, VERSION, PlainReader
from lightning_extras.checkpoints.writers import using_plugin
from lightning_extras.config.errors import list_some
from lightning_extras.resume import ending
from lightning_extras.resume.changes.check import ChangeCheck
from lightning_extras.resume.folder import choose, history_of, is_from_elsewhere, newest_in
from lightning_extras.resume.history import folder_id
from lightning_extras.resume.loadable import allowing_ordinary_values
from lightning_extras.resume.parts import StateParts
from lightning_extras.resume.parts.weights import ExpectedNonFinite, FrozenWeights, fill_in, verify
from lightning_extras.resume.run import Run


class CheckpointLoader:
    """Gives Lightning the checkpoint to restore, and tells the `Run` what is in it."""

    def __init__(self, run: Run, parts: StateParts, changes: ChangeCheck) -> None:
        self._run, self._parts, self._changes = run, parts, changes
        self._fit_has_started = False
        self._config_digest = ""
        # Their own `setup`, which follows ours, gives these a folder that changes with the logger's version.
        self._without_folder = [one for one in callbacks_of(run.trainer, ModelCheckpoint) if one.dirpath is None]

    def restore(self, restore: Callable[..., None], given: Location | None, weights_only: bool | None = None) -> None:
        """Call Lightning's `restore` with our choice of a checkpoint. `given` is Lightning's own choice."""
        run, trainer = self._run, self._run.trainer
        self._parts.create(run)
        self._config_digest, run.loads_safely = self._changes.describe_program(), weights_only is not False
        path = None if given is None else str(given)
        choice = partial(choose, trainer, run.settings.folder, path, self._config_digest, weights_only)
        with allowing_ordinary_values(trainer):
            run.path, run.is_explicit = run_on_rank_zero(trainer.strategy, choice)
            if run.path is None:
                self._read_history()
            with loop.around(trainer, Point.READ, self._read) if run.path else contextlib.nullcontext():
                restore(run.path, weights_only)

    def on_fit_start(self) -> None:
        """Compare the optimizers, now that they exist and any `LearningRateFinder` has run."""
        self._fit_has_started = True
        if self._run.checkpoint:  # such a finder has made Lightning forget it, which would leave the run at step 0
            loop.set_pending_checkpoint(self._run.trainer, self._run.checkpoint)
            self._changes.compare(self._run.checkpoint)

    def _read(self, read: Callable[..., None], _path: Location, *arguments: Any, **options: Any) -> None:
        run, trainer = self._run, self._run.trainer

        def read_file() -> None:
            # A file that we chose has been verified, and is read as it is, whichever plugin the user has.
            with contextlib.nullcontext() if run.is_explicit else using_plugin(trainer.strategy, PlainReader()):
                read(run.path, *arguments, **options)
            run.checkpoint = upgrade(loop.pending_checkpoint(trainer))

        if run.settings.check_finite:
            self._read_finite(read_file)
        else:
            read_file()
        self._read_history()
        is_branch = run.is_explicit and is_from_elsewhere(trainer, run.settings.folder, str(run.path))
        self._changes.refuse_early(run.checkpoint, is_branch=is_branch)
        if STATE_KEY in run.checkpoint:
            self._take_state(run.checkpoint[STATE_KEY])
        elif not run.is_explicit:
            run.inexact.append("it has no random state")
        if CONFIG_KEY not in run.checkpoint and run.settings.applies_changes:
            warn_on_rank_zero(
                f"AutoResume: {run.path!r} records no config, so on_change='apply' sees only the changes that show in "
                "its optimizers' and schedulers' states."
            )
        if is_a(trainer.precision_plugin, DoublePrecision):  # Lightning would load into single precision first
            trainer.precision_plugin.convert_module(trainer.lightning_module)
        for part in self._parts:
            part.on_checkpoint_read(run.checkpoint)
        if self._fit_has_started:  # FSDP reads after `on_fit_start`, and any other strategy before it
            self._changes.compare(run.checkpoint)

    def _read_finite(self, read: Callable[[], None]) -> None:
        """Read the chosen checkpoint. If it is from after a divergence, go back to the newest that is not."""
        run, trainer, diverged = self._run, self._run.trainer, {}
        check = FiniteCheck(trainer, {})  # before the read, in which a strategy loads shards into the module
        while True:
            read()
            if not (faults := self._find_faults(check)):
                break
            diverged[str(run.path)] = f"step {run.checkpoint.get('global_step')} ({faults[0]})"
            run.path = None
            if not run.is_explicit:
                run.path = run_on_rank_zero(trainer.strategy, lambda: newest_in(run.settings.folder, diverged))
            if run.path is None:
                raise FloatingPointError(
                    f"AutoResume: can't go on from {list_some(list(diverged))}, since the run had diverged by "
                    f"{list(diverged.values())[-1]}.\nResume from an earlier checkpoint, or start afresh in another "
                    "folder. If these values are meant, pass check_finite=False."
                )
        if diverged:
            warn_on_rank_zero(
                f"AutoResume: passing over {list_some([os.path.basename(path) for path in diverged])}, since the run "
                f"had diverged by {list(diverged.values())[-1]}. Going on from the last good checkpoint, "
                f"{run.path!r}."
            )

    def _find_faults(self, check: FiniteCheck) -> list[str]:
        """Return the non-finite tensors of the checkpoint that was just read, on all ranks."""
        trainer, checkpoint = self._run.trainer, self._run.checkpoint
        check.allow(checkpoint.get(STATE_KEY, {}).get(ExpectedNonFinite.key) or {})
        if "state_dict" not in checkpoint and trainer.strategy.restore_checkpoint_after_setup:  # it is loaded already
            optimizers = [list(optimizer.state.values()) for optimizer in trainer.optimizers]
            checkpoint = {"state_dict": trainer.strategy.lightning_module_state_dict(), "optimizer_states": optimizers}
        return [fault for found in gather_from(trainer, check.faults(checkpoint)) for fault in found]

    def _read_history(self) -> None:
        run = self._run
        read = partial(history_of, run.settings.folder, run.path, self._config_digest, is_explicit=run.is_explicit)
        run.history = run_on_rank_zero(run.trainer.strategy, partial(read, step=run.checkpoint.get("global_step", 0)))

    def _take_state(self, saved: dict[str, Any]) -> None:
        """Take our state from the checkpoint. Of a finished run, choose the one before or after its end."""
        run = self._run
        run.had_finished, run.stays_stopped = saved["finished"], saved["stopped"] and not run.is_explicit
        if run.had_finished:
            earlier = ending.before_the_end(run.checkpoint)
            run.is_over = ending.is_over(run.trainer, earlier, stays_stopped=run.stays_stopped)
            run.checkpoint = ending.after_the_end(run.checkpoint) if run.is_over else earlier
            loop.set_pending_checkpoint(run.trainer, run.checkpoint)
        run.saved = run.checkpoint[STATE_KEY]
        if not run.is_explicit and saved["folder"] == folder_id(run.settings.folder):
            for callback in self._without_folder:
                old = run.checkpoint["callbacks"].get(callback.state_key, {})
                callback.dirpath = old.get("dirpath", callback.dirpath)


def load_for_evaluation(trainer: Trainer, load: Callable[..., Any], path: Any, *arguments: Any, **options: Any) -> Any:
    """Call a strategy's `load` for validate, test or predict, and complete a checkpoint of ours."""
    with allowing_ordinary_values(trainer):
        checkpoint, module = load(path, *arguments, **options), trainer.lightning_module
    if STATE_KEY not in checkpoint or checkpoint[STATE_KEY]["version"] > VERSION:
        return checkpoint
    checkpoint = ending.after_the_end(upgrade(checkpoint))
    digests = checkpoint[STATE_KEY][FrozenWeights.key] or {}
    verify(digests, module, str(path))
    fill_in(checkpoint, digests, module)
    return checkpoint
