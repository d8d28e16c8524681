"""From a checked config to optimizers with schedules, and from those to what `configure_optimizers` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras.config.patterns import parameter_names
from lightning_extras.optim.combined import CombinedOptimizer
from lightning_extras.optim.group_values import Group
from lightning_extras.optim.groups import PlannedGroup, assign_parameters, plan_groups, split_late_group
from lightning_extras.optim.optimizers import build_from_plan
from lightning_extras.optim.pair import OptimSched, SchedulerView, needs_metric, step_scheduler
from lightning_extras.optim.schedule import Schedule
from lightning_extras.optim.setups import OptimizerSetup

LightningConfig = tuple[list[Optimizer], list[dict[str, Any]]]


@dataclass
class Assembly:
    """The pairs by label, and for each parameter left out as frozen, the index of the pair that it would join."""

    pairs: dict[str, OptimSched]
    optimizer_by_param: dict[Tensor, int]


def assemble(model: nn.Module, setups: Mapping[str, OptimizerSetup], *, trainable_only: bool = True) -> Assembly:
    """Build every optimizer of a config. Their schedules wait for `start`."""
    names = parameter_names(model)
    if not any(param.requires_grad or not trainable_only for param in names):
        raise ValueError(
            f"optimizer: {type(model).__name__} has no trainable parameter. "
            "Unfreeze some, or call configure_model() first if that builds them."
        )
    assembly = Assembly({}, {})
    for index, (label, params) in enumerate(assign_parameters(setups, names).items()):
        setup = setups[label]
        plan = plan_groups(label, setup, params, names)
        optimizer = build_from_plan(setup, plan, names, trainable_only=trainable_only)
        waiting: dict[Tensor, PlannedGroup] = {
            p: planned for planned in plan for p in planned.params if trainable_only and not p.requires_grad
        }
        if waiting:
            optimizer.add_param_group = partial(_add_by_plan, optimizer, waiting)  # type: ignore[method-assign]
            assembly.optimizer_by_param.update(dict.fromkeys(waiting, index))
        if (schedule := setup.schedule) is None:
            assembly.pairs[label] = OptimSched(optimizer)
        else:
            scheduler = Schedule(optimizer, schedule)
            assembly.pairs[label] = OptimSched(optimizer, scheduler, schedule.on_epoch, monitor=schedule.monitor)
    return assembly


def _add_by_plan(optimizer: Optimizer, plan: Mapping[Tensor, PlannedGroup], param_group: Group) -> None:
    """Give parameters that are unfrozen later the `groups` and `no_decay` that the config has for them."""
    for group in split_late_group(param_group, plan, len(optimizer.param_groups)):
        type(optimizer).add_param_group(optimizer, group)


def for_automatic_optimization(
    pairs: Sequence[OptimSched],
    optimizer_by_param: Mapping[Tensor, int],
    *,
    alternating: bool = False,
    val_every: int | None = 1,
) -> LightningConfig:
    """Return one optimizer and the scheduler configs.

    Alternating phases count their own updates. Validation values are new only in every `val_every`th epoch.
    """
    if not pairs:
        raise ValueError("MultiOptim: it holds no optimizer. Append an OptimSched first.")
    optimizer = pairs[0].optim
    if len(pairs) > 1 or alternating:
        _name_groups([pair.optim for pair in pairs])
        optimizer = CombinedOptimizer([pair.optim for pair in pairs], optimizer_by_param)
    configs: list[dict[str, Any]] = []
    for pair in pairs:
        if pair.sched is None:
            continue
        if needs_metric(pair.sched) and pair.monitor is None:
            raise ValueError("OptimSched: a plateau scheduler watches a logged value. Pass monitor='val_loss'.")
        if isinstance(pair.sched, Schedule) and pair.sched.has_separate_warmup:
            view = SchedulerView(optimizer, None if alternating else pair.sched.count_update, None)
            configs.append({"scheduler": view, "interval": "step"})
        action = None if alternating and not pair.sched_on_epoch else partial(step_scheduler, pair)
        configs.append(
            {
                "scheduler": SchedulerView(optimizer, action, pair.sched),
                "interval": "epoch" if pair.sched_on_epoch else "step",
                "reduce_on_plateau": pair.monitor is not None,
                "monitor": pair.monitor,
                "frequency": (val_every or 1) if pair.sched_on_epoch and str(pair.monitor).startswith("val") else 1,
            }
        )
    # One name for all, or `LearningRateMonitor` would repeat every group for each scheduler.
    return [optimizer], [config | {"name": "lr"} for config in configs]


def for_manual_optimization(pairs: Sequence[OptimSched]) -> tuple[list[Optimizer], list[Any]]:
    """Return the optimizers and schedulers themselves. A warm-up that the user's steps don't count counts itself."""
    for pair in pairs:
        if isinstance(pair.sched, Schedule) and pair.sched.has_separate_warmup:
            pair.optim.register_step_post_hook(partial(_count_update, pair.sched))
    return [pair.optim for pair in pairs], [pair.sched for pair in pairs if pair.sched is not None]


def _count_update(schedule: Schedule, *_: Any) -> None:
    schedule.count_update()


def _name_groups(optimizers: Sequence[Optimizer]) -> None:
    """Give each group a name of its own, which `LearningRateMonitor` shows."""
    seen: Counter[str] = Counter()
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            name = group.get("name", type(optimizer).__name__)
            seen[name] += 1
            group["name"] = name if seen[name] == 1 else f"{name}-{seen[name]}"
