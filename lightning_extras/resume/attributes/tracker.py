"""`Tracker`: the changes that a run has made to some objects since its start."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from torch import nn

from lightning_extras._utils.ranks import local_shard
from lightning_extras.config.descriptions import can_be_shown
from lightning_extras.resume.attributes import slots
from lightning_extras.resume.attributes.encoding import Decoder, Encoder, Unstorable
from lightning_extras.resume.attributes.kinds import CONTAINERS, Kind, kind_of
from lightning_extras.resume.attributes.scan import Marks, Named, Path, Scan, describe
from lightning_extras.resume.attributes.slots import DELETED, HOOKS, ITEMS, Builtins, Copy, Verbatim

Values = dict[Path, dict[Any, Any]]  # the stored value of each slot, by the path of its object
Wanted = Callable[[Path, Any, Any], bool]  # takes a path, a slot and its value
Changed = dict[Path, set[Any]]  # slots, by the path of their object


class Changes(TypedDict):
    """The slots that have changed, and the names of those among them that can't be stored."""

    values: Values
    lost: list[str]


class Source(Protocol):
    """Lists the objects to follow, as `Roots` does for a fit."""

    module: nn.Module
    unloadable: dict[int, str]

    def __call__(self) -> list[Named]: ...


def differing(old: Marks, new: Marks) -> set[Any]:
    """Return the slots of an object that have changed, come or gone."""
    return set() if old == new else {slot for slot in old | new if old.get(slot, DELETED) != new.get(slot, DELETED)}


class Tracker:
    """Follows the objects that `roots` lists, and all that they hold.

    Attributes:
        first: The scan from the start. It holds the objects until `release`.
        changed: The slots that are saved from now on. One that changes back stays here.
    """

    def __init__(self, roots: Source, changed: Changed | None = None) -> None:
        """What the slots hold that have `changed` already is taken for new, since a rerun may not have it."""
        self._roots, self._module = roots, roots.module
        self.first = Scan(roots(), without=changed).finish()
        self.changed: Changed = {path: set(own) for path, own in (changed or {}).items()}
        objects = self.first.objects.items()
        self._opaque = {path for path, value in objects if kind_of(type(value)) is Kind.OPAQUE}
        self._iterators = [path for path, value in objects if kind_of(type(value)) is Kind.ITERATOR]

    def note(self, changed: Mapping[Path, Any]) -> None:
        """Save these slots too."""
        for path, own in changed.items():
            self.changed.setdefault(path, set()).update(own)

    def compare(self) -> Changed:
        """Return the slots that differ from the start."""
        marks = Scan(self._roots(), self.first).finish().marks
        return {path: found for path in marks if (found := differing(self.first.marks.get(path, {}), marks[path]))}

    def changes(self, wanted: Wanted | None = None) -> Changes:
        """Return what has changed, or the `wanted` part of it."""
        scan, changes, done = Scan(self._roots(), self.first), Changes(values={}, lost=[]), 0
        encoder = Encoder(scan, self._roots.unloadable, self._module)
        while paths := list(scan.finish().marks)[done:]:  # a new object may lead to originals that no other holds
            done += len(paths)
            for path in paths:
                if found := differing(self.first.marks.get(path, {}), scan.marks[path]):
                    self.note({path: found})
                if path in self.changed:
                    own = scan.slots[path]
                    for slot in sorted(self.changed[path] - own.keys(), key=repr) + list(own):
                        value = own.get(slot, DELETED)
                        if slot in self.changed[path] and (wanted is None or wanted(path, slot, _unwrapped(value))):
                            self._add(changes, encoder, path, slot, value)
        changes["lost"] += [describe(path) for path in self._iterators if path in scan.objects]
        return changes

    def _add(self, changes: Changes, encoder: Encoder, path: Path, slot: Any, value: Any) -> None:
        name = describe(path, slot)
        if slot == HOOKS:
            if len(value) > len(self.first.marks.get(path, {}).get(HOOKS, ())):
                changes["lost"].append(f"the hooks of {name or 'the module'}")
            return
        if value is DELETED and (*path, slot) in self._opaque:  # as a lazy layer's hooks, which a rerun needs first
            return
        dotted = name.replace("['", ".").replace("']", "")
        if encoder.is_secret(dotted, value) and not can_be_shown(
            value
        ):  # a rerun has its own. A mere word may be none.
            return
        try:
            stored = encoder.encode(value, dotted)
        except Unstorable:
            changes["lost"].append(name)
        else:
            changes["values"].setdefault(path, {})[slot] = stored

    def restore(self, values: Values, device: torch.device) -> list[str]:
        """Put saved changes into the objects of the first scan. Return the names of those that can't be made again."""
        self.note(values)
        decoder, objects, failed = Decoder(self.first.objects, self._module, device), self.first.objects, []
        decoded: Values = {}
        for path, own in values.items():
            for slot, stored in own.items():
                try:
                    decoded.setdefault(path, {})[slot] = decoder.decode(stored)
                except Unstorable:
                    failed.append(describe(path, slot))
        # From the inside out, so that a helper's `load_state_dict` has the last word on what the helper holds.
        for path, own in reversed(decoded.items()):
            if own and path in self.first.marks and (ITEMS not in own or _takes_items(objects[path])):
                slots.write(objects[path], own)
            elif own and path[:1] in objects:  # else the program has dropped that callback, say
                failed.append(describe(path))
        return failed

    @contextlib.contextmanager
    def restored(self, values: Values, device: torch.device) -> Iterator[None]:
        """Have saved changes in force for this block only."""
        known = {path: self.first.slots[path] for path in values if path in self.first.slots}
        before = {path: {slot: _kept(own.get(slot, DELETED)) for slot in values[path]} for path, own in known.items()}
        self.restore(values, device)
        yield
        for path, own in reversed(before.items()):
            slots.write(self.first.objects[path], own)


def _unwrapped(value: Any) -> Any:
    return value.value if type(value) in (Copy, Builtins, Verbatim) else value


def _kept(value: Any) -> Any:
    """Return a slot's value in a form that a write to the slot doesn't change."""
    if type(value) is Builtins:
        return copy.copy(value.value)
    if type(value) is Copy and isinstance(value.value, torch.Tensor):
        return local_shard(value.value.detach()).clone()
    return value.value.copy() if type(value) is Copy and isinstance(value.value, np.ndarray) else _unwrapped(value)


def _takes_items(value: Any) -> bool:
    """A changed program may have another kind of object at a path."""
    return isinstance(value, CONTAINERS) or kind_of(type(value)) in (Kind.ARRAY, Kind.GENERATOR)
