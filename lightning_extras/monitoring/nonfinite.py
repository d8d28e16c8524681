"""The check of every step for NaN and infinity, and the dropping of a faulty update."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat.monitors import unscales_in_step
from lightning_extras.config.patterns import parameter_names
from lightning_extras.distributed import gather
from lightning_extras.monitoring.gradients import loss_scale, params_of
from lightning_extras.monitoring.replay import Recording, can_replay, locate
from lightning_extras.monitoring.tracing import OutputWatch, checksum, is_finite

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class Guard:
    """Gathers what a step's check needs. With `undo`, it also keeps the running statistics from before the step."""

    def __init__(self, module: LightningModule, *, undo: bool) -> None:
        self._module = module
        self._losses: list[Tensor] = []
        self._recordings: list[Recording] = []
        self._stepped = True
        self._outputs = None if can_replay(module) else OutputWatch(module)
        self._statistics = {
            buffer: buffer.clone()
            for layer in (module.modules() if undo else ())
            for name, buffer in layer.named_buffers(recurse=False)
            if _is_running(name, buffer)
        }

    def begin_batch(self, batch: Any, index: int) -> None:
        """Note a batch; the first after a step begins a new window."""
        if self._stepped:
            self._stepped = False
            self._recordings.clear()
            for buffer, kept in self._statistics.items():
                kept.copy_(buffer)
        if self._outputs is None:
            self._recordings.append(Recording.of(batch, index, self._module.device))
        elif not self._losses:
            self._outputs.seen.clear()

    def add_loss(self, loss: Tensor) -> None:
        """Note a loss that the next update depends on."""
        self._losses.append(checksum(loss))

    def check(self, trainer: Trainer, optimizer: Optimizer) -> str | None:
        """Return where this update went wrong on any rank, or None if it is sound. Every rank gets the same answer."""
        self._stepped = True
        sums, self._losses = self._losses, []
        # Infinite gradients are how a scaler finds its factor. They are a fault only when no factor is left to halve.
        scaled = (loss_scale(trainer) or 1) > 1
        params = [] if scaled else [param for param in params_of(optimizer) if param.grad is not None]
        sums += [checksum(param.grad) for param in params]  # type: ignore[arg-type]
        device = self._module.device
        total = torch.stack([item.to(device) for item in sums]).sum() if sums else torch.zeros((), device=device)
        if trainer.world_size > 1:
            total = trainer.strategy.reduce(total.abs().float(), reduce_op="sum")
        if total.isfinite():
            return None
        place = locate(trainer, self._module, self._recordings) if self._outputs is None else self._outputs.finding()
        if trainer.world_size > 1:
            place = next((f"{item}, on rank {rank}" for rank, item in enumerate(gather(place)) if item), None)
        if place is None and scaled:
            return None  # the loss overflowed only by the scaler's factor
        return place or self._by_gradients(params)

    def _by_gradients(self, params: list[Tensor]) -> str:
        """The backward pass runs from the last layer to the first, and spoils every gradient after the fault."""
        spoilt = {param for param in params if param.grad is not None and not is_finite(param.grad)}
        names = [aliases[0] for param, aliases in parameter_names(self._module).items() if param in spoilt]
        if not names:
            return "the loss, or another rank's gradients"
        return f"the gradient of {names[-1]!r}: in the backward pass of its module, or of what follows it"

    def drop(self, trainer: Trainer, optimizer: Optimizer) -> None:
        """Make this update do nothing: optimizers pass over parameters without a gradient."""
        params = [param for param in params_of(optimizer) if param.grad is not None]
        if loss_scale(trainer) is not None and unscales_in_step(optimizer) and params:
            params[0].grad.fill_(torch.nan)  # type: ignore[union-attr]  # the scaler has yet to look, and must see one
        else:
            for param in params:
                param.grad = None
        with torch.no_grad():
            for buffer, kept in self._statistics.items():
                buffer.copy_(kept)

    def remove(self) -> None:
        """Take any hooks off the module."""
        if self._outputs is not None:
            self._outputs.remove()


def _is_running(name: str, buffer: Tensor) -> bool:
    """Tell the buffers that a forward pass updates: norm layers' statistics, and spectral norm's vectors."""
    updated = name.startswith("running_") or name == "num_batches_tracked" or name.endswith(("_u", "_v"))
    return updated and not nn.parameter.is_lazy(buffer)
