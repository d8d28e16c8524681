"""Compute a batch's total loss over all outputs and extra terms, and keep the epoch's sums."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, no_grad

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import gather
from lightning_extras.config.errors import shown
from lightning_extras.losses.base import Loss, LossResult
from lightning_extras.losses.plan import CompiledLosses, LossSettings, OutputPlan, Term, plan_outputs
from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.shapes import upcast
from lightning_extras.outputs.structure import Form, OutputBatch, SplitBatch, flatten
from lightning_extras.outputs.sums import Count, Means, merge_sums, to_result_dtype

# One term's part in one logged value: (the logged name, the term's name, the name of the term's loss function).
# `(logged name, "", "")` has no sums, and counts the samples during which that name existed.
Part = tuple[str, str, str]
TOTAL: Part = ("loss", "", "")
# The keys of regularization terms among the sums. The spaces keep them apart from the name of any loss term.
UNNAMED, NAMED = " unnamed", " named "


class LossSums:
    """Keeps a numerator and a denominator for each term, and makes the logged values from them.

    A step adds unweighted sums to `current`. When the factors change, those sums are multiplied by the old factors and
    moved to `earlier`, so each batch counts with the weights that it had.
    """

    def __init__(self) -> None:
        self.factors: dict[Part, float] = {TOTAL: 1.0}
        self.reset()

    def reset(self) -> None:
        self.current, self.samples = Means(), 0
        self.earlier, self.earlier_samples = Means(), Counter[Part]()

    def set_factors(self, factors: dict[Part, float]) -> None:
        """Use these factors for the batches that follow."""
        if factors == self.factors:
            return
        sums = {term: self.current.pairs.pop(term) for _, term, _ in self.factors if term in self.current.pairs}
        for part, factor in self.factors.items():
            self.earlier_samples[part] += self.samples
            if (pair := sums.get(part[1])) is not None:
                self.earlier.add(part, pair[0] * factor, pair[1])
        self.factors, self.samples = factors, 0

    def compute(self) -> dict[str, Tensor]:
        """Return the epoch's values over all ranks. Each term is divided by its own denominator."""
        closed = LossSums()  # a copy, in which all of the terms' sums are weighted and moved to `earlier`
        closed.load_state_dict(self.state_dict())
        closed.set_factors({})
        ranks = gather(closed.state_dict())
        parts, rest = (merge_sums(rank[key] for rank in ranks) for key in ("earlier", "sums"))
        extras = {key: pair for key, pair in rest.items() if key.startswith((UNNAMED, NAMED))}
        samples = sum((Counter(rank["earlier_samples"]) for rank in ranks), Counter[Part]())
        if not parts and not extras:
            return {}
        summands: dict[str, list[Tensor]] = {"loss": []}
        for part, (total, count) in parts.items():
            name = part[0]
            if name != "loss" or count != 0:  # a term in which nothing counted is NaN, but leaves the total alone
                # Of the samples that the value covers, this fraction had the term. It is 1 unless the losses changed.
                fraction = max(samples[part], 1) / max(samples[name, "", ""], 1)
                summands.setdefault(name, []).append(total / count * fraction)
        for key, (total, count) in extras.items():
            summands["loss"].append(total / samples[TOTAL])  # a term that only some batches have is 0 in the others
            if key != UNNAMED:
                if (name := key.removeprefix(NAMED)) in summands:
                    raise ValueError(f"loss: the added term {name!r} has the name of an output's loss. Rename it.")
                summands[name] = [total / count]
        summands["loss"] = summands["loss"] or [torch.tensor(torch.nan)]
        return {name: to_result_dtype(torch.stack(values).sum()) for name, values in summands.items()}

    def names(self) -> list[str]:
        """Return the names that `compute` can give, as far as the batches so far have shown them."""
        if len(self.factors) == 1 and not self.current.pairs:
            return []
        extras = [key.removeprefix(NAMED) for key in self.current.pairs if key.startswith(NAMED)]
        return list(dict.fromkeys([*(part[0] for part in self.factors), *extras]))

    def state_dict(self) -> dict[str, Any]:
        current = {"sums": self.current.state_dict(), "samples": self.samples, "factors": self.factors}
        return {**current, "earlier": self.earlier.state_dict(), "earlier_samples": dict(self.earlier_samples)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the sums. If they come without factors, the present ones apply."""
        self.current, self.samples = Means(state["sums"]), state["samples"]
        self.factors = state["factors"] or self.factors
        self.earlier, self.earlier_samples = Means(state["earlier"]), Counter(state["earlier_samples"])


def share_of_sums(states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
    """Return a `LossTracker`'s state for a rank that takes over those of the `own` ranks among all `states`."""
    first, shares = next(filter(None, states), None), [states[rank] for rank in own if states[rank]]
    if first is None:
        return {}
    samples = sum((Counter(share["earlier_samples"]) for share in shares), Counter[Part]())
    added = {key: merge_sums(share[key] for share in shares) for key in ("sums", "earlier")}
    return {**first, **added, "samples": sum(share["samples"] for share in shares), "earlier_samples": dict(samples)}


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
    warn(
        f"{config_path}: the term {name!r} has no gradient, so it changes the logged loss and trains nothing. Look for "
        "a detach(), item() or argmax(). To only watch a value, use self.log; for a term that is off, give a plain 0."
    )


class BatchLoss(NamedTuple):
    """A batch's loss, and what it is the sum of."""

    total: Tensor
    # For each term of the settings: its value times its factor, and the count that this is a mean over, if it is one.
    # A term that has no target in this batch, or the factor 0, has None.
    terms: list[tuple[Tensor, Count | None] | None]
    extras: list[Tensor]
    samples: int


class LossTracker(Pickled):
    """The core of `LossesContainer` and `LossMixin`. It matches the settings to the outputs at the first batch."""

    def __init__(self, settings: LossSettings) -> None:
        self.sums = LossSums()
        self._terms: list[Term] = []
        self._without_gradient: set[str] = set()  # the terms that it has warned of
        self.configure(settings)

    def configure(self, settings: LossSettings) -> None:
        """Use these settings from the next batch on. The sums stay."""
        self.settings = settings
        self._plan: OutputPlan | None = None
        if settings.is_empty:
            self._terms = []
            self.sums.set_factors({TOTAL: 1.0})

    def _match(self, form: Form) -> OutputPlan:
        previous = {(term.name, term.loss.name): term.loss.format for term in self._terms}
        plan = self._plan = plan_outputs(self.settings, form, weighted=True)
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
            for logged, factor in ((of_output, in_output), (name, 1.0), ("loss", in_total)):
                factors |= {(logged, "", ""): 1.0, (logged, name, loss.name): factor}
        self.sums.set_factors(factors)
        return plan

    def split_batch(self, outputs: Any, targets: Any, weight: Any, mask: Any) -> SplitBatch:
        """Pair each output that has a loss with its part of the batch."""
        if self.settings.is_empty:  # outputs that no loss reads may have any structure
            return {}
        plan = self._plan or self._match(flatten(outputs))
        return plan.split_batch(outputs, targets, weight, mask)

    def evaluate(
        self,
        batch: SplitBatch,
        extras: ExtraLosses,
        samples: int,
        *,
        track: bool = True,
        compiled: CompiledLosses | None = None,
    ) -> BatchLoss | None:
        """Return the batch's loss. With `track`, add it to the sums, in which `samples` weights the `extras`."""
        known = compiled.results if compiled is not None and compiled.settings is self.settings else None
        total: Tensor | None = None
        terms: list[tuple[Tensor, Count | None] | None] = [None] * len(self._terms)
        without_gradient = []
        for index, term in enumerate(self._terms):
            if term.output in batch:
                value, numerator, count = _evaluate(term.loss, batch[term.output], known[index] if known else None)
                if track:
                    self.sums.current.add(term.name, numerator, count)
                value = value if term.factor_in_total == 1 else value * term.factor_in_total
                total = value if total is None else total + value
                if term.factor_in_total != 0:
                    terms[index] = value, None if term.loss.reduction == "sum" else count
                    if not value.requires_grad:
                        without_gradient.append(term.name)
        added = [] if extras is None else read_extras(extras, None if total is None else total.device, "loss")
        for name, value, lacks_gradient in added:
            if track:
                key = UNNAMED if name == "loss" else f"{NAMED}{name}"
                self.sums.current.add(key, value.detach() * samples, samples)
            total = value if total is None else total + value
            if lacks_gradient:
                without_gradient.append(name)
        if total is None:
            return None
        if track:
            self.sums.samples += samples
        if track and without_gradient and total.requires_grad:
            for name in sorted(set(without_gradient) - self._without_gradient):
                self._without_gradient.add(name)
                warn_of_missing_gradient(name, "loss")
        return BatchLoss(total, terms, [term.value for term in added], samples)

    def has_targets(self) -> dict[str, bool]:
        """Return for each term whether this rank's sums hold a batch in which its output had a target."""
        scored = {*self.sums.current.pairs, *(name for _, name, _ in self.sums.earlier.pairs)}
        return {term.name: term.name in scored for term in self._terms}

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's sums, and what the first batch showed, as tensors and builtins."""
        if self._plan is None:
            return self.sums.state_dict()
        class_dims = {term.name: term.loss.format.class_dim for term in self._terms}
        return {**self.sums.state_dict(), "form": self._plan.structure.form, "class_dims": class_dims}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if "form" in state and not self.settings.is_empty:
            self._match(state["form"])
            for term in self._terms:
                term.loss.format.inherit(OutputFormat("loss", class_dim=state["class_dims"].get(term.name)))
        factors = self.sums.factors
        self.sums.load_state_dict(state)
        self.sums.set_factors(factors)  # the weights may have been set anew since the save


def _evaluate(loss: Loss, batch: OutputBatch, from_graph: LossResult | None) -> LossResult:
    if from_graph is None:
        return loss.evaluate(*batch)
    if not loss.has_run:  # the checks of a first batch read its values, which a graph can't
        with no_grad():
            loss.evaluate(*batch)
    return from_graph
