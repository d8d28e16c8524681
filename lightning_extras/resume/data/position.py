"""Where a train loader stands, and the order of its epoch, with which other ranks or batch sizes can go on."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypedDict

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from lightning_extras._compat.processes import sampler_inside
from lightning_extras._utils.messages import warn
from lightning_extras.resume.data.kinds import length_of
from lightning_extras.resume.data.seeding import PassKey, draw_indices


class Order(TypedDict):
    """What a pass over a map-style dataset began with: a sampler's indices, shuffled once more to be shared out.

    `sampler` is a class's name. "SequentialSampler" and "RandomSampler" can be built again; for any other name, the
    loader must still have such a sampler.
    """

    sampler: str
    seed: int | None  # of a `RandomSampler`'s own generator
    size: int | None
    shuffle: int | None  # the seed with which a `DistributedSampler` shuffled
    ranks: int | None  # how many ranks took turns at the order, or None if each had an order of its own
    rank: int
    batch_size: int


class RebatchPoint(TypedDict):
    """The place from which a pass goes on with other ranks or another batch size."""

    batch: int  # the loop's index of the first batch from there on
    samples: int  # those that were done, on all ranks that share the order
    ranks: int  # how many share it from there on
    old_batches: int  # for a stream: the batches of its first size that come before those samples
    old_batch_size: int


def shares_of(sampler: object, world_size: int) -> tuple[int | None, int]:
    """Return how many ranks take turns at this sampler's order, or None if each has its own, and which one this is."""
    if _is_distributed(sampler):
        return sampler.num_replicas, sampler.rank  # type: ignore[attr-defined]
    return (1 if world_size == 1 else None), 0


def _is_distributed(sampler: object) -> bool:
    return type(sampler) is DistributedSampler or sampler_inside(sampler) is not None


def base_sampler(sampler: Any) -> Any:
    """Return the sampler whose indices a distributed one shares out, or any other one itself."""
    if type(sampler) is DistributedSampler:
        return SequentialSampler(sampler.dataset)  # type: ignore[arg-type]
    return sampler_inside(sampler) if _is_distributed(sampler) else sampler


def sampler_name(sampler: Any) -> str:
    """Return the name under which an `Order` knows a base sampler."""
    if type(sampler) is RandomSampler and (sampler.replacement or len(sampler) != len(sampler.data_source)):
        return "RandomSampler with options"
    return type(sampler).__name__


def describe_order(batches: BatchSampler, world_size: int) -> Order:
    """Describe the order that `batches` is about to give."""
    sampler: Any = batches.sampler
    base = base_sampler(sampler)
    ranks, rank = shares_of(sampler, world_size)
    generator = base.generator if type(base) is RandomSampler else None
    return Order(
        sampler=sampler_name(base),
        seed=None if generator is None else generator.initial_seed(),
        size=length_of(base),
        shuffle=sampler.seed + sampler.epoch if _is_distributed(sampler) and sampler.shuffle else None,
        ranks=ranks,
        rank=rank,
        batch_size=batches.batch_size,
    )


def can_rebuild(order: Order, batches: BatchSampler) -> bool:
    """Return whether `rebuild` can give that order again."""
    base = base_sampler(batches.sampler)
    return order["sampler"] in ("SequentialSampler", "RandomSampler") or order["sampler"] == sampler_name(base)


def rebuild(order: Order, batches: BatchSampler, key: PassKey) -> Iterator[Any]:
    """Yield the indices of the whole order, before ranks took their turns at it."""
    base, everything = base_sampler(batches.sampler), range(order["size"] or 0)
    if order["sampler"] == "SequentialSampler":
        base = SequentialSampler(everything)
    elif order["sampler"] == "RandomSampler":
        generator = None if order["seed"] is None else torch.Generator().manual_seed(order["seed"])
        base = RandomSampler(everything, generator=generator)
    if order["shuffle"] is None:
        yield from itertools.chain.from_iterable(draw_indices(BatchSampler(base, order["batch_size"], False), key))
        return
    indices = next(draw_indices(BatchSampler(base, len(everything), False), key))
    places: Any = DistributedSampler(everything, num_replicas=1, rank=0, seed=order["shuffle"])  # type: ignore[arg-type]
    yield from (indices[place] for place in places)


def share_of_rest(left: int, batches: BatchSampler, ranks: int) -> int:
    """Return how many of the `left` samples each rank takes. It is enough for one batch, so that the epoch can end."""
    if left <= 0:
        return 0
    share = left // ranks if getattr(batches.sampler, "drop_last", False) else math.ceil(left / ranks)
    return max(share, batches.batch_size if batches.drop_last else 1)


def batches_of_rest(
    rest: Iterator[Any], left: int | None, batches: BatchSampler, world_size: int
) -> Iterator[list[Any]]:
    """Share out the `left` indices in `rest`, padded as `DistributedSampler` does, and yield this rank's."""
    ranks, rank = shares_of(batches.sampler, world_size)
    ranks, end = ranks or 1, None
    if left is not None:
        end = share_of_rest(left, batches, ranks) * ranks
        padding = list(itertools.islice(rest, max(0, end - left)))
        rest = itertools.chain(padding, rest, itertools.cycle(padding))
    yield from BatchSampler(itertools.islice(rest, rank, end, ranks), batches.batch_size, batches.drop_last)


# `docs/checkpoint-format.md` describes each key.
Position = TypedDict(
    "Position",
    {
        "pass": int,
        "batch": int,
        "state": Any,
        "order": Order | None,
        "rebatch_point": RebatchPoint | None,
        "first_indices": list[int],
        "draws": int,
        "sampler_states": dict[str, Any],
        "sampler_states_at_start": dict[str, Any],
        "sampler_seed": int | None,
    },
)


def new_position(batch: int = 0, state: Any = None) -> Position:
    """Return a position in an epoch's first pass, of which nothing is known but this."""
    return {
        "pass": 0,
        "batch": batch,
        "state": state,
        "order": None,
        "rebatch_point": None,
        "first_indices": [],
        "draws": 0,
        "sampler_states": {},
        "sampler_states_at_start": {},
        "sampler_seed": None,
    }


def samples_done(position: Position, samples_in_a_batch: int) -> int:
    """Return the samples of a pass that are done. In a rebatched stream, they count from its old batches on."""
    point = position["rebatch_point"]
    if point is None:
        return position["batch"] * samples_in_a_batch
    return point["samples"] + (position["batch"] - point["batch"]) * samples_in_a_batch


def check_first_indices(saved: Position, first_indices: list[Any]) -> None:
    """Warn if a resumed pass begins with other indices than it did."""
    if any(old != new for old, new in zip(saved["first_indices"], first_indices, strict=False)):
        order = saved["order"]
        done = f"{saved['batch']} batches"
        if order is not None:
            done = f"{saved['batch'] * order['batch_size'] * (order['ranks'] or 1)} samples"
        if saved["rebatch_point"] is not None:
            done = f"{saved['rebatch_point']['samples']} samples"
        warn(
            f"AutoResume: the sampler's order differs from the one that this epoch began with, so up to {done} may be "
            "seen twice and as many skipped. Give the sampler a state_dict, or draw from the global generators."
        )
