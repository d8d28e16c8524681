"""Write histograms of a model's weights and gradients to TensorBoard or to Weights & Biases."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_extras._compat.tensorboard import use_fast_checksum
from lightning_extras._utils.messages import warn
from lightning_extras.config.errors import list_some
from lightning_extras.config.patterns import module_names, parameter_names, select, unwrap
from lightning_extras.config.values import flag, integer
from lightning_extras.monitoring.summaries import Summary, summarize

if TYPE_CHECKING:
    from lightning.pytorch.loggers import Logger
    from torch.utils.tensorboard import SummaryWriter

_WANDB_BARS = 128


def write_histograms(
    writer: SummaryWriter | None,
    model: nn.Module,
    step: int,
    *,
    params: str | list[str] | None = None,
    weights: bool = True,
    gradients: bool = True,
    max_samples: int | None = 65536,
) -> None:
    """Write `<Class>/<a>/<b>` and `<Class>/<a>/<b>/grad` for each parameter `a.b`, with the gradients as they stand.

    Args:
        writer: A `SummaryWriter`. For a sharded model every rank must call this, and all but one pass None.
        model: The model.
        step: The position on TensorBoard's axis.
        params: Patterns that narrow the choice.
        weights: Write the weights.
        gradients: Write the gradients.
        max_samples: The most values of a tensor that shape its bars, or None for all. Statistics use all.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> from torch.utils.tensorboard import SummaryWriter
        >>> with SummaryWriter("runs/plain") as writer:
        ...     lx.write_histograms(writer, nn.Linear(8, 2), step=0)
    """
    max_samples = check_settings("write_histograms", weights, gradients, max_samples)
    tensors: dict[str, Tensor] = {}
    for param, tag in tags_of(model, params, "write_histograms: params").items():
        if weights:
            tensors[tag] = param
        if gradients and param.grad is not None:
            tensors[f"{tag}/grad"] = param.grad
    summaries = summarize_named(tensors, max_samples)
    if writer is not None:
        write_to_tensorboard(writer, drawable(summaries, set()), step)


def check_settings(
    owner: str, weights: bool, gradients: bool, max_samples: int | None, *, has_more: bool = False
) -> int | None:
    """Refuse settings that can't work, and return `max_samples`."""
    weights, gradients = flag(weights, f"{owner}: weights"), flag(gradients, f"{owner}: gradients")
    if not (weights or gradients or has_more):
        raise ValueError(f"{owner}: weights and gradients are both false, which leaves nothing. Turn one on.")
    return None if max_samples is None else integer(max_samples, f"{owner}: max_samples", minimum=1)


def tags_of(model: nn.Module, params: str | list[str] | None, config_path: str) -> dict[nn.Parameter, str]:
    """Return each chosen parameter's tag, which no wrapper around the model changes."""
    names = parameter_names(model)
    chosen = names if params is None else select(names, params, config_path)
    return {param: _tag(model, names[param][0]) for param in chosen}


def output_tags_of(model: nn.Module, patterns: list[str], config_path: str) -> dict[nn.Module, str]:
    """Return the tag of each chosen module's output."""
    names = module_names(model)
    return {one: _tag(model, f"{names[one][0]}.output") for one in select(names, patterns, config_path, "module")}


def _tag(model: nn.Module, name: str) -> str:
    # FSDP2 gives the model a subclass of its own.
    kind = next(kind for kind in type(unwrap(model)).__mro__ if not kind.__module__.startswith("torch.distributed"))
    return "/".join([kind.__name__, *name.split(".")])


def summarize_named(tensors: Mapping[str, Tensor], max_samples: int | None, scale: float = 1.0) -> dict[str, Summary]:
    """Summarize the tensors that have values."""
    filled = {tag: item for tag, item in tensors.items() if not nn.parameter.is_lazy(item) and item.numel()}
    return dict(zip(filled, summarize(list(filled.values()), max_samples, scale=scale), strict=True))


