"""Mark all that some objects hold, and find out later what has changed. It copies nothing."""

import collections
import enum
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from lightning_extras._utils.arrays import checksum
from lightning_extras._utils.ranks import local_shard
from lightning_extras.resume.attributes.kinds import COMPOUNDS, Kind, compound_name, holds_resource, kind_of
from lightning_extras.resume.attributes.slots import (
    ITEMS,
    Builtins,
    Copy,
    Slots,
    Verbatim,
    as_builtins,
    has_values,
    read,
)

Path = tuple[Any, ...]  # a root's name, and the slots that lead from there to an object
Marks = dict[Any, Any]  # for each slot of an object, something that is equal for as long as the slot stays the same
Reader = Callable[[Any], Slots]
_MAX_SAMPLES = 1000


class Role(enum.Enum):
    """How a named object gets its path."""

    FIXED = enum.auto()  # the path means whichever object has that name at the time
    FIRST_PATH = enum.auto()  # the object keeps the path that it had at the first scan, and a later one has none
    VIEW = enum.auto()  # a second look at some slots of an object, which may have a path of its own too


class Named(NamedTuple):
    """An object that every run of the program has under this path. `read` gives the slots of it that count."""

    path: Path
    value: Any
    read: Reader | None = None
    role: Role = Role.FIXED


class _Original(NamedTuple):
    path: Path
    kind: type
    get: Callable[[], Any] | None  # None for a list or a dict, which nothing may keep alive
    read: Reader | None

    def is_(self, value: Any) -> bool:
        """A list with the id of one that is gone passes for that one. That does no harm, since nothing held the old."""
        return type(value) is self.kind if self.get is None else self.get() is value


class Scan:
    """One walk from the named objects through all that they hold.

    The first scan of a run gives each object that can change a path. A later one follows those `originals` wherever
    they are by then, and takes any other object for new.

    Attributes:
        objects: What this scan has met, by path. `release` empties it, and the slots.
        marks: The marks of each object, by its path.
        slots: The slots behind those marks.
        samples: A mark of each of the data module's long lists of samples, which are not walked.
    """

    def __init__(
        self, named: list[Named], first: "Scan | None" = None, *, without: Mapping[Path, Any] | None = None
    ) -> None:
        """`without` has slots to leave out, by the path of their object."""
        self._without = without or {}
        self.originals: dict[int, _Original] = {} if first is None else first.originals
        by_name = [one for one in named if one.role is not Role.FIRST_PATH]
        self.objects: dict[Path, Any] = {one.path: one.value for one in by_name}
        self.marks: dict[Path, Marks] = {}
        self.slots: dict[Path, Slots] = {}
        self.samples: dict[Path, int] = {} if first is None else first.samples
        self._is_first = first is None
        self._fixed: dict[int, Path] = {id(one.value): one.path for one in reversed(by_name) if one.role is Role.FIXED}
        self._views = {id(one.value): one.path for one in by_name if one.role is Role.VIEW}
        self._queue = collections.deque((one.path, one.value, one.read) for one in by_name if one.read is not None)
        for one in named if first is None else ():
            if one.role is Role.FIRST_PATH:
                self.originals[id(one.value)] = _Original(one.path, type(one.value), weakref.ref(one.value), one.read)

    def finish(self) -> "Scan":
        """Mark each object that has been reached, and all that it holds. `path_of` may reach more afterwards."""
        while self._queue:
            path, value, reader = self._queue.popleft()
            slots = self.slots[path] = {} if self._holds_same_samples(path, value) else reader(value)
            for slot in self._without.get(path, ()):
                slots.pop(slot, None)
            marks = self.marks[path] = {}
            for slot, item in slots.items():
                kind = type(item)
                if item is None or kind is int or kind is str:
                    marks[slot] = item
                else:
                    marks[slot] = self._mark(item, path if slot == ITEMS else (*path, slot))
        return self

    def release(self) -> None:
        """Let go of the objects."""
        self.objects, self.slots = {}, {}

    def path_of(self, value: Any) -> Path | None:
        """Return the path of a named or original object, which the walk will then reach, or None for a new one."""
        if (path := self._fixed.get(id(value))) is not None:
            return path
        original = self.originals.get(id(value))
        if original is None or not original.is_(value):
            return self._views.get(id(value)) if kind_of(type(value)) is Kind.OPAQUE else None
        if original.path not in self.objects:
            self.objects[original.path] = value
            if original.read is not None:
                self._queue.append((original.path, value, original.read))
        return original.path

    def _mark(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind is Builtins or kind is Verbatim:
            return value.digest
        if kind is Copy:
            return self._mark_content(value.value, path)
        sort = kind_of(kind)
        if sort is Kind.SCALAR:
            return kind, value if value == value else "nan"
        if kind is tuple:
            if whole := as_builtins(value):
                return whole.digest
            return [self._mark(item, (*path, index)) for index, item in enumerate(value)]
        if sort is Kind.COMPOUND:
            name = compound_name(kind) or ""
            return name, self._mark(tuple(COMPOUNDS[name][1](value)), path)
        if self._is_first and id(value) not in self.originals and id(value) not in self._fixed:
            self._add(value, sort, path)
        return self.path_of(value) or object()

    def _mark_content(self, value: Any, path: Path) -> Any:
        if isinstance(value, Tensor | np.ndarray) and has_values(value):
            return checksum(local_shard(value) if isinstance(value, Tensor) else value)
        if isinstance(value, Mapping):
            value = list(value.items())
        if type(value) in (list, tuple, set, collections.deque):
            if whole := as_builtins(items := list(value)):
                return whole.digest
            return [self._mark_content(item, (*path, index)) for index, item in enumerate(items)]
        return self._mark(value, path)

    def _add(self, value: Any, kind: Kind, path: Path) -> None:
        get: Callable[[], Any] | None = None
        if type(value) not in (list, dict):
            # torch can't move a parameter that has a weak reference.
            is_weak = type(value).__weakrefoffset__ and not isinstance(value, nn.Parameter)
            get = weakref.ref(value) if is_weak else lambda: value
        can_change = kind in (Kind.ARRAY, Kind.GENERATOR) or (kind is Kind.HOLDER and not holds_resource(value))
        can_change |= type(value) in (list, dict)
        self.originals[id(value)] = _Original(path, type(value), get, read if can_change else None)

    def _holds_same_samples(self, path: Path, value: Any) -> bool:
        """Return whether this is a data module's long list of samples, with the ones that it began with."""
        if path[0] != "datamodule" or type(value) not in (list, dict) or len(value) <= _MAX_SAMPLES:
            return False
        items = value.values() if type(value) is dict else value
        if kind_of(type(next(iter(items)))) is Kind.SCALAR:
            return False
        mark = hash(tuple(map(id, items)))
        return mark == (self.samples.setdefault(path, mark) if self._is_first else self.samples.get(path))


def describe(path: Path, slot: Any = ITEMS) -> str:
    """Return the name of a slot as the user would write it.

    >>> describe(("module", "ema", "shadow", ("w",), 0), "count")
    "ema.shadow['w'][0].count"
    """
    text = "" if path[0] == "module" else path[0]
    for key in (key for key in (*path[1:], slot) if key != ""):
        if not isinstance(key, str):
            text += f"[{key[0] if isinstance(key, tuple) else key!r}]"
        elif not key.startswith("["):
            text += f".{key}"
    return text.lstrip(".")
