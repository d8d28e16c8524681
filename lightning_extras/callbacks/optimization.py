"""The hidden callback that every mixin adds. Most of it is for `OptimizerMixin`."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import HiddenCallback, callbacks_of, is_sweeping, lr_finder_of, suggested_rate
from lightning_extras._compat.loop import Point
from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import keep_no_decay_marks
from lightning_extras._migrate.groups import earlier_setups, format_of_groups
from lightning_extras._utils.ranks import is_sharded, local_shard
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.checkpoints.nonfinite import WEIGHTS
from lightning_extras.checkpoints.reading import GROUPS_KEY, VERSION
from lightning_extras.config.patterns import parameter_names
from lightning_extras.optim.combined import Phases
from lightning_extras.optim.inspection import averaging_optimizers, parameters_of
from lightning_extras.optim.selection import name_some
from lightning_extras.optim.setups import OptimizerSetup
from lightning_extras.optim.to_lightning import SchedulerView
from lightning_extras.optim.unfrozen import averaging_unfrozen
from lightning_extras.schedules.driver import ScheduleDriver
from lightning_extras.schedules.group_values import Group, rates, set_values
from lightning_extras.schedules.rates import Schedule
from lightning_extras.scoring.names import LogNames
from lightning_extras.timing.run_length import RunLength, UpdateBudget

_TRAINING_POINT = "lx_training_point"  # in a saved optimizer's state of each parameter


class OptimizationCallback(HiddenCallback):
    """Takes a config's optimizers through a fit. It starts their schedules, and steps those that follow a validation.

    It goes before the user's callbacks, so that a file which a validation saves has that validation's step.
    """

    def __init__(self) -> None:
        self._drivers: Mapping[str, ScheduleDriver] = {}
        self._phases: Phases | None = None
        self._left_out: list[nn.Parameter] = []  # the parameters that no optimizer has
        self._has_schedulers = False
        self._pace: tuple[Any, ...] | None = None  # of the run that the schedules are fitted to
        self._is_validation_due = True  # False if it runs only because the Trainer is about to stop
        self._sweep: RateSweep | None = None  # until the result of `lr_find` has been taken
        self._averaging: list[Any] = []  # the optimizers with `train()` and `eval()`
        self._is_training = False  # if False, those may be in either mode
        self._patches = ExitStack()
        self._format_of_groups = VERSION

    def setups_in_force(self, setups: dict[str, OptimizerSetup], module: nn.Module) -> dict[str, OptimizerSetup]:
        """Return what to build this fit's optimizers from. A stored run keeps its groups."""
        if self._format_of_groups < VERSION and (earlier := earlier_setups(setups, module)):
            return earlier
        self._format_of_groups = VERSION
        return setups

    def attach(
        self,
        module: LightningModule,
        drivers: Mapping[str, ScheduleDriver],
        phases: Phases | None,
        scale_rates: Callable[[float], None],
    ) -> None:
        """Take this fit's optimizers. `scale_rates` gets the rate that `lr_find` suggests over the configured one."""
        optimizers = [driver.optimizer for driver in drivers.values()]
        self._drivers, self._phases, self._scale_rates = drivers, phases, scale_rates
        self._left_out = self._without_optimizer(list(module.parameters()))
        self._averaging, self._is_training = averaging_optimizers(optimizers), False
        self.on_train_batch_start = self._switch_to_training if self._averaging else None
        if finder := lr_finder_of(module.trainer):
            self._switch(module, training=True)  # the sweep runs without callbacks
            self._sweep = RateSweep(module, finder, optimizers, partial(is_sweeping, module.trainer, self))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()
        self._format_of_groups = VERSION
        if stage == "fit":
            keep_no_decay_marks(pl_module)
            self._patches.enter_context(averaging_unfrozen(trainer))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("optimizer_states") and not self._drivers:  # FSDP has built its optimizers by now
            self._format_of_groups = format_of_groups(checkpoint)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get("optimizer_states"):
            checkpoint[GROUPS_KEY] = self._format_of_groups

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_schedulers = bool(trainer.lr_scheduler_configs)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_suggested_rate()
        self._is_training = False
        if self._averaging:
            self._patches.enter_context(loop.around(trainer, Point.DUMP, partial(self._dump_average, pl_module)))
            self._resume_at_training_point(pl_module)
        left_out = self._without_optimizer(self._left_out)
        if trainer.global_step:  # a resumed `BaseFinetuning` puts its groups back, but leaves them frozen
            for param in set(self._left_out) - set(left_out):
                param.requires_grad_(True)
        self._left_out = left_out
        self.on_before_optimizer_step = self._check_left_out if left_out else None
        self._pace = None
        self._fit_schedules(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if RunLength.of(trainer).pace != self._pace:  # as when reloaded loaders grow
            self._fit_schedules(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(pl_module, training=False)  # until the next batch, so that a best file has the scored weights
        self._is_validation_due = not trainer.sanity_checking
        if self._is_validation_due and any(driver.on_validation for driver in self._drivers.values()):
            self._is_validation_due = not loop.validates_only_to_stop(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for driver in self._drivers.values():
            if driver.monitor is not None:
                batch = trainer.fit_loop.total_batch_idx
                driver.after_validation(trainer.callback_metrics, batch, is_due=self._is_validation_due)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Have Lightning pass over a plateau schedule in an epoch without the validation that it watches."""
        for config in trainer.lr_scheduler_configs if trainer.enable_validation else ():
            view = config.scheduler
            if config.monitor and isinstance(view, SchedulerView) and view.driver.on_epoch and view.driver.schedule:
                last, first = view.driver.schedule.validated_at, loop.first_batch_of_epoch(trainer)
                is_awaited = last is None and config.monitor not in trainer.callback_metrics
                is_stale = trainer.check_val_every_n_epoch is None and (last is None or last < first)
                is_validated = config.monitor.startswith("val") or LogNames.of(pl_module).is_of("val", config.monitor)
                if is_awaited or (is_stale and is_validated):
                    config.frequency = trainer.current_epoch + 2
                else:
                    config.frequency = (is_validated and trainer.check_val_every_n_epoch) or 1

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(pl_module, training=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._sweep = None  # the next fit must not take this one's result
        self._switch(pl_module, training=False)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._take_suggested_rate()  # a Tuner's fit ends before `on_train_start`
        self._patches.close()
        self._drivers, self._left_out, self._averaging = {}, [], []

    # Schedules

    def _take_suggested_rate(self) -> None:
        if self._sweep is not None:
            self._scale_rates(self._sweep.apply_suggestion())
            self._sweep = None

    def _fit_schedules(self, trainer: Trainer) -> None:
        if self._has_schedulers and not any(map(self._is_ours, trainer.lr_scheduler_configs)):
            return  # a callback has taken the rates over
        run, is_manual = RunLength.of(trainer), not trainer.lightning_module.automatic_optimization
        is_started, self._pace = self._pace is not None, run.pace
        if is_manual and len(self._drivers) > 1 and math.isfinite(run.max_steps):
            run = replace(run, max_steps=math.inf, max_epochs=math.inf)  # `max_steps` counts all optimizers together
        for label, driver in self._drivers.items():
            if driver.schedule is not None:
                for scoring in callbacks_of(trainer, ScoringCallback):
                    driver.schedule.directions = scoring.higher_is_better
                if driver.on_validation:
                    loop.check_validation_names(trainer, "`interval: validation`")
                    if not trainer.enable_validation:
                        raise driver.schedule.setup.spec.error(
                            "its interval is 'validation', but this run has none. Add one, or use `interval: epoch`."
                        )
            updates_per_step = self._phases.updates_per_step(label) if self._phases else (1,)
            budget = UpdateBudget(run, updates_per_step, (trainer.global_step, trainer.current_epoch))
            if is_started:
                driver.refit(budget)
            else:
                driver.start(None if trainer.fast_dev_run else budget)  # type: ignore[attr-defined]

    @staticmethod
    def _is_ours(config: Any) -> bool:
        return isinstance(config.scheduler, SchedulerView | Schedule)

    # Parameters that are unfrozen in mid-run

    def _without_optimizer(self, params: list[nn.Parameter]) -> list[nn.Parameter]:
        optimized = set(parameters_of(*(driver.optimizer for driver in self._drivers.values())))
        return [param for param in params if param not in optimized]

    def _check_left_out(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not any(param.requires_grad for param in self._left_out):
            return
        self._left_out = self._without_optimizer(self._left_out)
        if untrained := [param for param in self._left_out if param.requires_grad]:
            raise ValueError(
                f"optimizer: {name_some(untrained, parameter_names(pl_module))} became trainable, but no optimizer "
                "has them. Use set_optimizer(config, trainable_only=False), or add them with add_param_group."
            )

    # Optimizers that keep an average of the weights, which is what validation and saved files get

    def _switch_to_training(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._switch(pl_module, training=True)

    def _dump_average(self, module: nn.Module, dump: Callable[..., Any], weights_only: bool | None = None) -> Any:
        """Build a checkpoint with the average as its weights. Training goes on as if it had not."""
        if not self._is_training:
            return dump(weights_only=weights_only)
        owners = {param: optimizer for optimizer in self._averaging for param in parameters_of(optimizer)}
        states = {param: optimizer.state[param] for param, optimizer in owners.items() if optimizer.state.get(param)}
        points = {param: _copy(param) for param in states}
        self._switch(module, training=False)
        try:
            for param, state in states.items():
                owners[param].state[param] = {**state, _TRAINING_POINT: points[param]}
            checkpoint = dump(weights_only=weights_only)
            moved = {local_shard(param).data_ptr() for param in states}
            for weights in (checkpoint[key] for key in WEIGHTS if key in checkpoint):
                copies: dict[int, Tensor] = {}  # so that tied weights stay one
                for name, weight in weights.items():
                    if (address := _address(weight)) in moved:
                        weights[name] = copies[address] = copies[address] if address in copies else _copy(weight)
            return checkpoint
        finally:
            for param, state in states.items():
                owners[param].state[param] = state
            self._train_from(module, points)

    def _resume_at_training_point(self, module: nn.Module) -> None:
        states = {
            param: optimizer.state.get(param) or {}
            for optimizer in self._averaging
            for param in parameters_of(optimizer)
        }
        if points := {param: state.pop(_TRAINING_POINT) for param, state in states.items() if _TRAINING_POINT in state}:
            self._train_from(module, points)

    def _train_from(self, module: nn.Module, points: Mapping[Tensor, Tensor]) -> None:
        """`train()` alone leads back to the training point only to within rounding."""
        self._switch(module, training=True)
        with torch.no_grad():
            for param, point in points.items():
                param.copy_(point)

    def _switch(self, module: nn.Module, *, training: bool) -> None:
        if not self._averaging or (training and self._is_training):
            return
        self._is_training = training
        for part in module.modules():
            if is_instance_of(part, "FSDPModule"):  # after a forward pass alone, it would go on with its gathered copy
                cast(Any, part).reshard()
        for optimizer in self._averaging:
            if training:
                optimizer.train()
            else:
                optimizer.eval()


def _copy(weight: Tensor) -> Tensor:
    return weight.detach().clone() if is_sharded(weight) else weight.detach().to("cpu", copy=True)


def _address(weight: Any) -> int:
    is_dense = isinstance(weight, Tensor) and not hasattr(weight, "local_shards") and not weight.is_sparse
    return local_shard(weight).data_ptr() if is_dense else -1


class RateSweep:
    """Keeps the groups' rates in proportion under `lr_find`, which by itself gives all groups the same rate."""

    def __init__(
        self, module: LightningModule, finder: Any, optimizers: list[Optimizer], is_running: Callable[[], bool]
    ) -> None:
        self._finder, self._optimizers, self._is_running = finder, optimizers, is_running
        self._configured = rates(self._groups())
        self._swept_rates: list[float] = []  # the sweep's own rates, while one optimizer steps with scaled ones
        if not any(hasattr(module, name) or name in module.hparams for name in ("lr", "learning_rate")):
            module.lr = self._configured[0]  # type: ignore[assignment]  # lr_find refuses to run without one
        for optimizer in optimizers:
            ratios = [rate / (self._configured[0] or 1) for rate in rates(optimizer.param_groups)]
            optimizer.register_step_pre_hook(partial(self._scale_rates, ratios))
            optimizer.register_step_post_hook(self._restore_rates)

    def _groups(self) -> list[Group]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _scale_rates(self, ratios: list[float], optimizer: Optimizer, *_: Any) -> None:
        if self._is_running():
            self._swept_rates = rates(optimizer.param_groups)
            scaled = [rate * ratio for rate, ratio in zip(self._swept_rates, ratios, strict=False)]
            set_values(optimizer.param_groups, "lr", scaled)

    def _restore_rates(self, optimizer: Optimizer, *_: Any) -> None:
        set_values(optimizer.param_groups, "lr", self._swept_rates)
        self._swept_rates = []

    def apply_suggestion(self) -> float:
        """Scale the groups by the suggested rate over the configured one, and return that factor."""
        groups, suggested = self._groups(), suggested_rate(self._finder)
        # With `update_attr=False` the finder leaves the groups alone. Otherwise it gives each its suggestion.
        if not self._configured[0] or rates(groups) == self._configured or set(rates(groups)) != {suggested}:
            return 1.0
        factor = rates(groups)[0] / self._configured[0]
        set_values(groups, "lr", [rate * factor for rate in self._configured])
        return factor
