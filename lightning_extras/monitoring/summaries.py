"""Reduce a tensor, on its own device and in bounded memory, to what a histogram needs.

Values are counted without sorting or searching. Each one's distance from the centre is scaled into a half-precision
float, whose top bits are its bin. So bins are under 1% as wide as their distance from the centre, which resolves
weights near 1 and gradients near 1e-9 alike, across 29 powers of two below the farthest outlier.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_extras._utils.devices import bincount, widest_float
from lightning_extras._utils.ranks import full_tensor

_DROPPED_BITS = 3
_SIDE = 1 << (15 - _DROPPED_BITS)  # the bins on each side of the centre
_REACH = 2.0**15  # the scaled distance of the farthest value
_PILOT = 128  # the size of the sample whose median is the centre
# The quantiles at which the distribution is kept.
_TAIL = [1e-12, 1e-4, 3e-4, 1e-3, 2.5e-3, 5e-3]
_LEVELS = [*_TAIL, *(percent / 100 for percent in range(1, 100)), *(1 - share for share in reversed(_TAIL))]


@dataclass(frozen=True)
class Summary:
    """Statistics of the finite values, and their distribution: `below[i]` of them are under `edges[i]`."""

    count: int
    nonfinite: int
    minimum: float
    maximum: float
    total: float
    squares: float
    edges: NDArray[np.float64]
    below: NDArray[np.float64]


def summarize(tensors: Sequence[Tensor], max_samples: int | None, *, scale: float = 1.0) -> list[Summary]:
    """Summarize non-empty tensors, divided by `scale`. Unless one has NaN or infinity, the device is read once."""
    if not tensors:
        return []
    with torch.no_grad():
        rows = _rows(tensors, max_samples, finite_only=False)
        faulty = np.flatnonzero(~np.isfinite(rows[:, :2]).all(1)).tolist()
        if faulty:
            rows[faulty] = _rows([tensors[index] for index in faulty], max_samples, finite_only=True)
    low, high, total, squares, centre, unit, count = rows[:, :7].T
    bins, under, upto = np.split(rows[:, 7:], 3, axis=1)
    sides = _bin_edges()[bins.astype(np.intp)[..., None] + (0, 1)].reshape(len(rows), -1)
    with np.errstate(invalid="ignore"):  # a tensor with no finite value
        edges = (centre[:, None] + sides / unit[:, None]) / scale
    below = np.stack([under, upto], axis=-1).reshape(len(rows), -1)
    return [
        Summary(
            count=int(count[i]),
            nonfinite=_real_numel(tensor) - int(count[i]),
            minimum=low[i] / scale,
            maximum=high[i] / scale,
            total=total[i] / scale,
            squares=squares[i] / scale**2,
            edges=edges[i],
            below=below[i],
        )
        for i, tensor in enumerate(tensors)
    ]


def merge(summaries: Sequence[Summary]) -> Summary:
    """Return the summary of all their values together. Its statistics are exact, and its quantiles are interpolated."""
    nonfinite = sum(one.nonfinite for one in summaries)
    filled = [one for one in summaries if one.count] or summaries[:1]
    if len(filled) == 1:
        return replace(filled[0], nonfinite=nonfinite)
    curves = list(map(_curve, filled))
    points = np.concatenate([edges for edges, _ in curves])
    points = np.unique([np.nextafter(points, -np.inf), points])  # many values may be equal, as a ReLU's zeros are
    below, count = np.sum([np.interp(points, *curve) for curve in curves], axis=0), sum(one.count for one in filled)
    above = np.searchsorted(below, np.multiply(_LEVELS, count)).clip(1, len(points) - 1)
    sides = np.stack([above - 1, above], axis=1).ravel()
    low, high = min(one.minimum for one in filled), max(one.maximum for one in filled)
    total, squares = sum(one.total for one in filled), sum(one.squares for one in filled)
    return Summary(count, nonfinite, low, high, total, squares, points[sides], below[sides])


def _curve(summary: Summary) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return rising edges from the minimum to the maximum, and how many values are under each."""
    edges = np.concatenate([[summary.minimum], summary.edges.clip(summary.minimum, summary.maximum), [summary.maximum]])
    return np.sort(edges), np.sort(np.concatenate([[0], summary.below, [summary.count]]))


def _real_numel(tensor: Tensor) -> int:
    return 2 * tensor.numel() if tensor.is_complex() else tensor.numel()


def _values(tensor: Tensor) -> tuple[Tensor, int]:
    """Return the stored values as one row, without a copy where they are dense in memory, and the implicit zeros."""
    tensor, size = full_tensor(tensor.detach()), _real_numel(tensor)
    if tensor.layout is not torch.strided:
        tensor = tensor.to_sparse().coalesce().values()
    zeros = size - _real_numel(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1), zeros


def _sample(flat: Tensor, most: int | None) -> Tensor:
    """Take every nth value, with n sharing no factor with any dimension, so that no column is favoured."""
    if most is None or flat.numel() <= most:
        return flat
    return flat[:: _stride(flat.numel(), most)]


@functools.lru_cache(1024)
def _stride(size: int, most: int) -> int:
    return next(stride for stride in itertools.count(math.ceil(size / most)) if math.gcd(stride, size) == 1)


def _chunk_size(flat: Tensor) -> int:
    return 1 << 19 if flat.is_cpu else 1 << 22  # on the CPU, a chunk stays in the cache


def _chunks(flat: Tensor, finite_only: bool) -> Iterator[Tensor]:
    size = _chunk_size(flat)
    dtype = torch.float64 if flat.dtype is torch.float64 else torch.float32
    chunks = flat.split(size) if flat.numel() > size else [flat]
    for chunk in chunks:
        chunk = chunk if chunk.dtype is dtype else chunk.to(dtype)
        if finite_only:
            chunk = chunk[chunk.isfinite()]
        if chunk.numel():
            yield chunk


