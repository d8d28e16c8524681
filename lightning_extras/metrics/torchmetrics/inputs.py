"""What each of torchmetrics' classes needs of its inputs, and how a batch is converted to those."""

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric, classification, image, regression
from torchmetrics.classification import MulticlassExactMatch
from torchmetrics.text import Perplexity

from lightning_extras._utils.devices import widest_float
from lightning_extras.config.errors import shown
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.torchmetrics.subclasses import PSNR, SSIM, MulticlassIoU, R2Score
from lightning_extras.outputs.format import ClassBatch, OutputFormat
from lightning_extras.outputs.shapes import align, broadcast_to, expand_mask, is_column_of, single_column, upcast
from lightning_extras.outputs.structure import OutputBatch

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
MAX_PAIRED_CLASSES = 2**15  # a count for each pair of these takes 8 GiB, and an update holds three such tables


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


def counts_pairs(metric: Metric) -> bool:
    """Return whether the metric makes a table with a count for each true and each predicted class."""
    if isinstance(metric, classification.MulticlassStatScores):
        return metric.average != "micro" and metric.top_k == 1
    return isinstance(metric, _COUNT_PAIRS)


def find_task(metric: OutputMetric, family: str | None, batch: OutputBatch) -> tuple[str | None, int | None]:
    """Return the classification task and the class axis. The family "classification" leaves the task to the batch."""
    outputs, targets, _, mask = batch
    if family == "binary" and outputs.shape == targets.shape:
        return family, None
    kind, dim = metric.format.layout(outputs, targets)
    if family == "multilabel" and kind == "binary":
        raise metric.format.error(
            f"{metric.label} takes a column for each of several labels, but outputs of shape {tuple(outputs.shape)} "
            "have one. Use the binary form of this metric."
        )
    if family != "classification":
        return family, dim
    if kind == "binary":
        return kind, dim
    return "multilabel" if metric.is_multilabel(outputs, targets, mask) else "multiclass", dim


def class_inputs(
    metric: OutputMetric, batch: OutputBatch, task: str | None, dim: int | None, reads: Reads
) -> ClassBatch:
    """Return scores and labels, with any classes on the last axis."""
    outputs, targets, _, mask = batch
    has_two_columns = dim is not None and outputs.shape[dim] == 2
    if task == "multiclass" or (task == "binary" and has_two_columns):
        classes = metric.classify(outputs, targets, mask, any_scale=reads == "highest")
        scores, labels = _scores(metric.format, classes, reads), classes.labels()
        if task == "binary":
            return ClassBatch("binary", scores[..., 1], labels, classes.mask, None)
        if classes.kind == "binary":
            scores = torch.stack([1 - scores, scores], -1)
        return ClassBatch("labels", scores, labels, classes.mask, classes.dim)
    binary = metric.binary(outputs, targets, mask)
    scores, labels = _scores(metric.format, binary, reads), binary.labels()
    if task == "binary" or dim is None:
        return ClassBatch("binary", scores, labels, binary.mask, None)
    mask = None if binary.mask is None else binary.mask.expand(outputs.shape).movedim(dim, -1)
    return ClassBatch("binary", scores.movedim(dim, -1), labels.movedim(dim, -1), mask, dim)


def _scores(output_format: OutputFormat, batch: ClassBatch, reads: Reads) -> Tensor:
    """Return what a metric reads of the scores. A sigmoid or softmax rounds large logits to ties."""
    if reads == "highest" and batch.kind != "binary":
        return batch.scores
    if reads == "order":
        return ordered_scores(batch, from_logits=bool(output_format.from_logits))
    if not output_format.from_logits:
        return batch.scores.clamp(0, 1)  # torchmetrics would take a batch with a 1.0000001 for logits
    if reads == "thresholds":
        batch = batch._replace(scores=batch.scores.to(widest_float(batch.scores.device)))
    return output_format.probabilities(batch)


def drop_masked(metric: OutputMetric, inner: Metric | None, batch: ClassBatch) -> tuple[Tensor, Tensor]:
    """Flatten the result of `class_inputs` to the positions that count. A multi-label position is a row of labels."""
    if isinstance(inner, MulticlassExactMatch) and batch.targets.ndim > 1:
        return _whole_samples(batch)
    if batch.kind != "binary" or batch.dim is None:
        return batch.drop_masked()
    if batch.mask is None:
        return batch._replace(kind="rows").drop_masked()
    rows = batch.mask.any(-1)
    scores, labels, known = batch.scores[rows], batch.targets[rows], batch.mask[rows]
    if known.all():
        return scores, labels
    if (missing := missing_label(inner)) is None:
        raise metric.format.error(
            f"{metric.label} can leave out whole rows of labels, but not single ones. For missing labels use auc, "
            "average_precision or a metric of counts, given by name or built with an ignore_index."
        )
    return scores.where(known, 0), labels.where(known, missing)


def _whole_samples(batch: ClassBatch) -> tuple[Tensor, Tensor]:
    """Return the answers and labels of each sample in which a position counts. They agree at the other positions."""
    answers, labels = batch.predicted(), batch.targets
    if batch.mask is None:
        return answers, labels
    mask = batch.mask.expand(labels.shape)
    samples = mask.flatten(1).any(1)
    return answers.where(mask, 0)[samples], labels.where(mask, 0)[samples]


