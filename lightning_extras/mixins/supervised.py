"""The training, validation, test and predict steps of a supervised model."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor, nn
from torch.compiler import is_compiling

from lightning_extras._utils.nests import is_sequence
from lightning_extras.config.errors import shown
from lightning_extras.losses.plan import CompiledLosses
from lightning_extras.losses.terms import GivenTerm, read_extras, require_counts
from lightning_extras.mixins.base import compiler_disabled
from lightning_extras.mixins.initializer import InitializerMixin
from lightning_extras.mixins.loss import LossMixin
from lightning_extras.mixins.metrics import MetricsMixin
from lightning_extras.mixins.optimizer import OptimizerMixin
from lightning_extras.outputs.counting import count_samples
from lightning_extras.outputs.lazy import materialized
from lightning_extras.outputs.sharing import sharing
from lightning_extras.outputs.structure import OutputBatch
from lightning_extras.scoring.settings import NO_METRICS, losses_of, running_stage
from lightning_extras.scoring.stage import stage_in_step


class SupervisedMixin(OptimizerMixin, InitializerMixin, LossMixin, MetricsMixin):
    """All steps of a model that learns from batches `(x, y)`, with its optimizers, losses and metrics by name.

    It includes `OptimizerMixin`, `InitializerMixin`, `LossMixin` and `MetricsMixin`. For other batches or models,
    override `unpack_batch`, `forward_batch` or `extra_losses`. Every mixin goes before `LightningModule`.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> class Net(lx.SupervisedMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = nn.Linear(4, 3)
        ...         self.set_optimizer("adamw")
        ...         self.set_loss("cross_entropy")
        ...         self.set_metrics(["accuracy"])
        ...
        ...     def forward(self, x):
        ...         return self.net(x)
        >>> data = torch.utils.data.DataLoader([(torch.randn(4), 2)] * 8, batch_size=4)
        >>> trainer = L.Trainer(max_epochs=1, enable_progress_bar=False, enable_model_summary=False)
        >>> trainer.fit(Net(), data, data)
        >>> sorted(name for name in trainer.callback_metrics if name.startswith("val"))
        ['val_accuracy', 'val_loss']
    """

    def unpack_batch(self, batch: Any) -> tuple[Any, ...]:
        """Return `(inputs, targets)`, optionally followed by `sample_weight` and `mask`."""
        if not is_sequence(batch) or len(batch) != 2:
            raise ValueError(
                f"{type(self).__name__}: the batch is {_describe(batch)}, not (x, y). Override unpack_batch(self, "
                "batch) to return (inputs, targets), optionally followed by sample_weight and mask."
            )
        return tuple(batch)

    def forward_batch(self, inputs: Any) -> Any:
        """Return the model's outputs. For a model that takes keywords, return `self(**inputs)`."""
        return cast(nn.Module, self)(inputs)

    def extra_losses(self, outputs: Any, batch: Any) -> Mapping[str, GivenTerm]:
        """Return named terms to add to the loss, each a mean over the samples or a pair `(mean, count)`.

        Each is logged as `<stage>_<name>`.
        """
        return {}

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        """Return the batch's loss, and add the batch to the epoch's loss and metrics."""
        return self._lx_step(batch, needs_loss=True)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | None:
        """Add the batch to the epoch's validation loss and metrics, and return its loss."""
        return self._lx_step(batch, needs_loss=False)

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor | None:
        """Add the batch to the epoch's test loss and metrics, and return its loss."""
        return self._lx_step(batch, needs_loss=False)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        """Return the outputs for `x`, `(x,)` or `(x, y)`. An `unpack_batch` of your own gets every batch."""
        return materialized(self.forward_batch(self._lx_inputs(batch)))

    def _lx_inputs(self, batch: Any) -> Any:
        if getattr(self.unpack_batch, "__func__", None) is SupervisedMixin.unpack_batch:
            if isinstance(batch, Tensor):
                return batch
            if is_sequence(batch) and len(batch) == 1:
                return batch[0]
        return self._lx_unpack(batch)[0]

    def _lx_unpack(self, batch: Any) -> tuple[Any, ...]:
        parts = self.unpack_batch(batch)
        if not is_sequence(parts) or not 2 <= len(parts) <= 4:
            raise ValueError(
                f"{type(self).__name__}.unpack_batch returned {_describe(parts)}. "
                "Return (inputs, targets), optionally followed by sample_weight and mask."
            )
        return (*parts, None, None)[:4]

    def _lx_step(self, batch: Any, *, needs_loss: bool) -> Tensor | None:
        inputs, targets, weight, mask = self._lx_unpack(batch)
        outputs = self.forward_batch(inputs)
        extras, scored = self.extra_losses(outputs, batch), OutputBatch(outputs, targets, weight, mask)
        # Here, so that the losses are in the graph of the forward pass.
        is_in_graph = is_compiling() and type(self).compute_loss is LossMixin.compute_loss
        compiled = self._lx_compile_losses(*scored) if is_in_graph else None
        return self._lx_score(batch, scored, extras, compiled, needs_loss)

    @compiler_disabled
    def _lx_score(
        self, batch: Any, scored: OutputBatch, extras: Any, compiled: CompiledLosses | None, needs_loss: bool
    ) -> Tensor | None:
        outputs, targets, weight, mask = scored
        has_extras, kind = isinstance(extras, Tensor) or bool(extras), type(self)
        extras, samples = (extras, count_samples(batch, targets, outputs)) if has_extras else (None, None)
        if has_extras and samples is None:
            require_counts(read_extras(extras, None, "loss"), "extra_losses")
        has_loss = has_extras or needs_loss or not losses_of(self, running_stage(self)).is_empty
        stage, loss = stage_in_step(self), None
        if kind.compute_loss is LossMixin.compute_loss and kind.update_metrics is MetricsMixin.update_metrics:
            with sharing():
                loss = self._lx_loss_in(stage, scored, extras, samples, compiled) if has_loss else None
                self._lx_metrics_in(stage, scored)
            return loss
        # A method of the user's own may change the tensors in place, and then the metrics can't reuse the loss's work.
        if compiled is not None:
            loss = self._lx_loss_in(stage, scored, extras, samples, compiled)
        elif has_loss:
            added: dict[str, Any] = {"regularization_losses": extras, "batch_size": samples} if has_extras else {}
            loss = self.compute_loss(outputs, targets, sample_weight=weight, mask=mask, **added)
        if self._lx_metrics is not NO_METRICS or self._lx_stage_metrics:
            self.update_metrics(outputs, targets, sample_weight=weight, mask=mask)
        return loss


def _describe(batch: Any) -> str:
    if isinstance(batch, Mapping):
        return f"a mapping with the keys {shown(list(batch))}"
    return f"a {type(batch).__name__}" + (f" of {len(batch)}" if is_sequence(batch) else "")
