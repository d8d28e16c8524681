"""Serve `lightning.pytorch` and `pytorch_lightning` alike. They are one code base, but each has its own classes.

The rest of the package imports from `lightning`, tests for its classes with `is_a`, and inherits from the bases here.
"""

import functools
import importlib
import logging
from typing import Any, TypeGuard, TypeVar, cast, overload

from lightning_utilities.core import rank_zero

# Both packages write their notices to one logger, which the last import replaces with its own.
_EARLIER = {name: vars(rank_zero).get(name) for name in ("log", "rank_zero_deprecation_category")}

import lightning.pytorch as unified  # noqa: E402
import pytorch_lightning as standalone  # noqa: E402

T = TypeVar("T")
_TWINS = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}


def _keep_the_programs_logger() -> None:
    """Undo what these imports did to the notices, so that the program can still silence them under its own name."""
    if _EARLIER["log"] is not None and _EARLIER["log"] is not logging.getLogger(rank_zero.__name__):
        vars(rank_zero).update(_EARLIER)
    else:  # the program has yet to import either
        twin = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        rank_zero.log.addFilter(lambda record: twin.isEnabledFor(record.levelno))


_keep_the_programs_logger()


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
