"""Let the losses and metrics of one batch share what each of them would compute, such as the predicted classes.

Results are kept only inside `with sharing()`, and are found by the identity of the tensors that they came from. Outside
of it, the user may have written other values into the same tensors.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# Each entry holds its key's tensors too, so that no other tensor gets their id.
_RESULTS: ContextVar[dict[Hashable, tuple[Any, Any]] | None] = ContextVar("shared_results", default=None)


class sharing:
    """A `with` block in which `shared` computes each result once. One inside another joins that."""

    def __enter__(self) -> None:
        self._token = _RESULTS.set({}) if _RESULTS.get() is None else None

    def __exit__(self, *_: object) -> None:
        if self._token is not None:
            _RESULTS.reset(self._token)


def shared(key: tuple[Any, ...], compute: Callable[[], T]) -> T:
    """Return `compute()`, or its earlier result. `key` has a name, and each tensor and setting that it depends on.

    >>> scores = torch.ones(3)
    >>> with sharing():
    ...     shared(("sum", scores), scores.sum) is shared(("sum", scores), scores.sum)
    True
    """
    results = None if torch.compiler.is_compiling() else _RESULTS.get()
    if results is None:
        return compute()
    ids = tuple([id(item) if isinstance(item, Tensor) else item for item in key])
    if ids not in results:
        results[ids] = key, compute()
    result: T = results[ids][1]
    return result


def shared_view(tensor: Tensor, key: tuple[Any, ...], compute: Callable[[], T]) -> T:
    """Share a view of `tensor`, unless it needs a gradient, which a view from `no_grad` would lose."""
    return compute() if tensor.requires_grad else shared((tensor, *key), compute)


def detached(tensor: Tensor) -> Tensor:
    """Return the tensor without its gradient: the same object each time."""
    return shared(("detached", tensor), tensor.detach) if tensor.requires_grad else tensor
