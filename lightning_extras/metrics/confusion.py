"""Count each class's hits, predictions and targets, and derive precision, recall and F1 as scikit-learn does."""

import torch
from torch import Tensor

from lightning_extras._utils.devices import bincount, widest_float
from lightning_extras.config.values import choice
from lightning_extras.metrics.base import SummedMetric
from lightning_extras.outputs.format import ClassBatch
from lightning_extras.outputs.shapes import broadcast_to
from lightning_extras.outputs.sharing import shared
from lightning_extras.outputs.sums import Sums


def position_weights(batch: ClassBatch, weight: Tensor | None) -> Tensor:
    """Return what each position counts for: its sample weight or 1, and 0 where the mask is off."""
    device = batch.scores.device
    factors = torch.ones((), dtype=widest_float(device), device=device).expand(batch.positions)
    if weight is not None:
        factors = factors * broadcast_to(weight, batch.positions, "sample_weight")
    return factors if batch.mask is None else factors.where(batch.mask, 0)


def class_counts(predicted: Tensor, batch: ClassBatch, weight: Tensor | None, classes: int) -> Tensor:
    """Return three rows with a number for each class: how often it is hit, predicted and true.

    >>> batch = ClassBatch("labels", torch.zeros(3, 2), torch.tensor([0, 1, 1]), None, 1)
    >>> class_counts(torch.tensor([0, 0, 1]), batch, None, 2).tolist()
    [[1.0, 1.0], [2.0, 1.0], [1.0, 2.0]]
    """
    key = ("counts", predicted, batch.targets, batch.mask, weight)
    return shared(key, lambda: _count(predicted.long(), batch, weight, classes))


def _count(predicted: Tensor, batch: ClassBatch, weight: Tensor | None, classes: int) -> Tensor:
    true, dtype = batch.labels(), widest_float(predicted.device)
    if weight is None and classes**2 <= true.numel():  # counting the pairs is then one pass, and small
        pairs = bincount(torch.add(predicted, true, alpha=classes), classes**2, batch.mask)
        if len(pairs) > classes**2:
            raise ValueError(f"metrics: a label is above {classes - 1}, the last class. Name it in ignore_index.")
        matrix = pairs.view(classes, classes)
        return torch.stack([matrix.diagonal(), matrix.sum(0), matrix.sum(1)]).to(dtype)
    true = true if batch.mask is None else true.where(batch.mask, 0)
    predicted, true, factors = predicted.ravel(), true.ravel(), position_weights(batch, weight).ravel()
    counts = factors.new_zeros(3, classes)  # index_add, since bincount waits for the device
    counts[0].index_add_(0, true, factors * (predicted == true))
    counts[1].index_add_(0, predicted, factors)
    counts[2].index_add_(0, true, factors)
    return counts


# Each statistic's numerator and denominator, as factors of (true positives, false positives, false negatives, true
# negatives). A count has no denominator.
STATISTICS: dict[str, tuple[tuple[int, ...], tuple[int, ...] | None]] = {
    "precision": ((1, 0, 0, 0), (1, 1, 0, 0)),
    "recall": ((1, 0, 0, 0), (1, 0, 1, 0)),
    "f1_score": ((2, 0, 0, 0), (2, 1, 1, 0)),
    "true_positives": ((1, 0, 0, 0), None),
    "false_positives": ((0, 1, 0, 0), None),
    "false_negatives": ((0, 0, 1, 0), None),
    "true_negatives": ((0, 0, 0, 1), None),
}
_AVERAGES = ("binary", "micro", "macro", "weighted", "none")


