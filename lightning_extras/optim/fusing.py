"""When torch's fused optimizer kernels give what its default ones would, only faster."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lightning_extras.config.specs import accepted_options
from lightning_extras.optim.rates import Group
from lightning_extras.optim.setups import OptimizerSetup

_DEVICES: dict[Any, tuple[str, ...]] = {
    torch.optim.Adam: ("cpu", "cuda"),
    torch.optim.AdamW: ("cpu", "cuda"),
    torch.optim.SGD: ("cpu", "cuda"),
    torch.optim.Adagrad: ("cpu",),
}


def can_fuse(setup: OptimizerSetup, groups: list[Group], params: list[nn.Parameter]) -> bool:
    """Tell whether to fuse an optimizer whose spec leaves that open."""
    target, settings = setup.spec.target, [setup.spec.options, *groups]
    if any("fused" in item or "foreach" in item or item.get("differentiable") for item in settings):
        return False
    dtypes = [torch.float32, torch.float64]
    if target is not torch.optim.SGD:  # whose fused kernel gives wrong 16-bit updates on the CPU
        dtypes.append(torch.bfloat16)
    elif any(item.get("momentum") for item in settings) or _cycles_momentum(setup):
        return False  # it crashes once a parameter gets its first gradient later than the others
    return all(
        not nn.parameter.is_lazy(param)
        and param.device.type in _DEVICES.get(target, ())
        and param.dtype in dtypes
        and param.layout is torch.strided
        and (param.is_contiguous() or param.is_contiguous(memory_format=torch.channels_last))
        for param in params
    )


def _cycles_momentum(setup: OptimizerSetup) -> bool:
    return setup.schedule is not None and "cycle_momentum" in (accepted_options(setup.schedule.spec.target) or {})


def guard_fused_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A step pre-hook that makes the gradients fit the fused kernels, after the closure if there is one."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _fit_gradients(optimizer)
        return None
    return args[:1], kwargs | {"closure": partial(_evaluate, closure, optimizer)}


def _evaluate(closure: Callable[[], Any], optimizer: Optimizer) -> Any:
    loss = closure()
    _fit_gradients(optimizer)
    return loss


def _fit_gradients(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            if grad.is_sparse:
                group["fused"] = False
            elif grad.stride() != param.stride():
                # As from `autograd.grad`. The CPU kernels ignore strides, and would pair the wrong elements.
                param.grad = torch.empty_like(param).copy_(grad.detach())
