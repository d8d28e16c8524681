"""A tensor's minimum, maximum, sum and sum of squares, from its chunks. On the CPU they are Python's numbers."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_ROW = 512  # a sum of this many squares in float32 is right to 2e-6


def moments_on_device(chunks: Iterable[Tensor], zeros: Tensor) -> tuple[tuple[Tensor, ...], int]:
    """Return the four, in the type of these four `zeros`, and the count. Nothing waits for the device."""
    rows: list[tuple[Tensor, ...]] = []
    count = 0
    for chunk in chunks:
        exact = chunk.to(zeros.dtype)
        rows.append((*exact.aminmax(), exact.sum(), exact.dot(exact)))
        count += chunk.numel()
    if len(rows) < 2:
        return rows[0] if rows else zeros.unbind(), count
    low, high, total, squares = map(torch.stack, zip(*rows, strict=True))
    return (low.min(), high.max(), total.sum(), squares.sum()), count


def moments_on_cpu(chunks: Iterable[Tensor]) -> tuple[tuple[float, ...], int]:
    """Return the four and the count. With a NaN among the values, all four are NaN."""
    low, high, total, squares, count = math.inf, -math.inf, 0.0, 0.0, 0
    for chunk in chunks:
        least, most = (bound.item() for bound in chunk.aminmax())
        if math.isnan(least):
            return (math.nan,) * 4, count + chunk.numel()
        largest = max(-least, most)
        # float32 is twice as fast. It is enough for short rows, unless a square overflows or vanishes.
        if chunk.numel() % _ROW or chunk.numel() < 8 * _ROW or (largest and not 1e-12 < largest < 1e12):
            chunk = roots = chunk.double()
        else:
            roots = torch.linalg.vector_norm(chunk.view(-1, _ROW), dim=1).double()
        low, high, count = min(low, least), max(high, most), count + chunk.numel()
        total, squares = total + chunk.sum().item(), squares + roots.dot(roots).item()
    return (low, high, total, squares) if count else (0.0,) * 4, count
