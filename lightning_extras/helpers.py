"""Small helpers for labels, splits and single predictions."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_extras.config.values import integer, number
from lightning_extras.outputs.lazy import materialized


def one_hot(labels: Tensor | ArrayLike, num_classes: int) -> Tensor:
    """Return `(N,)` or `(N, 1)` labels as float `(N, C)` rows, on the labels' device.

    Args:
        labels: Class numbers, from 0.
        num_classes: The length of each row.

    Example:
        >>> import lightning_extras as lx
        >>> lx.one_hot([2, 0], 3)
        tensor([[0., 0., 1.],
                [1., 0., 0.]])
    """
    num_classes = integer(num_classes, "one_hot: num_classes", minimum=1)
    labels = torch.as_tensor(labels)
    if labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise ValueError(f"one_hot: labels has shape {tuple(labels.shape)}. Pass (N,) or (N, 1) class numbers.")
    labels = labels.reshape(-1, 1)
    rows: Tensor = labels == torch.arange(num_classes, device=labels.device)
    if (outside := labels[~rows.any(1)]).numel():
        raise ValueError(f"one_hot: the label {outside[0].item()} is no class. Use whole numbers below {num_classes}.")
    return rows.to(torch.get_default_dtype())


def split_indices(n: int, val_pct: float, *, seed: int | None = None) -> tuple[list[int], list[int]]:
    """Shuffle `range(n)` into two lists, `(train, val)`.

    Args:
        n: The number of samples.
        val_pct: The share for validation, from 0 to 1. It gets `int(val_pct * n)` indices.
        seed: Repeats the split. Without one, the order comes from torch's global generator.

    Example:
        >>> import lightning_extras as lx
        >>> train, val = lx.split_indices(10, 0.25, seed=0)
        >>> len(train), len(val)
        (8, 2)
    """
    n = integer(n, "split_indices: n", minimum=0)
    size = int(number(val_pct, "split_indices: val_pct (a share, such as 0.2)", minimum=0, maximum=1) * n)
    generator = None if seed is None else torch.Generator().manual_seed(integer(seed, "split_indices: seed"))
    order = torch.randperm(n, generator=generator, device="cpu").tolist()
    return order[size:], order[:size]


@dataclass(frozen=True)
class Prediction:
    """One sample's result. `label` is the index of the largest score, or None unless `output` is a row of scores."""

    label: int | None
    output: Any
    seconds: float


def predict_one(model: nn.Module, sample: Any) -> Prediction:
    """Run one sample through the model, in eval mode and on its device, and restore the mode.

    The result has the `output`, the `seconds` that it took, and a `label`: the index of the largest score, or None
    unless the output is a row of two or more scores.

    Args:
        model: Any module. One with a `forward_batch` is called through that.
        sample: The inputs of one sample, without a batch axis.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> lx.predict_one(nn.Identity(), torch.tensor([0.1, 0.7, 0.2])).label
        1
    """
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    device = torch.device("cpu") if first is None else first.device
    batch = default_collate([sample])
    if first is not None and first.is_floating_point() and isinstance(batch, Tensor) and batch.is_floating_point():
        batch = batch.to(first.dtype)  # NumPy's default is float64
    batch = move_data_to_device(batch, device)
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            start = time.perf_counter()
            output = materialized(getattr(model, "forward_batch", model)(batch))
            torch.get_device_module(device).synchronize()
            seconds = time.perf_counter() - start
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(output, Tensor):
        return Prediction(None, output, seconds)
    output = output[0] if output.shape[:1] == (1,) else output
    return Prediction(int(output.argmax()) if output.ndim == 1 and len(output) > 1 else None, output, seconds)
