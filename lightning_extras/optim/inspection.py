"""Questions about an optimizer, or about the Trainer that runs it."""

import inspect
from collections.abc import Mapping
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


def listed_params(group: Mapping[str, Any]) -> list[Any]:
    """Return the `params` of a group that the user wrote, which may be one tensor or any iterable."""
    return [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer evaluates the loss itself, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def scaler_of(trainer: Trainer) -> GradScaler | None:
    """Return the run's gradient scaler, or None if it has none in use."""
    scaler: GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None
