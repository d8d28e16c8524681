"""Hold back what the parts of a batch give `self.log`, and log it once for the whole batch."""

import collections
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Call(NamedTuple):
    value: Any
    samples: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class HeldLogs:
    """Takes the calls of `self.log`, so that a failed attempt logs nothing, and all ranks sync equally often."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str, int], list[_Call]] = {}  # by name, and by that name's earlier calls in a part
        self.start_part(0)

    def start_part(self, samples: int) -> None:
        """Take the calls that follow as those of a part with this many samples. With 0, they are dropped."""
        self._samples, self._seen = samples, collections.Counter[str]()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def hold(self, log: Callable[..., None], /, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        """Stand in for `log`."""
        if self._samples:
            value = value.detach() if isinstance(value, Tensor) else value
            call = _Call(value, self._samples, arguments, options)
            self._calls.setdefault((name, self._seen[name]), []).append(call)
            self._seen[name] += 1

    def release(self, log: Callable[..., None]) -> None:
        """Log each value, reduced over the parts as its `reduce_fx` says."""
        for (name, _), calls in self._calls.items():
            value, _, arguments, options = calls[-1]
            if len(calls) > 1 and isinstance(value, Tensor | Number):
                sizes = [call.options.get("batch_size") or call.samples for call in calls]
                value = _reduced([call.value for call in calls], sizes, options.get("reduce_fx", "mean"))
                options = options | {"batch_size": sum(sizes)} if options.get("batch_size") else options
            log(name, value, *arguments, **options)


def _reduced(values: list[Any], sizes: list[int], reduce_fx: Any) -> Any:
    kind = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    if kind in ("min", "max"):
        return getattr(torch, kind)(torch.stack([torch.as_tensor(value) for value in values]))
    return sum(values) if kind == "sum" else sum(v * (size / sum(sizes)) for v, size in zip(values, sizes, strict=True))
