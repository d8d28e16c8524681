"""Compute on any device: find its widest float type, and count without waiting for it."""

import functools

import torch
from torch import Tensor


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


def bincount(keys: Tensor, size: int, mask: Tensor | None = None) -> Tensor:
    """Count each of the numbers below `size`. `torch.bincount` would wait for the device to find the largest key.

    >>> bincount(torch.tensor([2, 0, 2, -100]), 4, mask=torch.tensor([True, True, True, False]))
    tensor([1, 0, 2, 0])
    """
    if keys.is_cpu and mask is None:
        return torch.bincount(keys.ravel(), minlength=size)
    counts = keys.new_zeros(size, dtype=torch.int32)  # MPS can't add 64-bit integers by index
    if mask is None:
        ones = counts.new_ones(()).expand(keys.numel())
    else:
        keys, ones = keys.where(mask, 0), mask.expand(keys.shape).ravel().int()
    return counts.index_add_(0, keys.ravel().int(), ones).long()
