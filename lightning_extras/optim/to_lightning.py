"""Turn optimizers with their schedulers into what `configure_optimizers` returns, if the Trainer can run them."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_extras._compat.patching import is_instance_of
from lightning_extras.optim.combined import SPARSE_CLIPPING, AlternatingOptimizer, CombinedOptimizer
from lightning_extras.optim.inspection import (
    children_of,
    has_own_state_dict,
    needs_closure,
    scaler_of,
    starts_from_a_gradient,
)
from lightning_extras.optim.setups import OptimizerSetup
from lightning_extras.optim.steps import CLOSURE_WITH_ACCUMULATION, CLOSURE_WITH_SCALER, evaluate_before_each_step
from lightning_extras.schedules.driver import ScheduleDriver, needs_metric
from lightning_extras.schedules.group_values import rates
from lightning_extras.timing.run_length import RunLength


def as_one_optimizer(drivers: Collection[ScheduleDriver]) -> Optimizer:
    """Return a lone optimizer itself, and several as a `CombinedOptimizer`."""
    if len(drivers) > 1:
        return CombinedOptimizer(drivers)
    optimizer = next(iter(drivers)).optimizer
    if starts_from_a_gradient(optimizer):
        evaluate_before_each_step(optimizer)
    return optimizer


def for_automatic_optimization(
    optimizer: Optimizer, drivers: Collection[ScheduleDriver], val_every: int | None = 1
) -> tuple[list[Optimizer], list[dict[str, Any]]]:
    """Return the one optimizer that stands for `drivers`, and Lightning's configs for their schedulers.

    `val_every` is the number of epochs between validations.
    """
    alternating = isinstance(optimizer, AlternatingOptimizer)  # which steps the per-step schedulers itself
    configs: list[dict[str, Any]] = []
    last: list[dict[str, Any]] = []
    for driver in drivers:
        if needs_metric(driver.scheduler) and driver.monitor is None:
            raise ValueError("OptimSched: a plateau scheduler watches a logged value. Pass monitor='val_loss'.")
        # Lightning finds each state by its place in this list. The first per-step view moves the driver on.
        after_update: Callable[..., None] | None = None if alternating else driver.after_update
        if driver.has_separate_warmup:
            configs.append({"scheduler": SchedulerView(optimizer, driver, after_update), "interval": "step"})
            after_update = None
        if driver.scheduler is not None:
            on_step: Callable[..., None] | None = driver.after_epoch
            if not driver.on_epoch:
                on_step = None if alternating else driver.step_scheduler
            if not driver.on_epoch and driver.monitor is None:
                on_step, after_update = after_update, None
            config: dict[str, Any] = {"scheduler": SchedulerView(optimizer, driver, on_step, saves=True)}
            config["interval"] = "epoch" if driver.on_epoch else "step"
            if driver.monitor is not None and not driver.on_validation:
                config.update(reduce_on_plateau=True, monitor=driver.monitor)
                if driver.on_epoch and driver.monitor.startswith("val"):
                    config["frequency"] = val_every or 1
            configs.append(config)
        if driver.values is not None and not alternating:
            last.append({"scheduler": SchedulerView(optimizer, driver, after_update), "interval": "step"})
    # With different names, `LearningRateMonitor` would repeat every group for each scheduler.
    return [optimizer], [config | {"name": "lr"} for config in configs + last]


def for_manual_optimization(drivers: Collection[ScheduleDriver]) -> tuple[list[Optimizer], list[LRScheduler]]:
    """Return the optimizers and schedulers themselves. Whatever counts updates moves on with each of those."""
    for driver in drivers:
        if driver.has_separate_warmup or driver.values is not None:
            driver.optimizer.register_step_post_hook(partial(_count_update, driver))
    return [one.optimizer for one in drivers], [one.scheduler for one in drivers if one.scheduler is not None]


def _count_update(driver: ScheduleDriver, *_: Any) -> None:
    driver.count_update()


def drivers_of(trainer: Trainer) -> list[ScheduleDriver]:
    """Return a driver for each of the Trainer's optimizers, or for each one inside a combined optimizer."""
    views = [config.scheduler for config in trainer.lr_scheduler_configs]
    known = {view.driver.optimizer: view.driver for view in views if isinstance(view, SchedulerView)}
    return [known.get(optimizer) or ScheduleDriver(optimizer) for optimizer in children_of(*trainer.optimizers)]


