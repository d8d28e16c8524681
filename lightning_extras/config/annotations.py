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

from lightning_extras._compat.cli import read_override
from lightning_extras.config.errors import suggest
from lightning_extras.config.other_tools import advice_on_setting
from lightning_extras.config.types import (
    OPTIMIZER_ONLY,
    CurveSpec,
    GroupSpec,
    InitializerSpec,
    LossSpec,
    MetricSpec,
    Name,
    OptimizerSpec,
    SchedulerSpec,
    SpecBase,
    not_in_a_group,
)

_NAMELESS = "its spec is a bare name or has no name: write it as {name: ...}."


def _whole_spec_type(spec: type[SpecBase], *, min_fields: int) -> Any:
    """Return a named tuple type with the spec's fields. Calling it with `min_fields` or more gives a dict."""
    types = {field.name: field.type for field in dataclasses.fields(spec)}
    if "scheduler" in types:
        types["scheduler"] = Name | _whole_spec_type(SchedulerSpec, min_fields=1) | None
    base: Any = namedtuple(spec.__name__, types, defaults=[None] * (len(types) - 1))  # type: ignore[misc]
    base.__annotations__ = types

    def new(cls: type, **values: Any) -> dict[str, Any]:
        if len(values) < min_fields:
            raise ValueError("Not a whole spec")
        return {key: value for key, value in values.items() if value is not None}

    return type(spec.__name__, (base,), {"__new__": new, "__annotations__": types, "__module__": __name__})


def _unknown_fields(value: Any, path: tuple[str, ...], spec: type[SpecBase]) -> Iterator[str]:
    """Yield a message for each key of a spec in `value` that is not a field of its class."""
    items = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
    is_spec = "name" in items or "params" in items or (path[-2:-1] == ("groups",) and spec is OptimizerSpec)
    for key, item in items.items():
        if is_spec and (message := _unknown_field((*path, str(key)), item, spec)):
            yield message
        elif key != "options" and isinstance(item, Mapping | list):
            yield from _unknown_fields(item, (*path, str(key)), spec)


def _unknown_field(path: tuple[str, ...], value: Any, spec: type[SpecBase]) -> str | None:
    """Return the message for the key at the end of `path` in a config of `spec`s, or None if it is a field."""
    key, advice = path[-1], None
    if spec is OptimizerSpec:
        if advice := advice_on_setting(key, value):
            advice += " If it is an argument of your class, it goes under `options`."
        if path[-2:-1] == ("scheduler",):
            spec = SchedulerSpec
        elif path[-3:-2] == ("schedules",):
            spec = CurveSpec
        elif path[-3:-2] == ("groups",):
            spec = GroupSpec
            advice = not_in_a_group(key) if key in OPTIMIZER_ONLY else advice
    known = [field.name for field in dataclasses.fields(spec)]
    if key in known:
        return None
    advice = advice or f"{suggest(key, known)} Other arguments go under `options`."
    return f"{'.'.join(path)}: no such field (given {value!r}). {advice}"


class _Explainer(type):
    """The last member of each union. It accepts no value, and only adds our message to jsonargparse's errors."""

    spec: type[SpecBase]

    def __instancecheck__(cls, value: Any) -> bool:
        if override := read_override(value):
            key, given = override
            path = tuple(key.split("."))
            if "options" in path[:-1]:
                raise ValueError(f"{key}: under a label, `options` can be set only as a whole: options='{{...}}'.")
            if message := _unknown_field(path, given, cls.spec):
                raise ValueError(message)
            raise ValueError(f"{key}: {given!r} has the wrong type, or {_NAMELESS}")
        if isinstance(value, Mapping | list):
            raise ValueError(next(_unknown_fields(value, (), cls.spec), f"A field has the wrong type, or {_NAMELESS}"))
        return False


def _config_type(spec: type[SpecBase], *, listed: bool = False) -> Any:
    """Return the union of all spellings of a config: a name, a spec, labelled specs and, if `listed`, lists of them."""
    explainer = _Explainer("Checked", (), {"spec": spec, "__module__": __name__})
    item: Any = Name | spec | None
    # Lists come before the named tuples, which would take their items for fields.
    flat = GenericAlias(list, item)  # on its own first, or `+=` would append to each item
    lists = [flat, GenericAlias(list, item | flat)] if listed else []
    entry = reduce(operator.or_, [Name, *lists, _whole_spec_type(spec, min_fields=2), spec])
    if listed:
        entry |= None
    return reduce(
        operator.or_, [str, *lists, _whole_spec_type(spec, min_fields=1), GenericAlias(dict, (str, entry)), explainer]
    )


if TYPE_CHECKING:
    OptimizerConfig = str | OptimizerSpec | Mapping[str, Any]
    LossConfig = str | LossSpec | Mapping[str, Any] | list[Any]
    MetricsConfig = str | MetricSpec | Mapping[str, Any] | list[Any]
    InitializerConfig = str | InitializerSpec | Mapping[str, Any]
else:
    OptimizerConfig = _config_type(OptimizerSpec)
    LossConfig = _config_type(LossSpec, listed=True)
    MetricsConfig = _config_type(MetricSpec, listed=True)
    InitializerConfig = _config_type(InitializerSpec)
