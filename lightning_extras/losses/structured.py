"""Keras' losses that look at many positions at once: overlap, sequence alignment and pairs of samples."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_extras.config.values import flag, integer, number
from lightning_extras.losses.base import Loss, LossResult, UnreducedLoss, safe_mean
from lightning_extras.outputs.checks import is_outside, refuse_if
from lightning_extras.outputs.format import EPSILON, OutputFormat
from lightning_extras.outputs.shapes import align, and_mask, broadcast_to, expand_mask, mismatch, shapes_match


class Tversky(Loss):
    """One minus the overlap, in which false positives cost `alpha` and false negatives `beta`.

    The overlap is taken over `axis`, or over the whole batch. The latter is a ratio of sums, and so adds up exactly
    over an epoch. Each batch adds `smooth` to that ratio's numerator and denominator.
    """

    extra_options = (*Loss.extra_options, "from_logits", "class_dim", "multilabel")
    default_format = OutputFormat("loss", has_classes=True)
    epsilon = EPSILON

    @property
    def spans_batch(self) -> bool:  # type: ignore[override]
        return not self.axes or 0 in self.axes

    def __init__(
        self, alpha: float = 0.5, beta: float = 0.5, axis: int | Sequence[int] | None = None, *, smooth: float = 0.0
    ) -> None:
        super().__init__()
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
        hits = probs * target
        parts = [part if factors is None else part * factors for part in (hits, probs - hits, target - hits)]
        tp, fp, fn = (part.sum(axes) for part in parts)
        present = None if mask is None else mask.expand(probs.shape).any(axes)
        counts = 1 if present is None else present.to(tp.dtype)
        cost = self.alpha * fp + self.beta * fn + self.epsilon * counts
        if self.smooth:
            tp = tp + self.smooth * counts
        result = safe_mean(cost, cost + tp)
        return self.reduce(UnreducedLoss(result.value, present), weight_after) if tp.ndim else result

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

    def __init__(self, axis: int | Sequence[int] | None = None, *, smooth: float = 0.0) -> None:
        super().__init__(axis=axis, smooth=smooth)
        self.smooth /= 2  # Tversky's ratio has half of this numerator and denominator


class Jaccard(Tversky):
    """One minus `(|A and B| + smooth) / (|A or B| + smooth)`."""

    def __init__(self, axis: int | Sequence[int] | None = None, *, smooth: float = 0.0) -> None:
        super().__init__(1.0, 1.0, axis, smooth=smooth)


class CTC(Loss):
    """The CTC loss of `(N, T, C)` logits. Class 0 is the blank. The `(N, S)` labels are padded with 0 or -100.

    With `zero_infinity`, a sample that has too few frames for its labels costs 0, and not infinity.
    """

    extra_options = ("scale", "reduction")
    can_compile = False

    def __init__(self, *, zero_infinity: bool = False) -> None:
        super().__init__()
        self.zero_infinity = flag(zero_infinity, "zero_infinity")

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        if outputs.ndim != 3 or targets.ndim != 2 or len(outputs) != len(targets):
            raise mismatch(outputs.shape, targets.shape, self.format.config_path, "ctc takes (N, T, C) and (N, S).")
        frames = torch.full((len(outputs),), outputs.shape[1], device=outputs.device)
        lengths = (targets > 0).sum(-1)
        if mask is not None:  # it marks samples, or the frames that come before the padding
            mask = expand_mask(mask, outputs.shape[:2])
            outputs, frames, mask = outputs.where(mask.unsqueeze(-1), 0), mask.sum(-1), mask.any(-1)
            lengths = lengths * mask
        logs = outputs.log_softmax(-1).transpose(0, 1)
        labels = targets.long().clamp(min=0)
        counted = None if mask is None else mask[:, None]
        problem = f"a label is above {outputs.shape[-1] - 1}, the last class. Give the model a column for each."
        refuse_if(is_outside(labels, counted, 0, outputs.shape[-1] - 1), f"{self.format.config_path}: {problem}")
        values = F.ctc_loss(logs, labels, frames, lengths, reduction="none", zero_infinity=self.zero_infinity)
        return UnreducedLoss(values, mask)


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
