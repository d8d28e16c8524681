"""What an output and its targets mean: logits or not, where the classes are, which label is ignored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_extras.config.values import flag, integer
from lightning_extras.outputs import checks
from lightning_extras.outputs.shapes import Kind, broadcast_to, find_classes, is_column_of

EPSILON = 1e-7  # Keras' own
PADDING = -100  # the label that torch and Hugging Face ignore by default
OPTIONS: dict[str, Callable[[Any, str], Any]] = {
    "from_logits": flag,
    "ignore_index": integer,
    "class_dim": integer,
    "multilabel": flag,
}


class Classified(NamedTuple):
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
        return self.scores.shape if self.kind == "binary" else self.scores.shape[:-1]

    def fill_masked(self) -> Classified:
        """Put harmless values where the mask is off, so that a NaN or a stray label there reaches no gradient."""
        if self.mask is None:
            return self
        wide = self.mask if self.kind == "binary" else self.mask.unsqueeze(-1)
        target = self.targets.where(self.mask if self.kind == "labels" else wide, 0)
        return self._replace(scores=self.scores.where(wide, 0.5), targets=target)

    def selected(self) -> tuple[Tensor, Tensor]:
        """Return the scores and the truth of the positions that count, one after another. It waits for the device."""
        if self.mask is None:
            last = len(self.positions) - 1
            return self.scores.flatten(0, last), self.targets.flatten(0, last)
        mask = self.mask.expand(self.positions)
        return self.scores[mask], self.targets[mask]

    def labels(self) -> Tensor:
        if self.kind == "binary":
            return (self.targets > 0.5).long()
        return self.targets if self.kind == "labels" else self.targets.argmax(-1)

    def one_hot(self) -> Tensor:
        """Return the truth in the shape and type of the scores."""
        if self.kind != "labels":
            return self.targets
        classes = torch.arange(self.scores.shape[-1], device=self.targets.device)
        return (self.targets.unsqueeze(-1) == classes).to(self.scores.dtype)


@dataclass
class OutputFormat:
    """How one loss or metric reads its output. None stands for "not said", which `adopt` may fill in.

    `has_classes` says that whole-number targets are labels, among which `PADDING` is ignored by default. `warns` is off
    where another reader of the same output already gives the warnings.
    """

    config_path: str
    from_logits: bool | None = None
    ignore_index: int | None = None
    class_dim: int | None = None
    multilabel: bool | None = None
    has_classes: bool = False
    warns: bool = True
    _shapes: tuple[torch.Size, torch.Size] | None = field(default=None, init=False, repr=False)
    _layout: tuple[Kind, int | None] = field(default=("binary", None), init=False, repr=False)
    _checked: set[str] = field(default_factory=set, init=False, repr=False)

    def configure(self, options: Mapping[str, Any]) -> None:
        """Take the user's values of `OPTIONS`."""
        for key, read in OPTIONS.items():
            if options.get(key) is not None:
                setattr(self, key, read(options[key], f"{self.config_path}.{key}"))

    def inherit(self, other: OutputFormat) -> None:
        """Take from another reading of the same output what this one doesn't say."""
        if self.from_logits is None and other.from_logits and other.has_classes:
            self.warns = False
        for key in OPTIONS:
            if getattr(self, key) is None:
                setattr(self, key, getattr(other, key))
        self.has_classes |= other.has_classes

    def clone(self) -> OutputFormat:
        return replace(self)

    @property
    def ignored(self) -> int:
        return PADDING if self.ignore_index is None else self.ignore_index

    def mask_ignored(self, targets: Tensor, mask: Tensor | None) -> Tensor | None:
        """Return `mask` without the positions that hold the ignored label."""
        if self.ignore_index is None and (not self.has_classes or targets.is_floating_point()):
            return mask
        kept = (targets if targets.is_floating_point() else targets.long()) != self.ignored  # uint8 would wrap
        return kept if mask is None else kept & broadcast_to(mask, targets.shape, "mask")

    def layout(self, outputs: Tensor, targets: Tensor) -> tuple[Kind, int | None]:
        """Return the kind of targets and the class axis, which the first batch above rank 2 fixes for good."""
        if (outputs.shape, targets.shape) != self._shapes:
            self._layout = _, dim = find_classes(outputs.shape, targets.shape, self.class_dim, self.config_path)
            self._shapes = outputs.shape, targets.shape
            if outputs.ndim > 2 and self.class_dim is None:
                self.class_dim = -1 if dim == outputs.ndim - 1 else dim
        return self._layout

    def classify(
        self, outputs: Tensor, targets: Tensor, mask: Tensor | None, *, ranks_only: bool = False
    ) -> Classified:
        """Arrange a batch by its shapes. With `ranks_only`, only the order of a row's scores matters."""
        kind, dim = self.layout(outputs, targets)
        if dim is None or kind == "binary":
            return self.binary(outputs if dim is None else outputs.squeeze(dim), targets, mask, checked_shape=True)
        scores = outputs if dim == outputs.ndim - 1 else outputs.movedim(dim, -1)
        if mask is not None:
            mask = broadcast_to(mask, scores.shape[:-1], "mask")
        if kind == "labels":
            target = targets if targets.ndim < outputs.ndim else targets.squeeze(dim)
            kept = (labels := target if target.dtype is torch.int64 else target.long()) != self.ignored
            batch = Classified(kind, scores, labels, kept if mask is None else kept & mask, dim)
        else:
            target = targets.movedim(dim, -1).to(scores.dtype)
            if self.ignore_index is not None:
                is_class = 0 <= self.ignore_index < scores.shape[-1]
                kept = target.argmax(-1) != self.ignore_index if is_class else (target != self.ignore_index).all(-1)
                mask = kept if mask is None else kept & mask
            batch = Classified(kind, scores, target, mask, dim)
        if kind not in self._checked:
            self._check(batch._replace(targets=target), ranks_only=ranks_only)
        return batch

    def binary(
        self, outputs: Tensor, targets: Tensor, mask: Tensor | None, *, checked_shape: bool = False
    ) -> Classified:
        """Arrange a batch in which each score has a yes/no target of its own."""
        fits = checked_shape or outputs.shape == targets.shape or is_column_of(outputs.shape, targets.shape)
        if not fits and self.layout(outputs, targets)[0] != "binary":
            raise ValueError(
                f"{self.config_path}: takes one target for each score, but the outputs have shape "
                f"{tuple(outputs.shape)} and the targets {tuple(targets.shape)}. For class labels use cross_entropy and accuracy."
            )
        scores = outputs if outputs.ndim else outputs[None]
        targets = targets.reshape(scores.shape)
        mask = self.mask_ignored(targets, mask if mask is None else broadcast_to(mask, scores.shape, "mask"))
        batch = Classified("binary", scores, targets.to(scores.dtype), mask, None)
        if "binary" not in self._checked:
            self._check(batch, ranks_only=False)
        return batch

    def probabilities(self, batch: Classified) -> Tensor:
        if not self.from_logits:
            return batch.scores
        return batch.scores.sigmoid() if batch.kind == "binary" else batch.scores.softmax(-1)

    def _check(self, batch: Classified, *, ranks_only: bool) -> None:
        scores, target = batch.selected()
        if not len(target):
            return  # nothing counts here, so the next batch is the first
        if batch.kind == "binary":
            checks.check_binary_targets(target, self.config_path)
        elif batch.kind == "labels":
            checks.check_labels(target, scores.shape[-1], self.config_path)
        elif checks.invalid_distributions(target).any():
            raise checks.not_one_hot(self.config_path)
        if not ranks_only and not self.from_logits:
            checks.check_probabilities(scores.detach(), self.config_path)
        elif not ranks_only and batch.kind != "binary" and self.warns and self._checked <= {"binary"}:
            checks.check_logits(scores.detach(), self.config_path)
        self._checked.add(batch.kind)

    def select(self, outputs: Tensor, targets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positions that count, one after another, for code that takes no mask. It waits for the device."""
        if (
            outputs.shape != targets.shape
            and outputs.ndim > 2
            and (self.has_classes or not targets.is_floating_point())
        ):
            dim = self.layout(outputs, targets)[1]
            outputs = outputs if dim is None else outputs.movedim(dim, -1)
            targets = targets.reshape(outputs.shape[:-1])
        mask = broadcast_to(mask, targets.shape, "mask")
        while mask.ndim > 1 and mask.shape[-1] == 1:
            mask = mask.squeeze(-1)
        mask = mask.expand(targets.shape[: max(mask.ndim, 1)])
        return outputs[mask], targets[mask]
