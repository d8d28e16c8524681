"""A train loader that can start anywhere in any epoch, and gives the same batches there as it would have on the way."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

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

from lightning_extras._compat import fit_loop
from lightning_extras.resume.random_state import IsolatedRNG, derive, seed_all
from lightning_extras.resume.workers import protected_from_sigterm

_END = object()
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# These leave the global generators alone after their first index, which spares a seeding for each batch.
_DRAW_AT_THE_START = (SequentialSampler, RandomSampler, DistributedSampler)


def _is_stateful(loader: object) -> bool:
    """Return whether a loader keeps its own place, by Lightning's protocol."""
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _is_plain(loader: object) -> bool:
    """Return whether a loader iterates as torch's does, so that a copy with another sampler behaves like it."""
    return isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__ and not _is_stateful(loader)


def _generators(*roots: object) -> list[Any]:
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
    return _generators(loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None))


def find_inexact(loader: Any) -> str | None:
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
    if _generators(loader.dataset) or not all(isinstance(one, torch.Generator) for one in _loader_generators(loader)):
        return "the dataset or sampler holds a random generator of its own"
    return None


def stream_workers(loader: object) -> int | None:
    """Return the number of workers where it shapes the batches, which is for an iterable dataset."""
    return (
        loader.num_workers if isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset) else None
    )


def _starts_lazily(dataset: Any) -> bool:
    """Return whether a stream draws nothing before its first sample is asked for."""
    return inspect.isgeneratorfunction(type(dataset).__iter__)


