"""Taking turns among optimizers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_extras.optim.combined import CombinedOptimizer
from lightning_extras.optim.inspection import parameters_of
from lightning_extras.schedules.driver import ScheduleDriver


@dataclass(frozen=True)
class Phases:
    """Optimizer labels in the order of their turns: one a step, or all in each step with `same_batch`."""

    order: tuple[str, ...]
    same_batch: bool

    def positions(self, step: int) -> Sequence[int]:
        """Return the positions in `order` that run in a step.

        >>> [Phases(("critic", "critic", "generator"), False).positions(step) for step in (1, 2, 3)]
        [[1], [2], [0]]
        """
        return range(len(self.order)) if self.same_batch else [step % len(self.order)]

    def updates_per_step(self, label: str) -> tuple[int, ...]:
        """Return an optimizer's number of updates in each step of the cycle."""
        return (self.order.count(label),) if self.same_batch else tuple(int(item == label) for item in self.order)


class AlternatingOptimizer(CombinedOptimizer):
    """Steps each phase's optimizer on the gradients of that phase alone.

    A phase's backward pass reaches the idle parameters too. Their gradients are discarded; freezing them instead would
    break FSDP2, and losses that differentiate through them. While batches accumulate, each position's gradients are
    set aside during the others' turns.
    """

    def __init__(self, drivers: dict[str, ScheduleDriver], phases: Phases, scaler: GradScaler | None) -> None:
        self.phases, self._scaler = phases, scaler
        self.stepping: int | None = None  # the position whose update is under way; None while batches accumulate
        self._driver_at = [drivers[label] for label in phases.order]
        self.position: int | None = None  # the position whose gradients the parameters have
        self._has_loss: dict[int, bool] = {}  # by position: whether any batch since its last update had a loss
        self._set_aside: dict[int, tuple[dict[Tensor, Tensor], float]] = {}  # others' gradients, and their loss scale
        super().__init__(drivers.values())

    def active_children(self) -> list[Optimizer]:
        return self.children if self.stepping is None else [self._driver_at[self.stepping].optimizer]

    def idle_params(self, position: int) -> list[Tensor]:
        """Return the parameters that a position doesn't train."""
        return parameters_of(*(child for child in self.children if child is not self._driver_at[position].optimizer))

    def reset_accumulation(self) -> None:
        """Forget the gradients of an accumulation that was broken off."""
        self.position, self._set_aside, self._has_loss = None, {}, {}

    def note_batch(self, position: int, *, has_loss: bool) -> None:
        """Note whether a position has a loss in this batch. If it has none in any, its turn makes no update."""
        self._has_loss[position] = self._has_loss.get(position, False) or has_loss

    def switch_gradients(self, position: int) -> None:
        """Give the parameters the gradients that this position has accumulated."""
        if position == self.position:
            return
        if self.position is not None:
            own = parameters_of(self._driver_at[self.position].optimizer)
            self._set_aside[self.position] = {p: p.grad for p in own if p.grad is not None}, self._loss_scale()
        self.position = position
        for param in parameters_of(*self.children):
            param.grad = None
        if position in self._set_aside:
            grads, scale = self._set_aside.pop(position)
            change = self._loss_scale() / scale  # another phase's update may have changed the scale
            for param, grad in grads.items():
                param.grad = grad if change == 1 else grad.mul_(change)

    def _loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def run_phase(
        self, position: int, step: Callable[..., Any], closure: Callable[[], Any], on_any_rank: Callable[[bool], bool]
    ) -> None:
        """Run one position's update. `step` is Lightning's, with its scaler, hooks and clipping."""
        self.switch_gradients(position)
        self.stepping = position
        try:
            loss = closure()
            has_loss = on_any_rank(self._has_loss.get(position, True))
            for param in self.idle_params(position) if has_loss else parameters_of(*self.children):
                param.grad = None
            if has_loss:
                step(closure=lambda: loss)
        finally:
            self.stepping = self.position = None
            self._has_loss.pop(position, None)
        self._driver_at[position].after_update()
