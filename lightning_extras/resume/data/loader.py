"""A train loader that can start anywhere in any epoch, and gives the same batches there as it would have on the way."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_extras._compat.processes import copy_loader
from lightning_extras._utils.arrays import pack, unpack
from lightning_extras._utils.random_state import IsolatedRNG, derive_seed, seed_all
from lightning_extras.resume.data import kinds, seeding
from lightning_extras.resume.data.holders import Generators
from lightning_extras.resume.data.position import (
    Position,
    RebatchPoint,
    batches_of_rest,
    check_first_indices,
    describe_order,
    new_position,
    rebuild,
    samples_done,
)
from lightning_extras.resume.data.sampler_states import SamplerStates, can_be_stored
from lightning_extras.resume.data.seeding import PassKey
from lightning_extras.resume.data.workers import protected_from_sigterm
from lightning_extras.timing.accumulation import batch_size_of

_END = object()
_FIRST_INDICES = 8
_GENERATORS = "lx_generators"


@dataclass
class Context:
    """What the train loaders of a run share."""

    rank: int  # among the ranks that get different batches
    world_size: int
    # The first seed and state of each `torch.Generator` that is seeded for an epoch.
    generators: dict[torch.Generator, tuple[int, torch.Tensor]] = field(default_factory=dict)


class _PreparedSampler:
    """The sampler of a loader's copy. It yields the indices that were prepared for the next pass."""

    def __init__(self) -> None:
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices


