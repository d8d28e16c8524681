"""Activations by name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras.config import registry
from lightning_extras.config.errors import shown
from lightning_extras.config.specs import check_options, describe, read_spec


class Exponential(nn.Module):
    """`exp(x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return x.exp()


class SparsePlus(nn.Module):
    """0 up to -1, `(x + 1) ** 2 / 4` up to 1, and `x` above."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x < 1, (x.clamp(-1, 1) + 1).square() / 4, x)


class SparseSigmoid(nn.Module):
    """`(x + 1) / 2`, kept between 0 and 1."""

    def forward(self, x: Tensor) -> Tensor:
        return ((x + 1) / 2).clamp(0, 1)


class Squareplus(nn.Module):
    """`(x + sqrt(x ** 2 + b)) / 2`."""

    def __init__(self, b: float = 4.0) -> None:
        super().__init__()
        self.b = b

    def forward(self, x: Tensor) -> Tensor:
        return (x + (x.square() + self.b).sqrt()) / 2


class Sparsemax(nn.Module):
    """The nearest probabilities to `x` along `dim`, many of which are exactly zero."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(self.dim, -1).to(torch.promote_types(x.dtype, torch.float32))
        ranks = torch.arange(1, rows.shape[-1] + 1, device=x.device)
        # The shift that makes the k largest sum to 1 rises with k for as long as the kth stays above it.
        shift = ((rows.sort(descending=True).values.cumsum(-1) - 1) / ranks).max(-1, keepdim=True).values
        return (rows - shift).relu().movedim(-1, self.dim).to(x.dtype)


class Function(nn.Module):
    """A plain function as a module."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _identity() -> nn.Module:
    return nn.Identity()  # the class itself would swallow any option


_TORCH_NAMES = (
    "celu elu gelu glu hard_shrink hard_sigmoid hard_swish hard_tanh leaky_relu log_sigmoid mish prelu relu relu6 "
    "rrelu selu sigmoid silu soft_shrink softmax2d softplus softsign tanh tanh_shrink threshold"
)
_CLASSES = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__}
_ACTIVATIONS = {
    **{name: _CLASSES[name.replace("_", "")] for name in _TORCH_NAMES.split()},
    # Without a `dim`, torch would run these over the batch of a 3-D input.
    "softmax": functools.partial(nn.Softmax, dim=-1),
    "log_softmax": functools.partial(nn.LogSoftmax, dim=-1),
    "softmin": functools.partial(nn.Softmin, dim=-1),
    **dict.fromkeys(("linear", "none", "identity"), _identity),
    "swish": nn.SiLU,
    "hard_silu": nn.Hardswish,
    "exponential": Exponential,
    "sparse_plus": SparsePlus,
    "sparse_sigmoid": SparseSigmoid,
    "sparsemax": Sparsemax,
    "squareplus": Squareplus,
}
registry.define("activation", nn.Module, _ACTIVATIONS)


def build_activation(spec: str | Mapping[str, Any] | Callable[..., Any] | None, **options: Any) -> nn.Module:
    """Return the activation that `spec` names, with torch's defaults. None, `linear` and `none` are the identity.

    Args:
        spec: A name from `lx.names("activation")`, a mapping with `name`, or a class, function or module.
        **options: Its options, over those in `spec`.

    Example:
        >>> import lightning_extras as lx
        >>> lx.build_activation("Leaky ReLU", negative_slope=0.2)
        LeakyReLU(negative_slope=0.2)
    """
    checked = read_spec("activation", "linear" if spec is None else spec, "activation", overrides=options)
    target = checked.target
    if isinstance(target, nn.Module):
        if checked.options:
            raise checked.error(f"the {describe(checked)} is built, so {shown(checked.options)} can't apply.")
        return target
    if checked.name is None and not isinstance(getattr(target, "func", target), type):
        check_options(checked, skip=1)
        return Function(functools.partial(target, **checked.options))
    check_options(checked)
    module = target(**checked.options)
    if not isinstance(module, nn.Module):
        raise checked.error(f"{describe(checked)} returned {shown(module)}. It must return an nn.Module.")
    return module
