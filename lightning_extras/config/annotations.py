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
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from types import GenericAlias
from typing import TYPE_CHECKING, Any

from typing_extensions import TypeAliasType

from lightning_extras._compat.cli import observer_type, read_override, stop_parsing
from lightning_extras.config.errors import shown, suggest
from lightning_extras.config.other_tools import advice_on_setting, find_other_spelling
from lightning_extras.config.specs import plain, read_config
from lightning_extras.config.types import (
    OPTIMIZER_ONLY,
    SPEC_CLASSES,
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

    members = {"__new__": new, "__annotations__": types, "__module__": __name__, "__doc__": spec.__doc__}
    return type(spec.__name__, (base,), members)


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
    return f"{'.'.join(path)}: no such field (given {shown(value)}). {advice}"


def _respell_in_place(kind: str, value: Any) -> str:
    """Rewrite `class_path` and `_target_` for the members that follow, or jsonargparse would import that class."""
    if isinstance(value, dict):
        try:
            config = read_config(kind, value, kind)
        except ValueError as error:
            stop_parsing(str(error))
        if config != plain(value, kind):
            value.clear()
            value.update(config)
    return "Expected a spec"


def _explain(kind: str, value: Any) -> str:
    """Return why no member of the union took `value`. A faulty override ends the program."""
    spec = SPEC_CLASSES[kind]
    if override := read_override(value):
        key, given = override
        path = tuple(key.split("."))
        if key.endswith("+"):
            stop_parsing(f"{key}: `+=` can't append here. Assign the whole list, as in {key[:-1]}='[a, b]'.")
        if "options" in path[:-1]:
            stop_parsing(f"{key}: under a label, `options` can be set only as a whole: options='{{...}}'.")
        stop_parsing(_unknown_field(path, given, spec) or f"{key}: {shown(given)} has the wrong type, or {_NAMELESS}")
    if message := find_other_spelling(kind, value, kind):
        stop_parsing(message)
    # This must not end the program: a mapping from the command line still goes to the module, as text.
    faults = _unknown_fields(value, (), spec) if isinstance(value, Mapping | list) else iter(())
    return next(faults, f"A field has the wrong type, or {_NAMELESS}")


def _shown_as(name: str, *members: Any) -> Any:
    """Return the union of `members`, which `--help` shows as `name`."""
    return TypeAliasType(name, reduce(operator.or_, members))


def _config_type(kind: str, *, listed: bool = False) -> Any:
    """Return the union of all spellings of a config: a name, a spec, labelled specs and, if `listed`, lists of them."""
    spec = SPEC_CLASSES[kind]
    name = spec.__name__
    respeller = observer_type(name, partial(_respell_in_place, kind))
    explainer = observer_type(name, partial(_explain, kind))
    item = _shown_as(name, Name, respeller, spec, None)
    # `+=` appends to each list that it sees in a union, so the inner one is hidden under a name.
    items = GenericAlias(list, _shown_as(name, item, _shown_as(name, GenericAlias(list, item))))
    # Lists come before the named tuples, which would take their items for fields.
    lists = [items] if listed else []
    entry = _shown_as(name, Name, *lists, _whole_spec_type(spec, min_fields=2), spec, *([None] if listed else []))
    whole = _shown_as(name, respeller, _whole_spec_type(spec, min_fields=1))
    labelled = _shown_as(f"dict[str, {name}]", GenericAlias(dict, (str, entry)), explainer)
    return reduce(operator.or_, [str, *lists, whole, labelled])


if TYPE_CHECKING:
    OptimizerConfig = str | OptimizerSpec | Mapping[str, Any]
    LossConfig = str | LossSpec | Mapping[str, Any] | Sequence[Any]
    MetricsConfig = str | MetricSpec | Mapping[str, Any] | Sequence[Any]
    InitializerConfig = str | InitializerSpec | Mapping[str, Any]
else:
    OptimizerConfig = _config_type("optimizer")
    LossConfig = _config_type("loss", listed=True)
    MetricsConfig = _config_type("metric", listed=True)
    InitializerConfig = _config_type("initializer")
