"""Our replacements for torchmetrics' R2, PSNR, SSIM and IoU, and for its averages over classes without a value."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric, classification, image
from torchmetrics.functional.classification import binary_auroc, binary_average_precision
from torchmetrics.utilities import dim_zero_cat

from lightning_extras._compat import metric_states
from lightning_extras._compat.metric_states import add_to_r2_sums, r2_sums
from lightning_extras._migrate.pickles import Pickled
from lightning_extras.config.errors import shown
from lightning_extras.config.values import choice, number
from lightning_extras.outputs.checks import is_outside, refuse_if
from lightning_extras.outputs.shapes import upcast


class R2Score(Pickled, torchmetrics.R2Score):
    """torchmetrics' R2 with scikit-learn's formula. The original scores 1 if the squared errors sum to under 1e-4."""

    @functools.wraps(torchmetrics.R2Score.__init__)  # type: ignore[misc]  # options are read from the signature
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        r2_sums(self)  # raise now if they can't be read

    def update(self, preds: Tensor, target: Tensor, known: Tensor | None = None) -> None:
        """Add `(N,)` or `(N, outputs)` values. Each column counts the rows in which it is `known`."""
        if known is None:
            count = torch.full(target.shape[1:], len(target), device=target.device)
        else:
            count, preds, target = known.sum(0), preds.where(known, 0), target.where(known, 0)
        add_to_r2_sums(self, count, (target - preds).square().sum(0), target.sum(0), target.square().sum(0))

    def compute(self) -> Tensor:
        count, errors, target_sum, target_squares = r2_sums(self)
        count = count.expand(errors.shape)  # it may be one number for all columns
        variation = target_squares - target_sum.square() / count
        # Constant targets vary only by rounding. As in scikit-learn, they score 1 if they are met and else 0.
        varies = variation > 8 * torch.finfo(variation.dtype).eps * target_squares
        use_formula = varies | variation.isnan() | errors.isnan()
        scores = torch.where(use_formula, 1 - errors / variation, (errors == 0).to(errors.dtype))
        freedom = count - 1 - self.adjusted
        has_score = freedom > 0  # a column with too few targets is left out of an average
        scores = (1 - (1 - scores) * (count - 1) / freedom).where(has_score, torch.nan)
        if self.multioutput == "raw_values":
            return scores
        scores, weights = scores[has_score], (variation * varies)[has_score]
        if self.multioutput == "variance_weighted" and weights.any():
            return (scores * weights).sum() / weights.sum()
        return scores.mean()


class _ImageMetric(Pickled):
    """Checks that the targets run from 0 to 1, unless the metric was given a `data_range`."""

    _knows_range: bool

    def update(self, preds: Tensor, target: Tensor) -> None:
        if not self._knows_range:
            message = (
                f"{type(self).__name__.lower()}: takes images from 0 to 1, but some targets are outside of that. "
                "Add `options: {data_range: ...}` with the width of their range, such as 2 or 255."
            )
            refuse_if(is_outside(target, None, -1e-3, 1 + 1e-3, allow_nan=True), message)
        super().update(upcast(preds), target)  # type: ignore[misc]


class PSNR(_ImageMetric, image.PeakSignalNoiseRatio):
    """The peak signal-to-noise ratio of the mean squared error over all pixels, in decibels."""

    @functools.wraps(image.PeakSignalNoiseRatio.__init__)  # type: ignore[misc]  # options are read from the signature
    def __init__(self, data_range: Any = None, **options: Any) -> None:
        super().__init__(data_range=_read_range(data_range), **options)
        self._knows_range = data_range is not None


class SSIM(_ImageMetric, image.StructuralSimilarityIndexMeasure):
    """The mean structural similarity of `(N, C, H, W)` images. The original guesses the range anew at each batch."""

    @functools.wraps(image.StructuralSimilarityIndexMeasure.__init__)  # type: ignore[misc]
    def __init__(self, data_range: Any = None, **options: Any) -> None:
        super().__init__(data_range=_read_range(data_range), **options)
        self._knows_range = data_range is not None


def _read_range(data_range: Any) -> Any:
    if isinstance(data_range, list | tuple):  # YAML has no tuples
        return tuple(data_range)
    return 1.0 if data_range is None else number(data_range, "data_range", minimum=1e-12)


class MulticlassIoU(Pickled, Metric):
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


_AUROC = (classification.BinaryAUROC, classification.MulticlassAUROC, classification.MultilabelAUROC)
_AVERAGE_PRECISION = (
    classification.BinaryAveragePrecision,
    classification.MulticlassAveragePrecision,
    classification.MultilabelAveragePrecision,
)


def replacement_for_compute(metric: Any) -> Callable[[Metric], Tensor] | None:
    """Return the function to call in place of the metric's `compute`, or None if that is right as it is.

    The replacements leave out of an average the classes that have no value. torchmetrics counts each of those as 0.
    """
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
