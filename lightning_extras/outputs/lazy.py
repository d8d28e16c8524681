"""`LazyLogits`: logits that are computed a few rows at a time, by whatever knows how to."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_extras.outputs.heads import Head


@dataclass
class LazyState:
    """What one `LazyLogits` shares with its detached twins: how to compute it, and what has been computed."""

    head: Head
    has_graph: bool
    whole: Tensor | None = None
    passes: list[Any] = field(default_factory=list)  # each a finished `HeadPass`
    wants_ranks: bool = False  # whether a metric will ask for each label's rank


@dataclass(eq=False, repr=False)  # FSDP2 looks into a dataclass for the tensors that its layers return
class LazyLogits:
    """Stands for the logits `head(hidden)`, with the classes last, without holding them all.

    The cross-entropy, `perplexity` and the metrics of the top classes take a few rows at a time through the head, in
    one pass for all of them. Anything else gets the whole tensor, as any function of torch and any method does.

    Args:
        hidden: The head's input, of shape `(N, D)` or `(N, T, D)`.
        head: An `nn.Linear`, or any callable that treats each row alone. Use the logits before it is updated.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> hidden, head, labels = torch.randn(2, 5, 8), nn.Linear(8, 1000), torch.randint(1000, (2, 5))
        >>> loss = lx.build_loss("cross_entropy")
        >>> torch.isclose(loss(lx.LazyLogits(hidden, head), labels), loss(head(hidden), labels))
        tensor(True)
    """

    hidden: Tensor
    head: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        self.requires_grad = torch.is_grad_enabled()
        self.state = LazyState(Head(self.head, self.hidden), has_graph=self.requires_grad)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def materialize(self) -> Tensor:
        """Return all the logits, as a tensor. They are computed once."""
        if self.state.whole is None:
            self.state.head.require_unchanged()
            with torch.set_grad_enabled(self.state.has_graph):
                self.state.whole = self.state.head.call_or_explain(self.hidden)
        return self.state.whole if self.requires_grad else self.state.whole.detach()

    # What a tensor tells without its values

    @property
    def shape(self) -> torch.Size:
        """The shape of the logits."""
        return torch.Size([*self.hidden.shape[:-1], self.state.head.info.classes])

    @property
    def dtype(self) -> torch.dtype:
        """The type of the logits."""
        return self.state.head.info.dtype

    def size(self, dim: int | None = None) -> Any:
        """Return the shape, or the length of one axis."""
        return self.shape if dim is None else self.shape[dim]

    def detach(self) -> "LazyLogits":
        """Return the same logits without a gradient."""
        twin = copy.copy(self)
        twin.requires_grad = False
        return twin

    def __len__(self) -> int:
        return len(self.hidden)

    def __repr__(self) -> str:
        return f"LazyLogits(hidden of shape {tuple(self.hidden.shape)}, {type(self.head).__name__})"

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dim", "is_cpu", "is_cuda", "is_floating_point", "is_nested", "ndim", "layout"):
            return getattr(self.hidden, name)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'LazyLogits' object has no attribute {name!r}")
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*materialized(args), **materialized(kwargs or {}))


def _on_whole_tensor(name: str) -> Callable[..., Any]:
    def method(self: LazyLogits, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.materialize(), name)(*arguments, **keywords)

    return method


# Python looks operators up on the class, and Lightning does so for `to`.
_BINARY = ("add", "sub", "mul", "truediv", "pow", "matmul")
_OTHERS = ("getitem", "setitem", "iter", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne", "array")
for _name in (*(f"__{side}{one}__" for one in _BINARY for side in ("", "r")), *(f"__{one}__" for one in _OTHERS), "to"):
    setattr(LazyLogits, _name, _on_whole_tensor(_name))


def is_lazy(outputs: object) -> bool:
    """Return whether these are `LazyLogits` for which nothing has needed the whole tensor."""
    return type(outputs) is LazyLogits and outputs.state.whole is None


def materialized(nest: Any) -> Any:
    """Return a nest with the whole tensor in place of each `LazyLogits`. Without any, it is the nest itself."""
    if isinstance(nest, Tensor) or not lazy_logits_in(nest):
        return nest
    return apply_to_collection(nest, LazyLogits, LazyLogits.materialize, allow_frozen=True)


def lazy_logits_in(nest: Any) -> list[LazyLogits]:
    """Return the `LazyLogits` in any mappings, sequences and dataclasses."""
    if type(nest) is LazyLogits:
        return [nest]
    if isinstance(nest, Mapping):
        nest = list(nest.values())
    elif is_dataclass(nest) and not isinstance(nest, type):
        nest = [getattr(nest, one.name) for one in fields(nest)]
    return [found for item in nest for found in lazy_logits_in(item)] if isinstance(nest, list | tuple) else []
