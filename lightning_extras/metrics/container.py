"""Keras' `compile` rules for metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_extras.metrics.settings import MetricSettings, clone_metrics
from lightning_extras.metrics.tracker import MetricTracker
from lightning_extras.outputs.structure import OutputBatch, PerOutput, Specs, Weights


class MetricsContainer:
    """The metrics of a model's outputs: `update` it with each batch, and `compute` the values since `reset`.

    Args:
        metrics: Metrics to compute. `["accuracy"]` applies to every output, and `{"size": ["mae"]}` selects by output
            name. A list of lists has one list for each output.
        weighted_metrics: The same, for metrics that take the sample weights.
        output_names: Names for outputs that are a tensor, a list or a tuple.
        from_logits: Whether the outputs are logits: one value, or one for each output.
        ignore_index: The label whose positions count in no metric, in the same forms.
        class_dim: The class axis, where the shapes leave a doubt, in the same forms.

    Example:
        >>> import torch
        >>> import lightning_extras as lx
        >>> metrics = lx.MetricsContainer(["mae"], weighted_metrics=["mae"])
        >>> metrics.update(torch.tensor([1.0, 3.0]), torch.zeros(2), sample_weight=torch.tensor([3.0, 1.0]))
        >>> metrics.compute()
        {'mae': tensor(2.), 'weighted_mae': tensor(1.5000)}
    """

    def __init__(
        self,
        metrics: Specs = None,
        weighted_metrics: Specs = None,
        output_names: Sequence[str] | None = None,
        *,
        from_logits: PerOutput[bool] = False,
        ignore_index: PerOutput[int] = None,
        class_dim: PerOutput[int] = None,
    ) -> None:
        options: dict[str, Any] = {"from_logits": from_logits, "ignore_index": ignore_index, "class_dim": class_dim}
        self._tracker = MetricTracker(MetricSettings.read(metrics, weighted_metrics, output_names, **options))

    def update(self, outputs: Any, targets: Any, *, sample_weight: Weights = None, mask: Weights = None) -> None:
        """Add a batch. An output without a target is skipped.

        Args:
            outputs: A tensor, or any nest of them.
            targets: One tensor for every output, or a nest that follows the outputs.
            sample_weight: Weights for the samples or positions, in the same forms. Only weighted metrics use them.
            mask: False where a sample or position counts for nothing, in the same forms.
        """
        self._tracker.update(OutputBatch(outputs, targets, sample_weight, mask))

    def compute(self) -> dict[str, Tensor]:
        """Return each output's plain and then weighted metrics. Under DDP every rank must call it."""
        return self._tracker.compute()

    @property
    def metrics(self) -> list[Metric]:
        """The metrics, each with its `name`. There are none before the first batch."""
        return [entry.metric for entry in self._tracker.entries]

    def reset(self) -> None:
        """Forget the batches so far."""
        for metric in [*self._tracker.settings.objects, *self.metrics]:
            metric.reset()

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that build this container again, with empty copies of any metric objects."""
        settings = self._tracker.settings
        return dict(
            clone_metrics({**settings.configs, "output_names": settings.output_names, **settings.format_options})
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> MetricsContainer:
        """Build a container from what `get_config` returned."""
        return cls(**clone_metrics(config))
