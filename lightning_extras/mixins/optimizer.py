"""`OptimizerMixin`: `configure_optimizers` from a config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from lightning.pytorch import LightningModule

from lightning_extras._compat.callbacks import ensure_callback
from lightning_extras._compat.torch_internals import note_unflattened_ranks
from lightning_extras.callbacks.optimization import OptimizationCallback
from lightning_extras.config.specs import arguments_of
from lightning_extras.config.values import flag
from lightning_extras.mixins.base import Mixin
from lightning_extras.optim.build import build_drivers, format_plan
from lightning_extras.optim.combined import Phases
from lightning_extras.optim.factories import is_built
from lightning_extras.optim.hyperparameters import rate_factor, watched_values
from lightning_extras.optim.setups import AnyOptimizerConfig, OptimizerSetup, read_optimizers
from lightning_extras.optim.to_lightning import (
    as_one_optimizer,
    check_trainer_settings,
    for_automatic_optimization,
    for_manual_optimization,
)
from lightning_extras.resume.offered import ResumableModule
from lightning_extras.schedules.driver import ScheduleDriver
from lightning_extras.schedules.group_values import rates, set_values
from lightning_extras.scoring.names import LogNames


class OptimizerMixin(Mixin, ResumableModule):
    """Builds one optimizer or several, with their groups and schedules, and trains them without a manual loop.

    Example:
        >>> import lightning as L
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> class Net(lx.OptimizerMixin, L.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = nn.Linear(4, 3)
        ...         self.set_optimizer({"name": "adamw", "lr": 0.01, "no_decay": True, "scheduler": "cosine"})
        >>> print(Net().optimizer_plan())
        group             optimizer  tensors  parameters  lr    weight_decay  schedule
        default           AdamW      1        12          0.01  0.01          cosine per step
        default/no_decay  AdamW      1        3           0.01  0             cosine per step
    """

    _lx_optimizer_setups: dict[str, OptimizerSetup] | None = None
    _lx_optimizer_config: dict[str, dict[str, Any]] | None = None  # the setups in one spelling
    _lx_trainable_only = True
    _lx_rate_factor = 1.0  # the rate that `lr_find` suggested or the user assigned, over the configured one
    _lx_watched: Mapping[str, Any] = {}  # the hyperparameters that the optimizers follow, as they were then

    def set_optimizer(self, config: AnyOptimizerConfig | None, *, trainable_only: bool = True) -> None:
        """Choose the optimizers. Names and options are checked now, and patterns once the parameters exist.

        Args:
            config: An optimizer spec, or a mapping of labels to them. None is AdamW.
            trainable_only: With False, frozen parameters join their groups too, and train once they are unfrozen.
        """
        setups = read_optimizers("adamw" if config is None else config)
        self._lx_trainable_only = flag(trainable_only, "set_optimizer: trainable_only")
        self._lx_optimizer_setups = setups
        self._lx_optimizer_config = {label: setup.summary() for label, setup in setups.items()}
        self._lx_rate_factor, self._lx_watched = 1.0, self._lx_watched_values("hparams")

    def optimizer_plan(self) -> str:
        """Return a table of each group's optimizer, parameter count, rate, weight decay, clipping and schedules."""
        setups = self._lx_setups()
        return format_plan(self._lx_build_drivers(setups), setups, cast(LightningModule, self))

    def configure_optimizers(self) -> Any:
        """Build what `set_optimizer` was given."""
        module = cast(LightningModule, self)
        try:
            trainer = module.trainer
        except RuntimeError:
            raise RuntimeError(
                "configure_optimizers: schedules take their length from a Trainer, and the module has none. "
                "To look at the optimizers use optimizer_plan(), and for a plain loop lx.MultiOptim.from_config."
            ) from None
        drivers = self._lx_build_for_fit().values()
        if not module.automatic_optimization:
            return for_manual_optimization(drivers)
        return for_automatic_optimization(as_one_optimizer(drivers), drivers, trainer.check_val_every_n_epoch)

    def _lx_describe(self, section: str) -> dict[str, Any]:
        if section == "optimizer":
            return self._lx_optimizer_config or {}
        if section == "optimizer_arguments":
            return {label: arguments_of(one.spec) for label, one in (self._lx_optimizer_setups or {}).items()}
        return super()._lx_describe(section)

    def _lx_setups(self) -> dict[str, OptimizerSetup]:
        if self._lx_optimizer_setups is None:
            raise ValueError(f"{type(self).__name__} has no optimizer. Call self.set_optimizer('adamw') in __init__.")
        val_loss = LogNames.of(cast(LightningModule, self)).key("val", "loss")
        return {label: _watching_by_default(setup, val_loss) for label, setup in self._lx_optimizer_setups.items()}

    def _lx_build_drivers(self, setups: dict[str, OptimizerSetup]) -> dict[str, ScheduleDriver]:
        rates_now = {_rate_of(setup, self._lx_rate_factor) for setup in setups.values()}
        watched = {**self._lx_watched_values("hparams_initial"), **self._lx_watched}
        self._lx_scale_rates(rate_factor(watched, self._lx_watched_values("hparams"), rates_now))
        drivers = build_drivers(cast(LightningModule, self), setups, self._lx_trainable_only)
        for label, driver in drivers.items():
            if self._lx_rate_factor != 1 and not is_built(setups[label].spec):
                groups = driver.optimizer.param_groups
                set_values(groups, "lr", [rate * self._lx_rate_factor for rate in rates(groups)])
        return drivers

    def _lx_build_for_fit(self, phases: Phases | None = None) -> dict[str, ScheduleDriver]:
        module = cast(LightningModule, self)
        note_unflattened_ranks(module if module.trainer.model is None else module.trainer.model)
        callback = ensure_callback(module.trainer, OptimizationCallback)
        setups = callback.setups_in_force(self._lx_setups(), module)
        drivers = self._lx_build_drivers(setups)
        optimizers = [driver.optimizer for driver in drivers.values()]
        check_trainer_settings(module, setups.values(), optimizers)
        callback.attach(module, drivers, phases, self._lx_scale_rates)
        return drivers

    def _lx_scale_rates(self, factor: float) -> None:
        self._lx_rate_factor, self._lx_watched = self._lx_rate_factor * factor, self._lx_watched_values("hparams")

    def _lx_watched_values(self, source: str) -> dict[str, Any]:
        return watched_values(self, self._lx_optimizer_setups or {}, getattr(self, source, {}))


def _watching_by_default(setup: OptimizerSetup, monitor: str) -> OptimizerSetup:
    """Return the setup with this `monitor` in a plateau schedule whose spec names none."""
    schedule = setup.schedule
    if schedule is None or schedule.monitor is None or "monitor" in schedule.spec.fields:
        return setup
    return replace(setup, schedule=replace(schedule, monitor=monitor))


def _rate_of(setup: OptimizerSetup, factor: float) -> float | None:
    rate = setup.spec.options.get("lr")
    return rate * factor if isinstance(rate, int | float) else None
