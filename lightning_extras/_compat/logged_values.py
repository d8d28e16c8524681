"""The private names behind `self.log`: a cheaper way to the loggers, and the running sums of a training epoch."""

import contextlib
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras._compat.loop import STEPS, Point, around
from lightning_extras._compat.metric_states import mark_metric
from lightning_extras._compat.patching import require_names

_SUFFIX = "/dataloader_idx_"
RESULT_POINTS = (Point.PRINT_VALIDATE, Point.PRINT_TEST, Point.VALIDATE_END, Point.TEST_END)
NAMES = (
    *(f"_logger_connector.{name}" for name in ("log_metrics", "_callback_metrics")),
    *("fit_loop._should_accumulate", "fit_loop.epoch_loop._batches_that_stepped"),
)


def check_names(trainer: Trainer) -> None:
    """Raise if this release of Lightning lacks a name that the mixins' logging uses."""
    require_names("the mixins' logging", "lightning", trainer, [*NAMES, *(point.value for point in STEPS)])


def is_logging_step(trainer: Trainer) -> bool:
    """Return whether `log_every_n_steps` falls on this batch. Lightning's count of steps is not `global_step`."""
    every, step = trainer.log_every_n_steps, trainer.fit_loop.epoch_loop._batches_that_stepped + 1  # type: ignore[attr-defined]
    if not every or (step % every and not trainer.should_stop):
        return False
    return not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def offer_to_callbacks(trainer: Trainer, name: str, value: Tensor) -> None:
    """Put a value into `trainer.callback_metrics`. Reading that property would gather all logged values first."""
    trainer._logger_connector._callback_metrics[name] = value


def log_now(trainer: Trainer, values: dict[str, Tensor]) -> None:
    """Send values to the loggers at Lightning's step. `self.log` would keep them, and reread them at every batch."""
    trainer._logger_connector.log_metrics(values)


@contextlib.contextmanager
def results_by_loader(trainer: Trainer, keys: Container[str]) -> Iterator[None]:
    """Have `validate` and `test` print and return each of these `keys` only for the loader that it names.

    Lightning gives all loaders whatever is logged at the end of the epoch.
    """

    def sort(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
        named = {key: value for one in results for key, value in one.items() if key in keys and _SUFFIX in key}
        if not named:
            return results
        others = [{key: value for key, value in one.items() if key not in named} for one in results]
        for key, value in named.items():
            index = int(key.rpartition(_SUFFIX)[2])
            others += [{} for _ in range(len(others), index + 1)]  # this rank may have had none of its batches
            others[index][key] = value
        return others

    require_names("the mixins' logging", "lightning", trainer, [point.value for point in RESULT_POINTS])
    with contextlib.ExitStack() as patches:
        for point in (Point.PRINT_VALIDATE, Point.PRINT_TEST):
            patches.enter_context(around(trainer, point, lambda show, results, stage: show(sort(results), stage)))
        for point in (Point.VALIDATE_END, Point.TEST_END):
            patches.enter_context(around(trainer, point, lambda end: sort(end())))
        yield


def mark_logged_sums(trainer: Trainer) -> Callable[[], None]:
    """Return a function that takes back what `self.log` adds to this training epoch's sums from now on."""
    results = trainer.fit_loop.epoch_loop._results

    def sums() -> dict[str, Any]:
        return {key: one for key, one in results.items() if one.is_tensor and one.meta.on_epoch and not one.has_reset}

    marks = {key: mark_metric(metric) for key, metric in sums().items()}

    def undo() -> None:
        for key, metric in sums().items():
            if key in marks:
                marks[key]()
            else:
                metric.reset()
                metric.has_reset = False

    return undo


def logged_sums(trainer: Trainer) -> dict[str, dict[str, Tensor]]:
    """Return the running sums behind `self.log(..., on_epoch=True)` in this training epoch."""
    return {
        key: dict(metric.metric_state)
        for key, metric in trainer.fit_loop.epoch_loop._results.items()
        if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
    }


def merged_sums(first: dict[str, Any], ranks: list[dict[str, dict[str, Tensor]]]) -> dict[str, dict[str, Tensor]]:
    """Return the `logged_sums` of several ranks, or of none, as one rank's. `first` has rank 0's sums and calls."""
    merged = {}
    for key, like in first["sums"].items():
        reduce = first["calls"].get(key, {}).get("reduce_fx")
        own = [sums[key] for sums in ranks if key in sums]
        if reduce in ("min", "max"):
            merged[key] = {"value": getattr(torch, reduce)(torch.stack([one["value"] for one in own or [like]]))}
        else:
            merged[key] = {name: sum((one[name] for one in own), torch.zeros_like(like[name])) for name in like}
    return merged


def logged_sums_continued(trainer: Trainer, sums: dict[str, dict[str, Tensor]]) -> AbstractContextManager[None]:
    """Have each value of `self.log` go on from its saved `sums` when it is next logged. It empties `sums`."""
    results = trainer.fit_loop.epoch_loop._results

    def update(original: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
        for name, saved in sums.pop(key, {}).items():
            setattr(results[key], name, saved.to(value.device))
        original(key, value, batch_size)

    return around(trainer, Point.UPDATE_LOGGED, update)


def logged_calls(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Return the arguments of each `self.log(..., on_epoch=True)` in this training epoch."""
    names = ("fx", "name", "prog_bar", "logger", "on_step", "metric_attribute")
    return {
        key: {name: getattr(metric.meta, name) for name in names}
        | {"reduce_fx": metric.meta.reduce_fx.__name__, "sync_dist": metric.meta.sync.should}
        | {"rank_zero_only": metric.meta.sync.rank_zero_only}
        for key, metric in trainer.fit_loop.epoch_loop._results.items()
        if metric.meta.on_epoch and not metric.has_reset
    }


@contextlib.contextmanager
def logged_again(
    trainer: Trainer, calls: dict[str, dict[str, Any]], sums: dict[str, dict[str, Tensor]]
) -> Iterator[None]:
    """Repeat the `calls` that no batch has made since a resume, with values that leave their `sums` as they are."""
    results, layers = trainer.fit_loop.epoch_loop._results, dict(trainer.lightning_module.named_modules())
    missing = [
        key for key, call in calls.items() if key not in results and (key in sums or call["metric_attribute"] in layers)
    ]
    for key in missing:
        value: Any = layers.get(calls[key]["metric_attribute"])
        if key in sums:
            value = sums[key]["value"].to(trainer.strategy.root_device)
            value = value if calls[key]["reduce_fx"] in ("min", "max") else value.new_zeros(())
        results.log(value=value, batch_size=0, sync_dist_fn=trainer.strategy.reduce, **calls[key])
    try:
        yield
    finally:
        for key in missing:  # the user's next call may have other arguments
            del results[key]
