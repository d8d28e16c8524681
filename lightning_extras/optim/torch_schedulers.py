"""The adapter for schedulers with a state: torch's classes and the user's own."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from lightning_extras.optim.group_values import rates
from lightning_extras.optim.schedule_setup import ScheduleSetup

Metric = float | Tensor | None


class TorchSchedulerAdapter:
    """Steps a scheduler that writes into the groups by itself. Call it inside `ScheduledGroups.edit`."""

    def __init__(self, scheduler: Any, *, needs_metric: bool) -> None:
        self.scheduler = scheduler
        self._needs_metric = needs_metric
        self._has_stepped = False

    @classmethod
    def build(cls, setup: ScheduleSetup, optimizer: Optimizer, lengths: dict[str, int]) -> TorchSchedulerAdapter:
        """Build the scheduler that a spec names, starting from the optimizer's present rates."""
        for group in optimizer.param_groups:
            group.pop("initial_lr", None)  # torch would start from this one
        options = setup.spec.options | lengths
        if setup.spec.target is OneCycleLR:
            options.setdefault("max_lr", rates(optimizer.param_groups))
        scheduler = setup.spec.target(optimizer, **options)
        if isinstance(scheduler, ReduceLROnPlateau) and setup.monitor is None:
            raise ValueError("a plateau schedule watches a logged value. Add `monitor: val_loss`.")
        return cls(scheduler, needs_metric=setup.monitor is not None)

    def step(self, metric: Metric) -> None:
        """Take one step."""
        if self._needs_metric:
            self.scheduler.step(metric)
        else:
            self.scheduler.step()
        self._has_stepped = True

    def advance(self, steps: int, metric: Metric) -> None:
        """Take steps for a schedule from a config, which holds its last rate and may begin before any update."""
        for _ in range(steps):
            if isinstance(self.scheduler, OneCycleLR) and self.scheduler.last_epoch + 1 >= self.scheduler.total_steps:
                return  # past its end it would rise again, and then raise
            if self._has_stepped:
                self.step(metric)
                continue
            with warnings.catch_warnings():  # a scaler may have skipped the first update, or it came before a resume
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.step(metric)
