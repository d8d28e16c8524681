"""Losses by name for a `LightningModule`."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from lightning_extras._utils.nests import tensors_in
from lightning_extras.config.errors import shown
from lightning_extras.config.values import choice
from lightning_extras.losses.plan import CompiledLosses, LossSettings, evaluate_in_graph
from lightning_extras.losses.terms import ExtraLosses
from lightning_extras.losses.tracker import LossTracker
from lightning_extras.mixins.base import ScoringMixin, compiler_disabled
from lightning_extras.outputs.head_pass import expect_ranks
from lightning_extras.outputs.lazy import lazy_logits_in
from lightning_extras.outputs.structure import OutputBatch, PerOutput, Specs, Weights, specs_in
from lightning_extras.scoring.settings import losses_of, read_stages, replace_stages, running_stage
from lightning_extras.scoring.stage import StageMetrics, stage_in_step
from lightning_extras.scoring.unrounded import is_narrow


class LossMixin(ScoringMixin):
    """Adds `set_loss` and `compute_loss`, and logs `train_loss`, `val_loss` and `test_loss` for each epoch.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> class Net(lx.LossMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = nn.Linear(4, 3)
        ...         self.set_loss({"name": "cross_entropy", "label_smoothing": 0.1})
        ...
        ...     def training_step(self, batch):
        ...         return self.compute_loss(self.net(batch[0]), batch[1])
        >>> Net().training_step((torch.randn(2, 4), torch.tensor([0, 2]))).backward()
    """

    _lx_normalize = "update"

    def set_loss(
        self,
        config: Specs,
        *,
        weights: PerOutput[float] = None,
        output_names: Sequence[str] | None = None,
        stages: str | Sequence[str] | None = None,
        normalize: str = "update",
    ) -> None:
        """Choose the losses. A call in the middle of an epoch applies to the batches that follow, and keeps the sums.

        Args:
            config: One loss for every output, or a list or mapping of them that follows the outputs.
            weights: The factor of each output's loss in the total, in the same forms. A mapping may name terms too.
            output_names: Names for outputs that are a tensor, a list or a tuple.
            stages: "train", "val", "test" or a list of them. The other stages keep their losses. The default is all.
            normalize: With "update", an update's gradient is that of the loss over all of its batches and ranks taken
                at once. With "batch", it is the plain mean over those batches, however many positions count in each.
        """
        chosen = read_stages(stages, "set_loss: stages")
        normalize = choice(normalize, "set_loss: normalize", ("update", "batch"))
        if normalize != "update" and "train" not in chosen:
            raise ValueError(
                f"set_loss: normalize is for training, but stages is {shown(stages)}. Set it with 'train'."
            )
        settings = LossSettings.read(config, weights, output_names, "weights")
        owned = {id(parameter) for parameter in cast(nn.Module, self).parameters()}
        for config_path, loss in specs_in(settings.built, "loss"):
            if any(id(parameter) not in owned for parameter in loss.parameters()):
                raise ValueError(
                    f"{config_path}: this loss has parameters, which would be neither trained nor saved. Make it an "
                    "attribute first: `self.criterion = ...`, then `self.set_loss(self.criterion)`."
                )
        self._lx_losses, self._lx_stage_losses = replace_stages(losses_of, self, chosen, settings)
        if "train" in chosen:
            self._lx_normalize = normalize

    def compute_loss(
        self,
        outputs: Any,
        targets: Any,
        *,
        sample_weight: Weights = None,
        mask: Weights = None,
        regularization_losses: ExtraLosses = None,
        batch_size: int | None = None,
    ) -> Tensor | None:
        """Return the batch's loss, or None if no loss has anything to score. In a step, add it to the epoch's.

        Args:
            outputs: A tensor, or any nest of them.
            targets: One tensor for every output, or a nest that follows the outputs.
            sample_weight: Weights for the samples or positions, in the same forms.
            mask: False where a sample or position counts for nothing, in the same forms.
            regularization_losses: Terms to add, each a number or `(value, count)`. A mapping's are logged by name.
            batch_size: The count of those terms that have none. The default is the length of the targets.
        """
        compiled = self._lx_compile_losses(outputs, targets, sample_weight, mask)
        return self._lx_add_loss(
            OutputBatch(outputs, targets, sample_weight, mask), regularization_losses, batch_size, compiled
        )

    def _lx_compile_losses(self, outputs: Any, targets: Any, weight: Weights, mask: Weights) -> CompiledLosses | None:
        """Under `torch.compile`, compute the losses in its graph."""
        if not torch.compiler.is_compiling() or any(map(is_narrow, tensors_in((targets, weight)))):
            return None  # rounded targets get their digits back outside of the graph
        settings = losses_of(self, running_stage(self)) if self._lx_stage_losses else self._lx_losses
        return evaluate_in_graph(settings, outputs, targets, weight, mask)

    @compiler_disabled
    def _lx_add_loss(self, *arguments: Any) -> Tensor | None:
        return self._lx_loss_in(stage_in_step(self), *arguments)

    def _lx_loss_in(
        self,
        stage: StageMetrics | None,
        scored: OutputBatch,
        extras: ExtraLosses,
        batch_size: int | None,
        compiled: CompiledLosses | None,
    ) -> Tensor | None:
        if stage is None:
            tracker = LossTracker(losses_of(self, running_stage(self)))
        else:
            tracker, _, metrics = stage.trackers(self)
            scored = scored if stage.unrounded is None else stage.unrounded.restore_targets(scored)
            for lazy in lazy_logits_in(scored.outputs) if metrics.settings.needs_ranks else ():
                expect_ranks(lazy)
        if extras is None and tracker.settings.is_empty:
            where = f" for the stage {running_stage(self)!r}" if self._lx_stage_losses else ""
            raise ValueError(f"{type(self).__name__}: no loss is set{where}. Call self.set_loss(...) in __init__.")
        loss = tracker.evaluate(scored, extras, batch_size, track=stage is not None, compiled=compiled)
        if loss is None:
            return None
        if stage is not None:
            stage.add_loss(self, loss)
        return loss.total
