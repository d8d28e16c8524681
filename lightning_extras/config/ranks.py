"""Sharing values among the ranks of a run."""

from __future__ import annotations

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
