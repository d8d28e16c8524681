"""Gradient norms, and how far an update moves the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor


def norm(tensor: Tensor) -> Tensor:
    """Return the Euclidean norm of a dense, sparse or sharded tensor, in at least single precision."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_contiguous():
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()  # faster than `vector_norm`; autocast would round `@`
    result: Tensor = torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    return result.full_tensor() if hasattr(result, "full_tensor") else result


def gradient_norms(gradients: Mapping[Tensor, Tensor], scale: float) -> dict[Tensor, float]:
    """Return the norm of each parameter's gradient, divided by `scale`."""
    return {param: value / scale for param, value in _fetch({p: norm(grad) for p, grad in gradients.items()}).items()}


def update_ratios(before: Mapping[Tensor, Tensor]) -> dict[Tensor, float]:
    """Return `|after - before| / |before|` for each parameter that was not all zero. It overwrites `before`."""
    sizes = _fetch({param: norm(old) for param, old in before.items()})
    moves = _fetch({param: norm(old.sub_(param.detach())) for param, old in before.items()})
    return {param: moves[param] / size for param, size in sizes.items() if size}


def _fetch(values: dict[Tensor, Tensor]) -> dict[Tensor, float]:
    """Return one-element tensors as numbers, with a single wait for the device."""
    if not values:
        return {}
    device = next(iter(values.values())).device
    return dict(zip(values, torch.stack([value.to(device) for value in values.values()]).tolist(), strict=True))
