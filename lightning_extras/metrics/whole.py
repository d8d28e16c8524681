"""Metrics that get their outputs and targets untouched: texts, lists of dicts, or anything else."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, detection, text
from torchmetrics.detection.mean_ap import MeanAveragePrecision

from lightning_extras._compat import metric_states
from lightning_extras._utils.nests import copy_nest, is_sequence, tensors_in
from lightning_extras._utils.ranks import gather
from lightning_extras.config.errors import shown
from lightning_extras.losses.base import Loss
from lightning_extras.losses.function import Function
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.naming import ByClass
from lightning_extras.metrics.torchmetrics.adapter import TorchmetricsAdapter
from lightning_extras.metrics.torchmetrics.inputs import family_of
from lightning_extras.outputs.counting import count_samples, unknown_count
from lightning_extras.outputs.lazy import materialized
from lightning_extras.outputs.sums import Means, Pair, merge_sums, to_result_dtype

_TAKE_TENSORS = (text.Perplexity, detection.PanopticQuality, detection.ModifiedPanopticQuality)
_TAKE_LISTS = (text.BLEUScore, text.CHRFScore, text.ExtendedEditDistance, text.ROUGEScore, text.TranslationEditRate)
_COMPARE_ANY_ITEMS = (text.CharErrorRate, text.EditDistance)  # so a text and a list give a number, and no error


def is_whole_by_default(metric: Metric | type[Metric]) -> bool:
    """Return whether this is, or wraps, one of torchmetrics' metrics of texts or of detected objects."""
    kinds = [metric] if isinstance(metric, type) else map(type, metric.modules())
    return any(family_of(kind) in ("text", "detection") and not issubclass(kind, _TAKE_TENSORS) for kind in kinds)


def _detached(nest: Any) -> Any:
    """Return the nest itself unless it holds a graph, which a metric that keeps its inputs would keep too."""
    nest = materialized(nest)
    if not any(tensor.requires_grad for tensor in tensors_in(nest)):
        return nest
    return copy_nest(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, nest)


