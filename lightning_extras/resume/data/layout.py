"""Describe a run's rows and their split into ranks and batches, and find the next sample if that split changes."""

import hashlib
import math
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Subset, SubsetRandomSampler

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras.resume.data import kinds
from lightning_extras.resume.data.position import (
    Order,
    Position,
    RebatchPoint,
    base_sampler,
    can_rebuild,
    new_position,
    samples_done,
    share_of_rest,
    shares_of,
)
from lightning_extras.resume.data.shared_order import has_shared_order
from lightning_extras.timing.accumulation import batch_size_of

Layout = dict[str, Any]
DATASET_LENGTH, STREAM_WORKERS, SHARED_ORDER = "dataset length", "stream workers", "order of Batching"
_PER_LOADER = ("batch size", STREAM_WORKERS, DATASET_LENGTH)


def data_layout(trainer: Trainer) -> Layout:
    """Return the settings that decide which samples make up which step."""
    loaders = loop.train_loaders(trainer)
    is_scheduled = callbacks_of(trainer, GradientAccumulationScheduler)
    return {
        "world size": trainer.world_size,
        "batch size": list(map(batch_size_of, loaders)),
        "batches in an epoch": trainer.num_training_batches,
        "accumulation": None if is_scheduled else trainer.accumulate_grad_batches,
        SHARED_ORDER: any(map(has_shared_order, loaders)),
        STREAM_WORKERS: [loader.num_workers if kinds.is_stream(loader) else None for loader in loaders],
        DATASET_LENGTH: [kinds.length_of(getattr(loader, "dataset", None)) for loader in loaders],
    }


