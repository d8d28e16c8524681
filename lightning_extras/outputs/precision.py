"""Keep a Trainer's 16-bit precision out of code that makes tensors of its own."""

import contextlib
from collections.abc import Iterator

import torch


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
