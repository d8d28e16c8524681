"""Adapt losses from elsewhere to sample weights and masks: torch's, and any function or module of the user's."""

import copy
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras._utils import random_state
from lightning_extras._utils.devices import float32_by_default
from lightning_extras.config.specs import unwrapped
from lightning_extras.config.values import flag
from lightning_extras.losses.base import Loss, LossResult, UnreducedLoss
from lightning_extras.losses.classification import CategoricalCrossentropy, NegativeLogLikelihood
from lightning_extras.losses.distance import Elementwise
from lightning_extras.losses.terms import ExtraTerm, read_extras, read_term
from lightning_extras.outputs.checks import refuse_if
from lightning_extras.outputs.counting import count_samples, unknown_count
from lightning_extras.outputs.lazy import materialized
from lightning_extras.outputs.shapes import (
    TensorLike,
    as_mask,
    as_weight,
    broadcast_to,
    expand_mask,
    is_column_of,
    upcast,
)
from lightning_extras.outputs.structure import flatten


class Function(Loss):
    """Any `function(outputs, targets)` that returns the batch's mean, or a loss for each sample or position.

    Its `from_logits` and `class_dim` don't change the loss. The output's metrics inherit them. With `whole`, that goes
    for `ignore_index` and `shift` too.
    """

    extra_options = (*Loss.extra_options, "from_logits", "class_dim", "multilabel", "whole")
    can_compile = False

    def __init__(self, function: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.has_parameters = self._owns_parameters()
        self.gives_mean = False
        self.own_ignore_index = _ignore_index_of(function)  # the label that it leaves out by itself
        # torch's losses score each position by itself.
        self._may_need_shape = not str(getattr(unwrapped(function), "__module__", "")).startswith("torch.")

    def configure(self, options: Mapping[str, Any]) -> None:
        super().configure(options)
        if "whole" in options:
            self.whole, self._may_need_shape = flag(options["whole"], f"{self.format.config_path}.whole"), False

    def evaluate(self, outputs: Any, targets: Any, weight: TensorLike, mask: TensorLike) -> LossResult:
        if not self.whole:
            return super().evaluate(outputs, targets, weight, mask)
        result = self.evaluate_whole(outputs, targets, weight, mask)
        if not isinstance(result, list):
            return result
        total = sum((term.value for term in result), torch.zeros((), device=self._device))
        return LossResult(total, total, 1)

    def evaluate_whole(
        self, outputs: Any, targets: Any, weight: TensorLike, mask: TensorLike
    ) -> LossResult | list[ExtraTerm]:
        """Call a `whole` function. Return its one loss, or its named terms, of which there are none after a None."""
        outputs, targets = materialized(outputs), materialized(targets)
        leaves: list[Any] = []
        flatten(outputs, leaves)
        device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
        if device is not None and device != self._device:
            self.move_to(device)
        result = self.function(outputs, targets)
        if result is None:
            return []
        if isinstance(result, Mapping):
            self._refuse_for_one_number(weight, mask)
            return read_extras({str(name): term for name, term in result.items()}, device, self.format.config_path)
        if isinstance(result, tuple) and len(result) == 2 and not hasattr(result, "_fields"):
            self._refuse_for_one_number(weight, mask)
            _, values, _, count, _ = read_term(self.name, result, device, self.format.config_path)
        elif (values := self._as_tensor(result, outputs)).ndim:
            return self.reduce(UnreducedLoss(values, as_mask(mask, values)), as_weight(weight, values))
        else:
            self._refuse_for_one_number(weight, mask)
            count = count_samples(targets, outputs)
        if count is None:
            raise unknown_count(self.format.config_path)
        return LossResult(values, values * count, count)

    def cast_outputs(self, outputs: Tensor) -> Tensor:
        return outputs if self.has_parameters or not outputs.is_floating_point() else upcast(outputs)

    def reduced(self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None) -> LossResult:
        if is_column_of(outputs.shape, targets.shape):
            targets = targets.reshape(outputs.shape)
        given_mask, mask = mask, self.format.mask_ignored(targets, mask)
        needs_float_targets = type(self.function) is nn.MultiLabelSoftMarginLoss
        if needs_float_targets or outputs.is_floating_point() == targets.is_floating_point():
            targets = targets.to(outputs.dtype)
        may_be_rows = targets.is_floating_point() and outputs.shape == targets.shape  # which no label can mark
        if self.own_ignore_index is not None and (given_mask is None or not may_be_rows):
            if given_mask is not None:
                outputs = self._fill_masked_outputs(outputs, targets, given_mask)
            return self._with_own_ignore_index(outputs, targets, weight, mask)
        if self.gives_mean:
            return self._mean(outputs, targets, weight, mask)
        values = self._call(*self._fill_masked(outputs, targets, mask))
        if values.ndim == 0:
            self.gives_mean = True
            return self._mean(outputs, targets, weight, mask, values if mask is None else None)
        self._check_shape(values, outputs)
        if mask is not None and (parts := _parts_of_values(mask, targets, values)) is not None:
            mask = parts.all(-1)  # a value counts only if all of its targets do
            if self._may_need_shape:
                problem = "gives one value for several targets, of which only some count"
                refuse_if((mask != parts.any(-1)).any(), self._ask_for_whole(problem))
        return self.reduce(UnreducedLoss(values, mask), weight)

    def _with_own_ignore_index(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None
    ) -> LossResult:
        """Give the function the whole batch, with its own ignored label wherever a position doesn't count."""
        assert self.own_ignore_index is not None
        if not targets.is_floating_point() and not 0 <= self.own_ignore_index < 128:
            targets = targets.long()  # a narrower type may not hold the label
        if mask is not None:
            targets = targets.where(broadcast_to(mask, targets.shape), self.own_ignore_index)
        mask = targets != self.own_ignore_index
        count = mask.sum()
        # Where nothing counts, the function may divide 0 by 0. That must reach neither the loss nor a gradient.
        if outputs.requires_grad and (not count.is_cpu or count == 0):
            outputs = outputs.where(count > 0, outputs.detach())
        values = self._call(outputs, targets)
        if values.ndim == 0:
            self._refuse_for_one_number(weight, None)
            values = values.where(count > 0, 0)
            return LossResult(values, values * count, count)
        self._check_shape(values, outputs)
        parts = _parts_of_values(mask, targets, values)
        return self.reduce(UnreducedLoss(values, mask if parts is None else parts.any(-1)), weight)

    def _fill_masked_outputs(self, outputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """Put a harmless value where the mask is off, so that a NaN there reaches no gradient."""
        if not outputs.is_floating_point():
            return outputs
        if mask.ndim > 1 and outputs.ndim > targets.ndim:
            mask = expand_mask(mask, targets.shape).unsqueeze(self.format.layout(outputs, targets)[1] or -1)
        return outputs.where(broadcast_to(mask, outputs.shape), 0.5)

    def _fill_masked(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if mask is None:
            return outputs, targets
        mask = broadcast_to(mask, targets.shape)
        if outputs.shape == targets.shape and outputs.is_floating_point():
            outputs = outputs.where(mask, 0.5)
        return outputs, targets.masked_fill(~mask, 0)

    def _mean(
        self, outputs: Tensor, targets: Tensor, weight: Tensor | None, mask: Tensor | None, value: Tensor | None = None
    ) -> LossResult:
        """Handle a function that returns one number. `value` is that number, if it is known already."""
        self._refuse_for_one_number(weight, None)
        count = targets.numel()  # not samples, so that batches with and without masked positions weigh alike
        if mask is not None:
            count = int(expand_mask(mask, targets.shape).sum())
            if count == 0:
                zero = outputs.ravel()[:0].sum()  # it is part of the graph, and never NaN
                return LossResult(zero, zero, 0)
            if count < targets.numel():
                if self._may_need_shape:
                    self._refuse_if_it_needs_shape(outputs, targets, mask)
                outputs, targets = self.format.drop_masked(outputs, targets, mask)
        value = self._call(outputs, targets) if value is None else value
        return LossResult(value, value * count, count)

    def _refuse_if_it_needs_shape(self, outputs: Tensor, targets: Tensor, mask: Tensor) -> None:
        """Raise if flattening a batch changes the function's value, even though no position is dropped."""
        filled = self._fill_masked(outputs.detach(), targets, mask)
        flat = self.format.drop_masked(*filled, torch.ones_like(mask))
        if flat[0].ndim == outputs.ndim:
            return
        message = self._ask_for_whole(
            f"returns one number, so it would get only the positions that count, but its value changes when outputs of "
            f"shape {tuple(outputs.shape)} are flattened"
        )
        values = []
        for arguments in (filled, flat):
            trial = copy.copy(self)
            if isinstance(self.function, nn.Module):  # it may keep statistics
                trial._modules = {"function": copy.deepcopy(self.function)}  # noqa: SLF001
            try:
                with torch.no_grad(), random_state.preserved(outputs.device):
                    values.append(trial._call(*arguments))  # noqa: SLF001
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                raise ValueError(message) from error
        if not values[0].allclose(values[1], rtol=1e-3, atol=1e-6, equal_nan=True):
            raise ValueError(message)
        self._may_need_shape = False

    def _ask_for_whole(self, problem: str) -> str:
        return (
            f"{self.format.config_path}: {self.name} {problem}. Set `whole: true` and leave the others out yourself, "
            "or give it an `ignore_index` attribute. With `whole: false` they are dropped all the same."
        )

    def _refuse_for_one_number(self, weight: TensorLike, mask: TensorLike) -> None:
        if weight is not None:
            wanted = "take sample weights"
        elif mask is not None:
            wanted = "take a mask together with `whole`"
        elif self.reduction in ("sum", "none"):
            wanted = f"have the reduction {self.reduction!r}"
        else:
            return
        raise self.format.error(
            f"{self.name} returns one number for the batch, so it can't {wanted}. "
            "Make it return one for each sample (reduction='none')."
        )

    def _check_shape(self, values: Tensor, outputs: Tensor) -> None:
        if values.shape[:1] != (outputs.shape[:1] or (1,)):
            raise self.format.error(
                f"{self.name} returned shape {tuple(values.shape)} for outputs of shape "
                f"{tuple(outputs.shape)}. Return one number, or one for each sample or position."
            )

    def _call(self, outputs: Any, targets: Any) -> Tensor:
        if self.has_parameters:  # its inputs keep their 16 bits
            result = self.function(outputs, targets)
        else:
            with float32_by_default():
                result = self.function(outputs, targets)
        return self._as_tensor(result, outputs)

    def _as_tensor(self, result: Any, outputs: Any) -> Tensor:
        if isinstance(self.function, nn.AdaptiveLogSoftmaxWithLoss):
            result = -result.output
        elif type(self.function) in (nn.MultiMarginLoss, nn.MultiLabelMarginLoss):  # their kernels pass over a NaN
            result = result.masked_fill(outputs.isnan().any(-1), torch.nan)
        if isinstance(result, numbers.Real):
            result = torch.tensor(float(result), dtype=torch.float32, device=getattr(outputs, "device", None))
        if not isinstance(result, Tensor):
            fix = "Return a tensor" + ("." if self.whole else ", or named terms with `whole: true`.")
            raise self.format.error(f"{self.name} returned a {type(result).__name__}. {fix}")
        return upcast(result)


def _ignore_index_of(function: Any) -> int | None:
    """Return the `ignore_index` that is an attribute of the function, or one of the keywords bound to it."""
    bound = function.keywords if isinstance(function, functools.partial) else {}
    index = bound.get("ignore_index", getattr(function, "ignore_index", None))
    return int(index) if isinstance(index, numbers.Integral) and not isinstance(index, bool) else None


def _parts_of_values(mask: Tensor, targets: Tensor, values: Tensor) -> Tensor | None:
    """Return the mask with each value's targets on the last axis, or None if no value has several."""
    return mask.flatten(values.ndim) if mask.shape == targets.shape and mask.ndim > values.ndim else None


def adapt(function: Any) -> Loss:
    """Return `function` as a `Loss`. A subclass of a torch loss may compute anything, so it is taken as it is."""
    kind = type(function)
    loss: Loss
    if kind is nn.CrossEntropyLoss or kind is nn.NLLLoss:
        loss_class = NegativeLogLikelihood if kind is nn.NLLLoss else CategoricalCrossentropy
        loss = loss_class(function.weight, getattr(function, "label_smoothing", 0.0))
        loss.format.class_dim, loss.reduction = 1, function.reduction
    elif kind in _WRAPPERS:
        unreduced = copy.deepcopy(function)
        unreduced.reduction = "none"
        loss = _WRAPPERS[kind](unreduced)
        loss.averages_last_axis, loss.reduction = False, function.reduction
    else:
        loss = Function(function)
    if isinstance(function, nn.BCELoss | nn.BCEWithLogitsLoss | nn.MultiLabelSoftMarginLoss):
        loss.format.configure({"from_logits": not isinstance(function, nn.BCELoss), "multilabel": True})
    elif isinstance(function, nn.CrossEntropyLoss | nn.NLLLoss):
        loss.format.configure({"from_logits": True, "multilabel": False, "ignore_index": function.ignore_index})
    return loss


class _TorchBinary(Elementwise):
    """`BCELoss` or `BCEWithLogitsLoss`, with the checks on values."""

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.format.binary(outputs, targets, mask).fill_masked()
        with torch.autocast(outputs.device.type, enabled=False):  # BCELoss refuses to run under CUDA's autocast
            return UnreducedLoss(self.formula(batch.scores, batch.targets), batch.mask)


# The class that wraps each of these torch losses, after its reduction is turned off.
_WRAPPERS: dict[type[nn.Module], Callable[[Any], Loss]] = {
    **dict.fromkeys([nn.L1Loss, nn.MSELoss, nn.SmoothL1Loss, nn.HuberLoss], Elementwise),
    **dict.fromkeys([nn.HingeEmbeddingLoss, nn.KLDivLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss], Elementwise),
    **dict.fromkeys([nn.BCELoss, nn.BCEWithLogitsLoss], _TorchBinary),
    **dict.fromkeys([nn.MultiLabelMarginLoss, nn.MultiLabelSoftMarginLoss, nn.MultiMarginLoss], Function),
}
TORCH_LOSSES = [*_WRAPPERS, nn.CrossEntropyLoss, nn.NLLLoss, nn.AdaptiveLogSoftmaxWithLoss]
if hasattr(nn, "LinearCrossEntropyLoss"):  # older releases of torch lack it
    TORCH_LOSSES.append(nn.LinearCrossEntropyLoss)
