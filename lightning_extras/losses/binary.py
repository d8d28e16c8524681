"""The losses of one score against one yes/no target."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_extras.config.values import flag, number
from lightning_extras.losses.base import Loss, UnreducedLoss, as_class_weights
from lightning_extras.outputs.format import EPSILON, ClassBatch, OutputFormat
from lightning_extras.outputs.shapes import TensorLike


def binary_costs(scores: Tensor, from_logits: bool | None) -> tuple[Tensor, Tensor]:
    """Return minus the log-probability of yes, and of no."""
    if from_logits:
        return -F.logsigmoid(scores), -F.logsigmoid(-scores)
    scores = scores.clamp(EPSILON, 1 - EPSILON)
    return -scores.log(), -(1 - scores).log()


def expected_cost(target: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Return the mean cost under a yes/no target. An answer that an infinite logit rules out costs nothing if wrong."""
    return target * yes.where(target != 0, 0) + (1 - target) * no.where(target != 1, 0)


def smoothed(target: Tensor, smoothing: float) -> Tensor:
    """Move yes/no targets towards one half."""
    return target * (1 - smoothing) + smoothing / 2 if smoothing else target


def read_smoothing(value: float) -> float:
    """Check the option `label_smoothing`."""
    return number(value, "label_smoothing", minimum=0, maximum=1)


class BinaryCrossentropy(Loss):
    """Cross-entropy of each score against a yes/no target. `weight` and `pos_weight` are torch's.

    A flat list of them runs along the class axis, where torch would take the last axis.
    """

    extra_options = (*Loss.extra_options, "from_logits", "class_dim")
    default_format = OutputFormat("loss", from_logits=False, multilabel=True, has_classes=True)
    averages_last_axis = True
    weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(self, label_smoothing: float = 0.0, weight: TensorLike = None, pos_weight: TensorLike = None) -> None:
        super().__init__()
        self.label_smoothing = read_smoothing(label_smoothing)
        self.register_buffer("weight", as_class_weights(weight, "weight"), persistent=False)
        self.register_buffer("pos_weight", as_class_weights(pos_weight, "pos_weight"), persistent=False)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.format.binary(outputs, targets, mask).fill_masked()
        target = smoothed(batch.targets, self.label_smoothing)
        if self.format.from_logits and self.pos_weight is None:
            values = F.binary_cross_entropy_with_logits(batch.scores, target, reduction="none")
        else:
            yes, no = binary_costs(batch.scores, self.format.from_logits)
            values = expected_cost(target, self._weighted(yes, self.pos_weight, "pos_weight"), no)
        return UnreducedLoss(self._weighted(values, self.weight, "weight"), batch.mask)

    def _weighted(self, values: Tensor, factors: Tensor | None, option: str) -> Tensor:
        if factors is None:
            return values
        if factors.ndim == 1 and len(factors) > 1 and values.ndim > 2:
            factors = factors.view(-1, *[1] * (values.ndim - 1 - self._class_axis(values.shape, len(factors), option)))
        sizes = zip(reversed(factors.shape), reversed(values.shape[1:]), strict=False)
        if factors.numel() > 1 and (factors.ndim >= values.ndim or any(a not in (1, b) for a, b in sizes)):
            raise ValueError(
                f"{self.format.config_path}.{option}: shape {tuple(factors.shape)} doesn't fit outputs of shape "
                f"{tuple(values.shape)}. Give one number for each column; to weight the positive class use pos_weight."
            )
        return values * (factors if factors.numel() > 1 else factors.reshape(())).to(values.dtype)

    def _class_axis(self, shape: torch.Size, classes: int, option: str) -> int:
        """Return `class_dim`. If that is unset, the first batch sets it to the one axis that has `classes` entries."""
        last = len(shape) - 1
        if self.format.class_dim is not None:
            return self.format.class_dim % len(shape)
        fitting = [axis for axis in range(1, len(shape)) if shape[axis] == classes]
        if not fitting:
            return last  # the caller reports the mismatch
        if len(fitting) > 1:
            raise ValueError(
                f"{self.format.config_path}.{option}: its {classes} numbers fit axis {' or '.join(map(str, fitting))} "
                f"of outputs of shape {tuple(shape)}. Add `options: {{class_dim: ...}}`."
            )
        if not torch.compiler.is_compiling():
            self.format.class_dim = -1 if fitting[-1] == last else fitting[-1]
        return fitting[-1]


class BinaryCrossentropyWithLogits(BinaryCrossentropy):
    """Binary cross-entropy that takes logits by default."""

    default_format = OutputFormat("loss", from_logits=True, multilabel=True, has_classes=True)


class BinaryFocal(Loss):
    """Binary cross-entropy times `(1 - p) ** gamma`, and with `apply_class_balancing` times `alpha` or `1 - alpha`."""

    extra_options = (*Loss.extra_options, "from_logits")
    default_format = BinaryCrossentropy.default_format
    averages_last_axis = True

    def __init__(
        self, apply_class_balancing: bool = False, alpha: float = 0.25, gamma: float = 2.0, label_smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.balanced = flag(apply_class_balancing, "apply_class_balancing")
        self.alpha, self.gamma = number(alpha, "alpha", minimum=0, maximum=1), number(gamma, "gamma", minimum=0)
        self.label_smoothing = read_smoothing(label_smoothing)

    def unreduced(self, outputs: Tensor, targets: Tensor, mask: Tensor | None) -> UnreducedLoss:
        batch = self.format.binary(outputs, targets, mask).fill_masked()
        alpha = self.alpha if self.balanced else None
        return UnreducedLoss(binary_focal(batch, self.format, alpha, self.gamma, self.label_smoothing), batch.mask)


def binary_focal(
    batch: ClassBatch, output_format: OutputFormat, alpha: float | None, gamma: float, smoothing: float
) -> Tensor:
    """Return the focal loss of each score. Without `alpha`, yes and no weigh the same."""
    target, probs = smoothed(batch.targets, smoothing), output_format.probabilities(batch)
    yes, no = binary_costs(batch.scores, output_format.from_logits)
    error = torch.lerp(probs, 1 - probs, target).clamp(min=EPSILON)
    values = error**gamma * expected_cost(target, yes, no)
    return values if alpha is None else values * (target * alpha + (1 - target) * (1 - alpha))
