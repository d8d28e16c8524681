"""Atomic, durable files on a disk or behind an fsspec URL."""

import contextlib
import os
import posixpath
import re
import uuid
from collections.abc import Callable
from typing import IO, Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_extras.checkpoints import checksum
from lightning_extras.checkpoints.forking import forks_allowed

Location = str | os.PathLike[str]

_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{12}\.partial")
# What Lightning writes last into the folder of a sharded checkpoint, and the index of its shards.
_SHARDED_STATE, _SHARDED_INDEX = "meta.pt", ".metadata"
SHARDED_MILESTONE = "milestone"  # an empty file in a sharded folder that is never pruned


def _resolve(path: Location) -> tuple[AbstractFileSystem, str]:
    filesystem, inner = url_to_fs(os.fspath(path))
    return filesystem, inner


def is_local(path: Location) -> bool:
    """Return whether `path` is on this machine's file system."""
    return isinstance(_resolve(path)[0], LocalFileSystem)


def absolute(path: Location) -> str:
    """Return a URL as it is, and a local path in the form that survives a change of directory."""
    return _resolve(path)[1] if is_local(path) else os.fspath(path)


def join(folder: Location, name: str) -> str:
    """Return the path or URL of `name` in `folder`."""
    return posixpath.join(absolute(folder), name)


def list_names(folder: Location) -> list[str]:
    """Return the names in a folder, from one fresh listing. A missing folder is empty; an unreadable one raises."""
    filesystem, inner = _resolve(folder)
    filesystem.invalidate_cache()
    try:
        entries: list[str] = filesystem.ls(inner, detail=False)
    except FileNotFoundError:
        return []
    if entries == [inner]:
        raise NotADirectoryError(f"{os.fspath(folder)!r} is a file. Name the folder that holds the checkpoints.")
    return [posixpath.basename(entry.rstrip("/")) for entry in entries]


def file_sizes(folder: Location) -> dict[str, int]:
    """Return the size of each file in a folder, by its name. A missing folder is empty."""
    filesystem, inner = _resolve(folder)
    filesystem.invalidate_cache()
    entries = filesystem.ls(inner, detail=True) if filesystem.isdir(inner) else []
    return {posixpath.basename(entry["name"]): entry["size"] for entry in entries if entry["type"] == "file"}


def exists(path: Location) -> bool:
    """Return whether there is a file or folder at `path`."""
    filesystem, inner = _resolve(path)
    return bool(filesystem.exists(inner))


def cut_off(path: Location, size: int, rest: Location) -> None:
    """Shorten a file to `size` bytes, after writing the others to the file `rest`. For 0, the file is removed."""
    filesystem, inner = _resolve(path)
    filesystem.pipe_file(_resolve(rest)[1], filesystem.cat_file(inner, start=size))
    if size == 0:
        filesystem.rm_file(inner)
    elif is_local(path):
        os.truncate(inner, size)
    else:
        filesystem.pipe_file(inner, filesystem.cat_file(inner, end=size))


def make_folder(folder: Location) -> None:
    """Create a folder and its parents."""
    filesystem, inner = _resolve(folder)
    filesystem.makedirs(inner, exist_ok=True)


def remove(path: Location) -> None:
    """Delete a file or folder, if it is there."""
    filesystem, inner = _resolve(path)
    with contextlib.suppress(FileNotFoundError):
        filesystem.rm(inner, recursive=filesystem.isdir(inner))


def temporary_path(path: Location) -> str:
    """Return a new, hidden name beside `path`."""
    folder, name = posixpath.split(absolute(path))
    return posixpath.join(folder, f".{name}.{uuid.uuid4().hex[:12]}.partial")


def clear_leftovers(folder: Location, names: list[str], is_target: Callable[[str], object]) -> None:
    """Delete those of `names` that an interrupted save left behind, if `is_target` accepts the intended name."""
    for name in names:
        if (match := _TEMPORARY.fullmatch(name)) and is_target(match[1]):
            remove(join(folder, name))


def write(checkpoint: dict[str, Any], path: Location, milestone: bool = False) -> None:
    """Save a checkpoint with its checksum. Whatever happens, `path` holds the whole old file or the whole new one."""
    folder, name = posixpath.split(absolute(path))
    temporary = temporary_path(path)
    filesystem, inner = _resolve(temporary)
    make_folder(folder)
    clear_leftovers(folder, list_names(folder), name.__eq__)
    try:
        with filesystem.open(inner, "wb") as file:
            checksum.dump(checkpoint, file, milestone)
        publish(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):  # the first failure is the one to report
            remove(temporary)
        raise


def publish(temporary: str, path: Location) -> None:
    """Sync a finished file or sharded folder, and give it its name."""
    (filesystem, source), (_, target) = _resolve(temporary), _resolve(path)
    if not is_local(path):
        filesystem.mv(source, target)
        return
    if os.path.isdir(source):
        for name in os.listdir(source):
            _sync(os.path.join(source, name))
        if os.path.lexists(target):  # a folder can't be replaced in one step; pruning clears the old one
            os.replace(target, temporary_path(target))
    _sync(source)
    os.replace(source, target)
    _sync(os.path.dirname(target))


def _sync(path: str) -> None:
    is_folder = os.path.isdir(path)
    if is_folder and os.name == "nt":  # Windows can't open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        with forks_allowed():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_state(path: Location) -> IO[bytes]:
    """Open a checkpoint file, or the file of a sharded folder that holds all but the shards."""
    filesystem, inner = _resolve(path)
    file: IO[bytes] = filesystem.open(posixpath.join(inner, _SHARDED_STATE) if filesystem.isdir(inner) else inner, "rb")
    return file


def _is_unfinished_folder(path: Location) -> bool:
    filesystem, inner = _resolve(path)
    return filesystem.isdir(inner) and not {_SHARDED_STATE, _SHARDED_INDEX} <= set(list_names(path))


def find_damage(path: Location) -> str | None:
    """Return what is wrong with a checkpoint file or sharded folder, or `None`. A failure to read it raises."""
    if _is_unfinished_folder(path):
        return "it is an unfinished folder"
    with open_state(path) as file:
        return checksum.find_damage(file)


def require_valid(path: Location) -> None:
    """Raise if a checkpoint is damaged."""
    if damage := find_damage(path):
        raise checksum.DamagedCheckpointError(f"{os.fspath(path)!r} is damaged: {damage}. Load an earlier checkpoint.")


def is_ours(path: Location) -> bool:
    """Return whether this is a file with our checksum or a finished sharded folder, without reading it through."""
    filesystem, inner = _resolve(path)
    if filesystem.isdir(inner):
        return not _is_unfinished_folder(path)
    with open_state(path) as file:
        return checksum.has_checksum(file)


def is_milestone(path: Location) -> bool:
    """Return whether a checkpoint was saved for `keep_every`."""
    filesystem, inner = _resolve(path)
    if filesystem.isdir(inner):
        return SHARDED_MILESTONE in list_names(path)
    with open_state(path) as file:
        return checksum.is_milestone(file)


def can_resume(path: Location) -> bool:
    """Return whether a valid checkpoint holds the state of a run, and not only weights."""
    with open_state(path) as file:
        return checksum.has_training_state(file)
