"""The patches of torch's optimizers and schedulers, its fast way through many gradients, and Lightning's `lr_find`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_extras._compat.names import is_instance_of, require_names

# The keys of a torch scheduler's state that are no options. If one is renamed, it is only compared in vain.
SCHEDULER_PROGRESS = ("_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial")


def split_added_groups(optimizer: Any, split: Callable[[dict[str, Any]], list[dict[str, Any]]]) -> None:
    """Make this optimizer's `add_param_group` add the groups that `split` returns. torch has no hook for that."""
    optimizer.add_param_group = partial(_add_parts, optimizer, split)


def _add_parts(optimizer: Any, split: Callable[..., Any], param_group: dict[str, Any]) -> None:
    for part in split(param_group):
        type(optimizer).add_param_group(optimizer, part)


def clear_gradients_directly(optimizer: Any) -> None:
    """Replace `zero_grad` of one of torch's optimizers, whose wrappers cost several times as much as its loop."""
    optimizer.zero_grad = partial(_zero_grad, weakref.proxy(optimizer))  # no cycle, so its state is freed at once


def _zero_grad(optimizer: Any, set_to_none: bool = True) -> None:
    if set_to_none:
        drop_gradients(optimizer)
    else:
        optimizer.__class__.zero_grad(optimizer, set_to_none)


def drop_gradients(optimizer: Any) -> None:
    """Do what torch's `zero_grad(set_to_none=True)` does, without its wrappers."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = None


@torch.no_grad()
def multiply_all(grads: list[Tensor], factor: Tensor) -> None:
    """Multiply gradients in place by one number on the device: a kernel for many, or else one for each."""
    alike: dict[tuple[torch.device, torch.dtype, torch.layout], list[Tensor]] = {}
    for grad in grads:
        local = grad.to_local() if hasattr(grad, "to_local") else grad  # this rank's part of a sharded one
        alike.setdefault((local.device, local.dtype, local.layout), []).append(local)
    for (device, dtype, layout), tensors in alike.items():
        number = factor.to(device, torch.promote_types(dtype, torch.float32))
        if layout is torch.strided and hasattr(torch, "_foreach_mul_"):
            torch._foreach_mul_(tensors, number)
        else:
            for tensor in tensors:
                tensor.mul_(number)


class SchedulerPatch:
    """Makes one scheduler step inside `with context(scheduler.optimizer)`, until `remove` is called.

    Under manual optimization no hook surrounds the step, and the user may hold the scheduler itself.
    """

    def __init__(self, scheduler: Any, context: Callable[[Any], Any]) -> None:
        self._scheduler, self._context = scheduler, context
        self._step, self._state_dict = scheduler.step, scheduler.state_dict
        scheduler.step, scheduler.state_dict = self.step, self.state_dict

    @staticmethod
    def is_on(scheduler: Any) -> bool:
        """Return whether the scheduler's step is patched already."""
        return "step" in vars(scheduler)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        with self._context(self._scheduler.optimizer):
            return self._step(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's state without the patches, since torch saves every attribute of the instance."""
        return {key: value for key, value in self._state_dict().items() if key not in ("step", "state_dict")}

    def remove(self) -> None:
        del self._scheduler.step, self._scheduler.state_dict


def lr_finder_of(trainer: Any) -> Any:
    """Return the Trainer's `LearningRateFinder` from either Lightning package, or None. `Tuner.lr_find` adds one."""
    for callback in trainer.callbacks:
        if is_instance_of(callback, "LearningRateFinder"):
            require_names("lr_find with OptimizerMixin", "lightning", callback, ["optimal_lr"])
            return callback
    return None


def suggested_rate(finder: Any) -> float | None:
    """Return the rate that a `LearningRateFinder` suggests, or None if it has not run or found none."""
    return None if finder.optimal_lr is None else finder.optimal_lr.suggestion()


def is_sweeping(trainer: Any, callback: object) -> bool:
    """Return whether `lr_find` is trying rates. For that time it takes the Trainer's callbacks, like this one, away."""
    return callback not in trainer.callbacks
