"""Metrics by name for a `LightningModule`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lightning_extras.metrics.tracker import MetricTracker
from lightning_extras.mixins._books import set_template, template
from lightning_extras.mixins._epoch_log import EpochLogging, active_log, compiler_disabled
from lightning_extras.mixins._hooks import check_order
from lightning_extras.mixins._padding import without_repeat


class MetricsMixin(EpochLogging):
    """Gives `set_metrics` and `update_metrics`, and logs `train_<name>`, `val_<name>` and `test_<name>` each epoch."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_order(cls, MetricsMixin)

    def set_metrics(
        self,
        config: Any,
        *,
        weighted: Any = None,
        output_names: Sequence[str] | None = None,
        from_logits: Any = None,
        ignore_index: Any = None,
        class_dim: Any = None,
    ) -> None:
        """Choose the metrics. Each stage and loader gets its own copy of them.

        The last four arguments default to what the loss says. The last three are one value, or one for each output.

        Args:
            config: A metric or a flat list of them for every output, or nested lists or a mapping that follow the
                outputs.
            weighted: The same, for metrics that take the sample weights.
            output_names: Names for outputs that are a tensor, a list or a tuple.
            from_logits: Whether the outputs are logits.
            ignore_index: The label whose positions count in no metric.
            class_dim: The class axis, where the shapes leave a doubt.
        """
        format_options = {"from_logits": from_logits, "ignore_index": ignore_index, "class_dim": class_dim}
        set_template(self, "metrics", MetricTracker(config, weighted, output_names, format_options))

    @compiler_disabled
    def update_metrics(self, outputs: Any, targets: Any, *, sample_weight: Any = None, mask: Any = None) -> None:
        """Add a batch to the epoch's metrics. Outside of a training, validation or test step it does nothing."""
        source: MetricTracker | None = template(self, "metrics")
        if source is None:
            raise ValueError(f"{type(self).__name__}: no metrics are set. Call self.set_metrics(...) in __init__.")
        if source.is_empty or (log := active_log(self)) is None:
            return
        losses = template(self, "losses")
        source.output_names = source.output_names or losses.output_names
        tracker: MetricTracker = log.tracker(self, "metrics")
        rows = tracker.split_batch(outputs, targets, sample_weight, mask)
        if not tracker.has_formats:
            tracker.inherit_format(losses.formats(outputs))
        tracker.update(without_repeat(rows, log.padded) if log.padded else rows)
