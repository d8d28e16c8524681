"""Questions about an optimizer, or about the Trainer that runs it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """Return the parameters in the optimizers' groups."""
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]


def children_of(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers inside a combined one, or any other optimizer itself."""
    return list(getattr(optimizer, "children", [optimizer]))


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that a wrapper, such as Lookahead, SAM or ZeRO, holds."""
    return [member for member in vars(optimizer).values() if isinstance(member, Optimizer) and member is not optimizer]


def listed_params(group: Mapping[str, Any]) -> list[Any]:
    """Return the `params` of a group that the user wrote, which may be one tensor or any iterable."""
    return [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer evaluates the loss itself, as LBFGS and SAM do."""
    closure = _closure_argument(type(optimizer).step)
    return closure is not None and (closure.default is closure.empty or starts_from_a_gradient(optimizer))


def starts_from_a_gradient(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is of SAM's kind: its step needs a gradient, and gets a second from the closure."""
    return hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step")


def may_read_the_loss(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is another package's whose step takes a closure. It may read the loss from that."""
    return not type(optimizer).__module__.startswith("torch.") and bool(_closure_argument(type(optimizer).step))


@functools.cache  # it is asked at each step
def _closure_argument(step: Callable[..., Any]) -> inspect.Parameter | None:
    return inspect.signature(step).parameters.get("closure")


def has_own_state_dict(optimizer: Optimizer) -> bool:
    """Return whether the optimizer may save more than its groups and its parameters' states, as a wrapper does."""
    is_overridden = type(optimizer).state_dict is not Optimizer.state_dict
    return is_overridden or not all(isinstance(key, Tensor) for key in optimizer.state)


def scaler_of(trainer: Trainer) -> GradScaler | None:
    """Return the run's gradient scaler, or None if it has none in use."""
    scaler: GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None
