"""Write a Trainer's checkpoint safely: as one file from rank 0, or as a folder of shards from every rank."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.strategies.xla import XLAStrategy

from lightning_extras.checkpoints import storage
from lightning_extras.checkpoints.background import SaveQueue
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from lightning_extras.distributed import run_on_rank_zero


class FileWriter:
    """Writes one file from rank 0, through a queue that may run in the background."""

    def __init__(self, strategy: Strategy, queue: SaveQueue) -> None:
        self._strategy, self._queue = strategy, queue

    def save(self, checkpoint: dict[str, Any], path: str, then: Callable[[], None], *, milestone: bool) -> None:
        """Save the checkpoint, and call `then` on rank 0 once it is complete. Every rank must call this."""
        if self._strategy.is_global_zero:
            self._queue.save(checkpoint, partial(storage.write, path=path, milestone=milestone))
            self._queue.then(then)


class _WholeFileIO(TorchCheckpointIO):
    """Writes our kind of file for a strategy that gathers its shards into one."""

    def __init__(self, milestone: bool) -> None:
        super().__init__()
        self._milestone = milestone

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        storage.write(checkpoint, path, self._milestone)


class ShardWriter:
    """Has the strategy write its shards under a temporary name, and renames them once every rank is done."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def save(self, checkpoint: dict[str, Any], path: str, then: Callable[[], None], *, milestone: bool) -> None:
        """Save the checkpoint, and call `then` on rank 0 once it is complete. Every rank must call this."""
        strategy = self._strategy
        temporary = strategy.broadcast(storage.temporary_path(path))

        def publish() -> None:
            if damage := storage.find_damage(temporary):
                raise DamagedCheckpointError(
                    f"AutoResume: {type(strategy).__name__} wrote {temporary!r}, but {damage}. "
                    "Use DDP, FSDP or ModelParallelStrategy, with a folder that every rank has mounted."
                )
            if milestone and Path(temporary).is_dir():
                Path(temporary, storage.SHARDED_MILESTONE).touch()
            storage.publish(temporary, path)
            then()

        with using_plugin(strategy, _WholeFileIO(milestone)):
            strategy.save_checkpoint(checkpoint, temporary)
        strategy.barrier()
        run_on_rank_zero(strategy, publish, "AutoResume")


def choose_writer(strategy: Strategy, folder: str, queue: SaveQueue) -> FileWriter | ShardWriter:
    """Return the writer for a strategy. One that shards the model tells Lightning to restore it after its set-up."""
    if not strategy.restore_checkpoint_after_setup and not isinstance(strategy, XLAStrategy):
        return FileWriter(strategy, queue)
    if not storage.is_local(folder):
        raise ValueError(
            f"AutoResume: dirpath {folder!r} is a URL, but {type(strategy).__name__} writes only to paths. "
            "Use a folder that every rank has mounted."
        )
    return ShardWriter(strategy)


@contextlib.contextmanager
def using_plugin(strategy: Strategy, plugin: CheckpointIO) -> Iterator[None]:
    """Have the strategy read and write checkpoints with `plugin`, in place of the user's."""
    original, strategy.checkpoint_io = strategy.checkpoint_io, plugin
    try:
        yield
    finally:
        strategy.checkpoint_io = original
