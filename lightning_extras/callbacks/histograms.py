"""The `Histograms` callback."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.packages import Callback
from lightning_extras._compat.patching import is_instance_of
from lightning_extras._utils.ranks import is_sharded
from lightning_extras._utils.rollback import KeepsSums, Undo
from lightning_extras.callbacks.batching import parts_of
from lightning_extras.config.patterns import read_patterns
from lightning_extras.monitoring.activations import Activations
from lightning_extras.monitoring.gradients import GradientProbe, check_trainer, loss_scale
from lightning_extras.monitoring.histograms import (
    check_settings,
    drawable,
    output_tags_of,
    summarize_named,
    tags_of,
    write_to_tensorboard,
    write_to_wandb,
)
from lightning_extras.monitoring.summaries import Summary
from lightning_extras.timing.durations import TIMED, parse_duration
from lightning_extras.timing.run_length import Trigger


class Histograms(Callback, KeepsSums):
    """Write histograms of the weights, their gradients and chosen layers' outputs to TensorBoard and Weights & Biases.

    Each `TensorBoardLogger` and `WandbLogger` of the Trainer gets them. It must have at least one.

    Args:
        every: How often: a number of optimizer steps, "1 epoch", "5%" or "10min".
        params: Patterns that narrow the choice of parameters.
        weights: Write the weights.
        gradients: Write the gradients: accumulated, unscaled and unclipped.
        max_samples: The most values of a tensor that shape its bars, or None for all. Statistics use all.
        activations: Patterns of the names of modules whose outputs to write too.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(callbacks=[lx.Histograms(every="500 steps", params="encoder.*", activations="encoder")])
    """

    def __init__(
        self,
        every: int | str = "1 epoch",
        params: list[str] | str | None = None,
        weights: bool = True,
        gradients: bool = True,
        max_samples: int | None = 65536,
        *,
        activations: list[str] | str | None = None,
    ) -> None:
        self._every = parse_duration(every, "Histograms: every", units=TIMED)
        self.every, self.weights, self.gradients = every, weights, gradients
        self.params = None if params is None else read_patterns(params, "Histograms: params")
        self.activations = activations
        self._watched = None if activations is None else read_patterns(activations, "Histograms: activations")
        self.max_samples = check_settings("Histograms", weights, gradients, max_samples, has_more=bool(activations))
        self._reset()

    def _reset(self) -> None:
        if self._activations is not None:
            self._activations.close()
        self._trigger: Trigger | None = None  # None on a rank that has nothing to do
        self._tags: dict[Tensor, str] = {}
        self._probe = GradientProbe(self._measure)
        self._ready: dict[str, Summary] = {}
        self._weights_due = False
        self._warned: set[str] = set()
        self._activations = None

    _watched: list[str] | None = None
    _activations: Activations | None = None
    _loaded: Mapping[str, Any] = {}  # a checkpoint's state, until training starts

    @property
    def state_key(self) -> str:
        settings = [self.every, self.params, self.weights, self.gradients, *filter(None, [self._watched])]
        return f"{type(self).__qualname__}({', '.join(map(repr, settings))})"

    def state_dict(self) -> dict[str, Any]:
        return {**self._loaded, **self._probe.state_dict(self._tags)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._loaded = {}
        if stage != "fit" or getattr(trainer, "fast_dev_run", False):
            return
        check_trainer(trainer, "Histograms")
        if not any(is_instance_of(logger, "TensorBoardLogger", "WandbLogger") for logger in trainer.loggers):
            raise ValueError(
                f"Histograms: the Trainer's loggers are {[type(logger).__name__ for logger in trainer.loggers]}, and "
                "none takes histograms. Add one: Trainer(logger=TensorBoardLogger('runs')), or a WandbLogger."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._reset()
        self._tags.update(tags_of(pl_module, self.params, "Histograms: params").items())
        if (sharded := any(map(is_sharded, self._tags))) or trainer.is_global_zero:
            self._trigger = Trigger(self._every, trainer, "Histograms: every", on_all_ranks=sharded)
            self._probe.load_state_dict(self._loaded, self._tags)
        if self._watched is not None:
            tags = output_tags_of(pl_module, self._watched, "Histograms: activations")
            self._activations = Activations(trainer, tags, self._every, self.max_samples, partial(parts_of, trainer))
        self._loaded = {}

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._activations is not None:
            self._activations.start_batch(batch_idx)

    def _lx_mark(self) -> Undo:
        return (lambda: None) if self._activations is None else self._activations.probe.mark()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            self._request_if_due(trainer)
            self._probe.after_backward(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._request_if_due(trainer)
        summaries = self._probe.before_step(trainer, optimizer)
        if any(summary.nonfinite for summary in summaries.values()) and (loss_scale(trainer) or 1) > 1:
            self._probe.requested.update(summaries)  # the scaler drops this step, so the next one counts
        else:
            self._ready |= {f"{self._tags[param]}/grad": summary for param, summary in summaries.items()}

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.is_last_batch and self._trigger is not None and self._trigger.every.unit == "epochs":
            self._request_if_due(trainer)  # the epoch's last batch may have had no step
        summaries, self._ready = self._ready, {}
        if self._activations is not None:
            summaries |= self._activations.end_batch()
        if self._weights_due:
            self._weights_due = False
            summaries |= summarize_named({tag: param for param, tag in self._tags.items()}, self.max_samples)
        if summaries and trainer.is_global_zero:
            _write(trainer, drawable(summaries, self._warned))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._activations is not None:
            self._activations.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._reset()

    def _request_if_due(self, trainer: Trainer) -> None:
        if self._trigger is not None and self._trigger.fires_after_next_step(trainer):
            self._weights_due = self.weights
            self._probe.request(trainer, self._tags if self.gradients else ())

    def _measure(self, gradients: Mapping[Tensor, Tensor], scale: float) -> dict[Tensor, Summary]:
        found = summarize_named({self._tags[param]: grad for param, grad in gradients.items()}, self.max_samples, scale)
        return {param: found[self._tags[param]] for param in gradients if self._tags[param] in found}


def _write(trainer: Trainer, summaries: Mapping[str, Summary]) -> None:
    loggers: list[Any] = trainer.loggers
    for logger in loggers:
        if is_instance_of(logger, "TensorBoardLogger"):
            write_to_tensorboard(logger.experiment, summaries, trainer.global_step)
        elif is_instance_of(logger, "WandbLogger"):
            write_to_wandb(logger, summaries, trainer.global_step)
