"""Running a faulty step's batches again under the tracer, so that healthy steps pay nothing for it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_extras.monitoring.tracing import Tracer

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


@dataclass(frozen=True)
class Recording:
    """A batch, and the state of torch's generators when its step began."""

    batch: Any
    index: int
    cpu_state: Tensor
    device_state: Tensor | None

    @classmethod
    def of(cls, batch: Any, index: int, device: torch.device) -> Recording:
        """Record a batch that is about to be used."""
        state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return cls(batch, index, torch.get_rng_state(), state)

    def rewind(self, device: torch.device) -> None:
        """Put the generators back."""
        torch.set_rng_state(self.cpu_state)
        if self.device_state is not None:
            torch.get_device_module(device).set_rng_state(self.device_state, device)


def can_replay(module: LightningModule) -> bool:
    """A manual step updates the weights itself, and one that takes `dataloader_iter` fetches its own batches."""
    return module.automatic_optimization and "dataloader_iter" not in inspect.signature(module.training_step).parameters


def locate(trainer: Trainer, module: LightningModule, recordings: list[Recording]) -> str | None:
    """Return where NaN or infinity first appears in these batches, unscaled. Every rank must call this."""
    tracer = Tracer(module)
    try:
        with _without_trace(trainer, module), torch.compiler.set_stance("force_eager"), torch.enable_grad():
            for recording in recordings:
                recording.rewind(module.device)
                arguments = (recording.batch, recording.index)[: _positional_count(module.training_step)]
                with trainer.precision_plugin.train_step_context():
                    output = module.training_step(*arguments)
                loss = output.get("loss") if isinstance(output, Mapping) else output
                if loss is not None:
                    tracer.backward(loss)
    finally:
        tracer.remove()
    return tracer.finding


def _positional_count(step: Any) -> int:
    parameters = inspect.signature(step).parameters.values()
    return 2 if any(item.kind is item.VAR_POSITIONAL for item in parameters) else len(parameters)


@contextmanager
def _without_trace(trainer: Any, module: LightningModule) -> Iterator[None]:
    """Leave gradients, buffers, metrics, logs and torch's generators as they were."""
    now = Recording.of(None, 0, module.device)
    grads = {param: param.grad for param in module.parameters()}
    buffers = {buffer: buffer.clone() for buffer in module.buffers()}
    metrics = [(item, copy.deepcopy(item.metric_state)) for item in module.modules() if isinstance(item, Metric)]
    callbacks, trainer.callbacks = trainer.callbacks, []
    vars(module)["log"] = lambda *args, **kwargs: None
    module.zero_grad()
    try:
        yield
    finally:
        del vars(module)["log"]
        trainer.callbacks = callbacks
        for metric, state in metrics:
            vars(metric).update(state)
        with torch.no_grad():
            for buffer, value in buffers.items():
                buffer.copy_(value)
        for param, grad in grads.items():
            param.grad = grad
        now.rewind(module.device)
