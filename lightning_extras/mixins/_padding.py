"""Find the sample that `DistributedSampler` repeats so that all ranks have equally many."""

import warnings
from collections.abc import Sized
from typing import Any, cast

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, DistributedSampler

from lightning_extras.outputs.structure import SplitBatch, flatten


def padded_size(trainer: Trainer, dataloader_idx: int, batch_idx: int) -> int:
    """Return the size of this evaluation batch if its last sample is a repeat, or else 0."""
    if trainer.world_size == 1:
        return 0
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    leaves: list[Any] = []
    flatten(list(loaders.values()) if isinstance(loaders, dict) else loaders, leaves)
    loader = leaves[dataloader_idx] if dataloader_idx < len(leaves) else None
    batches = loader.batch_sampler if isinstance(loader, DataLoader) else None
    sampler, size = getattr(batches, "sampler", None), getattr(batches, "batch_size", None)
    if not isinstance(sampler, DistributedSampler) or not isinstance(size, int) or len(sampler) != sampler.num_samples:
        return 0
    # The sampler gives rank r the samples r, r + ranks and so on, and starts over when the dataset runs out.
    last = len(sampler) - 1
    is_repeat = sampler.rank + last * sampler.num_replicas >= len(cast(Sized, sampler.dataset))
    return last % size + 1 if is_repeat and batch_idx == last // size else 0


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
