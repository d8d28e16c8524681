"""Run a faulty step's batches again under the tracer, so that healthy steps need no tracing."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from lightning_extras._compat.metric_states import set_states
from lightning_extras._compat.monitors import without_callbacks_and_logging
from lightning_extras.monitoring.tracing import Tracer
from lightning_extras.resume import random_state


@dataclass(frozen=True)
class RecordedBatch:
    """A batch, and the state of torch's generators when its step began."""

    batch: Any
    index: int
    random: dict[str, Any]


def can_replay(module: LightningModule) -> bool:
    """Return whether `training_step` can run twice. It can't if it updates the weights or fetches its own batches."""
    return module.automatic_optimization and "dataloader_iter" not in inspect.signature(module.training_step).parameters


def locate(trainer: Trainer, module: LightningModule, recordings: list[RecordedBatch]) -> str | None:
    """Return where NaN or infinity first appears in these batches, unscaled. Every rank must call this."""
    tracer = Tracer(module)
    try:
        with (
            _state_preserved(module),
            without_callbacks_and_logging(trainer),
            torch.compiler.set_stance("force_eager"),
            torch.enable_grad(),
        ):
            for recording in recordings:
                random_state.restore(recording.random, module.device)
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
def _state_preserved(module: LightningModule) -> Iterator[None]:
    """Leave gradients, buffers, metrics and torch's generators as they were."""
    random = random_state.capture(module.device, torch_only=True)
    grads = {param: param.grad for param in module.parameters()}
    buffers = {buffer: buffer.clone() for buffer in module.buffers()}
    metrics = [(item, copy.deepcopy(item.metric_state)) for item in module.modules() if isinstance(item, Metric)]
    module.zero_grad()
    try:
        yield
    finally:
        for metric, state in metrics:
            set_states(metric, state)
        with torch.no_grad():
            for buffer, value in buffers.items():
                buffer.copy_(value)
        for param, grad in grads.items():
            param.grad = grad
        random_state.restore(random, module.device)
