"""Serve `lightning.pytorch` and `pytorch_lightning` alike. They are one code base, but each has its own classes.

The rest of the package imports from `lightning`, tests for its classes with `is_a`, and inherits from the bases here.
"""

import functools
import importlib
import logging
import warnings
from typing import Any, TypeGuard, TypeVar, cast, overload

from lightning_utilities.core import rank_zero

T = TypeVar("T")
_TWINS = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _import_both() -> None:
    """Import both, and leave their notices to the logger of the one that the program uses. The last would take them."""
    is_chosen = rank_zero.log.name != rank_zero.__name__
    earlier = dict(vars(rank_zero))
    importlib.import_module("lightning.pytorch")
    kept = earlier if is_chosen else dict(vars(rank_zero))
    with warnings.catch_warnings():  # it would add the same filters again
        importlib.import_module("pytorch_lightning")
    vars(rank_zero).update(kept)
    if not is_chosen:  # the program may yet silence them under either name
        twin = logging.getLogger("pytorch_lightning.utilities.rank_zero")
        rank_zero.log.addFilter(lambda record: twin.isEnabledFor(record.levelno))


_import_both()

import lightning.pytorch as unified  # noqa: E402
import pytorch_lightning as standalone  # noqa: E402


class Callback(unified.Callback, standalone.Callback):  # type: ignore[misc]
    """A callback that the Trainer and the CLI of either package take."""


class WeightAveraging(unified.callbacks.WeightAveraging, standalone.callbacks.WeightAveraging):  # type: ignore[misc]
    """The `WeightAveraging` of both packages."""


class CheckpointIO(unified.plugins.CheckpointIO, standalone.plugins.CheckpointIO):  # type: ignore[misc]
    """A checkpoint plugin that the Trainer and the CLI of either package take."""


@functools.cache
def both(kind: type) -> tuple[Any, ...]:
    """Return a class of `lightning` with its twin from `pytorch_lightning`. Any other class comes alone."""
    for package, other in _TWINS.items():
        if kind.__module__.startswith(f"{package}."):
            return kind, getattr(importlib.import_module(other + kind.__module__.removeprefix(package)), kind.__name__)
    return (kind,)


@overload
def is_a(instance: object, kind: type[T], /) -> TypeGuard[T]: ...
@overload
def is_a(instance: object, *kinds: type) -> bool: ...
def is_a(instance: object, *kinds: type) -> bool:
    """Return whether `instance` is of one of these classes, in either package.

    >>> is_a(standalone.callbacks.Timer(), unified.callbacks.Timer)
    True
    """
    return isinstance(instance, tuple(map(both, kinds)))


def class_for(trainer: object, kind: type[T]) -> type[T]:
    """Return a class of `lightning` as the Trainer's own package has it."""
    own: type[T] = both(cast(type, kind))[isinstance(trainer, standalone.Trainer)]
    return own


def modules_named(name: str) -> list[Any]:
    """Return a module, such as "strategies.launchers", from both packages."""
    return [importlib.import_module(f"{package.__name__}.{name}") for package in (unified, standalone)]
