"""The initializers by name. Each fills a tensor in torch's `(out, in, ...)` layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras.config import registry
from lightning_extras.config.values import choice, number

# The standard deviation of a unit normal that is cut at -2 and 2.
_CUT_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
_WINDOWS = ("hann", "hamming", "blackman", "bartlett", "cosine", "nuttall")


def constant(tensor: Tensor, value: float = 0.0) -> None:
    """Fill with `value`."""
    tensor.fill_(number(value, "value"))


def uniform(tensor: Tensor, minval: float = -0.05, maxval: float = 0.05) -> None:
    """Draw evenly between the bounds."""
    tensor.uniform_(minval, number(maxval, "maxval", minimum=number(minval, "minval")))


def normal(tensor: Tensor, mean: float = 0.0, stddev: float = 0.05) -> None:
    """Draw from a normal distribution."""
    tensor.normal_(number(mean, "mean"), number(stddev, "stddev", minimum=0))


def truncated_normal(tensor: Tensor, mean: float = 0.0, stddev: float = 0.05) -> None:
    """Draw from a normal distribution that is cut two `stddev` from its mean."""
    nn.init.trunc_normal_(tensor, a=-2, b=2).mul_(number(stddev, "stddev", minimum=0)).add_(number(mean, "mean"))


def variance_scaling(
    tensor: Tensor, scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
) -> None:
    """Draw with variance `scale / fan`. As in Keras, the distribution `normal` is the truncated one."""
    fan_in = fan_out = tensor.numel()
    if tensor.ndim > 1:
        fan_in, fan_out = fan_in // max(1, tensor.shape[0]), fan_out // max(1, tensor.shape[1])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    std = math.sqrt(number(scale, "scale", minimum=0) / max(1, fans[choice(mode, "mode", list(fans))]))
    distribution = choice(distribution, "distribution", ("truncated_normal", "normal", "untruncated_normal", "uniform"))
    if distribution == "uniform":
        uniform(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)
    elif distribution == "untruncated_normal":
        normal(tensor, 0, std)
    else:
        truncated_normal(tensor, 0, std / _CUT_STD)


class _Preset:
    """`variance_scaling` with its options fixed."""

    def __init__(self, scale: float, mode: str, distribution: str) -> None:
        self._options = (scale, mode, distribution)

    def __call__(self, tensor: Tensor) -> None:
        variance_scaling(tensor, *self._options)


def uses_keras_fans(factory: Callable[..., Any]) -> bool:
    """Return whether the initializer takes an embedding's rows for its inputs, as Keras does."""
    return factory is variance_scaling or isinstance(factory, _Preset)


def identity(tensor: Tensor, gain: float = 1.0) -> None:
    """Put `gain` on the diagonal of a matrix, and zero elsewhere."""
    nn.init.eye_(tensor).mul_(number(gain, "gain"))


def stft(
    tensor: Tensor,
    side: str = "real",
    window: str | Sequence[float] = "hann",
    scaling: str = "density",
    periodic: bool = False,
) -> None:
    """Make a `Conv1d` weight, `(frequencies, channels, frame)`, one side of a short-time Fourier transform.

    `window` and `scaling` may be "none".
    """
    if tensor.ndim != 3 or len(tensor) < 2:
        raise ValueError("stft fills the weight of a Conv1d with two or more filters. Choose one with `params`.")
    frequencies, _, frame = tensor.shape
    angles = -math.pi / (frequencies - 1) * torch.outer(*(torch.arange(n).double() for n in (frequencies, frame)))
    kernel = angles.cos() if choice(side, "side", ("real", "imag")) == "real" else angles.sin()
    scaling = choice(scaling, "scaling", ("density", "spectrum", "none"))
    if not isinstance(window, str):
        weights = torch.as_tensor(window, dtype=torch.float64)
    elif (name := choice(window, "window", (*_WINDOWS, "none"))) != "none":
        weights = getattr(torch.signal.windows, name)(frame, sym=not periodic, dtype=torch.float64)
    else:
        weights, scaling = torch.ones(frame), "none"
    if weights.shape != (frame,):
        raise ValueError(f"window: it has shape {tuple(weights.shape)}. Give {frame} values, one for each tap.")
    divisor = {"density": weights.norm(), "spectrum": weights.abs().sum(), "none": 1}[scaling]
    tensor.copy_((kernel * weights / divisor)[:, None])


_INITIALIZERS: dict[str, registry.Factory] = {
    "constant": constant,
    **dict.fromkeys(("uniform", "random_uniform"), uniform),
    **dict.fromkeys(("normal", "random_normal"), normal),
    "truncated_normal": truncated_normal,
    "variance_scaling": variance_scaling,
    **dict.fromkeys(("identity", "identity_initializer"), identity),
    **dict.fromkeys(("stft", "stft_initializer"), stft),
    **dict.fromkeys(("zeros", "zero"), nn.init.zeros_),
    **dict.fromkeys(("ones", "one"), nn.init.ones_),
    **dict.fromkeys(("orthogonal", "orthogonal_initializer"), nn.init.orthogonal_),
    **{f"glorot_{shape}": _Preset(1, "fan_avg", shape) for shape in ("normal", "uniform")},
    **{f"he_{shape}": _Preset(2, "fan_in", shape) for shape in ("normal", "uniform")},
    **{f"lecun_{shape}": _Preset(1, "fan_in", shape) for shape in ("normal", "uniform")},
    **{f"kaiming_{shape}": getattr(nn.init, f"kaiming_{shape}_") for shape in ("normal", "uniform")},
    **{f"xavier_{shape}": getattr(nn.init, f"xavier_{shape}_") for shape in ("normal", "uniform")},
}
registry.define("initializer", None, _INITIALIZERS)
