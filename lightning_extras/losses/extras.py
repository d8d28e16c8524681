"""Terms that the user computes and adds to a loss."""

import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_extras.config.errors import shown
from lightning_extras.outputs.shapes import upcast

ExtraLosses = Tensor | Iterable[Tensor] | Mapping[str, Tensor] | None


class ExtraTerm(NamedTuple):
    """One term. A plain 0 says that it doesn't apply to this batch, and so doesn't lack a gradient."""

    name: str
    value: Tensor
    lacks_gradient: bool


def read_extras(extras: ExtraLosses, device: torch.device | None, config_path: str) -> list[ExtraTerm]:
    """Return the terms, each as one number of at least float32. One without a name is called `loss`."""
    if isinstance(extras, Mapping):
        items = list(extras.items())
    elif isinstance(extras, Iterable) and not isinstance(extras, Tensor):
        items = [("loss", item) for item in extras]
    else:
        items = [("loss", extras)]
    terms = []
    for name, value in items:
        if isinstance(value, int | float):
            terms.append(ExtraTerm(name, upcast(torch.full((), float(value), device=device)), value != 0))
        elif isinstance(value, Tensor) and value.numel() == 1:
            terms.append(ExtraTerm(name, upcast(value.reshape(())), not value.requires_grad))
        else:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {shown(value)}"
            raise ValueError(
                f"{config_path}: the added term {name!r} {found}. Give one number for the batch, such as its mean."
            )
    return terms


def warn_of_missing_gradient(name: str, config_path: str) -> None:
    """Warn that a term adds to a loss that is being trained on, but not to its gradient."""
    warnings.warn(
        f"{config_path}: the term {name!r} has no gradient, so it changes the logged loss and trains nothing. Look for "
        "a detach(), item() or argmax(). To only watch a value, use self.log; for a term that is off, give a plain 0.",
        stacklevel=3,
    )
