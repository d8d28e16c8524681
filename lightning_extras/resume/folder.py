"""A run's folder of checkpoints, as all of its ranks use it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from lightning_extras._compat import fit_loop
from lightning_extras.checkpoints import discovery, storage
from lightning_extras.checkpoints.background import Writer
from lightning_extras.checkpoints.checkpoint_io import SafeCheckpointIO
from lightning_extras.checkpoints.checksum import DamagedCheckpointError

T = TypeVar("T")


class RunFolder:
    """Chooses, saves and prunes. Every rank calls each method; rank 0 touches the files."""

    def __init__(self, trainer: Trainer, path: str, *, keep: int | None, background: bool) -> None:
        self._trainer, self.path, self._keep = trainer, path, keep
        self.writer = Writer(background)
        self._given: str | None = None
        # FSDP's strategies write files of their own, from every rank.
        self._sharded = type(trainer.strategy).save_checkpoint is not Strategy.save_checkpoint
        if self._sharded and not storage.is_local(path):
            raise ValueError(
                f"AutoResume: dirpath {path!r} is a URL, but {type(trainer.strategy).__name__} writes only to paths. "
                "Use a folder that every rank has mounted."
            )

    def choose(self, given: storage.Location | None, weights_only: bool | None) -> tuple[str | None, bool]:
        """Return the checkpoint to resume from, and whether the user named it. `given` is Lightning's choice."""
        path, named = self._on_rank_zero(lambda: self._choose(None if given is None else str(given), weights_only))
        self._given = storage.absolute(path) if path and named else None
        return path, named

    def _choose(self, given: str | None, weights_only: bool | None) -> tuple[str | None, bool]:
        storage.make_folder(self.path)  # a place that can't be written fails now, not after the first epoch
        if given is not None and given != fit_loop.requeue_checkpoint(self._trainer):
            if discovery.has_our_name(given):  # any other may be meant for a plugin of the user's
                storage.require_valid(given)
            return given, True
        newest = discovery.newest_valid(self.path)
        if given is not None and (newest is None or _step_of(given, weights_only) > newest.step):
            return given, False
        return None if newest is None else storage.join(self.path, newest.name), False

    def warn_if_behind(self, step: int) -> None:
        """Warn that a run from a named checkpoint shares its folder with later ones."""
        if self._trainer.is_global_zero and (later := discovery.list_checkpoints(self.path)) and later[0].step > step:
            warnings.warn(
                f"AutoResume: ckpt_path is at step {step}, but {self.path!r} holds {later[0].name}, which a run "
                "without ckpt_path would go on from. Use another dirpath to keep the two apart.",
                stacklevel=2,
            )

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Have Lightning read a verified file as it is, whichever plugin the user has."""
        return self._plugin(TorchCheckpointIO())

    def save(self, checkpoint: dict[str, Any], name: str) -> None:
        """Save and prune, in the background if that was asked for and the strategy allows it."""
        path = storage.join(self.path, name)

        def write(frozen: dict[str, Any]) -> None:
            storage.write(frozen, path)
            discovery.prune(self.path, name, self._keep, self._given)

        def publish(temporary: str) -> None:
            if damage := storage.find_damage(temporary):
                raise DamagedCheckpointError(
                    f"AutoResume: {type(self._trainer.strategy).__name__} wrote {temporary!r}, but {damage}. "
                    "Use DDP, FSDP or ModelParallelStrategy, with a folder that every rank has mounted."
                )
            storage.publish(temporary, path)
            discovery.prune(self.path, name, self._keep, self._given)

        if self._sharded:
            temporary = self._trainer.strategy.broadcast(storage.temporary_path(path))
            with self._plugin(SafeCheckpointIO()):
                self._trainer.strategy.save_checkpoint(checkpoint, temporary)
            self._trainer.strategy.barrier()
            self._on_rank_zero(lambda: publish(temporary))
        elif self._trainer.is_global_zero:
            self.writer.save(checkpoint, write)

    def wait(self) -> None:
        """Block every rank until the last save is on disk."""
        self._on_rank_zero(self.writer.wait)

    def _on_rank_zero(self, work: Callable[[], T]) -> T:
        """Share rank 0's result with the others, or its failure, so that none is left waiting."""
        strategy = self._trainer.strategy
        if self._trainer.is_global_zero:
            try:
                result = work()
            except Exception as error:
                strategy.broadcast((None, repr(error)))
                raise
            strategy.broadcast((result, None))
            return result
        nothing: Any = None
        result, failure = strategy.broadcast(nothing)
        if failure is not None:
            raise RuntimeError(f"AutoResume failed on rank 0: {failure}")
        return result

    @contextlib.contextmanager
    def _plugin(self, plugin: CheckpointIO) -> Iterator[None]:
        strategy = self._trainer.strategy
        users, strategy.checkpoint_io = strategy.checkpoint_io, plugin
        try:
            yield
        finally:
            strategy.checkpoint_io = users


def _step_of(path: str, weights_only: bool | None) -> int:
    """Return the step of a requeue's checkpoint, whose name doesn't tell, or -1 if it is damaged."""
    if damage := storage.find_damage(path):
        warnings.warn(f"AutoResume: passing over {path!r}, since {damage}.", stacklevel=2)
        return -1
    with storage.open_state(path) as file:
        return int(torch.load(file, map_location="meta", weights_only=weights_only)["global_step"])
