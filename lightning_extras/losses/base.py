"""The base class of all losses, which applies sample weights, masks and the reduction."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.devices import widest_float
from lightning_extras._utils.ranks import full_tensor
from lightning_extras.config.errors import shown
from lightning_extras.config.values import choice, number
from lightning_extras.outputs.format import OutputFormat
from lightning_extras.outputs.lazy import LazyLogits, is_lazy, materialized
from lightning_extras.outputs.shapes import TensorLike, as_mask, as_weight, broadcast_to, expand_mask, upcast
from lightning_extras.outputs.shift import shifted
from lightning_extras.outputs.structure import OutputBatch
from lightning_extras.outputs.sums import Count, Sums, to_result_dtype

REDUCTIONS = ("mean", "sum_over_batch_size", "mean_with_sample_weight", "sum", "none")


class UnreducedLoss(NamedTuple):
    """The loss of each position. `counts` is what each adds to the denominator, where that isn't 1."""

    values: Tensor
    mask: Tensor | None
    counts: Tensor | None = None


class LossResult(NamedTuple):
    """A batch's loss, and what the batch adds to the numerator and the denominator of the epoch's loss.

    A `numerator` of None is `value * size`, which the running sums on the CPU multiply far faster than torch.
    """

    value: Tensor
    numerator: Tensor | None
    size: Count

    @property
    def total(self) -> Tensor:
        """The numerator."""
        return self.value.detach() * self.size if self.numerator is None else self.numerator


def safe_mean(total: Tensor, count: Count) -> LossResult:
    """Divide `total` by `count`. A batch in which nothing counts has the loss 0, with zero gradients."""
    if not isinstance(count, Tensor):
        return LossResult(total / (count or 1), total, count)
    divisor = count.where(count != 0, 1.0) if count.is_floating_point() else count.clamp_min(1)
    return LossResult(total / divisor, total, count.detach() if count.requires_grad else count)


def apply_weights(unreduced: UnreducedLoss, weight: Tensor | None, *, by_weight: bool) -> Sums:
    """Return the weighted and masked values, and their count. With `by_weight`, the count is the sum of the weights."""
    values, mask, counts = unreduced
    if weight is not None:
        weight = broadcast_to(weight, values.shape, "sample_weight")
        values = values * weight
        counts = weight if counts is None else weight * counts
        if not by_weight:
            counts = None
    if mask is not None:
        mask = broadcast_to(mask, values.shape)
        values = values.where(mask, 0)
        counts = mask if counts is None else counts.where(mask, 0)
    return values, values.numel() if counts is None else counts.expand(values.shape).sum()


def as_class_weights(value: Any, config_path: str) -> Tensor | None:
    """Return class weights as a tensor, on the CPU even while the model is built on the meta device."""
    if isinstance(value, list | tuple):
        value = [item if isinstance(item, list | tuple) else number(item, config_path, minimum=0) for item in value]
    elif isinstance(value, str | Mapping):
        raise ValueError(
            f"{config_path}: {shown(value)} is not a list of numbers. Write one for each class, like [1, 2.5]."
        )
    if value is None or isinstance(value, Tensor):
        return value
    return to_result_dtype(torch.tensor(value, dtype=torch.float64, device="cpu"))


