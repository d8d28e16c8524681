"""Weight the batches of one update, so that its gradient is that of the loss over all of them taken at once.

A loss is a sum over positions, divided by their count. Lightning averages such losses over an accumulation window and
over the ranks, which is right only if all counts are equal. The window's count isn't known until its last batch, so
each batch is weighted by its size over that of the first batch, and the gradients are corrected before the update.
A term whose counts don't follow those sizes needs a gradient and a correction of its own. Equal counts give weights of
exactly 1. Everything stays on the device.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_extras._utils.devices import widest_float
from lightning_extras.outputs.sums import Count, as_number

# A slot stands for the same term in all batches and on all ranks. These are the window's own: the batches' sizes, the
# steps that have several terms, and the terms that are means over samples, sums, or means over batches.
SIZE, SEVERAL, BARE, SUMMED, BY_BATCH, FIRST_SLOT = range(6)
_CPU = torch.device("cpu")


class StepTerm(NamedTuple):
    """The values in one slot, each times its factor. Unless it `has_weight`, it takes that of its batch."""

    values: list[Tensor]
    count: Count  # type: ignore[assignment]
    has_weight: bool


@dataclass
class StepLoss:
    """The parts of the loss of one backward pass. Its `size` is None if no term counts anything."""

    terms: dict[int, StepTerm] = field(default_factory=dict)
    size: Count | None = None
    declared: set[int] = field(default_factory=set)  # the slots that have a weight in any batch that has their terms


class _Sums(NamedTuple):
    """Sums over batches by slot, as rows of one tensor that one collective can add up."""

    counts: Tensor
    values: Tensor  # times their counts
    weighted: Tensor  # the batches in which the term had a weight of its own
    squares: Tensor  # of the counts
    products: Tensor  # of the counts and the batches' sizes


class Window:
    """The batches of one update, of which there are up to `length` on each of the `ranks`.

    Call `add` before each backward pass, on every rank. The weights that follow are for that batch.
    """

    def __init__(self, length: int, ranks: int, slots: int, device: torch.device) -> None:
        self.length, self._ranks = length, ranks
        self._table = torch.zeros(len(_Sums._fields), slots, dtype=widest_float(device), device=device)
        self._sums = self._own = _Sums(*self._table.unbind())  # over all ranks, and of this rank's latest batch
        self._units = torch.zeros_like(self._sums.counts)  # the ranks' mean count in the first batch that has one
        self._has_size = False

    def add(self, loss: StepLoss) -> None:
        """Add a batch."""
        table = torch.zeros_like(self._table)
        own = self._own = _Sums(*table.unbind())
        for slot, (values, count, has_weight) in loss.terms.items():
            for value in values:
                _add(own.values[slot], value)
            _add(own.counts[slot], count)
            if has_weight:
                own.weighted[slot].fill_(1)
        self._has_size = loss.size is not None
        if loss.size is not None:
            _add(own.counts[SIZE], loss.size)
        if len(loss.declared) > 1:
            own.weighted[SEVERAL].fill_(1)
        own.values.mul_(own.counts)
        if self.length > 1:
            own.squares.copy_(own.counts.square())
            own.products.copy_(own.counts * own.counts[SIZE])
        if self._ranks > 1:
            table = table.clone()
            torch.distributed.all_reduce(table)
        self._table.add_(table)
        self._units = self._units.where(self._units > 0, table[0] / self._ranks)

    def batch_weight(self, *, is_last: bool) -> Tensor | None:
        """Return the weight of the whole loss, or None if it has no size."""
        if not self._has_size:
            return None
        weight = _divide(self._own.counts[SIZE], self._units[SIZE])
        # If nothing counts in the whole window, a penalty that the step adds must still get its gradient.
        return weight.masked_fill(self._units[SIZE] == 0, self.length) if is_last else weight

    def correction(self) -> Tensor:
        """Return the factor that turns the accumulated gradients, which Lightning divides by `length`, into a mean."""
        total = self._sums.counts[SIZE]
        return _divide(self._units[SIZE] * (self.length * self._ranks), total).where(total > 0, 1)

    def own_weight(self, slot: int) -> Tensor:
        """Return the weight of a term that has a gradient of its own."""
        return self._units.new_ones(()) if slot == SUMMED else _divide(self._own.counts[slot], self._units[slot])

    def own_correction(self, slot: int) -> Tensor:
        """After the last batch, return the factor with which such a gradient joins the uncorrected others."""
        share = 1 if slot == SUMMED else _divide(self._units[slot], self._sums.counts[slot])
        return share * (self.length * self._ranks) / self.correction()

    def last_weight(self, slot: int) -> Tensor:
        """Return the weight of such a term in the last batch, which needs no gradient of its own."""
        if self.length > 1 or slot == SUMMED:
            return self.own_weight(slot) * self.own_correction(slot)
        return self.own_weight(slot)

    def findings(self) -> Tensor:
        """Return two rows by slot: whether it had a weight, and whether its counts strayed from the batches' sizes."""
        _, _, weighted, squares, products = self._sums
        # Equal by Cauchy-Schwarz only if they are in proportion. Class weights are added up in float32.
        bound = products.square() * (1 + max(1e-11, 16 * torch.finfo(squares.dtype).eps))
        strays = (squares * squares[SIZE] > bound) | ((squares > 0) & (products == 0))
        return torch.stack([weighted > 0, strays & (weighted > 0)])

    def loss(self, dtype: torch.dtype) -> Tensor:
        """Return the loss over the batches so far, of all ranks."""
        counts = self._sums.counts.clone()
        counts[SUMMED].fill_(1)
        return _divide(self._sums.values, counts).sum().to(dtype)


def _add(total: Tensor, value: Count) -> None:
    if isinstance(value, Tensor):
        value = value.detach() if value.is_cpu else value.detach().to(total.device)
    total.add_(value)


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0 for 0 / 0."""
    return numerator / denominator.masked_fill(denominator == 0, 1)


class EvenWindow:
    """Notes the batches of one rank on the CPU for as long as their counts are equal, and are Python's own numbers."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._counts: dict[int, int] = {}  # of each batch, by slot
        self._batches: list[tuple[StepLoss, dict[int, float]]] = []
        self._total = 0.0

    @property
    def is_full(self) -> bool:
        """Whether it has all its batches, so that Lightning's own mean of their gradients is right."""
        return len(self._batches) == self.length

    def add(self, loss: StepLoss) -> bool:
        """Note a batch, or return False if it needs a `Window`."""
        counts, values = {}, {}
        for slot, (tensors, count, _) in loss.terms.items():
            if type(count) is not int or count <= 0 or slot == SUMMED:
                return False
            counts[slot], values[slot] = count, sum(map(as_number, tensors))
        if loss.size is None or (self._batches and counts != self._counts):
            return False
        for term in loss.terms.values():
            term.values.clear()  # lets go of the graph
        self._counts, self._total = counts, self._total + sum(values.values())
        self._batches.append((loss, values))
        return True

    def loss(self, dtype: torch.dtype) -> Tensor:
        """Return the loss over the batches so far."""
        return torch.scalar_tensor(self._total / len(self._batches), dtype=dtype, device=_CPU)

    def as_window(self, slots: int) -> Window:
        """Return a `Window` that has had the same batches."""
        window = Window(self.length, 1, slots, _CPU)
        for loss, values in self._batches:
            for slot, value in values.items():
                loss.terms[slot].values.append(torch.tensor(value, dtype=torch.float64, device="cpu"))
            window.add(loss)
        return window
