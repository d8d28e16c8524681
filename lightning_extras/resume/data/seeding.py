"""Seed what a loader draws, in this process or in its workers, from the key of one pass over it."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, get_worker_info

from lightning_extras._utils.random_state import derive_seed, seed_all
from lightning_extras.resume.data.holders import Generators

PassKey = tuple[int, int, int]  # the loader's seed, the epoch, and the number of the pass in that epoch

# These samplers draw no random numbers after their first index, so they need no seeding for each batch.
_DRAW_AT_THE_START = (SequentialSampler, RandomSampler, DistributedSampler)


def draw_indices(sampler: Iterable[Any], key: PassKey) -> Iterator[Any]:
    """Yield the indices of each batch. They depend on the key, and on nothing that is drawn between two batches."""
    draws_as_it_goes = type(sampler) is not BatchSampler or type(sampler.sampler) not in _DRAW_AT_THE_START
    seed_all(derive_seed(*key, "order", 0))
    for index, indices in enumerate(sampler):
        yield indices
        if draws_as_it_goes:
            seed_all(derive_seed(*key, "order", index + 1))


class SeededIndices:
    """Indices that seed the worker that receives them, as it unpickles them. The dataset sees the plain indices."""

    def __init__(self, apply_seed: Callable[[int, Any], Any], seed: int, indices: Any) -> None:
        self._call = apply_seed, (seed, indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def seed_batch(seed: int, indices: Any) -> Any:
    """Seed this process for loading a batch, and return the batch's indices."""
    seed_all(seed)
    return indices


def seed_batch_in_worker(seed: int, indices: Any) -> Any:
    """Also seed the generators in this worker's copy of the dataset, whose states no checkpoint can have."""
    _worker_generators().seed(seed)
    return seed_batch(seed, indices)


@functools.cache
def _worker_generators() -> Generators:
    worker = get_worker_info()
    return Generators(worker and worker.dataset)


class SeededCollate:
    """Seeds the generators in a worker's `collate_fn` from the batch's own random numbers."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: Any) -> Any:
        Generators(self._collate).seed(random.getrandbits(64))
        return self._collate(samples)


def stream_requests(sampler: Iterable[Any], key: PassKey, workers: int) -> Iterator[Any]:
    """Yield a stream's empty requests. The first one to each persistent worker seeds it for this pass."""
    requests = iter(sampler)
    for request in itertools.islice(requests, workers):
        yield SeededIndices(_seed_stream, derive_seed(*key), request)
    yield from requests


@functools.cache
def _worker_identity() -> tuple[int, int, int]:
    """Return a first draw from each of this worker's generators, which shows how its `worker_init_fn` seeded them."""
    return random.getrandbits(62), int(np.random.randint(2**31)), int(torch.randint(2**62, ()))


@functools.cache
def _worker_draws() -> dict[str, float]:
    return _worker_generators().draw()


def _seed_stream(seed: int, indices: Any) -> Any:
    """Seed a persistent worker for an epoch. Workers that were seeded alike, to split one shuffle, stay alike."""
    python, numpy, cpu = (derive_seed(seed, draw) % 2**32 for draw in _worker_identity())
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(cpu)
    _worker_generators().seed(seed, _worker_draws())
    return indices
