"""Take back what a run recorded after its last checkpoint, which the rerun records again.

That concerns TensorBoard's event files and `ModelCheckpoint`'s files. What no checkpoint can know is kept in a journal
in the run's folder, until the run ends.
"""

import contextlib
import functools
import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_extras._compat.stock_callbacks import around_name_check
from lightning_extras.checkpoints import discovery, reading, storage
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.distributed import run_on_rank_zero
from lightning_extras.resume.stock_callbacks import callbacks_of

JOURNAL = ".lightning_extras_journal"
_EVENTS = "tfevents"  # TensorBoard reads any file with this in its name

EventSizes = dict[str, dict[str, int]]  # by folder and name


@contextlib.contextmanager
def _only_warning(task: str) -> Iterator[None]:
    """Warn if the storage fails in this block. Tidy records are not worth a run."""
    try:
        yield
    except Exception as error:  # noqa: BLE001  # each back end has errors of its own
        warnings.warn(f"AutoResume: could not {task}, so a rerun may repeat some records: {error!r}", stacklevel=1)


def _tensorboards(trainer: Trainer) -> list[TensorBoardLogger]:
    return [one for one in trainer.loggers if isinstance(one, TensorBoardLogger) and trainer.is_global_zero]


def _event_files(folder: str) -> dict[str, int]:
    return {name: size for name, size in storage.file_sizes(folder).items() if _EVENTS in name}


def event_sizes(trainer: Trainer) -> EventSizes:
    """Return how much the TensorBoard loggers have written so far."""
    sizes = {}
    for logger in _tensorboards(trainer):
        with _only_warning("list TensorBoard's files"):
            logger.experiment.flush()
            sizes[logger.log_dir] = _event_files(logger.log_dir)
    return sizes


def rewind_events(trainer: Trainer, sizes: EventSizes) -> None:
    """Cut the event files back to earlier sizes. What they had gained goes to files that TensorBoard doesn't read.

    A purge event would not do: it drops all values from one step on, but each curve counts steps in its own way.
    """
    for logger in _tensorboards(trainer):
        # A logger without a fixed version has moved on to the next folder.
        for folder in [one for one in sizes if os.path.dirname(one) == os.path.dirname(logger.log_dir)]:
            if folder == logger.log_dir:
                logger.experiment.close()  # it opens a new file for its next value
            for name, size in _event_files(folder).items():
                if size > (kept := sizes[folder].get(name, 0)):
                    rest = f"{name.replace(_EVENTS, 'undone')}.{uuid.uuid4().hex[:8]}"
                    storage.cut_off(storage.join(folder, name), kept, storage.join(folder, rest))


class _Entry(TypedDict):
    """A file of a `ModelCheckpoint`. It is `abandoned` if the run has gone back to before it was written."""

    callback: str
    step: int
    score: float | None
    abandoned: bool


