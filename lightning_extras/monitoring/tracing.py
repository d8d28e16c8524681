"""Finding the module in which NaN or infinity first appears."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras.config.patterns import clean_name, unwrap


def checksum(tensor: Tensor) -> Tensor:
    """Return a number that is finite only if all of this rank's values are. A sum is the cheapest read there is."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return tensor.sum(dtype=torch.float32) if tensor.element_size() == 2 else tensor.sum()


def is_finite(tensor: Tensor) -> bool:
    """Tell whether all of this rank's values are finite."""
    return bool(checksum(tensor).isfinite())


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point():
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _is_fault(tensor: Tensor) -> bool:
    """Minus infinity in a constant is an attention mask."""
    total = checksum(tensor)
    return not total.isfinite() and (tensor.requires_grad or bool(total != -torch.inf))


def _titles(model: nn.Module) -> dict[nn.Module, str]:
    return {
        module: f"{clean_name(name)!r} ({type(module).__name__})"
        for name, module in model.named_modules()
        if name and unwrap(module) is module
    }


class OutputWatch:
    """Keeps a checksum of each innermost module's output, for steps that can't be replayed. It waits for no device."""

    def __init__(self, model: nn.Module) -> None:
        self.seen: list[tuple[str, Tensor]] = []
        self._handles = [
            module.register_forward_hook(partial(_note_output, self.seen, title))
            for module, title in _titles(model).items()
            if not any(module.children())
        ]

    def finding(self) -> str | None:
        """Describe the first non-finite output since `seen` was cleared."""
        return next((f"the forward pass of {title}" for title, total in self.seen if not total.isfinite()), None)

    def remove(self) -> None:
        """Take the hooks off."""
        for handle in self._handles:
            handle.remove()


def _note_output(seen: list[tuple[str, Tensor]], title: str, module: nn.Module, inputs: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        seen.extend((title, checksum(tensor)) for tensor in _tensors(output) if tensor.requires_grad)


class Tracer:
    """Checks every module's inputs and outputs, and every backward operation, until it has a `finding`. It is slow."""

    def __init__(self, model: nn.Module) -> None:
        self.finding: str | None = None
        self._open = ["the step's own code, outside any module"]
        self._nodes: set[Any] = set()
        self._handles = []
        for module, title in _titles(model).items():
            self._handles.append(module.register_forward_pre_hook(partial(self._enter, title), with_kwargs=True))
            self._handles.append(module.register_forward_hook(partial(self._leave, title)))

    def _found(self, place: str) -> None:
        self.finding = self.finding or place

    def _enter(self, title: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if any(map(_is_fault, _tensors((args, kwargs)))):
            if len(self._open) > 1:
                self._found(f"the forward pass of {self._open[-1]}, before {title}")
            self._found(f"the input of {title}, which comes from the batch or the step's own code")
        self._watch_graph((args, kwargs))
        self._open.append(title)

    def _leave(self, title: str, module: nn.Module, args: Any, output: Any) -> None:
        if any(map(_is_fault, _tensors(output))):
            broken = [name for name, param in module.named_parameters(recurse=False) if not is_finite(param)]
            self._found(f"the forward pass of {title}" + (f", whose {broken[0]} holds it" if broken else ""))
        self._watch_graph(output)
        self._open.pop()

    def backward(self, loss: Tensor) -> None:
        """Check the loss, and run its backward pass."""
        if not is_finite(loss):
            self._found("the loss, though every module's output is finite (check the targets)")
        self._watch_graph(loss)
        loss.backward()

    def _watch_graph(self, value: Any) -> None:
        """Give the operations that nobody has yet to the module that is running."""
        nodes = [tensor.grad_fn for tensor in _tensors(value)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(
                    partial(self._check_node, f"the backward pass of {self._open[-1]}, in {node.name()}")
                )
                nodes.extend(following for following, _ in node.next_functions)

    def _check_node(self, place: str, produced: Any, received: Any) -> None:
        if self.finding is None and not all(map(is_finite, _tensors(produced))):
            self._found(place)

    def remove(self) -> None:
        """Take the hooks off."""
        self._nodes.clear()
        for handle in self._handles:
            handle.remove()
