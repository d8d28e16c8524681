"""The annotations for a module's `__init__`, shaped for how jsonargparse, and so `LightningCLI`, merges values.

jsonargparse tries a union's members in order. It merges anything that it is given into a dataclass's earlier value,
even a whole new spec, so the old optimizer's settings would leak into the new one. A named tuple it replaces, but
under a label it also replaces one by a single override. So a whole spec is read as a named tuple, and an override
under a label, which has one key, falls through to the dataclass. `tests/test_cli.py` holds every case.
"""

from __future__ import annotations

import dataclasses
import operator
from collections import namedtuple
from collections.abc import Iterator, Mapping
from functools import reduce
from types import GenericAlias
from typing import TYPE_CHECKING, Any

from lightning_extras.config.errors import suggest
from lightning_extras.config.types import (
    GroupSpec,
    InitializerSpec,
    LossSpec,
    MetricSpec,
    Name,
    OptimizerSpec,
    SchedulerSpec,
    SpecBase,
)

_NAMELESS = "its spec is a bare name or has no name: write it as {name: ...}."


def _whole(spec: type[SpecBase], *, least: int) -> Any:
    """Return a named tuple type with the spec's fields, which makes a dict of them, if at least so many are set."""
    types = {field.name: field.type for field in dataclasses.fields(spec)}
    if "scheduler" in types:
        types["scheduler"] = Name | _whole(SchedulerSpec, least=1) | None
    base: Any = namedtuple(spec.__name__, types, defaults=[None] * (len(types) - 1))  # type: ignore[misc]
    base.__annotations__ = types

    def new(cls: type, **values: Any) -> dict[str, Any]:
        if len(values) < least:
            raise ValueError("Not a whole spec")
        return {key: value for key, value in values.items() if value is not None}

    return type(spec.__name__, (base,), {"__new__": new, "__annotations__": types, "__module__": __name__})


def _faults(value: Any, path: tuple[str, ...], known: list[str]) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if isinstance(value, Mapping) and {"name", "params"} & set(value) and key not in known:
            yield _unknown((*path, str(key)), item, known)
        elif key != "options" and isinstance(item, Mapping | list):
            yield from _faults(item, (*path, str(key)), known)


def _unknown(path: tuple[str, ...], value: Any, known: list[str]) -> str:
    hint = suggest(path[-1], known)
    return f"{'.'.join(path)}: no such field (given {value!r}). {hint} Other arguments go under `options`."


class _Explainer(type):
    """The last member of a union. It takes no value; it adds the fault, in our words, to jsonargparse's list."""

    known: list[str]

    def __instancecheck__(cls, value: Any) -> bool:
        if hasattr(value, "key") and hasattr(value, "val"):  # an override such as --model.optimizer.hidden.lrr=1
            path = tuple(value.key.split("."))
            if "options" in path[:-1]:
                raise ValueError(
                    f"{value.key}: under a label, `options` can be set only as a whole: options='{{...}}'."
                )
            if path[-1] not in cls.known:
                raise ValueError(_unknown(path, value.val, cls.known))
            raise ValueError(f"{value.key}: {value.val!r} has the wrong type, or {_NAMELESS}")
        if isinstance(value, Mapping | list):
            raise ValueError(next(_faults(value, (), cls.known), f"A field has the wrong type, or {_NAMELESS}"))
        return False


def _config(spec: type[SpecBase], *nested: type[SpecBase], listed: bool = False) -> Any:
    known = list(dict.fromkeys(field.name for item in (spec, *nested) for field in dataclasses.fields(item)))
    explainer = _Explainer("Checked", (), {"known": known, "__module__": __name__})
    item: Any = Name | spec | None
    # Lists come before the named tuples, which would take their items for fields.
    flat = GenericAlias(list, item)  # on its own first, or `+=` would append to each item
    lists = [flat, GenericAlias(list, item | flat)] if listed else []
    entry = reduce(operator.or_, [Name, *lists, _whole(spec, least=2), spec, *[None] * listed])
    return reduce(operator.or_, [str, *lists, _whole(spec, least=1), GenericAlias(dict, (str, entry)), explainer])


if TYPE_CHECKING:
    OptimizerConfig = str | OptimizerSpec | Mapping[str, Any]
    LossConfig = str | LossSpec | Mapping[str, Any] | list[Any]
    MetricsConfig = str | MetricSpec | Mapping[str, Any] | list[Any]
    InitializerConfig = str | InitializerSpec | Mapping[str, Any]
else:
    OptimizerConfig = _config(OptimizerSpec, GroupSpec, SchedulerSpec)
    LossConfig = _config(LossSpec, listed=True)
    MetricsConfig = _config(MetricSpec, listed=True)
    InitializerConfig = _config(InitializerSpec)
