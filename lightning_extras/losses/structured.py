"""Keras' losses that look at many positions at once: overlap, sequence alignment and pairs of samples."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_extras.config.errors import shown
from lightning_extras.config.values import flag, integer, number
from lightning_extras.losses.base import Loss, LossResult, UnreducedLoss, as_class_weights, safe_mean
from lightning_extras.outputs.checks import is_outside, refuse_if
from lightning_extras.outputs.format import EPSILON, OutputFormat
from lightning_extras.outputs.shapes import (
    TensorLike,
    align,
    and_mask,
    broadcast_to,
    expand_mask,
    mismatch,
    shapes_match,
)


class Tversky(Loss):
    """One minus the overlap, in which false positives cost `alpha` and false negatives `beta`.

    The overlap is taken over `axis`, or over the whole batch. The latter is a ratio of sums, and so adds up exactly
    over an epoch. Each batch adds `smooth` to that ratio's numerator and denominator.

    A class's `weight` multiplies its counts if the overlap is taken over the classes, and else its share of the mean.
    Without `include_background`, class 0 is left out.
    """

    extra_options = (*Loss.extra_options, "from_logits", "class_dim", "multilabel")
    default_format = OutputFormat("loss", has_classes=True)
    epsilon = EPSILON
    weight: Tensor | None

    @property
    def spans_batch(self) -> bool:  # type: ignore[override]
        return not self.axes or 0 in self.axes

    def __init__(
        self,
        alpha: float = 0.5,
        beta: float = 0.5,
        axis: int | Sequence[int] | None = None,
        *,
        smooth: float = 0.0,
        include_background: bool = True,
        weight: TensorLike = None,
    ) -> None:
        super().__init__()
        self.include_background = flag(include_background, "include_background")
        self.register_buffer("weight", as_class_weights(weight, "weight"), persistent=False)
        if self.weight is not None and (self.weight.ndim != 1 or not self.weight.any()):
            raise ValueError(f"weight: {shown(weight)} must have a number for each class, and not only zeros.")
        self.smooth = number(smooth, "smooth", minimum=0)
        self.alpha, self.beta = number(alpha, "alpha", minimum=0), number(beta, "beta", minimum=0)
        axes = axis if isinstance(axis, list | tuple) else [axis]
        self.axes = [] if axis is None else [integer(item, "axis") for item in axes]

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        if any(not -outputs.ndim <= axis < outputs.ndim for axis in self.axes):
            path = f"{self.format.config_path}.axis"
            raise ValueError(f"{path}: outputs of shape {tuple(outputs.shape)} lack {self.axes}.")
        axes = sorted({axis % outputs.ndim for axis in self.axes}) or list(range(max(outputs.ndim, 1)))
        # Samples that are summed over have no loss of their own, so their weights apply before the sum.
        weight_before, weight_after = (weight, None) if 0 in axes else (None, weight)
        probs, target, factors, mask = self._arrange(outputs, targets, weight_before, mask)
        shares = None  # of the classes, in the mean of their losses
        if not self.include_background or self.weight is not None:
            dim, by_class = self._class_weights(outputs, targets)
            probs, target, factors, mask = (self._kept_classes(one, dim) for one in (probs, target, factors, mask))
            if by_class is not None and dim in axes:
                factors = by_class if factors is None else factors * by_class
            elif by_class is not None:
                shares = (by_class / by_class.mean()).sum(axes)
        hits = probs * target
        parts = [part if factors is None else part * factors for part in (hits, probs - hits, target - hits)]
        tp, fp, fn = (part.sum(axes) for part in parts)
        present = None if mask is None else mask.expand(probs.shape).any(axes)
        counts = 1 if present is None else present.to(tp.dtype)
        cost = self.alpha * fp + self.beta * fn + self.epsilon * counts
        if self.smooth:
            tp = tp + self.smooth * counts
        result = safe_mean(cost, cost + tp)
        if not tp.ndim:
            return result
        return self.reduce(
            UnreducedLoss(result.value if shares is None else result.value * shares, present), weight_after
        )

    def _class_weights(self, outputs: Tensor, targets: Tensor) -> tuple[int, Tensor | None]:
        """Return the class axis, and the weights of the classes that count, lined up with the outputs."""
        kind, dim = self.format.layout(outputs, targets)
        if kind == "binary" or dim is None:
            raise self.format.error(
                f"include_background and weight need a class axis, but outputs of shape {tuple(outputs.shape)} have "
                "one score a position, whose overlap is the foreground's already. Leave them out."
            )
        weight, classes = self.weight, outputs.shape[dim]
        if weight is None:
            return dim, None
        kept = classes if self.include_background else classes - 1
        if len(weight) not in (classes, kept):
            path = f"{self.format.config_path}.weight"
            raise ValueError(f"{path}: has {len(weight)} numbers, but there are {classes} classes. Give one for each.")
        refuse_if(~weight[-kept:].any(), f"{self.format.config_path}.weight: counts only the background. Add a class.")
        return dim, weight[-kept:].to(outputs.dtype).view([kept if axis == dim else 1 for axis in range(outputs.ndim)])

    def _kept_classes(self, values: Any, dim: int) -> Any:
        if self.include_background or values is None or values.ndim <= dim or values.shape[dim] == 1:
            return values
        return values.narrow(dim, 1, values.shape[dim] - 1)

    def _arrange(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return the probabilities, targets, weights and mask, all lined up with the outputs."""
        is_elementwise = shapes_match(outputs, targets) and (self.format.multilabel or not self.format.from_logits)
        if is_elementwise or self.format.layout(outputs, targets)[0] == "binary":
            batch = self.format.binary(outputs, targets, mask).fill_masked()
        else:
            batch = self.format.classify(outputs, targets, mask).fill_masked()
        weight = None if weight is None else broadcast_to(weight, batch.positions, "sample_weight")
        if batch.mask is not None:
            weight = batch.mask if weight is None else weight.where(batch.mask, 0)
        probs, target, dim = self.format.probabilities(batch), batch.one_hot(), batch.dim
        if dim is None:
            return probs, target, weight, batch.mask
        weight, mask = (None if x is None else x.expand(batch.positions).unsqueeze(dim) for x in (weight, batch.mask))
        return probs.movedim(-1, dim), target.movedim(-1, dim), weight, mask


