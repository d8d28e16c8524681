"""Name a run's checkpoints, find them by the numbers in their names, and delete the old ones."""

import itertools
import os
import posixpath
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from lightning_extras._utils.messages import redacting_errors, warn
from lightning_extras.checkpoints import reading, storage
from lightning_extras.checkpoints.background import wait_for_saves
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from lightning_extras.checkpoints.filesystems import Location
from lightning_extras.config import values
from lightning_extras.config.errors import list_some

_OURS = re.compile(r"step_(?P<step>[0-9]+)_epoch_(?P<epoch>[0-9]+)(?:-v(?P<version>[0-9]+))?\.pt")
_LIGHTNINGS = re.compile(r"epoch=(?P<epoch>[0-9]+)-step=(?P<step>[0-9]+)(?:-v(?P<version>[0-9]+))?\.ckpt")


class CheckpointName(NamedTuple):
    """A checkpoint's name, with the numbers that order it. At the same step and epoch, ours counts as newer."""

    step: int
    epoch: int
    ours: bool
    version: int
    name: str


def file_name(step: int, epoch: int, version: int = 0) -> str:
    """Return the name of the checkpoint after `step` optimizer steps and `epoch` whole epochs.

    >>> file_name(500, 2), file_name(500, 2, version=1)
    ('step_500_epoch_2.pt', 'step_500_epoch_2-v1.pt')
    """
    return f"step_{step}_epoch_{epoch}{f'-v{version}' if version else ''}.pt"


def has_our_name(path: str) -> bool:
    """Return whether a path ends in a name that `file_name` gives."""
    return _OURS.fullmatch(os.path.basename(path)) is not None


def step_of(path: str) -> int:
    """Return the step in the name of a checkpoint that `list_checkpoints` has found."""
    return _newest_first([os.path.basename(path)])[0].step


def has_lightnings_name(path: str) -> bool:
    """Return whether a path ends in a name that `ModelCheckpoint` gives by default."""
    return _LIGHTNINGS.fullmatch(os.path.basename(path)) is not None


def _newest_first(names: Iterable[str]) -> list[CheckpointName]:
    checkpoints = []
    for name in names:
        if match := _OURS.fullmatch(name) or _LIGHTNINGS.fullmatch(name):
            step, epoch, version = (int(match[part] or 0) for part in ("step", "epoch", "version"))
            checkpoints.append(CheckpointName(step, epoch, match.re is _OURS, version, name))
    return sorted(checkpoints, reverse=True)


@redacting_errors()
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


@redacting_errors()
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
            warn(f"Damaged in {os.fspath(path)!r}: {list_some(damaged)}. Using {found.name} instead.")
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


def paths_before(path: str) -> list[str]:
    """Return the paths of the older files with our names beside a checkpoint, the oldest first."""
    folder, name = posixpath.split(path)
    (newest,) = _newest_first([name])
    older = [found for found in _newest_first(storage.list_names(folder)) if found.ours and found < newest]
    return [storage.join(folder, found.name) for found in reversed(older)]


class RunFiles:
    """The checkpoints of one run in its folder. The folder is listed once, so a save costs the same all run long."""

    def __init__(self, folder: str, keep: int | None, is_own: Callable[[str], bool]) -> None:
        """`is_own` tells whether the run has written the file at a path, and may delete it."""
        self._folder, self._keep, self._is_own = folder, keep, is_own
        self._paths: deque[str] | None = None  # the oldest first
        self._written: list[str] = []  # not among those yet

    def path_for(self, step: int, epoch: int) -> str:
        """Return where to save. If a file that must stay has the name, it gets a version, as in Lightning."""
        paths = (storage.join(self._folder, file_name(step, epoch, number)) for number in itertools.count())
        return next(path for path in paths if not storage.exists(path) or self._may_go(path))

    def prune(self, written: str) -> None:
        """Delete all but `keep` of the run's checkpoints, once `written` is verified. Milestones count, but stay.

        What a failure leaves is tried again at the next call.
        """
        if self._keep is None:
            return
        self._written.append(written)
        if self._paths is None:
            self._paths = deque(filter(self._is_own, paths_before(self._written[0])))
        self._paths.extend(path for path in dict.fromkeys(self._written) if path not in self._paths)
        self._written.clear()
        surplus = list(itertools.islice(self._paths, max(0, len(self._paths) - self._keep)))
        if surplus:
            _verify(written)
        failure = None
        for path in surplus:
            try:
                if self._may_go(path):
                    storage.remove(path)
                self._paths.remove(path)
            except Exception as error:  # noqa: BLE001  # raised below, so that one such file doesn't keep all the others
                failure = error
        if failure is not None:
            raise failure

    def _may_go(self, path: str) -> bool:
        return self._is_own(path) and reading.is_ours(path) and not reading.is_milestone(path)


def _verify(path: str) -> None:
    """Read a new file back. The checksums in a sharded folder come from such a reading already."""
    if not storage.is_folder(path) and (damage := reading.find_damage(path)):
        raise DamagedCheckpointError(f"{path!r} was just written, but {damage}. Check the disk; older files were kept.")
