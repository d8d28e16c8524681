"""The `HealthMonitor` callback."""

from __future__ import annotations

import math
import warnings
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras.config.patterns import parameter_names
from lightning_extras.config.values import choice, integer
from lightning_extras.monitoring.gradients import GradientCatcher, Interval, is_sharded, refuse_flat_shards
from lightning_extras.monitoring.guard import Guard
from lightning_extras.monitoring.norms import gradient_norms, update_ratios
from lightning_extras.timing.durations import TIMED, parse_duration

_PATIENCE = 50  # the steps after which a parameter without a gradient is named


class HealthMonitor(Callback):
    """Log gradient norms and update-to-weight ratios, and check every step for NaN and infinity.

    Args:
        every: How often to log: a number of optimizer steps, "1 epoch", "5%" or "10min".
        on_nonfinite: "raise" stops before the weights are spoilt, with the module's name. "skip" drops the update.
        max_skips: How many of an optimizer's updates in a row "skip" may drop before it raises.
    """

    def __init__(self, every: int | str = 50, on_nonfinite: str = "raise", *, max_skips: int = 10) -> None:
        self._every = parse_duration(every, "HealthMonitor: every", units=TIMED)
        self.every = every
        self.on_nonfinite = choice(on_nonfinite, "HealthMonitor: on_nonfinite", ("raise", "skip"))
        self.max_skips = integer(max_skips, "HealthMonitor: max_skips", minimum=1)
        self._guard: Guard | None = None
        self._reset()

    def _reset(self) -> None:
        if self._guard is not None:
            self._guard.remove()
        self._guard = None
        self._interval: Interval | None = None  # None on a rank that logs nothing
        self._names: dict[Tensor, str] = {}
        self._catcher = GradientCatcher(gradient_norms)
        self._norms: dict[Tensor, float] = {}
        self._before: dict[Tensor, Tensor] = {}
        self._unreached: list[Tensor] = []
        self._first_step = 0
        self._skips: dict[int, int] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            refuse_flat_shards(trainer, "HealthMonitor")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()
        self._guard = Guard(pl_module, undo=self.on_nonfinite == "skip")
        self._names = {param: aliases[0] for param, aliases in parameter_names(pl_module).items()}
        self._first_step = trainer.global_step
        if (sharded := is_sharded(self._names)) or trainer.is_global_zero:
            self._interval = Interval(self._every, trainer, "HealthMonitor: every", agree=sharded)
            self._unreached = [param for param in self._names if param.requires_grad]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._guard is not None
        self._guard.begin_batch(batch, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        assert self._guard is not None
        self._guard.add_loss(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            self._arm(trainer)
            self._catcher.after_backward(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        assert self._guard is not None
        self._arm(trainer)
        key = id(optimizer.param_groups[0])  # tells the phases of alternating optimizers apart too
        if (place := self._guard.check(trainer, optimizer)) is not None:
            self._skips[key] = self._skips.get(key, 0) + 1
            self._report(trainer, place, self._skips[key])
            self._guard.drop(trainer, optimizer)
            return
        self._skips[key] = 0
        if self._unreached:
            self._unreached = [param for param in self._unreached if param.grad is None]
        norms = self._catcher.before_step(trainer, optimizer)
        if all(map(math.isfinite, norms.values())):
            self._norms |= norms
            self._before |= {param: param.detach().clone() for param in norms}
        else:
            self._catcher.wanted.update(norms)  # the scaler drops this step, so the next one counts

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._norms:
            self._log(trainer)
        if self._unreached and trainer.global_step - self._first_step >= _PATIENCE:
            self._name_unreached(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step - self._first_step > 1:
            self._name_unreached(trainer)
        self._reset()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._reset()

    def _arm(self, trainer: Trainer) -> None:
        if self._interval is not None and self._interval.ends(trainer):
            self._catcher.want(trainer, self._names)

    def _report(self, trainer: Trainer, place: str, in_a_row: int) -> None:
        found = f"HealthMonitor: at step {trainer.global_step}, NaN or infinity first appeared in {place}."
        if self.on_nonfinite == "raise":
            raise FloatingPointError(f"{found} The update was not made; on_nonfinite='skip' would go on without it.")
        if in_a_row > self.max_skips:
            raise FloatingPointError(f"{found} Giving up, after {self.max_skips} dropped updates in a row (max_skips).")
        if trainer.is_global_zero:
            warnings.warn(f"{found} The update is dropped.", stacklevel=2)

    def _log(self, trainer: Trainer) -> None:
        total = math.hypot(*self._norms.values())
        values = {
            "health/grad_norm": total,
            **{f"grad_norm/{self._names[param]}": value for param, value in self._norms.items()},
            **{f"update_ratio/{self._names[param]}": value for param, value in update_ratios(self._before).items()},
        }
        self._norms, self._before = {}, {}
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)

    def _name_unreached(self, trainer: Trainer) -> None:
        names, self._unreached = [self._names[param] for param in self._unreached if param.requires_grad], []
        if names and trainer.is_global_zero:
            listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
            warnings.warn(
                f"HealthMonitor: no gradient has reached {listed} in {trainer.global_step - self._first_step} steps. "
                "Use them in the loss, or freeze them with requires_grad_(False).",
                stacklevel=2,
            )
