"""Questions about a train loader, which decide how it gets back to a position."""

import inspect
from typing import Any

import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler


def is_stateful(holder: object) -> bool:
    """Return whether a loader, sampler or dataset can save and load a state, by Lightning's protocol."""
    # A stream from Hugging Face's `datasets` is replayed, since its state leaves its shuffle buffer out.
    is_hugging_face_stream = isinstance(holder, IterableDataset) and type(holder).__module__.startswith("datasets.")
    return hasattr(holder, "state_dict") and hasattr(holder, "load_state_dict") and not is_hugging_face_stream


def has_plain_state(part: Any) -> bool:
    """Return whether a sampler's or dataset's state can be asked for. Mosaic's needs a count from its loader."""
    if not is_stateful(part):
        return False
    parameters = inspect.signature(part.state_dict).parameters.values()
    return all(one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters)


def is_plain(loader: object) -> bool:
    """Return whether a loader iterates as torch's does, so that a copy with another sampler behaves like it."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__ and not is_stateful(loader)


def is_stream(loader: object) -> bool:
    """Return whether this is a `DataLoader` over an iterable dataset."""
    return isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)


def can_be_rebatched(loader: Any) -> bool:
    """Return whether a loader makes its batches of a fixed number of consecutive samples."""
    return is_plain(loader) and type(loader.batch_sampler) is BatchSampler


def length_of(holder: Any) -> int | None:
    """Return the length of a loader, sampler or dataset, or None. One without a length may still have `__len__`."""
    try:
        return len(holder)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def starts_lazily(dataset: Any) -> bool:
    """Return whether a stream draws nothing before its first sample is asked for."""
    return inspect.isgeneratorfunction(type(dataset).__iter__)


def stateful_source(loader: Any) -> Any:
    """Return the object whose state is the loader's position: itself, its stream, or None."""
    if is_stateful(loader):
        return loader
    reads_stream_itself = is_plain(loader) and is_stream(loader) and not loader.num_workers
    return loader.dataset if reads_stream_itself and has_plain_state(loader.dataset) else None


def parts_of(holder: object) -> list[Any]:
    """Return the samplers and datasets that an object holds itself."""
    values = list(getattr(holder, "__dict__", {}).values())
    if isinstance(holder, ConcatDataset):
        values += holder.datasets
    # A loader takes any iterable as a sampler, and anything with `__getitem__` as a dataset.
    fields = ("sampler", "batch_sampler", "dataset") if isinstance(holder, DataLoader | BatchSampler) else ()
    named = [part for field in fields if (part := getattr(holder, field, None)) is not None]
    return named + [value for value in values if isinstance(value, Sampler | Dataset)]


def torch_generators(loader: object) -> list[torch.Generator]:
    """Return the generators of a loader and its samplers that are seeded for each epoch."""
    found, seen = [], set()
    queue = [loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    while queue:
        if id(holder := queue.pop()) not in seen:
            seen.add(id(holder))
            values = getattr(holder, "__dict__", {}).values()
            found += [one for one in values if isinstance(one, torch.Generator) and one is not torch.default_generator]
            queue += [value for value in values if isinstance(value, Sampler | Dataset)]
    return found


def why_inexact(loader: Any) -> str | None:
    """Return why a loader's randomness can't be repeated after a resume, or `None`."""
    if not isinstance(loader, DataLoader):
        return None
    if loader.num_workers and not loader.in_order:
        return "the loader has in_order=False"
    if is_stateful(loader):
        return "a stateful loader's workers start from new random states" if loader.num_workers else None
    if loader.persistent_workers and not (
        is_plain(loader) and (not is_stream(loader) or starts_lazily(loader.dataset))
    ):
        return "this loader's persistent workers start from new random states"
    return None
