"""How targets, weights and masks line up with outputs. Everything here goes by shape alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

# One score for each target; a class number for each row of scores; or a row of targets for each row of scores.
Kind = Literal["binary", "labels", "rows"]


def upcast(outputs: Tensor) -> Tensor:
    """Return `outputs` in float32 at least: half precision overflows in sums and rounds targets."""
    return outputs if outputs.dtype is torch.float32 or outputs.dtype is torch.float64 else outputs.float()


def is_column_of(one: Sequence[int], other: Sequence[int]) -> bool:
    """Tell whether the shapes differ only by a last axis of size 1, or hold one value each."""
    one, other = tuple(one), tuple(other)
    return one == (*other, 1) or other == (*one, 1) or {*one, *other} == {1}


def align(outputs: Tensor, targets: Tensor, config_path: str) -> tuple[Tensor, Tensor]:
    """Return both with one shape. `(N,)` meets `(N, 1)`; any other broadcast raises."""
    if outputs.shape != targets.shape:
        if not is_column_of(outputs.shape, targets.shape):
            raise mismatch(outputs.shape, targets.shape, config_path, "Give them the same shape.")
        targets = targets.reshape(outputs.shape)
    return (outputs, targets) if outputs.ndim else (outputs[None], targets[None])


def mismatch(outputs: Sequence[int], targets: Sequence[int], config_path: str, fix: str) -> ValueError:
    """Return the error for shapes that don't fit."""
    if len(targets) and targets[0] == 1 and tuple(outputs[:1]) != (1,):
        fix += " A bare squeeze() in the model drops the axis of a batch of one sample: name the axis."
    return ValueError(
        f"{config_path}: outputs of shape {tuple(outputs)} don't fit targets of shape {tuple(targets)}. {fix}"
    )


def single_column(shape: Sequence[int]) -> int | None:
    """Return the axis of size 1 that marks binary scores: the last, or the channel of `(N, 1, H, W)`.

    `(N, 1, C)` has none, since it could be one position with C classes.
    """
    return len(shape) - 1 if shape[-1] == 1 else 1 if len(shape) > 3 and shape[1] == 1 else None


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
        raise ValueError(
            f"{config_path}: class_dim is {class_dim}, but outputs of shape {outputs} have no classes there."
        )
    axes = list(range(1, rank)) if class_dim is None or rank < 2 else [class_dim % rank]
    if outputs == targets:
        fitting = axes if class_dim is not None or (single := single_column(outputs)) is None else [single]
    else:
        fitting = [a for a in axes if targets in (outputs[:a] + outputs[a + 1 :], (*outputs[:a], 1, *outputs[a + 1 :]))]
    if not fitting:
        where = "" if class_dim is None else f", which is {class_dim}"
        raise mismatch(
            outputs, targets, config_path, f"Labels lack only the class axis{where}; one-hot rows lack none."
        )
    if all(outputs[axis] == 1 for axis in fitting):
        return "binary", fitting[-1]
    if len(fitting) > 1:
        binary = " For one yes/no score a position, give the outputs a class axis of size 1." * (outputs == targets)
        raise ValueError(
            f"{config_path}: with outputs of shape {outputs} and targets of shape {targets}, the classes could be on "
            f"axis {' or '.join(map(str, fitting))}. Add `options: {{class_dim: ...}}`.{binary}"
        )
    return "rows" if outputs == targets else "labels", fitting[0]


def broadcast_to(weights: Tensor, shape: Sequence[int], what: str) -> Tensor:
    """Return weights, or a mask, ready to broadcast over `shape`. They line up from the batch axis on.

    >>> broadcast_to(torch.ones(8), (8, 20, 3), "mask").shape, broadcast_to(torch.ones(8, 32, 32), (8, 3, 32, 32), "mask").shape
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
