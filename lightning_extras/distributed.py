"""Sharing values among the ranks of a run."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

T = TypeVar("T")
_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone(condition: bool) -> Iterator[None]:
    """Wait for no other rank, as when rank 0 tests on one device while the process group of a fit still exists."""
    token = _ALONE.set(condition)
    try:
        yield
    finally:
        _ALONE.reset(token)


def has_peers() -> bool:
    """Tell whether values are shared with other processes."""
    return not _ALONE.get() and torch.distributed.is_available() and torch.distributed.is_initialized()


def gather(value: T) -> list[T]:
    """Return each rank's `value`, in rank order. Every rank must call it."""
    if not has_peers():
        return [value]
    values: list[Any] = [None] * torch.distributed.get_world_size()
    with torch.inference_mode(False):  # the backend writes into its buffers from another thread
        torch.distributed.all_gather_object(values, value)
    return values


class Poll:
    """Lets any rank call all ranks to a meeting, such as a save, at a step that none of them has passed.

    Asking costs one message to the process group's store. Unlike a collective, it waits for no rank and no device.
    The store holds the latest step that has been decided, and whether the ranks meet there. The first rank to reach a
    step decides it, and a rank that is behind books the next one.

    Every rank must create it at the same point, and call `is_meeting` at the same steps.
    """

    def __init__(self) -> None:
        self._store = torch.distributed.group.WORLD.get_group_store() if has_peers() else None  # type: ignore[union-attr]
        self._key = gather(f"lightning_extras/{uuid.uuid4().hex}")[0]
        self._step = 0
        self._seen = ""

    def is_meeting(self, wanted: bool) -> bool:
        """Return whether the ranks meet at this step. If so, they must call a collective before they ask again.

        A rank that has `wanted` a meeting gets it at this step or, if another rank is ahead, at a later one.
        """
        if self._store is None:
            return wanted
        self._step += 1
        while True:
            decided, meets = json.loads(self._seen) if self._seen else (0, False)
            if decided < self._step:
                proposal = (self._step, wanted)
            elif wanted and not meets:
                proposal = (decided + 1, True)
            else:
                return bool(meets) and decided == self._step
            self._seen = self._store.compare_set(self._key, self._seen, json.dumps(proposal)).decode()
