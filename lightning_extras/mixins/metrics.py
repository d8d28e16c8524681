"""Metrics by name for a `LightningModule`."""

from collections.abc import Sequence
from typing import Any

from lightning_extras.config.errors import shown
from lightning_extras.metrics.settings import MetricSettings
from lightning_extras.mixins.base import ScoringMixin, compiler_disabled
from lightning_extras.outputs.structure import OutputBatch, PerOutput, Specs, Weights
from lightning_extras.scoring.settings import NO_METRICS, metrics_of, read_stages, replace_stages
from lightning_extras.scoring.stage import StageMetrics, stage_in_step


class MetricsMixin(ScoringMixin):
    """Adds `set_metrics` and `update_metrics`, and logs `train_<name>`, `val_<name>` and `test_<name>` each epoch.

    Example:
        >>> import lightning as L
        >>> import torch
        >>> import lightning_extras as lx
        >>> class Net(lx.MetricsMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.set_metrics(["mae"])
        ...
        ...     def validation_step(self, batch):
        ...         self.update_metrics(2 * batch[0], batch[1])
        >>> data = torch.utils.data.DataLoader([(torch.ones(1), torch.zeros(1))])
        >>> L.Trainer(enable_progress_bar=False).validate(Net(), data, verbose=False)
        [{'val_mae': 2.0}]
    """

    def set_metrics(
        self,
        config: Specs,
        *,
        weighted: Specs = None,
        output_names: Sequence[str] | None = None,
        from_logits: PerOutput[bool] = None,
        ignore_index: PerOutput[int] = None,
        class_dim: PerOutput[int] = None,
        class_names: PerOutput[Sequence[str]] = None,
        stages: str | Sequence[str] | None = None,
        on_step: bool = False,
    ) -> None:
        """Choose the metrics. Each stage and loader gets its own copy of them.

        `output_names`, `from_logits`, `ignore_index` and `class_dim` default to the loss's. The last three of those,
        and `class_names`, are given once or for each output. After a call in the middle of an epoch, a metric with
        the same name and spec as before keeps its sums.

        Args:
            config: Metrics to compute. `["accuracy"]` applies to every output, and `{"size": ["mae"]}` selects by
                output name. A list of lists has one list for each output.
            weighted: The same, for metrics that take the sample weights.
            output_names: Names for outputs that are a tensor, a list or a tuple.
            from_logits: Whether the outputs are logits.
            ignore_index: The label whose positions count in no metric.
            class_dim: The class axis, where the shapes leave a doubt.
            class_names: With `["road", "sky"]`, a value for each class logs as `val_iou_road` and not `val_iou_0`.
            stages: "train", "val", "test" or a list of them. The other stages keep their metrics. The default is all.
            on_step: Also log `train_<name>_step` every `log_every_n_steps`, over the batches since the last time.
        """
        options = {"from_logits": from_logits, "ignore_index": ignore_index, "class_dim": class_dim}
        chosen = read_stages(stages, "set_metrics: stages")
        settings = MetricSettings.read(
            config, weighted, output_names, class_names=class_names, on_step=on_step, **options
        )
        if on_step and "train" not in chosen:
            raise ValueError(
                f"set_metrics: on_step is for training, but stages is {shown(stages)}. Set it with 'train'."
            )
        self._lx_metrics, self._lx_stage_metrics = replace_stages(metrics_of, self, chosen, settings)

    @compiler_disabled
    def update_metrics(
        self, outputs: Any, targets: Any, *, sample_weight: Weights = None, mask: Weights = None
    ) -> None:
        """Add a batch to the epoch's metrics. Outside of a training, validation or test step it does nothing.

        Args:
            outputs: A tensor, or any nest of them.
            targets: One tensor for every output, or a nest that follows the outputs.
            sample_weight: Weights for the samples or positions, in the same forms. Only weighted metrics use them.
            mask: False where a sample or position counts for nothing, in the same forms.
        """
        if self._lx_metrics is NO_METRICS and not self._lx_stage_metrics:
            raise ValueError(f"{type(self).__name__}: no metrics are set. Call self.set_metrics(...) in __init__.")
        self._lx_metrics_in(stage_in_step(self), OutputBatch(outputs, targets, sample_weight, mask))

    def _lx_metrics_in(self, stage: StageMetrics | None, scored: OutputBatch) -> None:
        if stage is None or (tracker := stage.trackers(self).metrics).settings.is_empty:
            return
        scored = scored if stage.unrounded is None else stage.unrounded.restore_targets(scored)
        tracker.update(scored)
        if tracker.settings.on_step and stage.recent is not None:
            stage.recent.trackers(self).metrics.update(scored)
