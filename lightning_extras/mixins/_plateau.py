"""The hidden callback that gives plateau schedules their direction, and steps them after each validation."""

from lightning.pytorch import LightningModule, Trainer

from lightning_extras._compat import fit_loop
from lightning_extras.config.errors import shown, suggest
from lightning_extras.mixins._epoch_log import EpochLog
from lightning_extras.mixins._hooks import HiddenCallback
from lightning_extras.optim.scheduler import Schedule


class PlateauCallback(HiddenCallback):
    """Goes before `ModelCheckpoint`, so that a file which a validation saves has that validation's step."""

    def __init__(self) -> None:
        self._schedules: list[Schedule] = []
        self._is_due = True  # whether this validation would run if the Trainer weren't about to stop

    def attach(self, schedules: list[Schedule]) -> None:
        """Note this fit's schedules that watch a value."""
        self._schedules = schedules

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for schedule in self._schedules:
            schedule.directions = _directions(trainer)
            if schedule.setup.on_validation:
                fit_loop.check_validation_names(trainer, "`interval: validation`")
                if not trainer.enable_validation:
                    raise schedule.setup.spec.error(
                        "its interval is 'validation', but this run has none. Add one, or use `interval: epoch`."
                    )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(schedule.setup.on_validation for schedule in self._schedules):
            self._is_due = not trainer.sanity_checking and not fit_loop.validates_only_to_stop(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for schedule in self._schedules:
            schedule.follow_direction()  # now, since a resume may come between this and the schedule's step
            if not schedule.setup.on_validation or not self._is_due:
                continue
            monitor = str(schedule.setup.monitor)
            if monitor not in trainer.callback_metrics:
                raise ValueError(
                    f"{schedule.setup.spec.config_path}.monitor: {shown(monitor)} is not logged. "
                    f"{suggest(monitor, trainer.callback_metrics)}"
                )
            schedule.after_validation(trainer.callback_metrics[monitor], trainer.fit_loop.total_batch_idx)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._schedules = []

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._schedules = []


def _directions(trainer: Trainer) -> dict[str, bool | None]:
    """Return the live record of which logged metrics are better when higher. Only the mixins fill it."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((callback.higher_is_better for callback in callbacks if isinstance(callback, EpochLog)), {})
