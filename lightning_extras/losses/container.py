"""Keras' `compile` rules for losses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_extras.config.specs import plain
from lightning_extras.losses.plan import LossSettings
from lightning_extras.losses.terms import ExtraLosses
from lightning_extras.losses.tracker import LossTracker
from lightning_extras.outputs.checks import raise_if_faulty
from lightning_extras.outputs.structure import OutputBatch, PerOutput, Specs, Weights


class LossesContainer:
    """The losses of a model's outputs: call it for a batch's total, and `compute` for the values since `reset`.

    Args:
        losses: One loss for every output, or a list or mapping of them that follows the outputs.
        loss_weights: The factor of each output's loss in the total, in the same forms.
        output_names: Names for outputs that are a tensor, a list or a tuple.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> losses = lx.LossesContainer({"a": "mse", "b": "mae"}, loss_weights={"b": 10})
        >>> losses({"a": torch.full((4,), 2.0), "b": torch.ones(4)}, torch.zeros(4))
        tensor(14.)
        >>> losses.compute()
        {'loss': tensor(14.), 'a_loss': tensor(4.), 'b_loss': tensor(1.)}
    """

    def __init__(
        self, losses: Specs, loss_weights: PerOutput[float] = None, output_names: Sequence[str] | None = None
    ) -> None:
        self._tracker = LossTracker(LossSettings.read(losses, loss_weights, output_names, "loss_weights"))

    def __call__(
        self,
        outputs: Any,
        targets: Any,
        *,
        sample_weight: Weights = None,
        mask: Weights = None,
        regularization_losses: ExtraLosses = None,
    ) -> Tensor | None:
        """Return the weighted losses plus the regularization terms, or None if there is nothing to add up.

        Args:
            outputs: A tensor, or any nest of them.
            targets: One tensor for every output, or a nest that follows the outputs.
            sample_weight: Weights for the samples or positions, in the same forms.
            mask: False where a sample or position counts for nothing, in the same forms.
            regularization_losses: Terms to add, each a number or `(value, count)`. A mapping's are tracked by name.
        """
        loss = self._tracker.evaluate(OutputBatch(outputs, targets, sample_weight, mask), regularization_losses)
        return None if loss is None else loss.total

    def compute(self) -> dict[str, Tensor]:
        """Return the total, then each output's and each term's loss. Under DDP every rank must call it."""
        raise_if_faulty()
        return self._tracker.sums.compute()

    @property
    def metrics(self) -> list[Metric]:
        """A metric, with a `name`, for each value of `compute`. There are none before the first batch."""
        return [_View(self._tracker, name) for name in self._tracker.sums.names()]

    def reset(self) -> None:
        """Forget the batches so far."""
        self._tracker.sums.reset()

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that build this container again."""
        settings = self._tracker.settings
        config = {"losses": settings.config, "loss_weights": settings.weights, "output_names": settings.output_names}
        return {key: plain(value, key) for key, value in config.items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> LossesContainer:
        """Build a container from what `get_config` returned."""
        return cls(**config)


class _View(Metric):
    """One of the container's values. It has no state of its own, since the total is made from all the terms."""

    update_called = True  # or torchmetrics would warn in `compute`

    def __init__(self, tracker: LossTracker, name: str) -> None:
        super().__init__(compute_with_cache=False, sync_on_compute=False)
        self.name, self._tracker = name, tracker

    def compute(self) -> Tensor:
        return self._tracker.sums.compute().get(self.name, torch.tensor(torch.nan))

    def update(self, *_: Any, **__: Any) -> None:
        raise TypeError(f"{self.name}: this metric only shows a value of its LossesContainer. Call the container.")
