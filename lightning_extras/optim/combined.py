"""Several optimizers as one, so that Lightning's automatic optimization can drive them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from lightning_extras.optim.group_values import Group
from lightning_extras.optim.optimizers import needs_closure
from lightning_extras.optim.states import check_optimizer_state

# Tags in each group: the index of its optimizer, and its place in the joint list. Callbacks that rebuild the groups
# keep them, and expect a group that they add to come last.
_OWNER, _PLACE = "lx_owner", "lx_place"


class CombinedOptimizer(Optimizer):
    """Steps its `children` in order. Its groups and state are live views: a child replaces its own when it loads.

    `optimizer_by_param` has the child for each parameter that may be added later; any other goes to the last child.
    """

    def __init__(self, children: Sequence[Optimizer], optimizer_by_param: Mapping[Tensor, int]) -> None:
        # `LearningRateMonitor` looks here to tell where momentum is kept.
        shared = [key for key in ("betas", "momentum") if all(key in child.defaults for child in children)]
        self.__setstate__({"defaults": {key: children[0].defaults[key] for key in shared}})
        self.children = list(children)
        vars(self)["step"] = self._step  # torch's wrapper, for hooks and the profiler, is around each child's already
        self.runner: Any = None  # takes the turns under `AlternatingMixin`; here it lives as long as the fit
        self._optimizer_by_param = optimizer_by_param
        self._needs_closure = [needs_closure(child) for child in children]
        self._shown: list[int | None] = [None]  # in a list, to be shared with Lightning's wrapper
        self._zeroed = [False]
        place = 0
        for index, child in enumerate(children):
            for group in child.param_groups:
                group[_OWNER], group[_PLACE] = index, place
                place += 1

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "step"}

    def register_step_pre_hook(self, hook: Any) -> RemovableHandle:
        vars(self).pop("step", None)
        return super().register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> RemovableHandle:
        vars(self).pop("step", None)
        return super().register_step_post_hook(hook)

    @contextmanager
    def only(self, index: int) -> Iterator[None]:
        """Show and step one child, so that clipping, the scaler and callbacks see no other."""
        self._shown[0] = index
        try:
            yield
        finally:
            self._shown[0] = None

    def _indices(self) -> Iterable[int]:
        return range(len(self.children)) if self._shown[0] is None else (self._shown[0],)

    @property
    def param_groups(self) -> list[Group]:
        groups = [group for index in self._indices() for group in self.children[index].param_groups]
        return sorted(groups, key=lambda group: group.get(_PLACE, len(groups)))

    @param_groups.setter
    def param_groups(self, groups: list[Group]) -> None:
        known = {param for group in self.param_groups for param in group["params"]}
        for index, child in enumerate(self.children):
            child.param_groups = [group for group in groups if group[_OWNER] == index]
        for param in {param for group in groups for param in group["params"]} - known:
            param.requires_grad_(True)  # a resumed `BaseFinetuning` puts back what it had unfrozen, but still frozen

    @property
    def state(self) -> _JointState:  # type: ignore[override]
        return _JointState(self.children)

    def add_param_group(self, param_group: Group) -> None:
        """Add the group to the optimizer that its parameters were planned for, in parts if there are several."""
        params = [param_group["params"]] if isinstance(param_group["params"], Tensor) else list(param_group["params"])
        if not {param for group in self.param_groups for param in group["params"]}.isdisjoint(params):
            raise ValueError("add_param_group: some of the parameters are in a group already. Add only new ones.")
        name = param_group.get("name", f"added{len(self.param_groups)}")
        for index, child in enumerate(self.children):
            if own := [
                param for param in params if self._optimizer_by_param.get(param, len(self.children) - 1) == index
            ]:
                place, known = len(self.param_groups), len(child.param_groups)
                child.add_param_group(param_group | {"params": own, "name": name})
                for offset, group in enumerate(child.param_groups[known:]):
                    group[_OWNER], group[_PLACE] = index, place + offset

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of every child, shown or not."""
        self._zeroed[0] = True
        for child in self.children:
            if set_to_none and type(child).zero_grad is Optimizer.zero_grad:  # whose wrappers cost more than its loop
                for group in child.param_groups:
                    for param in group["params"]:
                        param.grad = None
            else:
                child.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate `closure` once and step each child. A child such as LBFGS evaluates it as often as it needs."""
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, evaluated = None, False
        for index in self._indices():
            child = self.children[index]
            if self._needs_closure[index]:
                result = child.step(self._repeatable(closure, child))
                loss = loss if evaluated else result
            else:
                if closure is not None and not evaluated:
                    loss = self._evaluate(closure)
                child.step()
            evaluated = True
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        try:
            with torch.enable_grad():
                return closure()
        except NotImplementedError as error:
            grads = [param.grad for group in self.param_groups for param in group["params"]]
            if "Sparse" in str(error) and any(grad is not None and grad.is_sparse for grad in grads):
                raise ValueError(SPARSE_CLIPPING) from error
            raise

    def _repeatable(self, closure: Callable[[], Any] | None, child: Optimizer) -> Callable[[], Any]:
        name = type(child).__name__
        if closure is None:
            raise ValueError(CLOSURE_WITH_SCALER.format(name))

        def evaluate() -> Any:
            self._zeroed[0] = False
            loss = closure()
            if not self._zeroed[0]:
                raise ValueError(CLOSURE_WITH_ACCUMULATION.format(name))
            return loss

        return evaluate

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


class _JointState(MutableMapping[Tensor, Any]):
    """The children's states as one mapping."""

    def __init__(self, children: list[Optimizer]) -> None:
        self._children = children

    def _state_of(self, param: Tensor) -> MutableMapping[Tensor, Any]:
        for child in self._children:
            if param in child.state:
                return child.state
        for child in self._children:
            if any(param is member for group in child.param_groups for member in group["params"]):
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
