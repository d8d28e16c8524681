"""Compute a batch's total loss over all outputs, and add it to the epoch's sums."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_extras.losses.settings import LossSettings, Term
from lightning_extras.losses.sums import NAMED, TOTAL, UNNAMED, LossSums
from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.shapes import upcast
from lightning_extras.outputs.structure import Form, OutputStructure, SplitBatch, flatten

ExtraLosses = Tensor | Iterable[Tensor] | Mapping[str, Tensor] | None


class LossTracker:
    """The core of `LossesContainer` and `LossMixin`. It matches the settings to the outputs at the first batch."""

    def __init__(self, settings: LossSettings) -> None:
        self.sums = LossSums()
        self._terms: list[Term] = []
        self.configure(settings)

    def configure(self, settings: LossSettings) -> None:
        """Use these settings from the next batch on. The sums stay."""
        self.settings = settings
        self._structure: OutputStructure | None = None
        if settings.is_empty:
            self._terms = []
            self.sums.set_factors({TOTAL: 1.0})

    def _match(self, form: Form) -> OutputStructure:
        previous = {(term.name, term.loss.name): term.loss.format for term in self._terms}
        structure, self._terms = self.settings.match(form)
        self._structure, self._used = structure, {term.output for term in self._terms}
        factors = {TOTAL: 1.0}
        for output, loss, name, in_output, in_total in self._terms:
            # A loss that is set again keeps its format, so that it doesn't check values and wait at every step.
            if (old := previous.get((name, loss.name))) is not None:
                loss.format.inherit(OutputFormat("loss", class_dim=old.class_dim))
                if loss.format == old:
                    loss.format = old
            # Where two of these names are the same, as with a single output, the later factor is the right one.
            for logged, factor in ((f"{structure.prefix(output)}loss", in_output), (name, 1.0), ("loss", in_total)):
                factors |= {(logged, "", ""): 1.0, (logged, name, loss.name): factor}
        self.sums.set_factors(factors)
        return structure

    def split_batch(self, outputs: Any, targets: Any, weight: Any, mask: Any) -> SplitBatch:
        """Pair each output that has a loss with its part of the batch."""
        if self.settings.is_empty:  # outputs that no loss reads may have any structure
            return {}
        structure = self._structure or self._match(flatten(outputs))
        return structure.split_batch(outputs, targets, weight, mask, self._used)

    def total(self, batch: SplitBatch, extras: ExtraLosses, samples: int, *, track: bool = True) -> Tensor | None:
        """Return the batch's loss. With `track`, add it to the sums, in which `samples` weights the `extras`."""
        total: Tensor | None = None
        for term in self._terms:
            if term.output in batch:
                value, numerator, count = term.loss.evaluate(*batch[term.output])
                if track:
                    self.sums.current.add(term.name, numerator.detach(), count)
                value = value if term.factor_in_total == 1 else value * term.factor_in_total
                total = value if total is None else total + value
        if extras is not None:
            for key, value in _extra_terms(extras, None if total is None else total.device):
                if track:
                    self.sums.current.add(key, value.detach() * samples, samples)
                total = value if total is None else total + value
        if track and total is not None:
            self.sums.samples += samples
        return total

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums, and what the first batch showed, as tensors and builtins."""
        if self._structure is None:
            return self.sums.state_dict()
        class_dims = {term.name: term.loss.format.class_dim for term in self._terms}
        return {**self.sums.state_dict(), "form": self._structure.form, "class_dims": class_dims}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if "form" in state and not self.settings.is_empty:
            self._match(state["form"])
            for term in self._terms:
                term.loss.format.inherit(OutputFormat("loss", class_dim=state["class_dims"].get(term.name)))
        factors = self.sums.factors
        self.sums.load_state_dict(state)
        self.sums.set_factors(factors)  # the weights may have been set anew since the save


def _extra_terms(extras: ExtraLosses, device: torch.device | None) -> list[tuple[str, Tensor]]:
    """Return the key and value of each regularization term. One that is called `loss` is not logged by itself."""
    if isinstance(extras, Mapping):
        items = list(extras.items())
    elif isinstance(extras, Iterable) and not isinstance(extras, Tensor):
        items = [("loss", item) for item in extras]
    else:
        items = [("loss", extras)]
    terms = []
    for name, value in items:
        if isinstance(value, int | float):
            value = torch.full((), float(value), device=device)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
            raise ValueError(f"loss: the added term {name!r} {found}. Give one number for the batch, such as its mean.")
        terms.append((UNNAMED if name == "loss" else f"{NAMED}{name}", upcast(value.reshape(()))))
    return terms
