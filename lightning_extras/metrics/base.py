"""The base classes of all metrics, which add an output format and state that can be saved and merged over ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_extras._compat.metric_states import mark_metric, set_states
from lightning_extras._migrate.pickles import Pickled
from lightning_extras.config.values import number
from lightning_extras.outputs import format
from lightning_extras.outputs.checks import Fault, raise_if_faulty
from lightning_extras.outputs.format import OPTIONS, ClassBatch, OutputFormat
from lightning_extras.outputs.lazy import is_lazy, materialized
from lightning_extras.outputs.shapes import TensorLike, and_mask, as_mask, as_weight, single_column, upcast
from lightning_extras.outputs.shift import shifted
from lightning_extras.outputs.structure import OutputBatch
from lightning_extras.outputs.sums import Sums, accumulate, merge_sums, to_result_dtype


class OutputMetric(Pickled, Metric):
    """A metric that is updated as `update(outputs, targets, sample_weight=None, *, mask=None)`.

    `label` is its own name, and `name` the one under which a container reports it.
    """

    full_state_update = False
    counts_positions = False  # whether it only counts, so that several batches may come as one
    whole = False  # whether it takes the outputs and targets untouched, even if they are nests
    needs_targets = True
    restored = False
    saw_nan: Fault = False
    # The options that it takes beside those of its constructor.
    extra_options: ClassVar[tuple[str, ...]] = tuple(OPTIONS)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(compute_with_cache=False, **kwargs)
        self.name = self.label = "metric"
        self.format = OutputFormat("metrics", warns=False)
        self.looks_one_hot: bool | None = None

    def inherit_format(self, other: OutputFormat) -> None:
        """Fill in the format options that the metric leaves unset, from the container or the output's loss."""
        self.format.inherit(other)

    def add(self, outputs: Tensor, targets: Tensor, weight: TensorLike, mask: TensorLike) -> None:
        """Do what `update` does. A tracker calls this at every step, so a subclass may make it faster."""
        self.update(outputs, targets, weight, mask=mask)

    def direction(self) -> bool | None:
        """Return whether a higher value is better, or None if that is unknown."""
        return self.higher_is_better

    def shifted(self, batch: OutputBatch) -> OutputBatch:
        """Return the batch with each output beside the target that `shift` gives it."""
        return shifted(batch, self.format, pad_labels=is_lazy(batch.outputs))

    def takes_lazy(self, outputs: Tensor, targets: Tensor) -> bool:
        """Return whether `LazyLogits` may stay so."""
        return self.counts_positions and self.format.layout(outputs, targets) == ("labels", outputs.ndim - 1)

    def as_taken(self, outputs: Any, targets: Any) -> tuple[Tensor, Tensor]:
        """Make `LazyLogits` whole, unless the metric needs only what a pass through their head keeps."""
        targets = materialized(targets)
        return outputs if is_lazy(outputs) and self.takes_lazy(outputs, targets) else materialized(outputs), targets

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, *, any_scale: bool) -> ClassBatch:
        """Arrange a batch in which each position has one true class."""
        has_labels = self.format.layout(outputs, targets)[0] == "labels"
        if not (any_scale and has_labels and outputs.is_floating_point()):  # 16 bits are enough to find the highest
            outputs = upcast(outputs)
        batch = self.format.classify(outputs, targets, mask, any_scale=any_scale)
        self.note_nan(batch.has_nan())
        return batch

    def binary(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        """Arrange a batch in which each score has a yes/no target of its own."""
        batch = self.format.binary(upcast(outputs), targets, mask)
        self.note_nan(batch.has_nan())
        return batch

    def note_nan(self, found: Fault) -> None:
        """Remember whether an output is NaN, which makes the metric NaN. It would otherwise pass for some class."""
        if found is not False:
            self.saw_nan = found if self.saw_nan is False else found | self.saw_nan

    def read_threshold(self, value: float) -> float:
        """Check a threshold. One that can't be a probability applies to the outputs as they are, as in Keras."""
        threshold = number(value, "threshold")
        if not 0 < threshold < 1:
            self.format.from_logits = True
        return threshold

    def exceeds(self, batch: ClassBatch, threshold: float) -> Tensor:
        """Return where the prediction is positive."""
        batch = batch._replace(scores=upcast(batch.scores))
        if not self.format.from_logits or not 0 < threshold < 1:
            return batch.scores > threshold
        if batch.kind == "binary":
            return batch.scores > math.log(threshold / (1 - threshold))
        return self.format.probabilities(batch) > threshold

    def is_multilabel(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> bool:
        """Return whether each column has its own yes/no target. Without the option, the first batch decides."""
        if outputs.shape != targets.shape or outputs.ndim < 2 or single_column(outputs.shape) is not None:
            return False
        if self.format.multilabel is not None:
            return self.format.multilabel
        kind, dim = self.format.layout(outputs, targets)
        if kind == "binary" or dim is None:
            return False
        if self.looks_one_hot is None:
            rows = upcast(targets).movedim(dim, -1)
            invalid = format.invalid_distributions(rows)
            if self.format.ignore_index not in (None, 0, 1):
                invalid &= (rows != self.format.ignore_index).any(-1)  # a row that is ignored whole shows nothing
            masks_single_labels = mask is not None and mask.shape == targets.shape
            self.looks_one_hot = not masks_single_labels and not and_mask(invalid, mask).any()
        return not self.looks_one_hot

    def reset(self) -> None:
        super().reset()
        self.saw_nan = self.restored = False

    def running_state(self) -> dict[str, Any]:
        """Return this rank's state for a checkpoint. `nn.Module` has a `state_dict`, which stays empty."""
        found = self.format
        return {"class_dim": found.class_dim, "multiclass": found.multiclass, "looks_one_hot": self.looks_one_hot}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        """Restore what `running_state` returned."""
        self.inherit_format(OutputFormat("metrics", class_dim=state["class_dim"], multiclass=state["multiclass"]))
        self.looks_one_hot = state["looks_one_hot"]

    def share_of(self, states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
        """Return the `running_state` of a rank that takes over those of the `own` ranks among all `states`."""
        raise NotImplementedError

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all batches from now on."""
        return mark_metric(self, "saw_nan")

    def has_state(self) -> bool:
        """Return whether it has had a batch, or was restored with one, since the last reset."""
        return self.update_called or self.restored

    def local_state(self) -> Any:
        """Return what the other ranks need from this one for `compute_from`."""
        raise NotImplementedError

    def compute_from(self, states: Sequence[Any]) -> Any:
        """Return the value over all ranks, from each rank's `local_state`. A rank without state has None there."""
        raise NotImplementedError


class SummedMetric(OutputMetric):
    """A metric of two running sums. A subclass implements `batch_sums`, and `from_sums` unless it is a mean."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")

    def batch_sums(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
        """Return what the batch adds to `total` and to `count`."""
        raise NotImplementedError

    def from_sums(self, total: Tensor, count: Tensor) -> Tensor:
        """Return the metric's value."""
        return total / count

    def update(
        self, outputs: Tensor, targets: Tensor, sample_weight: TensorLike = None, *, mask: TensorLike = None
    ) -> None:
        self.add(outputs, targets, sample_weight, mask)

    def add(self, outputs: Tensor, targets: Tensor, weight: TensorLike, mask: TensorLike) -> None:
        # `update` costs as much again as the sums do, so it gets only the first batch, which sets `update_called`.
        if not self.update_called:
            return self.update(outputs, targets, weight, mask=mask)
        if type(outputs) is not Tensor or type(targets) is not Tensor:
            outputs, targets = self.as_taken(outputs, targets)
        if self.format.shift:
            outputs, targets, weight, mask = self.shifted(OutputBatch(outputs, targets, weight, mask))
        sums = self.batch_sums(outputs, targets, as_weight(weight, outputs), as_mask(mask, outputs))
        total, count = accumulate((self.total, self.count), *sums)
        if self.saw_nan is not False:  # the sums carry it from here, over ranks and through checkpoints
            total, self.saw_nan = total.masked_fill(self.saw_nan, torch.nan), False  # type: ignore[arg-type]
        if total.requires_grad:
            total, count = total.detach(), count.detach()
        set_states(self, {"total": total, "count": count})

    def compute(self) -> Tensor:
        return self._value(self.total, self.count)

    def _value(self, total: Tensor, count: Tensor) -> Tensor:
        raise_if_faulty()
        return to_result_dtype(self.from_sums(total, count)).masked_fill(total.isnan().any(), torch.nan)

    def running_state(self) -> dict[str, Any]:
        return {**super().running_state(), "sums": self.local_state() if self.has_state() else None}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        super().load_running_state(state, device)
        if state["sums"] is not None:
            (self.total, self.count), self.restored = state["sums"], True

    def share_of(self, states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
        pairs = ({"sums": states[rank]["sums"]} for rank in own if states[rank]["sums"] is not None)
        return {**states[0], "sums": merge_sums(pairs).get("sums")}

    def local_state(self) -> Any:
        return self.total.cpu(), self.count.cpu()

    def compute_from(self, states: Sequence[Any]) -> Tensor:
        merged = merge_sums({"sums": pair} for pair in states if pair is not None)
        return self._value(*merged["sums"])
