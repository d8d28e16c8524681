"""The attributes and messages of torchmetrics that our metrics rely on beyond its documented methods."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import ExplainedVariance, Metric, PearsonCorrCoef, R2Score, RelativeSquaredError
from torchmetrics.classification import BinaryConfusionMatrix, MulticlassConfusionMatrix, MultilabelConfusionMatrix
from torchmetrics.metric import jit_distributed_available
from torchmetrics.regression import pearson
from torchmetrics.utilities.data import dim_zero_cat

from lightning_extras._compat.patching import has_name, require_names

R2_STATES = ("total", "residual", "sum_error", "sum_squared_error")
_PEARSON = ("mean_x", "mean_y", "max_abs_dev_x", "max_abs_dev_y", "var_x", "var_y", "corr_xy", "n_total")


def set_states(metric: Metric, states: Mapping[str, Any]) -> None:
    """Replace some of a metric's states. Plain attributes are written directly, since `setattr` on a module is slow."""
    if states.keys() <= vars(metric).keys():
        vars(metric).update(states)
        return
    require_names(f"restoring {type(metric).__name__}", "torchmetrics", metric, states)
    for name, value in states.items():
        setattr(metric, name, value)


def r2_sums(metric: Metric) -> list[Tensor]:
    """Return an `R2Score`'s count, and its sums of squared errors, of targets and of squared targets."""
    require_names("r2_score", "torchmetrics", metric, R2_STATES)
    return [getattr(metric, name) for name in R2_STATES]


def add_to_r2_sums(metric: Metric, *batch: Tensor) -> None:
    """Add a batch's sums, which are in the order of `r2_sums`."""
    set_states(metric, {name: old + new for name, old, new in zip(R2_STATES, r2_sums(metric), batch, strict=True)})


def sums_squared_targets(metric: Metric | None) -> bool:
    """Return whether this is a metric for `recentred`, whose value stays if outputs and targets move alike."""
    return isinstance(metric, R2Score | RelativeSquaredError | ExplainedVariance)


def recentred(states: Mapping[str, Any], old: Tensor | None, new: Tensor) -> dict[str, Any]:
    """Return such a metric's states as if `new` had been taken off its inputs in place of `old`."""
    names = ("num_obs", "sum_target", "sum_squared_target") if "num_obs" in states else ("total", *R2_STATES[2:])
    count, total, squares = (states[name] for name in names)
    shift = ((0 if old is None else old.cpu()) - new.cpu()).squeeze(0).to(total.device)
    moved = total + count * shift, squares + shift * (2 * total + count * shift)
    return {**states, **dict(zip(names[1:], moved, strict=True))}


def update(metric: Metric, arguments: Sequence[Tensor]) -> None:
    """Update a metric. For Pearson's correlation and its kin, a third argument marks the values that are known."""
    if not isinstance(metric, PearsonCorrCoef) or len(arguments) < 3:
        metric.update(*arguments)
        return
    *columns, known = arguments
    count = known.sum(0).to(columns[0].dtype)
    means = [values.where(known, 0).sum(0) / count.clamp_min(1) for values in columns]
    x, y = ((values - mean).where(known, 0) for values, mean in zip(columns, means, strict=True))
    batch = (*means, x.abs().amax(0), y.abs().amax(0), x.square().sum(0), y.square().sum(0), (x * y).sum(0), count)
    load_metric_state(metric, _merge_pearson([metric.metric_state, dict(zip(_PEARSON, batch, strict=True))]))


