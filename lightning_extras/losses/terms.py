"""Read the loss terms that the user has computed: each one number, or a pair of a mean and its count."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import full_tensor
from lightning_extras.config.errors import shown
from lightning_extras.outputs.checks import refuse_if
from lightning_extras.outputs.counting import unknown_count
from lightning_extras.outputs.shapes import upcast
from lightning_extras.outputs.sums import Count

GivenTerm = Tensor | float | tuple[Tensor | float, Count]
ExtraLosses = GivenTerm | Iterable[GivenTerm] | Mapping[str, GivenTerm] | None


class ExtraTerm(NamedTuple):
    """One term. Without a `count` it is a mean over the samples. A plain 0 doesn't apply, and so lacks no gradient."""

    name: str
    value: Tensor
    lacks_gradient: bool
    count: Count | None = None  # type: ignore[assignment]
    place: int = 0  # among terms without names

    @property
    def key(self) -> str:
        """What stands for this term in all batches."""
        return f"{self.name} {self.place}" if self.place else self.name


def is_pair(given: Any) -> bool:
    """Return whether this is `(value, count)`, and not two terms without names. Only an integer count shows that."""
    if not isinstance(given, tuple) or len(given) != 2:
        return False
    count = given[1]
    return isinstance(count, int) or (isinstance(count, Tensor) and not count.is_floating_point())


def read_extras(extras: ExtraLosses, device: torch.device | None, config_path: str) -> list[ExtraTerm]:
    """Return the terms, each as one number of at least float32. One without a name is called `loss`."""
    items: list[tuple[str, Any]]
    if isinstance(extras, Mapping):
        items = list(extras.items())
    elif isinstance(extras, Iterable) and not isinstance(extras, Tensor) and not is_pair(extras):
        return [read_term("loss", one, device, config_path)._replace(place=place) for place, one in enumerate(extras)]
    else:
        items = [("loss", extras)]
    return [read_term(name, given, device, config_path) for name, given in items]


def read_term(name: str, given: Any, device: torch.device | None, config_path: str) -> ExtraTerm:
    """Check one term. If its count is 0, so is its value, whatever a mean over nothing has given."""
    value, count = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if isinstance(value, int | float):
        term = ExtraTerm(name, upcast(torch.full((), float(value), device=device)), value != 0)
    elif isinstance(value, Tensor) and value.numel() == 1:
        term = ExtraTerm(name, upcast(full_tensor(value).reshape(())), not value.requires_grad)
    else:
        raise ValueError(
            f"{config_path}: the added term {name!r} {_describe(value)}. "
            "Give one number for the batch, such as its mean, or a pair `(value, count)`."
        )
    if value is given:
        return term
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.detach().reshape(())
        count = count.item() if count.is_cpu else count.to(term.value.device)
    elif not isinstance(count, int | float):
        raise ValueError(f"{config_path}: the count of the term {name!r} {_describe(count)}. Give one number.")
    is_valid = count >= 0
    message = f"{config_path}: the count of the term {name!r} is negative or NaN. Give what its mean divides by."
    refuse_if(~is_valid if isinstance(is_valid, Tensor) else not is_valid, message)
    if isinstance(count, Tensor) or count == 0:
        is_used = count > 0 if isinstance(count, Tensor) else term.value.new_zeros((), dtype=torch.bool)
        term = term._replace(value=term.value.where(is_used, 0))
    return term._replace(count=count)


def require_counts(terms: Iterable[ExtraTerm], config_path: str) -> None:
    """Raise unless each term has a count of its own, for a batch whose samples can't be counted."""
    if any(term.count is None for term in terms):
        raise unknown_count(config_path)


def _describe(value: Any) -> str:
    return f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {shown(value)}"


def warn_of_missing_gradient(name: str, config_path: str) -> None:
    """Warn that a term adds to a loss that is being trained on, but not to its gradient."""
    warn(
        f"{config_path}: the term {name!r} has no gradient, so it changes the logged loss and trains nothing. Look for "
        "a detach(), item() or argmax(). To only watch a value, use self.log; for a term that is off, give a plain 0."
    )
