"""Compute a batch's total loss over all outputs and extra terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, no_grad

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.nests import is_sequence, tensors_in
from lightning_extras.config.errors import shown
from lightning_extras.losses.base import Loss, LossResult
from lightning_extras.losses.epoch import SUMMED, TOTAL, LossSums
from lightning_extras.losses.plan import CompiledLosses, LossSettings, OutputPlan, Term, plan_outputs
from lightning_extras.losses.terms import ExtraLosses, ExtraTerm, read_extras, require_counts, warn_of_missing_gradient
from lightning_extras.outputs.checks import refuse_if
from lightning_extras.outputs.counting import count_samples
from lightning_extras.outputs.format import PADDING, OutputFormat
from lightning_extras.outputs.structure import Form, OutputBatch, OutputStructure, SplitBatch, flatten
from lightning_extras.outputs.sums import Count


class BatchTerm(NamedTuple):
    """A configured term's `value` times its factor, and the `count` that this is a mean over.

    Both are None if the batch has no target for it.
    """

    loss: Loss
    value: Tensor | None = None
    count: Count | None = None  # type: ignore[assignment]


class BatchLoss(NamedTuple):
    """A batch's loss, and what it is the sum of. `terms` has None for a term with the factor 0."""

    total: Tensor
    terms: list[BatchTerm | None]
    extras: list[ExtraTerm]
    samples: int


