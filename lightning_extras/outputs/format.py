"""How to read an output and its targets: logits or probabilities, the class axis, the ignored label and the shift."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.devices import highest, is_readable
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import is_sharded
from lightning_extras.config.values import flag, integer
from lightning_extras.outputs.checks import Fault, is_found, is_outside
from lightning_extras.outputs.head_pass import summary_of
from lightning_extras.outputs.lazy import LazyLogits, is_lazy, materialized
from lightning_extras.outputs.shapes import Kind, and_mask, broadcast_to, find_classes, shapes_match, upcast
from lightning_extras.outputs.sharing import shared, shared_view

EPSILON = 1e-7  # the same as Keras'
PADDING = -100  # the label that torch and Hugging Face ignore by default
_MANY_SCORES = 1 << 15
OPTIONS: dict[str, Callable[[Any, str], Any]] = {
    "from_logits": flag,
    "ignore_index": integer,
    "class_dim": integer,
    "multilabel": flag,
    "shift": functools.partial(integer, minimum=0),
}


class ClassBatch(NamedTuple):
    """A batch with the classes on the last axis of `scores`, or without a class axis if it is binary.

    `mask` marks the positions that count, and broadcasts over them. `dim` is where the outputs had the classes.
    """

    kind: Kind
    scores: Tensor
    targets: Tensor
    mask: Tensor | None
    dim: int | None

    @property
    def positions(self) -> torch.Size:
        """The shape that has one entry for each prediction."""
        return self.scores.shape if self.kind == "binary" else self.scores.shape[:-1]

    def fill_masked(self) -> ClassBatch:
        """Put harmless values where the mask is off, so that a NaN or an invalid label there reaches no gradient."""
        if self.mask is None:
            return self
        score_mask = self.mask if self.kind == "binary" else self.mask.unsqueeze(-1)
        targets = self.targets.where(self.mask if self.kind == "labels" else score_mask, 0)
        return self._replace(scores=self.scores.where(score_mask, 0.5), targets=targets)

    def drop_masked(self) -> tuple[Tensor, Tensor]:
        """Return the scores and targets of the positions that count, flattened. This waits for the device."""
        return self.counted(self.scores), self.counted(self.targets)

    def counted(self, values: Tensor) -> Tensor:
        """Return a tensor's value, or row, at each position that counts. This waits for the device."""
        if self.mask is None:
            return values.flatten(0, len(self.positions) - 1)
        return values[self.mask.expand(self.positions)]

    def has_distributions(self) -> bool:
        """Return whether each row of scores that counts is a distribution. This waits for the device."""
        scores = self.scores.detach()
        if not (self.counted(scores.amin(-1)) >= 0).all():  # logits, as a rule, which are then never copied
            return False
        return not invalid_distributions(upcast(self.counted(scores))).any()

    def predicted(self) -> Tensor:
        """Return the class with the highest score at each position."""
        if is_lazy(self.scores) and self.kind == "labels":
            return shared(("highest", self.scores, self.mask), lambda: self.lazily("top"))
        return shared(("highest", self.scores), lambda: highest(materialized(self.scores)))

    def lazily(self, field: str) -> Tensor:
        """Return a field of `RowSummary`, for `LazyLogits` and labels. It is arbitrary where the mask is off."""
        return summary_of(cast(LazyLogits, self.scores), field, self.targets, self.mask)

    def has_nan(self) -> Fault:
        """Return whether a score that counts is NaN. Of a row with one, that is the highest."""
        scores = self.scores
        if is_lazy(scores) and self.kind == "labels":
            return and_mask(self.lazily("is_nan"), self.mask).any()
        if self.kind != "binary" and scores.numel() > _MANY_SCORES:
            scores = scores.gather(-1, self.predicted().unsqueeze(-1))
        if is_readable(scores) and not math.isnan(scores.sum().tolist()):  # type: ignore[arg-type]
            return False
        return and_mask(scores.isnan() if self.kind == "binary" else scores.isnan().any(-1), self.mask).any()

    def labels(self) -> Tensor:
        """Return the targets as class numbers."""
        if self.kind == "binary":
            return (self.targets > 0.5).long()
        return self.targets if self.kind == "labels" else self.targets.argmax(-1)

    def one_hot(self) -> Tensor:
        """Return the targets in the shape and type of the scores."""
        if self.kind != "labels":
            return self.targets
        classes = torch.arange(self.scores.shape[-1], device=self.targets.device)
        return (self.targets.unsqueeze(-1) == classes).to(self.scores.dtype)


