"""Find the sample that `DistributedSampler` repeats so that all ranks have equally many."""

from __future__ import annotations

import warnings
from collections.abc import Sized
from typing import Any, cast

from torch.utils.data import DataLoader, DistributedSampler

from lightning_extras.outputs.structure import SplitBatch, flatten


def repeat_at(loaders: Any, index: int) -> tuple[int, int] | None:
    """Return the index and size of the batch whose last sample is a repeat, if this rank's loader has one."""
    leaves: list[Any] = []
    flatten(list(loaders.values()) if isinstance(loaders, dict) else loaders, leaves)
    loader = leaves[index] if index < len(leaves) else None
    if not isinstance(loader, DataLoader):
        return None
    batches = loader.batch_sampler
    sampler, size = getattr(batches, "sampler", None), getattr(batches, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or not isinstance(size, int) or len(sampler) != sampler.num_samples:
        return None
    # The sampler gives rank r the samples r, r + ranks and so on, and starts over when the dataset runs out.
    last = len(sampler) - 1
    if sampler.rank + last * sampler.num_replicas < len(cast(Sized, sampler.dataset)):
        return None
    return last // size, last % size + 1


def without_repeat(batch: SplitBatch, size: int) -> SplitBatch:
    """Drop the last of the batch's `size` samples."""
    if any(part.outputs.shape[:1] != (size,) or part.targets.shape[:1] != (size,) for part in batch.values()):
        warnings.warn(
            "The distributed sampler repeats a sample to fill the ranks, and it is counted twice: the first axis of "
            "the outputs is not the batch's. Keep that axis, or evaluate on one device.",
            stacklevel=2,
        )
        return batch
    if size == 1:
        return {}
    return {index: part.map(lambda x: x[:-1] if x.shape[:1] == (size,) else x) for index, part in batch.items()}
