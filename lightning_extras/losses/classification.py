"""The cross-entropies, and the other losses that score classes position by position."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_extras.config.values import flag, number
from lightning_extras.losses.base import Loss, LossResult, UnreducedLoss, as_factors, ratio
from lightning_extras.outputs.format import EPSILON, Classified


class _OverClasses(Loss):
    """A loss on a row of class scores, against labels or one-hot rows."""

    common = (*Loss.common, "from_logits", "class_dim")
    takes_binary = False
    ranks_only = False

    def __init__(self, *, from_logits: bool | None) -> None:
        super().__init__(from_logits=from_logits, multilabel=False, has_classes=True)

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Classified:
        if not self.takes_binary and self.format.layout(outputs, targets)[0] == "binary":
            raise ValueError(
                f"{self.format.config_path}: {self.name} takes a score for each class, but outputs of shape "
                f"{tuple(outputs.shape)} have one for each target. Use bce_with_logits or binary_crossentropy."
            )
        return self.format.classify(outputs, targets, mask, ranks_only=self.ranks_only)

    def log_probabilities(self, batch: Classified) -> Tensor:
        if self.format.from_logits:
            return batch.scores.log_softmax(-1)
        probs = batch.scores / batch.scores.sum(-1, keepdim=True).clamp(min=EPSILON)
        return probs.clamp(EPSILON, 1 - EPSILON).log()

    def for_each_class(self, factors: Tensor, batch: Classified, option: str) -> Tensor:
        classes = 2 if batch.kind == "binary" else batch.scores.shape[-1]
        if factors.shape != (classes,):
            raise ValueError(
                f"{self.format.config_path}.{option}: has shape {tuple(factors.shape)}, but the outputs have "
                f"{classes} classes. Give one number for each class."
            )
        return factors.to(batch.scores.dtype)


def _expectation(costs: Tensor, batch: Classified, smoothing: float) -> Tensor:
    """Return the cost of the true class, or the mean cost under a row of targets."""
    if batch.kind == "labels":
        values = costs.gather(-1, batch.targets.unsqueeze(-1)).squeeze(-1)
    else:  # a class that is ruled out by a logit of -inf costs nothing where it isn't the target
        values = (costs.where(batch.targets != 0, 0) * batch.targets).sum(-1)
    return values * (1 - smoothing) + costs.mean(-1) * smoothing if smoothing else values


def _binary_costs(scores: Tensor, from_logits: bool | None) -> tuple[Tensor, Tensor]:
    """Return minus the log-probability of yes, and of no."""
    if from_logits:
        return -F.logsigmoid(scores), -F.logsigmoid(-scores)
    scores = scores.clamp(EPSILON, 1 - EPSILON)
    return -scores.log(), -(1 - scores).log()


def _smooth(target: Tensor, smoothing: float) -> Tensor:
    return target * (1 - smoothing) + smoothing / 2 if smoothing else target


def _smoothing(value: float) -> float:
    return number(value, "label_smoothing", minimum=0, maximum=1)


class CategoricalCrossentropy(_OverClasses):
    """`F.cross_entropy`: labels are averaged by their class weights, one-hot rows by their count."""

    weight: Tensor | None

    def __init__(self, weight: Any = None, label_smoothing: float = 0.0) -> None:
        super().__init__(from_logits=True)
        self.label_smoothing = _smoothing(label_smoothing)
        self.register_buffer("weight", as_factors(weight, "weight"), persistent=False)

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        batch = self.classify(outputs, targets, mask)
        usual = weight is None and mask is None and self.weight is None and self.reduction == "mean"
        if not (usual and batch.kind == "labels" and batch.mask is not None and self.format.from_logits):
            return self.reduce(self.costs(batch.fill_masked()), weight)
        scores, labels = (
            (outputs, batch.targets) if batch.dim == 1 else (batch.scores.flatten(0, -2), batch.targets.ravel())
        )
        total = self.summed(scores, labels)
        return ratio(total, batch.mask.sum())

    def summed(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The usual case, in one of torch's kernels."""
        ignored, smoothing = self.format.ignored, self.label_smoothing
        if scores.ndim > 2:  # the kernel that sums over a map is not deterministic on CUDA
            return F.cross_entropy(
                scores, labels, ignore_index=ignored, reduction="none", label_smoothing=smoothing
            ).sum()
        return F.cross_entropy(scores, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing)

    def costs(self, batch: Classified) -> UnreducedLoss:
        weight = None if self.weight is None else self.for_each_class(self.weight, batch, "weight")
        if batch.kind == "binary":
            yes, no = _binary_costs(batch.scores, self.format.from_logits)
            target = _smooth(batch.targets, self.label_smoothing)
            if weight is None:
                return UnreducedLoss(target * yes + (1 - target) * no, batch.mask)
            counts = weight[1] * batch.targets + weight[0] * (1 - batch.targets)
            return UnreducedLoss(weight[1] * target * yes + weight[0] * (1 - target) * no, batch.mask, counts)
        costs = -self.log_probabilities(batch)
        if weight is None:
            return UnreducedLoss(_expectation(costs, batch, self.label_smoothing), batch.mask)
        values = _expectation(costs * weight, batch, self.label_smoothing)
        return UnreducedLoss(values, batch.mask, weight[batch.targets] if batch.kind == "labels" else None)


