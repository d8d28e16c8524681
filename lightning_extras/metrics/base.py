"""What all metrics share: one signature, a reading of their output, and state that can be saved and pooled."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_extras.config.values import number
from lightning_extras.losses.base import as_mask, as_weight
from lightning_extras.outputs import checks
from lightning_extras.outputs.format import OPTIONS, Classified, OutputFormat
from lightning_extras.outputs.shapes import broadcast_to, single_column, upcast
from lightning_extras.outputs.sums import Count, accumulate, pool, to_result_dtype


class OutputMetric(Metric):
    """A metric that is updated as `update(outputs, targets, sample_weight=None, *, mask=None)`.

    `label` is its own name, and `name` the one under which a container reports it.
    """

    full_state_update = False
    # The options that it takes beside those of its constructor.
    common: ClassVar[tuple[str, ...]] = tuple(OPTIONS)

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(compute_with_cache=False, **kwargs)
        self.name = self.label = "metric"
        self.format = OutputFormat("metrics", warns=False)
        self.looks_one_hot: bool | None = None
        self.saw_invalid_rows: Tensor | None = None

    def inherit_format(self, output_format: OutputFormat) -> None:
        """Take what the container or the output's loss says of the output."""
        self.format.inherit(output_format)

    def add(self, outputs: Tensor, targets: Tensor, weight: Any, mask: Any) -> None:
        """`update`, as a container calls it at every step."""
        self.update(outputs, targets, weight, mask=mask)

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, *, ranks_only: bool) -> Classified:
        """Arrange a batch in which each position has one true class."""
        batch = self.format.classify(upcast(outputs), targets, mask, ranks_only=ranks_only)
        if batch.kind == "rows" and self.format.multilabel is not False:
            # Only the first batch vouches for one-hot rows. Others are noted here, and reported without a wait.
            invalid = checks.invalid_distributions(batch.targets)
            invalid = (invalid if batch.mask is None else invalid & batch.mask).any()
            self.saw_invalid_rows = invalid if self.saw_invalid_rows is None else invalid | self.saw_invalid_rows
        return batch

    def read_threshold(self, value: float) -> float:
        """Return a threshold. One that can't be a probability applies to the outputs as they are, as in Keras."""
        threshold = number(value, "threshold")
        if not 0 < threshold < 1:
            self.format.from_logits = True
        return threshold

    def above(self, batch: Classified, threshold: float) -> Tensor:
        return (self.format.probabilities(batch) if 0 < threshold < 1 else batch.scores) > threshold

    def is_multilabel(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> bool:
        """Tell whether each column is a yes/no question: as the user or the loss says, or else the first batch."""
        if outputs.shape != targets.shape or outputs.ndim < 2 or single_column(outputs.shape) is not None:
            return False
        if self.format.multilabel is not None:
            return self.format.multilabel
        kind, dim = self.format.layout(outputs, targets)
        if kind == "binary" or dim is None:
            return False
        if self.looks_one_hot is None:
            invalid = checks.invalid_distributions(upcast(targets).movedim(dim, -1))
            if mask is not None and mask.shape != targets.shape:
                invalid = invalid & broadcast_to(mask, invalid.shape, "mask")
            self.looks_one_hot = not invalid.any() and (mask is None or mask.shape != targets.shape)
        return not self.looks_one_hot

    def check_one_hot(self) -> None:
        if self.saw_invalid_rows is not None and self.saw_invalid_rows:
            raise checks.not_one_hot(self.format.config_path)

    def reset(self) -> None:
        super().reset()
        self.saw_invalid_rows = None

    def running_state(self) -> dict[str, Any]:
        """Return this rank's state, and what the first batch settled, as tensors and builtins."""
        return {"class_dim": self.format.class_dim, "looks_one_hot": self.looks_one_hot}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        self.inherit_format(OutputFormat("metrics", class_dim=state["class_dim"]))
        self.looks_one_hot = state["looks_one_hot"]

    def local_state(self) -> Any:
        """Return what the other ranks need from this one for `pooled`, or None if it has had no batch."""
        raise NotImplementedError

    def compute_from(self, states: Sequence[Any]) -> Any:
        """Return the value over all ranks. Every rank calls it, with the same states."""
        raise NotImplementedError


class SummedMetric(OutputMetric):
    """A metric that is a function of two running sums. A subclass gives `sums`, and `finish` unless it is a mean."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
        self.restored = False

    def sums(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, Count]:
        raise NotImplementedError

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return total / count

    def update(self, outputs: Tensor, targets: Tensor, sample_weight: Any = None, *, mask: Any = None) -> None:
        self.add(outputs, targets, sample_weight, mask)

    def add(self, outputs: Tensor, targets: Tensor, weight: Any, mask: Any) -> None:
        if not self.update_called:  # torchmetrics must see one update; its wrapper costs as much as the sums
            return self.update(outputs, targets, weight, mask=mask)
        sums = self.sums(outputs, targets, as_weight(weight, outputs), as_mask(mask, outputs))
        total, count = accumulate((self.total, self.count), *sums)
        if total.requires_grad:
            total, count = total.detach(), count.detach()
        vars(self).update(total=total, count=count)  # and so does nn.Module's __setattr__

    def compute(self) -> Tensor:
        self.check_one_hot()
        return to_result_dtype(self.finish(self.total, self.count))

    def reset(self) -> None:
        super().reset()
        self.restored = False

    def running_state(self) -> dict[str, Any]:
        return {**super().running_state(), "sums": self.local_state()}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        super().load_running_state(state, device)
        if state["sums"] is not None:
            (self.total, self.count), self.restored = state["sums"], True

    def local_state(self) -> Any:
        return (self.total.cpu(), self.count.cpu()) if self.update_called or self.restored else None

    def compute_from(self, states: Sequence[Any]) -> Tensor:
        self.check_one_hot()
        return to_result_dtype(self.finish(*pool({"": pair} for pair in states if pair is not None)[""]))