class _SeededIndices:
    """Indices that seed the worker that receives them, as it unpickles them. The dataset sees the plain indices."""

    def __init__(self, redeem: Callable[[int, Any], Any], seed: int, indices: Any) -> None:
        self._call = redeem, (seed, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _seed_batch(seed: int, indices: Any) -> Any:
    seed_all(seed)
    return indices


@functools.cache
def _first_draws() -> tuple[int, int, int]:
    """Return what tells this worker's three generators from other workers', as its `worker_init_fn` left them."""
    return random.getrandbits(62), int(np.random.randint(2**31)), int(torch.randint(2**62, ()))


def _seed_stream(seed: int, indices: Any) -> Any:
    """Move a persistent worker to an epoch. Generators that workers share, to cut up one shuffle, stay shared."""
    python, numpy, cpu = (derive(seed, draw) % 2**32 for draw in _first_draws())
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(cpu)
    return indices


class _Plan:
    """The sampler of a loader's copy: it hands out whatever was prepared for the next pass."""

    def __init__(self) -> None:
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class ResumableLoader:
    """Stands in for one train loader. It yields nothing until it is opened for an epoch.

    All randomness is derived from `seed`, the epoch, the pass (a short loader among several is cycled) and the batch.
    A plain `DataLoader` over a map skips by its indices, a stateful loader loads its state, and the rest replay.
    `generators` keeps the first seed and state of each `torch.Generator` that is seeded for an epoch.
    """

    def __init__(
        self, loader: Any, *, seed: int, rank: int, generators: dict[torch.Generator, tuple[int, torch.Tensor]]
    ) -> None:
        self.loader = loader
        self._seed, self._rank, self._generators = seed, rank, generators
        self._borrowed = IsolatedRNG()
        self._stateful = _is_stateful(loader)
        plain = _is_plain(loader)
        self._indexed = plain and not isinstance(loader.dataset, IterableDataset)
        self._plan, self._source = _Plan(), loader
        if self._indexed or (plain and loader.persistent_workers and _starts_lazily(loader.dataset)):
            self._field = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._source = fit_loop.copy_loader(loader, **{self._field: self._plan}, generator=torch.Generator())
        self._marks: deque[tuple[int, int, int, Any]] = deque(maxlen=2)
        self.pause()

    def open(self, epoch: int, consumed: int, place: dict[str, Any] | None, *, fetches_ahead: bool) -> None:
        """Get ready for an epoch of which `consumed` batches are done. `place` is what `place()` returned there."""
        place = place or {"pass": 0, "batch": consumed, "state": None}
        self._count, self._keeps_states = consumed, self._stateful and fetches_ahead
        self._marks.clear()
        self._marks.append((consumed, place["pass"], place["batch"], place["state"]))
        self._passes = self._plan_passes(epoch, place)

    def pause(self) -> None:
        """Yield nothing until the next `open`, however often Lightning starts an iteration."""
        self._passes = iter(())
        self._batches: Iterator[Any] = iter(())

    def close(self) -> None:
        """Stop the workers."""
        self.pause()
        CombinedLoader([self._source] if isinstance(self._source, DataLoader) else []).reset()

    def place(self, consumed: int) -> dict[str, Any]:
        """Return the place after `consumed` batches of this epoch, or between two epochs for 0."""
        number, batch, state = 0, 0, None
        if consumed:
            _, number, batch, state = next(mark for mark in reversed(self._marks) if mark[0] <= consumed)
        if self._stateful and state is None:
            state = self.loader.state_dict()
        return {"pass": number, "batch": batch, "state": state}

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._batches = next(self._passes, iter(()))
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # a spawned worker may be sent the Trainer, but never iterates it

    def _plan_passes(self, epoch: int, place: dict[str, Any]) -> Iterator[Iterator[Any]]:
        number, skip, state = place["pass"], place["batch"], place["state"] if self._stateful else None
        new_epoch = state is not None and self._count == 0
        if state is not None:
            with self._borrowed:
                self.loader.load_state_dict(state)
                if new_epoch:
                    iter(self.loader)  # the pass that the state is from, which the uninterrupted run abandoned too
        if number:
            yield iter(())  # tells a cycling `CombinedLoader` that this loader has run out once
        first = self._pass(epoch, number, skip)
        if number or new_epoch:  # an empty pass would now end the epoch
            if (batch := next(first, _END)) is _END:
                number += not new_epoch
                first = self._pass(epoch, number, 0)
            else:
                first = itertools.chain([batch], first)
        yield first
        for later in itertools.count(number + 1):
            yield self._pass(epoch, later, 0)

    def _pass(self, epoch: int, number: int, skip: int) -> Iterator[Any]:
        key = (self._seed, epoch, number)
        with self._borrowed:
            source = self._start(key, skip)
        for index in itertools.count(skip if self._indexed or self._stateful else 0):
            with self._borrowed:
                if not self._indexed:
                    seed_all(derive(*key, "fetch", index))
                batch = next(source, _END)
            if batch is _END:
                return
            if index >= skip:
                self._count += 1
                state = copy.deepcopy(self.loader.state_dict()) if self._keeps_states else None
                self._marks.append((self._count, number, index + 1, state))
                yield batch

    def _start(self, key: tuple[int, int, int], skip: int) -> Iterator[Any]:
        seed_all(derive(*key, "start"))
        for generator in [] if self._stateful else _loader_generators(self.loader):
            if isinstance(generator, torch.Generator) and generator is not torch.default_generator:
                first_seed, _ = self._generators.setdefault(
                    generator, (generator.initial_seed(), generator.get_state())
                )
                generator.manual_seed(derive(first_seed, *key[1:]) >> 64)
        return iter(self.loader) if self._source is self.loader else self._start_copy(key, skip)

    def _start_copy(self, key: tuple[int, int, int], skip: int) -> Iterator[Any]:
        sampler = getattr(self.loader, self._field)
        self._plan.indices = self._map_indices(sampler, key, skip) if self._indexed else self._slots(sampler, key)
        # Persistent workers get their base seed once, in whichever epoch this process begins.
        self._source.generator.manual_seed(derive(*key[: 1 if self.loader.persistent_workers else 3]) >> 64)
        with protected_from_sigterm(self._source):
            batches: Iterator[Any] = iter(self._source)
        return batches

    def _map_indices(self, sampler: Iterable[Any], key: tuple[int, int, int], skip: int) -> Iterator[Any]:
        """Yield the indices of each batch from `skip` on, each with the seed for loading it."""
        draws_as_it_goes = type(sampler) is not BatchSampler or type(sampler.sampler) not in _DRAW_AT_THE_START
        seed_all(derive(*key, "order", 0))
        for index, indices in enumerate(sampler):
            if index >= skip:
                seed = derive(*key, "batch", index, self._rank)
                yield (
                    _SeededIndices(_seed_batch, seed, indices)
                    if self.loader.num_workers
                    else _seed_batch(seed, indices)
                )
            if draws_as_it_goes:
                seed_all(derive(*key, "order", index + 1))

    def _slots(self, sampler: Iterable[Any], key: tuple[int, int, int]) -> Iterator[Any]:
        """Yield a stream's empty requests. The first to each persistent worker moves it to this pass."""
        for index, slots in enumerate(sampler):
            yield _SeededIndices(_seed_stream, derive(*key), slots) if index < self.loader.num_workers else slots
