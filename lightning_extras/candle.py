"""The functions of CANDLE's `pytorch_utils`, so that its users change one import."""

import os
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras.config.registry import lookup
from lightning_extras.config.values import integer
from lightning_extras.layers.activations import build_activation
from lightning_extras.layers.initialize import Target, initialize
from lightning_extras.losses.build import build_loss
from lightning_extras.optim.build import build_optimizer

__all__ = [
    "KERAS_DEFAULTS",
    "build_pytorch_activation",
    "build_pytorch_optimizer",
    "get_pytorch_function",
    "pytorch_initialize",
    "pytorch_mse",
    "pytorch_xent",
    "set_pytorch_seed",
    "set_pytorch_threads",
]

KERAS_DEFAULTS: dict[str, Any] = {
    "momentum_sgd": 0.0,
    "nesterov_sgd": False,
    "rho": 0.9,
    "epsilon": 1e-8,
    "beta_1": 0.9,
    "beta_2": 0.999,
    "minval_uniform": -0.05,
    "maxval_uniform": 0.05,
    "mean_normal": 0.0,
    "stddev_normal": 0.05,
}


def set_pytorch_seed(seed: int) -> None:
    """Seed torch's generators.

    Args:
        seed: A whole number.

    Example:
        >>> from lightning_extras import candle
        >>> candle.set_pytorch_seed(2017)
    """
    torch.manual_seed(integer(seed, "set_pytorch_seed: seed"))


def set_pytorch_threads(n: int | None = None) -> None:
    """Set torch's number of threads.

    Args:
        n: The number. Without one, it is the variable `NUM_INTRA_THREADS`, if that is set.

    Example:
        >>> from lightning_extras import candle
        >>> candle.set_pytorch_threads(1)
    """
    if n is not None:
        torch.set_num_threads(integer(n, "set_pytorch_threads: n", minimum=1))
    elif value := os.environ.get("NUM_INTRA_THREADS"):
        torch.set_num_threads(integer(value, "NUM_INTRA_THREADS", minimum=1))


def get_pytorch_function(name: str) -> nn.Module:
    """Return a loss, called as `loss(outputs, targets)`.

    Args:
        name: One of `lx.names("loss")`.

    Example:
        >>> import torch
        >>> from lightning_extras import candle
        >>> candle.get_pytorch_function("mae")(torch.ones(2), torch.zeros(2))
        tensor(1.)
    """
    return build_loss(name)


def build_pytorch_activation(activation: str) -> nn.Module:
    """Return an activation.

    Args:
        activation: One of `lx.names("activation")`.

    Example:
        >>> from lightning_extras import candle
        >>> candle.build_pytorch_activation("relu")
        ReLU()
    """
    return build_activation(activation)


def build_pytorch_optimizer(
    model: nn.Module,
    optimizer: str,
    lr: float | None,
    kerasDefaults: Mapping[str, Any] | None,
    trainable_only: bool = True,
) -> Optimizer:
    """Return an optimizer.

    Args:
        model: The module to train.
        optimizer: One of `lx.names("optimizer")`.
        lr: The rate, or None for torch's default.
        kerasDefaults: Values in place of those in `KERAS_DEFAULTS`, or None.
        trainable_only: Leave out frozen parameters.

    Example:
        >>> from torch import nn
        >>> from lightning_extras import candle
        >>> candle.build_pytorch_optimizer(nn.Linear(2, 1), "sgd", 0.1, {"momentum_sgd": 0.9}).defaults["momentum"]
        0.9
    """
    given = {**KERAS_DEFAULTS, **(kerasDefaults or {})}
    eps = {"eps": given["epsilon"]}
    adam = {"betas": (given["beta_1"], given["beta_2"]), **eps}
    options = {
        "sgd": {"momentum": given["momentum_sgd"], "nesterov": given["nesterov_sgd"]},
        "rmsprop": {"alpha": given["rho"], **eps},
        "adadelta": {"rho": given["rho"], **eps},
        "adagrad": eps,
        **dict.fromkeys(("adam", "adamw", "adamax", "nadam", "radam", "sparseadam"), adam),
    }.get(lookup("optimizer", optimizer, "optimizer")[0], {})
    return build_optimizer(model, optimizer, trainable_only=trainable_only, lr=lr, **options)


def pytorch_initialize(
    weights: Target,
    initializer: str,
    kerasDefaults: Mapping[str, Any] | None,
    seed: int | None = None,
    constant: float = 0.0,
) -> Target:
    """Initialize `weights` in place, and return them.

    Args:
        weights: A tensor or a module.
        initializer: One of `lx.names("initializer")`.
        kerasDefaults: Values in place of those in `KERAS_DEFAULTS`, or None.
        seed: Repeats the draw.
        constant: The value for the initializer `constant`.

    Example:
        >>> import torch
        >>> from lightning_extras import candle
        >>> candle.pytorch_initialize(torch.empty(2), "constant", None, constant=3)
        tensor([3., 3.])
    """
    given = {**KERAS_DEFAULTS, **(kerasDefaults or {})}
    uniform = {"minval": given["minval_uniform"], "maxval": given["maxval_uniform"]}
    normal = {"mean": given["mean_normal"], "stddev": given["stddev_normal"]}
    options = {
        "constant": {"value": constant},
        **dict.fromkeys(("uniform", "random_uniform"), uniform),
        **dict.fromkeys(("normal", "random_normal", "truncated_normal"), normal),
    }.get(lookup("initializer", initializer, "initializer")[0], {})
    return initialize(weights, initializer, seed=seed, **options)


def pytorch_xent(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return the cross-entropy. Note Keras' order of the arguments.

    Args:
        y_true: Class labels or one-hot rows.
        y_pred: Logits.

    Example:
        >>> import torch
        >>> from lightning_extras import candle
        >>> candle.pytorch_xent(torch.tensor([1]), torch.zeros(1, 2))
        tensor(0.6931)
    """
    return cast(Tensor, build_loss("cross_entropy")(y_pred, y_true))


def pytorch_mse(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return the mean squared error.

    Args:
        y_true: The targets.
        y_pred: The outputs.

    Example:
        >>> import torch
        >>> from lightning_extras import candle
        >>> candle.pytorch_mse(torch.zeros(2), torch.full((2,), 3.0))
        tensor(9.)
    """
    return cast(Tensor, build_loss("mse")(y_pred, y_true))
