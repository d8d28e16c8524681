"""Taking turns among optimizers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_extras.optim.combined import CombinedOptimizer
from lightning_extras.optim.inspection import parameters_of
from lightning_extras.optim.pair import OptimSched, after_update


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

    def __init__(self, pairs: dict[str, OptimSched], phases: Phases, scaler: GradScaler | None) -> None:
        self.phases, self._scaler = phases, scaler
        self.stepping: int | None = None  # the position whose update is under way; None while batches accumulate
        self._pair_at = [pairs[label] for label in phases.order]
        self._accumulating: int | None = None  # the position whose gradients the parameters have
        self._set_aside: dict[int, tuple[dict[Tensor, Tensor], float]] = {}  # others' gradients, and their loss scale
        super().__init__(pairs.values())

    def active_children(self) -> list[Optimizer]:
        return self.children if self.stepping is None else [self._pair_at[self.stepping].optim]

    def idle_params(self, position: int) -> list[Tensor]:
        """Return the parameters that a position doesn't train."""
        return parameters_of(*(child for child in self.children if child is not self._pair_at[position].optim))

    def reset_accumulation(self) -> None:
        """Forget the gradients of an accumulation that was broken off."""
        self._accumulating, self._set_aside = None, {}

    def switch_gradients(self, position: int) -> None:
        """Give the parameters the gradients that this position has accumulated."""
        if position == self._accumulating:
            return
        if self._accumulating is not None:
            own = parameters_of(self._pair_at[self._accumulating].optim)
            self._set_aside[self._accumulating] = {p: p.grad for p in own if p.grad is not None}, self._loss_scale()
        self._accumulating = position
        for param in parameters_of(*self.children):
            param.grad = None
        if position in self._set_aside:
            grads, scale = self._set_aside.pop(position)
            change = self._loss_scale() / scale  # another phase's update may have changed the scale
            for param, grad in grads.items():
                param.grad = grad if change == 1 else grad.mul_(change)

    def _loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def run_phase(self, position: int, step: Callable[..., Any], closure: Callable[[], Any]) -> None:
        """Run one position's update. `step` is Lightning's, with its scaler, hooks and clipping."""

        def evaluate() -> Any:
            loss = closure()
            for param in self.idle_params(position):
                param.grad = None
            return loss

        self.switch_gradients(position)
        self.stepping = position
        try:
            step(closure=evaluate)
        finally:
            self.stepping = self._accumulating = None
        after_update(self._pair_at[position])


AlternatingOptimizer.__name__ = CombinedOptimizer.__name__  # see there
