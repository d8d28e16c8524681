"""Tell how many samples a batch has. A list in it may hold the fields of stacked samples, or the samples themselves."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, default_collate

from lightning_extras._utils.nests import is_sequence
from lightning_extras.outputs.lazy import LazyLogits
from lightning_extras.outputs.structure import fields_of, flatten


class Source(NamedTuple):
    """The loaders of a step, and the index of its batch. `samples` is set while the step has only a part of that."""

    loaders: Sequence[Any] = ()
    batch_idx: int = 0
    samples: int | None = None

    @property
    def stacks(self) -> bool:
        """Whether the loaders stack their samples, so that a list of tensors holds fields."""
        return bool(self.loaders) and all(getattr(one, "collate_fn", None) is default_collate for one in self.loaders)


SOURCE = ContextVar("source_of_batch", default=Source())  # noqa: B039  # of the step that is running


@contextlib.contextmanager
def coming_from(source: Source) -> Iterator[None]:
    """Count the samples in this block as those of a batch from this source."""
    token = SOURCE.set(source)
    try:
        yield
    finally:
        SOURCE.reset(token)


def flat_loaders(loaders: Any) -> list[Any]:
    """Return the loaders in the order of Lightning's `dataloader_idx`."""
    if type(loaders) not in (dict, list, tuple):
        return [loaders]
    nested = loaders.values() if isinstance(loaders, dict) else loaders
    return [loader for one in nested for loader in flat_loaders(one)]


def count_samples(batch: Any, *others: Any) -> int | None:
    """Return the batch's number of samples, or None if that can't be told.

    Where its shapes allow several answers, its loader's size decides, and then the shapes of `others`, such as outputs.

    >>> import torch
    >>> sounds, images = [torch.ones(100), torch.ones(5)], [torch.ones(3, 4, 4), torch.ones(3, 6, 4)]
    >>> count_samples((sounds, None)), count_samples((images, None)), count_samples((images, None), torch.ones(2))
    (2, None, 2)
    """
    if isinstance(batch, Tensor) and batch.ndim:
        return batch.size(0) or 1
    loaders, batch_idx, in_part = source = SOURCE.get()
    stacks = source.stacks
    counts = _counts(batch, stacks=stacks)
    if len(counts) != 1 and (size := in_part or (size_of_batch(loaders[0], batch_idx) if loaders else None)):
        counts = {size} if size in counts else {count for count in counts if count < size} or counts
    else:
        size = None
    for other in others:
        if len(counts) != 1:
            found = _counts(other, stacks=stacks)
            counts = counts & found or counts or found
    if size and (not counts or size in counts):
        return size
    if len(counts) > 1 and is_sequence(batch):  # a detector's targets, or else fields as in `(x, y)`
        is_of_samples = len(batch) in counts and all(isinstance(item, Mapping) for item in batch)
        counts &= {len(batch)} if is_of_samples else _common([_counts(item, stacks=stacks) for item in batch])
    elif not counts:  # with nothing but numbers, all batches weigh the same
        leaves: list[Any] = []
        flatten((batch, others), leaves)
        return 1 if all(isinstance(leaf, Tensor | Number | str | None) for leaf in leaves) else None
    return max(counts.pop(), 1) if len(counts) == 1 else None


def size_of_batch(loader: Any, batch_idx: int) -> int | None:
    """Return how many samples a loader has put into a batch, or None if it doesn't tell."""
    batches = getattr(loader, "batch_sampler", None)
    size = getattr(batches, "batch_size", None)
    if isinstance(sizes := getattr(batches, "batch_sizes", None), list) and batch_idx < len(sizes):
        return int(sizes[batch_idx])
    if isinstance(batches, BatchSampler) and isinstance(batches.sampler, Sized) and isinstance(size, int):
        return max(0, min(size, len(batches.sampler) - batch_idx * size))
    return size if isinstance(size, int) else None


def _counts(nest: Any, *, stacks: bool) -> set[int]:
    """Return each number of samples that `nest` could stand for, or none if it says nothing about that."""
    if isinstance(nest, Tensor | np.ndarray):
        return {nest.size(0) if isinstance(nest, Tensor) else len(nest)} if nest.ndim else set()
    if isinstance(nest, LazyLogits):
        return {len(nest)}
    if isinstance(nest, PackedSequence):
        return {int(nest.batch_sizes[0])}
    for name in ("num_graphs", "batch_size"):  # the batches of graph libraries
        if isinstance(count := getattr(nest, name, None), int):
            return {count}
    fields = nest if isinstance(nest, Mapping) else fields_of(nest)
    if fields is None and not is_sequence(nest):
        return set()
    items = list(nest if fields is None else fields.values())
    if stacks:
        return next(filter(None, (_counts(item, stacks=True) for item in items)), set())
    parts = [_counts(item, stacks=False) for item in items]
    if fields is None and len(set(map(_kind, items))) == 1 and items[0] is not None:
        return {len(items)} | _common(parts)
    return _common(parts) or set().union(*parts)


def _common(parts: list[set[int]]) -> set[int]:
    known = [part for part in parts if part]
    return set.intersection(*known) if known else set()


def _kind(item: Any) -> tuple[Any, ...]:
    """Return what all samples in a list have in common."""
    keys = frozenset(item) if isinstance(item, Mapping) else None
    return type(item), keys, getattr(item, "ndim", None), getattr(item, "dtype", None)


def unknown_count(config_path: str) -> ValueError:
    """Return the error for a mean over samples in a batch whose samples can't be counted."""
    return ValueError(
        f"{config_path}: a term is a mean over the batch's samples, but their count can't be told from its shapes. "
        "Give the term as a pair, `(value, count)`."
    )
