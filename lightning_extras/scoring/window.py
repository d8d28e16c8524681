"""Weight the batches of one update, so that its gradient is that of the loss over all of them taken at once.

A loss is a sum over positions, divided by their count. Lightning averages such losses over an accumulation window and
over the ranks, which is right only if all counts are equal. The window's count isn't known until its last batch, so
each batch is weighted by its count over that of the first batch, and the gradients are corrected before the update.
Equal counts give weights of exactly 1. Everything stays on the device.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_extras._utils.devices import widest_float
from lightning_extras.outputs.sums import Count, as_number


@dataclass
class StepLoss:
    """The parts of the loss of one backward pass. Each value is a mean over this rank's batch, times its factor."""

    # Each term's value and count, under a slot that stands for the same term in all batches and on all ranks.
    terms: dict[int, tuple[Tensor, Count]] = field(default_factory=dict)
    extras: list[Tensor] = field(default_factory=list)  # means over the samples, or penalties on the weights
    samples: int = 0
    uncounted: list[Tensor] = field(default_factory=list)  # terms for which every batch weighs the same
    is_empty: bool = False  # whether the loss only stands in for none


class _Sums:
    """Sums over batches, as views of one tensor that one collective can add up. A batch's size is its total count."""

    def __init__(self, flat: Tensor) -> None:
        self.flat = flat
        slots = (len(flat) - 8) // 3
        # By slot: the count, its square over the batch's size, and the count times the value.
        self.counts, self.squares, self.values, rest = torch.split(flat, [slots, slots, slots, 8])
        self.batches, self.size, self.size_squares, self.samples, *others = rest.unbind()
        self.extras, self.uncounted, self.has_uncounted, self.has_terms_and_extras = others

    @classmethod
    def zeros(cls, slots: int, device: torch.device) -> _Sums:
        return cls(torch.zeros(3 * slots + 8, dtype=widest_float(device), device=device))

    def shares_vary(self) -> Tensor:
        """Return whether the terms' counts stand in another proportion in one batch than in another."""
        return _exceeds(self.squares * self.size, self.counts.square()).any()

    def sizes_vary(self) -> Tensor:
        """Return whether some batches are larger than others."""
        return _exceeds(self.size_squares * self.batches, self.size.square())

    def is_uneven(self) -> Tensor:
        """Return whether one weight for each batch can't be right for all the terms."""
        return self.shares_vary() | (self.has_uncounted > 0)