def drawable(summaries: Mapping[str, Summary], warned: set[str]) -> dict[str, Summary]:
    """Return the summaries that have a finite value. Warn of the others in each tensor that is not yet in `warned`."""
    if faulty := [tag for tag, summary in summaries.items() if summary.nonfinite and tag not in warned]:
        warned.update(faulty)
        warn(f"NaN or infinity is left out of the histogram of {list_some(faulty, 20)}.")
    return {tag: summary for tag, summary in summaries.items() if summary.count}


def write_to_wandb(logger: Logger, summaries: Mapping[str, Summary], step: int) -> None:
    """Log the histograms through a `WandbLogger`. Its charts colour each bar by its count, so all have one width."""
    import wandb  # such a logger has imported it

    bars: dict[str, Any] = {tag: even_bars(summary, _WANDB_BARS) for tag, summary in summaries.items()}
    histograms: dict[str, Any] = {tag: wandb.Histogram(np_histogram=pair) for tag, pair in bars.items()}
    logger.log_metrics(histograms, step=step)


def write_to_tensorboard(writer: Any, summaries: Mapping[str, Summary], step: int) -> None:
    """Write the histograms to a `SummaryWriter`."""
    from tensorboard.compat.proto.summary_pb2 import Summary as Event  # slow, but any writer has imported it

    use_fast_checksum(writer)
    event = Event()
    for (tag, item), (limits, counts) in zip(summaries.items(), choose_bars(list(summaries.values())), strict=True):
        fields = {"min": item.minimum, "max": item.maximum, "num": item.count, "sum": item.total}
        fields["sum_squares"] = item.squares
        if writer.file_writer is None:  # the writer is closed, and only its own methods reopen it
            writer.add_histogram_raw(tag, **fields, bucket_limits=limits, bucket_counts=counts, global_step=step)
        else:  # one event for all tensors takes half the time of one for each
            event.value.add(tag=tag, histo={**fields, "bucket_limit": limits, "bucket": counts})
    if event.value:
        writer.file_writer.add_summary(event, step)


Array = NDArray[np.float64]
_TOLERANCE = 0.015  # a quantile's error, as a share of the spread, or in the tails of its distance from the median


def choose_bars(summaries: Sequence[Summary]) -> list[tuple[list[float], list[float]]]:
    """Return each summary's upper limits and counts. No quantile that they imply is far from the summary's.

    They are few, which keeps the event files small and quick to load.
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
    rows, edges, below = keep.nonzero()[0], edges[keep], below[keep]
    is_first = np.diff(rows, prepend=-1) > 0
    # TensorBoard draws nothing for a bar of no width, so of those that end on one edge only the last stays.
    stays = is_first | np.append(is_first[1:] | (edges[1:] > edges[:-1]), True)
    limits, counts = edges[stays].tolist(), np.diff(below[stays], prepend=0).tolist()
    starts = [*np.flatnonzero(is_first[stays]).tolist(), len(limits)]
    return [(limits[start + 1 : stop], counts[start + 1 : stop]) for start, stop in itertools.pairwise(starts)]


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
    points = np.flatnonzero(keep | (np.diff(edges, prepend=0) != 0) | (np.diff(below, prepend=0) != 0))
    kept, columns = keep.reshape(-1), np.stack([edges, below, tolerance]).reshape(3, -1).take(points, axis=1)
    while True:
        edges, below, tolerance = columns
        left = kept[points].nonzero()[0]
        ends = np.concatenate([left[1:], [len(points)]])
        lengths, right = ends - left, np.minimum(ends, left[-1])
        slope = (edges[right] - edges[left]) / (below[right] - below[left])
        line = edges[left].repeat(lengths) + slope.repeat(lengths) * (below - below[left].repeat(lengths))
        excess = np.fmax(abs(edges - line) - tolerance, 0)
        excess[left] = 0
        worst = np.maximum.reduceat(excess, left)
        if not worst.any():
            return keep
        is_open = (worst > 0).repeat(lengths)
        kept[points[is_open & (excess == worst.repeat(lengths))]] = True
        is_open[right[worst > 0]] = True  # only the bars that were split go on, each with both of its ends
        points, columns = points[is_open], columns.compress(is_open, axis=1)
