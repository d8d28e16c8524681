"""The `HealthMonitor` callback."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.logged_values import mark_logged_sums
from lightning_extras._compat.loop import Point
from lightning_extras._compat.metric_states import mark_metric
from lightning_extras._compat.packages import Callback
from lightning_extras._compat.patching import require_names
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import is_sharded
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.config.errors import list_some
from lightning_extras.config.patterns import parameter_names
from lightning_extras.config.values import choice, integer
from lightning_extras.monitoring.gradients import GradientProbe, check_trainer, gradient_norms, update_ratios
from lightning_extras.monitoring.nonfinite import NonFiniteCheck
from lightning_extras.timing.durations import TIMED, parse_duration
from lightning_extras.timing.run_length import Trigger

_PATIENCE = 50  # the steps after which a parameter without a gradient is named


class HealthMonitor(Callback):
    """Log gradient norms and update-to-weight ratios, and check every step for NaN and infinity.

    Args:
        every: How often to log: a number of optimizer steps, "1 epoch", "5%" or "10min".
        on_nonfinite: "raise" stops before the update, and names the module. "skip" drops the update.
        max_skips: How many of an optimizer's updates in a row "skip" may drop before it raises.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(callbacks=[lx.HealthMonitor(every=100, on_nonfinite="skip")])
    """

    def __init__(self, every: int | str = 50, on_nonfinite: str = "raise", *, max_skips: int = 10) -> None:
        self._every = parse_duration(every, "HealthMonitor: every", units=TIMED)
        self.every = every
        self.on_nonfinite = choice(on_nonfinite, "HealthMonitor: on_nonfinite", ("raise", "skip"))
        self.max_skips = integer(max_skips, "HealthMonitor: max_skips", minimum=1)
        self._check: NonFiniteCheck | None = None
        self._reset()

    def _reset(self) -> None:
        if self._check is not None:
            self._check.remove()
        if self._patches is not None:
            self._patches.close()
        self._check = self._patches = None
        # What takes a dropped update's batches out of the epoch's values: the mixins', and the module's own.
        self._undo_scores: list[Callable[[], None]] = []
        self._undo_logged: list[Callable[[], None]] = []
        self._metrics: list[Metric] = []
        self._is_dropping = self._has_dropped = False  # in this update, and in this batch
        self._trigger: Trigger | None = None  # None on a rank that logs nothing
        self._names: dict[Tensor, str] = {}
        self._probe = GradientProbe(gradient_norms)
        self._norms: dict[Tensor, float] = {}
        self._weights_before: dict[Tensor, Tensor] = {}
        self._without_gradient: list[Tensor] = []
        self._first_step = 0
        self._skips: dict[str, int] = {}  # in a row, by the name of an optimizer's first parameter

    _patches: ExitStack | None = None
    _loaded: Mapping[str, Any] = {}  # a checkpoint's state, until training starts

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}({self.every!r}, {self.on_nonfinite!r})"

    def state_dict(self) -> dict[str, Any]:
        skips = {name: count for name, count in self._skips.items() if count}
        return {**self._loaded, **self._probe.state_dict(self._names), **({"skips": skips} if skips else {})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}
        if stage == "fit":
            check_trainer(trainer, "HealthMonitor")
            if self.on_nonfinite == "skip":
                require_names("HealthMonitor's 'skip'", "lightning", trainer, loop.SKIP_NAMES)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()
        self._check = NonFiniteCheck(pl_module, undo=self.on_nonfinite == "skip")
        self._names = {param: aliases[0] for param, aliases in parameter_names(pl_module).items()}
        self._first_step = trainer.global_step
        if self.on_nonfinite == "skip":
            self._metrics = [module for module in pl_module.modules() if isinstance(module, Metric)]
            self._patches = ExitStack()
            self._patches.enter_context(loop.around(trainer, Point.CLIP, self._clip))
        if (sharded := any(map(is_sharded, self._names))) or trainer.is_global_zero:
            self._trigger = Trigger(self._every, trainer, "HealthMonitor: every", on_all_ranks=sharded)
            self._without_gradient = [param for param in self._names if param.requires_grad]
            self._probe.load_state_dict(self._loaded, self._names)
        self._skips, self._loaded = dict(self._loaded.get("skips", {})), {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._check is not None
        if self._check.begin_batch(batch, batch_idx) and self.on_nonfinite == "skip":
            self._undo_scores = [scoring.mark() for scoring in callbacks_of(trainer, ScoringCallback)]
            self._undo_logged = [mark_logged_sums(trainer), *map(mark_metric, self._metrics)]

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        assert self._check is not None
        self._check.add_loss(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            self._request_if_due(trainer)
            self._probe.after_backward(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        assert self._check is not None
        self._is_dropping = False
        self._request_if_due(trainer)
        first = next((group["params"][0] for group in optimizer.param_groups if group["params"]), None)
        key = self._names.get(first, "")  # type: ignore[arg-type]  # it differs for each phase of alternating optimizers
        if (place := self._check.check(trainer, optimizer)) is not None:
            self._skips[key] = self._skips.get(key, 0) + 1
            self._report(trainer, place, self._skips[key])
            self._check.drop(trainer, optimizer)
            self._is_dropping = self._has_dropped = True
            for undo in self._undo_scores:
                undo()
            return
        self._skips[key] = 0
        if self._without_gradient:
            self._without_gradient = [param for param in self._without_gradient if param.grad is None]
        norms = self._probe.before_step(trainer, optimizer)
        if all(map(math.isfinite, norms.values())):
            self._norms |= norms
            self._weights_before |= {param: param.detach().clone() for param in norms}
        else:
            self._probe.requested.update(norms)  # the scaler drops this step, so the next one counts

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._has_dropped:  # only now, since a manual step may log after its update
            self._has_dropped = False
            for undo in self._undo_logged:
                undo()
        if self._norms:
            self._log(trainer)
        if self._without_gradient and trainer.global_step - self._first_step >= _PATIENCE:
            self._warn_of_missing_gradients(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step - self._first_step > 1:
            self._warn_of_missing_gradients(trainer)
        self._reset()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._reset()

    def _clip(self, clip: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        if not self._is_dropping:  # clipping by value fails without gradients
            clip(*arguments, **keywords)

    def _request_if_due(self, trainer: Trainer) -> None:
        if self._trigger is not None and self._trigger.fires_after_next_step(trainer):
            self._probe.request(trainer, self._names)

    def _report(self, trainer: Trainer, place: str, in_a_row: int) -> None:
        found = f"HealthMonitor: at step {trainer.global_step}, NaN or infinity first appeared in {place}."
        if self.on_nonfinite == "raise":
            raise FloatingPointError(f"{found} The update was not made; on_nonfinite='skip' would go on without it.")
        if in_a_row > self.max_skips:
            raise FloatingPointError(f"{found} Giving up, after {self.max_skips} dropped updates in a row (max_skips).")
        if trainer.is_global_zero:
            warn(f"{found} The update is dropped.")

    def _log(self, trainer: Trainer) -> None:
        ratios = update_ratios(self._weights_before)
        values = {"health/grad_norm": math.hypot(*self._norms.values())}
        values |= {f"grad_norm/{self._names[param]}": value for param, value in self._norms.items()}
        values |= {f"update_ratio/{self._names[param]}": value for param, value in ratios.items()}
        self._norms, self._weights_before = {}, {}
        for logger in trainer.loggers:
            logger.log_metrics(values, step=trainer.global_step)

    def _warn_of_missing_gradients(self, trainer: Trainer) -> None:
        names = [self._names[param] for param in self._without_gradient if param.requires_grad]
        self._without_gradient = []
        if names and trainer.is_global_zero:
            steps = trainer.global_step - self._first_step
            warn(
                f"HealthMonitor: no gradient has reached {list_some(names, 20)} in {steps} steps. "
                "Use them in the loss, or freeze them with requires_grad_(False)."
            )
