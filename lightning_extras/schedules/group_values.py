"""The only code that writes the rates, or other scheduled values, of parameter groups.

A group's rate is its scheduled rate times `StepDecay`'s factor. Users and callbacks may write `group["lr"]` at any
time too. That can be noticed only by comparing the rate with the one last written here, and theirs then counts.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]

# These are kept in the groups, so that the optimizer's checkpoint has them.
DECAY = "lx_decay"  # StepDecay's factor
_UNDECAYED = "lx_undecayed_lr"  # the rate without that factor
_FOLLOWS = "lx_follows"  # in a group added later: its given rate, the first group's at that time, and its last rate
_BETAS = {"beta1": 0, "beta2": 1, "beta3": 2}  # these stand for the items of `betas`


def stored_key(key: str) -> str:
    """Return the key of torch's groups that holds a number.

    >>> stored_key("beta1"), stored_key("momentum")
    ('betas', 'momentum')
    """
    return "betas" if key in _BETAS else key


def numbers_in(group: Group) -> dict[str, float]:
    """Return the settings of a group that are single numbers, and each item of its `betas`."""
    values = dict(zip(_BETAS, group.get("betas") or (), strict=False)) | group
    return {
        key: float(value)
        for key, value in values.items()
        if type(value) in (int, float) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def rates(groups: Iterable[Group]) -> list[float]:
    """Return the groups' rates as numbers."""
    return [float(group["lr"]) for group in groups]


def set_values(groups: Iterable[Group], key: str, values: Iterable[float]) -> None:
    """Set `key` in each group. A tensor is changed in place, since a compiled or captured step holds on to it."""
    for group, value in zip(groups, values, strict=False):
        if key in group or key not in _BETAS:
            group[key] = _replaced(group[key], value)
        else:
            betas = list(group["betas"])
            betas[_BETAS[key]] = _replaced(betas[_BETAS[key]], value)
            group["betas"] = tuple(betas)


def _replaced(old: Any, value: float) -> Any:
    return old.fill_(value) if isinstance(old, Tensor) else value


def set_decay(group: Group, factor: float, *, included: float = 1.0) -> None:
    """Make the rate `factor` times the undecayed one. `included` is the factor that a new group's rate already has."""
    rate, present = float(group["lr"]), group.get(DECAY, included)
    base = group.get(_UNDECAYED, rate)
    if present and base * present != rate:  # someone else has set the rate
        base = rate / present
    group[DECAY], group[_UNDECAYED] = factor, base
    set_values([group], "lr", [base * factor])


@contextmanager
def undecayed(optimizer: Optimizer) -> Iterator[None]:
    """Take `StepDecay`'s factor out of the rates for a `with` block, and apply it to the new rates afterwards.

    Otherwise a scheduler that overwrites the rate would lose the decay, while one that multiplies it would keep it.
    """
    decayed = [(group, group[DECAY]) for group in optimizer.param_groups if group.get(DECAY, 1) != 1]
    for group, _ in decayed:
        set_decay(group, 1.0)
    try:
        yield
    finally:
        for group, factor in decayed:
            set_decay(group, factor)


class ScheduledGroups:
    """The groups that an optimizer had when its scheduler was built."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._count = len(optimizer.param_groups)

    @contextmanager
    def edit(self) -> Iterator[list[Group]]:
        """Yield the scheduled groups with undecayed rates, for a scheduler to change.

        Groups that were added later are hidden meanwhile, since most of torch's schedulers crash on them. Afterwards
        they follow the first group in proportion, but never rise above the rate that they were given.
        """
        groups = self._optimizer.param_groups
        with undecayed(self._optimizer):
            if len(groups) == self._count:
                yield groups
                return
            first_rate = float(groups[0]["lr"])
            added = groups[self._count :]
            del groups[self._count :]  # in place, since a wrapper shares this list with the optimizer inside it
            try:
                yield groups
            finally:
                groups += added
            for group in added:
                _follow(group, first_rate, float(groups[0]["lr"]))


def _follow(group: Group, first_rate_before: float, first_rate: float) -> None:
    given, reference, written = group.get(_FOLLOWS, (None, None, None))
    if written != float(group["lr"]):  # the group is new, or someone else has set its rate
        given, reference = float(group["lr"]), first_rate_before
    factor = min(1.0, first_rate / reference) if reference else 1.0
    set_values([group], "lr", [given * factor])
    group[_FOLLOWS] = (given, reference, float(group["lr"]))
