"""The schedules by name.

The package's own are pure functions. Each returns the factor on the rate after `step` steps, counted from the end of
the warm-up. `total_steps` is the number of steps from there to the end, and any scheduler with that argument gets it.
"""

import math

from torch.optim import lr_scheduler

from lightning_extras.config import registry
from lightning_extras.config.values import choice, integer, number


def constant(step: int) -> float:
    """Keep the rate."""
    return 1.0


def linear(step: int, total_steps: int, final: float = 0.0) -> float:
    """Fall in a straight line to `final`, and stay there.

    >>> [linear(step, total_steps=2, final=0.5) for step in range(4)]
    [1.0, 0.75, 0.5, 0.5]
    """
    return _ending_at(final, 1 - min(step, total_steps) / total_steps)


def cosine(step: int, total_steps: int, final: float = 0.0) -> float:
    """Fall along half a cosine to `final`."""
    return _ending_at(final, (1 + math.cos(math.pi * min(step, total_steps) / total_steps)) / 2)


def polynomial(step: int, total_steps: int, power: float = 1.0, final: float = 0.0) -> float:
    """Fall as `(1 - step / total_steps) ** power` to `final`."""
    return _ending_at(final, math.pow(linear(step, total_steps), number(power, "power", minimum=0)))


def wsd(step: int, total_steps: int, decay: int, shape: str = "linear", final: float = 0.0) -> float:
    """Keep the rate, and fall along `shape` to `final` over the last `decay` steps.

    >>> [wsd(step, total_steps=4, decay=2) for step in range(5)]
    [1.0, 1.0, 1.0, 0.5, 0.0]
    """
    if decay > total_steps:
        raise ValueError(f"decay: {decay} is longer than the {total_steps} that the warm-up leaves. Shorten either.")
    fall = _SHAPES[choice(shape, "shape", list(_SHAPES))]
    return fall(max(0, step - (total_steps - decay)), decay, final)


def inverse_sqrt(step: int, timescale: int) -> float:
    """Fall as `sqrt(timescale / (step + timescale))`. A timescale of 0, from a run without warm-up, means 10,000."""
    timescale = timescale or 10_000
    return math.sqrt(timescale / (step + timescale))


def _one_minus_sqrt(step: int, total_steps: int, final: float = 0.0) -> float:
    return _ending_at(final, 1 - math.sqrt(min(step, total_steps) / total_steps))


def _ending_at(final: float, factor: float) -> float:
    """Rescale a factor that falls from 1 to 0, so that it falls from 1 to `final`."""
    final = number(final, "final (a share of the rate)", minimum=0, maximum=1)
    return final + (1 - final) * factor


_SHAPES = {"linear": linear, "cosine": cosine, "sqrt": _one_minus_sqrt}
FALLING_CURVES = {curve.__name__: curve for curve in (linear, cosine, polynomial, wsd)}  # those that have `final`
CURVES = {"constant": constant, **FALLING_CURVES, "inverse_sqrt": inverse_sqrt}

# The options that are given as durations, with their defaults. None stands for the warm-up's length.
DURATION_OPTIONS: dict[object, dict[str, str | None]] = {wsd: {"decay": "10%"}, inverse_sqrt: {"timescale": None}}
DEFAULT_INTERVALS = {**dict.fromkeys([*CURVES, "one_cycle"], "step"), "plateau": "epoch", "ReduceLROnPlateau": "epoch"}

# These have no name: the first is abstract, and the others take schedulers, which a config can't hold.
_UNNAMED = ("LRScheduler", "SequentialLR", "ChainedScheduler")
_SCHEDULERS = {
    **CURVES,
    "one_cycle": lr_scheduler.OneCycleLR,
    "plateau": lr_scheduler.ReduceLROnPlateau,
    "step": lr_scheduler.StepLR,
    "multistep": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    **{name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__ if name not in _UNNAMED},
}
registry.define("scheduler", lr_scheduler.LRScheduler, _SCHEDULERS)


def step_decay(epoch: int, lr_init: float, drop: float, every: int, first: int | None = None) -> float:
    """Return `lr_init` times `drop` for each of the epochs `first`, `first + every`, ... up to `epoch`.

    Args:
        epoch: The epoch, counted from 0.
        lr_init: The rate before any drop.
        drop: The factor of each drop.
        every: The epochs between drops.
        first: The epoch of the first drop. The default is `every`.

    Example:
        >>> import lightning_extras as lx
        >>> [lx.step_decay(epoch, 1.0, 0.5, 10) for epoch in (0, 9, 10, 20)]
        [1.0, 1.0, 0.5, 0.25]
        >>> [lx.step_decay(epoch, 1.0, 0.5, 10, first=0) for epoch in (0, 9, 10)]
        [0.5, 0.5, 0.25]
    """
    every = integer(every, "step_decay: every", minimum=1)
    first = every if first is None else integer(first, "step_decay: first", minimum=0)
    return lr_init * drop ** max(0, 1 + (epoch - first) // every)