def _merge_pearson(states: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    require_names("PearsonCorrCoef", "torchmetrics", pearson, ["_final_aggregation"])
    stacked: Any = (torch.stack([state[name] for state in states]) for name in _PEARSON)
    return dict(zip(_PEARSON, pearson._final_aggregation(*stacked), strict=True))


def curve_inputs(metric: Any) -> tuple[Any, Any]:
    """Return the scores and the labels that a metric of an exact curve holds, each a tensor or a list of them."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["preds", "target"])
    return metric.preds, metric.target


def clear_false_positives(metric: Any, label: int) -> None:
    """Make a metric of multi-class counts forget that it has seen predictions of one class."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["fp"])
    metric.fp = metric.fp * (torch.arange(len(metric.fp), device=metric.fp.device) != label)


def widen_states(metric: Metric) -> None:
    """Convert the metric's 16-bit states to float32, and the values that `reset` gives them."""

    def widened(states: Mapping[str, Any]) -> dict[str, Tensor]:
        narrow = (torch.float16, torch.bfloat16)
        return {name: value.float() for name, value in states.items() if getattr(value, "dtype", None) in narrow}

    set_states(metric, widened(metric.metric_state))
    if has_name(metric, "_defaults"):
        metric._defaults.update(widened(metric._defaults))


def sync_only_if(metric: Metric, condition: Callable[[], bool]) -> None:
    """Let the metric sync over ranks only while `condition` holds, unless the user gave it a condition."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["distributed_available_fn"])
    if getattr(metric.distributed_available_fn, "__module__", "").startswith("torchmetrics."):
        metric.distributed_available_fn = condition


def without_condition(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a metric's attributes as they were before `sync_only_if`."""
    is_ours = getattr(fields.get("distributed_available_fn"), "__module__", "").startswith("lightning_extras.")
    return fields | {"distributed_available_fn": jit_distributed_available} if is_ours else fields


def is_confusion_matrix(metric: Metric) -> bool:
    """Return whether the metric's `update` only adds to a confusion matrix that `add_to_confusion_matrix` can reach."""
    kinds = (BinaryConfusionMatrix, MulticlassConfusionMatrix, MultilabelConfusionMatrix)
    only_counts = any(type(metric).update is kind.update for kind in kinds)
    return only_counts and has_name(metric, "confmat") and has_name(metric, "compute_with_cache")


def add_to_confusion_matrix(metric: Any, count_cells: Callable[[int], Tensor]) -> None:
    """Add `count_cells(number of cells)` to the flattened matrix, in place of an `update`."""
    metric.confmat = metric.confmat + count_cells(metric.confmat.numel()).view_as(metric.confmat)


def disable_cache(metric: Metric) -> None:
    """Make `compute` read the state each time. Only `update` would clear the cached result."""
    if has_name(metric, "compute_with_cache"):
        metric.compute_with_cache = False


def compute_quietly(metric: Metric) -> Any:
    """Return the metric's value. It would warn of a missing `update` if its state was restored."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The ``compute`` method of metric")
        return metric.compute()


def load_metric_state(metric: Metric, state: dict[str, Any]) -> None:
    """Give a torchmetrics metric its `metric_state` back, and tell it that it holds data and has no cached result."""
    for name, value in state.items():
        setattr(metric, name, value)
    metric._update_count, metric._computed = 1, None


def mark_metric(metric: Metric, *attributes: str) -> Callable[[], None]:
    """Return a function that gives a metric back the states that it has now, and these attributes."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["_update_count", "_computed"])
    kept = {name: getattr(metric, name) for name in (*attributes, "_update_count")}
    # An update appends to a list, and may change a tensor in place.
    lists = {name: (one, len(one)) for name, one in metric.metric_state.items() if isinstance(one, list)}
    tensors = {name: one.clone() for name, one in metric.metric_state.items() if isinstance(one, Tensor)}

    def undo() -> None:
        shortened = {name: items[:length] for name, (items, length) in lists.items()}
        set_states(metric, {**kept, **shortened, **{name: one.clone() for name, one in tensors.items()}})
        metric._computed = None

    return undo


def compact_state(metric: Metric) -> dict[str, Any]:
    """Return a copy of a metric's state on the CPU. The batches of a list are joined, or at least share a storage."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["_reductions"])
    state = {}
    for name, value in metric.metric_state.items():
        if isinstance(value, list) and value and _are_alike(value):
            joined = torch.cat(value).detach().cpu()
            is_joined = metric._reductions[name] is dim_zero_cat  # as it is when it is computed or synced
            state[name] = [joined] if is_joined else list(joined.split([len(part) for part in value]))
        else:
            state[name] = list(map(copy_to_cpu, value)) if isinstance(value, list) else copy_to_cpu(value)
    return state


def copy_to_cpu(value: Any) -> Any:
    """Copy a tensor, since a metric goes on changing its own in place."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _are_alike(parts: list[Any]) -> bool:
    if not all(isinstance(part, Tensor) and part.ndim for part in parts):
        return False
    return len({(part.dtype, part.device, part.shape[1:]) for part in parts}) == 1


def share_of_states(metric: Metric, states: list[dict[str, Any]], own: range) -> dict[str, Any]:
    """Return the state of a rank that takes over those of the `own` ranks among all `states`. It may be none.

    It raises `NotImplementedError` for a metric that can't go on from merged states.
    """
    require_names(type(metric).__name__, "torchmetrics", metric, ["_reductions", "_defaults"])
    shares = [states[rank] for rank in own if states[rank]]
    if len(shares) == 1:
        return shares[0]
    if isinstance(metric, PearsonCorrCoef) and shares:
        return _merge_pearson(shares)
    merged: dict[str, Any] = {}
    reductions: dict[str, Any] = metric._reductions
    for name, reduce in reductions.items():
        parts, default = [share[name] for share in shares], metric._defaults[name]
        like = next(state[name] for state in states if state)
        if isinstance(default, list):  # an empty tensor tells the other ranks the type
            empty = [like[0][:0]] if like and reduce is dim_zero_cat and like[0].ndim else []
            merged[name] = [item for part in parts for item in part] or empty
        elif not parts:
            merged[name] = default.to(like).expand_as(like).clone()
        elif reduce is None:
            raise NotImplementedError
        else:
            merged[name] = torch.cat(parts) if reduce is dim_zero_cat else reduce(torch.stack(parts))
    return merged


def synced_states(metric: Metric, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Return what `compute` reads after a sync of these ranks' states. One without a reduction is stacked."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["_reductions"])
    if len(states) == 1:
        return states[0]
    synced: dict[str, Any] = {}
    reductions: dict[str, Any] = metric._reductions
    for name, reduce in reductions.items():
        parts = [state[name] for state in states]
        if isinstance(parts[0], list):
            synced[name] = [item for part in parts for item in part]
        elif reduce is dim_zero_cat:
            synced[name] = reduce(parts)
        else:
            synced[name] = torch.stack(parts) if reduce is None else reduce(torch.stack(parts))
    return synced


def moved(states: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Return a metric's states on a device."""
    with torch.inference_mode(False):
        return dict(move_data_to_device(dict(states), device))


@contextlib.contextmanager
def unsynced(metrics: Iterable[Metric]) -> Iterator[None]:
    """Have these metrics compute from their own states alone."""
    conditions = [(metric, metric.distributed_available_fn) for metric in metrics]
    for metric, _ in conditions:
        metric.distributed_available_fn = lambda: False
    try:
        yield
    finally:
        for metric, condition in conditions:
            metric.distributed_available_fn = condition
