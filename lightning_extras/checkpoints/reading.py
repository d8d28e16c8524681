"""Open and verify a checkpoint, which is a file or a folder of shards, and read the stamp of the job that wrote it."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypedDict, cast

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_extras.checkpoints import checksum, shards, storage
from lightning_extras.checkpoints.filesystems import Location

# What the package adds to a checkpoint. `docs/checkpoint-format.md` describes each key.
VERSION = 3
STATE_KEY = "lightning_extras"
CONFIG_KEY = "lightning_extras_config"
SUMS_KEY = "lightning_extras_epoch_log"
TERMS_KEY = "lightning_extras_terms"
GROUPS_KEY = "lightning_extras_groups"
STAMP_KEY = "lightning_extras_stamp"
_MARK = "lightning_extras stamp "


class PlainReader(TorchCheckpointIO):
    """Loads a file as Lightning does, from any path, and never falls back to the unsafe unpickler."""

    def load_checkpoint(
        self, path: str | Path, map_location: Callable[..., Any] | None = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        with storage.open_to_read(path) as file:
            checkpoint = torch.load(file, map_location or (lambda on_cpu, _: on_cpu), weights_only=weights_only)
        return cast(dict[str, Any], checkpoint)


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


class Stamp(TypedDict):
    """Who wrote a checkpoint, and what its run had written by then. `docs/checkpoint-format.md` describes each key."""

    job: str
    number: int
    jobs: dict[str, int]
    origin: str | None
    spared: list[str]
    logs: list[dict[str, Any]]
    file: dict[str, Any] | None


def stamp_as_text(stamp: Stamp) -> str:
    """Return the value for a checkpoint's `STAMP_KEY`."""
    return _MARK + json.dumps(stamp)


def read_stamp(path: str) -> Stamp | None:
    """Return a checkpoint's stamp, or None if it has none, or is damaged or gone. Any other failure raises."""
    try:
        with open_state(path) as file, zipfile.ZipFile(file) as archive:
            pickled = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        _, found, text = pickled.rpartition(_MARK.encode())
        stamp: Stamp | None = json.JSONDecoder().raw_decode(text.decode("latin-1"))[0] if found else None
    except (FileNotFoundError, zipfile.BadZipFile, ValueError, RuntimeError, EOFError):
        return None
    return stamp


def fingerprint(path: str) -> str:
    """Return a digest that a checkpoint shares with its copies. It is of the zip file's checksums, or else the path."""
    try:
        with open_state(path) as file, zipfile.ZipFile(file) as archive:
            text = repr([(member.CRC, member.file_size) for member in archive.infolist()])
    except (OSError, zipfile.BadZipFile, ValueError):  # it may be meant for a plugin of the user's
        text = path
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
