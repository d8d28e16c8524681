"""The losses of all outputs: their total for a batch, and their values over an epoch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras.config.specs import plain, read_spec
from lightning_extras.config.values import number
from lightning_extras.distributed import gather
from lightning_extras.losses.base import Loss
from lightning_extras.losses.build import make_loss
from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.shapes import upcast
from lightning_extras.outputs.structure import (
    Form,
    OutputStructure,
    SplitBatch,
    check_names,
    flatten,
    is_spec,
    map_specs,
    specs_in,
)
from lightning_extras.outputs.sums import Means, merge_sums, to_result_dtype

# Keys of the running sums, beside one for each term. The spaces keep them apart from any logged name.
_UNNAMED, _NAMED = " unnamed", " named "


class _Term(NamedTuple):
    output: int
    loss: Loss
    name: str  # its key among the sums, and what it is logged as
    in_output: float  # its factor in the output's loss
    in_total: float


class LossTracker:
    """The core of `LossesContainer` and `LossMixin`. It checks specs at once, and matches them at the first batch."""

    def __init__(self, losses: Any, weights: Any, output_names: Sequence[str] | None, *, weights_path: str) -> None:
        self.config, self.weights = plain(losses, "loss"), plain(weights, weights_path)
        self.output_names, self._weights_setting = check_names(output_names), weights_path
        self.built = map_specs(self.config, "loss", _build)
        self.is_empty = not any(specs_in(self.built, "loss"))
        self._factors = map_specs(self.weights, weights_path, number)
        self._losses: dict[str, Loss] = {}  # by output; forks share them, so that each has only one first batch
        self._terms: list[_Term] = []
        self._used: set[int] = set()
        self._outputs: OutputStructure | None = None
        self._sums, self._samples = Means(), 0

    def clone(self) -> LossTracker:
        """Return a tracker of the same losses with sums of its own."""
        cloned = copy.copy(self)
        vars(cloned).update(_terms=[], _outputs=None, _sums=Means(), _samples=0)
        return cloned

    def formats(self, outputs: Any) -> list[OutputFormat | None]:
        """Return what each output's loss says of it."""
        if self.is_empty:
            return []
        structure = self._outputs or self._match(flatten(outputs, []))
        formats: list[OutputFormat | None] = [None] * len(structure.names)
        for term in self._terms:
            output_format = formats[term.output] = formats[term.output] or OutputFormat("loss")
            output_format.inherit(term.loss.format)
        return formats

    def _match(self, form: Form) -> OutputStructure:
        outputs = OutputStructure(form, self.output_names)
        losses = outputs.per_output(self.built, "loss", is_spec)
        weights = outputs.per_output(self._factors, self._weights_setting, is_spec)
        terms = []
        for index, (output, built, weight) in enumerate(zip(outputs.names, losses, weights, strict=True)):
            if built is None:
                continue
            prefix, loss = outputs.prefix(index), self._losses.setdefault(output, built.clone())
            factor = loss.scale * (1.0 if weight is None else weight)
            for label, scale, term in loss.terms():
                term.format.config_path = ".".join(
                    filter(None, ("loss", prefix and output, label and f"terms.{label}"))
                )
                terms.append(_Term(index, term, f"{prefix}{label}{'_' * bool(label)}loss", scale, scale * factor))
        names = [term.name for term in terms]
        if len(set(names)) < len(names):
            raise ValueError(f"loss: two of the names {names} are the same. Rename a term or an output.")
        self._terms, self._used, self._outputs = terms, {term.output for term in terms}, outputs
        return outputs

    def split_batch(self, outputs: Any, targets: Any, weight: Any, mask: Any) -> SplitBatch:
        """Pair each output with its part of the batch."""
        if self.is_empty:  # outputs that no loss reads may have any structure
            return {}
        structure = self._outputs or self._match(flatten(outputs, []))
        return structure.split_batch(outputs, targets, weight, mask, self._used)

    def total(self, rows: SplitBatch, extras: Any, samples: int, *, track: bool = True) -> Tensor | None:
        """Return the batch's loss, and add it to the epoch's. `samples` is the weight of the `extras` there."""
        total: Tensor | None = None
        for term in self._terms:
            if (row := rows.get(term.output)) is None:
                continue
            value, summed, count = term.loss.evaluate(*row)
            if track:
                self._sums.add(term.name, summed.detach(), count)
            value = value if term.in_total == 1 else value * term.in_total
            total = value if total is None else total + value
        for name, value in _extras(extras, total) if extras is not None else ():
            if track:
                self._sums.add(name, value.detach() * samples, samples)
            total = value if total is None else total + value
        if track and total is not None:
            self._samples += samples
        return total

    def compute(self) -> dict[str, Tensor]:
        """Return the epoch's values over all ranks. The total is made from the terms, each by its own denominator."""
        ranks = gather(self.state_dict())
        if self._outputs is None and (forms := [rank["form"] for rank in ranks if "form" in rank]):
            self._match(forms[0])
        sums, samples = merge_sums(rank["sums"] for rank in ranks), sum(rank["samples"] for rank in ranks)
        values: dict[str, Tensor] = {}
        parts: list[Tensor] = []
        for index in dict.fromkeys(term.output for term in self._terms if term.name in sums):
            terms = [term for term in self._terms if term.output == index and term.name in sums]
            means = {term.name: sums[term.name][0] / sums[term.name][1] for term in terms}
            if self._outputs and (prefix := self._outputs.prefix(index)):
                values[f"{prefix}loss"] = torch.stack([t.in_output * means[t.name] for t in terms]).sum()
            values |= means
            parts += [term.in_total * means[term.name] for term in terms if sums[term.name][1] != 0]
        for key in [key for key in sums if key == _UNNAMED or key.startswith(_NAMED)]:
            parts.append(sums[key][0] / samples)  # a term that only some batches have is 0 in the others
            if key != _UNNAMED:
                if (name := key.removeprefix(_NAMED)) in values:
                    raise ValueError(f"loss: the added term {name!r} has the name of an output's loss. Rename it.")
                values[name] = sums[key][0] / sums[key][1]
        if not sums:
            return {}
        values.pop("loss", None)
        total = torch.stack(parts).sum() if parts else torch.tensor(torch.nan)
        return {name: to_result_dtype(value) for name, value in {"loss": total, **values}.items()}

    def names(self) -> list[str]:
        """Return the names that `compute` can give, as far as the batches so far have shown them."""
        if self._outputs is None and not self._sums.pairs:
            return []
        names = ["loss"]
        for term in self._terms:
            names += [f"{self._outputs.prefix(term.output) if self._outputs else ''}loss", term.name]
        names += [key.removeprefix(_NAMED) for key in self._sums.pairs if key.startswith(_NAMED)]
        return list(dict.fromkeys(names))

    def reset(self) -> None:
        self._sums.reset()
        self._samples = 0

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums, and what the first batch settled, as tensors and builtins."""
        state = {"sums": self._sums.state_dict(), "samples": self._samples}
        if self._outputs is None:
            return state
        class_dims = {term.name: term.loss.format.class_dim for term in self._terms}
        return {**state, "form": self._outputs.form, "class_dims": class_dims}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None:
        if "form" in state:
            self._match(state["form"])
            for term in self._terms:
                term.loss.format.inherit(OutputFormat("loss", class_dim=state["class_dims"].get(term.name)))
        self._sums.load_state_dict(state["sums"], device)
        self._samples = state["samples"]


def _build(spec: Any, config_path: str) -> Loss:
    with torch.inference_mode(False):  # its class weights must serve a later fit
        loss = make_loss(read_spec("loss", spec, config_path))
    if any(term.reduction == "none" for _, _, term in loss.terms()):
        raise ValueError(f"{config_path}: its reduction is 'none', but training needs one number. Use 'mean' or 'sum'.")
    return loss


def _extras(extras: Any, like: Tensor | None) -> list[tuple[str, Tensor]]:
    """Return the key and value of each regularization term. One that is called `loss` has no entry of its own."""
    if isinstance(extras, Mapping):
        items = list(extras.items())
    elif isinstance(extras, Iterable) and not isinstance(extras, Tensor):
        items = [("loss", item) for item in extras]
    else:
        items = [("loss", extras)]
    terms = []
    for name, value in items:
        if isinstance(value, int | float):
            value = torch.full((), float(value), device=None if like is None else like.device)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
            raise ValueError(f"loss: the added term {name!r} {found}. Give one number for the batch, such as its mean.")
        terms.append((_UNNAMED if name == "loss" else f"{_NAMED}{name}", upcast(value.reshape(()))))
    return terms
