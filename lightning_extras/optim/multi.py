"""`MultiOptim`: several optimizers with their schedulers, for a plain loop or for Lightning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_extras.config.errors import shown
from lightning_extras.config.values import flag, integer
from lightning_extras.optim.build import build_drivers
from lightning_extras.optim.inspection import check_optimizer_state, parameters_of
from lightning_extras.optim.setups import AnyOptimizerConfig, read_optimizers
from lightning_extras.optim.steps import ClosureSteps
from lightning_extras.optim.to_lightning import as_one_optimizer, for_automatic_optimization
from lightning_extras.schedules.driver import ScheduleDriver, needs_metric
from lightning_extras.schedules.setups import refuse_timm_scheduler
from lightning_extras.schedules.torch_schedulers import Metric
from lightning_extras.timing.run_length import RunLength, UpdateBudget


@dataclass(frozen=True, eq=False)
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

    optim: Optimizer
    sched: LRScheduler | None = None
    sched_on_epoch: bool = False
    monitor: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        optim, sched, monitor = self.optim, self.sched, self.monitor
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
        if self.sched_on_epoch is not None:
            flag(self.sched_on_epoch, "OptimSched: sched_on_epoch")


class MultiOptim:
    """Several optimizers, each with its scheduler, that train disjoint parameters from one loss.

    Args:
        pairs: The optimizers, each in an `OptimSched`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> model = nn.Linear(2, 1)
        >>> multi = lx.MultiOptim.from_config(model, {"matrix": {"name": "sgd", "params": "weight"}, "rest": "adam"})
        >>> model(torch.ones(2)).backward()
        >>> multi.step()
        >>> multi.zero_grad()
    """

    def __init__(self, pairs: Iterable[OptimSched] = ()) -> None:
        self._pairs: list[OptimSched] = []
        self._drivers: list[ScheduleDriver] = []  # one for each pair
        for pair in pairs:
            self.append(pair)

    @classmethod
    def from_config(
        cls,
        model: nn.Module,
        config: AnyOptimizerConfig,
        *,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        trainable_only: bool = True,
    ) -> MultiOptim:
        """Build the optimizers and schedules of a config, as `set_optimizer` takes it.

        Args:
            model: The module to train.
            config: An optimizer spec, or a mapping of labels to them.
            total_steps: The run's length, for schedules that depend on it.
            steps_per_epoch: The length of an epoch, for durations in epochs.
            trainable_only: Leave out frozen parameters.
        """
        steps, batches = _count(total_steps, "total_steps"), _count(steps_per_epoch, "steps_per_epoch")
        budget = UpdateBudget(RunLength(batches=batches, max_steps=steps))
        drivers = list(build_drivers(model, read_optimizers(config), trainable_only).values())
        for driver in drivers:
            if driver.schedule is not None and driver.on_validation:
                raise driver.schedule.setup.spec.error(
                    "`interval: validation` needs lx.OptimizerMixin. In a plain loop, write `interval: epoch`, "
                    "and call epoch(metric=...) after each validation."
                )
            driver.start(budget)
        multi = cls(OptimSched(one.optimizer, one.scheduler, one.on_epoch, monitor=one.monitor) for one in drivers)
        multi._drivers = drivers  # these have the config's `schedules` too
        return multi

    def append(self, optim_sched: OptimSched) -> None:
        """Add a pair. A parameter that another optimizer trains already raises."""
        if not isinstance(optim_sched, OptimSched):
            raise ValueError(f"MultiOptim: got a {type(optim_sched).__name__}. Wrap it: lx.OptimSched(optimizer).")
        for index, pair in enumerate(self):
            if shared := set(parameters_of(pair.optim)) & set(parameters_of(optim_sched.optim)):
                raise ValueError(
                    f"MultiOptim: optimizers {index} and {len(self)} share {len(shared)} parameters, which each step "
                    "would update twice. Give each parameter to one optimizer."
                )
        self._pairs.append(optim_sched)
        on_epoch, monitor = bool(optim_sched.sched_on_epoch), optim_sched.monitor
        self._drivers.append(ScheduleDriver(optim_sched.optim, optim_sched.sched, on_epoch=on_epoch, monitor=monitor))

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> OptimSched:
        return self._pairs[index]

    def __iter__(self) -> Iterator[OptimSched]:
        return iter(self._pairs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear all gradients."""
        for pair in self:
            pair.optim.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, metric: Metric = None) -> None:
        """Step each optimizer, and then its per-step scheduler.

        Args:
            closure: It is evaluated before the first optimizer's step, and by optimizers that need it, such as LBFGS.
            metric: The value that a per-step plateau scheduler watches.
        """
        self._require_metric(metric, on_epoch=False)
        steps = ClosureSteps(closure)
        for driver in self._drivers:
            steps.step(driver.optimizer)
            driver.after_update(metric)

    def epoch(self, epoch: int | None = None, *, metric: Metric = None) -> None:
        """Step the per-epoch schedulers.

        Args:
            epoch: Step them until they stand at this epoch. The default is one step.
            metric: The value that a plateau scheduler watches.
        """
        self._require_metric(metric, on_epoch=True)
        due = [
            (driver, 1 if epoch is None or needs_metric(driver.scheduler) else epoch - driver.scheduler.last_epoch)
            for driver in self._drivers
            if driver.scheduler is not None and driver.on_epoch
        ]
        if any(steps < 0 for _, steps in due):
            raise ValueError(f"MultiOptim.epoch: the schedulers are past epoch {epoch}. To go back, load a state.")
        for driver, steps in due:
            for _ in range(steps):
                driver.after_epoch(metric)

    def _require_metric(self, metric: Metric, *, on_epoch: bool) -> None:
        if metric is None and any(one.on_epoch == on_epoch and needs_metric(one.scheduler) for one in self._drivers):
            method = "epoch" if on_epoch else "step"
            raise ValueError(f"MultiOptim.{method}: a plateau scheduler needs the value that it watches. Pass metric=.")

    def get_lr(self, optim_index: int, param_index: int) -> float:
        """Return the rate of one group of one optimizer."""
        optimizer = self[optim_index].optim
        if (rate := optimizer.param_groups[param_index].get("lr")) is None:
            raise ValueError(f"MultiOptim.get_lr: optimizer {optim_index}, {type(optimizer).__name__}, has no rate.")
        return float(rate)

    def state_dict(self) -> dict[str, Any]:
        """Return `optim_states` and `sched_states`, with None where there is no scheduler."""
        return {
            "optim_states": [pair.optim.state_dict() for pair in self],
            "sched_states": [driver.state_dict() for driver in self._drivers],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` gave. A mismatch raises before anything changes."""
        for key in ("optim_states", "sched_states"):
            if (count := len(state_dict.get(key, ()))) != len(self):
                raise ValueError(
                    f"MultiOptim: it holds {len(self)} optimizers, but {key!r} has {count}. Build the same."
                )
        states = list(zip(self._drivers, state_dict["optim_states"], state_dict["sched_states"], strict=True))
        for index, (driver, optim_state, sched_state) in enumerate(states):
            check_optimizer_state(driver.optimizer, optim_state, f"MultiOptim[{index}]")
            _check_scheduler_state(driver.scheduler, sched_state, f"MultiOptim[{index}]")
        for driver, optim_state, sched_state in states:
            driver.optimizer.load_state_dict(optim_state)
            driver.load_state_dict(sched_state)

    def to_lightning(self) -> Any:
        """Return this from `configure_optimizers` to train all the optimizers under automatic optimization."""
        if not self._pairs:
            raise ValueError("MultiOptim: it holds no optimizer. Append an OptimSched first.")
        return for_automatic_optimization(as_one_optimizer(self._drivers), self._drivers)


def _count(value: int | None, name: str) -> float:
    return math.inf if value in (None, math.inf) else integer(value, f"MultiOptim.from_config: {name}", minimum=1)


def _check_scheduler_state(scheduler: Any, state: Mapping[str, Any] | None, config_path: str) -> None:
    """Refuse a state from another kind of scheduler, or from none."""
    own, saved = _public_keys(None if scheduler is None else scheduler.state_dict()), _public_keys(state)
    if own != saved:
        raise ValueError(
            f"{config_path}: its scheduler's state has {own}, and the saved one {saved}. "
            "Build the same schedulers as the run that saved it."
        )


def _public_keys(state: Mapping[str, Any] | None) -> list[str] | None:
    return None if state is None else sorted(key for key in state if not key.startswith("_"))
