"""The limits on a setting, which keep a YAML file of nested aliases from taking all time and memory."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from lightning_extras.config.errors import shown
from lightning_extras.config.nests import is_sequence
from lightning_extras.config.types import SpecBase

MAX_DEPTH = 16
MAX_VALUES = 1_000_000
MAX_KEY = 200  # characters; a key is part of each message about what is under it


def checked_copy(setting: Any, config_path: str) -> Any:
    """Return a copy of a setting in dicts, lists and tuples, or raise if it is past a limit. Other objects are kept.

    >>> checked_copy({"milestones": range(10, 40, 10), "betas": (0.9, 0.99)}, "optimizer")
    {'milestones': [10, 20, 30], 'betas': (0.9, 0.99)}
    """
    budget = MAX_VALUES - 1

    def copy(value: Any, depth: int) -> Any:
        nonlocal budget
        if depth > MAX_DEPTH:
            raise ValueError(f"{config_path}: the spec is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if isinstance(value, SpecBase):
            value = value.as_dict()
        if not _is_container(value):
            return value
        budget -= len(value)
        if budget < 0:
            raise ValueError(f"{config_path}: the spec holds more than {MAX_VALUES:,} values. Shorten it.")
        if isinstance(value, Mapping):
            return {_checked_key(key, config_path): copy(item, depth + 1) for key, item in value.items()}
        items = [copy(item, depth + 1) for item in value]
        return tuple(items) if isinstance(value, tuple) else items

    return copy(setting, 0)


def checked_list(items: Any, config_path: str) -> list[Any]:
    """Return the items of any iterable as such a copy, or raise if there are too many. A lone value is one item."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        return [items]
    return list(checked_copy(list(itertools.islice(items, MAX_VALUES)), config_path))


def _is_container(value: Any) -> bool:
    """A named tuple, or a sequence that can be called, is an object of the user's that a factory may need whole."""
    if isinstance(value, str | int | float):
        return False
    if isinstance(value, tuple):
        return type(value) is tuple
    return isinstance(value, Mapping) or (is_sequence(value) and not callable(value))


def _checked_key(key: Any, config_path: str) -> Any:
    if isinstance(key, str) and len(key) > MAX_KEY:
        raise ValueError(f"{config_path}: the key {shown(key)} has more than {MAX_KEY} characters. Shorten it.")
    return key
