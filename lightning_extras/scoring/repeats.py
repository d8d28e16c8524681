"""Leave out of a validation or a test the sample that `DistributedSampler` repeats to fill the ranks.

Each rank's last sample becomes a batch of its own, which is run but not scored where it is a repeat. That holds for any
form of batch and any step, and all ranks still have batches of the same sizes for whatever they exchange.
"""

from collections.abc import Iterator, Sized
from typing import Any, cast

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_extras._compat.processes import copy_loader


class LastSampleAlone:
    """A batch sampler that gives the batches of another, with the sampler's last index in one more."""

    def __init__(self, batches: Any) -> None:
        self.batches, self.sampler = batches, batches.sampler
        self.batch_size: Any = getattr(batches, "batch_size", None)
        self.drop_last = getattr(batches, "drop_last", False)
        self.batch_sizes: list[int] = []  # in the pass that is under way
        self._is_in_order = type(batches).__iter__ is BatchSampler.__iter__

    def __iter__(self) -> Iterator[list[int]]:
        batches = list(map(list, self.batches))
        if self._is_in_order:
            last = batches[-1].pop()
        else:
            *_, last = self.sampler
            next(batch for batch in batches if last in batch).remove(last)
        batches = [*filter(None, batches), [last]]
        self.batch_sizes = list(map(len, batches))
        return iter(batches)

    def __len__(self) -> int:
        if self._is_in_order:
            return len(self.batches) + int(self.batch_size > 1 and len(self.sampler) % self.batch_size != 1)
        return len(list(iter(self)))


def _is_padded(sampler: Any) -> bool:
    if not isinstance(sampler, DistributedSampler) or len(sampler) != sampler.num_samples:
        return False
    return sampler.total_size > len(cast(Sized, sampler.dataset))


def with_last_sample_alone(loader: Any) -> Any:
    """Return a copy of a loader in which any repeat is a batch of its own, or a loader that needs none itself."""
    batches: Any = loader.batch_sampler if isinstance(loader, DataLoader) else None
    if isinstance(batches, LastSampleAlone) or not _is_padded(getattr(batches, "sampler", None)):
        return loader
    if getattr(batches, "drop_last", False) and len(batches.sampler) % getattr(batches, "batch_size", 1):
        return loader  # the repeat is dropped with the last batch
    return copy_loader(loader, batch_sampler=LastSampleAlone(batches))


def index_of_repeat(loader: Any) -> int | None:
    """Return the index of the batch that only fills up this rank, if it has one."""
    if not isinstance(loader, DataLoader):
        return None
    batches = loader.batch_sampler
    sampler: Any = (
        loader.sampler if batches is None else batches.sampler if isinstance(batches, LastSampleAlone) else None
    )
    if not _is_padded(sampler):
        return None
    # The sampler gives rank r the samples r, r + ranks and so on, and starts over when the dataset runs out.
    is_repeat = sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= len(sampler.dataset)
    return len(loader) - 1 if is_repeat else None
