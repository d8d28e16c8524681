"""Adapters that let torch's losses, and any module or function, take sample weights and masks."""

import copy
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras.losses.base import Loss, LossResult, UnreducedLoss
from lightning_extras.losses.classification import CategoricalCrossentropy, NegativeLogLikelihood
from lightning_extras.losses.distance import Elementwise
from lightning_extras.outputs.shapes import broadcast_to, expand_mask, is_column_of, upcast


def adapt(function: Any) -> Loss:
    """Return `function` as a `Loss`. A subclass of a torch loss may compute anything, so it is taken as it is."""
    kind = type(function)
    loss: Loss
    if kind is nn.CrossEntropyLoss or kind is nn.NLLLoss:
        loss_class = NegativeLogLikelihood if kind is nn.NLLLoss else CategoricalCrossentropy
        loss = loss_class(function.weight, getattr(function, "label_smoothing", 0.0))
        loss.format.class_dim, loss.reduction = 1, function.reduction
    elif kind in _WRAPPERS:
        unreduced = copy.deepcopy(function)
        unreduced.reduction = "none"
        loss = _WRAPPERS[kind](unreduced)
        loss.averages_last_axis, loss.reduction = False, function.reduction
    else:
        loss = Function(function)
    if isinstance(function, nn.BCELoss | nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss):
        loss.format.configure({"from_logits": not isinstance(function, nn.BCELoss), "multilabel": True})
    elif isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss):
        loss.format.configure({"from_logits": True, "multilabel": False, "ignore_index": function.ignore_index})
    return loss


class _TorchBinary(Elementwise):
    """`BCELoss` or `BCEWithLogitsLoss`, with the checks of the first batch."""

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.format.binary(outputs, targets, mask).fill_masked()
        with torch.autocast(outputs.device.type, enabled=False):  # BCELoss refuses to run under CUDA's autocast
            return UnreducedLoss(self.formula(batch.scores, batch.targets), batch.mask)


class Function(Loss):
    """Any `function(outputs, targets)` that returns the batch's mean, or a loss for each sample or position.

    Its `from_logits` and `class_dim` don't change the loss. The output's metrics inherit them.
    """

    extra_options = (*Loss.extra_options, "from_logits", "class_dim", "multilabel")

    def __init__(self, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.has_parameters = self._owns_parameters()
        self.gives_mean = False

    def cast_outputs(self, outputs: Tensor) -> Tensor:
        return outputs if self.has_parameters or not outputs.is_floating_point() else upcast(outputs)

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        if is_column_of(outputs.shape, targets.shape):
            targets = targets.reshape(outputs.shape)
        mask = self.format.mask_ignored(targets, mask)
        needs_float_targets = type(self.function) is nn.MultiLabelSoftMarginLoss
        if needs_float_targets or outputs.is_floating_point() == targets.is_floating_point():
            targets = targets.to(outputs.dtype)
        if self.gives_mean:
            return self._mean(outputs, targets, weight, mask)
        values = self._call(*self._fill_masked(outputs, targets, mask))
        if values.ndim == 0:
            self.gives_mean = True
            return self._mean(outputs, targets, weight, mask, values if mask is None else None)
        if values.shape[:1] != (outputs.shape[:1] or (1,)):
            raise self.format.error(
                f"{self.name} returned shape {tuple(values.shape)} for outputs of shape "
                f"{tuple(outputs.shape)}. Return one number, or one for each sample or position."
            )
        if mask is not None and mask.shape == targets.shape and mask.ndim > values.ndim:
            mask = mask.flatten(values.ndim).all(-1)  # a value counts only if all of its targets do
        return self.reduce(UnreducedLoss(values, mask), weight)

    def _fill_masked(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if mask is None:
            return outputs, targets
        mask = broadcast_to(mask, targets.shape)
        if outputs.shape == targets.shape and outputs.is_floating_point():
            outputs = outputs.where(mask, 0.5)
        return outputs, targets.masked_fill(~mask, 0)

    def _mean(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None, value: Tensor | None = None
    ) -> LossResult:
        """Handle a function that returns one number. `value` is that number, if it is known already."""
        if weight is not None or self.reduction in ("sum", "none"):
            wanted = "take sample weights" if weight is not None else f"have the reduction {self.reduction!r}"
            raise self.format.error(
                f"{self.name} returns one number for the batch, so it can't {wanted}. "
                "Make it return one for each sample (reduction='none')."
            )
        count = targets.numel()  # not samples, so that batches with and without masked positions weigh alike
        if mask is not None:
            count = int(expand_mask(mask, targets.shape).sum())
            if count == 0:
                zero = outputs.ravel()[:0].sum()  # it is part of the graph, and never NaN
                return LossResult(zero, zero, 0)
            if count < targets.numel():
                outputs, targets = self.format.drop_masked(outputs, targets, mask)
        value = self._call(outputs, targets) if value is None else value
        return LossResult(value, value * count, count)

    def _call(self, outputs: Tensor, targets: Tensor) -> Tensor:
        result = self.function(outputs, targets)
        if isinstance(self.function, nn.AdaptiveLogSoftmaxWithLoss):
            result = -result.output
        if isinstance(result, numbers.Real):
            result = torch.tensor(float(result), device=outputs.device)
        if not isinstance(result, Tensor):
            raise self.format.error(f"{self.name} returned a {type(result).__name__}. Return a tensor.")
        return upcast(result)


# The class that wraps each of these torch losses, after its reduction is turned off.
_WRAPPERS: dict[type[nn.Module], Callable[[Any], Loss]] = {
    **dict.fromkeys([nn.L1Loss, nn.MSELoss, nn.SmoothL1Loss, nn.HuberLoss], Elementwise),
    **dict.fromkeys([nn.HingeEmbeddingLoss, nn.KLDivLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss], Elementwise),
    **dict.fromkeys([nn.BCELoss, nn.BCEWithLogitsLoss], _TorchBinary),
    **dict.fromkeys([nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss, nn.MultiMarginLoss], Function),
}
TORCH_LOSSES = [*_WRAPPERS, nn.CrossEntropyLoss, nn.NLLLoss, nn.AdaptiveLogSoftmaxWithLoss]
if hasattr(nn, "LinearCrossEntropyLoss"):  # older releases of torch lack it
    TORCH_LOSSES.append(nn.LinearCrossEntropyLoss)
