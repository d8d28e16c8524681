"""Keras' `compile` rules for metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torchmetrics import Metric

from lightning_extras.metrics.tracker import MetricTracker, clone_metrics


class MetricsContainer:
    """The metrics of a model's outputs: `update` it with each batch, and `compute` the values since `reset`.

    Args:
        metrics: A metric or a flat list of them for every output, or nested lists or a mapping that follow the outputs.
        weighted_metrics: The same, for metrics that take the sample weights.
        output_names: Names for outputs that are a tensor, a list or a tuple.
        from_logits: Whether the outputs are logits: one value, or one for each output.
        ignore_index: The label whose positions count in no metric, in the same forms.
        class_dim: The class axis, where the shapes leave a doubt, in the same forms.

    >>> import torch
    >>> metrics = MetricsContainer(["mae"], weighted_metrics=["mae"])
    >>> metrics.update(torch.tensor([1.0, 3.0]), torch.zeros(2), sample_weight=torch.tensor([3.0, 1.0]))
    >>> metrics.compute()
    {'mae': tensor(2.), 'weighted_mae': tensor(1.5000)}
    """

    def __init__(
        self,
        metrics: Any = None,
        weighted_metrics: Any = None,
        output_names: Sequence[str] | None = None,
        *,
        from_logits: Any = False,
        ignore_index: Any = None,
        class_dim: Any = None,
    ) -> None:
        format_options = {"from_logits": from_logits, "ignore_index": ignore_index, "class_dim": class_dim}
        self._tracker = MetricTracker(metrics, weighted_metrics, output_names, format_options)

    def update(self, outputs: Any, targets: Any, *, sample_weight: Any = None, mask: Any = None) -> None:
        """Add a batch. An output without a target is skipped."""
        self._tracker.update(self._tracker.split_batch(outputs, targets, sample_weight, mask))

    def compute(self) -> dict[str, Tensor]:
        """Return each output's plain and then weighted metrics. Under DDP every rank must call it."""
        return self._tracker.compute()

    @property
    def metrics(self) -> list[Metric]:
        """The metrics, each with its `name`. There are none before the first batch."""
        return [entry.metric for entry in self._tracker.entries]

    def reset(self) -> None:
        """Forget the batches so far."""
        self._tracker.reset()

    def get_config(self) -> dict[str, Any]:
        """Return the arguments that build this container again, with empty copies of any metric objects."""
        tracker = self._tracker
        return dict(clone_metrics({**tracker.configs, "output_names": tracker.output_names, **tracker.format_options}))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> MetricsContainer:
        """Build a container from what `get_config` returned."""
        return cls(**clone_metrics(dict(config)))
