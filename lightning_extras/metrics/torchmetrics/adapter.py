"""The adapter that lets a torchmetrics metric take our batches, with masks, logits and ignored labels."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from lightning_extras._compat import metric_states
from lightning_extras._utils.devices import (
    bincount,
    counting_directly,
    device_with_float64,
    float32_by_default,
    without_autocast,
)
from lightning_extras._utils.messages import warn
from lightning_extras._utils.nests import map_leaves
from lightning_extras._utils.ranks import gather, has_peers
from lightning_extras.config.errors import clipped, shown
from lightning_extras.metrics.base import OutputMetric
from lightning_extras.metrics.confusion import class_counts
from lightning_extras.metrics.torchmetrics import inputs
from lightning_extras.metrics.torchmetrics.inputs import TASKS, family_of, task_arguments
from lightning_extras.metrics.torchmetrics.subclasses import MulticlassIoU, is_multiclass_iou, replacement_for_compute
from lightning_extras.outputs.checks import raise_if_faulty
from lightning_extras.outputs.format import PADDING, ClassBatch
from lightning_extras.outputs.lazy import materialized
from lightning_extras.outputs.shapes import TensorLike, as_mask, single_column, upcast
from lightning_extras.outputs.sharing import detached
from lightning_extras.outputs.structure import OutputBatch
from lightning_extras.outputs.sums import to_result_dtype

# On an accelerator, batches are held back until there are this many, or they take this much memory.
_MAX_HELD_BATCHES, _MAX_HELD_BYTES = 256, 64 << 20
_NOTES = ("keeps_order", "saw_nan", "centre")  # saved beside the arguments that the first batch supplied


class TorchmetricsAdapter(OutputMetric):
    """Wraps a metric, or builds it at the first batch with the `task` and the number of classes found there.

    It turns logits into probabilities itself, because torchmetrics would guess anew at each batch which it was given.

    Dropping positions makes the host wait for an accelerator, and so do many of torchmetrics' updates. A metric that is
    built here therefore gets its batches late and many at a time, and a confusion matrix is counted here instead.
    """

    held: tuple[OutputBatch, ...] = ()
    held_bytes = 0
    reads: inputs.Reads | None = None
    # Whether a metric of the scores' order gets `ordered_scores` or probabilities. An epoch goes on as it began: with
    # the former if its first batch had logits.
    keeps_order = False
    # What is taken off the outputs and targets of a metric such as R2, whose sums of squares would cancel far from 0.
    centre: Tensor | None = None
    _has_warned = False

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
            self.family = self.options.get("task") or (family_of(source) if isinstance(source, type) else None)
            if not isinstance(self.family, str | None):
                raise ValueError(f"task: {shown(self.family)} is no task. Use one of {', '.join(TASKS)}.")
            if self.keywords & {"task", "num_classes", "num_labels", "num_outputs"}:
                self._check_options()
            else:
                self._build_once({})

    # Building the inner metric

    def _check_options(self) -> None:
        """Build the metric for a made-up batch, so that a bad option fails now. One task at least must work."""
        tasks = [self.family] if self.family in TASKS else TASKS
        errors = []
        for task in tasks:
            try:
                self._construct(task_arguments(task, 100))
                return
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def _construct(self, inferred: Mapping[str, Any]) -> Metric:
        assert self.factory is not None
        factory = self.factory
        arguments = {key: inferred[key] for key in inferred.keys() & self.keywords} | self.options
        if "task" in inferred and is_multiclass_iou(factory, arguments):  # without a task it has had no scores
            factory = MulticlassIoU
            arguments = {key: arguments[key] for key in arguments.keys() - {"task", "threshold", "num_labels"}}
        try:
            with torch.inference_mode(False), float32_by_default():  # its state may be updated outside of that mode
                return factory(**arguments)
        except (TypeError, ValueError, TorchMetricsUserError) as error:  # an argument is missing, unknown or wrong
            raise ValueError(clipped(error)) from error

    def _build_once(self, inferred: Mapping[str, Any]) -> None:
        if self.inner is not None:
            return
        self.inferred = dict(inferred)
        inner = self._construct(inferred)
        metric_states.disable_cache(inner)  # `_count` changes its state without an update
        self._set_inner(inner)

    def _set_inner(self, inner: Metric) -> None:
        self.inner = inner
        parts = self._parts().values()
        for part in parts:
            metric_states.sync_only_if(part, has_peers)
        found = [family_of(type(part)) for part in parts]
        self.family = next((family for family in found if family != "wrappers"), None)

    def _build_for_task(self, task: str | None, size: int) -> None:
        # Its own checks of the arguments would wait for the device at every batch.
        inferred = {**task_arguments(task, max(size, 2)), "validate_args": False}
        if task == "multiclass" and 0 <= self.format.ignored < size:
            inferred["ignore_index"] = self.format.ignored  # so that it leaves this class out of its average
        elif task == "multilabel":
            inferred["ignore_index"] = PADDING  # which then marks the missing labels
        is_large = task == "multiclass" and size >= inputs.MAX_PAIRED_CLASSES
        if is_large and inputs.counts_pairs(self._construct(task_arguments(task, 100))):
            raise self.format.error(
                f"{self.label} counts each pair of the {size:,} classes, which takes {8 * size**2 / 1e9:.0f} GB. "
                "Use accuracy, balanced_accuracy, precision, recall, f1_score or iou."
            )
        self._build_once(inferred)
        if unused := inputs.unused_options(self.factory, self.inner, self.options):
            self._warn(f"{self.label} has a {task} task here, on which {unused} has no effect. Leave that out.")

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{self.format.config_path}: {message}")

    def _parts(self) -> dict[str, Metric]:
        """Return the inner metric and those inside it, by module path."""
        modules = () if self.inner is None else self.inner.named_modules()
        return {path: module for path, module in modules if isinstance(module, Metric)}

    def _place(self, device: torch.device) -> None:
        assert self.inner is not None
        if not self.is_placed or self.inner.device != device:
            with torch.inference_mode(False):
                self.inner.to(device)
                for part in self._parts().values():  # a Trainer converts a metric that is an attribute of its module
                    metric_states.widen_states(part)
                if self._sums_in_float64():
                    self.inner.set_dtype(torch.float64)
            self.is_placed = True

    def _sums_in_float64(self) -> bool:
        """Return whether to use float64. Sums of squares cancel in float32 when the targets are far from zero."""
        return self.family == "regression" and self.factory is not None

    @contextlib.contextmanager
    def _full_precision(self, device: torch.device) -> Iterator[None]:
        """Compute in float32 at least. Autocast stays on for a metric that has a network inside."""
        has_network = self.factory is None and next(self.parameters(), None) is not None
        with float32_by_default(), contextlib.nullcontext() if has_network else without_autocast(device):
            yield

    def _working_device(self, device: torch.device) -> torch.device:
        return device if self.factory is None else device_with_float64(device)

    # Updating

    def weights_error(self) -> ValueError:
        """Return the error for sample weights, which torchmetrics' metrics don't take."""
        fix = "List it among the plain metrics."
        return self.format.error(f"{self.label} comes from torchmetrics, and takes no sample weights. {fix}")

    def forward(
        self, outputs: Tensor, targets: Tensor, sample_weight: TensorLike = None, *, mask: TensorLike = None
    ) -> Any:
        """Update, and return the value of this batch alone."""
        values = self.batch_values = [torch.tensor(torch.nan)]
        try:
            self.update(outputs, targets, sample_weight, mask=mask)
        finally:
            self.batch_values = None
        return _as_result(values[-1])

    def update(
        self, outputs: Tensor, targets: Tensor, sample_weight: TensorLike = None, *, mask: TensorLike = None
    ) -> None:
        if sample_weight is not None:
            raise self.weights_error()
        outputs, targets = self.as_taken(outputs, targets)
        batch = OutputBatch(detached(outputs), targets, None, as_mask(mask, outputs))
        if self.format.shift:
            batch = self.shifted(batch)
        if outputs.is_cpu or self.factory is None or not self.has_data or self.batch_values is not None:
            self._flush()
            self._update_now(batch)
            if not outputs.is_cpu and self._can_count():
                self._place(outputs.device)
        elif outputs.is_floating_point() and self._can_count():
            self._count(batch)
        else:
            self.held += (batch.map(torch.clone),)
            self.held_bytes += outputs.nbytes + targets.nbytes
            if len(self.held) >= _MAX_HELD_BATCHES or self.held_bytes >= _MAX_HELD_BYTES:
                self._flush()

    def takes_lazy(self, outputs: Tensor, targets: Tensor) -> bool:
        """On an accelerator, a batch that isn't counted at once is held, and must then have its own logits."""
        if (
            self.family not in ("multiclass", "classification")
            or self._working_device(outputs.device) != outputs.device
        ):
            return False
        is_held = not outputs.is_cpu and self.factory is not None and self.has_data and not self._can_count()
        return not is_held and self.format.layout(outputs, targets) == ("labels", outputs.ndim - 1)

    def _flush(self) -> None:
        held, self.held, self.held_bytes = self.held, (), 0
        for batch in held:
            self._update_now(batch)

    def _can_count(self) -> bool:
        if isinstance(self.inner, MulticlassIoU):
            return True
        if self.inner is None or not metric_states.is_confusion_matrix(self.inner):
            return False
        return self.inner.ignore_index in (None, PADDING, self.format.ignored)

    def _count(self, batch: OutputBatch) -> None:
        """Add the batch to the metric's counts or its confusion matrix, without a wait for the device."""
        inner: Any = self.inner
        _, scores, labels, mask, _ = classes = self._class_inputs(batch)
        self._place(scores.device)
        if isinstance(inner, MulticlassIoU):
            inner.update(class_counts(classes.predicted(), classes, None, scores.shape[-1]))
            return
        if self.family == "multiclass":
            cells = labels * inner.num_classes + classes.predicted()
        else:
            cells = labels * 2 + (scores > inner.threshold)
        if self.family == "multilabel":
            cells = cells + 4 * torch.arange(inner.num_labels, device=cells.device)
        metric_states.add_to_confusion_matrix(inner, functools.partial(bincount, cells, mask=mask))

    def _update_now(self, batch: OutputBatch) -> None:
        device = self._working_device(batch.outputs.device)
        batch = batch.map(lambda tensor: tensor.to(device))
        arguments = self._arguments(batch)
        is_empty = not arguments[0].any() if isinstance(self.inner, MulticlassIoU) else not arguments[1].numel()
        if self.inner is None or is_empty:
            return
        self._place(device)
        self.has_data = True
        if self.family not in TASKS and arguments[0].is_floating_point():  # the others have looked already
            is_nan = arguments[0].isnan()
            self.note_nan((is_nan & arguments[2] if len(arguments) > 2 else is_nan).any())
        with self._full_precision(device), counting_directly(self.family in (*TASKS, "nominal", "segmentation")):
            if self.batch_values is None:
                metric_states.update(self.inner, arguments)
            else:
                self.batch_values.append(self._update_and_compute(self.inner, arguments))

    def _update_and_compute(self, inner: Metric, arguments: Sequence[Tensor]) -> Any:
        """Add the batch, and return its own value."""
        compute = self._replacement_for_compute()
        if compute is None and len(arguments) < 3:
            return inner(*arguments)
        alone = copy.deepcopy(inner) if self.factory is None else self._construct(self.inferred).to(inner.device)
        alone.reset()
        metric_states.sync_only_if(alone, lambda: False)
        for metric in (inner, alone):
            metric_states.update(metric, arguments)
        return (compute or metric_states.compute_quietly)(alone)

    def _arguments(self, batch: OutputBatch) -> Sequence[Tensor]:
        """Return what the inner metric takes for this batch, and build that metric if this is the first."""
        if self.family == "regression":
            return self._regression_inputs(batch)
        if not batch.outputs.is_floating_point() and isinstance(self.inner, MulticlassIoU):
            predicted, labels = self._plain_inputs(batch)
            labelled = ClassBatch("labels", predicted[..., None], labels.long(), None, None)
            return (class_counts(predicted, labelled, None, self.inner.num_classes),)
        if not batch.outputs.is_floating_point() or self.family not in (*TASKS, "classification", "segmentation"):
            return self._plain_inputs(batch)
        if self.family == "segmentation":
            self.format.has_classes = True
            outputs, targets = inputs.segmentation_inputs(self, batch._replace(outputs=upcast(batch.outputs)))
            self._build_once(task_arguments(None, outputs.shape[1]))
            return outputs, targets
        classes = self._class_inputs(batch)
        if isinstance(self.inner, MulticlassIoU):
            return (class_counts(classes.predicted(), classes, None, classes.scores.shape[-1]),)
        if inputs.takes_predicted_classes(self.inner):
            return classes.counted(classes.predicted()), classes.counted(classes.targets)
        return inputs.drop_masked(self, self.inner, classes._replace(scores=materialized(classes.scores)))

    def _class_inputs(self, batch: OutputBatch) -> ClassBatch:
        self.format.has_classes = True
        task, dim = inputs.find_task(self, self.family, batch)
        if self.inner is None:
            self._build_for_task(task, 1 if dim is None else batch.outputs.shape[dim])
        if self.reads is None:
            parts = [part for part in self._parts().values() if family_of(type(part)) != "wrappers"]
            if any(getattr(part, "multidim_average", None) == "samplewise" for part in parts):
                raise self.format.error(f"{self.label} gets flattened positions, so multidim_average must be 'global'.")
            self.reads = inputs.what_is_read(parts)
        if not self.has_data:
            self.keeps_order = bool(self.format.from_logits)
        reads = "probabilities" if self.reads == "order" and not self.keeps_order else self.reads
        return inputs.class_inputs(self, batch, task, dim, reads)

    def _regression_inputs(self, batch: OutputBatch) -> Sequence[Tensor]:
        rows = inputs.regression_rows(self.format, batch, in_float64=self._sums_in_float64())
        self._build_once({"num_outputs": rows.outputs.shape[1]})
        assert self.inner is not None
        shape = tuple(batch.outputs.shape)
        is_unclear = len(shape) > 3 and self.format.class_dim is None and single_column(shape) is None
        if is_unclear and not inputs.pools_values(self.inner):
            raise self.format.error(f"{self.label} can't tell the columns in {shape}. Name their axis in class_dim.")
        if self._is_centred() and len(rows.targets):
            if not self.has_data:
                known = rows.targets if rows.mask is None else rows.targets.where(rows.mask, torch.nan)
                self.centre = known.nanmedian(0).values.nan_to_num(0, 0, 0)
            if self.centre is not None:
                centre = self.centre.to(rows.targets.device)
                rows = rows._replace(outputs=rows.outputs - centre, targets=rows.targets - centre)
        return inputs.regression_inputs(self, self.inner, rows)

    def _is_centred(self) -> bool:
        return self.factory is not None and metric_states.sums_squared_targets(self.inner)

    def _plain_inputs(self, batch: OutputBatch) -> tuple[Tensor, Tensor]:
        if self.family == "classification":
            raise self.format.error(
                f"{self.label} finds its task from scores, but the outputs are {batch.outputs.dtype}. "
                "Pass the scores, or set `task` and `num_classes`."
            )
        outputs, targets = inputs.plain_inputs(self, self.inner, batch)
        self._build_once({"num_outputs": outputs.shape[1] if outputs.ndim > 1 else 1})
        return outputs, targets

    # Results and state

    def direction(self) -> bool | None:
        """Return `higher_is_better` of the inner metric or, for a wrapper, of the first one inside it that has it."""
        directions = (part.higher_is_better for part in self._parts().values())
        return next((direction for direction in directions if direction is not None), None)

    def compute(self) -> Any:
        return self._value()

    def _value(self) -> Any:
        """Do the work of `compute`, which torchmetrics would make warn if the state was restored and not updated."""
        self._flush()
        raise_if_faulty()
        compute = self._replacement_for_compute()
        if self.inner is None or (compute is not None and not self.has_data and not has_peers()):
            return torch.tensor(torch.nan)
        saw_nan = bool(self.saw_nan)
        if self.inner.sync_on_compute and self.inner.distributed_available_fn():
            ranks = gather((saw_nan, metric_states.copy_to_cpu(self.centre)))
            saw_nan, centre = any(one for one, _ in ranks), next((one for _, one in ranks if one is not None), None)
            if centre is not None:
                metric_states.set_states(
                    self.inner, metric_states.recentred(self.inner.metric_state, self.centre, centre)
                )
                self.centre = centre
        with self._full_precision(self.inner.device):
            value = _as_result((compute or metric_states.compute_quietly)(self.inner))
        return map_leaves(_as_nan, value) if saw_nan else value

    def _replacement_for_compute(self) -> Callable[[Metric], Tensor] | None:
        return None if self.factory is None else replacement_for_compute(self.inner)  # the user's object stays as it is

    def reset(self) -> None:
        super().reset()
        self.has_data = self.is_placed = False
        self.held, self.held_bytes, self.centre = (), 0, None
        if self.inner is not None:
            with torch.inference_mode(False):
                self.inner.reset()
                if self._sums_in_float64():  # its owner may next be moved to a device without float64
                    self.inner.set_dtype(torch.float32)

    def running_state(self) -> dict[str, Any]:
        self._flush()
        states = {path: metric_states.compact_state(part) for path, part in self._parts().items()}
        found = {**self.inferred, "keeps_order": self.keeps_order, "saw_nan": bool(self.saw_nan)}
        found["centre"] = metric_states.copy_to_cpu(self.centre)
        return {**super().running_state(), "found": found, "states": states if self.has_data else None}

    def load_running_state(self, state: Mapping[str, Any], device: torch.device) -> None:
        super().load_running_state(state, device)
        inferred = dict(state["found"])
        self.keeps_order, self.saw_nan = inferred.pop("keeps_order", False), inferred.pop("saw_nan", False)
        self.centre = inferred.pop("centre", None)
        if inferred:
            self._build_once(inferred)
        if state["states"] is not None:
            self.has_data, self.restored, self.is_placed = True, True, False
            for path, part in self._parts().items():
                saved = map_leaves(metric_states.copy_to_cpu, state["states"][path])
                if part.metric_state.keys() < saved.keys():  # it takes only the states that it has
                    saved = {name: saved[name] for name in part.metric_state}
                metric_states.set_states(part, saved)
            self._place(self._working_device(device))

    def share_of(self, states: Sequence[Mapping[str, Any]], own: range) -> dict[str, Any]:
        first = next((state for state in states if state["states"] is not None), None)
        if first is None:
            return dict(states[0])
        self._build_once({key: value for key, value in first["found"].items() if key not in _NOTES})
        saved = [one["states"] or {} for one in states]
        if (centre := first["found"].get("centre")) is not None:
            centres = (one["found"].get("centre") for one in states)
            saved = [
                one and {"": metric_states.recentred(one[""], old, centre)}
                for one, old in zip(saved, centres, strict=True)
            ]
        shares = {
            path: metric_states.share_of_states(part, [one.get(path, {}) for one in saved], own)
            for path, part in self._parts().items()
        }
        found = first["found"] | {"saw_nan": any(states[rank]["found"].get("saw_nan") for rank in own)}
        return {**first, "found": found, "states": shares}

    def mark(self) -> Callable[[], None]:
        marks = [metric_states.mark_metric(self, "saw_nan", "has_data", "held", "held_bytes", "is_placed", "centre")]
        marks += map(metric_states.mark_metric, self._parts().values())
        was_built = self.inner is not None

        def undo() -> None:
            for one in marks if was_built else [self.reset]:
                one()

        return undo

    def local_state(self) -> Any:
        device = self.inner is not None and self.inner.device.type
        return {"has_data": self.has_data, "device": device, "found": self.inferred}

    def compute_from(self, states: Sequence[Any]) -> Any:
        if not any(state and state["has_data"] for state in states):
            return torch.tensor(torch.nan)
        with_data = [state for state in states if state and state["has_data"]]
        if any(state["found"] != with_data[0]["found"] for state in with_data):  # torchmetrics would hang
            raise self.format.error(f"{self.label} can't be pooled, since the ranks found other tasks. Set `task`.")
        if len(with_data) < len(states):  # a rank without data needs empty states of the others' shapes and types
            saved, device = gather(self.running_state()), torch.device(with_data[0]["device"])
            if not self.has_data:
                self.load_running_state(self.share_of(saved, range(0)), device)
        return self._value()


def _as_result(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_as_result, value))
    return to_result_dtype(value) if isinstance(value, Tensor) and value.is_floating_point() else value


def _as_nan(value: Any) -> Any:
    return to_result_dtype(value) * torch.nan if isinstance(value, Tensor) else value
