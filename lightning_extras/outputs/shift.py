"""The option `shift`: the output at position `t` meets the target at `t + shift`, along the targets' last axis."""

from torch import Tensor
from torch.nn import functional as F

from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.shapes import as_mask, as_weight, broadcast_to, shapes_match
from lightning_extras.outputs.structure import OutputBatch


def shifted(batch: OutputBatch, output_format: OutputFormat, *, pad_labels: bool = False) -> OutputBatch:
    """Drop the first targets, with their weights and mask, and the last outputs.

    With `pad_labels`, class labels are filled up with the ignored label instead, and the outputs stay whole. A loss
    needs that, since the gradient of a slice would be copied into a tensor of the full size.

    >>> import torch
    >>> batch = OutputBatch(torch.zeros(1, 3, 9), torch.tensor([[5, 6, 7]]), None, None)
    >>> shifted(batch, OutputFormat("loss", shift=1), pad_labels=True).targets
    tensor([[   6,    7, -100]])
    """
    outputs, targets, weight, mask = batch
    axis = _position_axis(outputs, targets, output_format)
    length = targets.shape[-1]
    steps = min(output_format.shift or 0, length)
    pads = pad_labels and outputs.shape != targets.shape and output_format.layout(outputs, targets)[0] == "labels"

    def move(values: Tensor, filler: int) -> Tensor:
        return F.pad(values[..., steps:], (0, steps), value=filler) if pads else values[..., steps:]

    def move_along(values: Tensor | None, what: str) -> Tensor | None:
        if values is None:
            return None
        values = broadcast_to(values, targets.shape, what)
        return move(values, 0) if values.shape[-1:] == (length,) else values

    weight = move_along(as_weight(weight, outputs), "sample_weight")
    mask = move_along(as_mask(mask, outputs), "mask")
    if not pads:
        return OutputBatch(outputs.narrow(axis, 0, length - steps), move(targets, 0), weight, mask)
    labels = targets if targets.is_floating_point() else targets.long()  # -100 would wrap around in uint8
    return OutputBatch(outputs, move(labels, output_format.ignored), weight, mask)


def _position_axis(outputs: Tensor, targets: Tensor, output_format: OutputFormat) -> int:
    """Return the axis of the outputs that the targets' last axis stands for."""
    class_dim = None
    has_scores = output_format.has_classes and not output_format.multilabel and outputs.is_floating_point()
    if has_scores or not shapes_match(outputs, targets):
        class_dim = output_format.layout(outputs, targets)[1]
    if outputs.ndim == targets.ndim + 1:
        return -1 if class_dim not in (None, outputs.ndim - 1) else -2
    is_column = targets.shape[-1:] in ((), (1,)) and targets.ndim != 2
    if outputs.ndim < targets.ndim or is_column or class_dim == outputs.ndim - 1:
        raise output_format.error(
            f"shift moves along the targets' last axis, but with outputs of shape {tuple(outputs.shape)} and targets "
            f"of shape {tuple(targets.shape)} that axis holds no positions. Give targets of shape (N, T)."
        )
    return -1
