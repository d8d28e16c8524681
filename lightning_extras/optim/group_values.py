"""Reading and writing the rates of parameter groups, so that schedulers and a decay on top of them don't collide.

A decayed group keeps the factor and its undecayed rate beside `lr`, so checkpoints carry both. Schedulers step on the
undecayed rate: one that overwrites the rate would otherwise lose the decay, and one that multiplies it would not.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]
DECAY = "lx_decay"
_UNDECAYED = "lx_undecayed_lr"
_FOLLOWS = "lx_follows"


def rates(groups: Iterable[Group]) -> list[float]:
    """Return the groups' rates as numbers."""
    return [float(group["lr"]) for group in groups]


def set_rate(group: Group, rate: float) -> None:
    """Set a group's rate, in place where it is a tensor, which a compiled or captured step holds on to."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def set_decay(group: Group, factor: float, *, included: float = 1.0) -> None:
    """Make the rate `factor` times the undecayed one. `included` is the factor in a rate that was never decayed."""
    rate, present = float(group["lr"]), group.get(DECAY, included)
    base = group.get(_UNDECAYED, rate)
    if present and base * present != rate:  # someone else has set the rate
        base = rate / present
    group[DECAY], group[_UNDECAYED] = factor, base
    set_rate(group, base * factor)


@contextmanager
def undecayed(groups: Iterable[Group]) -> Iterator[None]:
    """Show the undecayed rates, and decay whatever they have become at the end."""
    held = [(group, group[DECAY]) for group in groups if group.get(DECAY, 1) != 1]
    for group, _ in held:
        set_decay(group, 1.0)
    try:
        yield
    finally:
        for group, factor in held:
            set_decay(group, factor)


def scheduling(optimizer: Optimizer, known: int) -> AbstractContextManager[None]:
    """Let a scheduler work on the undecayed rates of the `known` groups that it was made for.

    Most of torch's schedulers crash on a group that is added later. Such a group is hidden from them, and follows the
    first group in proportion, but never above the rate that it was given.
    """
    groups = optimizer.param_groups
    if len(groups) != known:
        return _without_late_groups(optimizer, known)
    return undecayed(groups) if DECAY in groups[0] else nullcontext()


@contextmanager
def _without_late_groups(optimizer: Optimizer, known: int) -> Iterator[None]:
    groups = optimizer.param_groups
    with undecayed(groups):
        before = float(groups[0]["lr"])
        optimizer.param_groups = groups[:known]
        try:
            yield
        finally:
            optimizer.param_groups = groups
        for group in groups[known:]:
            given, anchor, written = group.get(_FOLLOWS, (None, None, None))
            if written != float(group["lr"]):
                given, anchor = float(group["lr"]), before
            set_rate(group, given * min(1.0, float(groups[0]["lr"]) / anchor) if anchor else given)
            group[_FOLLOWS] = (given, anchor, float(group["lr"]))
