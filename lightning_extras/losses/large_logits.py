"""The parts of a cross-entropy over many classes, without a copy of the logits.

torch's own keeps the log-probabilities for the backward pass, in float32, and makes two more tensors of that size
there. Here the rows go through torch's kernels a few at a time, and the gradient is the only large tensor.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras._utils.devices import is_transformed, without_autocast
from lightning_extras._utils.ranks import is_sharded
from lightning_extras.outputs.head_pass import chunk_size
from lightning_extras.outputs.shapes import wide_type

_MIN_CLASSES = 256


class RowCosts(NamedTuple):
    """For each row: minus its label's log-probability, the weighted sum of that over all classes, and its log-sum-exp.

    The last two are None unless they are asked for.
    """

    of_label: Tensor
    of_all: Tensor | None
    log_sum_exp: Tensor | None

    def part(self, rows: slice) -> "RowCosts":
        """Return views of some rows."""
        return RowCosts(*(None if one is None else one[rows] for one in self))  # type: ignore[arg-type]


def is_large(logits: Tensor, class_dim: int | None) -> bool:
    """Return whether `row_costs` pays for these logits, and can take them. A compiler fuses torch's own by itself."""
    if torch.compiler.is_compiling() or class_dim is None or logits.shape[class_dim] < _MIN_CLASSES:
        return False
    if logits.numel() <= 2 * chunk_size(logits) or logits.stride(class_dim) != 1:
        return False
    return logits.is_floating_point() and not is_sharded(logits) and not is_transformed(logits)


def row_costs(
    logits: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    class_weights: Tensor | None = None,
    *,
    log_sum_exp: bool = False,
    known: RowCosts | None = None,
) -> RowCosts:
    """Return the costs of logits with the classes last. Where `mask` is off they are arbitrary, and have no gradient.

    `of_all` is computed if there are `class_weights`. All of them are in float32 at least. Costs that are
    `known` only get their gradient.
    """
    mask = None if mask is None else mask.expand(labels.shape)
    labels = labels if mask is None else labels.where(mask, 0)
    flat_mask = None if mask is None else mask.reshape(-1, 1)
    function: Any = _RowCosts
    of_label, *others = function.apply(logits, labels.reshape(-1, 1), flat_mask, class_weights, log_sum_exp, known)
    return RowCosts(of_label.view(labels.shape), *(None if one is None else one.view(labels.shape) for one in others))


def to_gradient(probabilities: Tensor, labels: Tensor, by: RowCosts, class_weights: Tensor | None) -> Tensor:
    """Turn rows of probabilities, in place, into their logits' gradient. `by` has each cost's, as a column."""
    factor = by.of_label if by.log_sum_exp is None else by.of_label + by.log_sum_exp
    if by.of_all is None or class_weights is None:
        return probabilities.mul_(factor).scatter_add_(1, labels, -by.of_label)
    probabilities.mul_(factor + by.of_all * class_weights.sum()).scatter_add_(1, labels, -by.of_label)
    return probabilities.addcmul_(by.of_all, class_weights, value=-1)


def _chunks(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield views of a few rows each, with their place among all rows. The logits may be a slice of longer ones."""
    size, start = max(1, chunk_size(logits) // logits.shape[-1]), 0
    blocks = [logits.flatten(0, -2)] if logits.ndim == 2 or logits.is_contiguous() else logits.flatten(0, -3).unbind()
    for block in blocks:
        for chunk in block.split(size):
            yield slice(start, start + len(chunk)), chunk
            start += len(chunk)


class _RowCosts(torch.autograd.Function):
    """Takes the labels and the mask as one column, and returns flat results."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        labels: Tensor,
        mask: Tensor | None,
        weights: Tensor | None,
        log_sum_exp: bool,
        known: RowCosts | None,
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(logits, labels, mask, weights)
        if known is not None:
            return tuple(None if one is None else one.clone() for one in known)
        # They are made up front. A small result between two chunks would keep the heap from reusing the first.
        of_label, of_all, sums = logits.new_empty(3, len(labels), dtype=wide_type(logits))
        with without_autocast(logits.device):
            for rows, chunk in _chunks(logits):
                logs = chunk.log_softmax(-1, dtype=of_label.dtype)
                of_label[rows] = logs.gather(1, labels[rows])[:, 0]
                if log_sum_exp:
                    sums[rows] = chunk.amax(-1) - logs.amax(-1)
                if weights is not None:
                    of_all[rows] = logs @ weights
                del logs  # so that the next chunk gets its memory
        return -of_label, None if weights is None else -of_all, sums.clone() if log_sum_exp else None

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        logits, labels, mask, weights = ctx.saved_tensors
        by = RowCosts(*(None if grad is None else grad.unsqueeze(-1) for grad in grads))  # type: ignore[arg-type]
        dtype = by.of_label.dtype
        if torch.is_grad_enabled():  # for a gradient of this gradient, nothing may be written into a buffer
            flat = logits.flatten(0, -2) if mask is None else logits.flatten(0, -2).where(mask, 0)
            whole = to_gradient(flat.softmax(-1, dtype=dtype).clone(), labels, by, weights)
            return (whole if mask is None else whole.where(mask, 0)).to(logits.dtype).view(logits.shape), *[None] * 5

        gradient = logits.new_empty(len(labels), logits.shape[-1])
        with without_autocast(logits.device):
            for rows, chunk in _chunks(logits):
                is_wide = chunk.dtype is dtype
                part = torch.softmax(chunk, -1, out=gradient[rows]) if is_wide else chunk.softmax(-1, dtype)
                to_gradient(part, labels[rows], by.part(rows), weights)
                if not is_wide:
                    gradient[rows] = part
        if mask is not None and gradient.is_cpu:  # a NaN there must not pass, and this reads only those rows
            gradient.index_fill_(0, (~mask).nonzero()[:, 0], 0)
        elif mask is not None:
            gradient.masked_fill_(~mask, 0)
        return gradient.view(logits.shape), *[None] * 5