def _rows(tensors: Sequence[Tensor], max_samples: int | None, *, finite_only: bool) -> NDArray[np.float64]:
    """Return min, max, sum, sum of squares, centre, unit and count, then each level's bin and the counts around it."""
    parts = []
    for _, alike in itertools.groupby(tensors, key=lambda tensor: tensor.device):
        run = list(alike)
        size = 16 if run[0].is_cpu else 256  # tensors whose counts are added up together
        for start in range(0, len(run), size):
            counted = [_count_bins(tensor, max_samples, finite_only) for tensor in run[start : start + size]]
            rows, counts = zip(*counted, strict=True)
            statistics = torch.from_numpy(np.array(rows, dtype=np.float64)) if run[0].is_cpu else torch.stack(rows)
            parts.append(_quantiles(statistics, torch.stack(counts)))
    device = next((part.device for part in parts if not part.is_cpu), parts[0].device)
    return torch.cat([part.to(device) for part in parts]).cpu().double().numpy()  # in one transfer


def _count_bins(tensor: Tensor, max_samples: int | None, finite_only: bool) -> tuple[Any, Tensor]:
    """Return a tensor's statistics, and how many values of a sample fall into each bin."""
    flat, zeros = _values(tensor)
    statistics_of = _statistics_on_cpu if flat.is_cpu else _statistics_on_device
    statistics, centre, unit = statistics_of(flat, zeros, finite_only)
    counts = None
    for source in (_sample(flat, max_samples), flat):  # the few finite values may all fall outside the sample
        for chunk in _chunks(source, finite_only):
            found = bincount(_keys((chunk - centre).mul_(unit)), 2 * _SIDE)
            counts = found if counts is None else counts.add_(found)
        if counts is not None:
            return statistics, counts
    return statistics, flat.new_zeros(2 * _SIDE, dtype=torch.int64)


def _statistics_on_device(flat: Tensor, zeros: int, finite_only: bool) -> tuple[Tensor, Any, Any]:
    """Return min, max, sum, sum of squares, centre, unit, count and implicit zeros; then the centre and the unit."""
    blank = flat.new_zeros(4, dtype=widest_float(flat.device))
    (low, high, total, squares), stored = moments_on_device(_chunks(flat, finite_only), blank)
    if zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
    pilot = None if zeros else next(_chunks(_sample(flat, _PILOT), finite_only), None)
    centre = blank[0].clamp(low, high) if pilot is None else pilot.median().to(blank.dtype)
    unit = (_REACH / torch.maximum(high - centre, centre - low)).clamp_(max=1e38)
    sizes = low.new_full((), stored + zeros), low.new_full((), zeros)
    return torch.stack([low, high, total, squares, centre, unit, *sizes]), centre, unit


def _statistics_on_cpu(flat: Tensor, zeros: int, finite_only: bool) -> tuple[Any, Any, Any]:
    """Compute `_statistics_on_device` in Python's numbers, since torch's calls cost more than a small tensor."""
    (low, high, total, squares), stored = moments_on_cpu(_chunks(flat, finite_only))
    if zeros:
        low, high = min(low, 0.0), max(high, 0.0)
    pilot = None if zeros else next(_chunks(_sample(flat, _PILOT), finite_only), None)
    centre = min(max(0.0, low), high) if pilot is None else pilot.median().item()
    unit = _REACH / max(high - centre, centre - low, _REACH / 1e38)
    return [low, high, total, squares, centre, unit, stored + zeros, zeros], centre, unit


def _keys(scaled: Tensor) -> Tensor:
    return scaled.half().view(torch.int16).bitwise_right_shift_(_DROPPED_BITS).bitwise_and_(2 * _SIDE - 1)


def _quantiles(statistics: Tensor, counts: Tensor) -> Tensor:
    """Make the rows of several tensors from the results of `_count_bins`."""
    sizes, zeros = statistics[:, 6:7], statistics[:, 7:]
    upto = torch.cat([counts[:, _SIDE:].flip(1), counts[:, :_SIDE]], 1).cumsum_(1).to(statistics.dtype)
    upto.mul_((sizes - zeros) / upto[:, -1:].clamp(min=1))
    upto[:, _SIDE:].add_(zeros)
    bins = torch.searchsorted(upto, _levels(statistics.device, statistics.dtype) * sizes).clamp_(1, 2 * _SIDE - 1)
    return torch.cat([statistics[:, :7], bins.to(statistics.dtype), upto.gather(1, bins - 1), upto.gather(1, bins)], 1)


@functools.cache
def _levels(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.tensor(_LEVELS, device=device, dtype=dtype)


@functools.cache
def _bin_edges() -> NDArray[np.float64]:
    """Return the edges of all bins, in order: each lies where rounding to half precision changes the top bits."""
    firsts = np.arange(1, _SIDE + 1, dtype=np.uint16) << _DROPPED_BITS
    lower, upper = (np.minimum(bits, 0x7BFF).view(np.float16).astype(np.float64) for bits in (firsts - 1, firsts))
    positive = (lower + upper) / 2
    return np.concatenate([-positive[::-1], [0.0], positive])


_ROW = 512  # a sum of this many squares in float32 is right to 2e-6


def moments_on_device(chunks: Iterable[Tensor], zeros: Tensor) -> tuple[tuple[Tensor, ...], int]:
    """Return min, max, sum and sum of squares in the type of the four `zeros`, and the count, without a wait."""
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
    """Return min, max, sum and sum of squares, and the count. With a NaN among the values, all four are NaN."""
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
