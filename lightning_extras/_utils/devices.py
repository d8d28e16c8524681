"""Compute on any device and in any precision: choose a float type, count without a wait, and find the top class."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd import forward_ad


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it, such as Apple's MPS.

    >>> widest_float(torch.device("cpu"))
    torch.float64
    """
    try:
        torch.zeros((), dtype=torch.float64, device=device)
    except TypeError:
        return torch.float32
    return torch.float64


def device_with_float64(device: torch.device) -> torch.device:
    """Return `device`, or the CPU if it lacks float64. Such a device lacks many of torch's rarer operators too."""
    return device if widest_float(device) is torch.float64 else torch.device("cpu")


def is_transformed(tensor: Tensor) -> bool:
    """Return whether the tensor is under `vmap` or another transform, `jit.trace`, or forward differentiation."""
    if torch.jit.is_tracing() or torch.func.debug_unwrap(tensor) is not tensor:  # type: ignore[attr-defined,no-untyped-call]
        return True
    return tensor.is_floating_point() and forward_ad.unpack_dual(tensor).tangent is not None


def is_readable(tensor: Tensor) -> bool:
    """Return whether code may branch on the tensor's values: it is on the CPU, and nothing traces or transforms it."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu and not is_transformed(tensor)


def bincount(keys: Tensor, size: int, mask: Tensor | None = None) -> Tensor:
    """Count each of the numbers below `size`. `torch.bincount` would wait for the device to find the largest key.

    >>> bincount(torch.tensor([2, 0, 2, -100]), 4, mask=torch.tensor([True, True, True, False]))
    tensor([1, 0, 2, 0])
    """
    if keys.is_cpu:
        found = torch.bincount((keys if mask is None else keys.where(mask, 0)).ravel(), minlength=size)
        if mask is not None:
            found[0] -= keys.numel() - mask.expand(keys.shape).count_nonzero()
        return found
    counts = keys.new_zeros(size, dtype=torch.int32)  # MPS can't add 64-bit integers by index
    if mask is None:
        ones = counts.new_ones(()).expand(keys.numel())
    else:
        keys, ones = keys.where(mask, 0), mask.expand(keys.shape).ravel().int()
    return counts.index_add_(0, keys.ravel().int(), ones).long()


@contextlib.contextmanager
def counting_directly(condition: bool) -> Iterator[None]:
    """Hide the deterministic mode from torchmetrics, which would then count with a table of positions x classes²."""
    if not condition or not torch.are_deterministic_algorithms_enabled():
        yield
        return
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)  # counts are whole numbers, which add up alike in any order
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True, warn_only=warn_only)


def to_host_later(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the CPU, and return a function that gives it. That waits for no work that is queued later."""
    copied = tensor.to("cpu", non_blocking=True)
    event = None if tensor.is_cpu else getattr(getattr(torch, tensor.device.type, None), "Event", lambda: None)()
    if event is not None:
        event.record()

    def result() -> Tensor:
        if event is not None:
            event.synchronize()
        return copied

    return result


@contextlib.contextmanager
def float32_by_default() -> Iterator[None]:
    """Make new tensors and quotients of integers float32. In a step, `bf16-true` and `16-true` give them 16 bits."""
    default = torch.get_default_dtype()
    if default.itemsize >= 4:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Turn autocast off, under which a convolution or a matrix product would run in 16 bits."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


_SMALL = 1 << 15  # for fewer scores than this, one call is the fastest
_BLOCK = 256


def highest(scores: Tensor) -> Tensor:
    """Return `scores.argmax(-1)`: the first of equal scores, or the first NaN.

    On the CPU, torch's `amax` uses vector instructions, and its `argmax` doesn't.

    >>> highest(torch.tensor([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]]))
    tensor([1, 0])
    """
    if scores.numel() < _SMALL or not is_readable(scores):
        return scores.argmax(-1)
    scores = scores.detach()
    if scores.stride(-1) != 1:
        return _highest_channel(scores)
    return _highest_in_rows(scores) if scores.shape[-1] >= 2 * _BLOCK else scores.max(-1).indices


def _highest_in_rows(scores: Tensor) -> Tensor:
    """Find the best block of each row, and then the best score in that block."""
    classes = scores.shape[-1]
    last = scores[..., classes - _BLOCK :].amax(-1, keepdim=True)  # it overlaps the others, and so loses any tie
    blocks = torch.cat([scores.unfold(-1, _BLOCK, _BLOCK).amax(-1), last], -1)
    starts = (blocks.argmax(-1, keepdim=True) * _BLOCK).clamp_(max=classes - _BLOCK)
    inside = scores.gather(-1, starts + torch.arange(_BLOCK, device="cpu"))
    return starts.squeeze(-1) + inside.max(-1).indices


def _highest_channel(scores: Tensor) -> Tensor:
    """Mark each highest score of a `(N, C, ...)` map with a number that falls with its class, and take the largest."""
    maps, classes = scores.movedim(-1, 1), scores.shape[-1]
    best = maps.amax(1, keepdim=True)
    if classes > 256 or not scores.is_floating_point() or best.isnan().any():  # bfloat16 counts only that far
        return maps.max(1).indices
    marks = torch.arange(classes, 0, -1, dtype=maps.dtype, device="cpu").view(-1, *[1] * (maps.ndim - 2))
    found = torch.empty_like(best)
    step = max(1, (1 << 20) // maps[0].numel())  # samples at a time, to bound the memory
    for part, top, out in zip(maps.split(step), best.split(step), found.split(step), strict=True):
        torch.amax(torch.eq(part, top, out=torch.empty_like(part)).mul_(marks), 1, keepdim=True, out=out)
    return classes - found.squeeze(1).long()