class Window:
    """The batches of one update, of which there are up to `length` on each of the `ranks`.

    Call `add` before each backward pass, on every rank. Slot 0 is its own, and the terms have those up to `slots`.
    """

    def __init__(self, length: int, ranks: int, slots: int, device: torch.device) -> None:
        self.length, self._ranks, self._slots, self._device = length, ranks, slots, device
        self._sums = _Sums.zeros(slots, device)  # over all ranks
        self._unit = self._sums.flat.new_zeros(())  # the ranks' mean size in the first batch that has one
        self._weights: list[Tensor] = []  # the ranks' mean weight in each batch

    def add(self, loss: StepLoss, *, is_last: bool) -> list[tuple[Tensor | None, Tensor]]:
        """Add a batch, and return weights for the gradients of its parts. The part None is the whole loss."""
        own = shared = self._measure(loss)
        if self._ranks > 1:
            shared = _Sums(own.flat.clone())
            torch.distributed.all_reduce(shared.flat)
        self._sums.flat.add_(shared.flat)
        mean_size = shared.size / self._ranks
        self._unit = self._unit.where(self._unit > 0, mean_size)

        is_uneven = self._sums.is_uneven()
        if self.length == 1:
            is_uneven = is_uneven | (shared.has_terms_and_extras > 0)
        # If nothing counts in the whole window, a penalty that the step adds must still get its gradient.
        is_unweighted = is_uneven | (self._unit == 0) if is_last else is_uneven
        weight, mean_weight = _divide(torch.stack([own.size, mean_size]), self._unit).masked_fill(is_unweighted, 1)
        self._weights.append(mean_weight)
        weights: list[tuple[Tensor | None, Tensor]] = [(None, weight)]
        if self.length == 1:  # the update's counts are known already, so each term can have a weight of its own
            by_slot = _divide(own.counts * self._ranks, shared.counts).where(is_uneven, 1)
            weights += [(value, by_slot[slot]) for slot, (value, _) in loss.terms.items()]
            if loss.extras:
                by_samples = _divide(own.samples * self._ranks, shared.samples).where(is_uneven, 1)
                weights += [(value, by_samples) for value in loss.extras]
        return weights

    def _measure(self, loss: StepLoss) -> _Sums:
        sums = _Sums.zeros(self._slots, self._device)
        counts: Mapping[int, Count] = {slot: count for slot, (_, count) in loss.terms.items()}
        if loss.extras and not counts:
            counts = {0: loss.samples}
        for slot, count in counts.items():
            _add(sums.counts[slot], count)
        for slot, (value, _) in loss.terms.items():
            _add(sums.values[slot], value)
        sums.values.mul_(sums.counts)
        sums.size.copy_(sums.counts.sum())
        sums.squares.copy_(_divide(sums.counts.square(), sums.size))
        sums.size_squares.copy_(sums.size.square())
        sums.batches.fill_(1)
        sums.samples.fill_(loss.samples)
        for value in loss.extras:
            _add(sums.extras, value * loss.samples)
        for value in loss.uncounted:
            _add(sums.uncounted, value)
        if any(value.requires_grad for value in loss.uncounted) or not (counts or loss.is_empty):
            sums.has_uncounted.fill_(1)
        if loss.terms and loss.extras:
            sums.has_terms_and_extras.fill_(1)
        return sums

    def correction(self) -> Tensor:
        """Return the factor that turns the accumulated gradients, which Lightning divides by `length`, into a mean."""
        weights = torch.stack(self._weights)
        total = weights.sum()
        wanted = (weights > 0).sum().where(self._sums.is_uneven(), self.length)
        return _divide(wanted, total).where(total > 0, 1)

    def is_inexact(self) -> Tensor:
        """Return whether the counts varied, and in a way that one weight for each batch could not follow."""
        return self._sums.shares_vary() | (self._sums.sizes_vary() & (self._sums.has_uncounted > 0))

    def loss(self) -> Tensor:
        """Return the loss over the batches so far, of all ranks."""
        sums = self._sums
        terms = _divide(sums.values, sums.counts).sum()
        return terms + _divide(sums.extras, sums.samples) + sums.uncounted / sums.batches


def _add(total: Tensor, value: Count) -> None:
    if isinstance(value, Tensor):
        value = value.detach() if value.is_cpu else value.detach().to(total.device)
    total.add_(value)


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0 for 0 / 0."""
    return numerator / denominator.masked_fill(denominator == 0, 1)


def _exceeds(mean_square: Tensor, squared_mean: Tensor) -> Tensor:
    """Return whether a variance is more than rounding. Class weights are added up in float32."""
    return mean_square > squared_mean * (1 + max(1e-11, 16 * torch.finfo(mean_square.dtype).eps))


class EvenWindow:
    """Notes the batches of one rank on the CPU for as long as their counts are equal, and are Python's own numbers."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._counts: dict[int, int] = {}
        self._values: list[dict[int, float]] = []
        self._samples: list[int] = []

    @property
    def is_full(self) -> bool:
        """Whether it has all its batches, so that Lightning's own mean of their gradients is right."""
        return len(self._values) == self.length

    def add(self, loss: StepLoss) -> bool:
        """Note a batch, or return False if it needs a `Window`."""
        counts = {slot: count for slot, (_, count) in loss.terms.items() if isinstance(count, int) and count > 0}
        if not counts or len(counts) < len(loss.terms) or loss.extras or loss.uncounted:
            return False
        if self._values and counts != self._counts:
            return False
        self._counts = counts
        self._values.append({slot: as_number(value) for slot, (value, _) in loss.terms.items()})
        self._samples.append(loss.samples)
        return True

    def loss(self) -> Tensor:
        """Return the loss over the batches so far."""
        total = sum(value for values in self._values for value in values.values())
        return torch.tensor(total / len(self._values), dtype=torch.float64, device="cpu")

    def as_window(self, slots: int) -> Window:
        """Return a `Window` that has had the same batches."""
        window = Window(self.length, 1, slots, torch.device("cpu"))
        for values, samples in zip(self._values, self._samples, strict=True):
            tensors = {slot: torch.tensor(value, dtype=torch.float64, device="cpu") for slot, value in values.items()}
            terms = {slot: (tensors[slot], float(count)) for slot, count in self._counts.items()}
            window.add(StepLoss(dict(terms), samples=samples), is_last=False)
        return window
