"""Convert a batch to the inputs that each family of torchmetrics' metrics expects."""

import torch
from torch import Tensor

from lightning_extras.metrics.base import OutputMetric
from lightning_extras.outputs.format import ClassBatch, OutputFormat
from lightning_extras.outputs.shapes import align, broadcast_to, is_column_of, upcast
from lightning_extras.outputs.structure import OutputBatch


def find_task(metric: OutputMetric, family: str | None, batch: OutputBatch) -> tuple[str | None, int | None]:
    """Return the classification task and the class axis. The family "classification" leaves the task to the batch."""
    outputs, targets, _, mask = batch
    if family == "binary" and outputs.shape == targets.shape:
        return family, None
    kind, dim = metric.format.layout(outputs, targets)
    if family != "classification":
        return family, dim
    if kind == "binary":
        return kind, dim
    return "multilabel" if metric.is_multilabel(outputs, targets, mask) else "multiclass", dim


def class_inputs(
    metric: OutputMetric, batch: OutputBatch, task: str | None, dim: int | None, *, any_scale: bool
) -> ClassBatch:
    """Return probabilities and labels, with any classes on the last axis."""
    outputs, targets, _, mask = batch
    has_two_columns = dim is not None and outputs.shape[dim] == 2
    if task == "multiclass" or (task == "binary" and has_two_columns):
        classes = metric.classify(outputs, targets, mask, any_scale=any_scale)
        probs, labels = metric.format.probabilities(classes), classes.labels()
        if task == "binary":
            return ClassBatch("binary", probs[..., 1], labels, classes.mask, None)
        if classes.kind == "binary":
            probs = torch.stack([1 - probs, probs], -1)
        return ClassBatch("labels", probs, labels, classes.mask, classes.dim)
    binary = metric.format.binary(outputs, targets, mask)
    probs, labels = metric.format.probabilities(binary), binary.labels()
    if task == "binary" or dim is None:
        return ClassBatch("binary", probs, labels, binary.mask, None)
    mask = None if binary.mask is None else binary.mask.expand(outputs.shape).movedim(dim, -1)
    return ClassBatch("binary", probs.movedim(dim, -1), labels.movedim(dim, -1), mask, dim)


def drop_masked(metric: OutputMetric, batch: ClassBatch) -> tuple[Tensor, Tensor]:
    """Flatten the result of `class_inputs` to the positions that count. A multi-label position is a row of labels."""
    if batch.kind != "binary" or batch.dim is None:
        return batch.drop_masked()
    if batch.mask is not None and (batch.mask.any(-1) != batch.mask.all(-1)).any():
        raise metric.format.error(f"{metric.label} can leave out whole rows of labels, but not single ones.")
    return batch._replace(kind="rows", mask=None if batch.mask is None else batch.mask[..., 0]).drop_masked()


def segmentation_inputs(metric: OutputMetric, batch: OutputBatch) -> tuple[Tensor, Tensor]:
    """Return predictions and targets as `(N, C, ...)` maps of 0 and 1. Both are 0 where a position doesn't count."""
    outputs, targets, _, mask = batch
    if metric.format.multilabel or metric.format.layout(outputs, targets)[0] == "binary":
        binary = metric.format.binary(outputs, targets, mask)
        maps, mask = (metric.exceeds(binary, 0.5), binary.targets > 0.5), binary.mask
    else:
        classes = metric.classify(outputs, targets, mask, any_scale=True)
        numbers = torch.arange(classes.scores.shape[-1], device=outputs.device).view(-1, *[1] * (outputs.ndim - 2))
        maps = classes.scores.argmax(-1).unsqueeze(1) == numbers, classes.labels().unsqueeze(1) == numbers
        mask = None if classes.mask is None else classes.mask.expand(classes.positions).unsqueeze(1)
    if mask is None:
        return maps[0].long(), maps[1].long()
    return (maps[0] & mask).long(), (maps[1] & mask).long()


def plain_inputs(output_format: OutputFormat, batch: OutputBatch, *, as_sequence: bool) -> tuple[Tensor, Tensor]:
    """Return the outputs and targets without masked positions. `as_sequence` makes one sequence of what remains."""
    outputs, targets, _, mask = batch
    if is_column_of(outputs.shape, targets.shape):
        outputs, targets = align(outputs, targets, output_format.config_path)
    mask = _mask_if_it_drops_any(output_format, targets, mask)
    if mask is not None:
        outputs, targets = output_format.drop_masked(outputs, targets, mask)
        if as_sequence:
            outputs, targets = outputs[None], targets[None]
    if not outputs.is_floating_point():
        return outputs, targets
    outputs = upcast(outputs)
    return outputs, targets.to(outputs.dtype) if targets.is_floating_point() else targets


def regression_inputs(output_format: OutputFormat, batch: OutputBatch, *, in_float64: bool) -> tuple[Tensor, Tensor]:
    """Return the outputs and targets without masked positions, as floats of the shape `(N,)` or `(N, outputs)`."""
    outputs, targets = align(batch.outputs, batch.targets, output_format.config_path)
    mask = _mask_if_it_drops_any(output_format, targets, batch.mask)
    if mask is not None:
        outputs, targets = output_format.drop_masked(outputs, targets, mask)
    if outputs.ndim > 1:
        outputs, targets = outputs.flatten(0, -2).squeeze(1), targets.flatten(0, -2).squeeze(1)
    dtype = torch.float64 if in_float64 else upcast(outputs).dtype
    return outputs.to(dtype), targets.to(dtype)


def _mask_if_it_drops_any(output_format: OutputFormat, targets: Tensor, mask: Tensor | None) -> Tensor | None:
    """Return the mask of the positions that count, or None if all do, so that the batch can keep its shape."""
    mask = output_format.mask_ignored(targets, mask)
    return None if mask is None or broadcast_to(mask, targets.shape).all() else mask
