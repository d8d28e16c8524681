"""What each of torchmetrics' classes needs of its inputs."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torchmetrics import Metric, classification, image, regression

from lightning_extras.config.errors import shown
from lightning_extras.metrics.torchmetrics.subclasses import MulticlassIoU

TASKS = ("multiclass", "binary", "multilabel")
# What a metric of classes reads: which scores of a row are highest, the order of all scores, or probabilities, which
# are "thresholds" if each distinct one is a point on a curve.
Reads = Literal["highest", "order", "thresholds", "probabilities"]

_COUNT_PAIRS = (classification.MulticlassStatScores, classification.MulticlassConfusionMatrix)
_CURVES = (
    classification.BinaryPrecisionRecallCurve,
    classification.MulticlassPrecisionRecallCurve,
    classification.MultilabelPrecisionRecallCurve,
)
_SUMMARIES_OF_CURVES = tuple(
    getattr(classification, f"{task.capitalize()}{name}")
    for task in TASKS
    for name in ("AUROC", "AveragePrecision", "LogAUC", "EER")
    if hasattr(classification, f"Binary{name}")  # older releases lack some
)
_RANK_LABELS = (
    classification.MultilabelCoverageError,
    classification.MultilabelRankingAveragePrecision,
    classification.MultilabelRankingLoss,
)
_POOL_VALUES = (
    image.PeakSignalNoiseRatio,
    regression.CriticalSuccessIndex,
    regression.LogCoshError,
    regression.MeanAbsoluteError,
    regression.MeanAbsolutePercentageError,
    regression.MeanSquaredError,
    regression.MeanSquaredLogError,
    regression.MinkowskiDistance,
    regression.SymmetricMeanAbsolutePercentageError,
    regression.TweedieDevianceScore,
    regression.WeightedMeanAbsolutePercentageError,
)
_MAX_PAIRED_CLASSES = 2**15  # a count for each pair of these takes 8 GiB, and an update holds three such tables


def family_of(kind: type) -> str | None:
    """Return a class's task if it is one of torchmetrics' for classification, or else the name of its subpackage."""
    if kind is MulticlassIoU:
        return "multiclass"
    for base in kind.__mro__:
        package, _, family = base.__module__.partition(".")
        if package == "torchmetrics" and base is not Metric:
            return next((task for task in TASKS if base.__name__.lower().startswith(task)), family.partition(".")[0])
    return None


def task_arguments(task: str | None, size: int) -> dict[str, Any]:
    """Return the arguments that give a torchmetrics class its task and its number of columns."""
    names = {"binary": [], "multilabel": ["num_labels"]}.get(task or "", ["num_classes", "num_outputs"])
    return {"task": task, **dict.fromkeys(names, size)}


def unused_options(factory: Any, metric: Metric | None, options: Mapping[str, Any]) -> str:
    """Return, as text, the options that a class for all tasks took and did not pass on to the metric that it made."""
    if metric is None or not isinstance(factory, type) or isinstance(metric, factory):
        return ""
    offered, taken = inspect.signature(factory).parameters, inspect.signature(type(metric)).parameters
    harmless = {"task", "num_classes", "num_labels", "validate_args"}
    if isinstance(metric, _CURVES) or options.get("average") not in ("macro", "weighted"):
        harmless.add("average")  # a binary task has one curve, and its one value is that of the positive class
    unused = [key for key in options if key in offered and key not in taken and key not in harmless]
    return ", ".join(f"{key}={shown(options[key])}" for key in unused)


def what_is_read(metrics: Iterable[Metric]) -> Reads:
    """Return what all of these metrics read of the scores. Probabilities serve any of them."""
    found = {_what_one_reads(metric) for metric in metrics}
    return found.pop() if len(found) == 1 else "probabilities"


def _what_one_reads(metric: Metric) -> Reads:
    if isinstance(metric, (*_COUNT_PAIRS, classification.MulticlassExactMatch, MulticlassIoU)):
        return "highest"
    if isinstance(metric, _CURVES) and metric.thresholds is None:
        return "order" if isinstance(metric, _SUMMARIES_OF_CURVES) else "thresholds"
    return "order" if isinstance(metric, _RANK_LABELS) else "probabilities"


def takes_predicted_classes(metric: Metric | None) -> bool:
    """Return whether this is one of torchmetrics' own that would do nothing with the scores but find the highest."""
    is_upstream = type(metric).__module__.startswith("torchmetrics.")
    return is_upstream and isinstance(metric, _COUNT_PAIRS) and getattr(metric, "top_k", 1) == 1


def missing_label(metric: Metric | None) -> int | None:
    """Return the target by which a multi-label metric skips one label of a row, or None if it can't."""
    return None if isinstance(metric, _RANK_LABELS) else getattr(metric, "ignore_index", None)


def pools_values(metric: Metric) -> bool:
    """Return whether the metric treats all values alike, so that flattening a batch doesn't change its result."""
    has_axis = getattr(metric, "dim", None) is not None or getattr(metric, "keep_sequence_dim", None) is not None
    return isinstance(metric, _POOL_VALUES) and getattr(metric, "num_outputs", 1) == 1 and not has_axis


def may_run_out_of_memory(classes: int) -> bool:
    """Return whether there are too many classes for a metric that `counts_pairs`."""
    return classes >= _MAX_PAIRED_CLASSES


def counts_pairs(metric: Metric) -> bool:
    """Return whether the metric makes a table with a count for each true and each predicted class."""
    if isinstance(metric, classification.MulticlassStatScores):
        return metric.average != "micro" and metric.top_k == 1
    return isinstance(metric, _COUNT_PAIRS)
