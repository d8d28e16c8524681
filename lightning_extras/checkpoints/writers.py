"""Write a Trainer's checkpoint safely: as one file from rank 0, or as a folder of shards from every rank."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from lightning.pytorch.strategies.xla import XLAStrategy

from lightning_extras._compat.packages import both, is_a
from lightning_extras._utils.nests import tensors_in
from lightning_extras._utils.ranks import gather, is_sharded, run_on_rank_zero
from lightning_extras.checkpoints import checksum, reading, shards, storage
from lightning_extras.checkpoints.background import SaveQueue
from lightning_extras.checkpoints.filesystems import is_local
from lightning_extras.checkpoints.storage import SaveRefusedError, is_retryable

T = TypeVar("T")
Save = Callable[[dict[str, Any]], None]


class FileWriter:
    """Writes one file from rank 0."""

    def __init__(self, strategy: Strategy, background: bool) -> None:
        self._strategy, self._background = strategy, background
        self.queue = SaveQueue(background)

    def submit(self, checkpoint: dict[str, Any], save: Save) -> None:
        """Have `save` called with the checkpoint, now or in the background, on the ranks that write."""
        if not self._background:
            run_on_rank_zero(self._strategy, lambda: save(checkpoint))
        elif self._strategy.is_global_zero:
            self.queue.save(checkpoint, save)

    def run_on_all_writers(self, work: Callable[[], T]) -> list[T]:
        """Inside `save`, call `work` on each rank that writes, and return their results. If one fails, all raise."""
        return [work()]

    def write(self, checkpoint: dict[str, Any], path: str, *, milestone: bool) -> None:
        """Inside `save`, write the checkpoint."""
        storage.write(checkpoint, path, milestone)

    def close(self) -> None:
        """Wait for the last save, and free what the saves have used."""
        self.queue.close()


class ShardWriter:
    """Writes from every rank under a temporary name, adds checksums, and renames the result.

    Its methods are those of `FileWriter`. It writes `ModelParallelStrategy`'s shards itself, which can be done in the
    background. Any other strategy writes its own, in the foreground.
    """

    def __init__(self, strategy: Strategy, background: bool) -> None:
        self._strategy, self._background = strategy, background
        self.queue = SaveQueue(background)
        self._rank: int = strategy.global_rank  # type: ignore[attr-defined]
        self._group: Any = None  # for the thread, whose collectives must not mix with those of training

    def submit(self, checkpoint: dict[str, Any], save: Save) -> None:
        if not (self._background and self._knows_layout(checkpoint) and torch.distributed.is_gloo_available()):
            save(checkpoint)
            return
        if self._group is None:
            self._group = torch.distributed.new_group(backend="gloo")
        if not self._strategy.is_global_zero:
            checkpoint = {key: checkpoint[key] for key in ("state_dict", "optimizer_states") if key in checkpoint}
        self.queue.save(checkpoint, save)

    def run_on_all_writers(self, work: Callable[[], T]) -> list[T]:
        result: Any = None
        error = None
        try:
            result = work()
        except Exception as own:  # noqa: BLE001  # raised below, once the other ranks know of it
            error = own
        try:
            outcomes = gather((result, error and _portable(error, self._rank)), self._group)
        except RuntimeError as lost:
            raise SaveRefusedError(f"AutoResume: a rank has not answered during a save: {lost}") from lost
        failures = [failure for _, failure in outcomes if failure is not None]
        if failures:
            first = min(failures, key=is_retryable)  # all ranks must decide alike whether to try again
            raise error if error is not None and is_retryable(error) == is_retryable(first) else first
        return [result for result, _ in outcomes]

    def write(self, checkpoint: dict[str, Any], path: str, *, milestone: bool) -> None:
        temporary = self.run_on_all_writers(lambda: storage.temporary_path(path))[0]
        with storage.removed_on_failure(temporary):
            if self._knows_layout(checkpoint):
                self.run_on_all_writers(lambda: self._write_shards(checkpoint, temporary))
            else:
                self.run_on_all_writers(lambda: self._have_strategy_write(checkpoint, temporary, milestone))
                self._strategy.barrier()
            digests = self.run_on_all_writers(lambda: self._seal_own_files(temporary))
            self.run_on_all_writers(lambda: self._publish(temporary, path, digests, milestone))

    def close(self) -> None:
        try:
            self.queue.close()
        finally:
            if self._group is not None:
                torch.distributed.destroy_process_group(self._group)
                self._group = None

    def _knows_layout(self, checkpoint: dict[str, Any]) -> bool:
        is_stock = type(self._strategy).save_checkpoint in [
            kind.save_checkpoint for kind in both(ModelParallelStrategy)
        ]
        return is_stock and any(map(is_sharded, tensors_in(checkpoint.get("state_dict"))))

    def _write_shards(self, checkpoint: dict[str, Any], folder: str) -> None:
        """Write the folder that `ModelParallelStrategy` would."""
        rest = dict(checkpoint)
        sharded = {"state_dict": rest.pop("state_dict")}
        sharded |= {f"optimizer_{index}": state for index, state in enumerate(rest.pop("optimizer_states", []))}
        shards.save(sharded, folder, self._group)
        if self._strategy.is_global_zero:
            with open(os.path.join(folder, shards.STATE), "wb") as file:
                checksum.dump(rest, file)

    def _have_strategy_write(self, checkpoint: dict[str, Any], path: str, milestone: bool) -> None:
        with using_plugin(self._strategy, _WholeFileIO(milestone)), shards.plain_errors():
            self._strategy.save_checkpoint(dict(checkpoint), path)  # it takes the shards out of the dict

    def _seal_own_files(self, folder: str) -> dict[str, str]:
        """Sync the files that this rank has written, and return their checksums."""
        names = os.listdir(folder) if os.path.isdir(folder) else []
        own = [name for name in names if shards.rank_of(name) == self._rank]
        files = [name for name in own if os.path.isfile(os.path.join(folder, name))]
        for name in files:
            storage.sync(os.path.join(folder, name))
        return {name: shards.digest_of(folder, name) for name in files}

    def _publish(self, temporary: str, path: str, digests: list[dict[str, str]], milestone: bool) -> None:
        if not self._strategy.is_global_zero:
            return
        is_folder = os.path.isdir(temporary)
        if is_folder:  # first, since a change to the folder also refreshes this node's cached listing of it
            shards.write_checksums(temporary, {name: digest for own in digests for name, digest in own.items()})
        if damage := shards.find_missing(temporary) if is_folder else reading.find_damage(temporary):
            raise checksum.DamagedCheckpointError(
                f"AutoResume: {type(self._strategy).__name__} wrote {temporary!r}, but {damage}. "
                "Use DDP, FSDP or ModelParallelStrategy, with a folder that every rank has mounted."
            )
        if milestone and is_folder:
            Path(temporary, shards.MILESTONE).touch()
        storage.publish(temporary, path)


class _WholeFileIO(TorchCheckpointIO):
    """Writes our kind of file for a strategy that gathers its shards into one."""

    def __init__(self, milestone: bool) -> None:
        super().__init__()
        self._milestone = milestone

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        storage.write(checkpoint, path, self._milestone)


def _portable(error: Exception, rank: int) -> Exception:
    """Return a stand-in for an error that other ranks can unpickle, and that they treat in the same way."""
    if isinstance(error, FloatingPointError):
        return FloatingPointError(str(error))
    kind = OSError if is_retryable(error) else SaveRefusedError
    return kind(f"AutoResume failed on rank {rank}: {error!r}")


def choose_writer(strategy: Strategy, folder: str, background: bool) -> FileWriter | ShardWriter:
    """Return the writer for a strategy. One that shards the model tells Lightning to restore it after its set-up."""
    if not strategy.restore_checkpoint_after_setup and not is_a(strategy, XLAStrategy):
        return FileWriter(strategy, background)
    if not is_local(folder):
        raise ValueError(
            f"AutoResume: dirpath {folder!r} is a URL, but {type(strategy).__name__} writes only to paths. "
            "Use a folder that every rank has mounted."
        )
    return ShardWriter(strategy, background)


@contextlib.contextmanager
def using_plugin(strategy: Strategy, plugin: CheckpointIO) -> Iterator[None]:
    """Have the strategy read and write checkpoints with `plugin`, in place of the user's."""
    original, strategy.checkpoint_io = strategy.checkpoint_io, plugin
    try:
        yield
    finally:
        strategy.checkpoint_io = original