class ResumableLoader:
    """Wraps one train loader. It yields nothing until `start_epoch` is called.

    All randomness is derived from `seed`, the epoch, the pass (a short loader among several is cycled) and the batch.
    To get back to a position, a plain `DataLoader` over a map-style dataset skips indices, a stateful loader or stream
    loads its state, and any other replays its batches.
    """

    def __init__(self, loader: Any, seed: int, context: Context) -> None:
        self._seed, self._context = seed, context
        self._isolated_rng = IsolatedRNG()
        self._iterated: Any = None
        self.read_from(loader)

    def read_from(self, loader: Any) -> None:
        """Take the batches from this loader, from the next `start_epoch` on."""
        self.close()
        self.loader = loader
        source = kinds.stateful_source(loader)
        self._stateful_source: Any = source if source is None or source is loader or can_be_stored(source) else None
        self._samplers = SamplerStates(loader, stateful=self._stateful_source is not None)
        self._source_generators = Generators()  # which the state of the source may leave out
        plain = kinds.is_plain(loader)
        self._indexed = plain and not kinds.is_stream(loader)
        self._sampler, self._iterated = _PreparedSampler(), loader
        if self._indexed or (plain and loader.persistent_workers and kinds.starts_lazily(loader.dataset)):
            self._sampler_field = "sampler" if loader.batch_sampler is None else "batch_sampler"
            self._iterated = copy_loader(loader, **{self._sampler_field: self._sampler}, generator=torch.Generator())
            if loader.num_workers and Generators(loader.collate_fn):
                self._iterated = copy_loader(self._iterated, collate_fn=seeding.SeededCollate(loader.collate_fn))
        # The last two batches: the epoch's count, the pass, the pass's count, and the source's state. Lightning may
        # have fetched one batch ahead.
        self._recent: deque[tuple[int, Position, int, Any]] = deque(maxlen=2)

    def restore_samplers(self, position: Position) -> None:
        """Give the samplers and datasets their saved states. It comes ahead of any hook that may change them."""
        self._generators()  # a state may hold a generator's
        if (sampler := self._distributed_sampler()) is not None and position["sampler_seed"] is not None:
            sampler.seed = position["sampler_seed"]  # Lightning takes it from this process's seed
        with self._isolated_rng:
            self._samplers.load_before_pass(
                position["sampler_states_at_start"] if position["draws"] else position["sampler_states"]
            )

    def load_state(self, position: Position) -> None:
        """Have a stateful loader stand at a position. Asked for its state, it would otherwise start a pass to tell."""
        if self._stateful_source is self.loader and position["state"] is not None:
            with self._isolated_rng:
                self._load_source_state(position["state"])
                iter(self.loader)

    def start_epoch(self, epoch: int, consumed: int, position: Position | None, *, fetches_ahead: bool) -> None:
        """Prepare an epoch of which `consumed` batches are done. `position` is what `position()` returned there."""
        position = position or new_position(consumed)
        self._count, self._keeps_states = consumed, self._stateful_source is not None and fetches_ahead
        self._recent.clear()
        self._find_source_generators()
        self._recent.append((consumed, position, position["batch"], position["state"]))
        self._passes = self._all_passes(epoch, position)

    def pause(self) -> None:
        """Yield nothing until the next `start_epoch`, however often Lightning starts an iteration."""
        self._passes = iter(())
        self._batches: Iterator[Any] = iter(())

    def close(self) -> None:
        """Stop the workers."""
        self.pause()
        if isinstance(self._iterated, DataLoader):
            CombinedLoader([self._iterated]).reset()

    def position(self, consumed: int) -> Position:
        """Return the position after `consumed` batches of this epoch, or between two epochs for 0."""
        position = new_position()
        if consumed:
            _, in_pass, batch, state = next(recent for recent in reversed(self._recent) if recent[0] <= consumed)
            position = in_pass.copy()
            position["batch"], position["state"] = batch, state
        if self._stateful_source is not None and position["state"] is None:
            position["state"] = self._source_state()
        sampler = self._distributed_sampler()
        return {
            **position,
            "sampler_states": self._samplers.state_dict(),
            "sampler_seed": None if sampler is None else sampler.seed,
        }

    @property
    def batch_size(self) -> int | None:
        """The samples in a batch of the wrapped loader, if it has a fixed number."""
        return batch_size_of(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._batches = next(self._passes, iter(()))
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # a spawned worker may be sent the Trainer, but never iterates it

    def _source_state(self) -> Any:
        state, generators = pack(self._stateful_source.state_dict()), self._source_generators.state_dict()
        return {_GENERATORS: generators, "state": state} if generators else state

    def _load_source_state(self, state: Any) -> None:
        has_generators = isinstance(state, dict) and _GENERATORS in state
        self._stateful_source.load_state_dict(unpack(state["state"] if has_generators else state))
        if has_generators:
            self._find_source_generators()
            self._source_generators.load_state_dict(state[_GENERATORS])

    def _find_source_generators(self) -> None:
        if self._stateful_source is not None and isinstance(self.loader, DataLoader):
            self._source_generators = Generators(self.loader.dataset, self.loader.collate_fn)

    def _distributed_sampler(self) -> DistributedSampler[Any] | None:
        for holder in (self.loader, getattr(self.loader, "batch_sampler", None)):
            if isinstance(sampler := getattr(holder, "sampler", None), DistributedSampler):
                return sampler
        return None

    def _generators(self) -> list[tuple[torch.Generator, int]]:
        """Return the loader's generators, each with the seed that the user gave it."""
        found = [] if self._stateful_source is self.loader else kinds.torch_generators(self.loader)
        known = self._context.generators
        return [(one, known.setdefault(one, (one.initial_seed(), one.get_state()))[0]) for one in found]

    def _all_passes(self, epoch: int, position: Position) -> Iterator[Iterator[Any]]:
        """Yield an iterator of batches for each pass over the loader in this epoch, from `position` on."""
        pass_number = position["pass"]
        has_state = self._stateful_source is not None and position["state"] is not None
        new_epoch = has_state and self._count == 0 and position["rebatch_point"] is None
        if has_state:
            with self._isolated_rng:
                self._load_source_state(position["state"])
                if new_epoch:
                    iter(self.loader)  # use up the pass that the state is from, as the saved run did
        if pass_number:
            yield iter(())  # tells a cycling `CombinedLoader` that this loader has run out once
        first = self._pass(epoch, position)
        if pass_number or new_epoch:  # an empty pass would now end the epoch
            if (batch := next(first, _END)) is _END:
                if not new_epoch:
                    pass_number += 1
                first = self._pass(epoch, {**new_position(), "pass": pass_number})
            else:
                first = itertools.chain([batch], first)
        yield first
        for later in itertools.count(pass_number + 1):
            yield self._pass(epoch, {**new_position(), "pass": later})

    def _pass(self, epoch: int, saved: Position) -> Iterator[Any]:
        """Yield the batches of one pass, from a position in it."""
        key, skip = (self._seed, epoch, saved["pass"]), saved["batch"]
        current: Position = {**saved, "draws": 0, "sampler_states_at_start": self._samplers.state_dict()}
        is_replayed = not self._indexed and (self._stateful_source is None or saved["state"] is None)
        with self._isolated_rng:
            if is_replayed and saved["rebatch_point"] is not None:
                source, is_replayed = self._rebatched_stream(epoch, saved, saved["rebatch_point"]), False
            else:
                source = self._start(key, saved, current)
        for index in itertools.count(0 if is_replayed else skip):
            with self._isolated_rng:
                if not self._indexed:
                    if index == saved["draws"] > 0:
                        self._samplers.load_in_pass(saved["sampler_states"])
                    current["draws"] = index + 1
                    seed_all(derive_seed(*key, "fetch", index))
                batch = next(source, _END)
            if batch is _END:
                return
            if index >= skip:
                self._count += 1
                state = self._source_state() if self._keeps_states else None
                self._recent.append((self._count, current, index + 1, state))
                yield batch

    def _start(self, key: PassKey, saved: Position, current: Position) -> Iterator[Any]:
        seed_all(derive_seed(*key, "start"))
        for generator, first_seed in self._generators():
            generator.manual_seed(derive_seed(first_seed, *key[1:]) >> 64)
        if self._iterated is not self.loader:
            if self._indexed:
                self._sampler.indices = self._seeded_indices(key, saved, current)
            else:
                sampler = getattr(self.loader, self._sampler_field)
                self._sampler.indices = seeding.stream_requests(sampler, key, self.loader.num_workers)
            # Persistent workers get their base seed once, in whichever epoch this process begins.
            base_key = key[:1] if self.loader.persistent_workers else key
            self._iterated.generator.manual_seed(derive_seed(*base_key) >> 64)
        with protected_from_sigterm(self._iterated) if kinds.is_plain(self._iterated) else contextlib.nullcontext():
            batches: Iterator[Any] = iter(self._iterated)
        return batches

    def _seeded_indices(self, key: PassKey, saved: Position, current: Position) -> Iterator[Any]:
        """Yield the indices of each batch from the saved position on, each with the seed for loading it."""
        batches = self._indices(key, saved, current)
        done = saved["batch"] - (saved["rebatch_point"]["batch"] if saved["rebatch_point"] else 0)
        # The sampler goes as far as it had gone, which is ahead of the loop if there are workers.
        ahead = list(itertools.islice(batches, done, max(done, saved["draws"])))
        if saved["draws"]:
            self._samplers.load_in_pass(saved["sampler_states"])
        for index, indices in enumerate(itertools.chain(ahead, batches), saved["batch"]):
            seed = derive_seed(*key, "batch", index, self._context.rank)
            if self.loader.num_workers:
                yield seeding.SeededIndices(seeding.seed_batch_in_worker, seed, indices)
            else:
                yield seeding.seed_batch(seed, indices)

    def _indices(self, key: PassKey, saved: Position, current: Position) -> Iterator[Any]:
        """Yield the indices of each batch of a pass, or of what follows its rebatch point, and count the draws."""
        sampler, world_size = getattr(self.loader, self._sampler_field), self._context.world_size
        if saved["rebatch_point"] is not None and (order := saved["order"]) is not None:
            whole, stride = rebuild(order, sampler, key), order["ranks"] or 1
            first = list(itertools.islice(whole, _FIRST_INDICES * stride))
            check_first_indices(saved, first[order["rank"] :: stride])
            done = saved["rebatch_point"]["samples"]
            rest = itertools.islice(itertools.chain(first, whole), done, None)
            left = None if order["size"] is None else order["size"] - done
            batches = batches_of_rest(rest, left, sampler, world_size)
        else:
            if kinds.can_be_rebatched(self.loader):
                current["order"] = describe_order(sampler, world_size)
            batches = seeding.draw_indices(sampler, key)
        for indices in batches:
            if current["draws"] == 0 and saved["rebatch_point"] is None and isinstance(indices, list):
                current["first_indices"] = [int(one) for one in indices[:_FIRST_INDICES] if isinstance(one, Integral)]
                check_first_indices(saved, current["first_indices"])
            current["draws"] += 1
            yield indices
        current["draws"] += 1  # the sampler's last lines have run

    def _rebatched_stream(self, epoch: int, saved: Position, point: RebatchPoint) -> Iterator[Any]:
        """Yield the rest of a stream. It is read in batches of its first size, which shapes its order."""
        batches = self.loader.batch_sampler
        old_batches = BatchSampler(batches.sampler, point["old_batch_size"], batches.drop_last)
        lists = copy_loader(self.loader, batch_sampler=old_batches, collate_fn=list, pin_memory=False)
        with contextlib.closing(ResumableLoader(lists, self._seed, self._context)) as old:
            start: Position = {**new_position(point["old_batches"]), "pass": saved["pass"]}
            old.start_epoch(epoch, 0, start, fetches_ahead=False)
            samples = itertools.chain.from_iterable(old._pass(epoch, start))  # noqa: SLF001
            rest = itertools.islice(samples, samples_done(saved, batches.batch_size), None)
            for index, batch in enumerate(BatchSampler(rest, batches.batch_size, batches.drop_last), saved["batch"]):
                seed_all(derive_seed(self._seed, epoch, saved["pass"], "collate", index))
                yield self.loader.collate_fn(batch)
