"""Call the head of some `LazyLogits`, and find out what kind it is."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import has_hooks
from lightning_extras._utils.ranks import full_tensor, has_peers, is_sharded
from lightning_extras.config.errors import clipped, shown

_FIX = "Give the head's input, with the features last."


class HeadInfo(NamedTuple):
    """What a head gives. One that `talks_to_ranks`, as a sharded layer does, must be called equally often on all."""

    classes: int
    dtype: torch.dtype
    talks_to_ranks: bool


class Head:
    """Calls a head on any rows of `hidden`, under the autocast that is in force now."""

    def __init__(self, function: Callable[[Tensor], Tensor], hidden: Tensor) -> None:
        if not isinstance(hidden, Tensor) or hidden.is_nested or hidden.ndim < 2 or not hidden.is_floating_point():
            found = f"a {type(hidden).__name__}"
            found += f" of {hidden.dtype} with {hidden.ndim} axes" if isinstance(hidden, Tensor) else ""
            raise ValueError(f"LazyLogits: hidden is {found}. Give the head's input, as floats (N, T, D) or (N, D).")
        if not callable(function):
            raise ValueError(f"LazyLogits: head is a {type(function).__name__}. Give the layer itself, or a function.")
        self._function, self._hidden, self._device = function, hidden, hidden.device.type
        if (linear := self.linear) is not None and linear.weight.shape[1] != hidden.shape[-1]:
            shape, features = tuple(hidden.shape), linear.weight.shape[1]
            raise ValueError(f"LazyLogits: hidden has shape {shape}, but the head takes {features} features. {_FIX}")
        self._has_autocast = torch.amp.is_autocast_available(self._device)
        is_on = self._has_autocast and torch.is_autocast_enabled(self._device)
        self._autocast = torch.get_autocast_dtype(self._device) if is_on else None

    @property
    def linear(self) -> nn.Linear | None:
        """The head, if it is nothing but a matrix product and a bias."""
        head = self._function
        if type(head) is not nn.Linear or has_hooks(head) or "forward" in vars(head):
            return None
        return head if type(head.weight) in (nn.Parameter, Tensor) else None

    def __call__(self, rows: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            if self._has_autocast:  # its cache would keep a weight that was converted without a gradient
                is_on = self._autocast is not None
                stack.enter_context(torch.autocast(self._device, self._autocast, is_on, cache_enabled=False))
            logits = self._function(rows)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != rows.shape[:-1] or not logits.is_floating_point():
            found = f"{logits.dtype} of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else shown(logits)
            raise ValueError(
                f"LazyLogits: the head gave {found} for hidden values of shape {tuple(rows.shape)}. "
                "It must give a tensor with a row of logits for each row."
            )
        return full_tensor(logits)

    def call_or_explain(self, rows: Tensor) -> Tensor:
        """Call it, and say what to do if it doesn't fit the hidden values."""
        try:
            return self(rows)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            has_shards = isinstance(self._function, nn.Module) and any(map(is_sharded, self._function.parameters()))
            fix = "It runs after the layers around it have ended, so give it a fully_shard of its own."
            raise ValueError(
                f"LazyLogits: the head fails on hidden values of shape {tuple(self._hidden.shape)}: "
                f"{clipped(error, 200)}\n{fix if has_shards else _FIX}"
            ) from error

    @functools.cached_property
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def info(self) -> HeadInfo:
        """What it gives for no rows, or for one if it needs some."""
        rows = full_tensor(self._hidden).detach().flatten(0, -2)
        if (linear := self.linear) is not None and linear.weight.device == rows.device:
            if self._autocast is None and rows.dtype is linear.weight.dtype:
                return HeadInfo(len(linear.weight), rows.dtype, talks_to_ranks=False)
            if self._autocast is not None and torch.float64 not in (rows.dtype, linear.weight.dtype):
                return HeadInfo(len(linear.weight), self._autocast, talks_to_ranks=False)
        called: list[nn.Module] = []
        with torch.no_grad(), contextlib.ExitStack() as stack:
            if has_peers():
                stack.enter_context(register_module_forward_pre_hook(lambda layer, _: called.append(layer)))
            try:
                logits = self(rows[:0])
            except RuntimeError:
                logits = self.call_or_explain(rows[:1])
        is_wrapped = any(is_instance_of(layer, "FSDPModule", "FullyShardedDataParallel") for layer in called)
        has_shards = any(is_sharded(param) for layer in called for param in layer.parameters(recurse=False))
        return HeadInfo(logits.shape[-1], logits.dtype, is_wrapped or has_shards)
