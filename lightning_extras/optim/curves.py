"""The schedules by name. Each takes the optimizer and its options, and knows nothing of warm-up.

`total_steps` is how often the schedule is stepped after the warm-up. Any scheduler with that argument is given it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from lightning_extras.config import registry
from lightning_extras.config.values import choice, number

Shape = Callable[[int, int], float]


def _straight(step: int, span: int) -> float:
    return 1 - step / span


def _half_cosine(step: int, span: int) -> float:
    return (1 + math.cos(math.pi * step / span)) / 2


def _root(step: int, span: int) -> float:
    return 1 - math.sqrt(step / span)


def _power(power: float, step: int, span: int) -> float:
    return math.pow(1 - step / span, power)


_SHAPES = {"linear": _straight, "cosine": _half_cosine, "sqrt": _root}


def falling(step: int, *, shape: Shape, start: int, end: int, final: float) -> float:
    """Return a factor that is 1 up to `start`, falls along `shape` to `final` at `end`, and stays there.

    >>> [falling(step, shape=_straight, start=2, end=4, final=0.5) for step in range(6)]
    [1.0, 1.0, 1.0, 0.75, 0.5, 0.5]
    """
    span = max(1, end - start)
    return final + (1 - final) * shape(min(span, max(0, step - start)), span)


def _fall(optimizer: Optimizer, shape: Shape, start: int, end: int, final: float) -> LRScheduler:
    final = number(final, "final (a share of the rate)", minimum=0, maximum=1)
    return LambdaLR(optimizer, partial(falling, shape=shape, start=start, end=end, final=final))


def _one(step: int) -> float:
    return 1.0


def _inverse_root(timescale: int, step: int) -> float:
    return math.sqrt(timescale / (step + timescale))


def constant(optimizer: Optimizer) -> LRScheduler:
    """Keep the rate."""
    return LambdaLR(optimizer, _one)


def linear(optimizer: Optimizer, total_steps: int, final: float = 0.0) -> LRScheduler:
    """Fall in a straight line to `final` times the rate."""
    return _fall(optimizer, _straight, 0, total_steps, final)


def cosine(optimizer: Optimizer, total_steps: int, final: float = 0.0) -> LRScheduler:
    """Fall along half a cosine to `final` times the rate."""
    return _fall(optimizer, _half_cosine, 0, total_steps, final)


def polynomial(optimizer: Optimizer, total_steps: int, power: float = 1.0, final: float = 0.0) -> LRScheduler:
    """Fall as `(1 - progress) ** power` to `final` times the rate."""
    return _fall(optimizer, partial(_power, number(power, "power", minimum=0)), 0, total_steps, final)


def wsd(
    optimizer: Optimizer, total_steps: int, decay: Any = "10%", shape: str = "linear", final: float = 0.0
) -> LRScheduler:
    """Keep the rate, and fall to `final` times it over the last `decay`, a duration that arrives here in steps."""
    if decay > total_steps:
        raise ValueError(f"decay: {decay} is longer than the {total_steps} that the warm-up leaves. Shorten either.")
    return _fall(optimizer, _SHAPES[choice(shape, "shape", list(_SHAPES))], total_steps - decay, total_steps, final)


def inverse_sqrt(optimizer: Optimizer, timescale: Any = None) -> LRScheduler:
    """Fall as `sqrt(timescale / (step + timescale))`. The timescale defaults to the warm-up, or else 10,000."""
    return LambdaLR(optimizer, partial(_inverse_root, timescale or 10_000))


# The option of each schedule that is a duration, and its default; None stands for the warm-up's length.
DURATION_OPTIONS: dict[Any, tuple[str, str | None]] = {wsd: ("decay", "10%"), inverse_sqrt: ("timescale", None)}

_PER_STEP: dict[str, registry.Factory] = {
    **{curve.__name__: curve for curve in (constant, linear, cosine, polynomial, wsd, inverse_sqrt)},
    "one_cycle": lr_scheduler.OneCycleLR,
}
DEFAULT_INTERVALS = {**dict.fromkeys(_PER_STEP, "step"), "plateau": "epoch", "ReduceLROnPlateau": "epoch"}

# These take schedulers, which no name can give them: pass a function that builds them.
_COMBINING = ("LRScheduler", "SequentialLR", "ChainedScheduler")

registry.define(
    "scheduler",
    LRScheduler,
    {
        **_PER_STEP,
        "plateau": lr_scheduler.ReduceLROnPlateau,
        "step": lr_scheduler.StepLR,
        "multistep": lr_scheduler.MultiStepLR,
        "exponential": lr_scheduler.ExponentialLR,
        **{name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name not in _COMBINING},
    },
)