class Dice(Tversky):
    """One minus `(2 * |A and B| + smooth) / (|A| + |B| + smooth)`."""

    epsilon = EPSILON / 2

    def __init__(
        self,
        axis: int | Sequence[int] | None = None,
        *,
        smooth: float = 0.0,
        include_background: bool = True,
        weight: TensorLike = None,
    ) -> None:
        super().__init__(axis=axis, smooth=smooth, include_background=include_background, weight=weight)
        self.smooth /= 2  # Tversky's ratio has half of this numerator and denominator


class Jaccard(Tversky):
    """One minus `(|A and B| + smooth) / (|A or B| + smooth)`."""

    def __init__(
        self,
        axis: int | Sequence[int] | None = None,
        *,
        smooth: float = 0.0,
        include_background: bool = True,
        weight: TensorLike = None,
    ) -> None:
        super().__init__(1.0, 1.0, axis, smooth=smooth, include_background=include_background, weight=weight)


class CTC(Loss):
    """The CTC loss of `(N, T, C)` logits. The `(N, S)` labels end in padding: the blank, or the ignored label.

    A negative `blank` counts from the last class. The mask marks the frames that come before a sample's padding.
    With `zero_infinity`, a sample that has too few frames for its labels costs 0, and not infinity.
    """

    extra_options = ("scale", "reduction", "ignore_index")
    can_compile = False

    def __init__(self, *, blank: int = 0, zero_infinity: bool = False) -> None:
        super().__init__()
        self.blank = integer(blank, "blank")
        self.zero_infinity = flag(zero_infinity, "zero_infinity")

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        if outputs.ndim != 3 or targets.ndim != 2 or len(outputs) != len(targets):
            raise mismatch(outputs.shape, targets.shape, self.format.config_path, "ctc takes (N, T, C) and (N, S).")
        frames = torch.full((len(outputs),), outputs.shape[1], device=outputs.device)
        path, classes, labels = self.format.config_path, outputs.shape[-1], targets.long()
        if not -classes <= self.blank < classes:
            raise ValueError(f"{path}.blank: is {self.blank}, but there are {classes} classes. For the last, write -1.")
        blank = self.blank % classes
        is_label = (labels >= 0) & (labels != blank) & (labels != self.format.ignored)
        if mask is not None:  # it marks samples, or frames
            mask = expand_mask(mask, outputs.shape[:2])
            refuse_if(_has_gap(mask), f"{path}: the mask leaves out a frame before one that counts. Pad at the end.")
            outputs, frames, mask = outputs.where(mask.unsqueeze(-1), 0), mask.sum(-1), mask.any(-1)
            is_label &= mask[:, None]
        problem = f"a label follows padding or the blank, which is class {blank}. Set `blank`, or pad at the end."
        refuse_if(_has_gap(is_label), f"{path}: {problem}")
        problem = f"a label is above {classes - 1}, the last class. Give the model a column for each."
        refuse_if(is_outside(labels, is_label, 0, classes - 1), f"{path}: {problem}")
        logs, labels = outputs.log_softmax(-1).transpose(0, 1), labels.clamp(0, classes - 1)
        values = F.ctc_loss(logs, labels, frames, is_label.sum(-1), blank, "none", self.zero_infinity)
        return UnreducedLoss(values, mask)


def _has_gap(mask: Tensor) -> Tensor:
    return (mask[:, 1:] & ~mask[:, :-1]).any()


class Circle(Loss):
    """The circle loss of `(N, D)` unit-length embeddings and their labels, over the pairs within a batch."""

    spans_batch = True

    def __init__(self, gamma: float = 80.0, margin: float = 0.4, remove_diagonal: bool = True) -> None:
        super().__init__()
        self.gamma, self.margin = number(gamma, "gamma", minimum=0), number(margin, "margin")
        self.remove_diagonal = flag(remove_diagonal, "remove_diagonal")

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        if outputs.ndim != 2:
            raise mismatch(outputs.shape, targets.shape, self.format.config_path, "circle takes (N, D) and (N,).")
        labels = align(outputs[:, 0], targets, self.format.config_path)[1]
        positives = labels[:, None] == labels
        negatives = ~positives
        if self.remove_diagonal:
            positives.fill_diagonal_(False)
        mask = self.format.mask_ignored(labels, mask)
        if mask is not None:
            mask = expand_mask(mask, labels.shape)
            outputs, positives, negatives = outputs.where(mask[:, None], 0), positives & mask, negatives & mask
        with torch.autocast(outputs.device.type, enabled=False):  # gamma magnifies the rounding of the product
            distance = (1 - outputs @ outputs.T).relu()
        pull = self.gamma * (distance + self.margin).relu() * (distance - self.margin)
        push = self.gamma * (1 + self.margin - distance).relu() * (1 - self.margin - distance)
        # The filler is finite, since a row of -inf has no gradient. A sample that lacks either kind of pair costs 0.
        values = F.softplus(pull.where(positives, -1e30).logsumexp(1) + push.where(negatives, -1e30).logsumexp(1))
        return UnreducedLoss(values, and_mask((values > 0) | values.isnan(), mask))
