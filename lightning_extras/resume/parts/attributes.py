"""Save and restore what a run changes in the user's objects. A resume doesn't repeat the hooks that did it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from lightning_extras._compat import loop
from lightning_extras._compat.loop import Point
from lightning_extras._compat.patching import require_names
from lightning_extras._compat.torch_internals import LAYER_NAMES
from lightning_extras._utils.arrays import fingerprint
from lightning_extras._utils.messages import warn
from lightning_extras._utils.nests import is_same
from lightning_extras._utils.ranks import gather_from, is_sharded
from lightning_extras.config.descriptions import SCALARS
from lightning_extras.config.errors import list_some
from lightning_extras.resume.attributes.kinds import Kind, kind_of, package_of
from lightning_extras.resume.attributes.roots import Roots
from lightning_extras.resume.attributes.scan import Path, Scan, describe
from lightning_extras.resume.attributes.slots import ITEMS
from lightning_extras.resume.attributes.tracker import Changed, Changes, Tracker, Values, Wanted
from lightning_extras.resume.data.layout import reloads_loaders
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.run import Run


class Attributes(StatePart):
    """The attributes that the run has changed in the module, its layers, the data module and the user's callbacks.

    The others are the program's, so that a changed config is not undone. That includes the numbers and texts that the
    hooks at the start of training set, since a rerun calls those again. But a tensor that they make is saved: it may be
    a copy of the first weights. In datasets, samplers and transforms, only what an epoch's hooks set counts.

    The state is rank 0's, and for each other rank what differs from that.
    """

    key = "attributes"
    phase = Phase.FIRST_EPOCH

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        require_names("AutoResume", "torch", nn.Module(), LAYER_NAMES)
        self._roots = Roots(self.trainer)
        self._data_slots = self._roots.data_slots
        self._as_built = set(_contents(Scan(self._roots()).finish()).values())
        self._tracker: Tracker | None = None  # from the first epoch on
        self._early_changes: Changed = {}
        self._before_hooks: dict[Path, tuple[Any, dict[str, Any]]] = {}
        self._has_warned_of: set[str] = set()
        run.patches.enter_context(loop.around(self.trainer, Point.LOAD_WEIGHTS, self._load_weights))
        for point in (Point.VALIDATION, *(Point.SETUP_DATA, Point.SETUP_VAL_DATA) * reloads_loaders(self.trainer)):
            run.patches.enter_context(loop.around(self.trainer, point, self._note_early_changes))

    # Saving

    def state_dict(self, save: SavePoint) -> dict[str, Any]:
        self._note_data_changes()
        changes = self._changes()
        if new := [name for name in changes["lost"] if name not in self._has_warned_of]:
            self._has_warned_of.update(new)
            if self.trainer.is_global_zero:
                warn(
                    f"AutoResume: {list_some(new)} can't be stored, so a resume may not be exact. Keep such state in "
                    "tensors, numbers and objects made of those, or set it up in on_train_start."
                )
        others = self._differences_of_other_ranks(changes["values"])
        return {**changes, "misfits": self._roots.misfits, "other_ranks": others}

    def _changes(self, wanted: Wanted | None = None) -> Changes:
        return self._started().changes(wanted)

    def _differences_of_other_ranks(self, own: Values) -> list[Values]:
        """Return their values, with `()` for each that rank 0 has too, such as an average of the weights."""
        trainer = self.trainer
        if trainer.world_size == 1:
            return []
        prints = {(path, slot): fingerprint(one) for path, slots in own.items() for slot, one in slots.items()}
        first = trainer.strategy.broadcast(prints)
        values = {
            path: {slot: () if first.get((path, slot)) == prints[path, slot] else one for slot, one in slots.items()}
            for path, slots in own.items()
        }
        return gather_from(trainer, {} if trainer.is_global_zero else move_data_to_device(values, "cpu"))[1:]

    # Loading

    def _own_values(self, state: dict[str, Any]) -> Values:
        first: Values = state["values"]
        if self.trainer.is_global_zero or not self.run.has_own_rank:
            return first
        return {
            path: {slot: first[path][slot] if one == () else one for slot, one in slots.items()}
            for path, slots in state["other_ranks"][self.trainer.global_rank - 1].items()
        }

    def _load_weights(self, load: Callable[..., None], checkpoint: Mapping[str, Any], **options: Any) -> None:
        """Have Lightning load only the weights that the module has by now. The others come with the attributes."""
        if self.saved and self.saved["misfits"]:
            own, weights = self.module.state_dict(), checkpoint["state_dict"].copy()
            for name in self.saved["misfits"]:
                if name not in own:
                    weights.pop(name, None)
                elif name not in weights or weights[name].shape != own[name].shape:
                    weights[name] = own[name]
            checkpoint = {**checkpoint, "state_dict": weights}
        load(checkpoint, **options)

    def _note_early_changes(self, work: Callable[[], Any]) -> Any:
        """What the sanity check or a reloadable loader's first build changes is the run's. A rerun makes others."""
        if self._tracker is not None:
            return work()
        tracker = Tracker(self._roots)
        result = work()
        for path, slots in tracker.compare().items():
            self._early_changes.setdefault(path, set()).update(slots)
        return result

    def on_train_start(self) -> None:
        self.run.patches.enter_context(loop.around(self.trainer, Point.SETUP_DATA, self._reload))
        if self.saved is not None and not self.run.is_over:
            if any(" of val loader " in path[0] for path in self.saved["values"]):
                loop.build_val_loaders(self.trainer)
            if self.saved["lost"]:
                self.run.inexact.append(f"{list_some(self.saved['lost'])} could not be stored")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        values, tracker = self._own_values(state), self._started(releases=False)
        for path, slots in values.items():
            if " loader " in path[0] and len(path) == 1:
                self._data_slots.setdefault(path, set()).update(slots)
        objects, failed = tracker.first.objects, []
        if len(state["other_ranks"]) + 1 != self.trainer.world_size:
            failed = [describe(path) for path in values if is_sharded(objects.get(path))]
            values = {path: slots for path, slots in values.items() if self._fits_other_ranks(objects.get(path))}
        failed += tracker.restore(values, self.trainer.strategy.root_device)
        tracker.first.release()
        self._has_warned_of.update(state["lost"])
        if failed and not self.run.is_over and self.trainer.is_global_zero:
            warn(f"AutoResume: the resume may not be exact, since this program can't rebuild {list_some(failed)}.")

    def _fits_other_ranks(self, value: Any) -> bool:
        """A new rank keeps its own generators, or all would draw alike."""
        return not is_sharded(value) and (self.run.has_own_rank or kind_of(type(value)) is not Kind.GENERATOR)

    def on_first_epoch(self) -> None:
        self._started()

    def _started(self, *, releases: bool = True) -> Tracker:
        if self._tracker is None:
            tracker = self._tracker = Tracker(self._roots, self._early_changes)
            made = [path for path, content in _contents(tracker.first).items() if content not in self._as_built]
            tracker.note({path: [ITEMS] for path in made})
            self.run.changed_attributes = self._changes
            if releases:
                tracker.first.release()
        return self._tracker

    # Datasets, samplers and transforms

    def on_epoch_start(self) -> None:
        self._note_data_changes()
        holders = [one for one in self._roots.data() if one.read and package_of(type(one.value)) != "lightning"]
        self._before_hooks = {one.path: (one.value, dict(vars(one.value))) for one in holders}

    on_epoch_end = on_epoch_start

    def after_epoch_start(self) -> None:
        self._note_data_changes()
        self._before_hooks = {}

    def _reload(self, build: Callable[[], None]) -> None:
        is_due = loop.is_reload_due(self.trainer, "train")
        build()
        if is_due:  # the epoch's hooks get the new loaders
            self.on_epoch_start()

    def _note_data_changes(self) -> None:
        """Note the attributes that the hooks under way have set."""
        for path, (holder, before) in self._before_hooks.items():
            for name, value in vars(holder).items():
                if type(value) in SCALARS:
                    is_set = name not in before or not is_same(before[name], value)
                else:  # a private one may be the order that a sampler has begun
                    is_set = before.get(name) is not value and not name.startswith("_")
                if is_set:
                    self._data_slots.setdefault(path, set()).add(name)


def _contents(scan: Scan) -> dict[Path, bytes]:
    """Return the checksum of each tensor and array that is more than one number."""
    arrays = {path: value for path, value in scan.objects.items() if kind_of(type(value)) is Kind.ARRAY}
    marks = {path: scan.marks.get(path, {}) for path in arrays}
    return {path: own[ITEMS] for path, own in marks.items() if ITEMS in own and math.prod(arrays[path].shape) > 1}
