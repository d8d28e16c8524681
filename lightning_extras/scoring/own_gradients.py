"""Accumulate a term's gradient apart from the others, if its counts don't follow theirs.

Gradients that have been added can't be parted again, and a batch doesn't show the counts of the next. So where a loss
has several terms, each is kept apart in its first updates, and after those only if its counts have ever strayed.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lightning_extras._compat.torch_internals import multiply_all
from lightning_extras._utils.ranks import local_shard
from lightning_extras.scoring.window import SEVERAL, SUMMED, StepLoss

TRIAL_UPDATES = 10
_NEARLY_ZERO = 2.0**-60  # a weight of the whole loss that a term's own weight can undo


class TermHistory:
    """Knows which terms need gradients of their own. It learns from sums over all ranks, so the ranks agree."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self._updates: dict[int, int] = dict(state["updates"]) if state else {}  # by slot, beside other terms
        self._strayed: set[int] = set(state["strayed"]) if state else set()
        self._unread: tuple[Callable[[], Tensor], bool] | None = None

    def note(self, findings: Callable[[], Tensor], *, is_last: bool) -> None:
        """Take a window's `findings_later`. They are read at the next batch, when the device has long had them."""
        self._read()
        self._unread = findings, is_last

    def _read(self) -> None:
        if self._unread is None:
            return
        (fetch, is_last), self._unread = self._unread, None
        weighted, strayed = (set(row.nonzero().ravel().tolist()) for row in fetch())
        self._strayed |= strayed
        for slot in weighted - {SEVERAL} if SEVERAL in weighted else ():
            self._updates[slot] = min(self._updates.get(slot, 0) + is_last, TRIAL_UPDATES)

    def has_had_sum_among_others(self) -> bool:
        """Return whether a loss with the reduction "sum" has been one of several terms."""
        self._read()
        return SUMMED in self._updates

    def kept_apart(self, loss: StepLoss, *, on_all_ranks: bool) -> list[int]:
        """Return the slots whose gradients are kept apart in this batch, and that it has, unless `on_all_ranks`."""
        self._read()
        if on_all_ranks:
            slots = self._strayed | {slot for slot, count in self._updates.items() if count < TRIAL_UPDATES}
            return sorted(slots | (self._updates.keys() & {SUMMED}))
        is_one_of_several = len(loss.declared) > 1
        return [
            slot
            for slot, term in loss.terms.items()
            if term.has_weight
            if slot in self._strayed
            or (is_one_of_several and (slot == SUMMED or self._updates.get(slot, 0) < TRIAL_UPDATES))
        ]

    def state_dict(self) -> dict[str, Any] | None:
        """Return what the constructor takes, or None if every loss has had one term."""
        self._read()
        return (
            {"updates": dict(self._updates), "strayed": sorted(self._strayed)}
            if self._updates or self._strayed
            else None
        )


def weight_gradients(loss: Tensor, weight: Tensor | None, terms: list[tuple[Tensor, Tensor]]) -> list[RemovableHandle]:
    """Weight the coming backward pass of `loss`, but give the gradients of its `terms` their own weights instead."""
    hooks = []
    if weight is not None and terms:
        if loss.dtype is torch.float16:
            raise ValueError("loss: a float16 loss is too narrow to weight its terms apart. Return it in float32.")
        weight = weight.clamp_min(_NEARLY_ZERO)
        terms = [(value, own / weight) for value, own in terms]
    for value, factor in (*terms, (loss, weight)):
        if factor is not None and value.requires_grad:
            hooks.append(value.register_hook(partial(_weighted, factor)))
    return hooks


def _weighted(weight: Tensor, grad: Tensor) -> Tensor:
    return grad * weight.to(grad.device, grad.dtype)


class OwnGradients:
    """The gradients that one update's terms have accumulated apart, by slot."""

    def __init__(self) -> None:
        self._gradients: dict[int, dict[Tensor, Tensor]] = {}
        self._scale = 1.0

    @property
    def slots(self) -> list[int]:
        return list(self._gradients)

    def follow_scale(self, scale: float) -> None:
        """Take the scaler's factor, which the update of another phase may have changed."""
        for gradients in self._gradients.values() if scale != self._scale else ():
            for gradient in gradients.values():
                gradient.mul_(scale / self._scale)
        self._scale = scale

    def accumulate(self, slot: int, loss: Tensor, terms: list[tuple[Tensor, Tensor]], params: Iterable[Tensor]) -> None:
        """Run a backward pass in which only these terms count, with their weights. The graph stays."""
        others = {param: param.grad for param in params}
        own = self._gradients.setdefault(slot, {})
        hooks = weight_gradients(loss, loss.new_zeros((), dtype=torch.float32), terms)
        try:
            for param in others:
                param.grad = own.get(param)
            loss.backward(retain_graph=True)
            own.update({param: param.grad for param in others if param.grad is not None})
        finally:
            for param, gradient in others.items():
                param.grad = gradient
            for hook in hooks:
                hook.remove()

    @torch.no_grad()
    def join(self, slot: int, factor: Tensor) -> None:
        """Add a term's gradients, times `factor`, to the parameters' own."""
        gradients = self._gradients.pop(slot)
        multiply_all([local_shard(gradient) for gradient in gradients.values()], factor)
        for param, gradient in gradients.items():
            param.grad = gradient if param.grad is None else param.grad.add_(gradient)
