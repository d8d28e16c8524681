"""What a fit writes besides its own checkpoints: the logs, Lightning's checkpoints, and the stamp that each gets."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from lightning_extras._compat import callbacks, loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import is_a
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import run_on_rank_zero
from lightning_extras.checkpoints import discovery, reading, storage
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.checkpoints.reading import CONFIG_KEY
from lightning_extras.resume.changes.check import ChangeCheck
from lightning_extras.resume.folder import newest_history
from lightning_extras.resume.history import History
from lightning_extras.resume.logs import Logs, only_warning
from lightning_extras.resume.run import Run
from lightning_extras.resume.trackers import open_earlier_runs


class Records:
    """Follows a fit's records from `setup` until `patches` is closed. Every rank must make the same calls."""

    model_checkpoints: ModelCheckpointFiles  # from `start` on

    def __init__(self, run: Run, patches: contextlib.ExitStack) -> None:
        self._run, self._trainer = run, run.trainer
        self._patches = patches.enter_context(contextlib.ExitStack())  # stays in use after `patches.pop_all()`
        self._logs = Logs(run.trainer, self._patches)

    def settle_trackers(self) -> None:
        """Choose the trackers' runs, once the checkpoint has been accepted."""
        self._logs.settle_trackers(self._run.history)

    def start(self, changes: ChangeCheck) -> None:
        """Begin to stamp checkpoints and to follow `ModelCheckpoint`, once nothing can refuse the run any more."""
        run, history = self._run, self._run.history
        if changes.is_other_run and run.path is not None and not run.is_explicit:
            history.spared.append(os.path.basename(run.path))
        self.model_checkpoints = ModelCheckpointFiles(run)
        self._patches.enter_context(self.model_checkpoints.installed())

        def dump(build: Callable[..., dict[str, Any]], weights_only: bool | None = None) -> dict[str, Any]:
            checkpoint = build(weights_only=weights_only)
            if not weights_only:
                checkpoint[CONFIG_KEY] = changes.record()
            marks = [] if weights_only else self._logs.marks(history)
            checkpoint[reading.STAMP_KEY] = history.next_stamp(marks, self.model_checkpoints.writing)
            return checkpoint

        self._patches.enter_context(loop.around(self._trainer, Point.DUMP, dump))

    def continue_logs(self) -> None:
        """Cut the logs back to the checkpoint, and tell the next job where they stand.

        What was logged after the end of a finished run, such as a test, stays.
        """
        run, trainer, history = self._run, self._trainer, self._run.history
        is_interrupted = bool(run.saved) and not run.had_finished and not run.is_explicit
        self._logs.go_on(history, cuts_saved=is_interrupted, is_over=run.is_over)
        if trainer.is_global_zero and not run.is_over:
            marks = self._logs.marks(history)
            if marks or trainer.checkpoint_callbacks or SLURMEnvironment.detect():
                with only_warning("leave a marker for the next job"):
                    history.leave_marker(marks)


def open_trackers(trainer: Trainer, folder: str) -> None:
    """Have the trackers of a fit open the folder's runs. It comes before the ranks are set up."""
    if trainer.state.fn == "fit" and rank_zero_only.rank == 0:  # type: ignore[attr-defined]
        with only_warning(f"read {folder!r}"):
            open_earlier_runs(trainer, functools.partial(newest_history, folder))


def continue_logs_in_evaluation(trainer: Trainer, folder: str) -> None:
    """Have `validate` and `test` add to the run's `metrics.csv`, and leave any other."""
    if trainer.is_global_zero and any(is_a(one, CSVLogger) and callbacks.is_waiting(one) for one in trainer.loggers):
        history = History(folder, None)
        with only_warning(f"read {folder!r}"):
            history = newest_history(folder)
        with contextlib.ExitStack() as patches:
            Logs(trainer, patches).go_on(history, cuts_saved=False)