def segmentation_inputs(metric: OutputMetric, batch: OutputBatch) -> tuple[Tensor, Tensor]:
    """Return predictions and targets as `(N, C, ...)` maps of 0 and 1. Both are 0 where a position doesn't count."""
    outputs, targets, _, mask = batch
    if metric.format.multilabel or metric.format.layout(outputs, targets)[0] == "binary":
        binary = metric.binary(outputs, targets, mask)
        maps, mask = (metric.exceeds(binary, 0.5), binary.targets > 0.5), binary.mask
    else:
        classes = metric.classify(outputs, targets, mask, any_scale=True)
        numbers = torch.arange(classes.scores.shape[-1], device=outputs.device).view(-1, *[1] * (outputs.ndim - 2))
        maps = classes.predicted().unsqueeze(1) == numbers, classes.labels().unsqueeze(1) == numbers
        mask = None if classes.mask is None else classes.mask.expand(classes.positions).unsqueeze(1)
    if mask is None:
        return maps[0].long(), maps[1].long()
    samples = mask.expand(maps[0].shape).reshape(len(outputs), -1).any(1)  # one without a position would score 0
    return (maps[0] & mask)[samples].long(), (maps[1] & mask)[samples].long()


def plain_inputs(metric: OutputMetric, inner: Metric | None, batch: OutputBatch) -> tuple[Tensor, Tensor]:
    """Return the outputs and targets without masked positions."""
    outputs, targets, _, mask = batch
    if is_column_of(outputs.shape, targets.shape):
        outputs, targets = align(outputs, targets, metric.format.config_path)
    mask = _mask_if_it_drops_any(metric.format, targets, mask)
    if mask is not None and inner is not None and _needs_whole_samples(inner):
        known = expand_mask(mask, targets.shape).reshape(len(targets), -1)
        mask = known.any(1)
        if not known[mask].all():
            raise metric.format.error(
                f"{metric.label} compares whole samples, but a mask or an ignored label leaves out a part of one. "
                "Mask whole samples, or crop them."
            )
        outputs, targets = outputs[mask], targets[mask]
    elif mask is not None:
        outputs, targets = metric.format.drop_masked(outputs, targets, mask)
        if isinstance(inner, Perplexity):  # it takes sequences, so what remains makes one
            outputs, targets = outputs[None], targets[None]
    if not outputs.is_floating_point():
        return outputs, targets
    outputs = upcast(outputs)
    if metric.format.from_logits and isinstance(inner, PSNR | SSIM):
        outputs = outputs.sigmoid()
    return outputs, targets.to(outputs.dtype) if targets.is_floating_point() else targets


def _needs_whole_samples(inner: Metric) -> bool:
    return family_of(type(inner)) in ("audio", "image") and not pools_values(inner)


def regression_rows(output_format: OutputFormat, batch: OutputBatch, *, in_float64: bool) -> OutputBatch:
    """Return floats of the shape `(N, outputs)`, without masked rows. The mask stays if it leaves out single values."""
    outputs, targets = align(batch.outputs, batch.targets, output_format.config_path)
    mask = _mask_if_it_drops_any(output_format, targets, batch.mask)
    dim = output_format.class_dim or single_column(outputs.shape) or -1

    def rows(values: Tensor) -> Tensor:
        return values.movedim(dim, -1).flatten(0, -2) if values.ndim > 1 else values[:, None]

    dtype = torch.float64 if in_float64 else upcast(outputs).dtype
    result = OutputBatch(rows(outputs).to(dtype), rows(targets).to(dtype), None, None)
    if mask is None:
        return result
    known = rows(expand_mask(mask, targets.shape))
    kept = known.any(1)
    return result._replace(mask=None if known[kept].all() else known).map(lambda values: values[kept])


def regression_inputs(metric: OutputMetric, inner: Metric, rows: OutputBatch) -> tuple[Tensor, ...]:
    """Return the metric's arguments for the result of `regression_rows`."""
    outputs, targets, _, known = rows
    if known is None:
        return outputs.squeeze(1), targets.squeeze(1)
    if isinstance(inner, R2Score | regression.PearsonCorrCoef):
        return outputs, targets, known
    if pools_values(inner):
        return outputs[known], targets[known]
    raise metric.format.error(
        f"{metric.label} keeps the {known.shape[1]} columns apart, and can leave out whole rows but not single values. "
        "Make each column an output of its own; or, to pool them, give the outputs a last axis of size 1."
    )


def _mask_if_it_drops_any(output_format: OutputFormat, targets: Tensor, mask: Tensor | None) -> Tensor | None:
    """Return the mask of the positions that count, or None if all do, so that the batch can keep its shape."""
    mask = output_format.mask_ignored(targets, mask)
    return None if mask is None or broadcast_to(mask, targets.shape).all() else mask


def ordered_scores(batch: ClassBatch, *, from_logits: bool) -> Tensor:
    """Return scores from 0 to 1 that are in the order of the probabilities, and equal where those are.

    >>> import torch
    >>> logits = torch.tensor([0.0, 9999.0, 10000.0])
    >>> scores = ordered_scores(ClassBatch("binary", logits, logits, None, None), from_logits=True)
    >>> scores[0].item(), bool(scores[1] < scores[2] < 1)
    (0.5, True)
    """
    log_odds = batch.scores.to(widest_float(batch.scores.device))
    if not from_logits:
        log_odds = log_odds.clamp(0, 1).logit()
    elif batch.kind != "binary":  # the rounding hides the last bits, which can differ between equal rows
        log_odds = _log_odds(log_odds).round(decimals=12).float().to(log_odds.dtype)
    log_odds = log_odds.clamp(-1e30, 1e30)
    return 0.5 + log_odds / (2 + 2 * log_odds.abs())


def _log_odds(logits: Tensor) -> Tensor:
    """Return `log(p / (1 - p))` for each class. For the likeliest class, `1 - p` is the sum over the others."""
    logs = logits.log_softmax(-1)
    best = logits.argmax(-1, keepdim=True)
    rest = logs.scatter(-1, best, -math.inf).logsumexp(-1, keepdim=True)
    return logs - (-logs.exp()).log1p().scatter(-1, best, rest)
