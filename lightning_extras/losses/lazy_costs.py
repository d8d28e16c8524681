"""The parts of a cross-entropy of `LazyLogits`, with their gradients, without ever holding all the logits.

For a linear head and a loss that is added up, the forward pass makes the gradients while it has each chunk, and the
backward pass only scales them. In any other case the backward pass computes each chunk again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_extras._compat.torch_internals import keeps_graph
from lightning_extras._utils.devices import without_autocast
from lightning_extras.losses.large_logits import RowCosts, row_costs, to_gradient
from lightning_extras.outputs.head_pass import HeadPass
from lightning_extras.outputs.lazy import LazyLogits


class CostFactors(NamedTuple):
    """A loss that is the sum, over the positions, of these times `of_label`, `of_all` and `log_sum_exp` squared."""

    of_label: Tensor
    of_all: Tensor | None
    of_square: Tensor | None


def lazy_costs(
    lazy: LazyLogits, labels: Tensor, mask: Tensor | None, class_weights: Tensor | None, factors: CostFactors | None
) -> tuple[RowCosts, Tensor | None]:
    """Return what `row_costs` would. If a zero comes with them, that has the gradient of the sum in their place."""
    head_pass, linear, zero = HeadPass(lazy, labels, mask, class_weights), lazy.state.head.linear, None
    summary = head_pass.summary
    costs = RowCosts(summary.of_label, summary.of_all, summary.log_sum_exp)
    if not (lazy.requires_grad and torch.is_grad_enabled()):
        head_pass.run()
    elif linear is None or factors is None or lazy.dtype is torch.float16:  # that needs the scaler's factor first
        costs = _with_checkpoints(head_pass)
    else:
        function: Any = _LinearGradients
        own = CostFactors(*(None if one is None else head_pass.gather(one)[:, None] for one in factors))  # type: ignore[arg-type]
        zero = function.apply(head_pass.hidden, linear.weight, linear.bias, head_pass, own)
    return RowCosts(*(None if one is None else head_pass.spread(one) for one in costs)), zero  # type: ignore[arg-type]


def _with_checkpoints(head_pass: HeadPass) -> RowCosts:
    call_head, hidden, chunks = head_pass.lazy.state.head, head_pass.hidden, head_pass.chunks()
    is_first_pass = True

    def costs_of(hidden: Tensor, rows: slice) -> RowCosts:
        logits = call_head(hidden)
        with torch.no_grad():
            for _ in head_pass.summarize(logits, rows) if is_first_pass else ():
                pass
        own, mask = head_pass.summary.part(rows), None if head_pass.mask is None else head_pass.mask[rows]
        known = RowCosts(own.of_label, own.of_all, own.log_sum_exp)
        return row_costs(logits, head_pass.labels[rows], mask, head_pass.class_weights, known=known)

    pieces = hidden.split([rows.stop - rows.start for rows in chunks])
    parts = [checkpoint(costs_of, *chunk, use_reentrant=False) for chunk in zip(pieces, chunks, strict=True)]
    is_first_pass = False
    head_pass.finish()
    return RowCosts(*(None if column[0] is None else torch.cat(column) for column in zip(*parts, strict=True)))  # type: ignore[arg-type]


class _LinearGradients(torch.autograd.Function):
    """Runs the pass, and returns a zero that has the gradient of the loss."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head_pass: HeadPass, factors: CostFactors
    ) -> Tensor:
        wide, needs = head_pass.dtype, ctx.needs_input_grad
        for_hidden = torch.empty_like(hidden) if needs[0] else None
        for_weight = weight.new_zeros(weight.shape, dtype=wide) if needs[1] else None
        for_bias = weight.new_zeros(len(weight), dtype=wide) if needs[2] else None
        with without_autocast(hidden.device):
            head = head_pass.linear_head(weight, bias)
            for rows in head_pass.chunks():
                logits = head.logits(hidden[rows])  # which turn into their gradient
                for few, few_logits, gradient in head_pass.summarize(logits, rows):
                    by_label, by_all, by_square = (None if one is None else one[few] for one in factors)
                    by_sum = None if by_square is None else 2 * by_square * head_pass.summary.log_sum_exp[few, None]
                    by = RowCosts(by_label, by_all, by_sum)  # type: ignore[arg-type]
                    few_logits.copy_(to_gradient(gradient, head_pass.labels[few, None], by, head_pass.class_weights))
                    if for_bias is not None:
                        for_bias.add_(gradient.sum(0))
                if for_hidden is not None:
                    for_hidden[rows] = head.hidden_gradient(logits)
                if for_weight is not None:
                    head.add_weight_gradient(for_weight, logits, hidden[rows])
        if for_hidden is not None and head_pass.mask is not None:  # a NaN there must not pass
            for_hidden.masked_fill_(~head_pass.mask[:, None], 0)
        head_pass.finish()
        ctx.gradients = for_hidden, for_weight, for_bias
        return hidden.new_zeros((), dtype=wide)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "LazyLogits: a linear head has no second derivatives, which create_graph=True asks for. "
                "Give the head as a function, as in `lambda hidden: head(hidden)`."
            )
        if (gradients := ctx.gradients) is None:
            raise RuntimeError("LazyLogits: this is a second backward pass. Give the first retain_graph=True.")
        if keeps_graph():
            return *(None if one is None else one * grads[0] for one in gradients), None, None
        ctx.gradients = None
        return *(None if one is None else one.mul_(grads[0]) for one in gradients), None, None
