"""The field `schedules`: curves for a group's other numbers, such as its weight decay or its momentum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.optim import Optimizer

from lightning_extras.config.errors import shown, suggest
from lightning_extras.config.specs import ResolvedSpec, check_options, read_spec
from lightning_extras.config.values import number
from lightning_extras.schedules.curves import DURATION_OPTIONS, FALLING_CURVES
from lightning_extras.schedules.group_values import Group, numbers_in, set_values, stored_key
from lightning_extras.schedules.setups import as_summary
from lightning_extras.timing.durations import Duration, parse_duration
from lightning_extras.timing.run_length import UpdateBudget

_FIELDS = ("start", "end", "total")
_BELOW_ONE = ("momentum", "beta1", "beta2")
# These are kept in the groups, so that the optimizer's checkpoint has them.
_POSITION = "lx_position"  # in the first group: the step and the epoch at which the curves began, and the updates since
_PACE = "lx_pace"  # in the first group: the run's pace, and by how many updates each curve is ahead of that count
_GIVEN = "lx_given"  # in a group added later: the values that it was given


@dataclass(frozen=True)
class ValueCurve:
    """A checked curve for the number `key`. `durations` has its options that are durations."""

    key: str
    spec: ResolvedSpec
    start: float | None
    end: float
    total: Duration | None
    durations: dict[str, Duration]

    def summary(self) -> dict[str, Any]:
        """Return the settings in one spelling, as builtins."""
        settings = {"name": self.spec.name, "start": self.start, "end": self.end, "total": self.total}
        return as_summary(settings | self.spec.options | self.durations)

    def options_for(self, budget: UpdateBudget) -> dict[str, Any]:
        """Return the curve's options, with its lengths in updates."""
        total = budget.updates_of(self.total)
        lengths = {"total_steps": total} | {key: budget.to_updates(one, total) for key, one in self.durations.items()}
        if math.inf in lengths.values():
            raise self.spec.error("the length of the run or of an epoch is unknown. Give `total` in steps.")
        options = self.spec.options | {key: max(1, int(length)) for key, length in lengths.items()}
        with self.spec.reporting(ValueError):
            self.spec.target(0, **options)
        return options


def read_value_curves(config: Any, config_path: str) -> tuple[ValueCurve, ...]:
    """Check the mapping from a group's numbers to their curves."""
    if not isinstance(config, dict) or "name" in config:
        raise ValueError(
            f"{config_path}: {shown(config)} names no number to schedule. "
            "Write {weight_decay: {name: cosine, end: 0.4}}. The rate's schedule goes under `scheduler`."
        )
    return tuple(
        _read_curve(str(key), spec, f"{config_path}.{key}") for key, spec in config.items() if spec is not None
    )


def _read_curve(key: str, config: Any, config_path: str) -> ValueCurve:
    if key == "lr":
        raise ValueError(f"{config_path}: the rate has a field of its own. Move this schedule to `scheduler`.")
    spec = read_spec("scheduler", config, config_path, fields=_FIELDS)
    if spec.target not in FALLING_CURVES.values():
        raise spec.error(
            f"{shown(spec.name or spec.target)} has no end to reach. Use one of {', '.join(FALLING_CURVES)}."
        )
    if "end" not in spec.fields or spec.options.keys() & {"final", "total_steps"}:
        raise spec.error(f"its curve runs from `start` to `end` over `total`. Write {{name: {spec.name}, end: 0.5}}.")
    defaults = DURATION_OPTIONS.get(spec.target, {})
    check_options(spec, skip=1, also=_FIELDS, supplied=["total_steps", *defaults])
    values: dict[str, float] = {}
    for field in spec.fields.keys() & {"start", "end"}:
        minimum = 0 if key in (*_BELOW_ONE, "weight_decay", "eps") else None
        maximum = 1 if key in _BELOW_ONE else None
        values[field] = number(spec.fields[field], f"{config_path}.{field}", minimum=minimum, maximum=maximum)
    durations = {
        name: parse_duration(spec.options.get(name, default), f"{config_path}.options.{name}")
        for name, default in defaults.items()
    }
    total = parse_duration(spec.fields["total"], f"{config_path}.total") if "total" in spec.fields else None
    return ValueCurve(key, spec, values.get("start"), values["end"], total, durations)


