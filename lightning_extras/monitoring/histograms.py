"""Write histograms of a model's weights and gradients to TensorBoard or to Weights & Biases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_extras._utils.messages import warn
from lightning_extras.config.errors import list_some
from lightning_extras.config.patterns import parameter_names, select, unwrap
from lightning_extras.config.values import flag, integer
from lightning_extras.monitoring.bars import choose_bars, even_bars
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


def check_settings(owner: str, weights: bool, gradients: bool, max_samples: int | None) -> int | None:
    """Refuse settings that can't work, and return `max_samples`."""
    weights, gradients = flag(weights, f"{owner}: weights"), flag(gradients, f"{owner}: gradients")
    if not weights and not gradients:
        raise ValueError(f"{owner}: weights and gradients are both false, which leaves nothing. Turn one on.")
    return None if max_samples is None else integer(max_samples, f"{owner}: max_samples", minimum=1)


def tags_of(model: nn.Module, params: str | list[str] | None, config_path: str) -> dict[nn.Parameter, str]:
    """Return each chosen parameter's tag, which no wrapper around the model changes."""
    names = parameter_names(model)
    # FSDP2 gives the model a subclass of its own.
    kind = next(kind for kind in type(unwrap(model)).__mro__ if not kind.__module__.startswith("torch.distributed"))
    chosen = names if params is None else select(names, params, config_path)
    return {param: "/".join([kind.__name__, *names[param][0].split(".")]) for param in chosen}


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
