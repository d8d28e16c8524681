"""Act between the backward pass and the update, in an optimizer that may get its gradients from a closure."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

Action = Callable[[Optimizer], None]


def before_each_update(optimizer: Optimizer, action: Action) -> None:
    """Call `action(optimizer)` at the start of each step or, if the step has a closure, after each call of that."""
    optimizer.register_step_pre_hook(partial(_before_step, action))


def evaluate_before_each_step(optimizer: Optimizer) -> None:
    """Call each step's closure once before the step, for an optimizer such as SAM, which starts from a gradient."""
    optimizer.register_step_pre_hook(_evaluate)


def _closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("closure")


def _before_step(action: Action, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (closure := _closure_of(args, kwargs)) is None:
        action(optimizer)
        return None
    return args[:1], kwargs | {"closure": partial(_after_closure, closure, action, optimizer)}


def _after_closure(closure: Callable[[], Any], action: Action, optimizer: Optimizer) -> Any:
    loss = closure()
    action(optimizer)
    return loss


def _evaluate(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (closure := _closure_of(args, kwargs)) is not None:
        closure()
