"""Notice other ranks, batch sizes or data at a resume, and find the batch at which the epoch goes on."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch.utils.data import BatchSampler

from lightning_extras._compat import fit_loop
from lightning_extras.resume import loader_kinds as kinds
from lightning_extras.resume import sample_order
from lightning_extras.resume.position import Position, new_position, samples_done
from lightning_extras.resume.sample_order import Cut, Order
from lightning_extras.resume.stock_callbacks import callbacks_of

Layout = dict[str, Any]
DATASET_LENGTH = "dataset length"
_PER_LOADER = ("batch size", "stream workers", DATASET_LENGTH)


def data_layout(trainer: Trainer) -> Layout:
    """Return the settings that decide which samples make up which step."""
    loaders = fit_loop.train_loaders(trainer)
    sizes = [getattr(getattr(loader, "batch_sampler", loader), "batch_size", None) for loader in loaders]
    is_scheduled = callbacks_of(trainer, GradientAccumulationScheduler)
    return {
        "world size": trainer.world_size,
        "batch size": [size if type(size) is int else None for size in sizes],
        "batches in an epoch": trainer.num_training_batches,
        "accumulation": None if is_scheduled else trainer.accumulate_grad_batches,
        "stream workers": [loader.num_workers if kinds.is_stream(loader) else None for loader in loaders],
        DATASET_LENGTH: [kinds.length_of(getattr(loader, "dataset", None)) for loader in loaders],
    }


def move_to_next_sample(
    trainer: Trainer, old: Layout, new: Layout, batch: int, positions: list[Position] | None
) -> tuple[int, list[Position], str]:
    """Return the loop's batch and the loaders' positions in a new layout, and a sentence on what that means.

    `batch` and `positions` are where the epoch stood in the `old` one. Without `positions`, its order is lost.
    """
    loaders, before, now = fit_loop.train_loaders(trainer), old["batches in an epoch"], new["batches in an epoch"]
    if len(old["batch size"]) != len(loaders):
        positions, old = None, {**old, **{key: [None] * len(loaders) for key in _PER_LOADER}}
    by_share = int(batch * now // before if math.isfinite(before + now) else batch)
    if any(old[key] != new[key] for key in old):
        by_share -= by_share % trainer.accumulate_grad_batches

    moved, affected = [], 0
    for index, loader in enumerate(loaders):
        position = positions[index] if positions else new_position()
        changed = {key for key in _PER_LOADER if key in old and old[key][index] != new[key][index]}
        if not positions:
            changed.add("order")
        if old["world size"] != new["world size"]:
            changed.add("world size")
        old_size = old["batch size"][index]
        if old_size is None and before != now:
            changed.add("batch size")
        found = None if changed else position
        if changed and old_size and kinds.can_be_rebatched(loader):
            if kinds.is_stream(loader) and changed == {"batch size"}:
                found = _cut_stream(trainer, loader, position, old_size)
            elif not kinds.is_stream(loader) and changed <= {"batch size", "world size"}:
                found = _cut_indices(trainer, loader, position, old_size, old["world size"])
        if found is None:
            found = new_position(by_share, position["state"])
            found["parts"] = position["parts_at_start"]
            done_before = batch * (old_size or 1) * old["world size"]
            affected += max(done_before, by_share * (new["batch size"][index] or 1) * new["world size"])
        moved.append(found)

    # The loader that is as long as the epoch sets the count. Shorter ones may have been cycled.
    leading = [
        position for loader, position in zip(loaders, moved, strict=True) if kinds.length_of(loader) == now
    ] or moved
    new_batch = int(min(max(position["batch"] for position in leading), now - 1))
    if not affected:
        return new_batch, moved, "The epoch goes on at its next sample."
    unit = "samples" if all(old["batch size"]) else "batches"
    warning = f"The epoch's order can't be kept, so up to {affected} {unit} may be skipped or seen twice."
    return new_batch, moved, warning


def _cut_indices(trainer: Trainer, loader: Any, position: Position, old_size: int, old_world: int) -> Position | None:
    """Return the position from which a loader over a map-style dataset goes on with the order that it began with."""
    batches, order, cut = loader.batch_sampler, position["order"], position["cut"]
    ranks, _ = sample_order.shares_of(batches.sampler, trainer.world_size)
    if order is None:
        return None
    if None in (order["ranks"], ranks) and (order["ranks"] != ranks or old_world != trainer.world_size):
        return None  # each rank has an order of its own, which no other can take over
    if not sample_order.can_rebuild(order, batches):
        return None
    done = samples_done(position, old_size * ((cut["ranks"] if cut else order["ranks"]) or 1))
    batch = _first_batch(trainer, loader, order["size"], done, ranks or 1)
    cut = Cut(batch=batch, samples=done, ranks=ranks or 1, old_batches=0, old_batch_size=old_size)
    return _with_cut(position, cut, order)


def _cut_stream(trainer: Trainer, loader: Any, position: Position, old_size: int) -> Position:
    """Return the position from which a stream goes on at its next sample."""
    cut = position["cut"]
    if cut is None:
        cut = Cut(batch=0, samples=0, ranks=1, old_batches=position["batch"], old_batch_size=old_size)
    else:
        cut = {**cut, "samples": samples_done(position, old_size)}
    done = cut["old_batches"] * cut["old_batch_size"] + cut["samples"]
    cut["batch"] = _first_batch(trainer, loader, kinds.length_of(loader.dataset), done, 1)
    return _with_cut(position, cut, None)


def _first_batch(trainer: Trainer, loader: Any, size: int | None, done: int, ranks: int) -> int:
    """Return the index from which the rest of a pass reaches the loader's length, where Lightning ends the epoch."""
    batches: BatchSampler = loader.batch_sampler
    if size is None:
        window = trainer.accumulate_grad_batches
        return math.ceil(done / (batches.batch_size * ranks * window)) * window
    share = sample_order.share_of_rest(size - done, batches, ranks)
    left = share // batches.batch_size if batches.drop_last else math.ceil(share / batches.batch_size)
    return max(0, len(loader) - left)


def _with_cut(position: Position, cut: Cut, order: Order | None) -> Position:
    moved = new_position(cut["batch"], position["state"])
    # The samplers start the pass again, and so give the same order.
    parts = position["parts_at_start"]
    return {**moved, "pass": position["pass"], "order": order, "cut": cut, "head": position["head"], "parts": parts}
