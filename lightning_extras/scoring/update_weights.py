"""Weight each batch of an update by its count, for `set_loss(normalize="update")`."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import multiply_all
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import has_peers, local_shard
from lightning_extras.losses.tracker import BatchLoss
from lightning_extras.optim.combined import AlternatingOptimizer
from lightning_extras.optim.inspection import parameters_of
from lightning_extras.scoring.settings import normalization_of
from lightning_extras.scoring.window import EvenWindow, StepLoss, Window

# The ranks must agree on the size of what they share before they know their terms. Any further ones have no count.
_MAX_TERMS = 128


@dataclass
class _Update:
    """An update whose batches are under way."""

    window: Window | EvenWindow
    is_weighted: bool = False
    loss_dtype: torch.dtype | None = None  # None until this rank has added a result of `compute_loss`


class UpdateWeights:
    """Collects what `compute_loss` gives in a fit's training steps, and weights the gradients as a `Window` says."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._modules = [module for module in trainer.lightning_module.modules() if normalization_of(module)]
        self._slots = 1 + _MAX_TERMS * len(self._modules)
        self._ranks = trainer.world_size if has_peers() else 1
        self._updates: dict[int | None, _Update] = {}  # by the position of the phase
        self._was_inexact: Tensor | None = None
        self._has_warned = False
        self.start_batch(0)

    def start_batch(self, batch_idx: int) -> None:
        self._batch_idx = batch_idx
        self._calls: list[tuple[object, BatchLoss]] = []  # the results of `compute_loss` that await a backward pass
        self._is_empty = False
        self._loss: Tensor | None = None  # the sum of the latest such results
        self._latest: _Update | None = None  # the last update that this batch has taken part in
        self._kept_loss: Tensor | None = None

    def start_step(self) -> bool:
        """Prepare for a `training_step`, of which a batch may have several. Return whether it needs weighting."""
        self._calls, self._is_empty = [], False
        length = self._trainer.accumulate_grad_batches
        if self._updates and self._batch_idx % length == 0:  # Lightning clears the gradients
            self._updates = {}
        return bool(self._modules) and (length > 1 or self._ranks > 1)

    def add(self, module: object, loss: BatchLoss, total: Tensor) -> None:
        """Note a result of `compute_loss`, and its detached `total`. Several before one backward pass are added up."""
        self._loss = self._loss + total if self._calls and self._loss is not None else total
        self._calls.append((module, loss))

    def note_empty_batch(self) -> None:
        """Note that the next backward pass is of a zero that stands in for no loss."""
        self._calls, self._is_empty = [], True

    def end_batch(self) -> Tensor | None:
        """Return the loss of the update so far, over all ranks, or None if this rank has computed none."""
        self.keep_loss()
        loss = self._kept_loss
        self.start_batch(self._batch_idx)  # lets go of the graph
        return loss

    def keep_loss(self) -> None:
        """Settle what `end_batch` returns. An optimizer such as SAM goes on to evaluate the batch at other weights."""
        if self._kept_loss is None:
            update = self._latest
            self._kept_loss = self._loss if update is None else update.window.loss().to(update.loss_dtype)

    def weight_batch(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Weight the coming backward pass. It serves as `on_before_backward`."""
        phase, length = _phase(trainer), trainer.accumulate_grad_batches
        if phase not in self._updates:
            device = trainer.strategy.root_device
            may_be_even = self._ranks == 1 and device.type == "cpu"
            window = EvenWindow(length) if may_be_even else Window(length, self._ranks, self._slots, device)
            self._updates[phase] = _Update(window)
        update, counted = self._updates[phase], self._counted_modules(trainer)
        if self._calls:
            update.loss_dtype = self._calls[0][1].total.dtype
        if update.loss_dtype is not None:
            self._latest = update
        step_loss = self._take_step_loss(counted)
        update.is_weighted |= bool(counted)
        if isinstance(update.window, EvenWindow):
            if update.window.add(step_loss):
                return
            update.window = update.window.as_window(self._slots)
        done = self._batch_idx + 1
        is_last = done % length == 0 or done == trainer.num_training_batches or trainer.is_last_batch
        weights = update.window.add(step_loss, is_last=is_last)
        if counted:
            for part, weight in weights:
                tensor = loss if part is None else part
                if tensor.requires_grad:
                    tensor.register_hook(partial(_weighted, weight))

    def _counted_modules(self, trainer: Trainer) -> dict[int, int]:
        """Return the index of each module whose terms are weighted by their counts, by the module's id."""
        counted = {id(item): index for index, item in enumerate(self._modules) if normalization_of(item) == "update"}
        if counted and trainer.accumulate_grad_batches > 1 and trainer.strategy.handles_gradient_accumulation:
            self._warn(f"{type(trainer.strategy).__name__} accumulates the gradients by itself")
            return {}
        return counted

    def _take_step_loss(self, counted: dict[int, int]) -> StepLoss:
        """Give each term a slot by its module, and by its place among all of the module's terms in this step."""
        step, earlier = StepLoss(is_empty=self._is_empty), Counter[int]()
        for module, loss in self._calls:
            index = counted.get(id(module))
            for place, term in enumerate(loss.terms, earlier[id(module)]):
                if term is None:
                    continue
                value, count = term
                if index is None or count is None or place >= _MAX_TERMS or not value.requires_grad:
                    step.uncounted.append(value)
                else:
                    step.terms[1 + index * _MAX_TERMS + place] = value, count
            earlier[id(module)] += len(loss.terms)
            if index is None:
                step.uncounted += loss.extras
            else:
                step.extras += loss.extras
            step.samples = max(step.samples, loss.samples)
        self._calls, self._is_empty = [], False
        return step

    def correct_gradients(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Turn the accumulated gradients into their mean. It serves as `on_before_optimizer_step`."""
        update = self._updates.pop(_phase(trainer), None)
        if update is None:
            return
        if update.loss_dtype is not None:  # the last batch may have had no backward pass
            self._latest = update
        if not update.is_weighted or update.window.length == 1:
            return
        if isinstance(update.window, EvenWindow):
            if update.window.is_full:
                return
            update.window = update.window.as_window(self._slots)
        factor = update.window.correction()
        if not factor.is_cpu or factor != 1:
            params = dict.fromkeys(parameters_of(optimizer))
            multiply_all([local_shard(param.grad) for param in params if param.grad is not None], factor)
        if not self._has_warned:
            is_inexact = update.window.is_inexact()
            self._was_inexact = is_inexact if self._was_inexact is None else self._was_inexact | is_inexact
            if is_inexact.is_cpu:
                self.warn_if_inexact()

    def warn_if_inexact(self) -> None:
        """Warn if an update since the last call could not be made exact. This waits for the device."""
        was_inexact, self._was_inexact = self._was_inexact, None
        if was_inexact is not None and was_inexact:
            self._warn("its terms count different positions, or some have no count")

    def _warn(self, reason: str) -> None:
        had_warned, self._has_warned = self._has_warned, True
        if not had_warned and self._trainer.is_global_zero:
            warn(
                f"loss: {reason}, so an accumulated update is a mean over its batches, and not that of one big batch. "
                "Train without accumulation, or accept it with set_loss(..., normalize='batch')."
            )


def _phase(trainer: Trainer) -> int | None:
    optimizer = trainer.optimizers[0]
    return optimizer.position if isinstance(optimizer, AlternatingOptimizer) else None


def _weighted(weight: Tensor, grad: Tensor) -> Tensor:
    return grad * weight.to(grad.device, grad.dtype)
