"""Stepping several optimizers with one closure, which some of them call by themselves."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from lightning_extras.optim.inspection import may_read_the_loss, needs_closure, parameters_of, starts_from_a_gradient

CLOSURE_WITH_SCALER = (
    "precision: {} evaluates the loss several times in a step, which a gradient scaler doesn't allow. "
    "Use '32-true' or 'bf16-mixed'."
)
CLOSURE_WITH_ACCUMULATION = (
    "accumulate_grad_batches: {} evaluates the loss several times in a step, and would see only the last batch. "
    "Use 1, with larger batches."
)


class ClosureSteps:
    """The steps of one update. The closure is evaluated before the first, and again only where an optimizer asks.

    `after_repeat` is called with an optimizer after each evaluation that it has asked for.
    """

    def __init__(
        self, closure: Callable[[], Any] | None, after_repeat: Callable[[Optimizer], None] = lambda optimizer: None
    ) -> None:
        self._closure, self._after_repeat = closure, after_repeat
        self._losses: list[Any] = []

    @property
    def loss(self) -> Any:
        """The result of the first evaluation, or None."""
        return self._losses[0] if self._losses else None

    def step(self, optimizer: Optimizer) -> None:
        """Step one optimizer."""
        if self._closure is None:
            optimizer.step()
            return
        evaluates_first = needs_closure(optimizer) and not starts_from_a_gradient(optimizer)
        if not self._losses and not evaluates_first:
            self._losses.append(self._closure())
        if needs_closure(optimizer):
            optimizer.step(partial(self._repeat, self._closure, optimizer))
        elif may_read_the_loss(optimizer):
            optimizer.step(closure=self._first_call_free(self._closure, optimizer))
        else:
            optimizer.step()

    def _repeat(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        self._losses.append(closure())
        self._after_repeat(optimizer)
        return self._losses[-1]

    def _first_call_free(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """Return a closure whose first call gives the last loss, unless the optimizer has cleared those gradients."""
        is_unused = True
        some_param = next((param for param in parameters_of(optimizer) if param.grad is not None), None)

        def call() -> Any:
            nonlocal is_unused
            is_known, is_unused = is_unused and (some_param is None or some_param.grad is not None), False
            return self._losses[-1] if is_known else self._repeat(closure, optimizer)

        return call
