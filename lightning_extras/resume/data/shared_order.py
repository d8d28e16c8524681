"""Give each update the same samples on any number of ranks, for `Batching(samples_per_update=)`.

Lightning shuffles with another sampler on several ranks than on one, and fills the ranks up by repeating samples. Here
one rank uses the distributed sampler too, and a rank repeats a sample only where it would otherwise lack a batch.
"""

import math
import os
from typing import Any

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.processes import copy_loader
from lightning_extras._utils.random_state import derive_seed
from lightning_extras.resume.data import kinds
from lightning_extras.resume.data.position import sampler_name
from lightning_extras.timing.accumulation import data_ranks

_SHARED = "_lx_shared_samples"  # on a loader: the samples of an epoch, on all ranks


class BatchingBase:
    """The base of `Batching`, by which `AutoResume` finds it."""

    samples_per_update: int | None


def samples_per_update(trainer: Trainer) -> int | None:
    """Return the number that a callback has fixed, if any has."""
    return next((callback.samples_per_update for callback in callbacks_of(trainer, BatchingBase)), None)


def common_seed(trainer: Trainer, saved: int | None, drawn: int) -> int:
    """Return one seed for all ranks' data. DDP repeats `seed_everything`, which changes what is `drawn`."""
    given = os.environ.get("PL_GLOBAL_SEED")
    new = drawn if given is None else derive_seed(given, "data") >> 66
    return trainer.strategy.broadcast(new if saved is None else saved)


def with_shared_order(trainer: Trainer, loader: Any, seed: int, update: int) -> Any:
    """Return a copy of a train loader that takes this rank's turns at one order.

    A stream, a loader whose sampler makes the batches, and one that the user shares out stay as they are.
    """
    if not kinds.can_be_rebatched(loader) or kinds.is_stream(loader) or not loop.adds_distributed_sampler(trainer):
        return loader
    batches, (ranks, rank) = loader.batch_sampler, data_ranks(trainer)
    own, samples = batches.sampler, kinds.length_of(batches.sampler)
    if isinstance(own, DistributedSampler) or not samples:
        return loader
    sampler: DistributedSampler[Any]
    if sampler_name(own) in ("SequentialSampler", "RandomSampler") and samples == kinds.length_of(loader.dataset):
        shuffles = type(own) is RandomSampler
        own_seed = trainer.strategy.broadcast(own.generator.initial_seed()) if shuffles and own.generator else None
        sampler = DistributedSampler(loader.dataset, ranks, rank, shuffles, derive_seed(seed, own_seed) >> 66)
    else:  # it draws alike on all ranks, from the seed that they share
        sampler = DistributedSamplerWrapper(own, ranks, rank, shuffle=False)
    if batches.drop_last:  # of the updates, since the last full batch depends on the ranks
        if samples < update:
            raise ValueError(
                f"Batching: samples_per_update is {update}, but an epoch has {samples} samples, and drop_last=True "
                f"would leave no update. Use {samples} or fewer, or drop_last=False."
            )
        samples, sampler.drop_last = samples - samples % update, True
    share, longest = len(range(rank, samples, ranks)), math.ceil(samples / ranks)
    if math.ceil(share / batches.batch_size) == math.ceil(longest / batches.batch_size):
        sampler.total_size, sampler.num_samples = samples, share  # with which it repeats none
    shared = BatchSampler(sampler, batches.batch_size, batches.drop_last)
    return copy_loader(loader, sampler=sampler, batch_sampler=shared, **{_SHARED: samples})


def has_shared_order(loader: Any) -> bool:
    """Return whether this is a copy that `with_shared_order` has made."""
    return hasattr(loader, _SHARED)


def weight_in_last_update(loader: Any, batch_idx: int, accumulation: int) -> float:
    """Return the factor for a batch's mean with which an epoch's last update is the mean over its samples.

    It is 0 for a batch that only repeats a sample, and 1 in any other update or order.
    """
    if not has_shared_order(loader):
        return 1.0
    samples, size, sampler = getattr(loader, _SHARED), loader.batch_sampler.batch_size, loader.sampler
    update = size * sampler.num_replicas * accumulation
    if batch_idx // accumulation < samples // update:
        return 1.0
    own = len(range(sampler.rank, samples, sampler.num_replicas)[batch_idx * size :][:size])
    return float(own * sampler.num_replicas * accumulation / (samples % update or update))
