"""`ScheduleDriver`: the owner of one optimizer's rates and other scheduled values."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_extras.config.errors import shown, suggest
from lightning_extras.schedules.group_values import Group, ScheduledGroups, set_values
from lightning_extras.schedules.rates import Schedule
from lightning_extras.schedules.torch_schedulers import Metric, advance, continue_plateau
from lightning_extras.schedules.values import ValueCurve, ValueSchedules
from lightning_extras.timing.run_length import UpdateBudget

# These keys of a group say what its parameters are, or which moments they have.
_STRUCTURE = {"params", "name", "amsgrad", "centered"}
# The keys that torch's schedulers write.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas", "base_momentum", "max_momentum")


def needs_metric(scheduler: LRScheduler | None) -> bool:
    """Return whether the scheduler's step takes a metric."""
    if isinstance(scheduler, Schedule):
        return scheduler.setup.monitor is not None
    return isinstance(scheduler, ReduceLROnPlateau)


class SchedulerProgress(NamedTuple):
    """How far a scheduler would be by now: the run's updates and epochs, and its own `steps`.

    `saved` is the state of the scheduler that it replaces, if there is one. A plateau's history comes from that.
    """

    scheduler: Any
    updates: int
    epochs: int
    steps: int
    saved: dict[str, Any] | None


class ScheduleDriver:
    """Starts and steps an optimizer's scheduler, its warm-up and its `schedules`, in a Trainer or in a plain loop.

    Attributes:
        schedule: The scheduler, if it is from a config.
        frozen_params: The parameters that a config gives to this optimizer once they are unfrozen.
        built: Each group's settings at the time of `note_settings`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        *,
        on_epoch: bool = False,
        monitor: str | None = None,
        curves: Sequence[ValueCurve] = (),
    ) -> None:
        self.optimizer, self.scheduler, self.on_epoch, self.monitor = optimizer, scheduler, on_epoch, monitor
        self.schedule = scheduler if isinstance(scheduler, Schedule) else None
        self.values = ValueSchedules(optimizer, curves) if curves else None
        self.has_separate_warmup = self.schedule is not None and self.schedule.has_separate_warmup
        self.on_validation = self.schedule is not None and self.schedule.setup.on_validation
        self.frozen_params: list[Tensor] = []
        self.built: list[Group] = []
        self._groups = ScheduledGroups(optimizer)

    def start(self, budget: UpdateBudget | None) -> None:
        """Fit the schedules to the run, and set the next update's values. A `fast_dev_run` has no budget."""
        if self.schedule is not None:
            self.schedule.start(budget)
        if self.values is not None:
            self.values.start(budget or UpdateBudget.very_long())

    def refit(self, budget: UpdateBudget) -> None:
        """Keep the schedules' places in a run whose epochs have other steps from now on."""
        if self.schedule is not None:
            self.schedule.refit(budget)
        if self.values is not None:
            self.values.start(budget)

    def count_update(self) -> None:
        """Move a warm-up and the other values on. Under manual optimization, the module steps the scheduler."""
        if self.values is not None:
            self.values.count_update()
        if self.schedule is not None and self.has_separate_warmup:
            self.schedule.count_update()

    def after_update(self, metric: Metric = None) -> None:
        """Count an update, and step a per-step scheduler. One that watches a metric steps only if it is given one."""
        self.count_update()
        if not self.on_epoch and (metric is not None or not needs_metric(self.scheduler)):
            self.step_scheduler(metric)

    def after_epoch(self, metric: Metric = None) -> None:
        """Step a per-epoch scheduler."""
        if self.on_epoch:
            self.step_scheduler(metric)

    def after_validation(self, logged: Mapping[str, Tensor], batch: int, *, is_due: bool) -> None:
        """Take a step of `interval: validation`, unless the validation after `batch` was an extra one."""
        if self.schedule is None:
            return
        self.schedule.follow_direction()  # now, since a resume may come between this and the schedule's step
        if is_due:
            if self.on_validation and self.monitor not in logged:
                path = f"{self.schedule.setup.spec.config_path}.monitor"
                raise ValueError(f"{path}: {shown(self.monitor)} is not logged. {suggest(self.monitor, logged)}")
            self.schedule.after_validation(logged.get(str(self.monitor)), batch)

    def step_scheduler(self, metric: Metric = None) -> None:
        """Step the scheduler, whatever its interval."""
        if self.schedule is not None:
            self.schedule.step(metric)
        elif self.scheduler is not None:
            with self._groups.edit():
                self.scheduler.step(*([metric] if needs_metric(self.scheduler) else []))  # type: ignore[arg-type]

    def state_dict(self) -> dict[str, Any] | None:
        """Return the scheduler's state, or None. The values and the position of `schedules` are in the optimizer's."""
        return None if self.scheduler is None else self.scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        """Load what `state_dict` gave."""
        if self.scheduler is not None:
            self.scheduler.load_state_dict(state)

    def note_settings(self) -> None:
        """Remember the groups' settings for `reconfigure`, before a checkpoint replaces them."""
        groups = self.optimizer.param_groups
        self.built = [copy.deepcopy({key: group[key] for key in group.keys() - _STRUCTURE}) for group in groups]

    def reconfigure(
        self, changed: Mapping[str, list[bool]], progress: list[SchedulerProgress] | None, old_rates: list[Any]
    ) -> None:
        """Bring back noted settings after a checkpoint has been loaded, and before `start`.

        `changed` says for each key which groups take it. With `progress`, the rates go back to the start of the run,
        and each scheduler goes from there to this step. `old_rates` are those that the saved run began with.
        """
        groups = self.optimizer.param_groups
        for key, is_new in changed.items():
            for group in groups[len(self.built) :]:  # added in mid-run, with the first group's value or its own
                if key in self.built[0] and group.get(key) == groups[0].get(key):
                    set_values([group], key, [self.built[0][key]])
            for group, built in itertools.compress(zip(groups, self.built, strict=False), is_new):
                if key in built:
                    set_values([group], key, [built[key]])
        if progress is None:
            return
        with self._groups.edit() as groups:
            for group, built in zip(groups, self.built, strict=True):
                group.pop("initial_lr", None)
                for key in filter(built.__contains__, _SCHEDULED):
                    group.setdefault(key, built[key])
                    set_values([group], key, [built[key]])
            for scheduler, updates, epochs, steps, saved in progress:
                if isinstance(scheduler, Schedule):
                    scheduler.start_at(updates, epochs, saved)
                elif saved is not None and needs_metric(scheduler):
                    continue_plateau(scheduler, saved, old_rates)
                else:
                    advance(scheduler, steps)
