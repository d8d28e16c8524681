"""Log a step's values cheaply through Lightning's private names, or through `self.log` if one of them is gone."""

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras._compat.names import has_name

NAMES = ("_logger_connector.should_update_logs", "_logger_connector.log_metrics", "fit_loop._should_accumulate")
LOSS = "train_loss_step"


def can_log_directly(trainer: Trainer) -> bool:
    """Return whether this Lightning has the private names, and hands out its own dicts of metrics and not copies."""
    shares_dicts = all(getattr(trainer, x) is getattr(trainer, x) for x in ("callback_metrics", "progress_bar_metrics"))
    return shares_dicts and all(has_name(trainer, name) for name in NAMES)


def is_due(trainer: Trainer, step_before_batch: int, *, directly: bool) -> bool:
    """Return whether the loggers get this batch's values."""
    if directly:
        return is_logging_step(trainer)
    every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return every > 0 and trainer.global_step // every > step_before_batch // every


def log_losses(trainer: Trainer, values: dict[str, Tensor], batch_idx: int, *, is_due: bool, directly: bool) -> None:
    """Show the values in the progress bar, and give the one called `LOSS` to the callbacks and the loggers too."""
    if not directly:
        has_bar = trainer.progress_bar_callback is not None
        for name, value in values.items():
            trainer.lightning_module.log(name, value, prog_bar=has_bar, logger=None if name == LOSS else False)
        return
    if LOSS in values:
        trainer.callback_metrics[LOSS] = values[LOSS]
        if is_due:
            log_now(trainer, {LOSS: values[LOSS]})
    if values and (is_due or batch_idx == 0) and trainer.progress_bar_callback is not None:
        trainer.progress_bar_metrics.update({name: value.item() for name, value in values.items()})


def log_metrics(trainer: Trainer, values: dict[str, Tensor], *, directly: bool) -> None:
    """Give values that are due to the callbacks and the loggers."""
    if directly:
        trainer.callback_metrics.update(values)
        log_now(trainer, values)
    else:
        for name, value in values.items():
            trainer.lightning_module.log(name, value)


def is_logging_step(trainer: Trainer) -> bool:
    """Return whether `log_every_n_steps` falls on this batch. Lightning's count of steps is not `global_step`."""
    if not trainer._logger_connector.should_update_logs:
        return False
    return not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def log_now(trainer: Trainer, values: dict[str, Tensor]) -> None:
    """Send values to the loggers at Lightning's step. `self.log` would keep them, and reread them at every batch."""
    trainer._logger_connector.log_metrics(values)
