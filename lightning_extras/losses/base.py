"""What all losses share: weights, masks, reductions, and a numerator and denominator to make epoch values from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lightning_extras.config.devices import widest_float
from lightning_extras.config.values import choice, number
from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.shapes import broadcast_to, upcast
from lightning_extras.outputs.sums import Count, to_result_dtype

REDUCTIONS = ("mean", "sum_over_batch_size", "mean_with_sample_weight", "sum", "none")


class UnreducedLoss(NamedTuple):
    """Unreduced losses. `counts` is what each adds to the denominator, where that isn't 1."""

    values: Tensor
    mask: Tensor | None
    counts: Tensor | None = None


class LossResult(NamedTuple):
    """A batch's loss, and what the batch adds to the numerator and the denominator of the epoch's."""

    value: Tensor
    total: Tensor
    size: Count


def ratio(total: Tensor, count: Count) -> LossResult:
    """Divide. A batch in which nothing counts has the loss 0, with zero gradients."""
    if not isinstance(count, Tensor):
        return LossResult(total / (count or 1), total, count)
    divisor = count.where(count != 0, 1.0) if count.is_floating_point() else count.clamp_min(1)
    return LossResult(total / divisor, total, count.detach() if count.requires_grad else count)


def weigh(unreduced: UnreducedLoss, weight: Tensor | None, *, by_weight: bool) -> tuple[Tensor, Count]:
    """Return the weighted and masked values, and their denominator: the sum of the weights, or the count."""
    values, mask, counts = unreduced
    if weight is not None:
        weight = broadcast_to(weight, values.shape, "sample_weight")
        values = values * weight
        counts = (weight if counts is None else weight * counts) if by_weight else None
    if mask is not None:
        mask = broadcast_to(mask, values.shape, "mask")
        values = values.where(mask, 0)
        counts = mask if counts is None else counts.where(mask, 0)
    return values, values.numel() if counts is None else counts.expand(values.shape).sum()


def as_weight(weight: Any, outputs: Tensor) -> Tensor | None:
    if weight is None:
        return None
    return torch.as_tensor(weight, dtype=torch.promote_types(outputs.dtype, torch.float32), device=outputs.device)


def as_mask(mask: Any, outputs: Tensor) -> Tensor | None:
    return None if mask is None else torch.as_tensor(mask, dtype=torch.bool, device=outputs.device)


def as_factors(value: Any, config_path: str) -> Tensor | None:
    """Return class weights as a tensor, on the CPU even while the model is built on the meta device."""
    if isinstance(value, list | tuple):
        value = [item if isinstance(item, list | tuple) else number(item, config_path, minimum=0) for item in value]
    elif isinstance(value, str | Mapping):
        raise ValueError(f"{config_path}: {value!r} is not a list of numbers. Write one for each class, like [1, 2.5].")
    if value is None or isinstance(value, Tensor):
        return value
    return to_result_dtype(torch.tensor(value, dtype=torch.float64, device="cpu"))


class Loss(nn.Module):
    """A loss, called as `loss(outputs, targets, sample_weight=None, *, mask=None)`.

    A subclass gives `unreduced`, or `reduced` if it is no mean over positions.
    """

    # The options that it takes beside those of its constructor.
    common: ClassVar[tuple[str, ...]] = ("scale", "reduction", "ignore_index")
    # Keras averages the last axis of an element-wise loss before any reduction; only "sum" and "none" can tell.
    averages_last_axis = False
    _needs_cpu = False  # set once the device has turned out to lack a kernel

    def __init__(self, **format_options: Any) -> None:
        super().__init__()
        self.name, self.scale, self.reduction = "loss", 1.0, "mean"
        self.format = OutputFormat("loss", **format_options)
        self._device: torch.device | None = None

    def configure(self, options: Mapping[str, Any]) -> None:
        """Take the user's values of the `common` options."""
        config_path = self.format.config_path
        self.scale = number(options.get("scale", self.scale), f"{config_path}.scale")
        if "reduction" in options:
            self.reduction = choice(options["reduction"], f"{config_path}.reduction", REDUCTIONS)
        self.format.configure(options)

    def clone(self) -> Loss:
        """Return the same loss for another output: it shares parameters, but learns its shapes anew."""
        cloned = copy.copy(self)
        cloned.format = self.format.clone()
        return cloned

    def terms(self) -> list[tuple[str, float, Loss]]:
        """Return the label, factor and loss of each term that it adds up, before its own `scale`."""
        return [("", 1.0, self)]

    def forward(self, outputs: Tensor, targets: Tensor, sample_weight: Any = None, *, mask: Any = None) -> Tensor:
        value = self.evaluate(outputs, targets, sample_weight, mask).value
        return value if self.scale == 1 else value * self.scale

    def evaluate(self, outputs: Tensor, targets: Tensor, sample_weight: Any, mask: Any) -> LossResult:
        """Return the loss before `scale`."""
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise ValueError(
                f"{self.format.config_path}: takes two tensors, not a {type(outputs).__name__} and a "
                f"{type(targets).__name__}. For several outputs use lx.LossesContainer."
            )
        if not self._needs_cpu:
            try:
                return self._evaluate_on_device(outputs, targets, sample_weight, mask)
            except NotImplementedError:  # MPS has no kernel for some of torch's losses
                if outputs.is_cpu or next(self.parameters(), None) is not None:
                    raise
                self._needs_cpu = True
        value, total, size = self._evaluate_on_device(outputs.cpu(), targets.cpu(), sample_weight, mask)
        size = size.to(outputs.device) if isinstance(size, Tensor) else size
        return LossResult(value.to(outputs.device), total.to(outputs.device), size)

    def _evaluate_on_device(self, outputs: Tensor, targets: Tensor, sample_weight: Any, mask: Any) -> LossResult:
        if outputs.device != self._device:
            with torch.inference_mode(False):  # or a later fit could not use the moved buffers
                if widest_float(outputs.device) is torch.float32 and next(self.parameters(), None) is None:
                    self.float()  # class weights from NumPy are float64
                self.to(outputs.device)
            self._device = outputs.device
        return self.reduced(self.widen(outputs), targets, as_weight(sample_weight, outputs), as_mask(mask, outputs))

    def widen(self, outputs: Tensor) -> Tensor:
        return upcast(outputs)

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        return self.reduce(self.unreduced(outputs, targets, mask), weight)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        raise NotImplementedError

    def reduce(self, unreduced: UnreducedLoss, weight: Tensor | None) -> LossResult:
        values, count = weigh(unreduced, weight, by_weight=self.reduction == "mean_with_sample_weight")
        if self.reduction not in ("sum", "none", "batchmean"):
            return ratio(values.sum(), count)
        if self.reduction == "batchmean":
            mask = (
                None
                if unreduced.mask is None
                else broadcast_to(unreduced.mask, values.shape, "mask").expand(values.shape)
            )
            return ratio(values.sum(), len(values) if mask is None else mask.reshape(len(values), -1).any(1).sum())
        if self.averages_last_axis and values.ndim > 1:
            values = values.mean(-1)
        total = values.sum()
        return LossResult(total if self.reduction == "sum" else values, total * len(values), len(values))

    def extra_repr(self) -> str:
        return self.name if self.scale == 1 else f"{self.name}, scale={self.scale:g}"