class WholeAdapter(TorchmetricsAdapter):
    """Hands each batch to a torchmetrics metric as it is.

    The ranks' states are merged here, since torchmetrics hangs where their lists differ in length.
    """

    whole = True

    def __init__(self, inner: Metric) -> None:
        super().__init__(inner, {})
        self.needs_targets = is_whole_by_default(inner)
        arguments = inspect.signature(inner.update).parameters.values()
        self._takes_targets = len(arguments) > 1 or any(one.kind is one.VAR_POSITIONAL for one in arguments)

    def update(self, outputs: Any, targets: Any = None, sample_weight: Any = None, *, mask: Any = None) -> None:
        assert self.inner is not None
        if sample_weight is not None:
            raise self.weights_error()
        if mask is not None:
            raise self.format.error(
                f"{self.label} takes its inputs whole, and so no mask. Key the mask by the outputs that it is for."
            )
        outputs = _detached(outputs)
        if self.needs_targets:
            outputs, targets = self._checked_lists(outputs, targets)
        device = next((tensor.device for tensor in tensors_in(outputs)), self.inner.device)
        if device != self.inner.device:  # torchmetrics fails to move a list of anything but tensors
            with torch.inference_mode(False):
                self.inner.to(device)
        arguments = (outputs, _detached(targets)) if self._takes_targets else (outputs,)
        with self._full_precision(device):
            if self.batch_values is None:
                self.inner.update(*arguments)
            else:
                self.batch_values.append(self.inner(*arguments))
        self.has_data = True

    def _checked_lists(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """Refuse what a metric of texts would pass over: it reads a mapping's keys, and stops at the shorter list."""
        takes_dicts = self.family != "text" or isinstance(self.inner, text.SQuAD)
        for name, given in (("outputs", outputs), ("targets", targets)):
            if not is_sequence(given) or any(isinstance(item, Mapping) != takes_dicts for item in given):
                raise self.format.error(
                    f"{self.label} takes a list with {'a dict' if takes_dicts else 'a text'} for each sample, but the "
                    f"{name} are {shown(given, 60)}. Key the metrics and the targets by that output."
                )
        if len(outputs) > 1 and targets and all(type(one) is tuple and len(one) == len(outputs) for one in targets):
            raise self.format.error(
                f"{self.label} takes a list of references for each sample, but got tuples as long as the batch. "
                "DataLoader's default collate_fn regroups lists in that way. Use one that keeps each sample's list."
            )
        if len(outputs) != len(targets):
            raise self.format.error(
                f"{self.label} got {len(outputs)} outputs and {len(targets)} targets. Give one of each for a sample."
            )
        # Given a tuple, or lone references among lists, torchmetrics takes each letter for a reference.
        outputs, targets = (list(given) if isinstance(given, tuple) else given for given in (outputs, targets))
        if self._holds(_TAKE_LISTS):
            targets = [list(target) if is_sequence(target) else [target] for target in targets]
        for output, target in zip(outputs, targets, strict=True) if self._holds(_COMPARE_ANY_ITEMS) else ():
            if isinstance(output, str) != isinstance(target, str):
                raise self.format.error(
                    f"{self.label} can't compare the output {shown(output, 40)} with the target {shown(target, 40)}. "
                    "Decode both, and give one text for each sample."
                )
        return outputs, targets

    def _holds(self, kinds: tuple[type[Metric], ...]) -> bool:
        return any(isinstance(part, kinds) for part in self._parts().values())

    def _place(self, device: torch.device) -> None:
        """Leave restored states on the device where the metric is, until a batch shows where they belong."""
        for part in self._parts().values():
            metric_states.set_states(part, metric_states.moved(part.metric_state, part.device))

    def local_state(self) -> Any:
        return self.running_state()

    def compute_from(self, states: Sequence[Any]) -> Any:
        assert self.inner is not None
        saved, undo = [state["states"] for state in states if state and state["states"]], self.mark()
        if not saved:
            return torch.tensor(torch.nan)
        try:
            for path, part in self._parts().items():
                merged = metric_states.synced_states(part, [one[path] for one in saved])
                metric_states.load_metric_state(part, metric_states.moved(merged, part.device))
            with self._full_precision(self.inner.device), metric_states.unsynced(self._parts().values()):
                value = self.inner.compute()
        finally:
            undo()
        return _by_class(value, self.inner) if isinstance(self.inner, MeanAveragePrecision) else value


def _by_class(result: Mapping[str, Tensor], metric: MeanAveragePrecision) -> dict[str, Any]:
    """Key the values for each class by its label. torchmetrics lists only the classes that it has seen, apart."""
    labels, values = result["classes"].ravel().tolist(), dict[str, Any]()
    for key, value in result.items():
        if key.endswith("_per_class"):
            values[key] = ByClass(zip(labels if metric.class_metrics else (), value.ravel(), strict=False))
        elif key != "classes":
            values[key] = value
    return values


class WholeMean(OutputMetric):
    """The mean of a `whole` function over the samples, or of each value in the mapping that it returns."""

    whole, needs_targets = True, False

    def __init__(self, loss: Loss) -> None:
        super().__init__(sync_on_compute=False)
        self.terms = [term for _, _, term in loss.terms()]  # a plain list, so their parameters are not registered
        self.factors = [loss.scale * factor for _, factor, _ in loss.terms()]
        for term in self.terms:
            term.reduction = "mean_with_sample_weight"
        self.means = Means()

    def update(self, outputs: Any, targets: Any = None, sample_weight: Any = None, *, mask: Any = None) -> None:
        for index, term in enumerate(self.terms):
            assert isinstance(term, Function)
            result = term.evaluate_whole(_detached(outputs), targets, sample_weight, mask)
            if not isinstance(result, list):
                self.means.add((index, ""), result.total, result.size)
                continue
            for named in result:
                count = count_samples(targets, outputs) if named.count is None else named.count
                if count is None:
                    raise unknown_count(self.format.config_path)
                self.means.add((index, named.name), named.value * count, count)

    def forward(self, *batch: Any, **options: Any) -> Any:
        """Update, and return the value of this batch alone."""
        earlier, self.means = self.means, Means()
        try:
            self.update(*batch, **options)
            return self.compute_from([self.local_state()])
        finally:
            self.means = Means(merge_sums([earlier.pairs, self.means.pairs]))

    def compute(self) -> Any:
        return self.compute_from(gather(self.local_state()))

    def local_state(self) -> dict[tuple[int, str], Pair]:
        return self.means.state_dict()

    def compute_from(self, states: Sequence[Any]) -> Any:
        values: dict[str, Tensor] = {}
        for (index, name), (total, count) in merge_sums(filter(None, states)).items():
            values[name] = values.get(name, 0) + to_result_dtype(total / count * self.factors[index])
        return values if values.keys() - {""} else values.get("", torch.tensor(torch.nan))

    def reset(self) -> None:
        super().reset()
        self.means = Means()

    def mark(self) -> Callable[[], None]:
        marks = [metric_states.mark_metric(self), self.means.mark()]

        def undo() -> None:
            for mark in marks:
                mark()

        return undo

    def running_state(self) -> dict[str, Any]:
        return {**super().running_state(), "sums": self.local_state() or None}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        super().load_running_state(state, device)
        self.means, self.restored = Means(_by_term(state["sums"])), state["sums"] is not None

    def share_of(self, states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
        return {**states[0], "sums": merge_sums(_by_term(states[rank]["sums"]) for rank in own) or None}


def _by_term(sums: Any) -> dict[tuple[int, str], Pair]:
    """Return saved sums by term and name. A `LossMean` saves one pair, with an entry for each term."""
    if not isinstance(sums, tuple):
        return sums or {}
    return {(index, ""): pair for index, pair in enumerate(zip(sums[0].ravel(), sums[1].ravel(), strict=True))}