def move_to_next_sample(
    trainer: Trainer, old: Layout, new: Layout, batch: int, positions: list[Position]
) -> tuple[int, list[Position], str]:
    """Return the loop's batch and the loaders' positions in a new layout, and a sentence on what that means.

    `batch` and `positions` are where the epoch stood in the `old` one. Without `positions`, its order is lost.
    """
    loaders, before, now = loop.train_loaders(trainer), old["batches in an epoch"], new["batches in an epoch"]
    if len(old["batch size"]) != len(loaders):
        positions, old = [], {**old, **{key: [None] * len(loaders) for key in _PER_LOADER}}
    by_share = int(batch * now // before if math.isfinite(before + now) else batch)
    if any(old[key] != new[key] for key in old):
        by_share -= by_share % trainer.accumulate_grad_batches

    moved, affected = [], 0
    for index, loader in enumerate(loaders):
        position = positions[index] if positions else new_position()
        changed = {key for key in _PER_LOADER if key in old and old[key][index] != new[key][index]}
        if not positions:
            changed.add("order")
        if any(old[key] != new[key] for key in ("world size", SHARED_ORDER)):
            changed.add("world size")
        old_size = old["batch size"][index]
        if old_size is None and before != now:
            changed.add("batch size")
        found = None if changed else position
        if changed and old_size and kinds.can_be_rebatched(loader):
            if kinds.is_stream(loader) and changed == {"batch size"}:
                found = _rebatch_stream(trainer, loader, position, old_size)
            elif not kinds.is_stream(loader) and changed <= {"batch size", "world size"}:
                found = _in_shared_order(trainer, loader, position, old_size) if old[SHARED_ORDER] else None
                found = found or _rebatch_indices(trainer, loader, position, old_size, old["world size"])
        if found is None:
            found = new_position(by_share, position["state"])
            found["sampler_states"] = position["sampler_states_at_start"]
            done_before = batch * (old_size or 1) * old["world size"]
            affected += max(done_before, by_share * (new["batch size"][index] or 1) * new["world size"])
        moved.append(found)

    # The loader that is as long as the epoch sets the count. Shorter ones may have been cycled.
    leading = [one for loader, one in zip(loaders, moved, strict=True) if kinds.length_of(loader) == now]
    new_batch = int(min(max(position["batch"] for position in leading or moved), now - 1))
    if not affected:
        return new_batch, moved, "The epoch goes on at its next sample."
    unit = "samples" if all(old["batch size"]) else "batches"
    warning = f"The epoch's order can't be kept, so up to {affected} {unit} may be skipped or seen twice."
    return new_batch, moved, warning


def _in_shared_order(trainer: Trainer, loader: Any, position: Position, old_size: int) -> Position | None:
    """Return where this layout would have stood by itself, if it has the same order and begins an update there."""
    if not has_shared_order(loader) or (order := position["order"]) is None or position["rebatch_point"] is not None:
        return None
    done = samples_done(position, old_size * (order["ranks"] or 1))
    batch, rest = divmod(done, loader.batch_sampler.batch_size * loader.sampler.num_replicas)
    if rest or batch % trainer.accumulate_grad_batches:
        return None
    moved = new_position(batch)
    moved["order"] = {**order, "ranks": loader.sampler.num_replicas}  # for a save before the next batch
    moved["sampler_seed"], moved["sampler_states"] = position["sampler_seed"], position["sampler_states_at_start"]
    return moved


def _rebatch_indices(
    trainer: Trainer, loader: Any, position: Position, old_size: int, old_world: int
) -> Position | None:
    """Return the position from which a loader over a map-style dataset goes on with the order that it began with."""
    batches, order, point = loader.batch_sampler, position["order"], position["rebatch_point"]
    ranks, _ = shares_of(batches.sampler, trainer.world_size)
    if order is None:
        return None
    if None in (order["ranks"], ranks) and (order["ranks"] != ranks or old_world != trainer.world_size):
        return None  # each rank has an order of its own, which no other can take over
    if not can_rebuild(order, batches):
        return None
    done = samples_done(position, old_size * ((point["ranks"] if point else order["ranks"]) or 1))
    batch = _first_batch(trainer, loader, order["size"], done, ranks or 1)
    point = RebatchPoint(batch=batch, samples=done, ranks=ranks or 1, old_batches=0, old_batch_size=old_size)
    return _with_rebatch_point(position, point, order)


def _rebatch_stream(trainer: Trainer, loader: Any, position: Position, old_size: int) -> Position:
    """Return the position from which a stream goes on at its next sample."""
    point = position["rebatch_point"]
    if point is None:
        point = RebatchPoint(batch=0, samples=0, ranks=1, old_batches=position["batch"], old_batch_size=old_size)
    else:
        point = {**point, "samples": samples_done(position, old_size)}
    done = point["old_batches"] * point["old_batch_size"] + point["samples"]
    point["batch"] = _first_batch(trainer, loader, kinds.length_of(loader.dataset), done, 1)
    return _with_rebatch_point(position, point, None)


def _with_rebatch_point(position: Position, point: RebatchPoint, order: Order | None) -> Position:
    moved = new_position(point["batch"], position["state"])
    moved["pass"], moved["first_indices"] = position["pass"], position["first_indices"]
    moved["sampler_states"] = position["sampler_states_at_start"]  # they start the pass again, in the same order
    return {**moved, "order": order, "rebatch_point": point}


def _first_batch(trainer: Trainer, loader: Any, size: int | None, done: int, ranks: int) -> int:
    """Return the index from which the rest of a pass reaches the loader's length, where Lightning ends the epoch."""
    batches: BatchSampler = loader.batch_sampler
    if size is None:
        window = trainer.accumulate_grad_batches
        return math.ceil(done / (batches.batch_size * ranks * window)) * window
    share = share_of_rest(size - done, batches, ranks)
    left = share // batches.batch_size if batches.drop_last else math.ceil(share / batches.batch_size)
    return max(0, len(loader) - left)


INDICES = "digest of the training rows' indices"


def describe_rows(trainer: Trainer) -> dict[str, Any]:
    """Return the length of each train loader's dataset, and a digest of the indices that choose among its rows."""
    indices = [_digest_indices(loader) for loader in loop.train_loaders(trainer)]
    return {DATASET_LENGTH: data_layout(trainer)[DATASET_LENGTH], INDICES: indices}


def rows_depend_on_layout(trainer: Trainer, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether another layout explains other rows: each rank picks its own, or a stream counts its batches."""
    loaders = [loader for loader in loop.train_loaders(trainer) if isinstance(loader, DataLoader)]
    changed = {key for key in ("world size", "batch size", STREAM_WORKERS) if old.get(key, new[key]) != new[key]}
    if any(map(kinds.is_stream, loaders)):
        return bool(changed) or any(loader.batch_size is None for loader in loaders)
    return "world size" in changed and not loop.adds_distributed_sampler(trainer)


def _sampler_of(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return loader.sampler if batches is None else getattr(batches, "sampler", batches)


def _digest_indices(loader: Any) -> str | None:
    if not isinstance(loader, DataLoader):
        return None
    sampler = base_sampler(_sampler_of(loader))
    found = [sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler, *_subsets(loader.dataset)]
    arrays = [array for indices in found if (array := _as_sorted(indices)) is not None]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12] if arrays else None


def _subsets(dataset: Any, depth: int = 0) -> list[Any]:
    """Return the indices of each `Subset` in a dataset, also inside one that only adds a transform."""
    found = [dataset.indices] if isinstance(dataset, Subset) else []
    parts = dataset.datasets if isinstance(dataset, ConcatDataset) else kinds.parts_of(dataset)
    return found + [indices for part in parts if depth < 8 for indices in _subsets(part, depth + 1)]


def _as_sorted(indices: Any) -> np.ndarray[Any, Any] | None:
    """Return fixed indices, or batches of them, as one sorted array, since a shuffle chooses no other rows."""
    if isinstance(indices, range):
        return np.sort(np.arange(indices.start, indices.stop, indices.step, dtype=np.int64))
    if isinstance(indices, list | tuple) and indices and isinstance(indices[0], list | tuple):
        indices = [index for batch in indices for index in batch]
    if not isinstance(indices, list | tuple | Tensor) and not hasattr(indices, "__array__"):
        return None
    array = np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices)
    return np.sort(array.astype(np.int64), axis=None) if array.dtype.kind in "iu" else None


def reloads_loaders(trainer: Trainer) -> bool:
    """Return whether the Trainer builds its loaders again between epochs, so that they may change by design."""
    return bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