class CrossEntropy(CategoricalCrossentropy):
    """Binary, sparse or one-hot cross-entropy, by shape."""

    takes_binary = True


class NegativeLogLikelihood(CategoricalCrossentropy):
    """`F.nll_loss`. To metrics its outputs are logits, since softmax turns log-probabilities into probabilities."""

    def log_probabilities(self, batch: Classified) -> Tensor:
        return batch.scores if self.format.from_logits else super().log_probabilities(batch)

    def summed(self, scores: Tensor, labels: Tensor) -> Tensor:
        return F.nll_loss(scores, labels, ignore_index=self.format.ignored, reduction="none").sum()


class CategoricalFocal(_OverClasses):
    """Cross-entropy times `alpha * (1 - p) ** gamma`; `alpha` is one number, or one for each class."""

    alpha: Tensor

    def __init__(self, alpha: Any = 0.25, gamma: float = 2.0, label_smoothing: float = 0.0) -> None:
        super().__init__(from_logits=True)
        self.gamma, self.label_smoothing = number(gamma, "gamma", minimum=0), _smoothing(label_smoothing)
        self.register_buffer("alpha", as_factors(alpha, "alpha"), persistent=False)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.classify(outputs, targets, mask).fill_masked()
        alpha = self.for_each_class(self.alpha, batch, "alpha") if self.alpha.ndim else self.alpha
        logs = self.log_probabilities(batch)
        error = (1 - logs.exp()).clamp(min=EPSILON)  # a power under 1 has no gradient at 0
        return UnreducedLoss(_expectation(-alpha * error**self.gamma * logs, batch, self.label_smoothing), batch.mask)


class GeneralizedCrossEntropy(_OverClasses):
    """`(1 - p ** q) / q` of the true class's probability."""

    def __init__(self, q: float = 0.5) -> None:
        super().__init__(from_logits=None)
        self.q = number(q, "q", minimum=EPSILON, maximum=1)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.classify(outputs, targets, mask).fill_masked()
        true_prob = _expectation(self.format.probabilities(batch), batch, 0)
        return UnreducedLoss((1 - true_prob.clamp(min=1e-20) ** self.q) / self.q, batch.mask)


class KLDivergence(_OverClasses):
    """The divergence of the output's distribution from the target's, summed over the classes."""

    def __init__(self) -> None:
        super().__init__(from_logits=None)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.classify(outputs, targets, mask).fill_masked()
        logs = batch.scores.log_softmax(-1) if self.format.from_logits else batch.scores.clamp(EPSILON, 1).log()
        rows = batch.one_hot().clamp(EPSILON, 1)
        return UnreducedLoss((rows * (rows.log() - logs)).sum(-1), batch.mask)


