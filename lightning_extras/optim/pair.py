"""An optimizer with its scheduler, and that scheduler as Lightning needs to see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_extras.config.values import flag
from lightning_extras.optim.group_values import rates, scheduling
from lightning_extras.optim.schedule import Schedule


class OptimSched:
    """An optimizer and, optionally, its scheduler.

    Args:
        optim: The optimizer.
        sched: A scheduler of that optimizer.
        sched_on_epoch: Step the scheduler after each epoch, not after each update.
        monitor: The logged value that a plateau scheduler watches under Lightning.
    """

    def __init__(
        self,
        optim: Optimizer,
        sched: LRScheduler | None = None,
        sched_on_epoch: bool = False,
        *,
        monitor: str | None = None,
    ) -> None:
        if not isinstance(optim, Optimizer):
            raise ValueError(f"OptimSched: optim is {optim!r}. Pass an optimizer, as lx.build_optimizer returns.")
        if sched is not None and getattr(sched, "optimizer", None) is not optim:
            raise ValueError(
                f"OptimSched: sched is a {type(sched).__name__} that doesn't schedule this {type(optim).__name__}. "
                "Build the scheduler on the optimizer that it is paired with."
            )
        if monitor is not None and (sched is None or not needs_metric(sched)):
            raise ValueError(f"OptimSched: monitor is {monitor!r}, but sched is no plateau scheduler. Remove it.")
        self.optim, self.sched, self.monitor = optim, sched, monitor
        self.sched_on_epoch = flag(False if sched_on_epoch is None else sched_on_epoch, "OptimSched: sched_on_epoch")
        self._known = len(optim.param_groups)


def needs_metric(scheduler: LRScheduler) -> bool:
    """Tell whether the scheduler's step takes a metric."""
    if isinstance(scheduler, Schedule):
        return scheduler.setup.monitor is not None
    return isinstance(scheduler, ReduceLROnPlateau)


def step_scheduler(pair: OptimSched, metric: Any = None) -> None:
    """Step the pair's scheduler."""
    sched: Any = pair.sched
    if isinstance(sched, Schedule):
        sched.step(metric)
        return
    with scheduling(pair.optim, pair._known):  # noqa: SLF001
        sched.step(*[metric] * needs_metric(sched))


def count_update(pair: OptimSched, metric: Any = None) -> None:
    """Do what is due after an update: move a warm-up on, and step a per-step scheduler."""
    if isinstance(pair.sched, Schedule) and pair.sched.has_separate_warmup:
        pair.sched.count_update()
    if pair.sched is not None and not pair.sched_on_epoch:
        step_scheduler(pair, metric)


class SchedulerView(LRScheduler):
    """Presents a scheduler as one of `optimizer`, since Lightning refuses any of an optimizer that it doesn't hold.

    `action` is what a step does, and `holder` has the state.
    """

    def __init__(self, optimizer: Optimizer, action: Callable[..., None] | None, holder: LRScheduler | None) -> None:
        self.optimizer, self.action, self.holder = optimizer, action, holder

    def step(self, *metric: Any) -> None:
        if self.action is not None:
            self.action(*metric)

    def get_last_lr(self) -> list[Any]:
        return rates((self.holder or self).optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.holder is None else self.holder.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.holder is not None:
            self.holder.load_state_dict(state_dict)