class ValueSchedules:
    """Moves an optimizer's numbers along their curves. It does nothing until `start` gives it the run's length."""

    def __init__(self, optimizer: Optimizer, curves: Sequence[ValueCurve]) -> None:
        self.optimizer, self.curves = optimizer, curves
        self._options: list[dict[str, Any]] | None = None  # for each curve, from `start` on
        self._ahead: dict[str, int] = {}  # by a curve's key, since the steps of an epoch have changed
        self._built = [numbers_in(group) for group in optimizer.param_groups]
        for curve in curves:
            if curve.key not in self._built[0]:
                known = [key for key in self._built[0] if stored_key(key) in optimizer.defaults and key != "lr"]
                raise curve.spec.error(f"{type(optimizer).__name__} has no such number. {suggest(curve.key, known)}")
            if not any(values[curve.key] for values in self._built):
                raise curve.spec.error(
                    f"{curve.key} is 0 in every group, and a group with 0 keeps it. "
                    f"Give the optimizer a `{stored_key(curve.key)}`, such as {curve.start or curve.end:g}."
                )
        optimizer.param_groups[0][_POSITION] = (-1, -1, 0)

    @property
    def last_epoch(self) -> int:
        """The updates so far, under the name that torch's schedulers have for their steps."""
        return int(self.optimizer.param_groups[0].get(_POSITION, (0, 0, 0))[2])

    def start(self, budget: UpdateBudget) -> None:
        """Fit the curves to the run, go to the position in the optimizer's state, and set the next update's values."""
        first = self.optimizer.param_groups[0]
        # A loaded state has no position if its run had no curves. These then stand as if it had had them.
        step, epoch, updates = first.get(_POSITION, (0, 0, int(budget.updates_between(0, budget.start[0]))))
        now, (pace, ahead) = budget.start[0], first.get(_PACE, (None, ()))
        if step >= 0:
            budget = replace(budget, start=(step, epoch))
        old, by_steps, by_epochs = budget.resumed(pace, now)
        self._ahead, self._options = dict(ahead), []
        for curve in self.curves:
            if old.updates_of(curve.total) != by_steps.updates_of(curve.total):
                self._ahead[curve.key] = by_epochs.moved(updates + self._ahead.get(curve.key, 0), old) - updates
            shifted = replace(by_epochs, run=replace(budget.run, shift=self._ahead.get(curve.key, 0)))
            self._options.append(curve.options_for(shifted if curve.key in self._ahead else budget))
        first[_POSITION] = (*(by_epochs if self._ahead else budget).start, updates)
        first[_PACE] = budget.run.pace, tuple(self._ahead.items())
        self._write(self._options, updates)

    def count_update(self) -> None:
        """Move on by one update."""
        if self._options is not None:
            first = self.optimizer.param_groups[0]
            step, epoch, updates = first.get(_POSITION, (0, 0, 0))
            first[_POSITION] = step, epoch, updates + 1
            self._write(self._options, updates + 1)

    def _write(self, all_options: list[dict[str, Any]], updates: int) -> None:
        for curve, options in zip(self.curves, all_options, strict=True):
            left = curve.spec.target(updates + self._ahead.get(curve.key, 0), **options)  # falls from 1 to 0
            for index, group in enumerate(self.optimizer.param_groups):
                if given := self._given(index, group, curve.key):
                    start = given if curve.start is None else curve.start
                    set_values([group], curve.key, [start * left + curve.end * (1 - left)])

    def _given(self, index: int, group: Group, key: str) -> float:
        if index < len(self._built):
            return self._built[index][key]
        given: float = group.setdefault(f"{_GIVEN}_{key}", numbers_in(group)[key])
        return given
