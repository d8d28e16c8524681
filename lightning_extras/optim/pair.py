"""An optimizer with its scheduler."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_extras.config.errors import shown
from lightning_extras.config.values import flag
from lightning_extras.optim.group_values import ScheduledGroups
from lightning_extras.optim.schedule_setup import refuse_timm_scheduler
from lightning_extras.optim.scheduler import Schedule
from lightning_extras.optim.torch_schedulers import Metric, TorchSchedulerAdapter
from lightning_extras.optim.value_schedules import ValueSchedules


class OptimSched:
    """An optimizer and, optionally, its scheduler.

    Args:
        optim: The optimizer.
        sched: A scheduler of that optimizer.
        sched_on_epoch: Step the scheduler after each epoch, not after each update.
        monitor: The logged value that a plateau scheduler watches under Lightning.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> sgd = torch.optim.SGD(nn.Linear(2, 1).parameters(), lr=0.1)
        >>> pair = lx.OptimSched(sgd, torch.optim.lr_scheduler.StepLR(sgd, 30), sched_on_epoch=True)
        >>> lx.MultiOptim([pair]).get_lr(0, 0)
        0.1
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
            raise ValueError(f"OptimSched: optim is {shown(optim)}. Pass an optimizer, as lx.build_optimizer returns.")
        if sched is not None and getattr(sched, "optimizer", None) is not optim:
            raise ValueError(
                f"OptimSched: sched is a {type(sched).__name__} that doesn't schedule this {type(optim).__name__}. "
                "Build the scheduler on the optimizer that it is paired with."
            )
        refuse_timm_scheduler(sched)
        if monitor is not None and not needs_metric(sched):
            raise ValueError(f"OptimSched: monitor is {shown(monitor)}, but sched is no plateau scheduler. Remove it.")
        self.optim, self.sched, self.monitor = optim, sched, monitor
        self.sched_on_epoch = flag(False if sched_on_epoch is None else sched_on_epoch, "OptimSched: sched_on_epoch")
        self.scheduled_groups = ScheduledGroups(optim)
        self.frozen_params: list[Tensor] = []  # those that a config gives to this optimizer once they are unfrozen
        self.value_schedules: ValueSchedules | None = None  # from a config


def needs_metric(scheduler: LRScheduler | None) -> bool:
    """Return whether the scheduler's step takes a metric."""
    if isinstance(scheduler, Schedule):
        return scheduler.setup.monitor is not None
    return isinstance(scheduler, ReduceLROnPlateau)


def steps_on_validation(pair: OptimSched) -> bool:
    """Return whether the pair's schedule has `interval: validation`, for which Lightning has no step."""
    return isinstance(pair.sched, Schedule) and pair.sched.setup.on_validation


def step_scheduler(pair: OptimSched, metric: Metric = None) -> None:
    """Step the pair's scheduler."""
    if isinstance(pair.sched, Schedule):
        pair.sched.step(metric)
        return
    with pair.scheduled_groups.edit():
        TorchSchedulerAdapter(pair.sched, needs_metric=needs_metric(pair.sched)).step(metric)


def after_update(pair: OptimSched, metric: Metric = None) -> None:
    """Move a warm-up and the other values on, and step a per-step scheduler."""
    if pair.value_schedules is not None:
        pair.value_schedules.count_update()
    if isinstance(pair.sched, Schedule) and pair.sched.has_separate_warmup:
        pair.sched.count_update()
    if pair.sched is not None and not pair.sched_on_epoch:
        step_scheduler(pair, metric)
