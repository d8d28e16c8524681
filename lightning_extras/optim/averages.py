"""Optimizers with `train()` and `eval()`, such as the schedule-free ones.

They train at one point and keep an average of their weights, which `eval()` puts into the model. `train()` leads back,
but only to within rounding.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_extras.optim.inspection import children_of, parameters_of, wrapped_by


def averaging_optimizers(optimizers: Iterable[Optimizer]) -> list[Any]:
    """Return those among the optimizers, and inside them, that have both modes. A wrapper may hide such a one."""
    found: list[Any] = []
    for optimizer in (child for item in optimizers for child in children_of(item)):
        if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
            found.append(optimizer)
        else:
            found += averaging_optimizers(wrapped_by(optimizer))
    return found


@contextlib.contextmanager
def training_point_kept(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Leave the optimizers in training, at the very weights that they would have gone on from without this block."""
    averaging = averaging_optimizers(optimizers)
    for optimizer in averaging:
        optimizer.train()
    weights = {param: param.detach().clone() for param in parameters_of(*averaging)}
    yield
    for optimizer in averaging:
        optimizer.train()
    with torch.no_grad():
        for param, weight in weights.items():
            param.copy_(weight)
