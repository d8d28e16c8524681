"""The option `shift`: the output at position `t` meets the target at `t + shift`, along the targets' last axis."""

from torch import Tensor
from torch.nn import functional as F

from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.shapes import as_mask, as_weight, broadcast_to, shapes_match
from lightning_extras.outputs.sharing import shared, shared_view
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
    outputs, targets = batch.outputs, batch.targets
    axis = _position_axis(outputs, targets, output_format)
    steps = min(output_format.shift or 0, targets.shape[-1])
    pads = pad_labels and outputs.shape != targets.shape and output_format.layout(outputs, targets)[0] == "labels"
    weight, mask = as_weight(batch.weight, outputs), as_mask(batch.mask, outputs)
    padding, length = output_format.ignored if pads else None, targets.shape[-1] - steps

    def move_along(values: Tensor | None, what: str) -> Tensor | None:
        if values is None:
            return None
        lined_up = broadcast_to(values, targets.shape, what)
        return _move(lined_up, steps, 0 if pads else None) if lined_up.shape[-1:] == targets.shape[-1:] else lined_up

    moved = shared_view(targets, ("targets", steps, padding), lambda: _move(_signed(targets, pads), steps, padding))
    moved_mask = shared(("moved mask", mask, targets, steps, pads), lambda: move_along(mask, "mask"))
    kept = outputs if pads else shared_view(outputs, ("first", axis, length), lambda: outputs.narrow(axis, 0, length))
    return OutputBatch(kept, moved, move_along(weight, "sample_weight"), moved_mask)


def _move(values: Tensor, steps: int, filler: int | None) -> Tensor:
    return values[..., steps:] if filler is None else F.pad(values[..., steps:], (0, steps), value=filler)


def _signed(targets: Tensor, pads: bool) -> Tensor:
    return targets.long() if pads and not targets.is_floating_point() else targets  # -100 would wrap around in uint8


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
