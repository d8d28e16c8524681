"""The `HealthMonitor` callback."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.logged_values import mark_logged_sums
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import Callback
from lightning_extras._compat.patching import require_names
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import is_sharded
from lightning_extras._utils.rollback import Mark, Rollback
from lightning_extras.callbacks.batching import parts_of
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.config.errors import list_some
from lightning_extras.config.patterns import parameter_names
from lightning_extras.config.values import choice, integer, number
from lightning_extras.monitoring.gradients import (
    GradientProbe,
    check_trainer,
    gradient_norms,
    loss_scale,
    update_ratios,
)
from lightning_extras.monitoring.nonfinite import NonFiniteCheck, drop_update
from lightning_extras.monitoring.spikes import Reading, SpikeCheck, read_update
from lightning_extras.optim.combined import phase_of
from lightning_extras.optim.inspection import children_of, needs_closure
from lightning_extras.outputs.counting import count_samples
from lightning_extras.timing.durations import TIMED, parse_duration
from lightning_extras.timing.run_length import Trigger

_PATIENCE = 50  # the steps after which a parameter without a gradient is named


class HealthMonitor(Callback):
    """Log gradient norms and update-to-weight ratios, and check every step for NaN, infinity and, if asked, spikes.

    Args:
        every: How often to log: a number of optimizer steps, "1 epoch", "5%" or "10min".
        on_nonfinite: "raise" stops before the update, and names the module. "skip" drops the update.
        max_skips: How many of an optimizer's updates in a row may be dropped. After that, NaN raises, and a spike's
            level counts as normal.
        on_spike: "skip" drops an update whose loss or gradient norm is far above those of the latest ones.
        spike_sigma: How many standard deviations above their mean it must be.
        spike_window: How many updates that mean is over. Nothing is dropped until half as many have been made.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(callbacks=[lx.HealthMonitor(every=100, on_nonfinite="skip", on_spike="skip")])
    """

    def __init__(
        self,
        every: int | str = 50,
        on_nonfinite: str = "raise",
        *,
        max_skips: int = 10,
        on_spike: str = "ignore",
        spike_sigma: float = 6,
        spike_window: int = 128,
    ) -> None:
        self._every = parse_duration(every, "HealthMonitor: every", units=TIMED)
        self.every = every
        self.on_nonfinite = choice(on_nonfinite, "HealthMonitor: on_nonfinite", ("raise", "skip"))
        self.max_skips = integer(max_skips, "HealthMonitor: max_skips", minimum=1)
        self.on_spike = choice(on_spike, "HealthMonitor: on_spike", ("ignore", "skip"))
        self.spike_sigma = number(spike_sigma, "HealthMonitor: spike_sigma", minimum=1)
        self.spike_window = integer(spike_window, "HealthMonitor: spike_window", minimum=4)
        self._skips_spikes = self.on_spike == "skip"
        self._check: NonFiniteCheck | None = None
        self._reset()

    def _reset(self) -> None:
        if self._check is not None:
            self._check.remove()
        if self._patches is not None:
            self._patches.close()
        self._check = self._patches = None
        self._spikes = None
        self._losses: dict[int | None, list[Tensor]] = {}  # of this update, by phase
        self._samples = 0  # of this update, on this rank
        self._rollback: Rollback | None = None  # None if no update can be dropped
        self._scoring: list[ScoringCallback] = []
        self._mark: Mark | None = None  # from before this update's first batch
        self._is_dropping = self._has_dropped = False  # in this update, and in this batch
        self._trigger: Trigger | None = None  # None on a rank that logs nothing
        self._names: dict[Tensor, str] = {}
        self._probe = GradientProbe(gradient_norms)
        self._norms: dict[Tensor, float] = {}
        self._weights_before: dict[Tensor, Tensor] = {}
        self._without_gradient: list[Tensor] = []
        self._first_step = 0
        self._skips: dict[str, int] = {}  # in a row, by the name of an optimizer's first parameter

    _skips_spikes = False
    _patches: ExitStack | None = None
    _spikes: SpikeCheck | None = None
    _loaded: Mapping[str, Any] = {}  # a checkpoint's state, until training starts

    @property
    def state_key(self) -> str:
        return f"{type(self).__qualname__}({self.every!r}, {self.on_nonfinite!r})"

    def state_dict(self) -> dict[str, Any]:
        skips = {name: count for name, count in self._skips.items() if count}
        own = {"skips": skips, "spikes": self._spikes and self._spikes.state_dict()}
        return {**self._loaded, **self._probe.state_dict(self._names), **{key: own[key] for key in own if own[key]}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}
        if stage == "fit":
            check_trainer(trainer, "HealthMonitor")
            if self.on_nonfinite == "skip" or self._skips_spikes:
                require_names("HealthMonitor's 'skip'", "lightning", trainer, loop.SKIP_NAMES)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()
        self._check = NonFiniteCheck(pl_module, partial(parts_of, trainer))
        self._names = {param: aliases[0] for param, aliases in parameter_names(pl_module).items()}
        self._first_step = trainer.global_step
        if self._skips_spikes:
            _refuse_repeated_evaluations(trainer)
            saved = self._loaded.get("spikes", {})
            self._spikes = SpikeCheck(self.spike_sigma, self.spike_window, self.max_skips, saved)
        if self.on_nonfinite == "skip" or self._skips_spikes:
            self._rollback, self._patches = Rollback(pl_module), ExitStack()
            self._scoring = callbacks_of(trainer, ScoringCallback)
            self._patches.enter_context(loop.around(trainer, Point.CLIP, self._clip))
        if (sharded := any(map(is_sharded, self._names))) or trainer.is_global_zero:
            self._trigger = Trigger(self._every, trainer, "HealthMonitor: every", on_all_ranks=sharded)
            self._without_gradient = [param for param in self._names if param.requires_grad]
            self._probe.load_state_dict(self._loaded, self._names)
        self._skips, self._loaded = dict(self._loaded.get("skips", {})), {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        assert self._check is not None
        if self._check.begin_batch(batch, batch_idx) and self._rollback is not None:
            sums = [scoring.mark() for scoring in self._scoring]
            self._mark, self._samples = self._rollback.mark([*sums, mark_logged_sums(trainer)]), 0
        length, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        if self._losses and pl_module.automatic_optimization and batch_idx % length == 0:
            self._losses = {}  # those of a turn that has made no update
        # An epoch's first update shows how many samples its last one lacks.
        if self._spikes is not None and not length <= batch_idx < batches - length < math.inf:
            self._samples += count_samples(batch) or 1

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        assert self._check is not None
        value = self._check.add_loss(loss)
        if self._spikes is not None:
            self._losses.setdefault(phase_of(trainer), []).append(value)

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
        reading = None
        if self._spikes is not None:
            losses = self._losses.pop(phase_of(trainer), [])
            reading = read_update(trainer, optimizer, self._names, losses, self._samples)
        is_finite = reading is not None and reading.is_finite
        if (place := self._check.check(trainer, optimizer, is_known_finite=is_finite)) is not None:
            self._skips[key] = self._skips.get(key, 0) + 1
            self._report(trainer, place, self._skips[key])
            self._drop(trainer, optimizer, self._skips[key])
            return
        self._skips[key] = 0
        if reading is not None and (in_a_row := self._check_for_spike(trainer, key, reading)):
            self._drop(trainer, optimizer, in_a_row)
            return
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
        self._restore_sums()
        if self._norms:
            self._log(trainer)
        if self._without_gradient and trainer.global_step - self._first_step >= _PATIENCE:
            self._warn_of_missing_gradients(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step - self._first_step > 1:
            self._warn_of_missing_gradients(trainer)
        self._end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end()

    def _end(self) -> None:
        self._loaded = self.state_dict()  # a checkpoint may follow, from which the run goes on
        self._reset()

    def _check_for_spike(self, trainer: Trainer, key: str, reading: Reading) -> int:
        """Return how many of the optimizer's updates in a row are dropped with this one, or 0 if it is kept."""
        assert self._spikes is not None
        if not reading.is_finite and (loss_scale(trainer) or 1) > 1:
            reading = reading.without_overflows()  # a scaler has those by design, but the loss may be a spike
        spike = self._spikes.check(key, reading, ends_epoch=trainer.is_last_batch)
        if spike is not None and trainer.is_global_zero:
            accepted = f"After {self.max_skips} dropped updates in a row (max_skips), this level counts as normal."
            outcome = "The update is dropped." if spike.skips else accepted
            warn(f"HealthMonitor: a spike at step {trainer.global_step}: {spike.description} {outcome}")
        return 0 if spike is None else spike.skips

    def _drop(self, trainer: Trainer, optimizer: Optimizer, in_a_row: int) -> None:
        assert self._mark is not None
        drop_update(trainer, optimizer)
        self._is_dropping = self._has_dropped = True
        self._mark.restore_tensors()
        if in_a_row == 1:  # if the next one fails too, these random numbers may be the cause
            self._mark.restore_random_state()
        for scoring in self._scoring:
            scoring.at_batch_end(self._restore_sums)

    def _restore_sums(self) -> None:
        """Take a dropped update out of the sums. That waits for the batch's end, since a manual step may log last."""
        if self._has_dropped and self._mark is not None:
            self._has_dropped = False
            self._mark.restore_sums()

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


def _refuse_repeated_evaluations(trainer: Trainer) -> None:
    for optimizer in filter(needs_closure, children_of(*trainer.optimizers)):
        raise ValueError(
            f"HealthMonitor: on_spike is 'skip', but {type(optimizer).__name__} evaluates the loss several times in a "
            "step, at other weights, and can't be stopped halfway. Use on_spike='ignore', or another optimizer."
        )
