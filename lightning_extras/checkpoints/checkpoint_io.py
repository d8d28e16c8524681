"""The plugin that gives any checkpoint callback atomic, checksummed saves."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from lightning_extras.checkpoints import storage
from lightning_extras.checkpoints.background import SaveQueue, wait_for_saves
from lightning_extras.config.values import flag


class SafeCheckpointIO(CheckpointIO):
    """Saves checkpoints atomically and with a checksum, and refuses to load a damaged one.

    Use it as `Trainer(plugins=[lx.SafeCheckpointIO()])`. Plain `torch.load` still opens the files.

    Args:
        background: Write from a thread, out of one extra copy of the state. A failure is raised by the next save or
            load, or at the end of the run.
    """

    def __init__(self, background: bool = False) -> None:
        super().__init__()
        self.background = flag(background, "SafeCheckpointIO: background")
        self._writer = SaveQueue(background)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        """Write `checkpoint` beside `path`, sync it and rename it."""
        if storage_options is not None:
            raise TypeError(
                "SafeCheckpointIO: storage_options is not supported, since a load could not repeat it. "
                "Configure the file system through fsspec's own config or its environment variables."
            )
        self._writer.save(checkpoint, partial(storage.write, path=storage.absolute(path)))

    def load_checkpoint(
        self, path: str | Path, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify a checkpoint and load it, onto the CPU unless `map_location` says otherwise."""
        self._writer.wait()
        wait_for_saves()
        storage.require_valid(path)
        # Lightning would fall back to the unsafe unpickler for an http URL.
        if weights_only is None and not storage.is_local(path):
            weights_only = True
        return TorchCheckpointIO().load_checkpoint(path, map_location or (lambda data, _: data), weights_only)

    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete a checkpoint, once the saves before this call have succeeded."""
        self._writer.then(partial(storage.remove, storage.absolute(path)))

    def teardown(self) -> None:
        """Wait for the last save."""
        self._writer.close()
