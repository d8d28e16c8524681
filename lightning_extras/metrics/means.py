"""Metrics that are means over positions: the accuracies, the perplexity, and any loss or function."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_extras._utils.messages import warn
from lightning_extras.config.values import integer
from lightning_extras.losses.base import Loss, UnreducedLoss, apply_weights
from lightning_extras.losses.classification import CrossEntropy
from lightning_extras.metrics.base import SummedMetric
from lightning_extras.outputs.format import ClassBatch, OutputFormat
from lightning_extras.outputs.head_pass import rank_of_labels
from lightning_extras.outputs.lazy import is_lazy
from lightning_extras.outputs.shapes import align, expand_mask, shapes_match, upcast
from lightning_extras.outputs.sharing import detached
from lightning_extras.outputs.structure import OutputBatch
from lightning_extras.outputs.sums import Sums


def _count_correct(correct: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
    """Return the weighted number of correct predictions, and of all that count."""
    if weight is not None:
        values, count = apply_weights(UnreducedLoss(correct, mask), weight, by_weight=True)
        return values.sum(), count
    if mask is None:
        return correct.sum(), correct.numel()
    mask = expand_mask(mask, correct.shape)
    return (correct & mask).sum(), mask.sum()


class Accuracy(SummedMetric):
    """The fraction of correct predictions: binary, sparse or one-hot by shape. Integer outputs are taken as labels."""

    higher_is_better = counts_positions = True
    extra_options: ClassVar[tuple[str, ...]] = ("from_logits", "ignore_index", "class_dim", "shift")
    _has_warned = False

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = self.read_threshold(threshold)
        self.format.has_classes = True

    def batch_sums(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
        if not outputs.is_floating_point() and (outputs.ndim < 2 or shapes_match(outputs, targets)):
            outputs, targets = align(outputs, targets, self.format.config_path)
            return _count_correct(outputs == targets, weight, self.format.mask_ignored(targets, mask))
        batch = self.arrange(outputs, targets, mask)
        if batch.kind == "binary":
            return _count_correct(self.exceeds(batch, self.threshold) == (batch.targets > 0.5), weight, batch.mask)
        if self.threshold != 0.5 and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.format.config_path}: threshold is {self.threshold:g}, but has no effect where the highest of "
                "several scores wins. Leave it out, or use binary_accuracy on one score for each target."
            )
        correct = batch.predicted() == batch.labels()
        only_padding_is_masked = mask is None and batch.kind == "labels" and self.format.ignored < 0
        if only_padding_is_masked and weight is None and batch.mask is not None:
            return correct.sum(), batch.mask.sum()  # no prediction equals a negative label
        return _count_correct(correct, weight, batch.mask)

    def arrange(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        return self.classify(outputs, targets, mask, any_scale=True)


class BinaryAccuracy(Accuracy):
    """The fraction of correct yes/no predictions, over all columns."""

    extra_options = ("from_logits", "ignore_index", "shift")

    def arrange(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        return self.binary(outputs, targets, mask)


class TopK(SummedMetric):
    """The fraction of positions whose true class has one of the `k` highest scores. Of equal ones the first wins."""

    higher_is_better = counts_positions = True
    extra_options = Accuracy.extra_options

    def __init__(self, k: int = 5) -> None:
        super().__init__()
        self.k = integer(k, "k", minimum=1)

    def batch_sums(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
        self.format.require_classes(outputs, targets, self.label, "binary_accuracy")
        batch = self.classify(outputs, targets, mask, any_scale=True)
        return _count_correct(self.correct(batch), weight, batch.mask)

    def correct(self, batch: ClassBatch) -> Tensor:
        if is_lazy(batch.scores):
            return batch.lazily("rank") < self.k
        labels = batch.labels() if batch.mask is None else batch.labels().where(batch.mask, 0)
        return rank_of_labels(batch.scores, labels.unsqueeze(-1)) < self.k


class CategoricalAccuracy(TopK):
    """The fraction of positions at which the first of the highest scores is the true class's."""

    def __init__(self) -> None:
        super().__init__(1)

    def correct(self, batch: ClassBatch) -> Tensor:
        return batch.predicted() == batch.labels()


class LossMean(SummedMetric):
    """A loss used as a metric. It divides by the sum of the sample weights, where the loss divides by the count."""

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.terms = [term for _, _, term in loss.terms()]  # a plain list, so their parameters are not registered
        self.factors = [loss.scale * factor for _, factor, _ in loss.terms()]
        for term in self.terms:
            if term.reduction != "batchmean":
                term.reduction = "mean_with_sample_weight"
            term.format.warns, term.is_metric = False, True

    def inherit_format(self, other: OutputFormat) -> None:
        super().inherit_format(other)
        for term in self.terms:
            term.format.inherit(other)

    def shifted(self, batch: OutputBatch) -> OutputBatch:
        return batch  # each term shifts it

    def takes_lazy(self, outputs: Tensor, targets: Tensor) -> bool:
        return True  # each term decides

    def batch_sums(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> Sums:
        results = [term.evaluate(detached(outputs), targets, weight, mask) for term in self.terms]
        if self.format.class_dim is None:
            self.format.class_dim = self.terms[0].format.class_dim
        self.format.multiclass = self.terms[0].format.multiclass
        if len(results) == 1:
            return results[0].total, results[0].size
        sizes = [torch.zeros_like(result.total) + result.size for result in results]
        return torch.stack([result.total for result in results]), torch.stack(sizes)

    def from_sums(self, total: Tensor, count: Tensor) -> Tensor:
        return (total / count * total.new_tensor(self.factors)).sum()


class RootMean(LossMean):
    """The square root of a loss's mean over the epoch."""

    def from_sums(self, total: Tensor, count: Tensor) -> Tensor:
        return super().from_sums(total, count).sqrt()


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
        if is_lazy(outputs):
            output_format.from_logits = output_format.from_logits is not False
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
        super().load_running_state(self._with_sums(state), device)

    def share_of(self, states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
        return super().share_of(list(map(self._with_sums, states)), own)

    @staticmethod
    def _with_sums(state: Mapping[str, Any]) -> dict[str, Any]:
        saved = state["states"] and state["states"][""]
        return {"sums": saved and (saved["total_log_probs"], saved["count"]), **state}
