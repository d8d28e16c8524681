"""Load the optimizers' states of a sharded model from what the checkpoint holds.

Lightning would ask it for the state that one step gives each trainable parameter. That drops the moments of a layer
that is frozen at first, and fails for a parameter that has none.
"""

import os
from typing import Any

import torch
from lightning.pytorch.strategies import FSDPStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.packages import is_a
from lightning_extras._utils.nests import map_leaves
from lightning_extras._utils.ranks import is_sharded
from lightning_extras.optim.inspection import GroupNames, named_parameters

State = dict[str, Any]  # an optimizer's, with the parameters' names as keys


def read(strategy: Strategy, path: str, checkpoint: dict[str, Any], names: GroupNames | None) -> list[State]:
    """Return the states in a folder of shards, or in a `checkpoint` that was one file. Every rank must call it."""
    assert strategy.lightning_module is not None
    params = named_parameters(strategy.lightning_module)
    if os.path.isdir(path):
        return _read_folder(path, params)
    states = []
    for index, state in enumerate(checkpoint.get("optimizer_states", [])):
        keys = [key for group in state["param_groups"] for key in group["params"]]
        name_of: dict[Any, Any] = dict(enumerate(params))  # Lightning numbers them in the module's order
        if names:
            name_of = dict(zip(keys, (name for group in names[index] for name in group), strict=True))
        own = {name_of.get(key, key): value for key, value in state["state"].items()}
        groups = [{**one, "params": [name_of.get(key, key) for key in one["params"]]} for one in state["param_groups"]]
        own = {name: _shared_out(value, params.get(name)) for name, value in own.items() if value}
        states.append({"state": own, "param_groups": groups})
    return states


def load(strategy: Strategy, optimizer: Optimizer, state: State) -> None:
    """Load a state that `read` has given. Every rank must call it."""
    if is_a(strategy, FSDPStrategy):  # its parameters are slices of flat ones
        from torch.distributed import fsdp

        assert strategy.model is not None
        whole = fsdp.StateDictType.FULL_STATE_DICT
        with fsdp.FullyShardedDataParallel.state_dict_type(
            strategy.model, whole, optim_state_dict_config=fsdp.FullOptimStateDictConfig(rank0_only=False)
        ):
            state = fsdp.FullyShardedDataParallel.optim_state_dict_to_load(strategy.model, optimizer, state)
    optimizer.load_state_dict(state)


def _room_for(param: Tensor | None, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return an empty state, which is sharded as an optimizer would have made it."""
    if param is None or not is_sharded(param) or not shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    param = param.detach()
    return torch.empty_like(param, dtype=dtype) if shape == param.shape else param.new_empty(shape, dtype=dtype)


def _shared_out(state: Any, param: Tensor | None) -> Any:
    from torch.distributed.tensor import distribute_tensor

    def share(value: Any) -> Any:
        if not isinstance(value, Tensor) or not is_sharded(param) or not value.ndim:
            return value
        room: Any = _room_for(param, value.shape, value.dtype)
        return distribute_tensor(value, room.device_mesh, room.placements, src_data_rank=None)

    return map_leaves(share, state)


def _read_folder(folder: str, params: dict[str, Any]) -> list[State]:
    from torch.distributed import checkpoint  # slow to import

    index, flat = checkpoint.FileSystemReader(folder).read_metadata(), {}  # type: ignore[attr-defined]
    paths = {key: path for key, path in index.planner_data.items() if path[0].startswith("optimizer_")}
    for key, path in paths.items():
        stored: Any = index.state_dict_metadata[key]
        param = params.get(path[2]) if path[1] == "state" else None
        flat[key] = _room_for(param, stored.size, stored.properties.dtype) if hasattr(stored, "size") else None
    checkpoint.load(flat, checkpoint_id=folder)  # type: ignore[attr-defined]
    nested: dict[Any, Any] = {}
    for key, (*parents, last) in paths.items():
        inner = nested
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[last] = flat[key]
    return [{"state": {}, **_with_lists(nested[f"optimizer_{number}"])} for number in range(len(nested))]


def _with_lists(nest: Any) -> Any:
    """In the index, only the items of a list have numbers as keys."""
    if not isinstance(nest, dict):
        return nest
    if nest and all(type(key) is int for key in nest):
        return [_with_lists(nest[key]) for key in sorted(nest)]
    return {key: _with_lists(value) for key, value in nest.items()}
