"""Losses by name for a `LightningModule`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from lightning_extras.losses.tracker import LossTracker
from lightning_extras.mixins._books import set_template, template
from lightning_extras.mixins._epoch_log import EpochLogging, active_log, batch_size_of, compiler_disabled
from lightning_extras.mixins._hooks import check_order
from lightning_extras.mixins._padding import without_repeat
from lightning_extras.outputs.structure import specs_in


class LossMixin(EpochLogging):
    """Gives `set_loss` and `compute_loss`, and logs `train_loss`, `val_loss` and `test_loss` for each epoch."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_order(cls, LossMixin)

    def set_loss(self, config: Any, *, weights: Any = None, output_names: Sequence[str] | None = None) -> None:
        """Choose the losses.

        Args:
            config: One loss for every output, or a list or mapping of them that follows the outputs.
            weights: The factor of each output's loss in the total, in the same forms.
            output_names: Names for outputs that are a tensor, a list or a tuple.
        """
        tracker = LossTracker(config, weights, output_names, weights_path="weights")
        owned = {id(parameter) for parameter in cast(nn.Module, self).parameters()}
        for config_path, loss in specs_in(tracker.built, "loss"):
            if any(id(parameter) not in owned for parameter in loss.parameters()):
                raise ValueError(
                    f"{config_path}: this loss has parameters, which would be neither trained nor saved. Make it an "
                    "attribute first: `self.criterion = ...`, then `self.set_loss(self.criterion)`."
                )
        set_template(self, "losses", tracker)

    @compiler_disabled
    def compute_loss(
        self,
        outputs: Any,
        targets: Any,
        *,
        sample_weight: Any = None,
        mask: Any = None,
        regularization_losses: Tensor | Sequence[Tensor] | Mapping[str, Tensor] | None = None,
        batch_size: int | None = None,
    ) -> Tensor | None:
        """Return the batch's loss, or None if no output has a target. In a step, add it to the epoch's.

        Args:
            outputs: A tensor, or any nest of them.
            targets: One tensor for every output, or a nest that follows the outputs.
            sample_weight: Weights for the samples or positions, in the same forms.
            mask: False where a sample or position counts for nothing, in the same forms.
            regularization_losses: Terms to add. Those of a mapping are logged by name.
            batch_size: The weight of those terms in the epoch's means. The default is the length of the targets.
        """
        log = active_log(self)
        tracker: LossTracker = template(self, "losses") if log is None else log.tracker(self, "losses")
        extras = regularization_losses
        if extras is None and tracker.is_empty:
            raise ValueError(f"{type(self).__name__}: no loss is set. Call self.set_loss(...) in __init__.")
        rows = tracker.split_batch(outputs, targets, sample_weight, mask)
        samples = batch_size or batch_size_of(targets if isinstance(targets, Tensor) else (targets, outputs))
        if log is None:
            return tracker.total(rows, extras, samples, track=False)
        if log.padded:
            tracker.total(without_repeat(rows, log.padded), extras if log.padded > 1 else None, samples - 1)
        total = tracker.total(rows, extras, samples, track=not log.padded)
        if total is not None:
            log.show("loss", total.detach())
        return total