class CategoricalHinge(_OverClasses):
    """How far the true class falls short of leading the others, and zero, by 1."""

    common = (*Loss.common, "class_dim")
    ranks_only = True

    def __init__(self) -> None:
        super().__init__(from_logits=None)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.classify(outputs, targets, mask).fill_masked()
        rows = batch.one_hot()
        rival = (batch.scores * (1 - rows)).amax(-1)
        return UnreducedLoss((1 + rival - (batch.scores * rows).sum(-1)).relu(), batch.mask)


class BinaryCrossentropy(Loss):
    """Cross-entropy of each score against a yes/no target. `weight` and `pos_weight` are torch's."""

    common = (*Loss.common, "from_logits")
    averages_last_axis = True
    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(self, label_smoothing: float = 0.0, weight: Any = None, pos_weight: Any = None) -> None:
        super().__init__(from_logits=False, multilabel=True, has_classes=True)
        self.label_smoothing = _smoothing(label_smoothing)
        self.register_buffer("weight", as_factors(weight, "weight"), persistent=False)
        self.register_buffer("pos_weight", as_factors(pos_weight, "pos_weight"), persistent=False)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.format.binary(outputs, targets, mask).fill_masked()
        target = _smooth(batch.targets, self.label_smoothing)
        if self.format.from_logits and self.pos_weight is None:
            values = F.binary_cross_entropy_with_logits(batch.scores, target, reduction="none")
        else:
            yes, no = _binary_costs(batch.scores, self.format.from_logits)
            values = target * self._times(yes, self.pos_weight, "pos_weight") + (1 - target) * no
        return UnreducedLoss(self._times(values, self.weight, "weight"), batch.mask)

    def _times(self, values: Tensor, factors: Tensor | None, option: str) -> Tensor:
        if factors is None:
            return values
        sizes = zip(reversed(factors.shape), reversed(values.shape[1:]), strict=False)
        if factors.numel() > 1 and (factors.ndim >= values.ndim or any(a not in (1, b) for a, b in sizes)):
            raise ValueError(
                f"{self.format.config_path}.{option}: shape {tuple(factors.shape)} doesn't fit outputs of shape "
                f"{tuple(values.shape)}. Give one number for each column; to weight the positive class use pos_weight."
            )
        return values * (factors if factors.numel() > 1 else factors.reshape(())).to(values.dtype)


class BinaryCrossentropyWithLogits(BinaryCrossentropy):
    """The same, of logits."""

    def __init__(self, label_smoothing: float = 0.0, weight: Any = None, pos_weight: Any = None) -> None:
        super().__init__(label_smoothing, weight, pos_weight)
        self.format.from_logits = True


class BinaryFocal(Loss):
    """Binary cross-entropy times `(1 - p) ** gamma`, and with `apply_class_balancing` times `alpha` or `1 - alpha`."""

    common = BinaryCrossentropy.common
    averages_last_axis = True

    def __init__(
        self, apply_class_balancing: bool = False, alpha: float = 0.25, gamma: float = 2.0, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(from_logits=False, multilabel=True, has_classes=True)
        self.balanced = flag(apply_class_balancing, "apply_class_balancing")
        self.alpha, self.gamma = number(alpha, "alpha", minimum=0, maximum=1), number(gamma, "gamma", minimum=0)
        self.label_smoothing = _smoothing(label_smoothing)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.format.binary(outputs, targets, mask).fill_masked()
        target, probs = _smooth(batch.targets, self.label_smoothing), self.format.probabilities(batch)
        yes, no = _binary_costs(batch.scores, self.format.from_logits)
        error = torch.lerp(probs, 1 - probs, target).clamp(min=EPSILON)
        values = error**self.gamma * (target * yes + (1 - target) * no)
        if self.balanced:
            values = values * (target * self.alpha + (1 - target) * (1 - self.alpha))
        return UnreducedLoss(values, batch.mask)