class ModelCheckpointFiles:
    """Has `ModelCheckpoint` leave the files that an undisturbed run would, and spare those of any other run.

    Its restored state holds paths, at which another run's files may be by now. And the steps that a rerun repeats have
    written files that the state doesn't know. Every rank must make the same calls.

    Attributes:
        writing: What the stamp of the file that is being saved says of it, if a `ModelCheckpoint` saves it.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._history = run, run.trainer, run.history
        self._callbacks = callbacks_of(run.trainer, ModelCheckpoint)
        self._unproven: dict[str, bool] = {}  # the restored paths that hold no file of this run's: do they hold any?
        self.writing: dict[str, Any] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Follow the callbacks in this block."""
        if self._callbacks:
            self._unproven = run_on_rank_zero(self._trainer.strategy, self._find_unproven)
        with contextlib.ExitStack() as patches:
            for callback in self._callbacks:
                arounds = (self._name, self._is_taken, self._save, self._remove)
                bound = [functools.partial(around, callback) for around in arounds]
                patches.enter_context(callbacks.around_file_operations(callback, *bound))
            yield

    def _find_unproven(self) -> dict[str, bool]:
        unproven = dict.fromkeys((path for callback in self._callbacks for path in _tracked(callback)), True)
        for path in list(unproven):
            with only_warning(f"read {path!r}"):
                if self._history.owns(path):
                    del unproven[path]
                else:
                    unproven[path] = storage.exists(path)
        return unproven

    def _name(self, callback: ModelCheckpoint, name: Callable[..., str], *arguments: Any, **options: Any) -> str:
        """Add a version to the name of another run's file, which the callback would take for its own and replace."""
        while self._unproven.get(path := name(*arguments, **options)) and callbacks.counts_versions(callback):
            if options.get("ver") is None and self._trainer.is_global_zero:
                warn(f"AutoResume: {path!r} may be another run's, so it stays, and this run's gets a version.")
            options["ver"] = callback.STARTING_VERSION if options.get("ver") is None else options["ver"] + 1
        return path

    def _is_taken(self, callback: ModelCheckpoint, exists: Callable[..., bool], path: str, trainer: Trainer) -> bool:
        """Let the callback write over its file of a repeated step, where it would add "-v1" to the name."""
        if not exists(path, trainer):
            return False
        return run_on_rank_zero(trainer.strategy, lambda: self._undone(callback, path)) is None

    def _save(self, callback: ModelCheckpoint, save: Callable[..., None], trainer: Trainer, path: str) -> None:
        name = os.path.basename(path)
        score = None if name.startswith(callback.CHECKPOINT_NAME_LAST) else callback.current_score
        self.writing = {"callback": callback.state_key, "name": name, "score": None if score is None else float(score)}
        try:
            save(trainer, path)
        finally:
            self.writing = None
        self._unproven.pop(path, None)
        is_ours_too = storage.join(self._history.folder, name) == absolute(path)
        if is_ours_too and discovery.has_lightnings_name(path) and not callback.save_weights_only:
            self._run.wants_save = True  # or a rerun would go on from this file, and not exactly

    def _remove(self, callback: ModelCheckpoint, remove: Callable[..., None], trainer: Trainer, path: str) -> None:
        if path not in self._unproven:
            remove(trainer, path)

    def _undone(self, callback: ModelCheckpoint, path: str) -> dict[str, Any] | None:
        """Return what a file's stamp says of it, if the callback wrote it under this name in a repeated step."""
        if self._history.jobs and path not in _tracked(callback):
            with only_warning(f"read {path!r}"):
                file = stamp["file"] if (stamp := self._history.undone(path)) else None
                name = os.path.basename(os.path.realpath(path))  # `last.ckpt` may be a link
                if file is not None and (file["callback"], file["name"]) == (callback.state_key, name):
                    return file
        return None

    def settle(self) -> None:
        """At the run's end, deal with the files of repeated steps that an inexact rerun has not written again."""
        for callback in self._callbacks if self._history.jobs else ():
            remove = functools.partial(self._remove_undone, callback)
            if best := run_on_rank_zero(self._trainer.strategy, remove):
                _adopt(callback, *best)

    def _remove_undone(self, callback: ModelCheckpoint) -> tuple[str, float] | None:
        """Delete the files of repeated steps. If the callback's best file is gone, keep and return the best of them."""
        best, folder = None, str(callback.dirpath)
        with only_warning(f"tidy {folder!r}"):
            names = [name for name in storage.list_names(folder) if name.endswith(callback.FILE_EXTENSION)]
            paths = [os.path.join(folder, name) for name in names]
            scores = {path: file["score"] for path in paths if (file := self._undone(callback, path))}
            scored = [(path, score) for path, score in scores.items() if score is not None]
            if scored and callback.best_model_path and not self._history.owns(callback.best_model_path):
                best = (min if callback.mode == "min" else max)(scored, key=lambda item: item[1])
                warn(f"AutoResume: the best checkpoint, {best[0]!r}, is from steps that were repeated after a resume.")
                del scores[best[0]]
            for path in scores:
                storage.remove(path)
        return best


def _tracked(callback: ModelCheckpoint) -> set[str]:
    return {*callback.best_k_models, callback.best_model_path, callback.last_model_path} - {""}


def _adopt(callback: ModelCheckpoint, path: str, score: float) -> None:
    """Make a file the callback's best, in place of the one that is gone."""
    gone, callback.best_model_path = callback.best_model_path, path
    callback.best_k_models.pop(gone, None)
    callback.best_model_score = callback.best_k_models[path] = torch.tensor(score)
    if callback.kth_best_model_path == gone:
        callback.kth_best_model_path, callback.kth_value = path, callback.best_model_score
