"""A train loader that can start anywhere in any epoch, and gives the same batches there as it would have on the way."""

import copy
import functools
import inspect
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypedDict

import numpy as np
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

from lightning_extras._compat.dataloaders import copy_loader
from lightning_extras.resume.random_state import IsolatedRNG, derive_seed, seed_all
from lightning_extras.resume.workers import protected_from_sigterm

_END = object()
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# These samplers draw no random numbers after their first index, so they need no seeding for each batch.
_DRAW_AT_THE_START = (SequentialSampler, RandomSampler, DistributedSampler)

# Where a loader stands: its pass in the epoch, the batches done in that pass, and a stateful loader's own state.
Position = TypedDict("Position", {"pass": int, "batch": int, "state": Any})


def _is_stateful(loader: object) -> bool:
    """Return whether a loader keeps its own position, by Lightning's protocol."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _is_plain(loader: object) -> bool:
    """Return whether a loader iterates as torch's does, so that a copy with another sampler behaves like it."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__ and not _is_stateful(loader)


def _find_generators(*roots: object) -> list[Any]:
    """Return the generators that these objects hold, themselves or through their samplers and datasets."""
    found, seen, queue = [], set(), list(roots)
    while queue:
        if id(holder := queue.pop()) not in seen:
            seen.add(id(holder))
            for value in getattr(holder, "__dict__", {}).values():
                if isinstance(value, _GENERATORS):
                    found.append(value)
                elif isinstance(value, Sampler | Dataset):
                    queue.append(value)
    return found


def _loader_generators(loader: object) -> list[Any]:
    return _find_generators(loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None))


def why_inexact(loader: Any) -> str | None:
    """Return why a loader's randomness can't be repeated after a resume, or `None`."""
    if not isinstance(loader, DataLoader):
        return None
    if loader.num_workers and not loader.in_order:
        return "the loader has in_order=False"
    if _is_stateful(loader):
        return "a stateful loader's workers start from new random states" if loader.num_workers else None
    stream = isinstance(loader.dataset, IterableDataset)
    if loader.persistent_workers and not (_is_plain(loader) and (not stream or _starts_lazily(loader.dataset))):
        return "this loader's persistent workers start from new random states"
    if _find_generators(loader.dataset) or not all(
        isinstance(one, torch.Generator) for one in _loader_generators(loader)
    ):
        return "the dataset or sampler holds a random generator of its own"
    return None


def stream_workers(loader: object) -> int | None:
    """Return the number of workers of a loader over an iterable dataset, where it shapes the batches, or else None."""
    if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset):
        return loader.num_workers
    return None


def _starts_lazily(dataset: Any) -> bool:
    """Return whether a stream draws nothing before its first sample is asked for."""
    return inspect.isgeneratorfunction(type(dataset).__iter__)


