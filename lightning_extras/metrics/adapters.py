"""Metrics of torchmetrics, or a user's subclass, given batches in the form that they expect."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, classification
from torchmetrics.metric import jit_distributed_available
from torchmetrics.text import Perplexity

from lightning_extras.config.devices import bincount, device_with_float64
from lightning_extras.distributed import has_peers
from lightning_extras.losses.base import as_mask
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.outputs.format import Classified
from lightning_extras.outputs.shapes import align, broadcast_to, is_column_of, upcast
from lightning_extras.outputs.sums import to_result_dtype

TASKS = ("binary", "multiclass", "multilabel")
_FROM_THE_BATCH = {"task", "num_classes", "num_labels", "num_outputs"}
# These take the highest score, so logits and probabilities are alike to them.
_BY_RANK = (
    classification.MulticlassStatScores,
    classification.MulticlassConfusionMatrix,
    classification.MulticlassExactMatch,
)
_CONFUSION_UPDATES = (
    classification.BinaryConfusionMatrix.update,
    classification.MulticlassConfusionMatrix.update,
    classification.MultilabelConfusionMatrix.update,
)
# On an accelerator, batches are held back until there are this many, or they take this much memory.
_MAX_HELD_BATCHES, _MAX_HELD_BYTES = 256, 64 << 20


def _family(kind: type) -> str | None:
    """Return a class's task if it is one of torchmetrics' for classification, or else the name of its subpackage."""
    for base in kind.__mro__:
        package, _, family = base.__module__.partition(".")
        if package == "torchmetrics" and base is not Metric:
            task = next((task for task in TASKS if base.__name__.lower().startswith(task)), None)
            return task or family.partition(".")[0]
    return None


class TorchmetricsAdapter(OutputMetric):
    """Wraps a metric, or builds it at the first batch with the `task` and the number of classes found there.

    It turns logits into probabilities itself, because torchmetrics would guess anew at each batch which it was given.

    Dropping positions makes the host wait for an accelerator, and so do many of torchmetrics' updates. A metric that is
    built here therefore gets its batches late and many at a time; a confusion matrix is counted here instead.
    """

    held: tuple[tuple[Tensor, Tensor, Tensor | None], ...] = ()
    held_bytes = 0

    def __init__(self, source: Metric | Callable[..., Metric], options: Mapping[str, Any]) -> None:
        super().__init__(sync_on_compute=False)
        self.options = dict(options)
        self.inferred: dict[str, Any] = {}  # the arguments that the first batch supplied
        self.inner: Metric | None = None
        self.has_data = self.is_placed = False
        self.batch_values: list[Any] | None = None  # where `update` leaves the batch's own value for `forward`
        if isinstance(source, Metric):
            self.factory, self.keywords = None, set()
            self._set_inner(source)
            self.format.ignore_index = getattr(source, "ignore_index", None)
        else:
            self.factory, self.keywords = source, set(inspect.signature(source).parameters)
            self.family = self.options.get("task") or (_family(source) if isinstance(source, type) else None)
            if self.keywords & _FROM_THE_BATCH:
                self._check_options()
            else:
                self._build({})

    def _check_options(self) -> None:
        """Build it for a made-up batch, so that a bad option fails now. It must suit one task at least."""
        errors = []
        for task in (self.family,) if self.family in TASKS else ("multiclass", "binary", "multilabel"):
            try:
                self._construct(self._arguments(task, 100))
                return
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _arguments(self, task: str | None, size: int) -> dict[str, Any]:
        sizes = {"binary": [], "multilabel": ["num_labels"]}.get(task or "", ["num_classes", "num_outputs"])
        return {"task": task, **dict.fromkeys(sizes, size)}

    def _construct(self, found: Mapping[str, Any]) -> Metric:
        assert self.factory is not None
        try:
            return self.factory(**{**{key: found[key] for key in found.keys() & self.keywords}, **self.options})
        except TypeError as error:  # an argument that it needs, or one that the task doesn't take
            raise ValueError(str(error)) from error

    def _build(self, found: Mapping[str, Any]) -> None:
        self.inferred = dict(found)
        with torch.inference_mode(False):  # its state is updated in place, perhaps outside of inference mode
            inner = self._construct(found)
        inner.compute_with_cache = False  # `_count` changes its state without an update
        self._set_inner(inner)

    def _set_inner(self, inner: Metric) -> None:
        self.inner = inner
        for part in self._parts().values():
            if part.distributed_available_fn is jit_distributed_available:
                part.distributed_available_fn = has_peers
        families = [_family(type(module)) for module in inner.modules() if isinstance(module, Metric)]
        self.family = next((family for family in families if family != "wrappers"), None)
        self.by_rank = any(isinstance(module, _BY_RANK) for module in inner.modules())

    def refuse_weights(self) -> ValueError:
        return ValueError(
            f"{self.format.config_path}: {self.label} comes from torchmetrics, and takes no sample weights. "
            "List it among the plain metrics."
        )

    def update(self, outputs: Tensor, targets: Tensor, sample_weight: Any = None, *, mask: Any = None) -> None:
        if sample_weight is not None:
            raise self.refuse_weights()
        outputs, mask = outputs.detach(), as_mask(mask, outputs)
        if outputs.is_cpu or self.factory is None or not self.has_data or self.batch_values is not None:
            self._flush()
            self._update_now(outputs, targets, mask)
            if self._is_confusion_matrix():
                self._place(outputs.device)
        elif outputs.is_floating_point() and self._is_confusion_matrix():
            self._count(outputs, targets, mask)
        else:
            self.held += ((outputs.clone(), targets.clone(), None if mask is None else mask.clone()),)
            self.held_bytes += outputs.nbytes + targets.nbytes
            if len(self.held) >= _MAX_HELD_BATCHES or self.held_bytes >= _MAX_HELD_BYTES:
                self._flush()

    def _flush(self) -> None:
        held, self.held, self.held_bytes = self.held, (), 0
        for batch in held:
            self._update_now(*batch)

    def _is_confusion_matrix(self) -> bool:
        """Return whether the metric's update does nothing but add to a confusion matrix."""
        if self.inner is None or type(self.inner).update not in _CONFUSION_UPDATES:
            return False
        return self.inner.ignore_index in (None, self.format.ignored)

    def _count(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        """Add the batch to the metric's confusion matrix, without a wait for the device."""
        inner: Any = self.inner
        batch = self._classes(upcast(outputs), targets, mask)
        if self.family == "multiclass":
            cells = batch.targets * inner.num_classes + batch.scores.argmax(-1)
        else:
            cells = batch.targets * 2 + (batch.scores > inner.threshold)
        if self.family == "multilabel":
            cells = cells + 4 * torch.arange(inner.num_labels, device=cells.device)
        self._place(outputs.device)
        inner.confmat = inner.confmat + bincount(cells, inner.confmat.numel(), batch.mask).view_as(inner.confmat)

    def _place(self, device: torch.device) -> None:
        assert self.inner is not None
        if not self.is_placed or self.inner.device != device:
            with torch.inference_mode(False):
                self.inner.to(device)
                if self._sums_in_float64():
                    self.inner.set_dtype(torch.float64)
            self.is_placed = True

    def _sums_in_float64(self) -> bool:
        """Sums of squares cancel in float32 when the targets' mean is large beside their spread."""
        return self.family == "regression" and self.factory is not None

    def _working_device(self, device: torch.device) -> torch.device:
        return device if self.factory is None else device_with_float64(device)

    def _update_now(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> None:
        device = self._working_device(outputs.device)
        outputs, targets, mask = outputs.to(device), targets.to(device), None if mask is None else mask.to(device)
        if not outputs.is_floating_point() or self.family not in (*TASKS, "classification", "segmentation"):
            outputs, targets = self._values(outputs, targets, mask)
        elif self.family == "segmentation":
            outputs, targets = self._maps(upcast(outputs), targets, mask)
        else:
            outputs, targets = self._select(self._classes(upcast(outputs), targets, mask))
        if not targets.numel() or self.inner is None:
            return
        self._place(device)
        self.has_data = True
        if self.batch_values is None:
            self.inner.update(outputs, targets)
        else:
            self.batch_values.append(self.inner(outputs, targets))

    def forward(self, outputs: Tensor, targets: Tensor, sample_weight: Any = None, *, mask: Any = None) -> Any:
        """Update, and return the value of this batch alone."""
        values = self.batch_values = [torch.tensor(torch.nan)]
        try:
            self.update(outputs, targets, sample_weight, mask=mask)
        finally:
            self.batch_values = None
        return _reported(values[-1])

    def _classes(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> Classified:
        """Return the batch as probabilities and labels, with any classes on the last axis."""
        output_format, task = self.format, self.family
        output_format.has_classes = True
        is_flat = task == "binary" and outputs.shape == targets.shape
        kind, dim = ("binary", None) if is_flat else output_format.layout(outputs, targets)
        size = 1 if dim is None else outputs.shape[dim]
        if task == "classification":
            several = "multilabel" if self.is_multilabel(outputs, targets, mask) else "multiclass"
            task = "binary" if kind == "binary" else several
        if self.inner is None:
            # It never sees an ignored position, but leaves an ignored class out of its average if it is told.
            ignored = (
                {"ignore_index": output_format.ignored}
                if task == "multiclass" and 0 <= output_format.ignored < size
                else {}
            )
            # Its own checks would wait for the device at every batch.
            self._build({**self._arguments(task, max(size, 2)), **ignored, "validate_args": False})

        if task == "multiclass" or (task == "binary" and size == 2):
            batch = self.classify(outputs, targets, mask, ranks_only=self.by_rank)
            probs, labels = output_format.probabilities(batch), batch.labels()
            if task == "binary":
                return batch._replace(kind="binary", scores=probs[..., 1], targets=labels, dim=None)
            probs = torch.stack([1 - probs, probs], -1) if kind == "binary" else probs
            return batch._replace(kind="labels", scores=probs, targets=labels)
        batch = output_format.binary(outputs, targets, mask)
        batch = batch._replace(scores=output_format.probabilities(batch), targets=batch.labels())
        if task == "binary" or dim is None:
            return batch
        kept = None if batch.mask is None else batch.mask.expand(outputs.shape).movedim(dim, -1)
        return Classified("binary", batch.scores.movedim(dim, -1), batch.targets.movedim(dim, -1), kept, dim)

    def _select(self, batch: Classified) -> tuple[Tensor, Tensor]:
        """Return the positions that count, one after another. A multi-label position is a whole row of labels."""
        if batch.kind != "binary" or batch.dim is None:
            return batch.selected()
        kept = batch.mask
        if kept is not None and (kept.any(-1) != kept.all(-1)).any():
            raise ValueError(
                f"{self.format.config_path}: {self.label} can leave out whole rows of labels, but not single ones."
            )
        return batch._replace(kind="rows", mask=None if kept is None else kept[..., 0]).selected()

    def _maps(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the answers and the truth as `(N, C, ...)` maps of 0 and 1, both 0 where a position doesn't count."""
        self.format.has_classes = True
        if self.format.multilabel or self.format.layout(outputs, targets)[0] == "binary":
            batch = self.format.binary(outputs, targets, mask)
            maps, kept = (self.above(batch, 0.5), batch.targets > 0.5), batch.mask
        else:
            batch = self.classify(outputs, targets, mask, ranks_only=True)
            classes = torch.arange(batch.scores.shape[-1], device=outputs.device).view(-1, *[1] * (outputs.ndim - 2))
            maps = batch.scores.argmax(-1).unsqueeze(1) == classes, batch.labels().unsqueeze(1) == classes
            kept = None if batch.mask is None else batch.mask.expand(batch.positions).unsqueeze(1)
        if self.inner is None:
            self._build(self._arguments(None, maps[0].shape[1]))
        answers, target = ((item if kept is None else item & kept).long() for item in maps)
        return answers, target

    def _values(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the outputs as they are, without the positions that don't count."""
        if self.family == "classification":
            raise ValueError(
                f"{self.format.config_path}: {self.label} finds its task from scores, but the outputs are "
                f"{outputs.dtype}. Pass the scores, or set `task` and `num_classes`."
            )
        if self.family == "regression" or is_column_of(outputs.shape, targets.shape):
            outputs, targets = align(outputs, targets, self.format.config_path)
        mask = self.format.mask_ignored(targets, mask)
        if mask is not None and not broadcast_to(mask, targets.shape, "mask").all():
            outputs, targets = self.format.select(outputs, targets, mask)
            if isinstance(self.inner, Perplexity):  # it wants sequences
                outputs, targets = outputs[None], targets[None]
        outputs = upcast(outputs) if outputs.is_floating_point() else outputs
        if self.family == "regression":
            dtype = torch.float64 if self._sums_in_float64() else upcast(outputs).dtype
            outputs, targets = (
                (x.flatten(0, -2).squeeze(1) if x.ndim > 1 else x).to(dtype) for x in (outputs, targets)
            )
        elif outputs.is_floating_point() and targets.is_floating_point():
            targets = targets.to(outputs.dtype)
        if self.inner is None:
            self._build({"num_outputs": outputs.shape[1] if outputs.ndim > 1 else 1})
        return outputs, targets

    def compute(self) -> Any:
        self._flush()
        self.check_one_hot()
        if self.inner is None:
            return torch.tensor(torch.nan)
        with warnings.catch_warnings():  # it can't know that restored state came from updates
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            return _reported(self.inner.compute())

    def reset(self) -> None:
        super().reset()
        self.has_data = self.is_placed = False
        self.held, self.held_bytes = (), 0
        if self.inner is not None:
            with torch.inference_mode(False):
                self.inner.reset()
                if self._sums_in_float64():  # its owner may next be moved to a device without float64
                    self.inner.set_dtype(torch.float32)

    def _parts(self) -> dict[str, Metric]:
        modules = self.inner.named_modules() if self.inner is not None else ()
        return {path: module for path, module in modules if isinstance(module, Metric)}

    def running_state(self) -> dict[str, Any]:
        self._flush()
        states = {path: _copied(part.metric_state) for path, part in self._parts().items()} if self.has_data else None
        return {**super().running_state(), "found": self.inferred, "states": states}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        super().load_running_state(state, device)
        if self.inner is None and state["found"]:
            self._build(state["found"])
        if state["states"] is not None:
            self.has_data, self.is_placed = True, False
            for path, part in self._parts().items():
                for key, value in _copied(state["states"][path]).items():
                    setattr(part, key, value)
            self._place(self._working_device(device))

    def local_state(self) -> Any:
        return {"has_data": self.has_data, **self.inferred} if self.has_data or self.update_called else None

    def compute_from(self, states: Sequence[Any]) -> Any:
        if not any(state and state["has_data"] for state in states):
            return torch.tensor(torch.nan)
        if any(state != states[0] for state in states):  # torchmetrics would hang
            raise ValueError(
                f"{self.format.config_path}: {self.label} can't be pooled, since some ranks had no data for it or "
                "found another task. Give every rank some of its targets, and set `task`."
            )
        return type(self).compute(self)  # past torchmetrics' wrapper, which would warn after a restore


def _reported(value: Any) -> Any:
    return to_result_dtype(value) if isinstance(value, Tensor) and value.is_floating_point() else value


def _copied(value: Any) -> Any:
    """Copy a state to the CPU. The metric goes on changing its own in place, perhaps during a background save."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value
