"""Give each parameter its own optimizer state back: by its name, and in the type that it had."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import is_a
from lightning_extras.checkpoints.nonfinite import WEIGHTS
from lightning_extras.checkpoints.reading import STATE_KEY
from lightning_extras.config.descriptions import digest
from lightning_extras.config.errors import list_some
from lightning_extras.optim.inspection import (
    GroupNames,
    children_of,
    group_names,
    named_parameters,
    parameters_of,
    wrapped_by,
)
from lightning_extras.resume import sharded_optimizers
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.run import Run


class OptimizerStates(StatePart):
    """The names of the parameters in each group. torch knows them only by their places.

    Before a state is loaded, its optimizer gets the groups that it had, in their order. That includes those that a hook
    has added.
    """

    key = "groups"
    phase = Phase.FIRST_EPOCH

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stand_ins: dict[Tensor, str] = {}  # for the parameters that come only with the attributes
        strategy = self.trainer.strategy
        if is_a(strategy, ModelParallelStrategy, FSDPStrategy):
            run.patches.enter_context(loop.around(self.trainer, Point.LOAD_FILE, self._load_beside_shards))
        else:
            run.patches.enter_context(loop.around(self.trainer, Point.LOAD_OPTIMIZERS, self._load))
        if is_a(strategy, ModelParallelStrategy):
            run.patches.enter_context(loop.around(self.trainer, Point.OPTIMIZER_STATE, _without_first_step))

    def state_dict(self, save: SavePoint) -> dict[str, Any]:
        return {"names": self._names(), "built": _digest(self.run.built_groups)}

    def _names(self) -> GroupNames:
        return group_names(self.trainer, self.run.built_params)

    def _load(self, load: Callable[..., None], checkpoint: dict[str, Any]) -> None:
        names = self.saved["names"] if self.saved else self._names_by_weights(list(checkpoint.get("state_dict", ())))
        if self.run.checkpoint and self._should_regroup(names, self.saved):
            states = list(checkpoint["optimizer_states"])
            for index, (optimizer, own) in enumerate(zip(self.trainer.optimizers, names, strict=True)):
                if hasattr(optimizer, "consolidate_state_dict") and optimizer in children_of(optimizer):
                    states[index] = _renumbered(states[index], own, self._names()[index])
                else:
                    self._regroup(optimizer, own, checkpoint["state_dict"])
            checkpoint = {**checkpoint, "optimizer_states": states}
        with self._keeping_types(checkpoint.get(WEIGHTS[1], checkpoint.get(WEIGHTS[0], {}))):
            load(checkpoint)

    def _load_beside_shards(self, load: Callable[..., dict[str, Any]], path: Any, **options: Any) -> dict[str, Any]:
        """Have the strategy load only the weights. It would load the states into those of a first step."""
        strategy, optimizers = self.trainer.strategy, self.trainer.optimizers
        with loop.without_optimizers(self.trainer):
            checkpoint = load(path, **options)
        saved = checkpoint.get(STATE_KEY, {}).get(self.key)
        states = sharded_optimizers.read(strategy, str(path), checkpoint, saved and saved["names"])
        if len(states) != len(optimizers):
            raise ValueError(f"AutoResume: {path!r} has the state of {len(states)} optimizers, not {len(optimizers)}.")
        names = [[group["params"] for group in state["param_groups"]] for state in states]
        regroups = self._should_regroup(names, saved)
        with self._keeping_types({}):
            for optimizer, state, own in zip(optimizers, states, names, strict=True):
                if regroups:
                    self._regroup(optimizer, own, {})
                sharded_optimizers.load(strategy, optimizer, state)
        return checkpoint

    def _names_by_weights(self, keys: list[str]) -> GroupNames:
        """For a checkpoint without names: a group that follows the module's order had that of the saved weights."""
        saved_places = {key: place for place, key in enumerate(keys)}
        places = {name: place for place, name in enumerate(named_parameters(self.module))}

        def as_saved(names: list[Any]) -> list[Any]:
            is_in_order = saved_places.keys() >= set(names) and names == sorted(names, key=places.__getitem__)
            return sorted(names, key=saved_places.__getitem__) if is_in_order else names

        return [list(map(as_saved, groups)) for groups in self._names()]

    def _should_regroup(self, names: GroupNames, saved: dict[str, Any] | None) -> bool:
        """Return False where the places are all there is to go by, and raise if the program has other groups now."""
        now = self._names()
        if names == now or len(names) != len(now):
            return False
        if _digest(names) == _digest(now) or (saved and saved["built"] == _digest(self.run.built_groups)):
            return True
        old, new = ({name: place for place, group in _groups(one) for name in group} for one in (names, now))
        if not old.keys() <= {None, *named_parameters(self.module)}:  # the layers have been renamed
            return False
        moved = [str(name) for name in old | new if old.get(name) != new.get(name)]
        raise ValueError(
            f"AutoResume: the optimizer config has changed since {self.run.path!r}: the groups differ in "
            f"{list_some(moved)}.\nTheir moments would not fit. Undo the change, or start afresh in another dirpath."
        )

    def _regroup(self, optimizer: Optimizer, groups: list[list[str | None]], weights: Mapping[str, Tensor]) -> None:
        params = named_parameters(self.module)
        named = set(params.values())
        unnamed = iter([param for param in parameters_of(optimizer) if param not in named])

        def find(name: str | None) -> Tensor | None:
            if name is None or name in params or name not in weights:
                return next(unnamed, None) if name is None else params.get(name)
            stand_in = nn.Parameter(torch.empty_like(weights[name], device=self.trainer.strategy.root_device))
            self._stand_ins[stand_in] = name
            return stand_in

        for index, names in enumerate(groups):
            members = [param for name in names if (param := find(name)) is not None]
            if index < len(optimizer.param_groups):
                optimizer.param_groups[index]["params"][:] = members
            else:
                optimizer.add_param_group({"params": members})

    @contextlib.contextmanager
    def _keeping_types(self, weights: Mapping[str, Any]) -> Iterator[None]:
        """Undo torch's cast of a state to its parameter's type, unless the state had the type of the saved weight."""
        optimizers = children_of(*self.trainer.optimizers)
        optimizers += [inner for optimizer in optimizers for inner in wrapped_by(optimizer)]
        params = named_parameters(self.module)
        old_types: dict[Tensor, Any] = {params[name]: weights[name].dtype for name in params.keys() & weights.keys()}
        given: dict[Optimizer, dict[str, Any]] = {}

        def after_load(optimizer: Optimizer) -> None:
            saved = given.pop(optimizer)
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for param, key in zip(parameters_of(optimizer), keys, strict=False):
                if (state := saved["state"].get(key)) and param in optimizer.state:  # ZeRO has None for other ranks
                    loaded = optimizer.state[param]
                    optimizer.state[param] = _as_saved(loaded, state, old_types.get(param, param.dtype))

        with contextlib.ExitStack() as hooks:
            for optimizer in optimizers:
                with contextlib.suppress(AttributeError):  # a wrapper that has skipped torch's constructor
                    hooks.enter_context(optimizer.register_load_state_dict_pre_hook(given.__setitem__))
                    hooks.enter_context(optimizer.register_load_state_dict_post_hook(after_load))
            yield

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Swap the stand-ins for their parameters."""
        params = named_parameters(self.module)
        for optimizer in children_of(*self.trainer.optimizers) if self._stand_ins else ():
            for group in optimizer.param_groups:
                for index, stand_in in enumerate(group["params"]):
                    if (param := params.get(self._stand_ins.get(stand_in, ""))) is not None:
                        group["params"][index] = param
                        if stand_in in optimizer.state:
                            optimizer.state[param] = optimizer.state.pop(stand_in)
        self._stand_ins = {}

    def on_first_epoch(self) -> None:
        if self.run.path is not None and not self.run.saved.get("attributes"):
            _unfreeze_added_groups(self.trainer, self.run.built.get("groups", []))


def _groups(names: GroupNames) -> Iterator[tuple[tuple[int, int], list[str | None]]]:
    return (((i, j), group) for i, groups in enumerate(names) for j, group in enumerate(groups))


def _digest(names: GroupNames) -> str:
    """Return a digest of which parameters are together in a group, whatever their order."""
    return digest([sorted(sorted(map(str, group)) for group in groups) for groups in names])


def _renumbered(state: dict[str, Any], old: list[list[str | None]], new: list[list[str | None]]) -> dict[str, Any]:
    """Return ZeRO's state for today's order. That optimizer has shared out its parameters already."""
    places = {name: place for place, name in enumerate(name for group in old for name in group)}
    old_places = [places.get(name, place) for place, name in enumerate(name for group in new for name in group)]
    return {**state, "state": {new: state["state"][old] for new, old in enumerate(old_places) if old in state["state"]}}


def _as_saved(loaded: Any, saved: Any, weight_type: torch.dtype) -> Any:
    if isinstance(saved, Tensor):
        return loaded if saved.dtype in (loaded.dtype, weight_type) else saved.to(loaded.device, copy=True)
    if isinstance(saved, dict):
        for key in saved.keys() & loaded.keys() - {"step"}:
            loaded[key] = _as_saved(loaded[key], saved[key], weight_type)
    elif type(saved) in (list, tuple):
        return type(saved)(_as_saved(*pair, weight_type) for pair in zip(loaded, saved, strict=True))
    return saved if isinstance(saved, str) else loaded  # torch takes a text apart


def _without_first_step(state_of: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
    """To save an optimizer without a state, torch would take a step, which Adam counts."""
    if optimizer.state or not (params := parameters_of(optimizer)):
        return state_of(optimizer)
    optimizer.state[params[0]] = {}
    try:
        return state_of(optimizer)
    finally:
        del optimizer.state[params[0]]


def _unfreeze_added_groups(trainer: Trainer, built: list[int]) -> None:
    """Make the layers trainable that a fine-tuning callback has added to an optimizer, if no attributes say so.

    `built` is the number of groups that each optimizer had when it was built.
    """
    if not callbacks_of(trainer, BaseFinetuning):
        return
    groups = [
        group for one, count in zip(trainer.optimizers, built, strict=False) for group in one.param_groups[count:]
    ]
    added = {param for group in groups for param in group["params"]}
    for layer in trainer.lightning_module.modules():
        own = list(layer.parameters(recurse=False))
        for param in added.intersection(own):
            param.requires_grad_(True)
        if own and added.issuperset(own) and not list(layer.children()):
            BaseFinetuning.make_trainable(layer)  # which turns a norm layer's statistics on too
