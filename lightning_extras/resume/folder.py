"""Take the run's folder from any other job, and choose the checkpoint in it that a fit goes on from."""

import contextlib
import os
import socket
import time
from collections.abc import Collection, Iterator

import torch
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of, last_checkpoints
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import gather, run_on_rank_zero
from lightning_extras.checkpoints import discovery, reading, storage
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from lightning_extras.checkpoints.claim import FolderClaim
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.config.errors import list_some
from lightning_extras.resume.history import History

# Seconds for a file that another node has written. An NFS client remembers for up to 60 that a name was missing.
VISIBLE_WITHIN = 70.0


@contextlib.contextmanager
def occupied(trainer: Trainer, folder: str) -> Iterator[FolderClaim]:
    """Hold the folder inside this block. Every rank must enter it, and rank 0 holds the claim."""
    claim = FolderClaim(folder)
    with contextlib.ExitStack() as held:

        def take() -> str | None:
            storage.make_folder(folder)  # a folder that can't be made fails now, not after the first epoch
            held.enter_context(claim)
            _clear_leftovers(folder)
            return claim.path if claim.is_written else None

        probe = run_on_rank_zero(trainer.strategy, take)
        if probe is not None and trainer.world_size > 1:
            _require_shared(trainer, folder, probe)
        yield claim


def _clear_leftovers(folder: str) -> None:
    try:
        storage.clear_leftovers(folder, storage.list_names(folder), discovery.has_our_name)
        storage.abort_uploads(folder, discovery.has_our_name)
    except Exception as error:  # noqa: BLE001  # each back end has errors of its own
        warn(f"AutoResume: could not clear unfinished saves from {folder!r}: {error!r}")


def _require_shared(trainer: Trainer, folder: str, probe: str) -> None:
    """Raise on all ranks unless each sees the file that rank 0 has just written."""
    deadline = time.monotonic() + VISIBLE_WITHIN
    while not (is_seen := storage.exists(probe)) and time.monotonic() < deadline:
        time.sleep(0.1)
    ranks = gather(None if is_seen else f"rank {trainer.global_rank} on {socket.gethostname()}")
    if apart := [rank for rank in ranks if rank is not None]:
        raise ValueError(
            f"AutoResume: dirpath {folder!r} is not the folder that rank 0 sees for {list_some(apart)}, so the job "
            "could not resume. Use a folder that every node has mounted, or the URL of an object store."
        )


def newest_in(folder: str, without: Collection[str] = ()) -> str | None:
    """Return the path of the folder's newest valid checkpoint that holds the state of a run."""
    found = discovery.newest_valid(folder, to_resume=True, without=without)
    return None if found is None else storage.join(folder, found.name)


def choose(
    trainer: Trainer, folder: str, given: str | None, config_digest: str, weights_only: bool | None
) -> tuple[str | None, bool]:
    """Return the checkpoint to go on from, and whether the user has chosen it. `given` is Lightning's `ckpt_path`.

    Lightning finds some files by their names alone, in folders that other runs write to as well: that of a SLURM
    requeue, of `OnExceptionCheckpoint`, and `last.ckpt`. Those count only if this run has written them.
    """
    if given is None:
        return newest_in(folder), False
    is_requeue = SLURMEnvironment.detect() and given == loop.requeue_checkpoint(trainer)
    on_exception = [callback.ckpt_path for callback in callbacks_of(trainer, OnExceptionCheckpoint)]
    is_last = _is_last(trainer, given)
    is_mid_step = given in on_exception or (bool(on_exception) and is_last)
    is_explicit = not is_requeue and not is_mid_step
    try:
        newest = newest_in(folder)
    except DamagedCheckpointError:
        if not is_explicit:
            raise
        newest = None
    history = History.read(folder, newest, config_digest)
    if (is_last or not is_explicit) and history.owns(given):
        is_ahead = newest is None or (not is_mid_step and _step_of(given, weights_only) > discovery.step_of(newest))
        return (given if is_ahead else newest), False
    if is_explicit and history.origin == reading.fingerprint(given):  # the same command again, as after a requeue
        return newest, False
    if not is_explicit or (is_last and newest is not None):
        warn(f"AutoResume: passing over {given!r}, which is not from the run in {folder!r}.")
        return newest, False
    if discovery.has_our_name(given):  # any other file may be meant for a plugin of the user's
        reading.require_valid(given)
    return given, True


def last_of_run(trainer: Trainer, folder: str) -> str | None:
    """Return the run's newest valid checkpoint: one of ours, or a later `last.ckpt` that it has written."""
    if (newest := newest_in(folder)) is None:
        return None
    history = History.read(folder, newest, None)
    own = [(_step_of(path, None), path) for path in last_checkpoints(trainer) if history.owns(path)]
    step, path = max(own, default=(-1, newest))
    return path if step > discovery.step_of(newest) else newest


def newest_history(folder: str) -> History:
    """Return the history behind the newest of our files, which is not verified, or else that of any job so far."""
    newest = next((one.name for one in discovery.list_checkpoints(folder) if one.ours), None)
    return History.read(folder, newest and storage.join(folder, newest), None)


def _is_last(trainer: Trainer, path: str) -> bool:
    """Return whether this is a file that `ckpt_path="last"` finds."""
    return any(
        absolute(path).startswith(storage.join(callback.dirpath, callback.CHECKPOINT_NAME_LAST))
        for callback in callbacks_of(trainer, ModelCheckpoint)
        if callback.dirpath
    )


def is_from_elsewhere(trainer: Trainer, folder: str, path: str) -> bool:
    """Return whether a `ckpt_path` begins a new run, which may differ from that file's."""
    return absolute(path) != storage.join(folder, os.path.basename(path)) and not _is_last(trainer, path)


def history_of(folder: str, path: str | None, config_digest: str, *, is_explicit: bool, step: int) -> History:
    """Return the history of a fit that goes on from `path`, at `step`. Raise if the folder holds a later one."""
    if path is None or not is_explicit:
        return History.read(folder, path, config_digest)
    found = discovery.list_checkpoints(folder)
    paths = [storage.join(folder, one.name) for one in found]
    for later in (path for one, path in zip(found, paths, strict=True) if one.step > step):
        if not reading.find_damage(later) and reading.can_resume(later):
            raise ValueError(
                f"AutoResume: ckpt_path is at step {step}, but the folder holds a later checkpoint, {later!r}.\n"
                "Use another dirpath to branch off, move the later files away to go back, or leave ckpt_path out."
            )
    is_in_folder = absolute(path) in paths
    history = History.read(folder, path, config_digest, is_branch=not is_in_folder)
    history.origin = history.start
    history.spared += [os.path.basename(path)] * is_in_folder
    return history


def _step_of(path: str, weights_only: bool | None) -> int:
    """Return the step of a checkpoint whose name doesn't tell, or -1 if it is damaged or holds only weights."""
    if damage := reading.find_damage(path):
        warn(f"AutoResume: passing over {path!r}, since {damage}.")
    if damage or not reading.can_resume(path):
        return -1
    with reading.open_state(path) as file:
        return int(torch.load(file, map_location="meta", weights_only=weights_only)["global_step"])
