"""Compute a batch's total loss over all outputs and extra terms."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, no_grad

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.nests import is_sequence, tensors_in
from lightning_extras.config.errors import shown
from lightning_extras.losses.base import Loss, LossResult
from lightning_extras.losses.epoch import SUMMED, TOTAL, LossSums
from lightning_extras.losses.function import Function
from lightning_extras.losses.plan import CompiledLosses, LossSettings, OutputPlan, Term, plan_outputs
from lightning_extras.losses.terms import ExtraLosses, ExtraTerm, read_extras, require_counts, warn_of_missing_gradient
from lightning_extras.outputs.checks import refuse_if
from lightning_extras.outputs.counting import count_samples
from lightning_extras.outputs.format import PADDING, OutputFormat
from lightning_extras.outputs.lazy import lazy_logits_in
from lightning_extras.outputs.structure import Form, OutputBatch, OutputStructure, SplitBatch, flatten
from lightning_extras.outputs.sums import Count

Result = LossResult | list[ExtraTerm]  # of one term. The list is empty if the batch has nothing for it.


class BatchTerm(NamedTuple):
    """A configured term's `value` times its factor, and the `count` that this is a mean over.

    Both are None if the batch has no target for it.
    """

    loss: Loss
    value: Tensor | None = None
    count: Count | None = None  # type: ignore[assignment]


class BatchLoss(NamedTuple):
    """A batch's loss, and what it is the sum of. `terms` has None for a term with the factor 0, or named parts."""

    total: Tensor
    terms: list[BatchTerm | None]
    extras: list[ExtraTerm]
    samples: int


