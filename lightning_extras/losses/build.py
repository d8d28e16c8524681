"""Losses by name."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_extras.config import registry, specs
from lightning_extras.config.errors import shown
from lightning_extras.config.specs import ResolvedSpec, is_factory, name_of, snake_case
from lightning_extras.losses import binary, classification, distance, structured
from lightning_extras.losses.base import Loss, as_class_weights
from lightning_extras.losses.function import TORCH_LOSSES, Function, adapt
from lightning_extras.outputs.shapes import TensorLike
from lightning_extras.outputs.structure import Spec

_KERAS_SPELLINGS = {"ignore_class": "ignore_index", "axis": "class_dim"}


class Sum(Loss):
    """Several losses on one output. A format option that one of them sets is inherited by the others."""

    extra_options = ("scale", "from_logits", "ignore_index", "class_dim", "multilabel", "shift")

    def __init__(self, terms: Mapping[str, Loss]) -> None:
        super().__init__()
        self.labels, self.losses = list(terms), list(terms.values())
        self.members = nn.ModuleList(self.losses)

    def configure(self, options: Mapping[str, Any]) -> None:
        super().configure(options)
        formats = [term.format for _, _, term in self.terms()]
        for output_format in formats:
            output_format.configure(options)
            self.format.inherit(output_format)
        for output_format in formats:
            output_format.inherit(self.format)

    def clone(self) -> Loss:
        cloned = Sum({label: loss.clone() for label, loss in zip(self.labels, self.losses, strict=True)})
        cloned.name, cloned.scale, cloned.format = self.name, self.scale, self.format.clone()
        return cloned

    def terms(self) -> list[tuple[str, float, Loss]]:
        return [
            (f"{label}_{inner}" if inner else label, loss.scale * factor, term)
            for label, loss in zip(self.labels, self.losses, strict=True)
            for inner, factor, term in loss.terms()
        ]

    def forward(
        self, outputs: Tensor, targets: Tensor, sample_weight: TensorLike = None, *, mask: TensorLike = None
    ) -> Tensor:
        values: list[Tensor] = [loss(outputs, targets, sample_weight, mask=mask) for loss in self.losses]
        return sum(values[1:], values[0]) * self.scale


def build_loss(spec: Spec, **options: Any) -> nn.Module:
    """Build a loss, to be called as `loss(outputs, targets, sample_weight=None, *, mask=None)`.

    Args:
        spec: A name from `lx.names("loss")`, a mapping with `name`, or a class, function or module.
        **options: The loss's options, over those in `spec`.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> loss = lx.build_loss("mse", scale=0.5)
        >>> loss(torch.tensor([[1.0], [3.0]]), torch.tensor([1.0, 1.0]))
        tensor(1.)
    """
    return make_loss(specs.read_spec("loss", spec, "loss", overrides=options))


def make_loss(spec: ResolvedSpec) -> Loss:
    """Build the loss of a resolved spec."""
    if not callable(spec.target):
        raise spec.error(f"{shown(spec.target)} can't be called. Give a name, a class, a function or a module.")
    options = dict(spec.options)
    if isinstance(spec.target, Loss):
        loss = spec.target.clone()
    elif spec.target is Sum:
        loss = Sum(_terms(options.pop("terms", None), f"{spec.config_path}.terms"))
    else:
        built = _call_factory(spec, options)
        loss = built.clone() if isinstance(built, Loss) else adapt(built)
    loss.name, loss.format.config_path = name_of(spec), spec.config_path
    for key in [key for key in options if key not in loss.extra_options]:
        if (spelling := _KERAS_SPELLINGS.get(key, key)) not in loss.extra_options or spelling in options:
            own = specs.accepted_options(spec.target) if is_factory(spec) else None
            raise specs.unknown_option(spec, key, [*(own or ()), *loss.extra_options], loss.name)
        options[spelling] = options.pop(key)
    loss.configure(options)
    return loss


def _call_factory(spec: ResolvedSpec, options: dict[str, Any]) -> Any:
    """Call the spec's factory, or bind its function, with the options that it takes. Remove those from `options`."""
    factory = is_factory(spec)
    if not factory and isinstance(spec.target, nn.Module):
        return spec.target
    accepted = specs.accepted_options(spec.target, skip=0 if factory else 2)
    if factory and spec.target.__init__ is nn.Module.__init__:  # its signature has **kwargs, but it takes none
        accepted = {}
    # `scale` is always ours, and `whole` unless the target names it. One that takes any keyword gets all the others.
    if accepted is None:
        extra = {"scale"} if "whole" in specs.named_arguments(spec.target) else {"scale", "whole"}
    else:
        extra = options.keys() - (accepted.keys() - {"scale"})
    own = {key: options.pop(key) for key in list(options) if key not in extra}
    if "from_logits" in own:  # the output's metrics need to know it too
        options["from_logits"] = own["from_logits"]
    if unknown := [key for key in options if key not in (*Function.extra_options, *_KERAS_SPELLINGS)]:
        known = [*(accepted or ()), *getattr(spec.target, "extra_options", Loss.extra_options)]
        raise specs.unknown_option(spec, unknown[0], known, name_of(spec))
    specs.check_options(replace(spec, options=own), skip=0 if factory else 2)
    if not factory:
        return functools.partial(spec.target, **own) if own else spec.target
    with spec.reporting(ValueError):
        if spec.target in TORCH_LOSSES:
            own |= {key: as_class_weights(own[key], key) for key in own.keys() & {"weight", "pos_weight"}}
            if own.get("reduction", "mean") not in ("mean", "sum", "none", "batchmean"):
                options["reduction"] = own.pop("reduction")
        built = spec.target(**own)
    if not callable(built):
        raise spec.error(f"its factory returned {shown(built)}. Return a module or a function.")
    return built