class Loss(Pickled, nn.Module):
    """A loss, called as `loss(outputs, targets, sample_weight=None, *, mask=None)`.

    A subclass implements `unreduced`, or `reduced` if it is not a mean over positions. The arguments of its constructor
    are its options.
    """

    # The options that it takes beside those of its constructor.
    extra_options: ClassVar[tuple[str, ...]] = ("scale", "reduction", "ignore_index", "shift")
    default_format = OutputFormat("loss")
    # Keras averages the last axis of an element-wise loss before any reduction. That matters for "sum" and "none".
    averages_last_axis = False
    pads_labels = False  # whether `shift` fills up the labels, and leaves the outputs whole
    whole = False  # whether it takes the outputs and targets untouched, even if they are nests
    can_compile = True  # whether `torch.compile` can trace it, with no look at the values
    spans_batch = False  # whether it looks across the samples of a batch, and so has no mean over several batches
    is_metric = False
    _needs_cpu = False  # set once the device has turned out to lack a kernel

    def __init__(self) -> None:
        super().__init__()
        self.name, self.scale, self.reduction = "loss", 1.0, "mean"
        self.format = self.default_format.clone()
        self._device: torch.device | None = None
        self._copies: dict[str, Loss] = {}  # by the name of their output

    def configure(self, options: Mapping[str, Any]) -> None:
        """Check and set those of `extra_options` that the user gave."""
        self.scale = number(options.get("scale", self.scale), f"{self.format.config_path}.scale")
        if "reduction" in options:
            self.reduction = choice(options["reduction"], f"{self.format.config_path}.reduction", REDUCTIONS)
        self.format.configure(options)

    def clone(self) -> Loss:
        """Return the same loss for another output. It shares the parameters, but has a format of its own."""
        cloned = copy.copy(self)
        cloned.format, cloned._copies = self.format.clone(), {}  # noqa: SLF001
        return cloned

    def copy_for(self, output: str, config_path: str) -> Loss:
        """Return the clone for one output. All stages get the same one, so the checks of a first batch run once."""
        if output not in self._copies:
            self._copies[output] = self.clone()
        self._copies[output].format.config_path = config_path
        return self._copies[output]

    def terms(self) -> list[tuple[str, float, Loss]]:
        """Return the label, factor and loss of each term that it adds up, before its own `scale`."""
        return [("", 1.0, self)]

    def forward(
        self, outputs: Tensor, targets: Tensor, sample_weight: TensorLike = None, *, mask: TensorLike = None
    ) -> Tensor:
        """Return the batch's loss."""
        value = self.evaluate(outputs, targets, sample_weight, mask).value
        return value if self.scale == 1 else value * self.scale

    def evaluate(self, outputs: Tensor, targets: Tensor, weight: TensorLike, mask: TensorLike) -> LossResult:
        """Return the loss before `scale`, with its numerator and denominator."""
        if type(outputs) is not Tensor or type(targets) is not Tensor:
            outputs, targets = self._as_tensors(outputs, targets, weight)
        if self.format.shift:
            batch = OutputBatch(outputs, targets, weight, mask)
            outputs, targets, weight, mask = shifted(batch, self.format, pad_labels=self.pads_labels)
        if not self._needs_cpu:
            try:
                return self._evaluate_on_device(outputs, targets, weight, mask)
            except NotImplementedError:  # MPS has no kernel for some of torch's losses
                if outputs.is_cpu or self._owns_parameters():
                    raise
                self._needs_cpu = True
        result = self._evaluate_on_device(outputs.cpu(), targets.cpu(), weight, mask)
        size = result.size.to(outputs.device) if isinstance(result.size, Tensor) else result.size
        return LossResult(result.value.to(outputs.device), result.total.to(outputs.device), size)

    def _as_tensors(self, outputs: Any, targets: Any, weight: TensorLike) -> tuple[Tensor, Tensor]:
        """Make lazy or sharded outputs whole, unless the loss takes them as they are."""
        if not all(isinstance(one, Tensor | LazyLogits) for one in (outputs, targets)):
            found = f"a {type(outputs).__name__} and a {type(targets).__name__}"
            raise self.format.error(f"takes two tensors, not {found}. For several outputs use lx.LossesContainer.")
        targets = materialized(targets)
        if is_lazy(outputs) and self.takes_lazy(outputs, targets):
            return outputs, targets
        outputs = materialized(outputs)
        is_kept = type(outputs) is Tensor or self.takes_sharded(outputs, targets, weight)
        return outputs if is_kept else full_tensor(outputs), targets

    def takes_lazy(self, outputs: Tensor, targets: Tensor) -> bool:
        """Return whether `LazyLogits` may stay so."""
        return False

    def takes_sharded(self, outputs: Tensor, targets: Tensor, weight: TensorLike) -> bool:
        """Return whether outputs that are sharded over the ranks may stay so. Otherwise they are gathered."""
        return False

    def _evaluate_on_device(self, outputs: Tensor, targets: Tensor, weight: TensorLike, mask: TensorLike) -> LossResult:
        if not torch.compiler.is_compiling() and outputs.device != self._device:
            self.move_to(outputs.device)
        return self.reduced(self.cast_outputs(outputs), targets, as_weight(weight, outputs), as_mask(mask, outputs))

    @property
    def has_run(self) -> bool:
        """Whether it has had a batch outside of a compiled graph, and so has checked that batch's values."""
        return self._device is not None

    def move_to(self, device: torch.device) -> None:
        """Follow the outputs to their device."""
        with torch.inference_mode(False):  # or a later fit could not use the moved buffers
            if widest_float(device) is torch.float32 and not self._owns_parameters():
                self.float()  # class weights from NumPy are float64
            self.to(device)
        self._device = device

    def _owns_parameters(self) -> bool:
        return next(self.parameters(), None) is not None

    def cast_outputs(self, outputs: Tensor) -> Tensor:
        """Return the outputs in the type that the loss is computed in."""
        return upcast(outputs)

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        """Return the loss of the whole batch."""
        return self.reduce(self.unreduced(outputs, targets, mask), weight)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        """Return the loss of each position."""
        raise NotImplementedError

    def reduce(self, unreduced: UnreducedLoss, weight: Tensor | None) -> LossResult:
        """Apply the sample weights, the mask and the reduction."""
        values, count = apply_weights(unreduced, weight, by_weight=self.reduction == "mean_with_sample_weight")
        if self.reduction not in ("sum", "none", "batchmean"):
            return safe_mean(values.sum(), count)
        if self.reduction == "batchmean":
            if unreduced.mask is None:
                return safe_mean(values.sum(), len(values))
            mask_by_sample = expand_mask(unreduced.mask, values.shape).reshape(len(values), -1)
            return safe_mean(values.sum(), mask_by_sample.any(1).sum())
        if self.averages_last_axis and values.ndim > 1:
            values = values.mean(-1)
        total = values.sum()
        return LossResult(total if self.reduction == "sum" else values, total, len(values))

    def extra_repr(self) -> str:
        return self.name if self.scale == 1 else f"{self.name}, scale={self.scale:g}"
