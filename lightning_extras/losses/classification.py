"""The cross-entropies, and the other losses of a row of class scores."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_extras._utils.ranks import full_tensor, is_sharded
from lightning_extras.config.errors import shown
from lightning_extras.config.values import flag, number
from lightning_extras.losses.base import Loss, LossResult, UnreducedLoss, apply_weights, as_class_weights, safe_mean
from lightning_extras.losses.binary import binary_costs, binary_focal, expected_cost, read_smoothing, smoothed
from lightning_extras.losses.large_logits import RowCosts, is_large, row_costs
from lightning_extras.losses.lazy_costs import CostFactors, lazy_costs
from lightning_extras.outputs.format import EPSILON, ClassBatch, OutputFormat
from lightning_extras.outputs.head_pass import summary_of
from lightning_extras.outputs.lazy import LazyLogits, is_lazy
from lightning_extras.outputs.shapes import TensorLike, upcast, wide_type
from lightning_extras.outputs.sharing import detached, shared

_LOGITS = OutputFormat("loss", from_logits=True, multilabel=False, has_classes=True)
_TINY = 1e-30  # stands in for a probability of zero


class _MulticlassLoss(Loss):
    """A loss on a row of class scores, against labels or one-hot rows. A subclass implements `per_position`."""

    extra_options = (*Loss.extra_options, "from_logits", "class_dim")
    default_format = OutputFormat("loss", multilabel=False, has_classes=True)
    pads_labels = True
    takes_binary = False
    any_scale = False  # whether the scores may be something other than logits or probabilities

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.classify(outputs, targets, mask).fill_masked()
        return UnreducedLoss(self.per_position(batch), batch.mask)

    def per_position(self, batch: ClassBatch) -> Tensor:
        """Return the loss of each position."""
        raise NotImplementedError

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        if not self.takes_binary:
            self.format.require_classes(outputs, targets, self.name, "bce_with_logits or binary_crossentropy")
        return self.format.classify(outputs, targets, mask, any_scale=self.any_scale)

    def log_probabilities(self, batch: ClassBatch) -> Tensor:
        if self.format.from_logits:
            return batch.scores.log_softmax(-1)
        probs = batch.scores / batch.scores.sum(-1, keepdim=True).clamp(min=EPSILON)
        return probs.clamp(EPSILON, 1 - EPSILON).log()

    def class_factors(self, factors: Tensor, batch: ClassBatch, option: str) -> Tensor:
        """Check that the option has one factor for each class, and return them in the type of the sums."""
        classes = 2 if batch.kind == "binary" else batch.scores.shape[-1]
        if factors.shape != (classes,):
            raise ValueError(
                f"{self.format.config_path}.{option}: has shape {tuple(factors.shape)}, but the outputs have "
                f"{classes} classes. Give one number for each class."
            )
        return factors.to(wide_type(batch.scores))


def _expectation(costs: Tensor, batch: ClassBatch, smoothing: float) -> Tensor:
    """Return the cost of the true class, or the mean cost under a row of targets."""
    if batch.kind == "labels":
        values = costs.gather(-1, batch.targets.unsqueeze(-1)).squeeze(-1)
    else:  # a class that is ruled out by a logit of -inf costs nothing where it isn't the target
        values = (costs.where(batch.targets != 0, 0) * batch.targets).sum(-1)
    return values * (1 - smoothing) + costs.mean(-1) * smoothing if smoothing else values


class CategoricalCrossentropy(_MulticlassLoss):
    """`F.cross_entropy`: labels are averaged by their class weights, one-hot rows by their count.

    `z_loss` is the factor of `logsumexp(logits) ** 2`, which is averaged in the same way.
    """

    default_format = _LOGITS
    weight: Tensor | None
    normalizes = True  # whether it takes the log-softmax of logits

    def __init__(self, weight: TensorLike = None, label_smoothing: float = 0.0, *, z_loss: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing, self.z_loss = read_smoothing(label_smoothing), number(z_loss, "z_loss", minimum=0)
        self.register_buffer("weight", as_class_weights(weight, "weight"), persistent=False)

    def cast_outputs(self, outputs: Tensor) -> Tensor:
        return outputs  # `reduced` converts them, unless they are large

    def takes_lazy(self, outputs: Tensor, targets: Tensor) -> bool:
        is_of_logits = self.normalizes and self.format.from_logits
        return bool(is_of_logits and self.format.layout(outputs, targets) == ("labels", outputs.ndim - 1))

    def takes_sharded(self, outputs: Tensor, targets: Tensor, weight: TensorLike) -> bool:
        """These are what torch's `loss_parallel` can compute."""
        has_options = self.label_smoothing or self.z_loss or self.weight is not None or weight is not None
        is_plain = self.normalizes and self.format.from_logits and not has_options and not self.is_metric
        is_mean = self.reduction in ("mean", "mean_with_sample_weight")
        return bool(is_plain and is_mean and self.format.layout(outputs, targets) == ("labels", outputs.ndim - 1))

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        kind, dim = self.format.layout(outputs, targets)
        if type(outputs) is not Tensor and is_lazy(outputs):
            return cast(LossResult, self.reduced_lazily(outputs, self.classify(outputs, targets, mask), weight))
        if type(outputs) is not Tensor and is_sharded(outputs):
            _, logits, labels, mask, _ = self.classify(upcast(outputs), targets, mask)
            labels = labels if mask is None else labels.where(mask, self.format.ignored)
            total = full_tensor(self.fused_sum(logits.flatten(0, -2), labels.ravel()))
            return safe_mean(total, (labels != self.format.ignored).sum())
        has_labels = kind == "labels" and bool(self.format.from_logits)
        if has_labels and self.normalizes and is_large(outputs, dim):
            return self.reduce(self.costs_of_large(outputs, self.classify(outputs, targets, mask)), weight)
        outputs = upcast(outputs)
        batch = self.classify(outputs, targets, mask)
        if self.z_loss and (batch.kind == "binary" or not self.format.from_logits):
            found = "one score for each target" if self.format.from_logits else "probabilities"
            raise self.format.error(f"z_loss needs a logit for each class, but the outputs are {found}. Leave it out.")
        is_mean = self.reduction in ("mean", "mean_with_sample_weight")
        if not (has_labels and is_mean and weight is None and mask is None and self.weight is None):
            return self.reduce(self.costs(batch.fill_masked()), weight)
        if (
            batch.mask is None
            and outputs.ndim == 2
            and (rows := outputs.size(0))
            and self.normalizes
            and not self.z_loss
        ):
            mean = F.cross_entropy(
                outputs, batch.targets, ignore_index=self.format.ignored, label_smoothing=self.label_smoothing
            )
            return LossResult(mean, None, rows)
        if batch.dim == 1:
            total = self.fused_sum(outputs, batch.targets)
        else:
            total = self.fused_sum(batch.scores.flatten(0, -2), batch.targets.ravel())
        if self.z_loss:
            sums = batch.scores.logsumexp(-1)
            total = total + self.z_loss * (sums if batch.mask is None else sums.where(batch.mask, 0)).square().sum()
        return safe_mean(total, batch.targets.numel() if batch.mask is None else batch.mask.sum())

    def costs_of_large(self, outputs: Tensor, batch: ClassBatch) -> UnreducedLoss:
        """Do what `costs` does, for labels among many classes. A perplexity shares the labels' costs with its loss."""
        logits, labels, mask = batch.scores, batch.targets, batch.mask
        counts, of_all = self._weights_of_large(batch)
        key = ("costs", detached(outputs), batch.dim, labels, mask)
        if self.label_smoothing or self.z_loss or not self.is_metric:
            costs = row_costs(logits, labels, mask, of_all, log_sum_exp=bool(self.z_loss))
            shared(key, costs.of_label.detach)
        else:
            costs = RowCosts(shared(key, lambda: row_costs(logits, labels, mask).of_label), None, None)
        return UnreducedLoss(self._combine(costs, counts, logits.shape[-1]), mask, counts)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def reduced_lazily(self, lazy: LazyLogits, batch: ClassBatch, weight: Tensor | None) -> LossResult:
        """Do what `reduced` does. Where the loss is one sum, the gradient is made in the same pass through the head."""
        labels, mask, classes, smoothing = batch.targets, batch.mask, lazy.shape[-1], self.label_smoothing
        counts, of_all = self._weights_of_large(batch)
        if self.is_metric and not (smoothing or self.z_loss):
            costs = RowCosts(summary_of(lazy, "of_label", labels, mask), None, None)
            return self.reduce(UnreducedLoss(self._combine(costs, counts, classes), mask, counts), weight)
        factors = None
        if self.reduction != "none" and not any(one is not None and one.requires_grad for one in (weight, self.weight)):
            ones = labels.new_ones(labels.shape, dtype=wide_type(batch.scores))
            by_row = apply_weights(UnreducedLoss(ones, mask), weight, by_weight=False)[0]
            by_label = by_row if counts is None else by_row * counts
            by_all = by_row * (smoothing / classes) if smoothing else None
            factors = CostFactors(by_label * (1 - smoothing), by_all, by_label * self.z_loss if self.z_loss else None)
        costs, zero = lazy_costs(lazy, labels, mask, of_all, factors)
        result = self.reduce(UnreducedLoss(self._combine(costs, counts, classes), mask, counts), weight)
        if zero is None:
            return result
        total = result.total + zero
        return LossResult(total, total, result.size) if self.reduction == "sum" else safe_mean(total, result.size)

    def _weights_of_large(self, batch: ClassBatch) -> tuple[Tensor | None, Tensor | None]:
        """Return the class weight of each label, and the weights of all classes in the smoothed part."""
        weight = None if self.weight is None else self.class_factors(self.weight, batch, "weight")
        labels = batch.targets if batch.mask is None or weight is None else batch.targets.where(batch.mask, 0)
        counts = None if weight is None else weight[labels]
        if weight is None and self.label_smoothing:
            weight = labels.new_ones(batch.scores.shape[-1], dtype=wide_type(batch.scores))
        return counts, weight if self.label_smoothing else None

    def _combine(self, costs: RowCosts, counts: Tensor | None, classes: int) -> Tensor:
        """Return the loss of each position."""
        values = costs.of_label if counts is None else costs.of_label * counts
        if costs.of_all is not None:
            values = values * (1 - self.label_smoothing) + costs.of_all * (self.label_smoothing / classes)
        if self.z_loss and costs.log_sum_exp is not None:
            penalties = self.z_loss * costs.log_sum_exp.square()
            values = values + (penalties if counts is None else penalties * counts)
        return values

    def fused_sum(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Return the sum over unweighted labels with torch's own kernel, which is faster than `costs`."""
        is_map = scores.ndim > 2  # the kernel that sums over a map is not deterministic on CUDA
        ignored, smoothing, reduction = self.format.ignored, self.label_smoothing, "none" if is_map else "sum"
        loss = F.cross_entropy(scores, labels, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing)
        return loss.sum() if is_map else loss

    def costs(self, batch: ClassBatch) -> UnreducedLoss:
        """Return the loss of each position, and for class weights what each adds to the denominator."""
        weight = None if self.weight is None else self.class_factors(self.weight, batch, "weight")
        counts: Tensor | None
        if batch.kind == "binary":
            yes, no = binary_costs(batch.scores, self.format.from_logits)
            target = smoothed(batch.targets, self.label_smoothing)
            if weight is None:
                return UnreducedLoss(expected_cost(target, yes, no), batch.mask)
            counts = weight[1] * batch.targets + weight[0] * (1 - batch.targets)
            return UnreducedLoss(expected_cost(target, weight[1] * yes, weight[0] * no), batch.mask, counts)
        costs = -self.log_probabilities(batch)
        values = _expectation(costs if weight is None else costs * weight, batch, self.label_smoothing)
        counts = weight[batch.targets] if weight is not None and batch.kind == "labels" else None
        if self.z_loss:
            penalties = self.z_loss * batch.scores.logsumexp(-1).square()
            values = values + (penalties if counts is None else penalties * counts)
        return UnreducedLoss(values, batch.mask, counts)


class CrossEntropy(CategoricalCrossentropy):
    """Binary, sparse or one-hot cross-entropy, by shape."""

    takes_binary = True


class NegativeLogLikelihood(CategoricalCrossentropy):
    """`F.nll_loss`. Metrics treat its outputs as logits, since their softmax gives the probabilities."""

    normalizes = False

    def log_probabilities(self, batch: ClassBatch) -> Tensor:
        return batch.scores if self.format.from_logits else super().log_probabilities(batch)

    def fused_sum(self, scores: Tensor, labels: Tensor) -> Tensor:
        return F.nll_loss(scores, labels, ignore_index=self.format.ignored, reduction="none").sum()


class CategoricalFocal(_MulticlassLoss):
    """Cross-entropy times `alpha * (1 - p) ** gamma`; `alpha` is one number, or one for each class."""

    default_format = _LOGITS
    alpha: Tensor

    def __init__(self, alpha: TensorLike = 0.25, gamma: float = 2.0, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.gamma, self.label_smoothing = number(gamma, "gamma", minimum=0), read_smoothing(label_smoothing)
        self.register_buffer("alpha", as_class_weights(alpha, "alpha"), persistent=False)

    def per_position(self, batch: ClassBatch) -> Tensor:
        alpha = self.class_factors(self.alpha, batch, "alpha") if self.alpha.ndim else self.alpha
        logs = self.log_probabilities(batch)
        if not self.label_smoothing:  # a class that is ruled out by a logit of -inf must reach no gradient
            logs = logs.where(batch.one_hot() != 0, 0)
        error = (1 - logs.exp()).clamp(min=EPSILON)  # a power under 1 has no gradient at 0
        return _expectation(-alpha * error**self.gamma * logs, batch, self.label_smoothing)


class GeneralizedCrossEntropy(_MulticlassLoss):
    """`(1 - p ** q) / q` of the true class's probability."""

    def __init__(self, q: float = 0.5) -> None:
        super().__init__()
        self.q = number(q, "q", minimum=EPSILON, maximum=1)

    def per_position(self, batch: ClassBatch) -> Tensor:
        true_prob = _expectation(self.format.probabilities(batch), batch, 0)
        return (1 - true_prob.clamp(min=1e-20) ** self.q) / self.q


class KLDivergence(_MulticlassLoss):
    """The divergence of the output's distribution from the target's, summed over the classes.

    With `teacher_logits` the targets are logits, and so by default are the outputs. A `temperature` divides the logits
    of both, and multiplies the loss by its square, which keeps the size of the gradients.
    """

    def __init__(self, *, teacher_logits: bool = False, temperature: float = 1.0) -> None:
        super().__init__()
        self.teacher_logits, self.temperature = (
            flag(teacher_logits, "teacher_logits"),
            number(temperature, "temperature"),
        )
        if self.temperature <= 0:
            raise ValueError(f"temperature: {shown(temperature)} must be above 0. Use 1, or more for softer targets.")
        if self.teacher_logits:
            self.format.from_logits = True

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        if self.teacher_logits:
            kind, dim = self.format.layout(outputs, targets)
            if kind == "labels" or not targets.is_floating_point():
                raise self.format.error(
                    "teacher_logits is set, but the targets are labels. Give the teacher's outputs."
                )
            targets = (upcast(targets) / self.temperature).softmax(dim or -1)
        return super().classify(outputs, targets, mask)

    def per_position(self, batch: ClassBatch) -> Tensor:
        # Keras clips both sides at 1e-7, which is more than most classes of a large vocabulary have.
        rows = batch.one_hot().clamp(_TINY, 1)
        if self.format.from_logits:
            logs = batch.scores.log_softmax(-1)
        else:  # only a probability of zero counts as 1e-7, which keeps the loss finite
            logs = rows.detach().clamp(max=EPSILON).where(batch.scores <= _TINY, batch.scores).log()
        if self.temperature != 1:
            logs = (logs / self.temperature).log_softmax(-1)
            if not self.teacher_logits:
                rows = (rows.log() / self.temperature).where(rows > _TINY, -1e30).softmax(-1).clamp_min(_TINY)
        values = (rows * (rows.log() - logs.where(rows > _TINY, 0))).sum(-1)
        return values if self.temperature == 1 else values * self.temperature**2


class CategoricalHinge(_MulticlassLoss):
    """`max(0, 1 + other - true)`, where `other` is the highest score of a wrong class, and at least 0."""

    extra_options = (*Loss.extra_options, "class_dim")
    any_scale = True

    def per_position(self, batch: ClassBatch) -> Tensor:
        rows = batch.one_hot()
        best_other = (batch.scores * (1 - rows)).amax(-1)
        return (1 + best_other - (batch.scores * rows).sum(-1)).relu()


class Focal(CategoricalFocal):
    """The binary or the categorical focal loss, by shape. Without `alpha`, each has its own default.

    Several columns with targets of the same shape are one-hot rows, unless `multilabel` is set.
    """

    extra_options = (*CategoricalFocal.extra_options, "multilabel")
    default_format = OutputFormat("loss", from_logits=True, has_classes=True)

    def __init__(self, *, alpha: TensorLike = None, gamma: float = 2.0, label_smoothing: float = 0.0) -> None:
        super().__init__(0.25 if alpha is None else alpha, gamma, label_smoothing)
        self.given_alpha = None if alpha is None else self.alpha.tolist()

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        if self.format.multilabel:
            return self.format.binary(outputs, targets, mask)
        return self.format.classify(outputs, targets, mask)

    def per_position(self, batch: ClassBatch) -> Tensor:
        if batch.kind != "binary":
            return super().per_position(batch)
        alpha = self.given_alpha
        if alpha is not None and (isinstance(alpha, list) or not 0 <= alpha <= 1):
            raise ValueError(
                f"{self.format.config_path}.alpha: {shown(alpha)} doesn't fit yes/no targets. "
                "Give the positive class's weight, as one number from 0 to 1."
            )
        return binary_focal(batch, self.format, alpha, self.gamma, self.label_smoothing)
