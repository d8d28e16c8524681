"""Checks of single values, which name the setting when they fail."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

from lightning_extras.config.errors import normalize, suggest
from lightning_extras.config.nests import map_leaves

NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"


def read_numbers(value: Any) -> Any:
    """Convert every number that YAML left as text, inside lists and mappings too.

    >>> read_numbers({"lr": "1e-3", "milestones": ["10", 20], "mode": "min"})
    {'lr': 0.001, 'milestones': [10, 20], 'mode': 'min'}
    """
    return map_leaves(_read_number, value)


def _read_number(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(NUMBER, value.strip()):
        return int(value) if value.strip().lstrip("+-").isdigit() else float(value)
    return value


def number(value: Any, config_path: str, *, minimum: float | None = None, maximum: float | None = None) -> float:
    """Return `value` as a finite float within the inclusive bounds."""
    read = _read_number(value)
    if isinstance(read, bool) or not isinstance(read, numbers.Real) or not math.isfinite(read):
        raise ValueError(f"{config_path}: {value!r} is not a finite number. Write one such as 2, 0.5 or 1e-3.")
    if minimum is not None and float(read) < minimum:
        raise ValueError(f"{config_path}: {value!r} is too small. Use {minimum:g} or more.")
    if maximum is not None and float(read) > maximum:
        raise ValueError(f"{config_path}: {value!r} is too large. Use {maximum:g} or less.")
    return float(read)


def integer(value: Any, config_path: str, *, minimum: int | None = None) -> int:
    """Return `value` as an int of at least `minimum`."""
    read = number(value, config_path, minimum=minimum)
    if not read.is_integer():
        raise ValueError(
            f"{config_path}: {value!r} is not a whole number. Use {math.floor(read)} or {math.ceil(read)}."
        )
    return int(value) if isinstance(value, numbers.Integral) else int(read)


def flag(value: Any, config_path: str) -> bool:
    """Return `value` if it is a bool; the text "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{config_path}: {value!r} is not true or false. Write one of those, without quotes.")
    return value


def choice(value: Any, config_path: str, choices: Sequence[str]) -> str:
    """Return the one of `choices` that `value` spells."""
    for option in choices:
        if isinstance(value, str) and normalize(value) == normalize(option):
            return option
    raise ValueError(f"{config_path}: unknown value {value!r}. {suggest(value, choices)}")
