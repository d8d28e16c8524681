"""The private names with which the mixins log a step's loss cheaply."""

from __future__ import annotations

from lightning.pytorch import Trainer
from torch import Tensor


def is_logging_step(trainer: Trainer) -> bool:
    """Tell whether `log_every_n_steps` falls on this batch. Lightning's count of steps is not `global_step`."""
    if not trainer._logger_connector.should_update_logs:
        return False
    return not (trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate())


def log_now(trainer: Trainer, values: dict[str, Tensor]) -> None:
    """Send values to the loggers at Lightning's step. `self.log` would keep them, and reread them at every batch."""
    trainer._logger_connector.log_metrics(values)
