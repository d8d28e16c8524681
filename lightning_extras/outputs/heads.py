"""Call the head of some `LazyLogits`, find out what kind it is, and refuse one that chunks would get wrong.

A head can be any callable, so it is judged by what it gives for three made-up rows. Torch's version counters would not
do: they miss a fused optimizer's step, and don't tell which weights a function reads.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import has_hooks
from lightning_extras._utils import random_state
from lightning_extras._utils.ranks import full_tensor, has_peers, is_sharded
from lightning_extras.config.errors import clipped, shown
from lightning_extras.outputs.checks import refuse_if

_FIX = "Give the head's input, with the features last."
_MIXES_ROWS = (
    "LazyLogits: a row's logits depend on other rows or earlier calls, as with batch norm, attention or spectral norm. "
    "Apply such a layer to the hidden values first, or compute its weight once, and give only the rest as the head."
)
_HAS_CHANGED = (
    "LazyLogits: the head has changed since these logits were made. To keep them past an update, call materialize() "
    "first. If each call changes it, as with spectral norm, compute its weight once and give a function that uses that."
)
_MIXING = 0.01  # of the change in the other rows. Less may be rounding, where a head routes or quantizes its rows.

# The modules whose outputs are being recorded. A head shows them its rows once, and none of its trials or repeats.
WATCHED: ContextVar[Collection[nn.Module]] = ContextVar("watched_modules", default=())
CHUNKS_ON_ALL_RANKS = 8
_SHOWN_AT_ONCE = 1 << 24  # logits


class HeadInfo(NamedTuple):
    """What a head gives. One that `talks_to_ranks`, as a sharded layer does, must be called equally often on all."""

    classes: int
    dtype: torch.dtype
    talks_to_ranks: bool


class _Trial(NamedTuple):
    """What a head gave for the made-up rows, and the random state that it began from. A linear one needs none."""

    info: HeadInfo
    logits: Tensor
    random: dict[str, Tensor] | None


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
        if not torch.compiler.is_compiling():  # or else the trial follows outside of the graph
            _ = self._trial
            if (watched := WATCHED.get()) and any(layer in watched for layer in _layers_of(function) or watched):
                self._show_all_rows()

    @property
    def linear(self) -> nn.Linear | None:
        """The head, if it is nothing but a matrix product and a bias."""
        head = self._function
        if type(head) is not nn.Linear or has_hooks(head) or "forward" in vars(head):
            return None
        return head if type(head.weight) in (nn.Parameter, Tensor) else None

    @torch.no_grad()
    def _show_all_rows(self) -> None:
        rows = self._hidden.flatten(0, -2)
        count = CHUNKS_ON_ALL_RANKS if self.info.talks_to_ranks else len(rows) * self.info.classes // _SHOWN_AT_ONCE + 1
        with random_state.preserved(self._random_device):
            for chunk in rows.tensor_split(count):
                self._function(chunk.clone())

    def __call__(self, rows: Tensor) -> Tensor:
        with contextlib.ExitStack() as stack:
            stack.callback(WATCHED.reset, WATCHED.set(()))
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

    @property
    def info(self) -> HeadInfo:
        """What it gives."""
        info: HeadInfo = self._trial.info
        return info

    @torch.no_grad()
    def require_unchanged(self) -> None:
        """Refuse to go on if it no longer gives what it gave when the logits were made."""
        _, before, random = self._trial
        if random is None and (linear := self.linear) is not None:
            refuse_if(_largest(_sample_of(linear) - before) > 0, _HAS_CHANGED)
        else:
            rounding = 2 * torch.finfo(before.dtype).eps * _largest(before)
            refuse_if(_largest(self._try(self._made_up_rows(), random) - before) > rounding, _HAS_CHANGED)

    @functools.cached_property
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def _trial(self) -> _Trial:
        hidden, head = self._hidden, self._function
        if (linear := self.linear) is not None and linear.weight.device == hidden.device:
            dtypes = {hidden.dtype, linear.weight.dtype}
            types_fit = len(dtypes) == 1 if self._autocast is None else torch.float64 not in dtypes
            if types_fit:
                info = HeadInfo(len(linear.weight), self._autocast or hidden.dtype, talks_to_ranks=False)
                return _Trial(info, _sample_of(linear), None)
        rows, called = self._made_up_rows(), list[nn.Module]()
        if isinstance(head, nn.Module) and any(map(nn.parameter.is_lazy, head.parameters())):
            self.call_or_explain(rows[:0])  # its first call draws its weights
        random = random_state.capture(self._random_device, torch_only=True)
        with contextlib.ExitStack() as stack:
            if has_peers():
                stack.enter_context(register_module_forward_pre_hook(lambda layer, _: called.append(layer)))
            logits = self._try(rows, random)
        change = self._try(torch.cat([-rows[2:], rows[1:2], -rows[:1]]), random) - logits
        refuse_if(_largest(change[1]) > _MIXING * _largest(change), _MIXES_ROWS)
        is_wrapped = any(is_instance_of(layer, "FSDPModule", "FullyShardedDataParallel") for layer in called)
        has_shards = any(is_sharded(param) for layer in called for param in layer.parameters(recurse=False))
        return _Trial(HeadInfo(logits.shape[-1], logits.dtype, is_wrapped or has_shards), logits, random)

    @property
    def _random_device(self) -> torch.device:
        return torch.device("cpu") if self._hidden.is_meta else self._hidden.device

    def _made_up_rows(self) -> Tensor:
        steps = torch.arange(3 * self._hidden.shape[-1], dtype=torch.float32, device=self._hidden.device)
        return steps.square().cos().to(self._hidden.dtype).view(3, -1)

    def _try(self, rows: Tensor, random: dict[str, Tensor] | None) -> Tensor:
        """Call it from this random state, so that its dropout repeats, and leave the run's own as it was."""
        with random_state.preserved(self._random_device, torch_only=True):
            if random is not None:
                random_state.restore(random, self._random_device)
            return self.call_or_explain(rows.clone()).clone()  # it may work in place, or reuse its output's memory


def _layers_of(head: object) -> list[nn.Module]:
    """Return the modules of a head, or none if it is a function, which may call any."""
    return list(head.modules()) if isinstance(head, nn.Module) else []


def _sample_of(linear: nn.Linear) -> Tensor:
    """Return a number for each class that any update changes, without reading all of the weights."""
    column = linear.weight[:, 0]
    return column.clone() if linear.bias is None else column + linear.bias


def _largest(values: Tensor) -> Tensor:
    """Return the largest finite magnitude. A head may rule classes out with minus infinity."""
    return values.nan_to_num(0, 0, 0).abs().max()
