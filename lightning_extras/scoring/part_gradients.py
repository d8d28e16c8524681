"""Run each part's backward pass inside the step, and hand the sums to Lightning's own backward pass afterwards.

So Lightning, DDP and the weighting of batches see one loss and one backward pass for the batch, as they do without
parts. Until then the gradients of the earlier batches are set aside, and a failed attempt leaves them as they were.

The batch's counts are known only after its last part. Each part is therefore weighted by its count over an estimate of
theirs, and the hand-over corrects that. Terms whose counts are not in proportion need a gradient each.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import keeps_graph, multiply_all, without_gradient_hooks
from lightning_extras._utils.devices import without_autocast
from lightning_extras._utils.ranks import gather, local_shard
from lightning_extras.optim.inspection import scaler_of
from lightning_extras.outputs.sums import Count, as_number, on_host_if_there
from lightning_extras.scoring.part_losses import SUMS, PartLosses, PartTerm, ratio

Gradients = dict[Tensor, Tensor]


@dataclass
class _Sum:
    """The gradient of one term, or of all together: that of the parts' values, times their counts, over `unit`."""

    gradients: Gradients = field(default_factory=dict)
    counted: Count = 0.0
    unit: Count = 0.0


class PartGradients:
    """The gradients of one attempt at a batch.

    `in_step_with_ranks` says that a backward pass mixes the ranks' gradients, as under FSDP. Then all ranks must run
    the same passes, and may differ only in their counts.
    """

    def __init__(self, trainer: Trainer, params: Sequence[Tensor], parts: int, *, in_step_with_ranks: bool) -> None:
        self._params, self._in_step_with_ranks = params, in_step_with_ranks
        self._device, self._scaler = trainer.strategy.root_device, scaler_of(trainer)
        self._is_flat = is_instance_of(trainer.strategy, "FSDPStrategy")
        # What Lightning's backward pass would begin with. In float16, smaller gradients would vanish.
        dtype = torch.float64 if params[0].dtype is torch.float64 else torch.float32
        self._start = _share(trainer.accumulate_grad_batches, dtype, self._device)
        self._start = self._start if self._scaler is None else self._scaler.scale(self._start)
        self._sums: dict[str, _Sum] = {}  # by the key of the term, or of the first one
        self._current: _Sum | None = None  # the one that is in the parameters' `grad`
        self.keys: list[str] = []  # of all terms that have had a gradient
        self.is_joint = False  # whether they share one gradient. Set it before the first part.
        self._is_whole = parts == 1  # then no count matters

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Set the parameters' own gradients and hooks aside for this block, in which the parts are added."""
        earlier = self._take()
        try:
            with without_gradient_hooks(self._params):
                yield
            self._switch_to(None)
        finally:
            for param in self._params:
                param.grad = earlier.get(param)

    def _take(self) -> Gradients:
        taken = {param: param.grad for param in self._params if param.grad is not None}
        for param in taken:
            param.grad = None
        # The older FSDP's are views of a buffer that it goes on to use.
        return {param: gradient.clone() for param, gradient in taken.items()} if self._is_flat else taken

    def _switch_to(self, other: _Sum | None) -> None:
        if other is not self._current:
            if self._current is not None:
                self._current.gradients = self._take()
            self._current = other
            while other is not None and other.gradients:
                param, gradient = other.gradients.popitem()
                param.grad = gradient

    def add(self, total: Tensor, terms: Mapping[str, PartTerm], progress: float) -> None:
        """Run the backward passes of a part, after which the share `progress` of the batch is done."""
        keys = [key for key, term in terms.items() if any(value.requires_grad for value in term.values)]
        counts = shared = {key: 1 if self._is_whole else term.count for key, term in terms.items()}
        if self._in_step_with_ranks:
            ranks = gather((keys, {key: as_number(count) for key, count in counts.items()}, progress))
            keys, progress = sorted({key for own, _, _ in ranks for key in own}), ranks[0][2]
            shared = {key: sum(own.get(key, 0) for _, own, _ in ranks) / len(ranks) for key in keys}
        self.keys += [key for key in keys if key not in self.keys]
        if self._is_flat and len(self.keys) > 1:
            raise ValueError(
                "Batching: micro_batch needs a gradient for each of the loss's terms, which FSDPStrategy can't keep "
                "apart. Use FSDP2 (ModelParallelStrategy), or smaller batches with samples_per_update."
            )
        passes = self.keys[:1] if self.is_joint and keys else keys
        for key in passes:
            self._switch_to(own := self._sums.setdefault(key, _Sum()))
            if key == SUMS:
                own.unit = 1.0
            else:
                self._estimate(own, shared.get(key, 0), progress)
            start = self._start if self._is_whole else self._start * ratio(counts.get(key, 0), own.unit)
            roots = [total] if self.is_joint else terms[key].values if key in terms else []
            starts = {root: start for root in roots if root.requires_grad}
            if total not in starts and (key == passes[0] or self._in_step_with_ranks):
                starts[total] = torch.zeros_like(start)  # a term with the weight 0 gives its layers zeros
            with without_autocast(self._device):
                given = [one.to(root.device, root.dtype, copy=True) for root, one in starts.items()]
                torch.autograd.backward(list(starts), given, retain_graph=key != passes[-1])

    def _estimate(self, own: _Sum, count: Count, progress: float) -> None:
        """Estimate the batch's count from the first part that has one. Float16 has too little range for a bad guess."""
        own.counted = own.counted + count
        old, new = own.unit, own.counted / progress
        if self._scaler is not None:
            own.unit = new
            _multiply([param.grad for param in self._params if param.grad is not None], ratio(old, new))
        else:
            own.unit = old.where(old > 0, new) if isinstance(old, Tensor) else old or new

    def attach(self, losses: PartLosses) -> dict[str, Tensor]:
        """Return the batch's value of each term, with a backward pass that gives the parameters these gradients."""
        values = losses.values()
        if not self._sums:
            return values
        counts = [1 if self._is_whole else losses.count(key) if key in values else 0 for key in self._sums]
        params = dict.fromkeys(param for own in self._sums.values() for param in own.gradients)
        keys = [key for key in values if key in self.keys]
        params = params or {torch.empty(0, requires_grad=True): None}  # this rank's shards may all be empty

        def gradients(weights: Sequence[Tensor]) -> list[Tensor | None]:
            by_key = dict(zip(keys, weights, strict=True))
            return self._weighted([by_key.get(key) for key in self._sums], counts, list(params))

        function: Any = _HandOver
        return values | dict(zip(keys, function.apply(gradients, [values[key] for key in keys], *params), strict=True))

    def _weighted(self, weights: list[Tensor | None], counts: list[Count], params: list[Tensor]) -> list[Tensor | None]:
        """Return the parameters' gradients, given what Lightning's backward pass has brought to each term."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "Batching: micro_batch keeps no graph for second derivatives, which create_graph=True asks for. "
                "Use smaller batches, with samples_per_update."
            )
        given: list[Count] = [0.0 if weight is None else weight for weight in weights]
        if self._in_step_with_ranks:  # each rank's weight is its count times a factor that all share
            table = torch.stack([torch.zeros_like(self._start) + one for one in (*given, *counts)])
            torch.distributed.all_reduce(table)
            given, counts = list(table[: len(given)]), list(table[len(given) :])
        is_last, found = not keeps_graph(), Gradients()
        for own, weight, count in zip(self._sums.values(), given, counts, strict=True):
            gradients = {param: one if is_last else one.clone() for param, one in own.gradients.items()}
            factor = ratio(on_host_if_there(weight), on_host_if_there(self._start))
            _multiply(list(gradients.values()), factor * ratio(own.unit, on_host_if_there(count)))
            for param, gradient in gradients.items():
                found[param] = found[param] + gradient if param in found else gradient
            if is_last:
                own.gradients = {}  # autograd then takes the tensors over, without a copy
        return [found.get(param) for param in params]


@functools.lru_cache(8)
def _share(batches: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), 1 / batches, dtype=dtype, device=device)


def _multiply(gradients: list[Tensor], factor: Count) -> None:
    if gradients and ((isinstance(factor, Tensor) and not factor.is_cpu) or as_number(factor) != 1):
        factor = factor if isinstance(factor, Tensor) else torch.tensor(factor, dtype=torch.float64, device="cpu")
        multiply_all(list(map(local_shard, gradients)), factor)


class _HandOver(torch.autograd.Function):
    """Returns the terms' values. Its backward pass asks a function for the gradients of the parameters."""

    @staticmethod
    def forward(ctx: Any, gradients: Any, values: list[Tensor], *params: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(weights)
