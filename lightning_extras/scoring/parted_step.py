"""Make one attempt at a batch: run the step on each of its parts, and return the loss of the whole."""

from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_extras._compat.patching import intercept
from lightning_extras._utils.rollback import Mark
from lightning_extras.losses.tracker import BatchLoss
from lightning_extras.scoring.held_logs import HeldLogs
from lightning_extras.scoring.part_gradients import PartGradients
from lightning_extras.scoring.part_losses import PartLosses, terms_of
from lightning_extras.scoring.stage import StageMetrics

SMALLER_BATCHES = "smaller batches, with samples_per_update"
Parts = Iterable[tuple[Any, int]]  # each with its samples. One with 0 only keeps this rank in step with the others.


class UnevenTerms(Exception):
    """The terms have shared a gradient, but their counts have turned out to need one each."""


class PartedStep:
    """One attempt. `step` takes a part, and adds it to `stage`. `mark` notes how that stage's sums stand."""

    def __init__(self, stage: StageMetrics, step: Callable[[Any], Any], mark: Callable[[], Mark]) -> None:
        self._stage, self._step, self._mark = stage, step, mark
        self._module: LightningModule = stage.root
        self._losses, self._logs = PartLosses(), HeldLogs()

    def evaluate(self, parts: Parts) -> Tensor | None:
        """Run the parts of a validation or a test."""
        for part, size in parts:
            if (loss := self._score(part, size)) is not None and size:
                self._losses.add(loss, terms_of(loss))
        return self._finish(self._losses.values())

    def train(self, parts: Parts, samples: int, gradients: PartGradients, *, may_share: bool) -> Tensor | None:
        """Run each part's forward and backward passes. With `may_share`, one pass is tried for all terms."""
        losses, updates, done = self._losses, self._stage.updates, 0
        with gradients.collecting():
            for part, size in parts:
                done += size
                if (loss := self._score(part, size)) is None:
                    continue
                if may_share and not losses:
                    gradients.is_joint = updates is None or updates.weights_terms_alike(self._module, loss)
                if terms := terms_of(loss) if size else {}:
                    losses.add(loss, terms)
                gradients.add(loss.total, terms, done / samples)
                del loss, terms  # the next part needs the memory
        if gradients.is_joint and not losses.are_in_proportion(gradients.keys):
            raise UnevenTerms
        return self._finish(gradients.attach(losses))

    def _finish(self, values: dict[str, Tensor]) -> Tensor | None:
        """Do with the whole batch's loss what `compute_loss` does with its result."""
        self._logs.release(self._module.log)
        if not values:
            return None
        loss = self._losses.as_one_batch(values)
        self._stage.add_loss(self._module, loss)
        return loss.total

    def _score(self, part: Any, size: int) -> BatchLoss | None:
        mark = None if size else self._mark()
        self._logs.start_part(size)
        found = self._stage.part_losses = []
        try:
            with intercept(self._module, "log", self._logs.hold):
                returned = self._step(part)
        finally:
            self._stage.part_losses = None
        if mark is not None:
            mark.restore_sums()
        return self._own_loss(found, returned)

    def _own_loss(self, found: list[tuple[object, BatchLoss]], returned: Any) -> BatchLoss | None:
        """Return the module's loss among those that the step has computed, or refuse one that parts would change."""
        if any(module is not self._module and loss.total.requires_grad for module, loss in found):
            raise ValueError(
                "Batching: micro_batch can't weight a loss that a submodule computes with its own compute_loss. "
                f"Return that term from extra_losses, with its count, or use {SMALLER_BATCHES}."
            )
        loss = next((loss for module, loss in reversed(found) if module is self._module), None)
        if returned is not (loss and loss.total):
            raise ValueError(
                "Batching: micro_batch needs SupervisedMixin's own steps, but something has changed what this one "
                f"returns. Add to the loss with extra_losses, or use {SMALLER_BATCHES}."
            )
        for term in loss.terms if loss is not None else ():
            if term is not None and term.loss.spans_batch:
                raise ValueError(
                    f"Batching: micro_batch would change the loss {term.loss.name!r}, which looks across the samples "
                    "of a batch. Take it for each sample (see its `axis`), or remove micro_batch."
                )
        return loss
