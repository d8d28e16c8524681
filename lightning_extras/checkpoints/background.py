"""Save while training goes on: copy the state into reused buffers, and write it from a thread.

A forked process gets a copy of every lock but only one thread. A loader worker therefore hangs on any lock that a
writer held at that moment: an import's, a log handler's or a file system's. So a fork waits until each writer has
reached a point where it holds none, and the writer stays there until the fork is done.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # its handlers for `fork` must be registered before ours
import contextlib
import copy
import functools
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_extras._compat.processes import before_thread_pools_close
from lightning_extras._utils.messages import redact_error
from lightning_extras._utils.nests import tensors_in
from lightning_extras._utils.ranks import is_sharded


class _Gate:
    """Lets either writers or forks through. A waiting fork goes first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._forks = 0
        self.writers: set[int] = set()

    def start_writing(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._forks == 0)
            self.writers.add(threading.get_ident())

    def stop_writing(self) -> None:
        with self._changed:
            self.writers.remove(threading.get_ident())
            self._changed.notify_all()

    def start_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self.writers <= {threading.get_ident()})

    def end_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_GATE = _Gate()


@functools.cache
def watch_forks() -> None:
    """Make forks wait for writers. Call it before the first writer starts.

    The handler that is registered last runs first. Ours must run before those of `logging` and `concurrent.futures`,
    which take locks that a writer may need on its way to a safe point.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_GATE.start_fork, after_in_parent=_GATE.end_fork, after_in_child=_GATE.reset)


@contextlib.contextmanager
def forks_held_back() -> Iterator[None]:
    """Make any other thread's fork wait, while this thread does work that may take locks."""
    _GATE.start_writing()
    try:
        yield
    finally:
        _GATE.stop_writing()


@contextlib.contextmanager
def forks_allowed() -> Iterator[None]:
    """Let forks go ahead during work that takes no lock. Outside of `forks_held_back` it does nothing."""
    if threading.get_ident() not in _GATE.writers:
        yield
        return
    _GATE.stop_writing()
    try:
        yield
    finally:
        _GATE.start_writing()


_log = logging.getLogger(__name__)


def _is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is no more than a view of its storage."""
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel() > 0 and not is_special


class Buffers:
    """CPU memory for one copy of a checkpoint. It is kept, since allocating it takes longer than the copy."""

    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []

    def snapshot(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return a deep copy in which tied weights stay tied. It overwrites the previous copy."""
        found = list(tensors_in(checkpoint))
        tensors = list(filter(_is_plain, found))
        sources = {_address(tensor): tensor.untyped_storage() for tensor in tensors}
        targets = dict(zip(sources, self._reserve([source.nbytes() for source in sources.values()]), strict=True))
        for address, source in sources.items():
            targets[address].copy_(source)
        copies = {
            id(tensor): torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
                targets[_address(tensor)], tensor.storage_offset(), tensor.shape, tensor.stride()
            )
            for tensor in tensors
        }
        copies |= {id(shard): shard.detach().clone() for shard in filter(is_sharded, found)}
        return copy.deepcopy(checkpoint, copies)

    def snapshot_but_moments(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return a snapshot that shares the optimizers' moments with the run, and so holds until the next update."""
        optimizers = checkpoint.get("optimizer_states", [])
        settings = [{key: value for key, value in one.items() if key != "state"} for one in optimizers]
        copied = self.snapshot({**checkpoint, "optimizer_states": settings})
        copied["optimizer_states"] = [
            one | own for one, own in zip(optimizers, copied["optimizer_states"], strict=True)
        ]
        return copied

    def _reserve(self, sizes: list[int]) -> list[torch.UntypedStorage]:
        spare = defaultdict(list)
        while self._storages:
            spare[self._storages[-1].nbytes()].append(self._storages.pop())
        reused = [spare[size].pop() if spare[size] else None for size in sizes]
        spare.clear()  # before anything new is allocated, so that there is never a second copy
        self._storages = [
            _allocate(size) if storage is None else storage for size, storage in zip(sizes, reused, strict=True)
        ]
        return self._storages


def _allocate(size: int) -> torch.UntypedStorage:
    """Allocate through NumPy, which asks for huge pages. They are filled in little more than half the time."""
    return torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()


def _address(tensor: Tensor) -> tuple[torch.device, int, int]:
    storage = tensor.untyped_storage()
    return tensor.device, storage.data_ptr(), storage.nbytes()


class _Job(threading.Thread):
    """Runs `work` after the previous job, unless that one failed. The interpreter waits for it at its exit."""

    def __init__(self, work: Callable[[], None], previous: _Job | None) -> None:
        super().__init__(name="checkpoint writer", daemon=False)
        self._queue = [(work, previous)]
        self.error: BaseException | None = None

    def run(self) -> None:
        work, previous = self._queue.pop()  # a finished job must not keep its checkpoint alive
        if previous is not None:
            previous.join()
            self.error = previous.error
        if self.error is not None:
            return
        with forks_held_back():
            try:
                work()
            except BaseException as error:  # noqa: BLE001  # `SaveQueue.wait` raises it
                redact_error(error)
                _log.error("A checkpoint could not be saved: %r", error)
                self.error = error
            del work  # freeing a checkpoint may take locks too


def wait_for_saves() -> None:
    """Block until this process has no save under way. A failure is left for the queue's owner to raise."""
    for thread in threading.enumerate():
        if isinstance(thread, _Job) and thread.is_alive():
            thread.join()


@functools.cache
def _finish_saves_at_exit() -> None:
    """Python closes its thread pools before it waits for threads, and fsspec's back ends look up hosts in a pool."""
    before_thread_pools_close(wait_for_saves)


class SaveQueue:
    """Runs saves in order, either at once or one at a time in the background."""

    def __init__(self, background: bool) -> None:
        self._background = background
        self._buffers = Buffers()
        self._job: _Job | None = None

    def save(self, checkpoint: dict[str, Any], write: Callable[[dict[str, Any]], None]) -> None:
        """Have `write` called with the checkpoint as it is now."""
        self.wait()
        snapshot = self._buffers.snapshot(checkpoint) if self._background else checkpoint
        self.then(lambda: write(snapshot))

    def then(self, work: Callable[[], None]) -> None:
        """Have `work` called once everything before it has succeeded."""
        if self._background:
            self.start(work)
        else:
            work()

    def start(self, work: Callable[[], None]) -> None:
        """Have `work` called in a thread after the earlier saves, even if this queue works in the foreground."""
        watch_forks()
        _finish_saves_at_exit()
        self._job = _Job(work, self._job)
        self._job.start()

    @property
    def has_failed(self) -> bool:
        """Whether `wait` would raise, as far as that is known without waiting."""
        return self._job is not None and self._job.error is not None

    def wait(self) -> None:
        """Block until everything is written, and raise what failed."""
        if self._job is not None:
            self._job.join()
            error, self._job = self._job.error, None
            if error is not None:
                raise error

    def close(self) -> None:
        """Wait, and free the buffers. The queue can be used again."""
        self._buffers = Buffers()
        self.wait()

    def __reduce__(self) -> tuple[Any, ...]:
        return SaveQueue, (self._background,)