def schedulers_of(trainer: Trainer) -> list[tuple[LRSchedulerConfig, Any]]:
    """Return each scheduler that has a state in the Trainer's checkpoints, out of its view, with its config."""
    found: list[tuple[LRSchedulerConfig, Any]] = []
    for config in trainer.lr_scheduler_configs:
        if not isinstance(config.scheduler, SchedulerView):
            found.append((config, config.scheduler))
        elif config.scheduler.saves:
            found.append((config, config.scheduler.driver.scheduler))
    return found


class SchedulerView(LRScheduler):
    """Presents a driver as a scheduler of `optimizer`. Lightning refuses those of optimizers that it doesn't hold.

    A step calls `on_step`. A driver has a view for its scheduler, which `saves` the state, and further ones for a
    separate warm-up and for `schedules`. The rates that a view reports are those of the driver's own optimizer.
    """

    def __init__(
        self, optimizer: Optimizer, driver: ScheduleDriver, on_step: Callable[..., None] | None, *, saves: bool = False
    ) -> None:
        self.optimizer, self.driver, self._on_step, self.saves = optimizer, driver, on_step, saves
        if not hasattr(driver.scheduler, "base_lrs"):  # torch's plateau and SequentialLR have none
            groups: list[Any] = driver.optimizer.param_groups
            self.base_lrs = [group.get("initial_lr", group.get("lr")) for group in groups]

    def __getattr__(self, name: str) -> Any:
        if name in ("base_lrs", "last_epoch"):
            return getattr(self.driver.scheduler or self.driver.values, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def step(self, *metric: Any) -> None:
        if self._on_step is not None:
            self._on_step(*metric)

    def get_last_lr(self) -> list[Any]:
        return rates(self.driver.optimizer.param_groups)

    def state_dict(self) -> dict[str, Any]:
        return (self.saves and self.driver.state_dict()) or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.saves:
            self.driver.load_state_dict(state_dict)


def check_trainer_settings(
    module: LightningModule, setups: Iterable[OptimizerSetup], optimizers: list[Optimizer]
) -> None:
    """Refuse Trainer settings with which these optimizers would crash in the first step, or silently train wrongly."""
    trainer = module.trainer
    if len(optimizers) > 1 and trainer.strategy.handles_gradient_accumulation:
        raise ValueError(
            f"strategy: {type(trainer.strategy).__name__} wraps one optimizer in its own engine, and there are "
            f"{len(optimizers)}. Use one optimizer with `groups`, or DDP or FSDP2."
        )
    for optimizer in filter(needs_closure, optimizers):
        if scaler_of(trainer) is not None:
            raise ValueError(CLOSURE_WITH_SCALER.format(type(optimizer).__name__))
        if max(RunLength.of(trainer).accumulation.values()) > 1:
            raise ValueError(CLOSURE_WITH_ACCUMULATION.format(type(optimizer).__name__))
    if is_instance_of(trainer.strategy, "ModelParallelStrategy", "FSDPStrategy"):
        for optimizer in filter(has_own_state_dict, optimizers):
            if hasattr(optimizer, "consolidate_state_dict") or "param_groups" not in optimizer.state_dict():
                raise ValueError(
                    f"strategy: {type(trainer.strategy).__name__} can't save the state of {type(optimizer).__name__}, "
                    "which has a form of its own. Use DDP, or an optimizer that is no wrapper."
                )
    for setup in setups:
        if setup.clipping and trainer.gradient_clip_val:
            raise setup.clipping.error(
                f"and the Trainer's gradient_clip_val={trainer.gradient_clip_val} would both clip. Keep one of them."
            )
        if setup.clipping and is_instance_of(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy"):
            raise setup.clipping.error(f"can't see all gradients under {type(trainer.strategy).__name__}. Use FSDP2.")
    overrides_clipping = sum("configure_gradient_clipping" in vars(base) for base in type(module).__mro__) > 1
    if trainer.gradient_clip_val and not overrides_clipping:
        embeddings = [item for item in module.modules() if isinstance(item, nn.Embedding | nn.EmbeddingBag)]
        if any(item.sparse and item.weight.requires_grad for item in embeddings):
            _try_sparse_clipping(by_value=trainer.gradient_clip_algorithm == "value")


def _try_sparse_clipping(*, by_value: bool) -> None:
    """Raise unless torch can clip sparse gradients. Only newer releases can, and only by norm."""
    probe = torch.zeros(2, 2, device="cpu", requires_grad=True)
    probe.grad = torch.ones_like(probe).to_sparse(1)
    try:
        (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)([probe], 1.0)
    except NotImplementedError as error:
        raise ValueError(SPARSE_CLIPPING) from error
