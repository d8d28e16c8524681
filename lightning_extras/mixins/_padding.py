"""Finding the sample that `DistributedSampler` repeats so that all ranks have equally many."""

from __future__ import annotations

import warnings
from collections.abc import Sequence, Sized
from typing import Any, cast

from torch.utils.data import DataLoader, DistributedSampler

from lightning_extras.outputs.structure import OutputBatch, flatten


def repeat_at(loaders: Any, index: int) -> tuple[int, int] | None:
    """Return the number and size of the batch whose last sample is a repeat, if this rank's loader has one."""
    leaves: list[Any] = []
    flatten(list(loaders.values()) if isinstance(loaders, dict) else loaders, leaves)
    loader = leaves[index] if index < len(leaves) else None
    if not isinstance(loader, DataLoader):
        return None
    batches = loader.batch_sampler
    sampler, size = getattr(batches, "sampler", None), getattr(batches, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or not isinstance(size, int) or len(sampler) != sampler.num_samples:
        return None
    # Samples are dealt out in turn, and the deal starts again from the first when they run out.
    last = len(sampler) - 1
    if sampler.rank + last * sampler.num_replicas < len(cast(Sized, sampler.dataset)):
        return None
    return last // size, last % size + 1


def without_repeat(rows: Sequence[OutputBatch | None], size: int) -> Sequence[OutputBatch | None]:
    """Drop the last of the batch's `size` samples."""
    if any(row is not None and (row.outputs.shape[:1], row.targets.shape[:1]) != ((size,), (size,)) for row in rows):
        warnings.warn(
            "The distributed sampler repeats a sample to fill the ranks, and it is counted twice: the first axis of "
            "the outputs is not the batch's. Keep that axis, or evaluate on one device.",
            stacklevel=2,
        )
        return rows
    return [None if row is None or size == 1 else row.without_last() for row in rows]
