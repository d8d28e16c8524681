"""The perplexity of a language model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_extras.losses.classification import CrossEntropy
from lightning_extras.metrics.means import LossMean
from lightning_extras.outputs.shapes import upcast
from lightning_extras.outputs.sums import Sums


class Perplexity(LossMean):
    """The exponential of the mean cross-entropy, without the class weights, smoothing or `z_loss` of the loss."""

    higher_is_better = False

    def __init__(self) -> None:
        loss = CrossEntropy()
        loss.name, loss.format.from_logits = "perplexity", None
        super().__init__(loss)
        self.knows_format = self.takes_probabilities = False

    def batch_sums(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
        if not self.knows_format:
            self._complete_format(outputs, targets, mask)
        if self.takes_probabilities:  # the loss would clip them at 1e-7, which is likely enough among 50,000 classes
            outputs = upcast(outputs).log()
        return super().batch_sums(outputs, targets, weight, mask)

    def _complete_format(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        """Take `(N, T, C)` logits without being told so, as torchmetrics' perplexity does."""
        output_format = self.terms[0].format
        output_format.config_path = self.format.config_path
        if output_format.class_dim is None and outputs.ndim == 3 and targets.shape == outputs.shape[:2]:
            output_format.class_dim = -1
        if not output_format.from_logits and output_format.layout(outputs, targets)[0] != "binary":
            has_rows = outputs.shape == targets.shape  # whose check needs float32
            batch = output_format.classify(upcast(outputs) if has_rows else outputs, targets, mask, any_scale=True)
            if not len(batch.counted(batch.targets)):
                return  # every position is masked, so the next batch decides
            self.takes_probabilities = batch.has_distributions()
            output_format.from_logits = True
        self.knows_format = True

    def from_sums(self, total: Tensor, count: Tensor) -> Tensor:
        return (total / count).exp()

    # Checkpoints hold the sums under the names that torchmetrics' perplexity has for them.

    def running_state(self) -> dict[str, Any]:
        state = super().running_state()
        sums = state.pop("sums")
        states = None if sums is None else {"": {"total_log_probs": sums[0], "count": sums[1]}}
        return {**state, "found": {}, "states": states}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        saved = state["states"] and state["states"][""]
        sums = saved and (saved["total_log_probs"], saved["count"])
        super().load_running_state({**state, "sums": sums}, device)
