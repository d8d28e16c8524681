"""Metrics that are means over positions: the accuracies, and any loss or function."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from lightning_extras.config.values import integer
from lightning_extras.losses.base import Loss, UnreducedLoss, weigh
from lightning_extras.metrics.base import SummedMetric
from lightning_extras.outputs.format import Classified, OutputFormat
from lightning_extras.outputs.shapes import align, broadcast_to, is_column_of, upcast
from lightning_extras.outputs.sums import Count


def _count_correct(correct: Tensor, weight: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Count]:
    if weight is not None:
        values, count = weigh(UnreducedLoss(correct, mask), weight, by_weight=True)
        return values.sum(), count
    if mask is None:
        return correct.sum(), correct.numel()
    mask = mask if mask.shape == correct.shape else broadcast_to(mask, correct.shape, "mask").expand(correct.shape)
    return (correct & mask).sum(), mask.sum()


class Accuracy(SummedMetric):
    """The share of right answers: binary, sparse or one-hot by shape. Integer outputs are the answers themselves."""

    higher_is_better = True
    common: ClassVar[tuple[str, ...]] = ("from_logits", "ignore_index", "class_dim")

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = self.read_threshold(threshold)
        self.format.has_classes = True

    def sums(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Count]:
        if not outputs.is_floating_point() and (
            outputs.ndim < 2 or is_column_of(outputs.shape, targets.shape) or outputs.shape == targets.shape
        ):
            outputs, targets = align(outputs, targets, self.format.config_path)
            return _count_correct(outputs == targets, weight, self.format.mask_ignored(targets, mask))
        batch = self.arrange(outputs, targets, mask)
        if batch.kind == "binary":
            return _count_correct(self.above(batch, self.threshold) == (batch.targets > 0.5), weight, batch.mask)
        correct = batch.scores.argmax(-1) == batch.labels()
        if (
            weight is None
            and mask is None
            and batch.mask is not None
            and batch.kind == "labels"
            and self.format.ignored < 0
        ):
            return correct.sum(), batch.mask.sum()  # no answer equals a negative label
        return _count_correct(correct, weight, batch.mask)

    def arrange(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Classified:
        return self.classify(outputs, targets, mask, ranks_only=True)


class BinaryAccuracy(Accuracy):
    """The share of right yes/no answers, over all columns."""

    common = ("from_logits", "ignore_index")

    def arrange(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Classified:
        return self.format.binary(upcast(outputs), targets, mask)


class TopK(SummedMetric):
    """The share of positions at which fewer than `k` classes score higher than the true one."""

    higher_is_better = True
    common = Accuracy.common

    def __init__(self, k: int = 5) -> None:
        super().__init__()
        self.k = integer(k, "k", minimum=1)

    def sums(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Count]:
        if self.format.layout(outputs, targets)[0] == "binary":
            raise ValueError(
                f"{self.format.config_path}: {self.label} takes a score for each class, but outputs of shape "
                f"{tuple(outputs.shape)} have one for each target. Use binary_accuracy."
            )
        batch = self.classify(outputs, targets, mask, ranks_only=True)
        return _count_correct(self.correct(batch), weight, batch.mask)

    def correct(self, batch: Classified) -> Tensor:
        labels = batch.labels() if batch.mask is None else batch.labels().where(batch.mask, 0)
        score = batch.scores.gather(-1, labels.unsqueeze(-1))
        return ((batch.scores > score).sum(-1) < self.k) & ~score.squeeze(-1).isnan()


class CategoricalAccuracy(TopK):
    """The share of positions at which the first of the highest scores is the true class's."""

    def __init__(self) -> None:
        super().__init__(1)

    def correct(self, batch: Classified) -> Tensor:
        return batch.scores.argmax(-1) == batch.labels()


class LossMean(SummedMetric):
    """A loss as a metric: where the loss divides by the count, this divides by the sum of the sample weights."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.terms = [term for _, _, term in loss.terms()]  # a list, so that a parameter stays its owner's alone
        self.factors = [loss.scale * factor for _, factor, _ in loss.terms()]
        for term in self.terms:
            if term.reduction != "batchmean":
                term.reduction = "mean_with_sample_weight"
            term.format.warns = False

    def inherit_format(self, output_format: OutputFormat) -> None:
        super().inherit_format(output_format)
        for term in self.terms:
            term.format.inherit(output_format)

    def sums(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Count]:
        results = [term.evaluate(outputs.detach(), targets, weight, mask) for term in self.terms]
        if self.format.class_dim is None:
            self.format.class_dim = self.terms[0].format.class_dim
        if len(results) == 1:
            return results[0].total, results[0].size
        sizes = [torch.zeros_like(result.total) + result.size for result in results]
        return torch.stack([result.total for result in results]), torch.stack(sizes)

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return (total / count * total.new_tensor(self.factors)).sum()


class RootMean(LossMean):
    """The root of the epoch's mean, which is not the mean of the batches' roots."""

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return super().finish(total, count).sqrt()
