"""Weight the batches of one update, so that its gradient is that of the loss over all of them taken at once.

A loss is a sum over positions, divided by their count. Lightning averages such losses over an accumulation window and
over the ranks, which is right only if all counts are equal. The window's count isn't known until its last batch, so
each batch is weighted by its size over that of the first batch, and the gradients are corrected before the update.
A term whose counts don't follow those sizes needs a gradient and a correction of its own. Equal counts give weights of
exactly 1. Everything stays on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_extras._utils.devices import to_host_later, widest_float
from lightning_extras.outputs.sums import Count, as_number, on_host_if_there

# A slot stands for the same term in all batches and on all ranks. These are the window's own: the batches' sizes, the
# steps that have several terms, and the terms that are means over samples, sums, or means over batches.
SIZE, SEVERAL, BARE, SUMMED, BY_BATCH, FIRST_SLOT = range(6)
_CPU = torch.device("cpu")
_TINY = 1e-30  # divides the 0 of a slot in which nothing has counted
_MAX_KINDS = 64  # of batches, by their terms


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


_COUNTS, _VALUES, _WEIGHTED, _SQUARES, _PRODUCTS = range(len(_Sums._fields))


class _Cells:
    """Computes what a batch adds to the sums in three operations, for batches that have the same terms.

    Each cell is the product of two of the batch's numbers, which are gathered in one row: first 0 and 1, then the ones
    that the host has, and then the ones on the device.
    """

    def __init__(self, cells: Sequence[tuple[int, int, int]], is_on_host: Sequence[bool], like: Tensor) -> None:
        order = sorted(range(len(is_on_host)), key=lambda index: not is_on_host[index])
        places = {index: place for place, index in enumerate(order)}
        indices = torch.tensor([(cell, places[one], places[other]) for cell, one, other in cells], device="cpu")
        indices = indices.view(-1, 3).long().to(like.device, non_blocking=True)
        self.indices, self._factors = indices[:, 0].contiguous(), indices[:, 1:].contiguous()
        self._row = like.new_zeros(len(order))
        views, on_host = self._row.unbind(), sum(is_on_host)
        self.numbers = [views[places[index]] for index in range(len(order))]
        self._from_host, self._known, self._on_device = views[:on_host], [0.0] * on_host, self._row[on_host:]

    def compute(self, from_host: list[float], on_device: list[Tensor]) -> Tensor:
        for place, number, known in zip(self._from_host, from_host, self._known, strict=True):
            if number != known:
                place.fill_(number)  # a copy from the host would be a wait
        self._known = from_host
        if on_device:
            torch.stack(on_device, out=self._on_device)
        return self._row[self._factors].prod(1)


class Window:
    """The batches of one update, of which there are up to `length` on each of the `ranks`.

    Call `add` before each backward pass, on every rank. The weights that follow are for that batch. `reset` begins the
    next update: each view of a tensor is an operation too, so all are kept.
    """

    def __init__(self, length: int, ranks: int, slots: int, device: torch.device) -> None:
        self.length, self._ranks, self._slots = length, ranks, slots
        self._state = torch.zeros(len(_Sums._fields) + 1, slots, dtype=widest_float(device), device=device)
        self._table, self._sums = self._state[:-1].view(-1), _Sums(*self._state[:-1].unbind())  # over all ranks
        # The count, over all ranks, in the first batch that has one.
        self._units = self._state[-1] if length > 1 else self._sums.counts
        self._empty, self._zero = torch.zeros_like(self._table), self._state.new_zeros(())
        self._limits = torch.full_like(self._units, _TINY), torch.full_like(self._units, torch.inf)  # of a divisor
        for limit in self._limits:
            limit[SUMMED].fill_(1)
        self._cells: dict[Hashable, _Cells] = {}
        self._views: dict[int, tuple[Tensor, Tensor]] = {}
        self._own: dict[int, Tensor] = {}  # the counts of this rank's latest batch

    def reset(self) -> None:
        """Forget the batches so far."""
        self._state.zero_()

    @torch.no_grad()
    def add(self, loss: StepLoss) -> None:
        """Add a batch."""
        numbers: list[Count] = [0.0, 1.0]
        counts: dict[int, int] = {}  # by slot, their places among the numbers
        cells: list[tuple[int, int, int]] = []

        def place_of(number: Count) -> int:
            numbers.append(on_host_if_there(number))
            return len(numbers) - 1

        def put(row: int, slot: int, one: int, other: int = 1) -> None:
            cells.append((row * self._slots + slot, one, other))

        if loss.size is not None:
            counts[SIZE] = place_of(loss.size)
        for slot, (values, count, has_weight) in loss.terms.items():
            counts[slot] = place_of(count)
            if values:
                put(_VALUES, slot, counts[slot], place_of(sum(values[1:], values[0])))
            if has_weight:
                put(_WEIGHTED, slot, 1)
        if len(loss.declared) > 1:
            put(_WEIGHTED, SEVERAL, 1)
        for slot, place in counts.items():
            put(_COUNTS, slot, place)
            put(_SQUARES, slot, place, place)
            put(_PRODUCTS, slot, place, counts.get(SIZE, 0))
        is_on_host = [not isinstance(number, Tensor) for number in numbers]
        if (key := (*cells, *is_on_host)) not in self._cells:
            if len(self._cells) >= _MAX_KINDS:
                self._cells.clear()
            self._cells[key] = _Cells(cells, is_on_host, self._table)
        own = self._cells[key]
        self._own = {slot: own.numbers[place] for slot, place in counts.items()}
        on_device = [number.to(self._table.device) for number in numbers if isinstance(number, Tensor)]
        self._add(own.indices, own.compute([one for one in numbers if not isinstance(one, Tensor)], on_device))

    def _add(self, indices: Tensor, values: Tensor) -> None:
        if self._ranks > 1 and self.length > 1:
            torch.distributed.all_reduce(table := self._empty.index_add(0, indices, values))
            self._table.add_(table)
        else:
            self._table.index_add_(0, indices, values)
            if self._ranks > 1:
                torch.distributed.all_reduce(self._table)
        if self.length > 1:
            torch.where(self._units > 0, self._units, self._sums.counts, out=self._units)

    def _unit_and_total(self, slot: int) -> tuple[Tensor, Tensor]:
        if slot not in self._views:
            self._views[slot] = self._units[slot], self._sums.counts[slot]
        return self._views[slot]

    def _ratio(self, factor: int, numerator: Tensor, denominator: Tensor, *, if_empty: int = 0) -> Tensor:
        """Return `factor * numerator / denominator`, or `if_empty` for 0 / 0."""
        return self._zero.addcdiv(numerator, denominator, value=factor).nan_to_num_(if_empty)

    def batch_weight(self, *, is_last: bool) -> Tensor | None:
        """Return the weight of the whole loss, or None if it has no size."""
        if SIZE not in self._own:
            return None
        # If nothing counts in the whole window, a penalty that the step adds must still get its gradient.
        return self._ratio(self._ranks, self._own[SIZE], self._unit_and_total(SIZE)[0], if_empty=self.length * is_last)

    def correction(self) -> Tensor:
        """Return the factor that turns the accumulated gradients, which Lightning divides by `length`, into a mean."""
        return self._ratio(self.length, *self._unit_and_total(SIZE), if_empty=1)

    def own_weight(self, slot: int) -> Tensor:
        """Return the weight of a term that has a gradient of its own."""
        if slot == SUMMED:
            return self._zero + 1
        return self._ratio(self._ranks, self._own.get(slot, self._zero), self._unit_and_total(slot)[0])

    def own_correction(self, slot: int) -> Tensor:
        """After the last batch, return the factor with which such a gradient joins the uncorrected others."""
        share = self.length * self._ranks if slot == SUMMED else self._ratio(self.length, *self._unit_and_total(slot))
        return share / self.correction()

    def last_weight(self, slot: int) -> Tensor:
        """Return the weight of such a term in the last batch, which needs no gradient of its own."""
        if self.length > 1 or slot == SUMMED:
            return self.own_weight(slot) * self.own_correction(slot)
        return self.own_weight(slot)

    def findings(self) -> Tensor:
        """Return two rows by slot: whether it had a weight, and whether its counts strayed from the batches' sizes."""
        return _findings(self._sums)

    def findings_later(self) -> Callable[[], Tensor]:
        """Return a function that gives the present `findings`. The host computes them, once it has the sums."""
        table = to_host_later(self._table.clone() if self._table.is_cpu else self._table)
        return lambda: _findings(_Sums(*table().view(len(_Sums._fields), -1)))

    def loss(self, dtype: torch.dtype) -> Tensor:
        """Return the loss over the batches so far, of all ranks."""
        return (self._sums.values / self._sums.counts.clamp(*self._limits)).sum(dtype=dtype)


def _findings(sums: _Sums) -> Tensor:
    _, _, weighted, squares, products = sums
    # Equal by Cauchy-Schwarz only if they are in proportion. Class weights are added up in float32.
    bound = products.square() * (1 + max(1e-11, 16 * torch.finfo(squares.dtype).eps))
    strays = (squares * squares[SIZE] > bound) | ((squares > 0) & (products == 0))
    return torch.stack([weighted > 0, strays & (weighted > 0)])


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

    def as_window(self, window: Window) -> Window:
        """Add the same batches to an empty `Window`, and return that."""
        for loss, values in self._batches:
            for slot, value in values.items():
                loss.terms[slot].values.append(torch.tensor(value, dtype=torch.float64, device="cpu"))
            window.add(loss)
        return window
