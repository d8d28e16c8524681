"""Count each class's hits, predictions and targets, in memory that grows with the classes and not with their pairs."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification

from lightning_extras.config.devices import bincount, widest_float
from lightning_extras.config.errors import shown
from lightning_extras.config.values import choice
from lightning_extras.outputs.format import ClassBatch
from lightning_extras.outputs.shapes import broadcast_to
from lightning_extras.outputs.sharing import shared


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
        return counts_of_matrix(pairs.view(classes, classes)).to(dtype)
    true = true if batch.mask is None else true.where(batch.mask, 0)
    predicted, true, factors = predicted.ravel(), true.ravel(), position_weights(batch, weight).ravel()
    counts = factors.new_zeros(3, classes)  # index_add, since bincount waits for the device
    counts[0].index_add_(0, true, factors * (predicted == true))
    counts[1].index_add_(0, predicted, factors)
    counts[2].index_add_(0, true, factors)
    return counts


class MulticlassIoU(Metric):
    """Stands in for torchmetrics' `MulticlassJaccardIndex`, with its options and its values, and without its matrix."""

    higher_is_better = True
    full_state_update = False
    counts: Tensor

    def __init__(
        self,
        num_classes: int,
        average: str | None = "macro",
        ignore_index: int | None = None,
        validate_args: bool = True,
        zero_division: float = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(num_classes, int) or num_classes < 2:
            raise ValueError(f"num_classes: {shown(num_classes)} is not a number of classes. Give 2 or more.")
        self.average = choice(average or "none", "average", ("micro", "macro", "weighted", "none"))
        self.num_classes, self.ignore_index, self.zero_division = num_classes, ignore_index, zero_division
        self.add_state("counts", torch.zeros(3, num_classes, dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, counts: Tensor) -> None:
        """Add a result of `class_counts`."""
        if counts.shape != self.counts.shape:
            raise ValueError(f"iou: num_classes is {self.num_classes}, but the outputs have {counts.shape[1]}.")
        self.counts = self.counts + counts.long()

    def compute(self) -> Tensor:
        hits, predictions, support = self.counts.float()
        union = predictions + support - hits
        ignored = -1 if self.ignore_index is None else self.ignore_index
        is_counted = torch.arange(self.num_classes, device=union.device) != ignored
        if self.average == "micro":
            hits, union = hits.sum(), (union * is_counted).sum()
        values: Tensor = (hits / union).where(union != 0, self.zero_division)
        if self.average in ("micro", "none"):
            return values
        weights: Tensor = support if self.average == "weighted" else (is_counted & (union != 0)).float()
        return (weights * values / weights.sum()).sum()


def is_multiclass_iou(factory: Any, arguments: dict[str, Any]) -> bool:
    """Return whether calling `factory` with these would build the metric that `MulticlassIoU` stands in for."""
    if factory is classification.JaccardIndex:
        return arguments.get("task") == "multiclass"
    return factory is classification.MulticlassJaccardIndex


def counts_of_matrix(matrix: Tensor) -> Tensor:
    """Return those three rows for a confusion matrix, such as an older checkpoint has for `iou`."""
    return torch.stack([matrix.diagonal(), matrix.sum(0), matrix.sum(1)])
