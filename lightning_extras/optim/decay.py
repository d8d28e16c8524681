"""A staircase decay of the learning rate, by epoch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning_extras.config.values import integer
from lightning_extras.optim.group_values import undecayed


def step_decay(epoch: int, lr_init: float, drop: float, every: int, first: int | None = None) -> float:
    """Return `lr_init` times `drop` for each of the epochs `first`, `first + every`, ... up to `epoch`.

    `first` defaults to `every`.

    >>> [step_decay(epoch, 1.0, 0.5, 10) for epoch in (0, 9, 10, 20)]
    [1.0, 1.0, 0.5, 0.25]
    >>> [step_decay(epoch, 1.0, 0.5, 10, first=0) for epoch in (0, 9, 10)]
    [0.5, 0.5, 0.25]
    """
    every = integer(every, "step_decay: every", minimum=1)
    first = every if first is None else integer(first, "step_decay: first", minimum=0)
    return lr_init * drop ** max(0, 1 + (epoch - first) // every)


class UndecayedSteps:
    """Makes any scheduler step on the undecayed rates, until `remove` is called.

    It patches the instance, since under manual optimization no hook surrounds the step, and the user may hold the
    scheduler itself.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._step: Callable[..., Any] = scheduler.step
        self._state_dict: Callable[[], dict[str, Any]] = scheduler.state_dict
        scheduler.step, scheduler.state_dict = self.step, self.state_dict

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Step the scheduler."""
        with undecayed(self._scheduler.optimizer.param_groups):
            return self._step(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's state without the patches, which torch would take for state."""
        return {key: value for key, value in self._state_dict().items() if key not in ("step", "state_dict")}

    def remove(self) -> None:
        """Leave the scheduler as it was found."""
        del self._scheduler.step, self._scheduler.state_dict
