"""How targets, weights and masks line up with outputs. Everything here goes by shape alone."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_extras.outputs.sharing import shared

# What the targets are: a yes/no for each score, a class number for each row of scores, or a one-hot row for each.
Kind = Literal["binary", "labels", "rows"]
# A sample weight or a mask, in any form that `torch.as_tensor` takes.
TensorLike = Tensor | NDArray[Any] | Sequence[Any] | float | None


def upcast(outputs: Tensor) -> Tensor:
    """Return `outputs` in float32 at least: half precision overflows in sums and rounds targets."""
    return outputs if outputs.dtype is torch.float32 or outputs.dtype is torch.float64 else outputs.float()


def wide_type(outputs: Tensor) -> torch.dtype:
    """Return the type that `upcast` gives."""
    return torch.promote_types(outputs.dtype, torch.float32)


def as_weight(weight: TensorLike, outputs: Tensor) -> Tensor | None:
    """Return sample weights as floats on the device of the outputs."""
    if weight is None:
        return None
    return torch.as_tensor(weight, dtype=wide_type(outputs), device=outputs.device)


def as_mask(mask: TensorLike, outputs: Tensor) -> Tensor | None:
    """Return a mask as booleans on the device of the outputs."""
    if isinstance(mask, Tensor):
        return shared(("mask", mask, outputs.device), lambda: mask.to(outputs.device, torch.bool))
    return None if mask is None else torch.as_tensor(mask, dtype=torch.bool, device=outputs.device)


def is_column_of(one: Sequence[int], other: Sequence[int]) -> bool:
    """Return whether the shapes differ only by a last axis of size 1, or hold one value each."""
    one, other = tuple(one), tuple(other)
    return one == (*other, 1) or other == (*one, 1) or {*one, *other} == {1}


def shapes_match(outputs: Tensor, targets: Tensor) -> bool:
    """Return whether there is one target for each output value. `(N,)` matches `(N, 1)`."""
    return outputs.shape == targets.shape or is_column_of(outputs.shape, targets.shape)


def align(outputs: Tensor, targets: Tensor, config_path: str) -> tuple[Tensor, Tensor]:
    """Return outputs and targets in one shape. `(N,)` matches `(N, 1)`, and any other broadcast raises."""
    if outputs.shape != targets.shape:
        if not is_column_of(outputs.shape, targets.shape):
            raise mismatch(outputs.shape, targets.shape, config_path, "Give them the same shape.")
        targets = targets.reshape(outputs.shape)
    return (outputs, targets) if outputs.ndim else (outputs[None], targets[None])


def mismatch(outputs: Sequence[int], targets: Sequence[int], config_path: str, fix: str) -> ValueError:
    """Return the error for shapes that don't fit."""
    if len(targets) and targets[0] == 1 and tuple(outputs[:1]) != (1,):
        fix += " A bare squeeze() in the model drops the axis of a batch of one sample: name the axis."
    shapes = f"outputs of shape {tuple(outputs)} don't fit targets of shape {tuple(targets)}"
    return ValueError(f"{config_path}: {shapes}. {fix}")


def single_column(shape: Sequence[int]) -> int | None:
    """Return the axis of size 1 that marks binary scores: the last, or the channel of `(N, 1, H, W)`.

    `(N, 1, C)` has none, since it could be one position with C classes.
    """
    if shape[-1] == 1:
        return len(shape) - 1
    return 1 if len(shape) > 3 and shape[1] == 1 else None


def find_classes(
    outputs: Sequence[int], targets: Sequence[int], class_dim: int | None, config_path: str
) -> tuple[Kind, int | None]:
    """Return what the targets are, and the class axis of the outputs if they have one.

    >>> find_classes((8, 3, 32, 32), (8, 32, 32), None, "loss"), find_classes((8, 20, 3), (8, 20), None, "loss")
    (('labels', 1), ('labels', 2))
    """
    outputs, targets, rank = tuple(outputs), tuple(targets), len(outputs)
    if rank < 2 and (outputs == targets or is_column_of(outputs, targets)):
        return "binary", None
    if class_dim is not None and rank > 1 and (not -rank <= class_dim < rank or class_dim % rank == 0):
        problem = f"class_dim is {class_dim}, but outputs of shape {outputs} have no classes there"
        raise ValueError(f"{config_path}: {problem}.")
    axes = list(range(1, rank)) if class_dim is None or rank < 2 else [class_dim % rank]
    if outputs == targets:
        fitting = axes if class_dim is not None or (single := single_column(outputs)) is None else [single]
    else:
        fitting = [a for a in axes if targets in (outputs[:a] + outputs[a + 1 :], (*outputs[:a], 1, *outputs[a + 1 :]))]
    if not fitting:
        where = "" if class_dim is None else f", which is {class_dim}"
        fix = f"Labels lack only the class axis{where}; one-hot rows lack none."
        raise mismatch(outputs, targets, config_path, fix)
    if all(outputs[axis] == 1 for axis in fitting):
        return "binary", fitting[-1]
    if len(fitting) > 1:
        fix = "Add `options: {class_dim: ...}`."
        if outputs == targets:
            fix += " For one yes/no score a position, give the outputs a class axis of size 1."
        raise ValueError(
            f"{config_path}: with outputs of shape {outputs} and targets of shape {targets}, the classes could be on "
            f"axis {' or '.join(map(str, fitting))}. {fix}"
        )
    return "rows" if outputs == targets else "labels", fitting[0]


def broadcast_to(weights: Tensor, shape: Sequence[int], what: str = "mask") -> Tensor:
    """Reshape a mask or sample weights so that they broadcast over `shape`, lined up from the batch axis on.

    >>> broadcast_to(torch.ones(8), (8, 20, 3)).shape, broadcast_to(torch.ones(8, 32, 32), (8, 3, 32, 32)).shape
    (torch.Size([8, 1, 1]), torch.Size([8, 1, 32, 32]))
    """
    have, shape = tuple(weights.shape), tuple(shape)
    if have == shape or not have:
        return weights
    if have[:1] == (shape[:1] or (1,)):
        if [size for size in have if size != 1] == [size for size in shape if size != 1]:
            return weights.reshape(shape)
        while len(have) > len(shape) and have[-1] == 1:
            have = have[:-1]
        padded = have + (1,) * (len(shape) - len(have))
        leading = len(padded) == len(shape) and all(a in (1, b) for a, b in zip(padded, shape, strict=True))
        spatial = len(shape) > 3 and have[1:] == shape[2:]
        if leading != spatial:
            return weights.reshape(padded) if leading else weights.unsqueeze(1)
    raise ValueError(
        f"{what} of shape {tuple(weights.shape)} doesn't line up in one way with values of shape {shape}. "
        "Give one entry for each sample, or for each position with size 1 on the axes that it doesn't vary along."
    )


def expand_mask(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view of the mask that has exactly this shape."""
    return mask if mask.shape == shape else broadcast_to(mask, shape).expand(shape)


def and_mask(valid: Tensor, mask: Tensor | None) -> Tensor:
    """Return `valid` without the positions that `mask` leaves out."""
    return valid if mask is None else valid & broadcast_to(mask, valid.shape)
