"""Check the values of settings, and their size: a YAML file of nested aliases could take all time and memory."""

import itertools
import math
import numbers
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_extras._utils.nests import is_sequence, map_leaves
from lightning_extras.config.errors import normalize, shown, suggest
from lightning_extras.config.types import SpecBase

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_MAX_DIGITS = 400
_MAX_PATH = 4096


def read_numbers(value: Any) -> Any:
    """Convert every number that YAML left as text, inside lists and mappings too.

    >>> read_numbers({"lr": "1e-3", "milestones": ["10", 20], "mode": "min"})
    {'lr': 0.001, 'milestones': [10, 20], 'mode': 'min'}
    """
    return map_leaves(_read_number, value)


def _read_number(value: Any) -> Any:
    if isinstance(value, str) and len(value) <= _MAX_DIGITS and re.fullmatch(NUMBER, value.strip()):
        return int(value) if value.strip().lstrip("+-").isdigit() else float(value)
    return value


def number(value: Any, config_path: str, *, minimum: float | None = None, maximum: float | None = None) -> float:
    """Return `value` as a finite float within the inclusive bounds."""
    read = _read_number(value)
    if isinstance(read, bool) or not isinstance(read, numbers.Real) or not _is_finite(read):
        raise ValueError(f"{config_path}: {shown(value)} is not a finite number. Write one such as 2, 0.5 or 1e-3.")
    if minimum is not None and float(read) < minimum:
        raise ValueError(f"{config_path}: {shown(value)} is too small. Use {minimum:g} or more.")
    if maximum is not None and float(read) > maximum:
        raise ValueError(f"{config_path}: {shown(value)} is too large. Use {maximum:g} or less.")
    return float(read)


def _is_finite(value: Any) -> bool:
    return abs(value) <= sys.float_info.max if isinstance(value, int) else math.isfinite(value)


def integer(value: Any, config_path: str, *, minimum: int | None = None) -> int:
    """Return `value` as an int of at least `minimum`."""
    read = number(value, config_path, minimum=minimum)
    if not read.is_integer():
        raise ValueError(
            f"{config_path}: {shown(value)} is not a whole number. Use {math.floor(read)} or {math.ceil(read)}."
        )
    return int(value) if isinstance(value, numbers.Integral) else int(read)


def flag(value: Any, config_path: str) -> bool:
    """Return `value` if it is a bool; the text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{config_path}: {shown(value)} is not true or false. Write one of those, without quotes.")
    return value


def choice(value: Any, config_path: str, choices: Sequence[str]) -> str:
    """Return the one of `choices` that `value` spells."""
    for option in choices:
        if isinstance(value, str) and normalize(value) == normalize(option):
            return option
    raise ValueError(f"{config_path}: unknown value {shown(value)}. {suggest(value, choices)}")


def folder(value: Any, config_path: str) -> str:
    """Return a path or URL as text."""
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError(f"{config_path} {shown(value)} is not a folder. Give a path or URL, like 'runs/first'.")
    if len(text) > _MAX_PATH:
        raise ValueError(f"{config_path} {shown(value)} has more than {_MAX_PATH:,} characters. Give a shorter path.")
    return text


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
