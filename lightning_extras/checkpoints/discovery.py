"""Find checkpoints by the numbers in their names, and prune old ones."""

import contextlib
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from lightning_extras.checkpoints import reading, storage
from lightning_extras.checkpoints.background import wait_for_saves
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from lightning_extras.checkpoints.filesystems import Location
from lightning_extras.config import values
from lightning_extras.config.errors import list_some

_OURS = re.compile(r"step_(?P<step>[0-9]+)_epoch_(?P<epoch>[0-9]+)\.pt")
_LIGHTNINGS = re.compile(r"epoch=(?P<epoch>[0-9]+)-step=(?P<step>[0-9]+)(?:-v(?P<version>[0-9]+))?\.ckpt")


class CheckpointName(NamedTuple):
    """A checkpoint's name, with the numbers that order it. At the same step and epoch, ours counts as newer."""

    step: int
    epoch: int
    ours: bool
    version: int
    name: str


def file_name(step: int, epoch: int) -> str:
    """Return the name of the checkpoint after `step` optimizer steps and `epoch` whole epochs.

    >>> file_name(500, 2)
    'step_500_epoch_2.pt'
    """
    return f"step_{step}_epoch_{epoch}.pt"


def has_our_name(path: str) -> bool:
    """Return whether a path ends in a name that `file_name` gives."""
    return _OURS.fullmatch(os.path.basename(path)) is not None


def has_lightnings_name(path: str) -> bool:
    """Return whether a path ends in a name that `ModelCheckpoint` gives by default."""
    return _LIGHTNINGS.fullmatch(os.path.basename(path)) is not None


def _newest_first(names: Iterable[str]) -> list[CheckpointName]:
    checkpoints = []
    for name in names:
        if match := _OURS.fullmatch(name):
            checkpoints.append(CheckpointName(int(match["step"]), int(match["epoch"]), True, 0, name))
        elif match := _LIGHTNINGS.fullmatch(name):
            version = int(match["version"] or 0)
            checkpoints.append(CheckpointName(int(match["step"]), int(match["epoch"]), False, version, name))
    return sorted(checkpoints, reverse=True)


def list_checkpoints(path: Location) -> list[CheckpointName]:
    """Return the checkpoints in a folder, newest first, once this process has finished writing."""
    if path != "":  # the working folder
        values.folder(path, "path")
    wait_for_saves()
    return _newest_first(storage.list_names(path))


def find_latest_epoch_and_step(path: Location) -> tuple[int, int]:
    """Return `(step, epoch)` of the newest `step_<n>_epoch_<m>.pt` in a folder, or `(0, -1)`. It reads names only.

    Args:
        path: The folder, as a path or an fsspec URL.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> torch.save({}, "step_500_epoch_2.pt")
        >>> lx.find_latest_epoch_and_step(".")
        (500, 2)
    """
    return next(((found.step, found.epoch) for found in list_checkpoints(path) if found.ours), (0, -1))


def find_latest_step(path: Location) -> int:
    """Return the highest step among the names `step_<n>_epoch_<m>.pt` in a folder, or 0.

    Args:
        path: The folder, as a path or an fsspec URL.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> torch.save({}, "step_500_epoch_2.pt")
        >>> lx.find_latest_step(".")
        500
    """
    return find_latest_epoch_and_step(path)[0]


def find_latest_epoch(path: Location, step: int) -> int:
    """Return the highest epoch among the names `step_<step>_epoch_<m>.pt` in a folder, or -1.

    Args:
        path: The folder, as a path or an fsspec URL.
        step: The step in the files' names.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> torch.save({}, "step_500_epoch_2.pt")
        >>> lx.find_latest_epoch(".", step=500)
        2
    """
    return next((found.epoch for found in list_checkpoints(path) if found.ours and found.step == step), -1)


def _find_damage(path: str) -> str | None:
    try:
        return reading.find_damage(path)
    except FileNotFoundError:
        return "it is a link to nothing, or has just been removed"


def newest_valid(path: Location, *, to_resume: bool = False, without: Collection[str] = ()) -> CheckpointName | None:
    """Return the newest checkpoint that is not damaged, and whose path is not in `without`.

    `to_resume` passes over those that hold only weights.
    """
    damaged: list[str] = []
    for found in list_checkpoints(path):
        if storage.join(path, found.name) in without:
            continue
        if damage := _find_damage(storage.join(path, found.name)):
            damaged.append(f"{found.name} ({damage})")
            continue
        if to_resume and not reading.can_resume(storage.join(path, found.name)):
            continue
        if damaged:
            message = f"Damaged in {os.fspath(path)!r}: {list_some(damaged)}. Using {found.name} instead."
            warnings.warn(message, stacklevel=3)
        return found
    if damaged:
        raise DamagedCheckpointError(
            f"No checkpoint in {os.fspath(path)!r} is valid: {list_some(damaged)}.\n"
            "Restore one from a backup, or move them away to start afresh."
        )
    return None


def latest_checkpoint(path: Location) -> str | None:
    """Return the newest valid checkpoint in a folder, or `None` if it holds no checkpoints.

    It knows `step_<n>_epoch_<m>.pt` and Lightning's `epoch=<m>-step=<n>.ckpt`. It passes over damaged files with a
    warning, and raises if all are damaged or the folder can't be read.

    Args:
        path: The folder, as a path or an fsspec URL.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> torch.save({"global_step": 500}, "step_500_epoch_2.pt")
        >>> torch.load(lx.latest_checkpoint("."))
        {'global_step': 500}
    """
    found = newest_valid(path)
    return None if found is None else storage.join(path, found.name)


def prune(folder: Location, written: str, keep: int | None, spare: str | None, milestones: set[str]) -> list[Exception]:
    """Delete unfinished files, and all but `keep` of our checkpoints up to `written`, once that one is verified.

    Files newer than `written` are damaged or belong to another history, so they are neither counted nor deleted.
    The same goes for the path `spare`. Milestones count, but stay. `milestones` collects their paths, so that each is
    opened only once. It returns the storage's errors, and raises only if `written` is damaged.
    """
    errors: list[Exception] = []
    names, surplus = [], []
    with _collecting(errors):
        names = storage.list_names(folder)
        storage.clear_leftovers(folder, names, _OURS.fullmatch)
    if keep is None:
        return errors
    (newest,) = _newest_first([written])
    older = [storage.join(folder, found.name) for found in _newest_first(names) if found.ours and found < newest]
    kept = 1
    for path in older:
        with _collecting(errors):
            if path == spare or not (path in milestones or reading.is_ours(path)):
                continue
            if kept < keep:
                kept += 1
            elif path in milestones or reading.is_milestone(path):
                milestones.add(path)
            else:
                surplus.append(path)
    if surplus and _is_verified(storage.join(folder, written), errors):
        for path in surplus:
            with _collecting(errors):
                storage.remove(path)
    return errors


def _is_verified(path: str, errors: list[Exception]) -> bool:
    """Read a new file back. The checksums in a sharded folder come from such a reading already."""
    try:
        damage = None if storage.is_folder(path) else reading.find_damage(path)
    except Exception as error:  # noqa: BLE001  # each back end has errors of its own
        errors.append(error)
        return False
    if damage:
        raise DamagedCheckpointError(f"{path!r} was just written, but {damage}. Check the disk; older files were kept.")
    return True


@contextlib.contextmanager
def _collecting(errors: list[Exception]) -> Iterator[None]:
    """Add an error in this block to the list, unless it only says that a file is gone."""
    try:
        yield
    except FileNotFoundError:
        pass
    except Exception as error:  # noqa: BLE001  # each back end has errors of its own
        errors.append(error)
