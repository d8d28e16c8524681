"""The private names and patches of torch's modules, optimizers and schedulers."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from lightning_extras._compat.patching import is_instance_of, require_names

# The attributes under which `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
# If one is renamed, it shows in parameter names, and a pattern that then matches nothing raises.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
LAYER_NAMES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", *_HOOKS)


def members_of(layer: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], list[bool]]:
    """Return a layer's own parameters, buffers and children, with those that are None, and which buffers persist."""
    persistent = [name not in layer._non_persistent_buffers_set for name in layer._buffers]
    return layer._parameters, layer._buffers, layer._modules, persistent


def hooks_of(layer: nn.Module) -> tuple[str, ...]:
    """Return the kind of each of a layer's forward and backward hooks, but for those that prune it."""
    own = vars(layer)
    return tuple(kind for kind in _HOOKS for hook in own[kind].values() if not isinstance(hook, BasePruningMethod))


class PassiveHook:
    """The base of a hook that changes nothing, so that a layer may be computed without it."""


def has_hooks(layer: nn.Module) -> bool:
    """Return whether a layer has any other hook of its own, or may have, since torch keeps them under other names."""
    kinds = [getattr(layer, kind, {0: None}) for kind in _HOOKS]
    return any(not isinstance(hook, PassiveHook) for hooks in kinds for hook in hooks.values())


def is_compiled(layer: nn.Module) -> bool:
    """Return whether `torch.compile` runs this module. Without these names, its layers give no histograms and warn."""
    is_marked = any(getattr(layer, name, None) for name in ("_compiled_call_impl", "_compiler_ctx"))
    return is_marked or is_instance_of(layer, "OptimizedModule")


GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def check_gradient_hook_names(feature: str) -> None:
    """Raise if this release of torch keeps a tensor's hooks under other names."""
    require_names(feature, "torch", torch.empty(0, device="cpu"), GRADIENT_HOOKS)


@contextlib.contextmanager
def without_gradient_hooks(params: Iterable[Tensor]) -> Iterator[None]:
    """Keep the hooks that users have put on these parameters from running in this block."""
    held = [(hooks, dict(hooks)) for param in params for name in GRADIENT_HOOKS if (hooks := getattr(param, name))]
    for hooks, _ in held:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, earlier in held:
            hooks.update(earlier)


def keeps_graph() -> bool:
    """Return whether another backward pass may follow the one that is running. Without this name, one always may."""
    return bool(getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Return whether torch has a fast matrix product of bfloat16 for this CPU. Without this name, it has none."""
    return bool(getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)())


def pruned_names(layer: nn.Module) -> list[str]:
    """Return the names of a layer's own parameters that `torch.nn.utils.prune` masks."""
    return [hook._tensor_name for hook in layer._forward_pre_hooks.values() if isinstance(hook, BasePruningMethod)]


def is_made_of_others(tensor: Tensor) -> bool:
    """Return whether a tensor only wraps others, as torchao's quantized weights do."""
    return hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "local_shards")


def is_view_of_flat_parameter(value: object) -> bool:
    """Return whether this is a weight that FSDP has put into a layer for its forward pass."""
    return isinstance(value, Tensor) and getattr(value._base, "_is_flat_param", False)


def note_unflattened_ranks(model: nn.Module) -> None:
    """Let `rank_of` know the parameters that the older FSDP has turned into flat slices."""
    for wrapper in (one for one in model.modules() if is_instance_of(one, "FullyShardedDataParallel")):
        require_names("`ndim` and `no_decay` under FSDPStrategy", "torch", wrapper, ["_flat_param"])
        if (flat := cast(Any, wrapper)._flat_param) is not None:
            for param, shape in zip(flat._params or (), flat._shapes, strict=False):
                param._lx_ndim = len(shape)


def rank_of(param: Tensor) -> int | None:
    """Return a parameter's `ndim` as its layer has it, or None for one in which FSDP has joined several."""
    return None if getattr(param, "_is_flat_param", False) else getattr(param, "_lx_ndim", param.ndim)


def keep_no_decay_marks(model: nn.Module) -> None:
    """Note in each layer which of its parameters have Mamba's mark, since FSDP2 puts new ones in their place."""
    for layer in model.modules():
        if marked := marked_for_no_decay(layer):
            vars(layer)["_lx_no_decay"] = tuple(marked)


def marked_for_no_decay(layer: nn.Module) -> list[str]:
    """Return the names of a layer's own parameters that have, or had, the attribute `_no_weight_decay`."""
    noted, own = vars(layer).get("_lx_no_decay", ()), layer.named_parameters(recurse=False)
    return [name for name, param in own if name in noted or getattr(param, "_no_weight_decay", False)]


def replace_reset_parameters(layer: nn.Module, reset: Callable[..., None], *arguments: Any) -> None:
    """Have the layer's `reset_parameters()` call `reset(original, *arguments)`. `original` may be None."""
    vars(layer)["reset_parameters"] = functools.partial(reset, getattr(layer, "reset_parameters", None), *arguments)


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
        alike.setdefault((grad.device, grad.dtype, grad.layout), []).append(grad)
    for (device, dtype, layout), tensors in alike.items():
        number = factor.to(device, torch.promote_types(dtype, torch.float32))
        if layout is torch.strided and hasattr(torch, "_foreach_mul_"):
            torch._foreach_mul_(tensors, number)
        else:
            for tensor in tensors:
                tensor.mul_(number)


def share_buffers_now(model: Any) -> None:
    """Have DDP send rank 0's buffers to all ranks now, and not in its next forward pass."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        require_names("the mixins under DDP", "torch", model, ["_sync_buffers", "require_forward_param_sync"])
        if model.will_sync_module_buffers():
            model._sync_buffers()
            model.require_forward_param_sync = False


def allowing_repeated_backward() -> AbstractContextManager[object]:
    """Keep a graph of `torch.compile` from writing over its saved tensors, which a second backward pass needs."""
    config: Any = getattr(getattr(torch, "_functorch", None), "config", None)
    return cast(Any, config.patch(donated_buffer=False)) if hasattr(config, "donated_buffer") else nullcontext()


def norms_of(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return each tensor's Euclidean norm, computed in `dtype`: with a kernel for many, or else one for each."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    if hasattr(torch, "_foreach_norm") and all(type(one) is Tensor and not one.is_complex() for one in dense):
        return list(torch._foreach_norm(dense, 2, dtype=dtype))
    return [torch.linalg.vector_norm(one.abs() if one.is_complex() else one, dtype=dtype) for one in dense]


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


_UNSCALES = "_step_supports_amp_scaling"


def check_scaler_names(feature: str) -> None:
    """Raise if this release of torch marks the optimizers that unscale in their step differently."""
    require_names(feature, "torch", torch.optim.SGD([torch.zeros(1, device="cpu")], fused=True), [_UNSCALES])


def unscales_in_step(optimizer: object) -> bool:
    """Return whether a gradient scaler leaves the unscaling to this optimizer, as it does after `fused=True`."""
    return getattr(optimizer, _UNSCALES, False)
