"""Take `LazyLogits` through their head in chunks of rows, and keep what the losses and metrics need of each row."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_extras._utils.devices import highest, without_autocast
from lightning_extras._utils.ranks import full_tensor
from lightning_extras.outputs.heads import CHUNKS_ON_ALL_RANKS
from lightning_extras.outputs.lazy import LazyLogits
from lightning_extras.outputs.linear_head import LinearHead

# In values. The logits that the head makes at once must be enough for a fast matrix product.
HEAD_CHUNK = {"cpu": 3 << 21, "other": 1 << 27}
# Of those, a CPU's thread works on as many as stay in its cache. A GPU's must outlast the launch of its kernels.
CHUNK = {"cpu": 1 << 18, "other": 1 << 24}


def chunk_size(like: Tensor) -> int:
    """Return how many logits to work on at once, on this tensor's device."""
    return CHUNK["cpu"] * torch.get_num_threads() if like.is_cpu else CHUNK["other"]


@dataclass
class RowSummary:
    """A number for each row. The costs are minus the log-probabilities: the label's, and a weighted sum of all."""

    top: Tensor
    is_nan: Tensor
    of_label: Tensor
    log_sum_exp: Tensor
    of_all: Tensor | None
    rank: Tensor | None  # the classes that are ahead of the label. Of equal ones the first is.

    def part(self, rows: slice) -> "RowSummary":
        """Return views of some rows."""
        return RowSummary(*(None if one is None else one[rows] for one in vars(self).values()))  # type: ignore[arg-type]


