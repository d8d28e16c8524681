"""The position of the train loaders, the layout that it was reached in, and the validation loaders' generators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_extras._compat import loop
from lightning_extras._compat.loop import Point
from lightning_extras._compat.processes import with_workers
from lightning_extras._utils.random_state import derive_seed
from lightning_extras.resume.data import shared_order
from lightning_extras.resume.data.holders import Generators
from lightning_extras.resume.data.kinds import is_stateful, why_inexact
from lightning_extras.resume.data.layout import (
    DATASET_LENGTH,
    SHARED_ORDER,
    STREAM_WORKERS,
    Layout,
    data_layout,
    move_to_next_sample,
    reloads_loaders,
    rows_depend_on_layout,
)
from lightning_extras.resume.data.loader import Context, ResumableLoader
from lightning_extras.resume.data.position import Position
from lightning_extras.resume.data.sampler_states import ATTRIBUTES, GENERATORS
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.run import Run
from lightning_extras.timing.accumulation import data_ranks


class TrainData(StatePart):
    """Has the loop fetch from a `ResumableLoader` in place of each train loader, unless `exact` is off.

    All their randomness comes from one seed.
    """

    key = "data"
    per_rank = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._seed: int | None = None
        self._loaders: list[ResumableLoader] = []
        self._restored: list[Position] = []  # until an epoch starts from them
        self._is_fetching = self._is_validation_next = False
        self._old_workers: list[int | None] = []  # of each stream, if they finish the resumed epoch in place of the new
        self._first_lengths: list[int | None] | None = None  # which a resume compares, since a hook may grow a dataset
        self._context = Context(data_ranks(self.trainer)[1], self.trainer.world_size)

    def state_dict(self, save: SavePoint) -> dict[str, Any]:
        layout = data_layout(self.trainer)
        if self._old_workers and save.batch:
            layout[STREAM_WORKERS] = self._old_workers
        consumed = 0 if save.validation and save.validation["ends_epoch"] else save.batch
        return {
            "seed": self._seed,
            "positions": None if self._seed is None else self._positions(consumed),
            "layout": layout | {DATASET_LENGTH: self._first_lengths or layout[DATASET_LENGTH]},
            "dataset_lengths": layout[DATASET_LENGTH],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.run.settings.exact:
            self._seed, self._restored = state["seed"], state["positions"] or []
            self._is_validation_next = self.run.validation is not None

    def on_train_start(self) -> None:
        trainer, run, saved = self.trainer, self.run, self.saved
        if run.settings.exact:
            # A resume draws too, so that a `train_dataloader` hook gets the random numbers that it got at first.
            drawn = int(torch.randint(2**62, (), device="cpu"))
            if (update := shared_order.samples_per_update(trainer)) is not None:
                self._seed = shared_order.common_seed(trainer, self._seed, drawn)
                share = partial(shared_order.with_shared_order, trainer, seed=self._seed, update=update)
                run.patches.enter_context(loop.around(trainer, Point.PREPARE_LOADER, partial(_prepare_loader, share)))
            self._seed = drawn if self._seed is None else self._seed
            run.patches.callback(self._restore_generators)
            run.patches.callback(self._close)
            run.patches.enter_context(loop.train_loaders_replaced(trainer, self._wrap))
        if saved is None and reloads_loaders(trainer):
            return
        old, new = {SHARED_ORDER: False} | saved["layout"] if saved else {}, data_layout(trainer)
        lengths = new[DATASET_LENGTH]
        if not reloads_loaders(trainer):
            self._first_lengths = lengths
            # A hook may have grown the dataset, and the data module's state has brought that back.
            has_grown = saved and saved["dataset_lengths"] == lengths != old.get(DATASET_LENGTH)
            run.rows_may_differ = bool(has_grown) or rows_depend_on_layout(trainer, old, new)
            if run.is_over and old.get(DATASET_LENGTH, lengths) != lengths:
                run.notes.append(f"The {DATASET_LENGTH} was {old[DATASET_LENGTH]} and is {lengths}.")
        if saved is not None and not run.is_over:
            self._find_position(old, new)

    def _find_position(self, old: Layout, new: Layout) -> None:
        """Move to the place in a new layout, and note all that makes the resume inexact."""
        trainer, run = self.trainer, self.run
        if reloads_loaders(trainer) and not run.batch:
            old = {**new, "world size": old["world size"], "accumulation": old["accumulation"]}
        reasons = [f"the {key} was {old[key]} and is {new[key]}" for key in old if old[key] != new[key]]
        # A sampler's indices are those of the saved layout, and no new rank may draw what the first one draws.
        left_out = {ATTRIBUTES} if reasons else set()
        left_out |= set() if run.has_own_rank else {GENERATORS}
        for position in self._restored:
            for states in (position["sampler_states"], position["sampler_states_at_start"]):
                for key in left_out & states.keys():
                    del states[key]
        has_batches_left = run.batch and not (run.validation and run.validation["ends_epoch"])
        if has_batches_left and self._restored and self._keep_workers(old[STREAM_WORKERS], new[STREAM_WORKERS]):
            new = {**new, STREAM_WORKERS: old[STREAM_WORKERS]}
        if run.batch and not has_batches_left and math.isfinite(trainer.num_training_batches):
            loop.set_batches_done(trainer, int(trainer.num_training_batches))
        if has_batches_left and (any(old[key] != new[key] for key in old) or not self._restored):
            batch, self._restored, note = move_to_next_sample(trainer, old, new, run.batch, self._restored)
            loop.set_batches_done(trainer, batch)
            run.notes.insert(0, note)
        elif len(self._restored) != len(new["batch size"]):
            self._restored = []
        if run.settings.exact:
            reasons += ["it was saved with exact=False"] * (self.saved["seed"] is None)
            reasons += sorted(set(filter(None, map(why_inexact, loop.train_loaders(trainer)))))
        elif has_batches_left:
            reasons.append("with exact=False the epoch's loader starts again")
        run.inexact += reasons

    def _keep_workers(self, old: list[int | None], new: list[int | None]) -> bool:
        """Return whether the streams finish this epoch with the workers that began it, which have shaped its order."""
        loaders = loop.train_loaders(self.trainer)
        if old == new or [count is None for count in old] != [count is None for count in new]:
            return False
        if any(is_stateful(loader) for loader, one, other in zip(loaders, old, new, strict=True) if one != other):
            return False
        self._old_workers = old
        self._use_workers(old)
        self.run.notes.append("The streams finish this epoch with the workers that they had.")
        return True

    def _use_workers(self, counts: list[int | None]) -> None:
        for resumable, loader, count in zip(self._loaders, loop.train_loaders(self.trainer), counts, strict=True):
            resumable.read_from(loader if count is None else with_workers(loader, count))

    def on_epoch_end(self) -> None:
        if self._old_workers and loop.epoch_is_complete(self.trainer):
            self._old_workers = []
            self._use_workers([None] * len(self._loaders))

    def on_first_epoch(self) -> None:
        for loader, position in zip(self._loaders, self._restored, strict=False):
            loader.restore_samplers(position)

    def on_epoch_start(self) -> None:
        self._is_fetching = False
        for loader in self._loaders:
            loader.pause()

    def after_epoch_start(self) -> None:
        if self._is_validation_next:  # it may save before the loaders' next batch
            self._is_validation_next = False
            for loader, position in zip(self._loaders, self._restored, strict=False):
                loader.load_state(position)

    def on_batch_start(self) -> None:
        """Start fetching at the loop's current batch, unless that is done: from restored positions, or by counting."""
        if self._is_fetching or self._seed is None:
            return
        trainer, positions, self._restored = self.trainer, self._restored, []
        self._is_fetching = True
        for index, loader in enumerate(self._loaders):
            loader.start_epoch(
                trainer.current_epoch,
                loop.batches_done(trainer),
                positions[index] if positions else None,
                fetches_ahead=math.isinf(trainer.num_training_batches),  # Lightning does, to notice the last batch
            )
        loop.start_fetching(trainer)

    def _positions(self, consumed: int) -> list[Position]:
        """Return each loader's position after `consumed` batches of this epoch."""
        if consumed and self._restored:
            return self._restored
        positions = [loader.position(consumed) for loader in self._loaders]
        for position, restored in zip(positions, self._restored, strict=False):
            position["state"] = restored["state"]
        return positions

    def _wrap(self, loaders: list[Any]) -> list[ResumableLoader]:
        self._close()
        for index, loader in enumerate(loaders):
            self._loaders.append(ResumableLoader(loader, derive_seed(self._seed, index), self._context))
        return list(self._loaders)

    def _close(self) -> None:
        while self._loaders:
            self._loaders.pop().close()

    def _restore_generators(self) -> None:
        for generator, (_, state) in self._context.generators.items():
            generator.set_state(state)


def _prepare_loader(
    share: Callable[[Any], Any], prepare: Callable[..., Any], loader: Any, *arguments: Any, **options: Any
) -> Any:
    return prepare(share(loader) if options.get("mode") == "train" else loader, *arguments, **options)


class ValidationGenerators(StatePart):
    """The generators in the validation loaders, their datasets and their transforms."""

    key = "validation_generators"
    per_rank = True
    phase = Phase.FIRST_EPOCH

    def state_dict(self, save: SavePoint) -> dict[str, Any]:
        return Generators(*loop.built_loaders(self.trainer, "val")).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.run.has_own_rank and not self.run.is_over:
            loop.build_val_loaders(self.trainer)
            Generators(*loop.built_loaders(self.trainer, "val")).load_state_dict(state)
