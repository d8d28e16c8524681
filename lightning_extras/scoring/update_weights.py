"""Weight each batch of an update by its count, for `set_loss(normalize="update")`."""

import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import allowing_repeated_backward, multiply_all
from lightning_extras._utils.ranks import has_peers, is_sharded, local_shard
from lightning_extras.losses.tracker import BatchLoss
from lightning_extras.optim.combined import phase_of
from lightning_extras.optim.inspection import children_of, parameters_of, scaler_of
from lightning_extras.outputs.checks import refuse_if
from lightning_extras.outputs.sums import Count
from lightning_extras.scoring.own_gradients import OwnGradients, TermHistory, weight_gradients
from lightning_extras.scoring.settings import normalization_of
from lightning_extras.scoring.window import BARE, BY_BATCH, FIRST_SLOT, SUMMED, EvenWindow, StepLoss, StepTerm, Window

# The ranks must agree on the size of what they share before they know their terms.
_MAX_TERMS = 128  # of a module's `set_loss`, over all calls in a step
_NAMED_SLOTS = 509  # for the terms `(value, count)`, each at the hash of its name
_BY_BATCH = "Train without accumulation, or accept a mean over batches with set_loss(..., normalize='batch')."


@dataclass
class _Update:
    """An update whose batches are under way."""

    window: Window | EvenWindow
    own: OwnGradients = field(default_factory=OwnGradients)
    is_weighted: bool = False
    loss_dtype: torch.dtype | None = None  # None until this rank has added a result of `compute_loss`


