"""Several optimizers as one, so that Lightning's automatic optimization can drive them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras.optim.group_values import Group
from lightning_extras.optim.inspection import listed_params, needs_closure, parameters_of
from lightning_extras.optim.pair import OptimSched
from lightning_extras.optim.states import check_optimizer_state

# Each group holds the index of its optimizer, and its place in the combined list. Callbacks that rebuild the groups
# keep these keys, and expect a group that they add to come last.
_OWNER, _PLACE = "lx_owner", "lx_place"

SPARSE_CLIPPING = (
    "gradient_clip_val: this torch can't clip sparse gradients that way. "
    "Drop the clipping, build the embedding with sparse=False, or clip the others in configure_gradient_clipping."
)
CLOSURE_WITH_SCALER = (
    "precision: {} evaluates the loss several times in a step, which a gradient scaler doesn't allow. "
    "Use '32-true' or 'bf16-mixed'."
)
CLOSURE_WITH_ACCUMULATION = (
    "accumulate_grad_batches: {} evaluates the loss several times in a step, and would see only the last batch. "
    "Use 1, with larger batches."
)


class CombinedOptimizer(Optimizer):
    """Steps its `children` in order. They own the groups and the state, and this class reads both from them."""

    def __init__(self, pairs: Collection[OptimSched]) -> None:
        self.children: list[Optimizer] = []  # empty for now, since torch's constructor clears the groups and the state
        super().__init__([{"params": []}], {})
        self.children = [pair.optim for pair in pairs]
        for key in ("betas", "momentum"):  # `LearningRateMonitor` looks here to tell where momentum is kept
            if all(key in child.defaults for child in self.children):
                self.defaults[key] = self.children[0].defaults[key]
        self._owner_of_frozen = {param: index for index, pair in enumerate(pairs) for param in pair.frozen_params}
        self._closure_checks = {child: _ClosureCheck(child) for child in self.children if needs_closure(child)}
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
            child.param_groups = [group for group in groups if group[_OWNER] == index]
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
        for check in self._closure_checks.values():
            check.grads_cleared = True
        for child in self.children:
            if set_to_none and type(child).zero_grad is Optimizer.zero_grad:  # its wrappers cost more than its loop
                for param in parameters_of(child):
                    param.grad = None
            else:
                child.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate `closure` once and step each child. A child such as LBFGS evaluates it as often as it needs."""
        losses = []
        for child in self.active_children():
            if child in self._closure_checks:
                if closure is None:
                    raise ValueError(CLOSURE_WITH_SCALER.format(type(child).__name__))
                losses.append(child.step(partial(self._closure_checks[child].evaluate, closure)))
            else:
                if closure is not None and not losses:
                    losses.append(self._evaluate(closure))
                child.step()
        return losses[0] if losses else None

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        try:
            with torch.enable_grad():
                return closure()
        except NotImplementedError as error:
            if "Sparse" in str(error) and any(p.grad is not None and p.grad.is_sparse for p in parameters_of(self)):
                raise ValueError(SPARSE_CLIPPING) from error
            raise

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the flat state that `state_dict` gives. FSDP2 passes the argument by this name."""
        parts = []
        for index, child in enumerate(self.children):
            groups = [group for group in state_dict["param_groups"] if group.get(_OWNER) == index]
            keys = [key for group in groups for key in group["params"] if key in state_dict["state"]]
            parts.append({"param_groups": groups, "state": {key: state_dict["state"][key] for key in keys}})
            check_optimizer_state(child, parts[-1], f"optimizer {index} ({type(child).__name__})")
        if sum(len(part["param_groups"]) for part in parts) != len(state_dict["param_groups"]):
            raise ValueError(f"optimizer: the saved state has more than these {len(parts)} optimizers. Build the same.")
        for child, part in zip(self.children, parts, strict=True):
            child.load_state_dict(part)


# `AutoResume` stores the class's name, and `LearningRateMonitor` may log under it, so it must stay as released.
CombinedOptimizer.__name__ = "MultiOptimizer"


class _ClosureCheck:
    """Refuses accumulation for an optimizer such as LBFGS. Lightning's closure then doesn't call `zero_grad`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._name, self.grads_cleared = type(optimizer).__name__, False

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        self.grads_cleared = False
        loss = closure()
        if not self.grads_cleared:
            raise ValueError(CLOSURE_WITH_ACCUMULATION.format(self._name))
        return loss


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
