"""What `set_loss` or a `LossesContainer` was given, and how it is matched to a model's outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_extras.config.specs import plain, read_config, read_spec
from lightning_extras.config.type_keys import explaining_spellings
from lightning_extras.config.values import number
from lightning_extras.losses.base import Loss
from lightning_extras.losses.build import make_loss
from lightning_extras.losses.function import Function
from lightning_extras.outputs.structure import Form, Node, OutputStructure, check_names, is_spec, map_specs, specs_in


class Term(NamedTuple):
    """One loss on one output. `name` is what it is logged as."""

    output: int
    loss: Loss
    name: str
    factor_in_output: float
    factor_in_total: float


@dataclass(frozen=True)
class LossSettings:
    """The checked losses and weights. They hold no running sums, so all stages share them."""

    config: Any = None
    weights: Any = None
    output_names: list[str] | None = None
    weights_path: str = "weights"  # the argument's name in error messages
    built: Any = None  # `config` with a `Loss` in place of each spec
    is_empty: bool = True
    # A clone of the loss for each output, by name. With it, the first-batch checks run once and not once a stage.
    _losses: dict[str, Loss] = field(default_factory=dict)

    @classmethod
    def read(cls, losses: Any, weights: Any, output_names: Sequence[str] | None, weights_path: str) -> LossSettings:
        """Check the user's arguments and build the losses."""
        config, weights = read_config("loss", losses, "loss"), plain(weights, weights_path)
        with explaining_spellings("loss", config, "loss"):
            built = map_specs(config, "loss", _build)
        map_specs(weights, weights_path, number)
        return cls(config, weights, check_names(output_names), weights_path, built, not specs_in(built, "loss"))

    def match(self, form: Form) -> tuple[OutputStructure, list[Term]]:
        """Return the structure of outputs that have this form, and the terms of their loss."""
        structure = OutputStructure(form, self.output_names)
        wholes: list[Node] = []

        def is_loss(value: Any, node: Node) -> bool:
            if isinstance(value, Loss) and _takes_whole(value, node):
                wholes.append(node)
            return is_spec(value, node)

        losses = structure.per_output(self.built, "loss", is_loss)
        weights = structure.per_output(map_specs(self.weights, self.weights_path, number), self.weights_path, is_spec)
        for node in wholes:
            if len({weights[index] for index in node.span}) > 1:
                names = structure.names[node.span.start : node.span.stop]
                raise ValueError(f"{self.weights_path}: differ among {names}, which share a whole loss. Give it one.")
            structure.keep_whole(node)
            for index in node.span[1:]:
                losses[index] = None
        terms = []
        for index, (output, built, weight) in enumerate(zip(structure.names, losses, weights, strict=True)):
            if built is None:
                continue
            if output not in self._losses:
                self._losses[output] = built.clone()
            prefix, loss = structure.prefix(index), self._losses[output]
            path = f"loss.{output}" if prefix else "loss"
            factor = loss.scale if weight is None else loss.scale * weight
            for label, scale, term in loss.terms():
                term.format.config_path = f"{path}.terms.{label}" if label else path
                name = f"{prefix}{label}_loss" if label else f"{prefix}loss"
                terms.append(Term(index, term, name, scale, scale * factor))
        names = [term.name for term in terms]
        if len(set(names)) < len(names):
            raise ValueError(f"loss: two of the names {names} are the same. Rename a term or an output.")
        return structure, terms


def _takes_whole(loss: Loss, node: Node) -> bool:
    """Return whether the loss takes what is under `node` as it is."""
    whole = [term.whole for _, _, term in loss.terms()]
    if any(whole) and not all(whole) and not node.is_leaf:
        raise loss.format.error(
            "some of its terms are whole and some are not, but it is given several outputs. "
            "Key it by one output, or add the whole term in extra_losses."
        )
    return all(whole)


def _build(spec: Any, config_path: str) -> Loss:
    with torch.inference_mode(False):  # its class weights must be usable in a later fit
        loss = make_loss(read_spec("loss", spec, config_path))
    if isinstance(loss, Function) and loss.format.ignore_index is None:
        loss.format.ignore_index = loss.own_ignore_index  # for the output's metrics
    if any(term.reduction == "none" for _, _, term in loss.terms()):
        raise ValueError(f"{config_path}: its reduction is 'none', but training needs one number. Use 'mean' or 'sum'.")
    return loss