class UpdateWeights:
    """Collects the losses of a fit's training steps, and weights their gradients as a `Window` says.

    `saved` is an earlier job's `history.state_dict()`, and `patches` lasts as long as the fit.
    """

    def __init__(self, trainer: Trainer, saved: Mapping[str, Any] | None, patches: ExitStack) -> None:
        self._trainer, self._patches = trainer, patches
        self._modules = [module for module in trainer.lightning_module.modules() if normalization_of(module)]
        self._slots = FIRST_SLOT + _NAMED_SLOTS + _MAX_TERMS * len(self._modules)
        self._named: dict[tuple[int, str], int] = {}
        self._ranks = trainer.world_size if has_peers() else 1
        self._updates: dict[int | None, _Update] = {}  # by the position of the phase
        self._windows: dict[int | None, Window] = {}
        self.history = TermHistory(saved)
        # Under FSDP2 each backward pass is a collective, and the older FSDP keeps its gradients to itself.
        self._is_sharded = any(map(is_sharded, self._params()))
        self._is_flat = is_instance_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy")
        self._is_first_batch, self._repeats_backward = True, False
        self.follows_terms = False  # whether `history` learns of their counts even without accumulation
        if saved:
            self._allow_repeated_backward()
        self.start_batch(0)

    def _params(self) -> list[Tensor]:
        """Return the trained parameters. In a step, FSDP2's modules hold gathered copies in their place."""
        return parameters_of(*children_of(*self._trainer.optimizers))

    def start_batch(self, batch_idx: int) -> None:
        self._batch_idx, self.counts_batch = batch_idx, True
        self._calls: list[tuple[object, BatchLoss]] = []  # the losses that await a backward pass
        self._is_logged = False
        self._loss: Tensor | None = None  # the sum of the latest such results
        self._latest: _Update | None = None  # the last update that this batch has taken part in
        self._kept_loss: Tensor | None = None

    def start_step(self) -> bool:
        """Prepare for a `training_step`, of which a batch may have several. Return whether it needs weighting."""
        self.forget_losses()
        length = self._trainer.accumulate_grad_batches
        if self._updates and self._batch_idx % length == 0:  # Lightning clears the gradients
            self._updates = {}
        return bool(self._modules) and (length > 1 or self._ranks > 1)

    def add(self, module: object, loss: BatchLoss, total: Tensor | None) -> None:
        """Note a loss, and its detached `total` if that is logged. Several before one backward pass are added up."""
        if not self.counts_batch:
            return
        if total is not None:
            self._loss = self._loss + total if self._is_logged and self._loss is not None else total
            self._is_logged = True
        self._calls.append((module, loss))

    def weights_terms_alike(self, module: object, loss: BatchLoss) -> bool:
        """Return whether such a loss's terms will get one weight, as far as the counts so far can tell."""
        if self._trainer.accumulate_grad_batches == self._ranks == 1:
            return True
        self._calls = [(module, loss)]
        step = self._take_step_loss(self._counted_modules(self._trainer))
        return len(step.declared) < 2 or not self.history.kept_apart(step, on_all_ranks=False)

    @property
    def has_loss(self) -> bool:
        """Whether any loss awaits a backward pass."""
        return bool(self._calls)

    def forget_losses(self) -> None:
        """Note that none of the losses so far is part of the next backward pass."""
        self._calls, self._is_logged = [], False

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
            self._kept_loss = update.window.loss(update.loss_dtype) if update and update.loss_dtype else self._loss

    def weight_batch(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        """Weight the coming backward pass. It serves as `on_before_backward`."""
        phase, length = phase_of(trainer), trainer.accumulate_grad_batches
        if phase not in self._updates:
            may_be_even = self._ranks == 1 and trainer.strategy.root_device.type == "cpu"
            self._updates[phase] = _Update(EvenWindow(length) if may_be_even else self._empty_window(length))
        update, counted = self._updates[phase], self._counted_modules(trainer)
        if self._is_logged:
            update.loss_dtype = self._calls[0][1].total.dtype
        if update.loss_dtype is not None:
            self._latest = update
        step = self._take_step_loss(counted)
        update.is_weighted |= bool(counted)
        if isinstance(update.window, EvenWindow):
            if not self.history.kept_apart(step, on_all_ranks=self._is_sharded) and update.window.add(step):
                return
            update.window = update.window.as_window(self._empty_window(update.window.length))
        update.window.add(step)
        if counted:
            done = self._batch_idx + 1
            is_last = done % length == 0 or done == trainer.num_training_batches or trainer.is_last_batch
            self._weight_terms(update.own, update.window, step, loss, is_last=is_last)

    def _empty_window(self, length: int) -> Window:
        """Return this phase's window, which serves for one update after the other."""
        phase = phase_of(self._trainer)
        if phase in self._windows and self._windows[phase].length == length:
            self._windows[phase].reset()
        else:
            self._windows[phase] = Window(length, self._ranks, self._slots, self._trainer.strategy.root_device)
        return self._windows[phase]

    def _weight_terms(self, own: OwnGradients, window: Window, step: StepLoss, loss: Tensor, *, is_last: bool) -> None:
        apart = self._kept_apart(window, step, is_last=is_last)
        if phase_of(self._trainer) is not None and (apart or own.slots) and (scaler := scaler_of(self._trainer)):
            own.follow_scale(scaler.get_scale())
        values = {slot: step.terms[slot].values if slot in step.terms else [] for slot in apart}
        if is_last:  # all counts are known, so one pass can give each term its weight
            for slot in own.slots:
                own.join(slot, window.own_correction(slot))
            weights = {slot: window.last_weight(slot) for slot in apart}
        else:
            weights = {slot: loss.new_zeros((), dtype=torch.float32) for slot in apart}
            for slot in apart if loss.requires_grad else ():
                self._allow_repeated_backward()
                terms = [(value, window.own_weight(slot)) for value in values[slot]]
                own.accumulate(slot, loss, terms, self._params())
        # A sum that is the only term needs a weight that undoes Lightning's mean, and no gradient of its own.
        if step.declared == {SUMMED} and SUMMED in step.terms and SUMMED not in apart:
            values[SUMMED] = step.terms[SUMMED].values
            weights[SUMMED] = loss.new_full((), window.length * self._ranks, dtype=torch.float32)
        terms = [(value, weights[slot]) for slot in values for value in values[slot]]
        weight_gradients(loss, window.batch_weight(is_last=is_last), terms)

    def _kept_apart(self, window: Window, step: StepLoss, *, is_last: bool) -> list[int]:
        """Return the slots of the terms that don't take their batch's weight."""
        if window.length == 1:
            if self.follows_terms and len(step.declared) > 1:
                self.history.note(window.findings_later(), is_last=True)
            return [slot for slot, term in step.terms.items() if term.has_weight]
        if self._is_flat:
            message = f"loss: its terms count different positions, which FSDPStrategy can't weight apart. {_BY_BATCH}"
            refuse_if(SUMMED in step.declared and len(step.declared) > 1, message)
            refuse_if(window.findings()[1].any(), message)
            return []
        # The CPU's findings are there at once. On sharded ranks, those of the first batch show which terms there are.
        is_cpu = self._trainer.strategy.root_device.type == "cpu"
        has_several = sum(len(term.values) for term in step.terms.values()) > 1
        reads_now = (is_cpu and has_several) or (self._is_sharded and (is_cpu or self._is_first_batch))
        self._is_first_batch = False
        if reads_now:
            self.history.note(window.findings_later(), is_last=False)
        apart = self.history.kept_apart(step, on_all_ranks=self._is_sharded)
        if is_last:
            self.history.note(window.findings_later(), is_last=True)
        return apart

    def _allow_repeated_backward(self) -> None:
        if not self._repeats_backward:
            self._repeats_backward = True
            self._patches.enter_context(allowing_repeated_backward())

    def _counted_modules(self, trainer: Trainer) -> dict[int, int]:
        """Return the index of each module whose terms are weighted by their counts, by the module's id."""
        counted = {id(item): index for index, item in enumerate(self._modules) if normalization_of(item) == "update"}
        if counted and trainer.accumulate_grad_batches > 1 and trainer.strategy.handles_gradient_accumulation:
            name = type(trainer.strategy).__name__
            raise ValueError(f"loss: {name} accumulates the gradients by itself, and weights no batch. {_BY_BATCH}")
        return counted

    def _take_step_loss(self, counted: dict[int, int]) -> StepLoss:
        """Give each term its slot. The batch's size is the count of its first mean."""
        step, earlier, samples = StepLoss(), [0] * len(self._modules), 0
        accumulates = self._trainer.accumulate_grad_batches > 1
        sizes: list[tuple[int, Count]] = []  # each after its priority
        bare: list[Tensor] = []
        has_configured_mean = False

        def put(slot: int, value: Tensor | None, count: Count | None, *, has_weight: bool = True) -> None:
            if has_weight and (value is None or value.requires_grad):
                step.declared.add(slot)
            if value is not None and count is not None:
                has_weight &= value.requires_grad
                others, _, had_weight = step.terms.get(slot, ((), 0, False))
                step.terms[slot] = StepTerm([*others, value], count, has_weight or had_weight)
                if value.requires_grad and slot not in (SUMMED, BY_BATCH):
                    sizes.append((2 if slot == BARE else not has_weight, count))

        for module, loss in self._calls:
            if (index := counted.get(id(module))) is None:
                put(BY_BATCH, loss.total, 1, has_weight=False)
                continue
            samples, first = max(samples, loss.samples), FIRST_SLOT + _NAMED_SLOTS + index * _MAX_TERMS
            for place, term in enumerate(loss.terms, earlier[index]):
                if term is not None and term.loss.reduction == "sum":
                    put(SUMMED, term.value, 1)
                elif term is not None:
                    if place >= _MAX_TERMS:
                        raise ValueError(
                            f"loss: a step has over {_MAX_TERMS} terms. Use set_loss(..., normalize='batch')."
                        )
                    has_configured_mean = True
                    put(first + place, term.value, term.count, has_weight=not (accumulates and term.loss.spans_batch))
            earlier[index] += len(loss.terms)
            for extra in loss.extras:
                if extra.count is None:
                    bare.append(extra.value)
                    continue
                key = extra.key
                while (slot := self._named_slot(index, key)) in step.terms:  # from another call in this step
                    key += "'"
                put(slot, extra.value, extra.count)
        for value in bare:
            put(BARE, value, samples, has_weight=not (accumulates and has_configured_mean))
        if samples and BARE not in step.terms:  # a term that only some batches have is 0 in the others
            step.terms[BARE] = StepTerm([], samples, has_weight=False)
        if step.declared == {SUMMED} and self.history.has_had_sum_among_others():
            step.declared.add(BARE)
        if sizes or (samples and step.declared != {SUMMED}):
            step.size = min(sizes, key=itemgetter(0))[1] if sizes else samples
        self.forget_losses()
        return step

    def _named_slot(self, module: int, key: str) -> int:
        if (module, key) not in self._named:
            start = zlib.crc32(f"{module} {key}".encode())
            slots = (FIRST_SLOT + (start + step) % _NAMED_SLOTS for step in range(_NAMED_SLOTS))
            if (free := next((slot for slot in slots if slot not in self._named.values()), None)) is None:
                raise ValueError(
                    f"loss: over {_NAMED_SLOTS} terms have had counts. Use set_loss(..., normalize='batch')."
                )
            self._named[module, key] = free
        return self._named[module, key]

    def correct_gradients(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        """Turn the accumulated gradients into their mean. It serves as `on_before_optimizer_step`."""
        update = self._updates.pop(phase_of(trainer), None)
        if update is None:
            return
        if update.loss_dtype is not None:  # the last batch may have had no backward pass
            self._latest = update
        if not update.is_weighted or update.window.length == 1:
            return
        if isinstance(update.window, EvenWindow):
            if update.window.is_full:
                return
            update.window = update.window.as_window(self._empty_window(update.window.length))
        for slot in update.own.slots:
            update.own.join(slot, update.window.own_correction(slot))
        factor = update.window.correction()
        if not factor.is_cpu or factor != 1:
            params = dict.fromkeys(parameters_of(optimizer))
            multiply_all([local_shard(param.grad) for param in params if param.grad is not None], factor)
