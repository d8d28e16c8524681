"""Metrics of torchmetrics, or a user's subclass, given batches in the form that they expect."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification
from torchmetrics.text import Perplexity

from lightning_extras.objectives.loss_base import as_mask
from lightning_extras.objectives.metric_base import OutputMetric
from lightning_extras.objectives.shapes import align, fit, is_column_of, upcast
from lightning_extras.objectives.sums import reported, widest

TASKS = ("binary", "multiclass", "multilabel")
# These take the highest score, so logits and probabilities are alike to them.
_BY_RANK = (
    classification.MulticlassStatScores,
    classification.MulticlassConfusionMatrix,
    classification.MulticlassExactMatch,
)


def _family(kind: type) -> str | None:
    """Return a class's task if it is one of torchmetrics' for classification, or else the name of its subpackage."""
    for base in kind.__mro__:
        package, _, family = base.__module__.partition(".")
        if package == "torchmetrics" and base is not Metric:
            task = next((task for task in TASKS if base.__name__.lower().startswith(task)), None)
            return task or family.partition(".")[0]
    return None


class Foreign(OutputMetric):
    """Wraps a metric, or builds it at the first batch with the `task` and the number of classes found there.

    It turns logits into probabilities itself, because torchmetrics would guess anew at each batch which it was given.
    """

    def __init__(self, source: Metric | Callable[..., Metric], options: Mapping[str, Any]) -> None:
        super().__init__(sync_on_compute=False)
        self.options = dict(options)
        self.found: dict[str, Any] | None = None
        self.inner: Metric | None = None
        self.has_data = False
        if isinstance(source, Metric):
            self.factory, self.takes = None, set()
            self._hold(source)
            self.reading.ignore_index = getattr(source, "ignore_index", None)
        else:
            self.factory, self.takes = source, set(inspect.signature(source).parameters)
            self.family = self.options.get("task") or (_family(source) if isinstance(source, type) else None)
            self._try()

    def _hold(self, inner: Metric) -> None:
        self.inner = inner
        families = [_family(type(module)) for module in inner.modules() if isinstance(module, Metric)]
        self.family = next((family for family in families if family != "wrappers"), None)
        self.by_rank = any(isinstance(module, _BY_RANK) for module in inner.modules())

    def _try(self) -> None:
        """Build it once for a made-up batch, so that a bad option fails now. It must suit one task at least."""
        errors = []
        for task in (self.family,) if self.family in TASKS else ("multiclass", "binary", "multilabel"):
            try:
                built = self._construct({"task": task, "size": 100}, validate=True)
            except (ValueError, TypeError) as error:
                errors.append(error)
                continue
            if not isinstance(built, Metric):
                raise ValueError(f"its factory returned {built!r}. Return a torchmetrics.Metric.")
            if not self.takes & {"task", "num_classes", "num_labels", "num_outputs"}:
                self._build({"task": None, "size": 1})
            return
        raise ValueError(str(errors[0])) from errors[0]

    def _construct(self, found: Mapping[str, Any], *, validate: bool) -> Metric:
        assert self.factory is not None
        size = {"multilabel": "num_labels", "binary": ""}.get(found["task"], "num_classes")
        supplied = {"task": found["task"], size: found["size"], "num_outputs": found["size"], "validate_args": validate}
        return self.factory(**{**{key: supplied[key] for key in supplied.keys() & self.takes}, **self.options})

    def _build(self, found: Mapping[str, Any]) -> None:
        self.found = dict(found)
        with torch.inference_mode(False):  # its state is updated in place, perhaps outside of inference mode
            self._hold(self._construct(found, validate=False))  # torchmetrics' checks wait for the device

    def update(self, outputs: Tensor, targets: Tensor, sample_weight: Any = None, *, mask: Any = None) -> None:
        if (batch := self._prepare(outputs, targets, sample_weight, mask)) and self.inner is not None:
            self.inner.update(*batch)

    def forward(self, outputs: Tensor, targets: Tensor, sample_weight: Any = None, *, mask: Any = None) -> Any:
        """Update, and return the value of this batch alone."""
        self.update(outputs, targets, sample_weight, mask=mask)
        if self.inner is None or not (batch := self._prepare(outputs, targets, None, mask)):
            return torch.tensor(torch.nan)
        alone = self.inner.clone()
        alone.reset()
        return alone(*batch)

    def _prepare(self, outputs: Tensor, targets: Tensor, weight: Any, mask: Any) -> tuple[Tensor, Tensor] | None:
        if weight is not None:
            raise self.refuse_weights()
        outputs, mask = outputs.detach(), as_mask(mask, outputs)
        if self.family in (*TASKS, "classification") and outputs.is_floating_point():
            outputs, targets = self._classes(upcast(outputs), targets, mask)
        else:
            outputs, targets = self._values(outputs, targets, mask)
        if not targets.numel() or self.inner is None:
            return None
        if self.inner.device != outputs.device:
            with torch.inference_mode(False):
                self.inner.to(outputs.device)
        if self.family == "regression" and self.inner.dtype != outputs.dtype:
            with torch.inference_mode(False):
                self.inner.set_dtype(outputs.dtype)
        self.has_data = True
        return outputs, targets

    def refuse_weights(self) -> ValueError:
        return ValueError(
            f"{self.reading.setting}: {self.label} comes from torchmetrics, and takes no sample weights. "
            "List it among the plain metrics."
        )

    def _classes(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        reading, task = self.reading, self.family
        reading.has_classes = True
        if task == "classification" and self.is_multilabel(outputs, targets, mask):
            flat = outputs.ndim > 2 and reading.class_dim is None  # so many positions of one yes/no question
            task = "binary" if flat or reading.layout(outputs, targets)[0] == "binary" else "multilabel"
        elif task == "classification":
            task = "binary" if reading.layout(outputs, targets)[0] == "binary" else "multiclass"
        dim = None if task == "binary" and outputs.shape == targets.shape else reading.layout(outputs, targets)[1]
        size = 1 if dim is None else outputs.shape[dim]
        if self.inner is None:
            self._build({"task": task, "size": size})

        if task == "multiclass" or (task == "binary" and size == 2):
            batch = self.classify(outputs, targets, mask, ranks_only=self.by_rank)
            chances = reading.probabilities(batch)
            chances = chances[..., 1:].squeeze(-1) if task == "binary" else chances
            if batch.kind == "binary":  # two classes, as one score
                chances, labels = torch.stack([1 - chances, chances], -1), (batch.truth > 0.5).long()
            else:
                labels = batch.labels()
            return batch._replace(
                kind="binary" if task == "binary" else "labels", scores=chances, truth=labels
            ).selected()
        batch = reading.binary(outputs, targets, mask)
        batch = batch._replace(scores=reading.probabilities(batch), truth=(batch.truth > 0.5).long())
        if task == "binary" or dim is None:
            return batch.selected()
        kept = None if batch.mask is None else batch.mask.expand(outputs.shape).movedim(dim, -1)
        if kept is not None and (kept.any(-1) != kept.all(-1)).any():
            raise ValueError(
                f"{reading.setting}: {self.label} can leave out whole rows of labels, but not single ones."
            )
        scores, truth = batch.scores.movedim(dim, -1), batch.truth.movedim(dim, -1)
        return batch._replace(
            kind="rows", scores=scores, truth=truth, mask=None if kept is None else kept[..., 0]
        ).selected()

    def _values(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.family == "classification":
            raise ValueError(
                f"{self.reading.setting}: {self.label} finds its task from scores, but the outputs are {outputs.dtype}."
            )
        if self.family == "regression" or is_column_of(outputs.shape, targets.shape):
            outputs, targets = align(outputs, targets, self.reading.setting)
        size = outputs.shape[1] if outputs.ndim > 1 else 1
        mask = self.reading.keep(targets, mask)
        if mask is not None and not fit(mask, targets.shape, "mask").all():
            outputs, targets = self.reading.select(outputs, targets, mask)
            if isinstance(self.inner, Perplexity):  # it wants sequences
                outputs, targets = outputs[None], targets[None]
        if self.family == "regression":
            # Sums of squares cancel in float32 when the targets' mean is large beside their spread.
            outputs, targets = (item.to(widest(item.device)) for item in (outputs, targets))
            outputs, targets = (
                item.flatten(0, -2).squeeze(1) if item.ndim > 1 else item for item in (outputs, targets)
            )
            size = outputs.shape[1] if outputs.ndim > 1 else 1
        elif outputs.is_floating_point():
            outputs = upcast(outputs)
            targets = targets.to(outputs.dtype) if targets.is_floating_point() else targets
        if self.inner is None:
            self._build({"task": None, "size": size})
        return outputs, targets

    def compute(self) -> Any:
        self.check_strays()
        if self.inner is None:
            return torch.tensor(torch.nan)
        with warnings.catch_warnings():  # it can't know that restored state came from updates
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            value = self.inner.compute()
        return reported(value) if isinstance(value, Tensor) and value.is_floating_point() else value

    def reset(self) -> None:
        super().reset()
        self.has_data = False
        if self.inner is not None:
            with torch.inference_mode(False):
                self.inner.reset()

    def _parts(self) -> dict[str, Metric]:
        modules = self.inner.named_modules() if self.inner is not None else ()
        return {path: module for path, module in modules if isinstance(module, Metric)}

    def save(self) -> dict[str, Any]:
        states = {path: _copied(part.metric_state) for path, part in self._parts().items()} if self.has_data else None
        return {**super().save(), "found": self.found, "states": states}

    def load(self, state: Mapping[str, Any]) -> None:
        super().load(state)
        if self.inner is None and state["found"] is not None:
            self._build(state["found"])
        if state["states"] is not None:
            self.has_data = True
            for path, part in self._parts().items():
                for key, value in _copied(state["states"][path]).items():
                    setattr(part, key, value)

    def summary(self) -> Any:
        return (self.found or {}) if self.has_data else {"empty": True} if self.update_called else None

    def pooled(self, summaries: Sequence[Any]) -> Any:
        filled = [summary for summary in summaries if summary is not None and "empty" not in summary]
        if not filled:
            return torch.tensor(torch.nan)
        if any(summary != filled[0] for summary in summaries):  # torchmetrics would hang
            raise ValueError(
                f"{self.reading.setting}: {self.label} can't be pooled, since some ranks had no data for it or found "
                f"another task: {list(summaries)}. Give every rank some of its targets, and set `task`."
            )
        return type(self).compute(self)


def _copied(value: Any) -> Any:
    """Copy a state to the CPU. The metric goes on changing its own in place, perhaps during a background save."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