def _terms(terms: Any, config_path: str) -> dict[str, Loss]:
    if not specs.is_labelled(terms) or not terms:
        raise ValueError(
            f"{config_path}: {shown(terms)} is not a mapping of labels to losses. Write {{a: mse, b: mae}}."
        )
    return {str(key): make_loss(specs.read_spec("loss", term, f"{config_path}.{key}")) for key, term in terms.items()}


def _elementwise(formula: distance.Formula) -> registry.Factory:
    return functools.partial(distance.Elementwise, formula)


_OURS: dict[str, registry.Factory] = {
    "binary_crossentropy bce": binary.BinaryCrossentropy,
    "bce_with_logits binary_crossentropy_with_logits": binary.BinaryCrossentropyWithLogits,
    "binary_focal_crossentropy": binary.BinaryFocal,
    "categorical_crossentropy sparse_categorical_crossentropy": classification.CategoricalCrossentropy,
    "categorical_focal_crossentropy sparse_categorical_focal_crossentropy": classification.CategoricalFocal,
    "categorical_generalized_cross_entropy": classification.GeneralizedCrossEntropy,
    "categorical_hinge": classification.CategoricalHinge,
    "circle": structured.Circle,
    "cosine_similarity": distance.CosineSimilarity,
    "cross_entropy ce": classification.CrossEntropy,
    "ctc": structured.CTC,
    "dice": structured.Dice,
    "focal": classification.Focal,
    "hinge": _elementwise(distance.hinge),
    "huber": distance.huber,
    "jaccard": structured.Jaccard,
    "kl_divergence kld": classification.KLDivergence,
    "log_cosh": _elementwise(distance.log_cosh),
    "mean_absolute_error mae": _elementwise(distance.absolute_error),
    "mean_absolute_percentage_error mape": _elementwise(distance.percentage_error),
    "mean_squared_error mse": _elementwise(distance.squared_error),
    "mean_squared_logarithmic_error msle": _elementwise(distance.squared_log_error),
    "poisson": distance.Poisson,
    "quantile": distance.Quantile,
    "squared_hinge": _elementwise(distance.squared_hinge),
    "sum": Sum,
    "tversky": structured.Tversky,
}
_TORCH = {snake_case(kind.__name__): kind for kind in TORCH_LOSSES}
# A torch class also goes by its name without "Loss", unless one of ours has that name.
LOSSES: dict[str, registry.Factory] = {
    **{name.removesuffix("_loss").removesuffix("_with"): kind for name, kind in _TORCH.items()},
    **_TORCH,
    **{name: factory for spellings, factory in _OURS.items() for name in spellings.split()},
}
registry.define("loss", nn.Module, LOSSES)