class Journal:
    """Notes the event files' sizes at the run's start, and each file that a `ModelCheckpoint` begins.

    Attributes:
        wants_save: Whether the run's folder has gained a file of Lightning's, from which a resume is not exact.
    """

    def __init__(self, trainer: Trainer, folder: str) -> None:
        self._trainer, self._folder, self._path = trainer, folder, storage.join(folder, JOURNAL)
        self._files: dict[str, _Entry] = {}
        self._first_sizes: EventSizes = {}
        self._has_saved = self.wants_save = False

    @contextlib.contextmanager
    def installed(self, resumed: str | None, *, is_explicit: bool) -> Iterator[None]:
        """Follow the callbacks in this block. `resumed` is the checkpoint that the fit goes on from."""
        trainer, self._has_saved = self._trainer, resumed is not None
        callbacks = {one.state_key: one for one in callbacks_of(trainer, ModelCheckpoint)}
        if callbacks or any(isinstance(logger, TensorBoardLogger) for logger in trainer.loggers):
            found = run_on_rank_zero(trainer.strategy, self._read, "AutoResume")
            # If the user has chosen the checkpoint, or removed all, the earlier records are another run's.
            if found and not is_explicit and (resumed is not None or not found["has_saved"]):
                self._first_sizes = found["first_sizes"]
                self._files = {path: entry for path, entry in found["files"].items() if entry["callback"] in callbacks}
        for path, entry in self._files.items():
            if entry["step"] >= trainer.global_step and path not in _tracked(callbacks[entry["callback"]]):
                entry["abandoned"] = True
        with contextlib.ExitStack() as patches:
            for callback in callbacks.values():
                patches.enter_context(around_name_check(callback, functools.partial(self._is_taken, callback)))
            if self._files:
                self._write()
            yield

    def mark_events(self, sizes: EventSizes) -> None:
        """Note the event files' sizes at the start of a run, or of its extension, after cutting them back to `sizes`.

        If an earlier process started there and ended before any save, they are cut back to where that one began.
        """
        rewind_events(self._trainer, self._first_sizes or sizes)
        self._first_sizes = event_sizes(self._trainer)
        if self._first_sizes:
            self._write()

    def after_save(self) -> None:
        """Note that the run has a checkpoint, which knows the event files' sizes from now on."""
        self.wants_save = False
        if not self._has_saved or self._first_sizes:
            self._has_saved, self._first_sizes = True, {}
            if self._files:
                self._write()
            else:
                self.close()

    def _is_taken(self, callback: ModelCheckpoint, exists: Callable[..., bool], path: str, trainer: Trainer) -> bool:
        """Let the callback write over an abandoned file, where it would add "-v1" to the name."""
        if not (path in self._files and self._files[path]["abandoned"]) and exists(path, trainer):
            return True
        is_last = os.path.basename(path).startswith(callback.CHECKPOINT_NAME_LAST)
        score = None if is_last else trainer.callback_metrics.get(callback.monitor or "")
        self._files[path] = _Entry(
            callback=callback.state_key,
            step=trainer.global_step,
            score=None if score is None else float(score),
            abandoned=False,
        )
        self._write()
        is_ours_too = storage.join(self._folder, os.path.basename(path)) == absolute(path)
        self.wants_save |= is_ours_too and discovery.has_lightnings_name(path) and not callback.save_weights_only
        return False

    def settle(self) -> None:
        """At the run's end, deal with abandoned files that an inexact rerun has not written again."""
        for callback in callbacks_of(self._trainer, ModelCheckpoint):
            own = {path: one for path, one in self._files.items() if one["callback"] == callback.state_key}
            if abandoned := {path: entry["score"] for path, entry in own.items() if entry["abandoned"]}:
                settle = functools.partial(_remove_abandoned, callback, abandoned)
                if best := run_on_rank_zero(self._trainer.strategy, settle, "AutoResume"):
                    _adopt(callback, best, abandoned[best])
        self._files = {}

    def close(self) -> None:
        """Remove the journal, after a save that makes it needless."""
        is_needed = any(entry["abandoned"] for entry in self._files.values())
        if self._trainer.is_global_zero and not is_needed:
            with _only_warning(f"remove {self._path!r}"):
                storage.remove(self._path)

    def _read(self) -> dict[str, Any] | None:
        if not storage.exists(self._path) or reading.find_damage(self._path):
            return None
        with storage.open_to_read(self._path) as file:
            return dict(torch.load(file, weights_only=True))

    def _write(self) -> None:
        if self._trainer.is_global_zero:
            content = {"has_saved": self._has_saved, "first_sizes": self._first_sizes, "files": self._files}
            with _only_warning(f"write {self._path!r}"):
                storage.write(content, self._path)


def _tracked(callback: ModelCheckpoint) -> set[str]:
    return {*callback.best_k_models, callback.best_model_path, callback.last_model_path}


def _remove_abandoned(callback: ModelCheckpoint, scores: dict[str, float | None]) -> str | None:
    """Delete the abandoned files. If one had replaced the best file, and nothing has beaten that, return it instead."""
    left = {path: score for path, score in scores.items() if storage.exists(path) and path not in _tracked(callback)}
    scored = {path: score for path, score in left.items() if score is not None}
    best = None
    if scored and callback.best_model_path and not storage.exists(callback.best_model_path):
        best = (min if callback.mode == "min" else max)(scored, key=scored.__getitem__)
        warnings.warn(
            f"AutoResume: the best checkpoint, {best!r}, is from steps that were repeated after a resume.", stacklevel=1
        )
    for path in left.keys() - {best}:
        storage.remove(path)
    return best


def _adopt(callback: ModelCheckpoint, path: str, score: float | None) -> None:
    """Make a file the callback's best, in place of the one that is gone."""
    gone, callback.best_model_path = callback.best_model_path, path
    callback.best_k_models.pop(gone, None)
    callback.best_model_score = callback.best_k_models[path] = torch.tensor(score)
    if callback.kth_best_model_path == gone:
        callback.kth_best_model_path, callback.kth_value = path, callback.best_model_score
