"""Turn optimizers with their schedulers into what `configure_optimizers` returns."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_extras.optim.combined import CombinedOptimizer
from lightning_extras.optim.group_values import rates
from lightning_extras.optim.inspection import starts_from_a_gradient
from lightning_extras.optim.pair import OptimSched, needs_metric, step_scheduler, steps_on_validation
from lightning_extras.optim.phases import AlternatingOptimizer
from lightning_extras.optim.scheduler import Schedule
from lightning_extras.optim.step_hooks import evaluate_before_each_step
from lightning_extras.optim.value_schedules import ValueSchedules


def as_one_optimizer(pairs: Collection[OptimSched]) -> Optimizer:
    """Return a lone optimizer itself, and several as a `CombinedOptimizer`."""
    if len(pairs) > 1:
        return CombinedOptimizer(pairs)
    optimizer = next(iter(pairs)).optim
    if starts_from_a_gradient(optimizer):
        evaluate_before_each_step(optimizer)
    return optimizer


def for_automatic_optimization(
    optimizer: Optimizer, pairs: Collection[OptimSched], val_every: int | None = 1
) -> tuple[list[Optimizer], list[dict[str, Any]]]:
    """Return the one optimizer that stands for `pairs`, and Lightning's configs for their schedulers.

    `val_every` is the number of epochs between validations.
    """
    alternating = isinstance(optimizer, AlternatingOptimizer)  # which steps the per-step schedulers itself
    configs: list[dict[str, Any]] = []
    for pair in pairs:
        if pair.sched is None:
            continue
        if needs_metric(pair.sched) and pair.monitor is None:
            raise ValueError("OptimSched: a plateau scheduler watches a logged value. Pass monitor='val_loss'.")
        if isinstance(pair.sched, Schedule) and pair.sched.has_separate_warmup:
            view = SchedulerView(optimizer, pair.sched, None if alternating else pair.sched.count_update, saves=False)
            configs.append({"scheduler": view, "interval": "step"})
        on_step = None if alternating and not pair.sched_on_epoch else partial(step_scheduler, pair)
        config: dict[str, Any] = {"scheduler": SchedulerView(optimizer, pair.sched, on_step, saves=True)}
        config["interval"] = "epoch" if pair.sched_on_epoch else "step"
        if pair.monitor is not None and not steps_on_validation(pair):
            config.update(reduce_on_plateau=True, monitor=pair.monitor)
            if pair.sched_on_epoch and pair.monitor.startswith("val"):
                config["frequency"] = val_every or 1
        configs.append(config)
    for values in (pair.value_schedules for pair in pairs if pair.value_schedules is not None and not alternating):
        configs.append(
            {"scheduler": SchedulerView(optimizer, values, values.count_update, saves=False), "interval": "step"}
        )
    # With different names, `LearningRateMonitor` would repeat every group for each scheduler.
    return [optimizer], [config | {"name": "lr"} for config in configs]


def for_manual_optimization(pairs: Collection[OptimSched]) -> tuple[list[Optimizer], list[LRScheduler]]:
    """Return the optimizers and schedulers themselves. Whatever counts updates moves on with each of those."""
    for pair in pairs:
        if isinstance(pair.sched, Schedule) and pair.sched.has_separate_warmup:
            pair.optim.register_step_post_hook(partial(_count_update, pair.sched))
        if pair.value_schedules is not None:
            pair.optim.register_step_post_hook(partial(_count_update, pair.value_schedules))
    return [pair.optim for pair in pairs], [pair.sched for pair in pairs if pair.sched is not None]


def _count_update(schedule: Schedule | ValueSchedules, *_: Any) -> None:
    schedule.count_update()


def schedulers_of(trainer: Trainer) -> list[tuple[LRSchedulerConfig, Any]]:
    """Return each scheduler that has a state in the Trainer's checkpoints, out of its view, with its config."""
    found = []
    for config in trainer.lr_scheduler_configs:
        if not isinstance(config.scheduler, SchedulerView):
            found.append((config, config.scheduler))
        elif config.scheduler.saves:
            found.append((config, config.scheduler.scheduler))
    return found


class SchedulerView(LRScheduler):
    """Presents `scheduler` as one of `optimizer`, since Lightning refuses those of optimizers that it doesn't hold.

    A step calls `on_step`. A schedule with a separate warm-up has two views, of which only one `saves` its state.
    The view of `ValueSchedules` saves nothing either, since its optimizer has its state.
    The rates that a view reports are those of the scheduler's own optimizer.
    """

    def __init__(
        self, optimizer: Optimizer, scheduler: Any, on_step: Callable[..., None] | None, *, saves: bool
    ) -> None:
        self.optimizer, self.scheduler, self._on_step, self.saves = optimizer, scheduler, on_step, saves
        if not hasattr(scheduler, "base_lrs"):  # torch's plateau and SequentialLR have none
            self.base_lrs = [group.get("initial_lr", group.get("lr")) for group in scheduler.optimizer.param_groups]

    def __getattr__(self, name: str) -> Any:
        if name in ("base_lrs", "last_epoch"):
            return getattr(self.scheduler, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def step(self, *metric: Any) -> None:
        if self._on_step is not None:
            self._on_step(*metric)

    def get_last_lr(self) -> list[Any]:
        return rates(self.scheduler.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict() if self.saves else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.saves:
            self.scheduler.load_state_dict(state_dict)