class LossTracker(Pickled):
    """The core of `LossesContainer` and `LossMixin`. It matches the settings to the outputs at the first batch."""

    def __init__(self, settings: LossSettings) -> None:
        self.sums = LossSums()
        self._terms: list[Term] = []
        self._extra_names: set[str] = set()  # of all batches so far
        self._without_gradient: set[str] = set()  # the terms that it has warned of
        self.configure(settings)

    def configure(self, settings: LossSettings) -> None:
        """Use these settings from the next batch on. The sums stay."""
        self.settings = settings
        self._plan: OutputPlan | None = None
        self._output_keys: set[str] = set()
        if settings.is_empty:
            self._terms = []
            self.sums.set_factors({TOTAL: 1.0})

    def _match(self, form: Form) -> OutputPlan:
        previous = {(term.name, term.loss.name): term.loss.format for term in self._terms}
        weights, structure = self.settings.weights, OutputStructure(form, self.settings.output_names)
        self._output_keys = {*structure.names, *structure.root.keyed}
        if isinstance(weights, Mapping):
            weights = {key: weights[key] for key in weights if key not in self._extra_names - self._output_keys}
        plan = self._plan = plan_outputs(self.settings, form, weights or None if isinstance(weights, dict) else weights)
        self._terms = plan.running_terms()
        factors = {TOTAL: 1.0}
        for output, loss, name, in_output, in_total, _ in self._terms:
            # A loss that is set again keeps its format, so that it doesn't check values and wait at every step.
            if (old := previous.get((name, loss.name))) is not None:
                loss.format.inherit(OutputFormat("loss", class_dim=old.class_dim))
                if loss.format == old:
                    loss.format = old
            # Where two of these names are the same, as with a single output, the later factor is the right one.
            of_output = f"{plan.structure.prefix(output)}loss"
            kind = loss.name + SUMMED * (loss.reduction == "sum")
            for logged, factor in ((of_output, in_output), (name, 1.0), ("loss", in_total)):
                factors |= {(logged, "", ""): 1.0, (logged, name, kind): factor}
        self.sums.set_factors(factors)
        return plan

    def evaluate(
        self,
        scored: OutputBatch,
        extras: ExtraLosses,
        samples: int | None = None,
        *,
        track: bool = True,
        compiled: CompiledLosses | None = None,
    ) -> BatchLoss | None:
        """Return the batch's loss. With `track`, add it to the sums, in which `samples` weights the bare `extras`."""
        if added := [] if extras is None else read_extras(extras, _device_of(scored.outputs), "loss"):
            self._extra_names.update(term.name for term in added)
        batch: SplitBatch = {}
        if not self.settings.is_empty:  # outputs that no loss reads may have any structure
            batch = (self._plan or self._match(flatten(scored.outputs))).split_batch(*scored)
        samples = samples or count_samples(scored.targets, scored.outputs)
        if samples is None:
            require_counts(added, "loss")
            samples = 1
        if added and not self._terms:
            self._check_lone_extras(added, scored.targets)
        terms = self._evaluate_terms(batch, compiled, track=track)
        values, weighted = [term.value for term in terms if term.value is not None], []
        for extra in added:
            weighted.append(self._weigh(extra, samples, track=track))
            values.append(weighted[-1].value)
        if not values:
            return None
        total = sum(values[1:], values[0])
        self.sums.samples += samples if track else 0
        if track and len(values) > 1 and total.requires_grad and not all(value.requires_grad for value in values):
            self._warn_of_missing_gradients(terms, added)
        in_use = [term if own.factor_in_total else None for own, term in zip(self._terms, terms, strict=True)]
        return BatchLoss(total, in_use, weighted, samples)

    def _evaluate_terms(self, batch: SplitBatch, compiled: CompiledLosses | None, *, track: bool) -> list[BatchTerm]:
        known = compiled.results if compiled is not None and compiled.settings is self.settings else None
        terms = []
        for index, term in enumerate(self._terms):
            if term.output not in batch:
                terms.append(BatchTerm(term.loss))
                continue
            value, numerator, count = _evaluate(term.loss, batch[term.output], known[index] if known else None)
            if track:
                self.sums.current.add(term.name, numerator, count)
            terms.append(
                BatchTerm(term.loss, value if term.factor_in_total == 1 else value * term.factor_in_total, count)
            )
        for fault, message in compiled.faults if known and compiled else ():
            refuse_if(fault, message)
        return terms

    def _weigh(self, term: ExtraTerm, samples: int, *, track: bool) -> ExtraTerm:
        """Return an extra term times its weight, and add it to the sums."""
        weights = self.settings.weights
        if isinstance(weights, Mapping):
            weights = None if term.name in self._output_keys else weights.get(term.name)
        elif not self.settings.is_empty:  # they are the outputs' weights
            weights = None
        factor = 1.0 if weights is None else float(weights)
        if track:
            self.sums.add_extra(term, factor, samples)
        return term if factor == 1 else term._replace(value=term.value * factor)

    def _check_lone_extras(self, terms: list[ExtraTerm], targets: Any) -> None:
        """Refuse weights that fit no term, and a mean over samples that is likely to be one over tokens."""
        weights = self.settings.weights
        if is_sequence(weights) or (isinstance(weights, Mapping) and weights.keys() - self._extra_names):
            raise ValueError(
                f"{self.settings.weights_path}: {shown(weights)} doesn't fit the terms {sorted(self._extra_names)}. "
                "Key it by their names, and give a plain 0 for a term that a batch lacks."
            )
        if all(term.count is None for term in terms):
            message = (
                f"loss: the targets have ignored labels, but the term {terms[0].name!r} has no count, and would be "
                f"averaged over samples. Give it as `(value, (labels != {PADDING}).sum())`."
            )
            for labels in tensors_in(targets):
                if labels.dtype in (torch.int64, torch.int32, torch.int16) and not labels.is_nested:
                    refuse_if((labels == PADDING).any(), message)

    def _warn_of_missing_gradients(self, terms: list[BatchTerm], extras: list[ExtraTerm]) -> None:
        names = {term.name for term in extras if term.lacks_gradient}
        for own, (_, value, _) in zip(self._terms, terms, strict=True):
            if value is not None and own.factor_in_total and not value.requires_grad:
                names.add(own.name)
        for name in sorted(names - self._without_gradient):
            self._without_gradient.add(name)
            warn_of_missing_gradient(name, "loss")

    def has_targets(self) -> dict[str, bool]:
        """Return for each term whether this rank's sums hold a batch in which its output had a target."""
        scored = {*self.sums.current.pairs, *(name for _, name, _ in self.sums.earlier.pairs)}
        return {term.name: term.name in scored for term in self._terms}

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums, and what the first batch showed, as tensors and builtins."""
        if self._plan is None:
            return self.sums.state_dict()
        class_dims = {term.name: term.loss.format.class_dim for term in self._terms}
        kinds = {term.name: term.loss.format.multiclass for term in self._terms}
        found = {"form": self._plan.structure.form, "class_dims": class_dims, "multiclass": kinds}
        return {**self.sums.state_dict(), **found, "extras": sorted(self._extra_names)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if "form" in state and not self.settings.is_empty:
            self._extra_names.update(state.get("extras", ()))
            self._match(state["form"])
            for term in self._terms:
                dim, kind = (state.get(key, {}).get(term.name) for key in ("class_dims", "multiclass"))
                term.loss.format.inherit(OutputFormat("loss", class_dim=dim, multiclass=kind))
        factors = self.sums.factors
        self.sums.load_state_dict(state)
        self.sums.set_factors(factors)  # the weights may have been set anew since the save


def _device_of(outputs: Any) -> torch.device | None:
    return next((tensor.device for tensor in tensors_in(outputs)), None)


def _evaluate(loss: Loss, batch: OutputBatch, from_graph: LossResult | None) -> LossResult:
    # A graph knows no earlier batch, and so takes a single class for a yes/no task.
    if from_graph is None or (loss.format.multiclass and 1 in batch.outputs.shape[1:]):
        return loss.evaluate(*batch)
    if not loss.has_run:  # the checks of a first batch read its values, which a graph can't
        with no_grad():
            loss.evaluate(*batch)
    return from_graph