class HeadPass:
    """One pass over the rows that count. On an accelerator it takes all rows, since finding those would be a wait.

    Attributes:
        hidden: The rows, which have a gradient if the logits have. `labels`, `mask` and `summary` follow them.
    """

    def __init__(
        self, lazy: LazyLogits, labels: Tensor, mask: Tensor | None, class_weights: Tensor | None = None
    ) -> None:
        lazy.state.head.require_unchanged()
        self.lazy, self.info, self.class_weights = lazy, lazy.state.head.info, class_weights
        self._given = labels, mask
        hidden, labels = full_tensor(lazy.hidden).flatten(0, -2), labels.ravel()
        self.hidden = hidden if lazy.requires_grad else hidden.detach()
        self.mask = None if mask is None else mask.expand(lazy.shape[:-1]).ravel()
        self._index: Tensor | None = None
        if self.mask is not None and hidden.is_cpu and not self.info.talks_to_ranks:
            self._index, self.mask = self.mask.nonzero()[:, 0], None
            self.hidden, labels = self.hidden.index_select(0, self._index), labels[self._index]
        elif self.mask is not None:
            labels = labels.where(self.mask, 0)
        self.labels = labels.clone()  # the user may write into the targets before a metric compares its own
        self.dtype = torch.promote_types(self.info.dtype, torch.float32)

        def column(dtype: torch.dtype) -> Tensor:
            return labels.new_empty(len(labels), dtype=dtype)

        # They are made up front. A small result between two chunks would keep the heap from reusing the first.
        of_all = None if class_weights is None else column(self.dtype)
        rank = column(torch.int32) if lazy.state.wants_ranks else None
        costs = column(self.dtype), column(self.dtype), of_all
        self.summary = RowSummary(column(torch.int64), column(torch.bool), *costs, rank)

    def chunks(self) -> list[slice]:
        """Return the rows of each call of the head. There is always one, so that the head gets a gradient."""
        count, features = self.hidden.shape
        if self.info.talks_to_ranks:
            parts = CHUNKS_ON_ALL_RANKS
        else:  # with fewer rows than that, the time would go to reading the head's weights
            most = max(HEAD_CHUNK["cpu" if self.hidden.is_cpu else "other"] // self.info.classes, features // 2, 1)
            parts = max(1, -(-count // most))
        return [slice(-(-count * part // parts), -(-count * (part + 1) // parts)) for part in range(parts)]

    def summarize(self, logits: Tensor, rows: slice) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Fill in the summary of one chunk. Yield a few rows at a time, with their logits and their probabilities."""
        start = rows.start
        for few in logits.split(max(1, chunk_size(logits) // logits.shape[1])) if len(logits) else ():
            own = slice(start, start := start + len(few))
            with without_autocast(logits.device):
                probabilities = _summarize(few, self.labels[own, None], self.class_weights, self.summary.part(own))
            yield own, few, probabilities

    def linear_head(self, weight: Tensor, bias: Tensor | None) -> LinearHead:
        """Return the products of a linear head, with a buffer for the largest chunk."""
        return LinearHead(weight, bias, self.info.dtype, self.chunks()[0].stop)

    @torch.no_grad()
    def run(self) -> None:
        """Fill in the summary, without any gradient."""
        head = self.lazy.state.head
        logits_of = head if head.linear is None else self.linear_head(head.linear.weight, head.linear.bias).logits
        with without_autocast(self.hidden.device):
            for rows in self.chunks():
                for _ in self.summarize(logits_of(self.hidden[rows]), rows):
                    pass
        self.finish()

    def finish(self) -> None:
        """Offer the summary to the metrics."""
        self.lazy.state.passes.append(self)
        self.lazy = self.hidden = None  # type: ignore[assignment]  # a cycle would keep the graph until a collection

    def gather(self, values: Tensor) -> Tensor:
        """Return the values of this pass's rows, given one for each position."""
        return values.ravel() if self._index is None else values.ravel()[self._index]

    def spread(self, values: Tensor) -> Tensor:
        """Undo `gather`, with 0 for the rows that were left out."""
        shape = self._given[0].shape
        if self._index is not None:
            values = values.new_zeros(shape.numel()).index_copy(0, self._index, values)
        return values.view(shape)

    def covers(self, labels: Tensor | None, mask: Tensor | None) -> bool:
        """Return whether it has each row that counts, and these labels there. It never waits for a device."""
        if self.info.talks_to_ranks or not self.labels.is_cpu:  # all ranks must decide alike
            return labels is None or (labels is self._given[0] and mask is self._given[1])
        is_known = self.spread(torch.ones_like(self.labels, dtype=torch.bool))
        is_known = is_known if labels is None else is_known & (self.spread(self.labels) == labels)
        return bool((is_known if mask is None else is_known | ~mask).all())


def summary_of(lazy: LazyLogits, field: str, labels: Tensor, mask: Tensor | None) -> Tensor:
    """Return one field of `RowSummary` at each position, from an earlier pass if there is one that has it."""
    needed = None if field in ("top", "is_nan") else labels
    for done in lazy.state.passes:
        if getattr(done.summary, field) is not None and done.covers(needed, mask):
            break
    else:
        lazy.state.wants_ranks |= field == "rank"
        (done := HeadPass(lazy.detach(), labels, mask)).run()
    found: Tensor = done.spread(getattr(done.summary, field))
    return found


def expect_ranks(lazy: LazyLogits) -> None:
    """Have the next pass find each label's rank too."""
    lazy.state.wants_ranks = True


def _summarize(logits: Tensor, labels: Tensor, weights: Tensor | None, out: RowSummary) -> Tensor:
    """Write the summary of some rows, whose labels are a column. Return their probabilities."""
    top = out.top.copy_(highest(logits))[:, None]
    best, own = (logits.gather(1, index)[:, 0].to(out.of_label.dtype) for index in (top, labels))
    probabilities = logits.softmax(-1, dtype=best.dtype)
    of_best = -probabilities.gather(1, top)[:, 0].log()  # the label's own probability may be too small for its type
    out.is_nan.copy_(best.isnan())
    out.of_label.copy_(best - own + of_best)
    out.log_sum_exp.copy_(best + of_best)
    if out.of_all is not None and weights is not None:
        out.of_all.copy_((best[:, None] - logits) @ weights + of_best * weights.sum())
    if out.rank is not None:
        out.rank.copy_(rank_of_labels(logits, labels))
    return probabilities


def rank_of_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Return how many classes are ahead of each label, given with a last axis of size 1. Of equal ones the first is."""
    own = scores.gather(-1, labels)
    is_earlier = torch.arange(scores.shape[-1], device=labels.device) < labels
    return ((scores > own) | ((scores == own) & is_earlier)).sum(-1, dtype=torch.int32)
