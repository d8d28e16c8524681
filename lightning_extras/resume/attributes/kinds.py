"""Sort the values that attributes hold by how they are compared and stored."""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import functools
import io
import itertools
import pathlib
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Dataset, Sampler, Subset

from lightning_extras._compat.packages import both
from lightning_extras._compat.patching import is_instance_of
from lightning_extras._utils.random_state import GENERATORS
from lightning_extras.config.descriptions import SCALARS

T = TypeVar("T")


class Kind(enum.Enum):
    """What a value is to the run's state."""

    SCALAR = enum.auto()
    COMPOUND = enum.auto()  # immutable, and made of other values, as a tuple or a path is
    ARRAY = enum.auto()  # a tensor or a NumPy array
    GENERATOR = enum.auto()
    HOLDER = enum.auto()  # a container, a layer or a helper object
    ITERATOR = enum.auto()  # which moves on unseen
    OPAQUE = enum.auto()  # code, data, and the objects of Lightning and the operating system: only its identity counts


def _for_each_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(1024)(function)


def _from_text(read: Callable[[str], Any]) -> tuple[Callable[[Any], Any], Callable[..., Any]]:
    return lambda value: [str(value)], read


def _from_parts(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


# For each immutable class, by its stored name: how to split a value into others, and how to make it from them.
COMPOUNDS: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "enum": (enum.Enum, lambda value: [type(value), value.value], lambda kind, value: kind(value)),
    "size": (torch.Size, list, lambda *sizes: torch.Size(sizes)),
    "tuple": (tuple, lambda value: [type(value), *value], lambda kind, *items: tuple.__new__(kind, items)),
    "frozenset": (frozenset, lambda value: sorted(value, key=repr), lambda *items: frozenset(items)),
    "bytes": (bytes, lambda value: [value.decode("latin-1")], lambda text: text.encode("latin-1")),
    "number": (
        np.generic,
        lambda value: [value.dtype.str, value.tobytes()],
        lambda dtype, data: np.frombuffer(data, dtype)[0],
    ),
    "complex": (complex, *_from_text(complex)),
    "decimal": (decimal.Decimal, *_from_text(decimal.Decimal)),
    "fraction": (fractions.Fraction, *_from_text(fractions.Fraction)),
    "path": (pathlib.PurePath, *_from_text(pathlib.Path)),
    "datetime": (datetime.datetime, *_from_text(datetime.datetime.fromisoformat)),
    "date": (datetime.date, *_from_text(datetime.date.fromisoformat)),
    "timedelta": (datetime.timedelta, _from_parts("days", "seconds", "microseconds"), datetime.timedelta),
    "range": (range, _from_parts("start", "stop", "step"), range),
    "slice": (slice, _from_parts("start", "stop", "step"), slice),
    "count": (itertools.count, *_from_text(lambda text: itertools.count(*map(int, text[6:-1].split(","))))),
    "device": (torch.device, *_from_text(torch.device)),
    "dtype": (torch.dtype, *_from_text(lambda name: getattr(torch, name.removeprefix("torch.")))),
    "numpy dtype": (np.dtype, _from_parts("str"), np.dtype),
    "weakref": (weakref.ref, lambda value: [value()], lambda target: weakref.ref(set() if target is None else target)),
    "method": (types.MethodType, _from_parts("__func__", "__self__"), types.MethodType),
    "partial": (
        functools.partial,
        lambda value: [value.func, value.args, *value.keywords.items()],
        lambda function, arguments, *keywords: functools.partial(function, *arguments, **dict(keywords)),
    ),
}
CONTAINERS = (dict, list, set, collections.deque)
_PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace, *both(AttributeDict), Subset, ConcatDataset)
_TORCH_HELPERS = ("torch.optim", "torch.amp", "torch.distributions")
_RESOURCES = {"_thread", "threading", "socket", "ssl", "subprocess", "multiprocessing", "_multiprocessing"}


@_for_each_class
def compound_name(kind: type) -> str | None:
    """Return the key in `COMPOUNDS` for a class, if it has one."""
    return next((name for name, (base, _, _) in COMPOUNDS.items() if issubclass(kind, base)), None)


@_for_each_class
def kind_of(kind: type) -> Kind:
    """Return the kind of a class's instances.

    >>> [kind_of(kind).name for kind in (int, tuple, nn.Parameter, nn.Linear, zip, io.StringIO)]
    ['SCALAR', 'COMPOUND', 'ARRAY', 'HOLDER', 'ITERATOR', 'OPAQUE']
    """
    if kind in SCALARS:
        return Kind.SCALAR
    if compound_name(kind):
        return Kind.COMPOUND
    if issubclass(kind, Tensor | np.ndarray):
        return Kind.OPAQUE if issubclass(kind, np.memmap) else Kind.ARRAY
    if kind in GENERATORS:
        return Kind.GENERATOR
    if issubclass(kind, (*CONTAINERS, nn.Module)) or kind in _PLAIN_OBJECTS:
        return Kind.HOLDER
    if issubclass(kind, (type, Dataset, *SCALARS, *weakref.ProxyTypes)) or is_resource(kind):
        return Kind.OPAQUE
    packages = {package_of(base) for base in kind.__mro__}
    if issubclass(kind, Sampler):  # one with a state is saved with its loader
        return Kind.OPAQUE if hasattr(kind, "state_dict") or "lightning" in packages else Kind.HOLDER
    is_torchs = "torch" in packages and not any(base.__module__.startswith(_TORCH_HELPERS) for base in kind.__mro__)
    has_fields = kind.__dictoffset__ or hasattr(kind, "__slots__")
    if has_fields and not is_torchs and "lightning" not in packages and not is_standard(kind):
        return Kind.HOLDER
    return Kind.ITERATOR if issubclass(kind, Iterator) else Kind.OPAQUE


def package_of(code: Any) -> str:
    """Return the top package of a class or a function. Lightning has one name here."""
    package = (getattr(code, "__module__", None) or "builtins").partition(".")[0]
    return "lightning" if package in ("pytorch_lightning", "lightning_fabric") else package


def is_standard(code: Any) -> bool:
    """Return whether a class or a function is from Python's standard library."""
    return package_of(code) in sys.stdlib_module_names and not is_users(code)


def is_users(code: Any) -> bool:
    """Return whether a class or a function is from the program, and not from Python or an installed package."""
    return _is_users_package(package_of(code))


@functools.cache
def _is_users_package(package: str) -> bool:
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    if package == "lightning_extras" or {"site-packages", "dist-packages"}.intersection(pathlib.Path(place).parts):
        return False
    is_beside_python = not place or pathlib.Path(place).is_relative_to(sys.base_prefix)
    return package == "__main__" or not (package in sys.stdlib_module_names and is_beside_python)


def is_resource(kind: type) -> bool:
    """Return whether this is the class of a file, a lock, a thread, a process or a connection."""
    return issubclass(kind, io.IOBase) or any(package_of(base) in _RESOURCES for base in kind.__mro__)


def holds_resource(value: Any, depth: int = 4) -> bool:
    """Return whether a library's object, such as a progress bar or a tracker's client, belongs to this process."""
    kind = type(value)
    if kind_of(kind) is not Kind.HOLDER or issubclass(kind, nn.Module) or is_users(kind) or not depth:
        return is_resource(kind)
    items = value.values() if kind is dict else value if kind is list else getattr(value, "__dict__", {}).values()
    return any(holds_resource(item, depth - 1) for item in itertools.islice(items, 256))


def is_wrapper_of_shards(layer: object) -> bool:
    """Return whether a layer's attributes are FSDP's own."""
    return is_instance_of(layer, "FullyShardedDataParallel")
