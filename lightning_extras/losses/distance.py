"""The losses that compare an output with a target of the same shape."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_extras.config.values import integer, number
from lightning_extras.losses.base import Loss, UnreducedLoss
from lightning_extras.outputs.checks import refuse_if
from lightning_extras.outputs.format import EPSILON
from lightning_extras.outputs.shapes import align, and_mask, broadcast_to, mismatch

Formula = Callable[[Tensor, Tensor], Tensor]


class Elementwise(Loss):
    """The mean of a formula over all elements."""

    averages_last_axis = True

    def __init__(self, formula: Formula) -> None:
        super().__init__()
        self.formula = formula

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        outputs, targets = align(outputs, targets, self.format.config_path)
        mask = self.format.mask_ignored(targets, mask)
        targets = targets.to(outputs.dtype)
        if mask is not None:  # a NaN where the mask is off must reach no gradient
            mask = broadcast_to(mask, outputs.shape)
            outputs, targets = outputs.where(mask, 0.5), targets.where(mask, 1)
        return UnreducedLoss(self.formula(outputs, targets), mask)


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets, reduction="none")


def absolute_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).abs()


def percentage_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return 100 * (outputs - targets).abs() / targets.abs().clamp(min=EPSILON)


def squared_log_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs.clamp(min=EPSILON).log1p() - targets.clamp(min=EPSILON).log1p()).square()


def log_cosh(outputs: Tensor, targets: Tensor) -> Tensor:
    distance = (outputs - targets).abs()
    return distance + F.softplus(-2 * distance) - math.log(2)


def hinge(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the hinge loss. The negative class may be written as -1 or as 0."""
    return (1 - outputs * targets.where(targets != 0, -1)).relu()


def squared_hinge(outputs: Tensor, targets: Tensor) -> Tensor:
    return hinge(outputs, targets).square()


def huber(delta: float = 1.0) -> Elementwise:
    return Elementwise(functools.partial(F.huber_loss, reduction="none", delta=number(delta, "delta", minimum=EPSILON)))


class Poisson(Elementwise):
    """The Poisson loss of a rate."""

    def __init__(self) -> None:
        super().__init__(functools.partial(F.poisson_nll_loss, log_input=False, eps=EPSILON, reduction="none"))

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        result = super().unreduced(outputs, targets, mask)
        fix = "End the model with softplus, or use poisson_nll, which takes their logarithms."
        message = f"{self.format.config_path}: poisson takes rates, but some outputs are negative. {fix}"
        refuse_if((result.values.isnan() & (outputs.reshape(result.values.shape) < 0)).any(), message)
        return result


class Quantile(Elementwise):
    """The pinball loss. With a list of quantiles, the outputs have one more axis, last, with a column for each."""

    def __init__(self, quantile: float | Sequence[float] = 0.5) -> None:
        listed = quantile if isinstance(quantile, list | tuple) and quantile else [quantile]
        quantiles = [number(item, "quantile", minimum=0, maximum=1) for item in listed]
        super().__init__(functools.partial(pinball, quantiles=quantiles))
        self.columns = len(quantiles)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        if self.columns > 1:
            positions = outputs.shape[:-1]
            if outputs.shape[-1:] != (self.columns,) or targets.shape not in (positions, (*positions, 1)):
                fix = f"For {self.columns} quantiles, give the outputs one more axis, last, of that size."
                raise mismatch(outputs.shape, targets.shape, self.format.config_path, fix)
            targets = targets.reshape(*positions, 1).expand(outputs.shape)
        return super().unreduced(outputs, targets, mask)


def pinball(outputs: Tensor, targets: Tensor, quantiles: Sequence[float]) -> Tensor:
    errors = targets - outputs
    if len(quantiles) == 1:
        return quantiles[0] * errors + (-errors).relu()
    scaled = [quantile * column for quantile, column in zip(quantiles, errors.unbind(-1), strict=True)]
    return torch.stack(scaled, -1) + (-errors).relu()


class CosineSimilarity(Loss):
    """Minus the cosine between the vectors along `axis`."""

    sign = -1

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = integer(axis, "axis")

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        outputs, targets = align(outputs, targets.to(outputs.dtype), self.format.config_path)
        if outputs.ndim == 1:  # N samples of one value, not one vector that spans the batch
            outputs, targets = outputs[:, None], targets[:, None]
        outputs, targets = outputs.movedim(self.axis, -1), targets.movedim(self.axis, -1)
        if self.format.ignore_index is not None:
            mask = and_mask((targets != self.format.ignore_index).all(-1), mask)
        if mask is not None:
            vector_mask = broadcast_to(mask, outputs.shape[:-1]).unsqueeze(-1)
            outputs, targets = outputs.where(vector_mask, 1), targets.where(vector_mask, 1)
        products = F.normalize(outputs, dim=-1, eps=EPSILON) * F.normalize(targets, dim=-1, eps=EPSILON)
        return UnreducedLoss(self.sign * products.sum(-1), mask)


class Cosine(CosineSimilarity):
    """The cosine itself, which is what the metric of that name reports."""

    sign = 1
