"""Open and verify a checkpoint, which is a file or a folder of shards."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_extras.checkpoints import checksum, shards, storage
from lightning_extras.checkpoints.filesystems import Location


class PlainReader(TorchCheckpointIO):
    """Loads a file as Lightning does, from any path, and never falls back to the unsafe unpickler."""

    def load_checkpoint(
        self, path: str | Path, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        with storage.open_to_read(path) as file:
            checkpoint: dict[str, Any] = torch.load(file, map_location or _stay_on_cpu, weights_only=weights_only)
        return checkpoint


def _stay_on_cpu(data: Any, device: str) -> Any:
    return data


def open_state(path: Location) -> IO[bytes]:
    """Open a checkpoint file, or the file of a sharded folder that holds all but the shards."""
    return storage.open_to_read(storage.join(path, shards.STATE) if storage.is_folder(path) else path)


def find_damage(path: Location) -> str | None:
    """Return what is wrong with a checkpoint, or `None`. A failure to read it raises."""
    if storage.is_folder(path):
        return shards.find_damage(path)
    with storage.open_to_read(path) as file:
        return checksum.find_damage(file)


def require_valid(path: Location) -> None:
    """Raise if a checkpoint is damaged."""
    if damage := find_damage(path):
        raise checksum.DamagedCheckpointError(f"{os.fspath(path)!r} is damaged: {damage}. Load an earlier checkpoint.")


def is_ours(path: Location) -> bool:
    """Return whether this is a file with our checksum or a finished sharded folder, without reading it through."""
    if storage.is_folder(path):
        return shards.is_finished(path)
    with storage.open_to_read(path) as file:
        return checksum.has_checksum(file)


def is_milestone(path: Location) -> bool:
    """Return whether a checkpoint was saved for `keep_every`."""
    if storage.is_folder(path):
        return shards.MILESTONE in storage.list_names(path)
    with storage.open_to_read(path) as file:
        return checksum.is_milestone(file)


def can_resume(path: Location) -> bool:
    """Return whether a valid checkpoint holds the state of a run, and not only weights."""
    with open_state(path) as file:
        return checksum.has_training_state(file)
