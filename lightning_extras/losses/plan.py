"""The losses that were set, and their plan for a model's outputs, which the metrics and a compiled graph read too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras._migrate.pickles import Pickled
from lightning_extras.config.other_tools import explaining_spellings
from lightning_extras.config.specs import plain, read_config, read_spec
from lightning_extras.config.values import number
from lightning_extras.losses.base import Loss, LossResult
from lightning_extras.losses.build import make_loss
from lightning_extras.losses.function import Function
from lightning_extras.outputs.checks import collect_in_graph
from lightning_extras.outputs.lazy import lazy_logits_in
from lightning_extras.outputs.structure import (
    Form,
    Node,
    OutputBatch,
    OutputStructure,
    SplitBatch,
    check_names,
    flatten,
    is_spec,
    map_specs,
    specs_in,
)


@dataclass(frozen=True)
class LossSettings(Pickled):
    """The checked losses and weights. They hold no running sums, so all stages share them."""

    config: Any = None
    weights: Any = None
    output_names: list[str] | None = None
    weights_path: str = "weights"  # the argument's name in error messages
    built: Any = None  # `config` with a `Loss` in place of each spec
    is_empty: bool = True

    @classmethod
    def read(cls, losses: Any, weights: Any, output_names: Sequence[str] | None, weights_path: str) -> LossSettings:
        """Check the user's arguments and build the losses."""
        config, weights = read_config("loss", losses, "loss"), plain(weights, weights_path)
        with explaining_spellings("loss", config, "loss"):
            built = map_specs(config, "loss", _build)
        map_specs(weights, weights_path, number)
        return cls(config, weights, check_names(output_names), weights_path, built, not specs_in(built, "loss"))


def _build(spec: Any, config_path: str) -> Loss:
    with torch.inference_mode(False):  # its class weights must be usable in a later fit
        loss = make_loss(read_spec("loss", spec, config_path))
    if isinstance(loss, Function) and loss.format.ignore_index is None:
        loss.format.ignore_index = loss.own_ignore_index  # for the output's metrics
    if any(term.reduction == "none" for _, _, term in loss.terms()):
        raise ValueError(f"{config_path}: its reduction is 'none', but training needs one number. Use 'mean' or 'sum'.")
    return loss


class Term(NamedTuple):
    """One loss on one output. `name` is what it is logged as."""

    output: int
    loss: Loss
    name: str
    factor_in_output: float
    factor_in_total: float
    config_path: str = "loss"


class OutputPlan(NamedTuple):
    """How outputs of one form meet their targets, and which terms they have. The losses are those of the settings."""

    structure: OutputStructure
    terms: tuple[Term, ...]
    used: frozenset[int]  # the outputs that have a loss

    def split_batch(self, outputs: Any, targets: Any, weight: Any, mask: Any) -> SplitBatch:
        """Pair each output that has a loss with its part of the batch."""
        return self.structure.split_batch(outputs, targets, weight, mask, self.used)

    def running_terms(self) -> list[Term]:
        """Return the terms with each output's own copy of its loss, which keeps what its first batch has shown."""
        names = self.structure.names
        return [term._replace(loss=term.loss.copy_for(names[term.output], term.config_path)) for term in self.terms]


def plan_outputs(settings: LossSettings, form: Form, weights: Any = None) -> OutputPlan:
    """Return the plan for outputs of this form. It changes nothing, so a compiled graph can call it too.

    A graph gives no `weights`, since it would be compiled again for each new one.
    """
    structure = OutputStructure(form, settings.output_names)
    wholes: list[Node] = []

    def is_loss(value: Any, node: Node) -> bool:
        if isinstance(value, Loss) and _takes_whole(value, node):
            wholes.append(node)
        return is_spec(value, node)

    losses = structure.per_output(settings.built, "loss", is_loss)
    given = structure.per_output(weights, settings.weights_path, is_spec)
    factors = [None if weight is None else float(weight) for weight in given]
    for node in wholes:
        if len({factors[index] for index in node.span}) > 1:
            names = structure.names[node.span.start : node.span.stop]
            raise ValueError(f"{settings.weights_path}: differ among {names}, which share a whole loss. Give it one.")
        for index in node.span[1:]:
            losses[index] = None
    structure = structure.with_wholes(wholes) if wholes else structure
    terms = []
    for index, loss in enumerate(losses):
        prefix, weight = structure.prefix(index), factors[index]
        path = f"loss.{structure.names[index]}" if prefix else "loss"
        for label, scale, term in [] if loss is None else loss.terms():
            name, own_path = (f"{prefix}{label}_loss", f"{path}.terms.{label}") if label else (f"{prefix}loss", path)
            factor = loss.scale if weight is None else loss.scale * weight
            terms.append(Term(index, term, name, scale, scale * factor, own_path))
    names = [term.name for term in terms]
    if len(set(names)) < len(names):
        raise ValueError(f"loss: two of the names {names} are the same. Rename a term or an output.")
    return OutputPlan(structure, tuple(terms), frozenset([term.output for term in terms]))


def _takes_whole(loss: Loss, node: Node) -> bool:
    """Return whether the loss takes what is under `node` as it is."""
    whole = [term.whole for _, _, term in loss.terms()]
    if any(whole) and not all(whole) and not node.is_leaf:
        raise loss.format.error(
            "some of its terms are whole and some are not, but it is given several outputs. "
            "Key it by one output, or add the whole term in extra_losses."
        )
    return all(whole)


class CompiledLosses(NamedTuple):
    """The result, or None, of each term in the plan of these `settings`."""

    settings: LossSettings
    results: list[LossResult | None]
    faults: list[tuple[Tensor, str]]  # what its checks on values have found


def evaluate_in_graph(
    settings: LossSettings, outputs: Any, targets: Any, weight: Any, mask: Any
) -> CompiledLosses | None:
    """Compute the package's own losses inside the graph of `torch.compile`.

    It keeps no state, so that no later batch compiles again. The tracker adds the results to its sums outside of the
    graph, and computes there whatever is None here.
    """
    losses = [loss for _, loss in specs_in(settings.built, "loss")]
    if not losses or any(term.whole for loss in losses for _, _, term in loss.terms()):
        return None
    if lazy_logits_in(outputs) or lazy_logits_in(targets):  # a graph would unroll their chunks
        return None
    faults: list[tuple[Tensor, str]] = []
    collect_in_graph(faults)
    try:
        plan = plan_outputs(settings, flatten(outputs))
        batch = plan.split_batch(outputs, targets, weight, mask)
        return CompiledLosses(settings, [_evaluate(term.loss, batch.get(term.output)) for term in plan.terms], faults)
    except ValueError:  # the tracker raises it with its place, or knows more, such as the class axis of earlier batches
        return None
    finally:
        collect_in_graph(None)


def _evaluate(loss: Loss, batch: OutputBatch | None) -> LossResult | None:
    if batch is None or batch.targets is None or not loss.can_compile:
        return None
    if any(item.device != batch.outputs.device for item in loss.buffers()):
        return None
    return loss.evaluate(*batch)
