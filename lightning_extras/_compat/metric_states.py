"""The attributes and messages of torchmetrics that our metrics rely on beyond its documented methods."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import BinaryConfusionMatrix, MulticlassConfusionMatrix, MultilabelConfusionMatrix

from lightning_extras._compat.names import has_name, require_names

R2_STATES = ("total", "residual", "sum_error", "sum_squared_error")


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


def sync_only_if(metric: Metric, condition: Callable[[], bool]) -> None:
    """Let the metric sync over ranks only while `condition` holds, unless the user gave it a condition."""
    require_names(type(metric).__name__, "torchmetrics", metric, ["distributed_available_fn"])
    if getattr(metric.distributed_available_fn, "__module__", "").startswith("torchmetrics."):
        metric.distributed_available_fn = condition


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
