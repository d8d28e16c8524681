"""The plugin that gives any checkpoint callback atomic, checksummed saves."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO

from lightning_extras.checkpoints import reading, retries, storage
from lightning_extras.checkpoints.background import SaveQueue, wait_for_saves
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.config.values import flag

_log = logging.getLogger(__name__)


class SafeCheckpointIO(CheckpointIO):
    """Save checkpoints atomically and with a checksum, and refuse to load a damaged one.

    This plugin is for `ModelCheckpoint` and `trainer.save_checkpoint`. Plain `torch.load` still opens the files.

    Args:
        background: Write from a thread, out of one extra copy of the state. A failure is raised by the next save or
            load, or at the end of the run.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(plugins=[lx.SafeCheckpointIO(background=True)])
    """

    def __init__(self, background: bool = False) -> None:
        super().__init__()
        self.background = flag(background, "SafeCheckpointIO: background")
        self._writer = SaveQueue(background)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        """Write `checkpoint` atomically. If the storage fails, try again for a few seconds."""
        if storage_options is not None:
            raise TypeError(
                "SafeCheckpointIO: storage_options is not supported, since a load could not repeat it. "
                "Configure the file system through fsspec's own config or its environment variables."
            )
        self._writer.save(checkpoint, partial(_write, path=absolute(path)))

    def load_checkpoint(
        self, path: str | Path, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Verify a checkpoint and load it, onto the CPU unless `map_location` says otherwise."""
        self._writer.wait()
        wait_for_saves()
        reading.require_valid(path)
        return reading.PlainReader().load_checkpoint(path, map_location, weights_only)

    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete a checkpoint, once the saves before this call have succeeded."""
        self._writer.then(partial(_remove, absolute(path)))

    def teardown(self) -> None:
        """Wait for the last save."""
        self._writer.close()


def _write(checkpoint: dict[str, Any], path: str) -> None:
    if errors := retries.retry(partial(storage.write, checkpoint, path)):
        _log.warning("SafeCheckpointIO: saved %r at try %d, after %r.", path, len(errors) + 1, errors[0])


def _remove(path: str) -> None:
    try:
        storage.remove(path)
    except Exception as error:  # noqa: BLE001  # each back end has errors of its own
        _log.warning("SafeCheckpointIO: could not delete %r: %r", path, error)
