"""Averages that leave out the classes which have no value. torchmetrics would count each of those as 0."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification
from torchmetrics.functional.classification import binary_auroc, binary_average_precision
from torchmetrics.utilities import dim_zero_cat

from lightning_extras._compat import metric_states

_AUROC = (classification.BinaryAUROC, classification.MulticlassAUROC, classification.MultilabelAUROC)
_AVERAGE_PRECISION = (
    classification.BinaryAveragePrecision,
    classification.MulticlassAveragePrecision,
    classification.MultilabelAveragePrecision,
)


def replacement_for_compute(metric: Any) -> Callable[[Metric], Tensor] | None:
    """Return the function to call in place of the metric's `compute`, or None if that is right as it is."""
    if type(metric) in (*_AUROC, *_AVERAGE_PRECISION) and metric.thresholds is None:
        return _area
    if isinstance(metric, classification.MulticlassStatScores) and metric.average == "macro":
        has_ignored_class = metric.ignore_index is not None and 0 <= metric.ignore_index < (metric.num_classes or 0)
        return _without_ignored_class if has_ignored_class else None
    return None


def _without_ignored_class(metric: Any) -> Tensor:
    """Return a macro average, which skips a class that is neither true nor predicted."""
    metric_states.clear_false_positives(metric, metric.ignore_index)
    value: Tensor = metric_states.compute_quietly(metric)
    return value


def _area(metric: Any) -> Tensor:
    """Return the area under each class's curve, or their average. A class that has no curve has NaN."""
    with metric.sync_context(should_sync=metric.sync_on_compute):
        scores, labels = map(dim_zero_cat, metric_states.curve_inputs(metric))
    average = getattr(metric, "average", "micro")  # a binary metric has none
    if average == "micro":
        scores, labels = scores.reshape(-1, 1), labels.reshape(-1, 1)
    is_multiclass = labels.ndim == 1
    positives = labels.bincount(minlength=scores.shape[1]) if is_multiclass else (labels == 1).sum(0)
    negatives = len(labels) - positives if is_multiclass else (labels == 0).sum(0)
    has_curve = (positives > 0) & (negatives > 0) if isinstance(metric, _AUROC) else positives > 0
    areas = scores.new_full(has_curve.shape, torch.nan)
    for index in has_curve.nonzero().ravel().tolist():
        truth = (labels == index).long() if is_multiclass else labels[:, index]
        known = truth >= 0
        areas[index] = _binary_area(metric, scores[known, index], truth[known])
    if average in (None, "none"):
        return areas
    weights = (positives if average == "weighted" else has_curve)[has_curve]
    return (areas[has_curve] * weights).sum() / weights.sum()


def _binary_area(metric: Any, scores: Tensor, truth: Tensor) -> Tensor:
    if scores.isnan().any():
        return scores.new_full((), torch.nan)
    if isinstance(metric, _AUROC):
        return binary_auroc(scores, truth, max_fpr=getattr(metric, "max_fpr", None), validate_args=False)
    return binary_average_precision(scores, truth, validate_args=False)
