"""Check every step for NaN and infinity, and drop a faulty update."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import unscales_in_step
from lightning_extras._utils import random_state
from lightning_extras._utils.ranks import gather
from lightning_extras.config.patterns import parameter_names
from lightning_extras.monitoring.gradients import loss_scale
from lightning_extras.monitoring.tracing import OutputWatch, RecordedBatch, can_replay, is_finite, local_sum, locate
from lightning_extras.optim.inspection import parameters_of


class NonFiniteCheck:
    """Collects a step's batches and losses, and checks them. `parts_of` cuts a batch as its step has been given it."""

    def __init__(self, module: LightningModule, parts_of: Callable[[Any], list[Any]]) -> None:
        self._module, self._parts_of = module, parts_of
        self._losses: list[Tensor] = []
        self._recordings: list[RecordedBatch] = []
        self._stepped = True
        self._outputs = None if can_replay(module) else OutputWatch(module)

    def begin_batch(self, batch: Any, index: int) -> bool:
        """Note a batch, and return whether it is the first after an update, which starts an accumulation window."""
        if is_first := self._stepped:
            self._stepped = False
            self._recordings.clear()
        if self._outputs is None:
            random = random_state.capture(self._module.device, torch_only=True)
            self._recordings.append(RecordedBatch(batch, index, random))
        elif not self._losses:
            self._outputs.seen.clear()
        return is_first

    def add_loss(self, loss: Tensor) -> Tensor:
        """Note a loss that the next update depends on, and return it as one number without a graph."""
        self._losses.append(local_sum(loss))
        return self._losses[-1]

    def check(self, trainer: Trainer, optimizer: Optimizer, *, is_known_finite: bool) -> str | None:
        """Return where this update went wrong on any rank, or None if it is finite. Every rank gets the same answer."""
        self._stepped = True
        sums, self._losses = self._losses, []
        if is_known_finite:
            return None
        # A scaler finds its factor through infinite gradients, so they are a fault only once that factor is down to 1.
        scaled = (loss_scale(trainer) or 1) > 1
        params = [] if scaled else [param for param in parameters_of(optimizer) if param.grad is not None]
        sums += [local_sum(param.grad) for param in params]  # type: ignore[arg-type]
        device = self._module.device
        total = torch.stack([item.to(device) for item in sums]).sum() if sums else torch.zeros((), device=device)
        if trainer.world_size > 1:
            total = trainer.strategy.reduce(total.abs().float(), reduce_op="sum")
        if total.isfinite():
            return None
        place = locate(trainer, self._recordings, self._parts_of) if self._outputs is None else self._outputs.finding()
        if trainer.world_size > 1:
            place = next((f"{item}, on rank {rank}" for rank, item in enumerate(gather(place)) if item), None)
        if place is None and scaled:
            return None  # the loss overflowed only by the scaler's factor
        return place or self._locate_by_gradients(params)

    def _locate_by_gradients(self, params: list[Tensor]) -> str:
        """Name the last parameter with a faulty gradient, since the backward pass carries a fault to earlier ones."""
        faulty = {param for param in params if param.grad is not None and not is_finite(param.grad)}
        names = [aliases[0] for param, aliases in parameter_names(self._module).items() if param in faulty]
        if not names:
            return "the loss, or another rank's gradients"
        return f"the gradient of {names[-1]!r}: in the backward pass of its module, or of what follows it"

    def remove(self) -> None:
        """Take any hooks off the module."""
        if self._outputs is not None:
            self._outputs.remove()


def drop_update(trainer: Trainer, optimizer: Optimizer) -> None:
    """Make the coming update do nothing, by removing its gradients."""
    params = [param for param in parameters_of(optimizer) if param.grad is not None]
    if loss_scale(trainer) is not None and unscales_in_step(optimizer) and params:
        params[0].grad.fill_(torch.nan)  # type: ignore[union-attr]  # then the scaler skips the step
    else:
        for param in params:
            param.grad = None
