"""Taking turns among optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_extras.optim.combined import CombinedOptimizer
from lightning_extras.optim.pair import OptimSched, count_update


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

    def turns(self, label: str) -> tuple[int, ...]:
        """Return an optimizer's number of updates in each step of the cycle."""
        return (self.order.count(label),) if self.same_batch else tuple(int(item == label) for item in self.order)


class PhaseRunner:
    """Steps each phase's optimizer on the gradients of that phase alone.

    A phase's backward pass reaches the idle parameters too. Their gradients are discarded; freezing them instead would
    break FSDP2, and losses that differentiate through them. While batches accumulate, each position's gradients are
    put away during the others' turns.
    """

    def __init__(self, phases: Phases, pairs: dict[str, OptimSched], optimizer: CombinedOptimizer, scaler: Any) -> None:
        self.phases = phases
        self.stepping: int | None = None  # the position whose update is under way; None while batches accumulate
        self._pairs, self._optimizer, self._scaler = pairs, optimizer, scaler
        self._open: int | None = None
        self._held: dict[int, tuple[dict[Tensor, Tensor], float]] = {}

    def _params(self, labels: Sequence[str]) -> list[Tensor]:
        return [p for label in labels for group in self._pairs[label].optim.param_groups for p in group["params"]]

    def idle(self, position: int) -> list[Tensor]:
        """Return the parameters that a position doesn't train."""
        return self._params([label for label in self._pairs if label != self.phases.order[position]])

    def _scale(self) -> float:
        return 1.0 if self._scaler is None else float(self._scaler.get_scale())

    def begin_window(self) -> None:
        """Forget gradients of an accumulation that was broken off."""
        self._open = None
        self._held.clear()

    def open(self, position: int) -> None:
        """Make the parameters' gradients those that this position has accumulated."""
        if position == self._open:
            return
        if self._open is not None:
            own = self._params([self.phases.order[self._open]])
            self._held[self._open] = {param: param.grad for param in own if param.grad is not None}, self._scale()
        self._open = position
        for param in self._params(list(self._pairs)):
            param.grad = None
        if position in self._held:
            grads, scale = self._held.pop(position)
            change = self._scale() / scale  # an earlier phase's update may have moved the scale
            for param, grad in grads.items():
                param.grad = grad if change == 1 else grad.mul_(change)

    def update(self, position: int, step: Callable[..., Any], closure: Callable[[], Any]) -> None:
        """Run one position's update: `step` is Lightning's, with its scaler, hooks and clipping."""
        label = self.phases.order[position]

        def evaluate() -> Any:
            loss = closure()
            for param in self.idle(position):
                param.grad = None
            return loss

        self.open(position)
        self.stepping = position
        try:
            with self._optimizer.only(list(self._pairs).index(label)):
                step(closure=evaluate)
        finally:
            self.stepping = self._open = None
        count_update(self._pairs[label])