def _labels(
    targets: Tensor, mask: Tensor | None, axis: int | None, ignored: int
) -> tuple[Tensor, Tensor | None, float]:
    """Return class labels without their `axis` of size 1, their mask, and the highest if that settles their check.

    On the CPU the mask is None if they all count.
    """
    labels = targets if axis is None else targets.squeeze(axis)
    labels = labels if labels.dtype is torch.int64 else labels.long()
    if mask is None and is_readable(labels):
        if labels.ndim == 1 and 0 < labels.shape[0] <= 512:  # then a list is the quickest to search
            if ignored not in (found := set(labels.tolist())):
                return labels, None, math.inf if min(found) < 0 or targets.is_floating_point() else max(found)
        elif ignored not in labels.numpy():
            return labels, None, math.inf
    return labels, and_mask(labels != ignored, mask), math.inf


@dataclass
class OutputFormat(Pickled):
    """How one loss or metric reads its output. An option that is None is unset, and `inherit` may fill it in.

    `has_classes` means that integer targets are labels, among which `PADDING` is ignored by default. `warns` is off
    where another loss or metric of the same output already gives the warnings.
    """

    config_path: str
    from_logits: bool | None = None
    ignore_index: int | None = None
    class_dim: int | None = None
    multilabel: bool | None = None
    has_classes: bool = False
    warns: bool = True
    shift: int | None = None
    # The kind of targets once a batch has had several classes. A later one with a single class, as the last batch
    # of in-batch negatives may be, is then not binary.
    multiclass: Kind | None = field(default=None, compare=False)
    _shapes: tuple[torch.Size, torch.Size] | None = field(default=None, init=False, repr=False, compare=False)
    _layout: tuple[Kind, int | None] = field(default=("binary", None), init=False, repr=False, compare=False)
    _checked: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    def configure(self, options: Mapping[str, Any]) -> None:
        """Check and set those of `OPTIONS` that the user gave."""
        for key, read in OPTIONS.items():
            if options.get(key) is not None:
                setattr(self, key, read(options[key], f"{self.config_path}.{key}"))

    def inherit(self, other: OutputFormat) -> None:
        """Fill in the unset options from another format of the same output."""
        if self.from_logits is None and other.from_logits and other.has_classes:
            self.warns = False
        for key in OPTIONS:
            if getattr(self, key) is None:
                setattr(self, key, getattr(other, key))
        self.has_classes |= other.has_classes
        self.multiclass = self.multiclass or other.multiclass

    def clone(self) -> OutputFormat:
        """Return a format with the same options, which knows nothing of the batches so far."""
        return replace(self, multiclass=None)

    def error(self, message: str) -> ValueError:
        """Return an error that starts with the config path of the loss or metric."""
        return ValueError(f"{self.config_path}: {message}")

    @property
    def ignored(self) -> int:
        """The class label whose positions don't count."""
        return PADDING if self.ignore_index is None else self.ignore_index

    def mask_ignored(self, targets: Tensor, mask: Tensor | None) -> Tensor | None:
        """Return `mask` without the positions that hold the ignored label."""
        if self.ignore_index is None and (not self.has_classes or targets.is_floating_point()):
            return mask
        comparable = targets if targets.is_floating_point() else targets.long()  # -100 would wrap around in uint8
        return and_mask(comparable != self.ignored, mask)

    def layout(self, outputs: Tensor, targets: Tensor) -> tuple[Kind, int | None]:
        """Return the kind of targets and the class axis. The first batch above rank 2 fixes the axis for good."""
        if torch.compiler.is_compiling():  # whatever it noted would make the next batch compile again
            return find_classes(outputs.shape, targets.shape, self.class_dim, self.config_path)
        if (outputs.shape, targets.shape) != self._shapes:
            class_dim = -1 if self.class_dim is None and is_lazy(outputs) else self.class_dim
            kind, dim = find_classes(outputs.shape, targets.shape, class_dim, self.config_path)
            if kind != "binary":
                self.multiclass = kind
            elif dim is not None and self.multiclass == ("rows" if targets.is_floating_point() else "labels"):
                kind = self.multiclass if outputs.shape == targets.shape else "labels"
            self._layout, self._shapes = (kind, dim), (outputs.shape, targets.shape)
            if outputs.ndim > 2 and self.class_dim is None:
                self.class_dim = -1 if dim == outputs.ndim - 1 else dim
        return self._layout

    def require_classes(self, outputs: Tensor, targets: Tensor, name: str, alternative: str) -> None:
        """Raise if the outputs are binary scores, for a loss or metric called `name` that needs a class axis."""
        if self.layout(outputs, targets)[0] == "binary":
            raise self.error(
                f"{name} takes a score for each class, but outputs of shape {tuple(outputs.shape)} have one for each "
                f"target. Use {alternative}."
            )

    def classify(self, outputs: Tensor, targets: Tensor, mask: Tensor | None, *, any_scale: bool = False) -> ClassBatch:
        """Arrange a batch by its shapes. `any_scale` skips the check for logits or probabilities."""
        kind, dim = self.layout(outputs, targets)
        if dim is None or kind == "binary":
            return self._binary(outputs if dim is None else outputs.squeeze(dim), targets, mask)
        scores = outputs
        if dim != outputs.ndim - 1:
            scores = shared_view(outputs, ("classes last", dim), lambda: outputs.movedim(dim, -1))
        if kind == "labels":
            given = targets, mask, None if targets.ndim < outputs.ndim else dim, self.ignored
            labels, mask, most = shared((kind, *given), lambda: _labels(*given))
            batch = ClassBatch(kind, scores, labels, mask, dim)
            if most < scores.size(-1) and self.from_logits and kind in self._checked:
                return batch
        else:
            targets = targets.movedim(dim, -1).to(scores.dtype)
            batch = ClassBatch(kind, scores, targets, self._mask_ignored_rows(targets, mask), dim)
        return self._check(batch, targets, any_scale=any_scale)

    def _mask_ignored_rows(self, rows: Tensor, mask: Tensor | None) -> Tensor | None:
        if self.ignore_index is None:
            return None if mask is None else broadcast_to(mask, rows.shape[:-1])
        if 0 <= self.ignore_index < rows.shape[-1]:
            return and_mask(rows.argmax(-1) != self.ignore_index, mask)
        return and_mask((rows != self.ignore_index).all(-1), mask)

    def binary(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        """Arrange a batch in which each score has a yes/no target of its own."""
        if not shapes_match(outputs, targets) and self.layout(outputs, targets)[0] != "binary":
            raise self.error(
                f"takes one target for each score, but the outputs have shape {tuple(outputs.shape)} and the targets "
                f"{tuple(targets.shape)}. For class labels use cross_entropy and accuracy."
            )
        return self._binary(outputs, targets, mask)

    def _binary(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> ClassBatch:
        scores = outputs if outputs.ndim else outputs[None]
        targets = targets.reshape(scores.shape)
        mask = self.mask_ignored(targets, None if mask is None else broadcast_to(mask, scores.shape))
        batch = ClassBatch("binary", scores, targets.to(scores.dtype), mask, None)
        return self._check(batch, targets, any_scale=False)

    def probabilities(self, batch: ClassBatch) -> Tensor:
        """Return the scores, after a sigmoid or softmax if they are logits."""
        if not self.from_logits:
            return batch.scores
        return batch.scores.sigmoid() if batch.kind == "binary" else batch.scores.softmax(-1)

    def _check(self, batch: ClassBatch, given: Tensor, *, any_scale: bool) -> ClassBatch:
        """Check the values, of which `given` has the targets as they came. Only a first batch may wait for that."""
        safe = batch.targets
        needs_look = not torch.compiler.is_compiling() and batch.kind not in self._checked
        if not needs_look:
            key = ("faulty", batch.kind, given, batch.mask, batch.scores.size(-1))
            fault, safe = shared(key, lambda: _check_later(batch, given))
            needs_look = fault is not False and is_found(fault, f"{self.config_path}: {_FAULTY_TARGETS[batch.kind]}")
            if not any_scale and not self.from_logits:
                counted = batch.mask if batch.mask is None or batch.kind == "binary" else batch.mask.unsqueeze(-1)
                other = is_outside(batch.scores, counted, -1e-6, 1 + 1e-6, allow_nan=True)
                needs_look |= is_found(other, f"{self.config_path}: takes probabilities, but got others. {_LOGITS_FIX}")
        if needs_look:
            targets = given.reshape(batch.targets.shape) if batch.kind == "labels" else batch.targets
            self._look_at(batch._replace(targets=targets), any_scale=any_scale)
        return batch._replace(targets=safe) if batch.kind == "labels" else batch

    def _look_at(self, batch: ClassBatch, *, any_scale: bool) -> None:
        """Raise for any fault, with the values that show it. This waits for the device."""
        targets = batch.counted(batch.targets)
        if not len(targets):
            return  # every position is masked, so the next batch is checked instead
        check_targets(batch.kind, targets, batch.scores.shape[-1], self.config_path)
        if not any_scale and not self.from_logits:
            check_probabilities(batch.counted(batch.scores.detach()), self.config_path)
        may_warn = not any_scale and self.from_logits and self.warns and self._checked <= {"binary"}
        is_at_hand = not is_sharded(batch.scores) and not is_lazy(batch.scores)
        if may_warn and batch.kind != "binary" and is_at_hand and batch.has_distributions():
            warn_of_softmax(self.config_path)
        self._checked.add(batch.kind)

    def drop_masked(self, outputs: Tensor, targets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions that count, flattened, for code that takes no mask. This waits for the device."""
        has_labels = self.has_classes or not targets.is_floating_point()
        if has_labels and outputs.shape != targets.shape and outputs.ndim > 2:
            dim = self.layout(outputs, targets)[1]
            outputs = outputs if dim is None else outputs.movedim(dim, -1)
            targets = targets.reshape(outputs.shape[:-1])
        mask = broadcast_to(mask, targets.shape)
        while mask.ndim > 1 and mask.shape[-1] == 1:
            mask = mask.squeeze(-1)
        mask = mask.expand(targets.shape[: max(mask.ndim, 1)])
        return outputs[mask], targets[mask]


# Loose enough for rows that were computed in bfloat16.
TOLERANCE = 0.02
_LOGITS_FIX = "If they are logits, set from_logits to true; or end the model with a sigmoid or softmax."
_LEAVE_OUT = "Name a label to leave out in ignore_index, or give a mask."
_FAULTY_TARGETS = {
    "binary": f"a recent batch had targets that are NaN or not from 0 to 1. {_LEAVE_OUT}",
    "labels": f"a recent batch had labels that are not the number of a class. {_LEAVE_OUT}",
    "rows": "takes one-hot targets, but in a recent batch some rows don't sum to 1. Mask them, or set `multilabel`.",
}


def _check_later(batch: ClassBatch, given: Tensor) -> tuple[Fault, Tensor]:
    """Return whether `check_targets` would raise, without a wait for the device, and targets that no kernel refuses.

    A kernel's assertion would come before our error, and say less.
    """
    _, scores, targets, mask, _ = batch
    if batch.kind == "binary":
        return is_outside(targets, mask, 0, 1), targets
    if batch.kind == "rows":
        return and_mask(invalid_distributions(targets) | targets.isnan().any(-1), mask).any(), targets
    if is_readable(targets):
        fault, safe = is_outside(targets, mask, 0, scores.size(-1) - 1), targets
    else:
        safe = targets.clamp(0, scores.size(-1) - 1)
        safe = safe if mask is None else safe.where(mask, targets)
        fault = (safe != targets).any()
    if given.is_floating_point():
        fault = and_mask(given.reshape(targets.shape) != targets, mask).any() | fault
    return fault, safe


def _span(values: Tensor) -> str:
    return f"from {values.min().item():.3g} to {values.max().item():.3g}"


def invalid_distributions(rows: Tensor) -> Tensor:
    """Return True for each row that has a negative value or doesn't sum to 1."""
    return ((rows.sum(-1) - 1).abs() > TOLERANCE) | (rows < 0).any(-1)


def check_probabilities(scores: Tensor, config_path: str) -> None:
    """Raise if a score lies outside [0, 1]."""
    if ((scores < -1e-6) | (scores > 1 + 1e-6)).any():
        raise ValueError(f"{config_path}: takes probabilities, but the outputs run {_span(scores)}. {_LOGITS_FIX}")


def warn_of_softmax(config_path: str) -> None:
    """Warn that the logits look like the result of a softmax."""
    warn(
        f"{config_path}: takes logits, but each row of the outputs sums to 1, so softmax would be applied twice. "
        "Remove the model's softmax, or set from_logits to false."
    )


def check_targets(kind: str, targets: Tensor, classes: int, config_path: str) -> None:
    """Raise if the targets are not valid yes/no values, one-hot rows or labels, as `kind` requires."""
    if targets.isnan().any():
        raise nan_targets(config_path)
    if kind == "rows" and invalid_distributions(targets).any():
        raise not_one_hot(config_path)
    if kind == "binary" and ((targets < 0) | (targets > 1)).any():
        raise ValueError(
            f"{config_path}: one score for each target needs targets from 0 to 1, but they run {_span(targets)}. "
            "Give the model a column for each class, or name the label to leave out in ignore_index."
        )
    if kind == "labels" and targets.is_floating_point() and (targets != targets.round()).any():
        raise ValueError(f"{config_path}: the targets have the shape of class labels, but are not whole numbers.")
    if kind == "labels" and targets.is_floating_point() and classes - 1 > 2 / torch.finfo(targets.dtype).eps:
        raise ValueError(
            f"{config_path}: the labels are {targets.dtype}, which can't tell {classes} classes apart. "
            "Give them as integers, which no precision setting converts."
        )
    if kind == "labels" and (targets.min().item() < 0 or targets.max().item() >= classes):
        raise ValueError(
            f"{config_path}: the labels run {_span(targets)}, but the outputs have {classes} classes. "
            f"Number them from 0 to {classes - 1}, or name the label to leave out in ignore_index."
        )


def nan_targets(config_path: str) -> ValueError:
    """Return the error for missing targets that no mask leaves out."""
    return ValueError(f"{config_path}: some targets are NaN. Leave them out with `mask=~targets.isnan()`.")


def not_one_hot(config_path: str) -> ValueError:
    """Return the error for multi-label targets that were given where one-hot rows are needed."""
    return ValueError(
        f"{config_path}: takes one-hot targets, but some rows don't sum to 1. For multi-label targets use the loss "
        "bce_with_logits and the metric binary_accuracy; focal, dice, precision and the like take `multilabel: true`. "
        "Leave empty rows out with a mask."
    )
