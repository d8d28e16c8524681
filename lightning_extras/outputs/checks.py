"""Check every batch's values without waiting for the device.

A fault on the CPU raises at once. On an accelerator a flag stays there, and `raise_if_faulty` reads it wherever the
host waits anyway: at a log, a save, an epoch's end, or a metric's `compute`.
"""

import torch
from torch import Tensor

from lightning_extras._utils.devices import is_readable, is_transformed
from lightning_extras._utils.ranks import local_shard

Fault = bool | Tensor
_MAX_UNREAD = 4096  # flags, for a loop in which nothing else reads them


class _Flags:
    def __init__(self) -> None:
        self.by_message: dict[tuple[str, torch.device], list[Tensor]] = {}
        self.in_graph: list[tuple[Tensor, str]] | None = None


_FLAGS = _Flags()


def is_outside(values: Tensor, mask: Tensor | None, low: float, high: float, *, allow_nan: bool = False) -> Fault:
    """Return whether a value that counts is out of this range, which must include 0.

    >>> is_outside(torch.tensor([1, 255]), None, 0, 1), is_outside(torch.tensor([1, 255]), torch.eye(2)[0] > 0, 0, 1)
    (True, False)
    """
    if not values.numel():
        return False
    values = values.detach() if values.requires_grad else values
    least, most = (values if mask is None else values.where(mask, 0)).aminmax()
    if is_readable(least):
        least, most = least.tolist(), most.tolist()  # type: ignore[assignment]
    fault: Fault = (least < low) | (most > high)
    return fault if allow_nan or not values.is_floating_point() else fault | (least != least)


def is_found(fault: Fault, message: str) -> bool:
    """Return True if `fault` is known to hold, and then the caller raises. Otherwise keep it for later."""
    if isinstance(fault, bool):
        return fault
    if torch.compiler.is_compiling():
        if _FLAGS.in_graph is not None:
            _FLAGS.in_graph.append((fault, message))
        return False
    fault = local_shard(fault)
    if is_readable(fault):
        return bool(fault)
    if not fault.is_meta and not is_transformed(fault):
        _FLAGS.by_message.setdefault((message, fault.device), []).append(fault)
        if sum(map(len, _FLAGS.by_message.values())) >= _MAX_UNREAD:
            raise_if_faulty()
    return False


def refuse_if(fault: Fault, message: str) -> None:
    """Raise a `ValueError` now or later, if `fault` holds."""
    if is_found(fault, message):
        raise ValueError(message)


def forget_faults() -> None:
    """Drop the flags that have not been read."""
    _FLAGS.by_message = {}


def take_fault() -> str | None:
    """Return the message of a fault since the last call, or None. This waits for the device."""
    flags = _FLAGS.by_message
    forget_faults()
    return next((message for (message, _), found in flags.items() if torch.stack(found).any()), None)


def raise_if_faulty() -> None:
    """Raise the error of any fault since the last call. This waits for the device."""
    if (message := take_fault()) is not None:
        raise ValueError(message)


def collect_in_graph(faults: list[tuple[Tensor, str]] | None) -> None:
    """Have the checks in a graph of `torch.compile` add their flags and messages to this list, for `refuse_if`."""
    _FLAGS.in_graph = faults
