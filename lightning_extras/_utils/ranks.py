"""Share values and decisions among the ranks of a run, and read tensors that are sharded over them."""

import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import Strategy
from torch import Tensor

T = TypeVar("T")
_IS_ALONE = ContextVar("is_alone", default=False)


@contextmanager
def without_collectives(condition: bool) -> Iterator[None]:
    """Wait for no other rank, as when rank 0 tests on one device while the process group of a fit still exists."""
    token = _IS_ALONE.set(condition)
    try:
        yield
    finally:
        _IS_ALONE.reset(token)


def has_peers() -> bool:
    """Return whether values are shared with other processes."""
    return not _IS_ALONE.get() and torch.distributed.is_available() and torch.distributed.is_initialized()


def gather(value: T, group: Any = None) -> list[T]:
    """Return each rank's `value`, in rank order. Every rank must call it. A `group` must hold all ranks."""
    if not has_peers():
        return [value]
    values: list[Any] = [None] * torch.distributed.get_world_size()
    with torch.inference_mode(False):  # the backend writes into its buffers from another thread
        torch.distributed.all_gather_object(values, value, group)
    return values


def gather_from(trainer: Trainer, value: T) -> list[T]:
    """Return the `value` of each of a Trainer's ranks. A Trainer on one device ignores any process group."""
    return gather(value) if trainer.world_size > 1 else [value]


def ranks_taken_over(trainer: Trainer, saved: int) -> range:
    """Return those of the `saved` ranks whose sums this rank goes on with, so that each is counted once."""
    return range(trainer.global_rank, saved, trainer.world_size)


def run_on_rank_zero(strategy: Strategy, work: Callable[[], T]) -> T:
    """Call `work` on rank 0, and return its result on every rank. If it fails, every rank raises."""
    outcome: Any = None
    try:
        if strategy.is_global_zero:
            outcome = (work(), None)
    except Exception as error:
        strategy.broadcast((None, repr(error)))
        raise
    result: T
    result, failure = strategy.broadcast(outcome)
    if failure is not None:
        raise RuntimeError(f"Rank 0 has failed: {failure}")
    return result


class Poll:
    """Lets any rank stop all ranks, for a save for example, at a step that none of them has passed.

    Asking costs one message to the process group's store. Unlike a collective, it waits for no rank and no device.
    The store holds the latest step that has been decided, and whether the ranks stop there. The first rank to reach a
    step decides it, and a rank that is behind books the next one.

    If it is `shared`, every rank must create it at the same point, and ask it at the same steps or else `close` it.
    """

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._store: Any = None
        if shared and has_peers() and torch.distributed.get_backend() != "mpi":  # MPI has no store
            self._store = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
            self._key = gather(f"lightning_extras/{uuid.uuid4().hex}")[0]
        self._step = 0
        self._seen = ""

    def any_rank(self, wanted: bool) -> bool:
        """Return True on all ranks at once if any has `wanted` it: at this step, or later if another rank is ahead."""
        if self._store is None:
            return any(gather(wanted)) if self._shared else wanted
        self._step += 1
        while True:
            decided, stop, closed = self._read()
            if decided < self._step:
                self._propose(self._step, wanted, closed)
            elif wanted and not stop:
                self._propose(decided + 1, True, closed)
            elif stop and decided == self._step:
                gather(None)  # no rank may decide the next step before all have read this one
                return True
            else:
                return False

    def close(self, wants: Callable[[], bool]) -> bool:
        """End this rank's steps, and wait while others have more. Return True on all ranks if any `wants` to stop."""
        if self._store is None:
            return self.any_rank(wants())
        rank = torch.distributed.get_rank()
        while True:
            decided, stop, closed = self._read()
            if stop:
                gather(None)
                return True
            if len(closed) == torch.distributed.get_world_size():
                return False
            if wants():
                self._propose(decided + 1, True, closed)
            elif rank not in closed:
                self._propose(decided, False, [*closed, rank])
            else:
                time.sleep(0.005)
                self._seen = self._store.get(self._key).decode()

    def _read(self) -> tuple[int, bool, list[int]]:
        decided, stop, closed = json.loads(self._seen) if self._seen else (0, False, [])
        return decided, stop, closed

    def _propose(self, step: int, stop: bool, closed: list[int]) -> None:
        self._seen = self._store.compare_set(self._key, self._seen, json.dumps((step, stop, closed))).decode()


def is_sharded(value: object) -> bool:
    """Return whether this is a `DTensor`, without the slow import of that class."""
    return hasattr(value, "to_local")


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor, or any other tensor itself."""
    return cast(Tensor, cast(Any, tensor).to_local()) if is_sharded(tensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """Return all of a sharded tensor, or any other tensor itself. Every rank must call it."""
    return cast(Tensor, cast(Any, tensor).full_tensor()) if is_sharded(tensor) else tensor
