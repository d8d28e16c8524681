"""Turn a summary into a histogram's bars."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_extras.monitoring.summaries import Summary

Array = NDArray[np.float64]
_TOLERANCE = 0.015  # a quantile's error, as a share of the spread, or in the tails of its distance from the median


def choose_bars(summaries: Sequence[Summary]) -> list[tuple[list[float], list[float]]]:
    """Return each summary's upper limits and counts. No quantile that they imply is far from the summary's.

    They are few, since TensorBoard's writer checksums every byte in pure Python: a bar costs more than 1,000 values.
    """
    if not summaries:
        return []
    count, low, high, total, squares = (
        np.array([[getattr(summary, name)] for summary in summaries], dtype=np.float64)
        for name in ("count", "minimum", "maximum", "total", "squares")
    )
    with np.errstate(all="ignore"):  # empty bars, and values beyond TensorBoard's float32
        edges, below = _points(summaries, count, low, high)
        shares = below / count
        tenth, median, ninth = (_first_at(edges, shares, share) for share in (0.1, 0.5, 0.9))
        deviation = np.sqrt(squares / count * (1 + 1e-5) - (total / count) ** 2)  # at most, given the sums' rounding
        spread = np.fmin((ninth - tenth) / 2.56, deviation)
        spread = np.where(spread > 0, spread, (ninth - tenth) / 2.56)
        inner = (shares > 0.09) & (shares < 0.91)
        keep = _simplify(edges, below, _TOLERANCE * np.where(inner, spread, np.fmax(spread, abs(edges - median))))
    bars = []
    for limits, cumulative, kept in zip(edges, below, keep, strict=True):
        limits, cumulative = limits[kept][1:], cumulative[kept]
        wide = np.concatenate([limits[1:] > limits[:-1], [True]])  # TensorBoard draws nothing for a bar of no width
        upto = cumulative[1:][wide].tolist()
        bars.append((limits[wide].tolist(), [high - low for low, high in itertools.pairwise([0.0, *upto])]))
    return bars


def even_bars(summary: Summary, bars: int) -> tuple[list[int], list[float]]:
    """Return the counts and the edges of bars of one width, from the minimum to the maximum."""
    if summary.minimum == summary.maximum:
        return [summary.count], [summary.minimum, summary.maximum]
    edges = np.linspace(summary.minimum, summary.maximum, bars + 1)
    below = np.rint(np.interp(edges[1:-1], summary.edges, summary.below))
    below = np.maximum.accumulate(below.clip(1, summary.count - 1))  # a sample may have missed the extremes
    return np.diff(below, prepend=0, append=summary.count).astype(int).tolist(), edges.tolist()


def _points(summaries: Sequence[Summary], count: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """Return the points from the minimum to the maximum, on edges that stay apart in float32."""
    exact = np.stack([summary.edges for summary in summaries])
    edges = exact.astype(np.float32)
    edges = np.where(edges < exact, np.nextafter(edges, np.float32(np.inf)), edges)
    edges[:, 1::2] = np.maximum(edges[:, 1::2], np.nextafter(edges[:, ::2], np.float32(np.inf)))
    below = np.rint(np.stack([summary.below for summary in summaries]))
    last = np.maximum(low, np.nextafter(high.astype(np.float32), np.float32(-np.inf)))
    # A sample may miss the extremes. TensorBoard would drop their empty bars, and stretch the next ones over the gap.
    below = np.where(edges <= low, 0, np.where(edges > high, count, np.clip(below, 1, count - 1)))
    edges = np.where(edges > high, high, np.clip(edges, low, last))
    edges, below = np.hstack([low, edges, high]), np.hstack([0 * count, below, count])
    return np.maximum.accumulate(edges, axis=1), np.maximum.accumulate(below, axis=1)


def _first_at(edges: Array, shares: Array, share: float) -> Array:
    return np.take_along_axis(edges, (shares >= share).argmax(axis=1, keepdims=True), axis=1)


def _simplify(edges: Array, below: Array, tolerance: Array) -> NDArray[np.bool_]:
    """Split every bar at its worst point until straight lines between the kept points fit the others."""
    keep = np.zeros(edges.shape, dtype=np.bool_)
    keep[:, [0, -1]] = True
    kept, edges, below, tolerance = keep.reshape(-1), edges.reshape(-1), below.reshape(-1), tolerance.reshape(-1)
    points = np.flatnonzero(kept | np.append(True, (np.diff(edges) != 0) | (np.diff(below) != 0)))
    while True:
        anchors = np.flatnonzero(kept[points])
        lengths = np.diff(anchors, append=len(points))
        left, right = points[anchors], points[np.append(anchors[1:], anchors[-1])]
        slope = (edges[right] - edges[left]) / (below[right] - below[left])
        line = np.repeat(edges[left], lengths) + np.repeat(slope, lengths) * (
            below[points] - np.repeat(below[left], lengths)
        )
        excess = np.fmax(abs(edges[points] - line) - tolerance[points], 0)
        excess[anchors] = 0
        worst = np.repeat(np.maximum.reduceat(excess, anchors), lengths)
        if not worst.any():
            return keep
        kept[points[(excess == worst) & (excess > 0)]] = True
        points = points[(worst > 0) | kept[points]]
