"""Durations such as `500`, `"2 epochs"`, `"5%"` and `"10min"`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lightning_extras._utils.nests import is_sequence
from lightning_extras.config.errors import clipped, shown
from lightning_extras.config.values import NUMBER, number

Unit = Literal["steps", "epochs", "percent", "seconds"]
COUNTED: tuple[Unit, ...] = ("steps", "epochs", "percent")
TIMED: tuple[Unit, ...] = (*COUNTED, "seconds")

_UNITS: dict[str, tuple[Unit, int]] = {
    **dict.fromkeys(("step", "steps"), ("steps", 1)),
    **dict.fromkeys(("epoch", "epochs"), ("epochs", 1)),
    "%": ("percent", 1),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), ("seconds", 1)),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), ("seconds", 60)),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), ("seconds", 3600)),
}
_EXAMPLES = {"steps": "'500 steps'", "epochs": "'2 epochs'", "percent": "'5%'", "seconds": "'10min'"}


@dataclass(frozen=True)
class Duration:
    """An amount of one unit. A step is an optimizer step, and a percentage is of the whole run."""

    amount: float
    unit: Unit

    def __str__(self) -> str:
        return f"{self.amount:.12g}%" if self.unit == "percent" else f"{self.amount:.12g} {self.unit}"


def parse_duration(
    value: object,
    config_path: str,
    *,
    bare: Unit = "steps",
    units: Sequence[Unit] = COUNTED,
    allow_zero: bool = False,
) -> Duration:
    """Read a duration in one of `units`; a bare number is in the unit `bare`.

    >>> parse_duration("5 %", "warmup"), parse_duration("10min", "every", units=TIMED)
    (Duration(amount=5.0, unit='percent'), Duration(amount=600.0, unit='seconds'))
    """
    fix = f"Write a number of {bare}, or for example {' or '.join(_EXAMPLES[unit] for unit in units)}."
    text = shown(value) if isinstance(value, int | Mapping) or is_sequence(value) else clipped(value, 120)
    match = re.fullmatch(rf"({NUMBER})\s*([a-z%]*)", text.strip().lower())
    found = match and (_UNITS.get(match[2]) if match[2] else (bare, 1))
    if not match or not found or found[0] not in units:
        raise ValueError(f"{config_path}: {shown(value)} is not a duration that fits here. {fix}")
    unit, factor = found
    amount = number(match[1], config_path) * factor
    if amount < 0 or (amount == 0 and not allow_zero):
        raise ValueError(
            f"{config_path}: {shown(value)} must be {'zero or more' if allow_zero else 'more than zero'}. {fix}"
        )
    if unit == "steps" and not amount.is_integer():
        if amount < 1 and "percent" in units:
            fix = f"For that share of the run, write '{100 * amount:.12g}%'."
        raise ValueError(f"{config_path}: {shown(value)} is not a whole number of steps. {fix}")
    if unit == "percent" and amount > 100:
        raise ValueError(f"{config_path}: {shown(value)} is longer than the run. Use 100% or less.")
    return Duration(amount, unit)
