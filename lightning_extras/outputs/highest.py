"""Find each position's highest score. On the CPU, torch's `amax` uses vector instructions, and its `argmax` doesn't."""

import torch
from torch import Tensor

from lightning_extras._utils.devices import is_readable

_SMALL = 1 << 15  # for fewer scores than this, one call is the fastest
_BLOCK = 256


def highest(scores: Tensor) -> Tensor:
    """Return `scores.argmax(-1)`: the first of equal scores, or the first NaN.

    >>> highest(torch.tensor([[1.0, 3.0, 3.0], [2.0, 0.0, 1.0]]))
    tensor([1, 0])
    """
    if scores.numel() < _SMALL or not is_readable(scores):
        return scores.argmax(-1)
    scores = scores.detach()
    if scores.stride(-1) != 1:
        return _highest_channel(scores)
    return _highest_in_rows(scores) if scores.shape[-1] >= 2 * _BLOCK else scores.max(-1).indices


def _highest_in_rows(scores: Tensor) -> Tensor:
    """Find the best block of each row, and then the best score in that block."""
    classes = scores.shape[-1]
    last = scores[..., classes - _BLOCK :].amax(-1, keepdim=True)  # it overlaps the others, and so loses any tie
    blocks = torch.cat([scores.unfold(-1, _BLOCK, _BLOCK).amax(-1), last], -1)
    starts = (blocks.argmax(-1, keepdim=True) * _BLOCK).clamp_(max=classes - _BLOCK)
    inside = scores.gather(-1, starts + torch.arange(_BLOCK, device="cpu"))
    return starts.squeeze(-1) + inside.max(-1).indices


def _highest_channel(scores: Tensor) -> Tensor:
    """Mark each highest score of a `(N, C, ...)` map with a number that falls with its class, and take the largest."""
    maps, classes = scores.movedim(-1, 1), scores.shape[-1]
    best = maps.amax(1, keepdim=True)
    if classes > 256 or not scores.is_floating_point() or best.isnan().any():  # bfloat16 counts only that far
        return maps.max(1).indices
    marks = torch.arange(classes, 0, -1, dtype=maps.dtype, device="cpu").view(-1, *[1] * (maps.ndim - 2))
    found = torch.empty_like(best)
    step = max(1, (1 << 20) // maps[0].numel())  # samples at a time, to bound the memory
    for part, top, out in zip(maps.split(step), best.split(step), found.split(step), strict=True):
        torch.amax(torch.eq(part, top, out=torch.empty_like(part)).mul_(marks), 1, keepdim=True, out=out)
    return classes - found.squeeze(1).long()
