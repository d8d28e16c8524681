"""Use torch's fused optimizer kernels for as long as they are known to give what its default ones would.

The kernels check little: they crash on sparse gradients, and on the CPU they pair the wrong elements of tensors that
are laid out differently. So each group is checked before each step, and one that fails stays unfused from then on.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from lightning_extras.optim.steps import before_each_update
from lightning_extras.schedules.group_values import Group

_FUSED_ON_CPU = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
_FUSED_ON_CUDA = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_PLAIN, _WIDE = (nn.Parameter, Tensor), (torch.float32, torch.float64)
# With momentum, fused SGD crashes once a parameter gets its first gradient later than the others.
_UNSAFE_OPTIONS = ("momentum", "foreach", "differentiable", "capturable")


def fuse_where_safe(optimizer: Optimizer, given: Iterable[Mapping[str, Any]]) -> None:
    """Fuse a new optimizer, unless the options and groups that it was `given` choose a kernel or hold a tensor.

    This sets the flags after construction. With `fused=True` the constructor would also promise the gradient scaler
    to unscale inside the kernel, which rules out clipping under Lightning and any later switch to the default kernel.
    """
    if type(optimizer) not in _FUSED_ON_CPU:
        return
    for options in given:
        if "fused" in options or "foreach" in options or any(map(_holds_tensor, _settings(options))):
            return
    for group in optimizer.param_groups:
        group["fused"] = True
    _unfuse_unsafe_groups(optimizer)
    if all(group["fused"] for group in optimizer.param_groups):
        optimizer.defaults["fused"] = True  # for groups that are added later
    before_each_update(optimizer, _prepare_step)


def _settings(options: Mapping[str, Any]) -> list[Any]:
    return [value for key, value in options.items() if key != "params"]


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, list | tuple) and any(map(_holds_tensor, value)))


def _prepare_step(optimizer: Optimizer) -> None:
    _unfuse_unsafe_groups(optimizer)
    for group in optimizer.param_groups:
        if group.get("fused"):  # the kernels don't tell autograd, which would go on to use a stale graph in silence
            increment_version([param for param in group["params"] if param.grad is not None])


def _unfuse_unsafe_groups(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if group.get("fused") and not _is_safe(optimizer, group):
            group["fused"] = None
            for param in group["params"]:
                state = optimizer.state.get(param, {})
                if "step" in state and not group.get("capturable"):  # the default kernels count steps on the CPU
                    state["step"] = state["step"].cpu()


def _is_safe(optimizer: Optimizer, group: Group) -> bool:
    """Rule out lazy and sharded tensors, gaps in memory, and 16 bits, which the fused kernels round differently."""
    if any(map(group.get, _UNSAFE_OPTIONS)):
        return False
    states = optimizer.state
    for param in group["params"]:
        if type(param) not in _PLAIN or (dtype := param.dtype) not in _WIDE or param.layout is not torch.strided:
            return False
        if not (param.is_cpu or (param.is_cuda and type(optimizer) in _FUSED_ON_CUDA)):
            return False
        if not (param.is_contiguous() or param.is_contiguous(memory_format=torch.channels_last)):
            return False
        if (grad := param.grad) is None:
            continue
        shape, stride = param.shape, param.stride()
        if type(grad) is not Tensor or grad.layout is not torch.strided:
            return False
        for key, value in (("grad", grad), *states.get(param, {}).items()):
            if key == "step" or not isinstance(value, Tensor):
                continue
            if value.stride() != stride or value.dtype is not dtype or value.shape != shape:
                return False
    return True