class _SeededIndices:
    """Indices that seed the worker that receives them, as it unpickles them. The dataset sees the plain indices."""

    def __init__(self, apply_seed: Callable[[int, Any], Any], seed: int, indices: Any) -> None:
        self._call = apply_seed, (seed, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _seed_batch(seed: int, indices: Any) -> Any:
    seed_all(seed)
    return indices


@functools.cache
def _worker_identity() -> tuple[int, int, int]:
    """Return a first draw from each of this worker's generators, which shows how its `worker_init_fn` seeded them."""
    return random.getrandbits(62), int(np.random.randint(2**31)), int(torch.randint(2**62, ()))


def _seed_stream(seed: int, indices: Any) -> Any:
    """Seed a persistent worker for an epoch. Workers that were seeded alike, to split one shuffle, stay alike."""
    python, numpy, cpu = (derive_seed(seed, draw) % 2**32 for draw in _worker_identity())
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(cpu)
    return indices


class _PreparedSampler:
    """The sampler of a loader's copy. It yields the indices that were prepared for the next pass."""

    def __init__(self) -> None:
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class ResumableLoader:
    """Wraps one train loader. It yields nothing until `start_epoch` is called.

    All randomness is derived from `seed`, the epoch, the pass (a short loader among several is cycled) and the batch.
    To get back to a position, a plain `DataLoader` over a map-style dataset skips indices, a stateful loader loads its
    state, and any other replays its batches.
    `generators` keeps the first seed and state of each `torch.Generator` that is seeded for an epoch.
    """

    def __init__(
        self, loader: Any, *, seed: int, rank: int, generators: dict[torch.Generator, tuple[int, torch.Tensor]]
    ) -> None:
        self.loader = loader
        self._seed, self._rank, self._generators = seed, rank, generators
        self._isolated_rng = IsolatedRNG()
        self._stateful = _is_stateful(loader)
        plain = _is_plain(loader)
        self._indexed = plain and not isinstance(loader.dataset, IterableDataset)
        self._sampler, self._source = _PreparedSampler(), loader
        if self._indexed or (plain and loader.persistent_workers and _starts_lazily(loader.dataset)):
            self._sampler_field = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._source = copy_loader(loader, **{self._sampler_field: self._sampler}, generator=torch.Generator())
        # The last two positions, each with the epoch's count of batches. Lightning may have fetched one batch ahead.
        self._recent: deque[tuple[int, Position]] = deque(maxlen=2)
        self.pause()

    def start_epoch(self, epoch: int, consumed: int, position: Position | None, *, fetches_ahead: bool) -> None:
        """Prepare an epoch of which `consumed` batches are done. `position` is what `position()` returned there."""
        position = position or {"pass": 0, "batch": consumed, "state": None}
        self._count, self._keeps_states = consumed, self._stateful and fetches_ahead
        self._recent.clear()
        self._recent.append((consumed, position))
        self._passes = self._all_passes(epoch, position)

    def pause(self) -> None:
        """Yield nothing until the next `start_epoch`, however often Lightning starts an iteration."""
        self._passes = iter(())
        self._batches: Iterator[Any] = iter(())

    def close(self) -> None:
        """Stop the workers."""
        self.pause()
        if isinstance(self._source, DataLoader):
            CombinedLoader([self._source]).reset()

    def position(self, consumed: int) -> Position:
        """Return the position after `consumed` batches of this epoch, or between two epochs for 0."""
        position: Position = {"pass": 0, "batch": 0, "state": None}
        if consumed:
            position = next(recent for count, recent in reversed(self._recent) if count <= consumed)
        if self._stateful and position["state"] is None:
            return {**position, "state": self.loader.state_dict()}
        return position

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._batches = next(self._passes, iter(()))
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # a spawned worker may be sent the Trainer, but never iterates it

    def _all_passes(self, epoch: int, position: Position) -> Iterator[Iterator[Any]]:
        """Yield an iterator of batches for each pass over the loader in this epoch, from `position` on."""
        pass_number, skip = position["pass"], position["batch"]
        state = position["state"] if self._stateful else None
        new_epoch = state is not None and self._count == 0
        if state is not None:
            with self._isolated_rng:
                self.loader.load_state_dict(state)
                if new_epoch:
                    iter(self.loader)  # use up the pass that the state is from, as the saved run did
        if pass_number:
            yield iter(())  # tells a cycling `CombinedLoader` that this loader has run out once
        first = self._pass(epoch, pass_number, skip)
        if pass_number or new_epoch:  # an empty pass would now end the epoch
            if (batch := next(first, _END)) is _END:
                if not new_epoch:
                    pass_number += 1
                first = self._pass(epoch, pass_number, 0)
            else:
                first = itertools.chain([batch], first)
        yield first
        for later in itertools.count(pass_number + 1):
            yield self._pass(epoch, later, 0)

    def _pass(self, epoch: int, pass_number: int, skip: int) -> Iterator[Any]:
        key = (self._seed, epoch, pass_number)
        with self._isolated_rng:
            source = self._start(key, skip)
        first = skip if self._indexed or self._stateful else 0  # any other loader replays the skipped batches
        for index in itertools.count(first):
            with self._isolated_rng:
                if not self._indexed:
                    seed_all(derive_seed(*key, "fetch", index))
                batch = next(source, _END)
            if batch is _END:
                return
            if index >= skip:
                self._count += 1
                state = copy.deepcopy(self.loader.state_dict()) if self._keeps_states else None
                self._recent.append((self._count, {"pass": pass_number, "batch": index + 1, "state": state}))
                yield batch

    def _start(self, key: tuple[int, int, int], skip: int) -> Iterator[Any]:
        seed_all(derive_seed(*key, "start"))
        generators = [] if self._stateful else _loader_generators(self.loader)
        for generator in generators:
            if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
                current = generator.initial_seed(), generator.get_state()
                first_seed, _ = self._generators.setdefault(generator, current)
                generator.manual_seed(derive_seed(first_seed, *key[1:]) >> 64)
        return iter(self.loader) if self._source is self.loader else self._start_copy(key, skip)

    def _start_copy(self, key: tuple[int, int, int], skip: int) -> Iterator[Any]:
        sampler = getattr(self.loader, self._sampler_field)
        prepared = self._map_indices(sampler, key, skip) if self._indexed else self._stream_requests(sampler, key)
        self._sampler.indices = prepared
        # Persistent workers get their base seed once, in whichever epoch this process begins.
        base_key = key[:1] if self.loader.persistent_workers else key
        self._source.generator.manual_seed(derive_seed(*base_key) >> 64)
        with protected_from_sigterm(self._source):
            batches: Iterator[Any] = iter(self._source)
        return batches

    def _map_indices(self, sampler: Iterable[Any], key: tuple[int, int, int], skip: int) -> Iterator[Any]:
        """Yield the indices of each batch from `skip` on, each with the seed for loading it."""
        draws_as_it_goes = type(sampler) is not BatchSampler or type(sampler.sampler) not in _DRAW_AT_THE_START
        seed_all(derive_seed(*key, "order", 0))
        for index, indices in enumerate(sampler):
            if index >= skip:
                seed = derive_seed(*key, "batch", index, self._rank)
                if self.loader.num_workers:
                    yield _SeededIndices(_seed_batch, seed, indices)
                else:
                    yield _seed_batch(seed, indices)
            if draws_as_it_goes:
                seed_all(derive_seed(*key, "order", index + 1))

    def _stream_requests(self, sampler: Iterable[Any], key: tuple[int, int, int]) -> Iterator[Any]:
        """Yield a stream's empty requests. The first one to each persistent worker seeds it for this pass."""
        requests = iter(sampler)
        for request in itertools.islice(requests, self.loader.num_workers):
            yield _SeededIndices(_seed_stream, derive_seed(*key), request)
        yield from requests
