"""Find the module in which NaN or infinity first appears. A faulty step is replayed, so healthy ones need no hooks."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_extras._compat.loop import without_callbacks_and_logging
from lightning_extras._utils import random_state
from lightning_extras._utils.nests import copy_nest, tensors_in
from lightning_extras._utils.ranks import local_shard
from lightning_extras._utils.rollback import Rollback
from lightning_extras.config.patterns import clean_name, unwrap


def local_sum(tensor: Tensor) -> Tensor:
    """Return the sum of this rank's values. It is finite only if they all are, and is the cheapest such test."""
    tensor = local_shard(tensor.detach())
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return tensor.sum(dtype=torch.float32) if tensor.element_size() == 2 else tensor.sum()


def is_finite(tensor: Tensor) -> bool:
    """Return whether all of this rank's values are finite."""
    return bool(local_sum(tensor).isfinite())


def _floats_in(nest: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(nest) if tensor.is_floating_point()]


def _is_fault(tensor: Tensor) -> bool:
    """Return whether a tensor holds NaN or infinity. Minus infinity in a constant, as in an attention mask, is fine."""
    total = local_sum(tensor)
    return not total.isfinite() and (tensor.requires_grad or bool(total != -torch.inf))


def _module_labels(model: nn.Module) -> dict[nn.Module, str]:
    return {
        module: f"{clean_name(name)!r} ({type(module).__name__})"
        for name, module in model.named_modules()
        if name and unwrap(module) is module
    }


class OutputWatch:
    """Keeps the sum of each innermost module's output, for steps that can't be replayed. It waits for no device."""

    def __init__(self, model: nn.Module) -> None:
        self.seen: list[tuple[str, Tensor]] = []
        self._handles = [
            module.register_forward_hook(partial(_note_output, self.seen, label))
            for module, label in _module_labels(model).items()
            if not any(module.children())
        ]

    def finding(self) -> str | None:
        """Describe the first non-finite output since `seen` was cleared."""
        return next((f"the forward pass of {label}" for label, total in self.seen if not total.isfinite()), None)

    def remove(self) -> None:
        """Take the hooks off."""
        for handle in self._handles:
            handle.remove()


def _note_output(seen: list[tuple[str, Tensor]], label: str, module: nn.Module, inputs: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        seen.extend((label, local_sum(tensor)) for tensor in _floats_in(output) if tensor.requires_grad)


class Tracer:
    """Checks every module's inputs and outputs, and every backward operation, until it has a `finding`. It is slow."""

    def __init__(self, model: nn.Module) -> None:
        self.finding: str | None = None
        self._running = ["the step's own code, outside any module"]
        self._nodes: set[Any] = set()
        self._handles = []
        for module, label in _module_labels(model).items():
            self._handles.append(module.register_forward_pre_hook(partial(self._enter, label), with_kwargs=True))
            self._handles.append(module.register_forward_hook(partial(self._leave, label)))

    def _found(self, place: str) -> None:
        self.finding = self.finding or place

    def _enter(self, label: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if any(map(_is_fault, _floats_in((args, kwargs)))):
            if len(self._running) > 1:
                self._found(f"the forward pass of {self._running[-1]}, before {label}")
            self._found(f"the input of {label}, which comes from the batch or the step's own code")
        self._watch_graph((args, kwargs))
        self._running.append(label)

    def _leave(self, label: str, module: nn.Module, args: Any, output: Any) -> None:
        if any(map(_is_fault, _floats_in(output))):
            broken = [name for name, param in module.named_parameters(recurse=False) if not is_finite(param)]
            self._found(f"the forward pass of {label}" + (f", whose {broken[0]} holds it" if broken else ""))
        self._watch_graph(output)
        self._running.pop()

    def backward(self, loss: Tensor) -> None:
        """Check the loss, and run its backward pass."""
        if not is_finite(loss):
            self._found("the loss, though every module's output is finite (check the targets)")
        self._watch_graph(loss)
        loss.backward()

    def _watch_graph(self, value: Any) -> None:
        """Watch the backward pass of the operations that are not watched yet, and credit them to the running module."""
        nodes = [tensor.grad_fn for tensor in _floats_in(value)]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                node.register_hook(
                    partial(self._check_node, f"the backward pass of {self._running[-1]}, in {node.name()}")
                )
                nodes.extend(following for following, _ in node.next_functions)

    def _check_node(self, place: str, produced: Any, received: Any) -> None:
        if self.finding is None and not all(map(is_finite, _floats_in(produced))):
            self._found(place)

    def remove(self) -> None:
        """Take the hooks off."""
        self._nodes.clear()
        for handle in self._handles:
            handle.remove()


@dataclass(frozen=True)
class RecordedBatch:
    """A batch, and the state of torch's generators when its step began."""

    batch: Any
    index: int
    random: dict[str, Any]


def can_replay(module: LightningModule) -> bool:
    """Return whether `training_step` can run twice. It can't if it updates the weights or fetches its own batches."""
    return module.automatic_optimization and "dataloader_iter" not in inspect.signature(module.training_step).parameters


def locate(trainer: Trainer, recordings: list[RecordedBatch], parts_of: Callable[[Any], list[Any]]) -> str | None:
    """Return where NaN or infinity first appears in these batches, unscaled. Every rank must call this."""
    tracer = Tracer(trainer.lightning_module)
    try:
        replay(trainer, recordings, parts_of, tracer.backward)
    finally:
        tracer.remove()
    return tracer.finding


def replay(
    trainer: Trainer,
    recordings: list[RecordedBatch],
    parts_of: Callable[[Any], list[Any]],
    backward: Callable[[Tensor], None] | None = None,
) -> None:
    """Run the batches through `training_step`, uncompiled and without any effect on the run."""
    module = trainer.lightning_module
    batches = [parts_of(copy_nest(lambda leaf: leaf, one.batch)) for one in recordings]  # a step may pop their items
    with (
        _state_preserved(module, batches),
        without_callbacks_and_logging(trainer),
        torch.compiler.set_stance("force_eager"),
        torch.set_grad_enabled(backward is not None),
    ):
        for recording, parts in zip(recordings, batches, strict=True):
            random_state.restore(recording.random, module.device)
            for part in parts:
                arguments = (part, recording.index)[: _positional_count(module.training_step)]
                with trainer.precision_plugin.train_step_context():
                    output = module.training_step(*arguments)
                loss = output.get("loss") if isinstance(output, Mapping) else output
                if loss is not None and backward is not None:
                    backward(loss)
                del output, loss  # the next part needs the memory


def _positional_count(step: Any) -> int:
    parameters = inspect.signature(step).parameters.values()
    return 2 if any(item.kind is item.VAR_POSITIONAL for item in parameters) else len(parameters)


@contextmanager
def _state_preserved(module: LightningModule, batches: list[Any]) -> Iterator[None]:
    """Leave gradients, buffers, metrics, the batches and the global generators as they were."""
    grads = {param: param.grad for param in module.parameters()}
    mark = Rollback(module).mark((), [*module.buffers(), *tensors_in(batches)])
    module.zero_grad()
    try:
        yield
    finally:
        mark.restore()
        for param, grad in grads.items():
            param.grad = grad
