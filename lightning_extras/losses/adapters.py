"""Adapters that let torch's losses take sample weights and masks."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras.losses.base import Loss, UnreducedLoss
from lightning_extras.losses.classification import CategoricalCrossentropy, NegativeLogLikelihood
from lightning_extras.losses.distance import Elementwise
from lightning_extras.losses.function import Function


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
