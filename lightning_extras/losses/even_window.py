"""Spare the usual window of accumulation, whose batches all count the same, the work of weighting them by 1."""

import torch
from torch import Tensor

from lightning_extras.losses.window import StepLoss, Window
from lightning_extras.outputs.sums import as_number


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
