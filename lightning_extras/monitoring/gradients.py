"""Catching the real gradients of a Trainer's step: accumulated, unscaled and unclipped."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.monitors import unscales_in_step
from lightning_extras.distributed import Poll, gather
from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import RunLength

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Result = TypeVar("Result")


def refuse_flat_shards(trainer: Trainer, owner: str) -> None:
    """Refuse strategies under which a parameter is one rank's nameless slice."""
    if flat := {"FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy"} & {
        k.__name__ for k in type(trainer.strategy).__mro__
    }:
        raise ValueError(
            f"{owner}: under {min(flat)} a rank sees only slices of the tensors, which would give wrong numbers. "
            "Remove the callback, or use DDP or FSDP2 (ModelParallelStrategy)."
        )


def is_sharded(params: Collection[Tensor]) -> bool:
    """Tell whether reading these parameters takes every rank."""
    return any(hasattr(param, "full_tensor") for param in params)


def params_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters that this step of the optimizer updates."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def loss_scale(trainer: Trainer) -> float | None:
    """Return the factor of the run's gradient scaler, or None if it has none."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return float(scaler.get_scale()) if scaler is not None and scaler.is_enabled() else None


class Interval:
    """Tells whether the optimizer step that comes next ends an interval. `agree` makes the ranks share one clock."""

    def __init__(self, every: Duration, trainer: Trainer, config_path: str, *, agree: bool) -> None:
        self.every = RunLength.of(trainer).settle(every, config_path)
        self._poll = Poll() if agree and every.unit == "seconds" else None
        self._since = time.monotonic()
        self._asked: tuple[int, int] | None = None

    def ends(self, trainer: Trainer) -> bool:
        """Return True at most once a step, however many hooks or phases ask."""
        every, step = self.every, trainer.global_step + 1
        if every.unit == "epochs":
            last = trainer.is_last_batch and (trainer.current_epoch + 1) % every.amount == 0
            due, step = last or step == trainer.max_steps, 0  # under manual optimization a batch has several steps
        else:
            due = every.unit == "seconds" or step % every.amount == 0
        if not due or self._asked == (step, trainer.current_epoch):
            return False
        self._asked = (step, trainer.current_epoch)
        if every.unit == "seconds":
            due = time.monotonic() - self._since >= every.amount
            if self._poll is not None:
                due = self._poll.is_meeting(due) and any(gather(due))
            if not due:
                return False
            self._since = time.monotonic()
        return True


class GradientCatcher(Generic[Result]):
    """Measures each wanted parameter's gradient at the next step that updates it.

    Under manual optimization the user clips before any hook of the step, so it measures after each backward pass and
    keeps the last result. `measure` gets the gradients by parameter, and the factor by which they are still scaled.
    """

    def __init__(self, measure: Callable[[Mapping[Tensor, Tensor], float], Mapping[Tensor, Result]]) -> None:
        self.wanted: set[Tensor] = set()
        self._measure = measure
        self._early: Mapping[Tensor, Result] | None = None
        self._sees_backward = False

    def want(self, trainer: Trainer, params: Collection[Tensor]) -> None:
        """Ask for those of the parameters that an optimizer trains."""
        self.wanted = {p for item in trainer.optimizers for p in _all_params(item) if p.requires_grad and p in params}

    def after_backward(self, trainer: Trainer) -> None:
        """Call this from `on_after_backward` under manual optimization."""
        self._sees_backward, self._early = True, None
        if self.wanted:
            params = [param for optimizer in trainer.optimizers for param in params_of(optimizer)]
            self._early = self._measure(self._gradients(params), loss_scale(trainer) or 1.0)

    def before_step(self, trainer: Trainer, optimizer: Optimizer) -> dict[Tensor, Result]:
        """Call this from `on_before_optimizer_step`. It returns the results that this step completes."""
        if not self.wanted or (self._sees_backward and self._early is None):
            return {}
        params = [param for param in params_of(optimizer) if param in self.wanted]
        results = self._early
        if results is None:
            # A fused optimizer unscales inside its step, after this hook.
            scale = loss_scale(trainer) if unscales_in_step(optimizer) else None
            results = self._measure(self._gradients(params), scale or 1.0)
        self.wanted.difference_update(params)
        return {param: results[param] for param in params if param in results}

    def _gradients(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        return {param: param.grad for param in params if param in self.wanted and param.grad is not None}


def _all_params(optimizer: Any) -> list[Tensor]:
    """Look behind the one phase that alternating optimizers show."""
    return [param for child in getattr(optimizer, "children", [optimizer]) for param in params_of(child)]