class Confusion(SummedMetric):
    """A statistic of the confusion counts.

    `total` has the four counts of each class, and `count` is above zero for the classes that a macro average covers:
    each column of a multi-label output that had a target, and otherwise those that were true or predicted at least once
    and are not ignored. The average None is "binary" for two classes, and else "none".
    """

    counts_positions = True

    def __init__(self, statistic: str, average: str | None = "binary", threshold: float = 0.5) -> None:
        super().__init__()
        self.statistic, self.threshold = statistic, self.read_threshold(threshold)
        self.average = None if average is None else choice(average, "average", _AVERAGES)
        self.format.has_classes = True

    def batch_sums(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
        if self.is_multilabel(outputs, targets, mask):
            batch = self.binary(outputs, targets, mask)
            self._require_average("several labels")
            # A micro average needs no class axis, which is ambiguous above rank 2.
            dim = None if self.average == "micro" else self.format.layout(outputs, targets)[1]
            return self._multilabel_counts(batch, weight, dim)
        batch = self.classify(outputs, targets, mask, any_scale=True)
        classes = 2 if batch.kind == "binary" else batch.scores.shape[-1]
        if classes > 2:
            self._require_average(f"{classes} classes")
        counts, seen = self._multiclass_counts(batch, weight, classes)
        if 0 <= self.format.ignored < classes:
            seen = seen * (torch.arange(classes, device=seen.device) != self.format.ignored)
        return (counts[:, 1:], seen[1:]) if classes == 2 and self.average in ("binary", None) else (counts, seen)

    def direction(self) -> bool | None:
        return not self.statistic.startswith("false")

    def _require_average(self, found: str) -> None:
        if self.average == "binary":
            raise self.format.error(
                f"{self.label} of {found} needs an average. "
                "Add `options: {average: macro}`, or micro, weighted, or none for a value for each."
            )

    def _multilabel_counts(self, batch: ClassBatch, weight: Tensor | None, dim: int | None) -> tuple[Tensor, Tensor]:
        factors = position_weights(batch, weight)
        predicted, true = self.exceeds(batch, self.threshold), batch.targets > 0.5
        others = [axis for axis in range(predicted.ndim) if axis != dim]
        cells = (predicted & true, predicted & ~true, ~predicted & true, ~predicted & ~true)
        counts = torch.stack([(factors * cell).sum(others) for cell in cells]).reshape(4, -1)
        return counts, counts.sum(0)

    def _multiclass_counts(self, batch: ClassBatch, weight: Tensor | None, classes: int) -> tuple[Tensor, Tensor]:
        if batch.kind == "binary":
            predicted = self.exceeds(batch, self.threshold)
        elif self.threshold == 0.5:
            predicted = batch.predicted()
        elif classes == 2:
            predicted = self.exceeds(batch, self.threshold)[..., 1]
        else:
            raise self.format.error("threshold has no effect where the highest of many scores wins.")
        counts = class_counts(predicted, batch, weight, classes)
        return shared(("confusion", counts), lambda: _four_counts(*counts))

    def from_sums(self, total: Tensor, count: Tensor) -> Tensor:
        if total.ndim == 0:
            return total / count
        numerator, denominator = STATISTICS[self.statistic]
        support = total[0] + total[2]
        counts = total.sum(1, keepdim=True) if self.average == "micro" else total
        values = counts.new_tensor(numerator) @ counts
        if denominator is not None:
            divisor = counts.new_tensor(denominator) @ counts
            values = (values / divisor).where((divisor > 0) | (counts.sum(0) == 0), 0)
        if self.average == "macro":
            return values[count > 0].mean()
        if self.average == "weighted":
            weighted = (values * support)[count > 0].sum() / support.sum().where(support.sum() > 0, 1)
            return weighted.where(count.any(), torch.nan)
        return values if self.average == "none" or len(values) > 1 else values[0]


def _four_counts(hits: Tensor, predictions: Tensor, support: Tensor) -> tuple[Tensor, Tensor]:
    rest = support.sum() - predictions - support + hits
    return torch.stack([hits, predictions - hits, support - hits, rest]), predictions + support


class BalancedAccuracy(Confusion):
    """The mean recall of the classes that occur among the targets."""

    higher_is_better = True
    extra_options = ("from_logits", "ignore_index", "class_dim", "shift")

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__("recall", "none", threshold)

    def is_multilabel(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> bool:
        return False  # multi-label targets then raise, as they do for accuracy

    def from_sums(self, total: Tensor, count: Tensor) -> Tensor:
        recalls = super().from_sums(total, count)
        return recalls[total[0] + total[2] > 0].mean() if total.ndim else recalls
