"""Several optimizers as one, which step together or take turns, for Lightning's automatic optimization."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import drop_gradients
from lightning_extras.optim.inspection import (
    check_optimizer_state,
    has_own_state_dict,
    listed_params,
    needs_closure,
    parameters_of,
)
from lightning_extras.optim.steps import CLOSURE_WITH_ACCUMULATION, CLOSURE_WITH_SCALER, ClosureSteps
from lightning_extras.schedules.driver import ScheduleDriver
from lightning_extras.schedules.group_values import Group

# Each group holds the index of its optimizer, and its place in the combined list. Callbacks that rebuild the groups
# keep these keys, and expect a group that they add to come last.
_OWNER, _PLACE = "lx_owner", "lx_place"
_OWN_STATES = "lx_children"

SPARSE_CLIPPING = (
    "gradient_clip_val: this torch can't clip sparse gradients that way. "
    "Drop the clipping, build the embedding with sparse=False, or clip the others in configure_gradient_clipping."
)


class CombinedOptimizer(Optimizer):
    """Steps its `children` in order. They own the groups and the state, and this class reads both from them."""

    def __init__(self, drivers: Collection[ScheduleDriver]) -> None:
        self.children: list[Optimizer] = []  # empty for now, since torch's constructor clears the groups and the state
        super().__init__([{"params": []}], {})
        self.children = [driver.optimizer for driver in drivers]
        for key in ("betas", "momentum"):  # `LearningRateMonitor` looks here to tell where momentum is kept
            if all(key in child.defaults for child in self.children):
                self.defaults[key] = self.children[0].defaults[key]
        self._owner_of_frozen = {param: index for index, driver in enumerate(drivers) for param in driver.frozen_params}
        self._has_cleared_grads = False  # in the latest call of a closure
        if any(hasattr(child, "consolidate_state_dict") for child in self.children):
            self.consolidate_state_dict = self._consolidate  # Lightning looks for this name
        names: Counter[str] = Counter()
        for index, child in enumerate(self.children):
            for group in child.param_groups:
                group[_OWNER], group[_PLACE] = index, names.total()
                name = group.get("name", type(child).__name__)  # `LearningRateMonitor` needs distinct names
                names[name] += 1
                group["name"] = name if names[name] == 1 else f"{name}-{names[name]}"

    def __getstate__(self) -> dict[str, Any]:
        # A torch scheduler puts a wrapper around `step`, which can't be pickled.
        return {key: value for key, value in vars(self).items() if key != "step"}

    def active_children(self) -> list[Optimizer]:
        """Return the children that `step` updates, and whose groups clipping, the scaler and callbacks see."""
        return self.children

    @property
    def param_groups(self) -> list[Group]:
        groups = [group for child in self.active_children() for group in child.param_groups]
        return sorted(groups, key=lambda group: group.get(_PLACE, len(groups)))

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        before = set(parameters_of(self))
        for index, child in enumerate(self.children):
            child.param_groups[:] = [group for group in groups if group[_OWNER] == index]  # a wrapper shares the list
        for param in set(parameters_of(self)) - before:
            param.requires_grad_(True)  # a resumed `BaseFinetuning` puts its groups back, but leaves them frozen

    @property  # type: ignore[override]
    def state(self) -> _CombinedState:
        return _CombinedState(self.children)

    @state.setter
    def state(self, state: Mapping[Tensor, Any]) -> None:
        state = dict(state)
        self.state.clear()
        self.state.update(state)

    def add_param_group(self, param_group: Group) -> None:
        """Add each parameter to the child that the config has for it, or else to the last child."""
        params = listed_params(param_group)
        if not set(parameters_of(self)).isdisjoint(params):
            raise ValueError("add_param_group: some of the parameters are in a group already. Add only new ones.")
        name = param_group.get("name", f"added{len(self.param_groups)}")
        for index, child in enumerate(self.children):
            own = [param for param in params if self._owner_of_frozen.get(param, len(self.children) - 1) == index]
            if own:
                first_place, count = len(self.param_groups), len(child.param_groups)
                child.add_param_group(param_group | {"params": own, "name": name})
                for place, group in enumerate(child.param_groups[count:], first_place):
                    group[_OWNER], group[_PLACE] = index, place

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of every child, active or not."""
        self._has_cleared_grads = True
        for child in self.children:
            if set_to_none and type(child).zero_grad is Optimizer.zero_grad:  # its wrappers cost more than its loop
                drop_gradients(child)
            else:
                child.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate `closure` once and step each child. A child such as LBFGS evaluates it as often as it needs."""
        steps = ClosureSteps(None if closure is None else partial(self._evaluate, closure), self._check_repeat)
        for child in self.active_children():
            if closure is None and needs_closure(child):
                raise ValueError(CLOSURE_WITH_SCALER.format(type(child).__name__))
            steps.step(child)
        return steps.loss

    def _check_repeat(self, child: Optimizer) -> None:
        """Refuse accumulation after a child's own evaluation. Lightning's closure then doesn't call `zero_grad`."""
        if not self._has_cleared_grads:
            raise ValueError(CLOSURE_WITH_ACCUMULATION.format(type(child).__name__))

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        self._has_cleared_grads = False
        try:
            with torch.enable_grad():
                return closure()
        except NotImplementedError as error:
            if "Sparse" in str(error) and any(p.grad is not None and p.grad.is_sparse for p in parameters_of(self)):
                raise ValueError(SPARSE_CLIPPING) from error
            raise

    def _consolidate(self, to: int = 0) -> None:
        for child in self.children:
            if hasattr(child, "consolidate_state_dict"):
                child.consolidate_state_dict(to)

    def state_dict(self) -> dict[str, Any]:
        """Return the flat state that one optimizer would have, and the state of each child that has its own form."""
        state_dict = super().state_dict()
        for index, child in enumerate(self.children):
            if has_own_state_dict(child):
                state_dict.setdefault(_OWN_STATES, {})[index] = child.state_dict()
            if hasattr(child, "consolidate_state_dict"):  # its `state` is a stale part of what it last loaded
                for key in _part_of(state_dict, index)["state"]:
                    del state_dict["state"][key]
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` gives. FSDP2 passes the argument by this name."""
        parts = [_part_of(state_dict, index) for index in range(len(self.children))]
        for index, child in enumerate(self.children):
            check_optimizer_state(child, parts[index], f"optimizer {index} ({type(child).__name__})")
        if sum(len(part["param_groups"]) for part in parts) != len(state_dict["param_groups"]):
            raise ValueError(f"optimizer: the saved state has more than these {len(parts)} optimizers. Build the same.")
        for index, child in enumerate(self.children):
            child.load_state_dict(state_dict.get(_OWN_STATES, {}).get(index, parts[index]))


def _part_of(state_dict: dict[str, Any], index: int) -> dict[str, Any]:
    """Return one child's part of the flat state."""
    groups = [group for group in state_dict["param_groups"] if group.get(_OWNER) == index]
    keys = [key for group in groups for key in group["params"] if key in state_dict["state"]]
    return {"param_groups": groups, "state": {key: state_dict["state"][key] for key in keys}}


class _CombinedState(MutableMapping[Tensor, Any]):
    """The children's states as one mapping."""

    def __init__(self, children: list[Optimizer]) -> None:
        self._children = children

    def _state_of(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for child in self._children:
            if param in child.state:
                return child.state
        for child in self._children:
            if param in set(parameters_of(child)):
                return child.state
        raise KeyError(param)

    def __getitem__(self, param: Tensor) -> Any:
        return self._state_of(param)[param]

    def __setitem__(self, param: Tensor, value: Any) -> None:
        self._state_of(param)[param] = value

    def __delitem__(self, param: Tensor) -> None:
        del self._state_of(param)[param]

    def __contains__(self, param: object) -> bool:
        return any(param in child.state for child in self._children)

    def __iter__(self) -> Iterator[Tensor]:
        return (param for child in self._children for param in child.state)

    def __len__(self) -> int:
        return sum(len(child.state) for child in self._children)


@dataclass(frozen=True)
class Phases:
    """Optimizer labels in the order of their turns: one a step, or all in each step with `same_batch`."""

    order: tuple[str, ...]
    same_batch: bool

    def positions(self, step: int) -> Sequence[int]:
        """Return the positions in `order` that run in a step.

        >>> [Phases(("critic", "critic", "generator"), False).positions(step) for step in (1, 2, 3)]
        [[1], [2], [0]]
        """
        return range(len(self.order)) if self.same_batch else [step % len(self.order)]

    def updates_per_step(self, label: str) -> tuple[int, ...]:
        """Return an optimizer's number of updates in each step of the cycle."""
        return (self.order.count(label),) if self.same_batch else tuple(int(item == label) for item in self.order)


class AlternatingOptimizer(CombinedOptimizer):
    """Steps each phase's optimizer on the gradients of that phase alone.

    A phase's backward pass reaches the idle parameters too. Their gradients are discarded; freezing them instead would
    break FSDP2, and losses that differentiate through them. While batches accumulate, each position's gradients are
    set aside during the others' turns.
    """

    def __init__(self, drivers: dict[str, ScheduleDriver], phases: Phases, scaler: GradScaler | None) -> None:
        self.phases, self._scaler = phases, scaler
        self.stepping: int | None = None  # the position whose update is under way; None while batches accumulate
        self._driver_at = [drivers[label] for label in phases.order]
        self.position: int | None = None  # the position whose gradients the parameters have
        self._has_loss: dict[int, bool] = {}  # by position: whether any batch since its last update had a loss
        self._set_aside: dict[int, tuple[dict[Tensor, Tensor], float]] = {}  # others' gradients, and their loss scale
        super().__init__(drivers.values())

    def active_children(self) -> list[Optimizer]:
        return self.children if self.stepping is None else [self._driver_at[self.stepping].optimizer]

    def idle_params(self, position: int) -> list[Tensor]:
        """Return the parameters that a position doesn't train."""
        return parameters_of(*(child for child in self.children if child is not self._driver_at[position].optimizer))

    def reset_accumulation(self) -> None:
        """Forget the gradients of an accumulation that was broken off."""
        self.position, self._set_aside, self._has_loss = None, {}, {}

    def note_batch(self, position: int, *, has_loss: bool) -> None:
        """Note whether a position has a loss in this batch. If it has none in any, its turn makes no update."""
        self._has_loss[position] = self._has_loss.get(position, False) or has_loss

    def switch_gradients(self, position: int) -> None:
        """Give the parameters the gradients that this position has accumulated."""
        if position == self.position:
            return
        if self.position is not None:
            own = parameters_of(self._driver_at[self.position].optimizer)
            self._set_aside[self.position] = {p: p.grad for p in own if p.grad is not None}, self._loss_scale()
        self.position = position
        for param in parameters_of(*self.children):
            param.grad = None
        if position in self._set_aside:
            grads, scale = self._set_aside.pop(position)
            change = self._loss_scale() / scale  # another phase's update may have changed the scale
            for param, grad in grads.items():
                param.grad = grad if change == 1 else grad.mul_(change)

    def _loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def run_phase(
        self, position: int, step: Callable[..., Any], closure: Callable[[], Any], on_any_rank: Callable[[bool], bool]
    ) -> None:
        """Run one position's update. `step` is Lightning's, with its scaler, hooks and clipping."""
        self.switch_gradients(position)
        self.stepping = position
        try:
            loss = closure()
            has_loss = on_any_rank(self._has_loss.get(position, True))
            for param in self.idle_params(position) if has_loss else parameters_of(*self.children):
                param.grad = None
            if has_loss:
                step(closure=lambda: loss)
        finally:
            self.stepping = self.position = None
            self._has_loss.pop(position, None)
        self._driver_at[position].after_update()


def phase_of(trainer: Trainer) -> int | None:
    """Return the position of the phase whose gradients are being made, or None if the optimizers take no turns."""
    optimizer = trainer.optimizers[0] if trainer.optimizers else None
    return optimizer.position if isinstance(optimizer, AlternatingOptimizer) else None