class LossTracker(Pickled):
    """The core of `LossesContainer` and `LossMixin`. It matches the settings to the outputs at the first batch."""

    _whole_names: frozenset[str] = frozenset()  # the `whole` losses that have given named terms, and those names
    _is_weighted = True
    _only: Term | None = None  # the term, if there is one output with one loss and no factor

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
        self._only = None
        self._output_keys: set[str] = set()
        if settings.is_empty:
            self._terms = []
            self.sums.set_factors({TOTAL: 1.0})

    def _match(self, form: Form) -> OutputPlan:
        """Match the losses to the outputs. The weights follow once the names of all terms are known."""
        previous = {(term.name, term.loss.name): term.loss.format for term in self._terms}
        plan = self._plan = plan_outputs(self.settings, form)
        self._terms, self._is_weighted = plan.running_terms(), False
        for _, loss, name, *_ in self._terms:
            # A loss that is set again keeps its format, so that it doesn't check values and wait at every step.
            if (old := previous.get((name, loss.name))) is not None:
                loss.format.inherit(OutputFormat("loss", class_dim=old.class_dim))
                if loss.format == old:
                    loss.format = old
        return plan

    def _apply_weights(self, structure: OutputStructure) -> None:
        weights = self.settings.weights
        self._output_keys = {*structure.names, *structure.root.keyed} - self._whole_names
        if isinstance(weights, Mapping):
            weights = {key: weights[key] for key in weights if key not in self._extra_names - self._output_keys} or None
        self._terms = plan_outputs(self.settings, structure.form, weights).running_terms()
        factors = {TOTAL: 1.0}
        for output, loss, name, in_output, in_total, _ in self._terms:
            # Where two of these names are the same, as with a single output, the later factor is the right one.
            of_output = f"{structure.prefix(output)}loss"
            kind = loss.name + SUMMED * (loss.reduction == "sum")
            for logged, factor in ((of_output, in_output), (name, 1.0), ("loss", in_total)):
                factors |= {(logged, "", ""): 1.0, (logged, name, kind): factor}
        self.sums.set_factors(factors)
        self._is_weighted = True
        is_alone = structure.form is None and len(self._terms) == 1 and not self._terms[0].loss.whole
        self._only = self._terms[0] if is_alone and self._terms[0].factor_in_total == 1 else None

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
        outputs, targets, weight, mask = scored
        is_bare = extras is None and compiled is None and weight is None and mask is None
        is_plain = type(outputs) is type(targets) is Tensor and not (outputs.is_nested or targets.is_nested)
        if self._only is not None and track and is_bare and is_plain:
            return self._evaluate_only(outputs, targets, samples)
        if added := [] if extras is None else read_extras(extras, _device_of(scored.outputs), "loss"):
            self._extra_names.update(term.name for term in added)
        results: list[Result] = []
        if not self.settings.is_empty:  # outputs that no loss reads may have any structure
            plan = self._plan or self._match(flatten(scored.outputs))
            results = self._results(plan.split_batch(*scored), compiled)
            if not self._is_weighted:
                self._apply_weights(plan.structure)
        terms: list[BatchTerm | None] = []
        values: list[Tensor] = []
        sources: list[Term | None] = [None] * len(added)  # the `whole` loss that has named each of those terms
        for own, result in zip(self._terms, results, strict=True):
            factor = own.factor_in_total
            if isinstance(result, LossResult):
                if track:
                    self.sums.add(own.name, result)
                values.append(result.value if factor == 1 else result.value * factor)
                terms.append(BatchTerm(own.loss, values[-1], result.size) if factor else None)
            elif result:
                added, sources = _joined(added, result), sources + [own] * len(result)
                terms.append(None)
            else:
                terms.append(BatchTerm(own.loss) if factor else None)
        samples = samples or count_samples(scored.targets, scored.outputs)
        if samples is None:
            require_counts(added, "loss")
            samples = 1
        if added and all(isinstance(result, list) and result for result in results):
            self._check_lone_extras(added, scored.targets)
        weighted = [self._weigh(*pair, samples, track=track) for pair in zip(added, sources, strict=True)]
        values += [term.value for term in weighted]
        if not values:
            return None
        total = sum(values[1:], values[0])
        self.sums.samples += samples if track else 0
        if track and len(values) > 1 and total.requires_grad and not all(value.requires_grad for value in values):
            self._warn_of_missing_gradients(terms, weighted)
        return BatchLoss(total, terms, weighted, samples)

    def _evaluate_only(self, outputs: Tensor, targets: Tensor, samples: int | None) -> BatchLoss:
        """Do what `evaluate` does for one tensor with one loss, which is most batches."""
        assert self._only is not None
        value, _, count = result = self._only.loss.evaluate(outputs, targets, None, None)
        self.sums.add(self._only.name, result)
        samples = samples or count_samples(targets, outputs) or 1
        self.sums.samples += samples
        return BatchLoss(value, [BatchTerm(self._only.loss, value, count)], [], samples)

    def _results(self, batch: SplitBatch, compiled: CompiledLosses | None) -> list[Result]:
        """Evaluate each term, before its factor."""
        known = compiled.results if compiled is not None and compiled.settings is self.settings else None
        results: list[Result] = []
        for index, term in enumerate(self._terms):
            part = batch.get(term.output)
            if part is not None and term.loss.whole:
                results.append(self._evaluate_whole(term, part))
            elif part is not None and part.targets is not None:
                results.append(_evaluate(term.loss, part, known[index] if known else None))
            else:
                results.append([])
        for fault, message in compiled.faults if known and compiled else ():
            refuse_if(fault, message)
        return results

    def _evaluate_whole(self, term: Term, batch: OutputBatch) -> Result:
        """Named terms go on as extra terms do, with the prefix of their output."""
        result = cast(Function, term.loss).evaluate_whole(*batch)
        if isinstance(result, list) and result:
            prefix = term.name.removesuffix("loss")
            result = [named._replace(name=prefix + named.name) for named in result]
            if any(named.name == term.name for named in result):  # it may be the others' sum, or one more term
                raise term.loss.format.error(
                    "one of its terms is called 'loss', as their sum is. Drop it, or rename it."
                )
            self._whole_names |= {term.name, *(named.name for named in result)}
            self._extra_names.update(named.name for named in result)
        return result

    def _weigh(self, term: ExtraTerm, source: Term | None, samples: int, *, track: bool) -> ExtraTerm:
        """Return an extra term times its weight and the factor of its `source`, and add it to the sums."""
        weights = self.settings.weights
        if isinstance(weights, Mapping):
            weights = None if term.name in self._output_keys else weights.get(term.name)
        elif not self.settings.is_empty:  # they are the outputs' weights
            weights = None
        weight = 1.0 if weights is None else float(weights)
        factor = weight if source is None else weight * source.factor_in_total
        if track:
            self.sums.add_extra(term, factor, samples)
        if track and source is not None and self._plan is not None:
            parts = {f"{self._plan.structure.prefix(source.output)}loss": source.factor_in_output, source.name: 1.0}
            for name in sorted(parts.keys() - {"loss"}):
                self.sums.add_part(name, term, weight * parts[name], samples)
        if factor == 1:
            return term
        return term._replace(value=term.value * factor, lacks_gradient=term.lacks_gradient and factor != 0)

    def _check_lone_extras(self, terms: list[ExtraTerm], targets: Any) -> None:
        """Refuse weights that fit no term, and a mean over samples that is likely to be one over tokens."""
        weights = self.settings.weights
        misfits = is_sequence(weights) or (isinstance(weights, Mapping) and weights.keys() - self._extra_names)
        if misfits and self.settings.is_empty:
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

    def _warn_of_missing_gradients(self, terms: list[BatchTerm | None], extras: list[ExtraTerm]) -> None:
        names = {term.name for term in extras if term.lacks_gradient}
        for own, term in zip(self._terms, terms, strict=True):
            if term is not None and term.value is not None and not term.value.requires_grad:
                names.add(own.name)
        for name in sorted(names - self._without_gradient):
            self._without_gradient.add(name)
            warn_of_missing_gradient(name, "loss")

    def has_targets(self) -> dict[str, bool]:
        """Return for each term whether this rank's sums hold a batch in which its output had a target."""
        scored = {*self.sums.current.pairs, *(name for _, name, _ in self.sums.earlier.pairs), *self._whole_names}
        return {term.name: term.name in scored for term in self._terms}

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums, and what the first batch showed, as tensors and builtins."""
        if self._plan is None:
            return self.sums.state_dict()
        class_dims = {term.name: term.loss.format.class_dim for term in self._terms}
        kinds = {term.name: term.loss.format.multiclass for term in self._terms}
        found = {"form": self._plan.structure.form, "class_dims": class_dims, "multiclass": kinds}
        return {
            **self.sums.state_dict(),
            **found,
            "extras": sorted(self._extra_names),
            "wholes": sorted(self._whole_names),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if "form" in state and not self.settings.is_empty:
            self._extra_names.update(state.get("extras", ()))
            self._whole_names |= set(state.get("wholes", ()))
            self._apply_weights(self._match(state["form"]).structure)
            for term in self._terms:
                dim, kind = (state.get(key, {}).get(term.name) for key in ("class_dims", "multiclass"))
                term.loss.format.inherit(OutputFormat("loss", class_dim=dim, multiclass=kind))
        factors = self.sums.factors
        self.sums.load_state_dict(state)
        self.sums.set_factors(factors)  # the weights may have been set anew since the save


def _joined(extras: list[ExtraTerm], named: list[ExtraTerm]) -> list[ExtraTerm]:
    if twice := {term.name for term in extras}.intersection(term.name for term in named) - {"loss"}:
        raise ValueError(f"loss: two terms are called {min(twice)!r}. Rename one.")
    return extras + named


def _device_of(outputs: Any) -> torch.device | None:
    found = next(tensors_in(outputs), None)
    return next((lazy.device for lazy in lazy_logits_in(outputs)), None) if found is None else found.device


def _evaluate(loss: Loss, batch: OutputBatch, from_graph: LossResult | None) -> LossResult:
    # A graph knows no earlier batch, and so takes a single class for a yes/no task.
    if from_graph is None or (loss.format.multiclass and 1 in batch.outputs.shape[1:]):
        return loss.evaluate(*batch)
    if not loss.has_run:  # the checks of a first batch read its values, which a graph can't
        with no_grad():
            loss.evaluate(*batch)
    return from_graph
