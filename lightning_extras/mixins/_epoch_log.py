"""The hidden callback that logs and saves each stage's sums, and the base of the mixins that add to them."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_extras._compat import epoch_log, pickles, step_logging
from lightning_extras.distributed import alone, gather
from lightning_extras.losses.settings import LossSettings
from lightning_extras.losses.targets import TargetCheck
from lightning_extras.metrics.settings import MetricSettings
from lightning_extras.mixins._hooks import HiddenCallback, ensure_callback
from lightning_extras.mixins._padding import padded_size
from lightning_extras.mixins._stage_metrics import StageMetrics, run_step, stage_in_step
from lightning_extras.mixins._stages import NO_LOSSES, NO_METRICS, metrics_of
from lightning_extras.mixins._update_weights import UpdateWeights
from lightning_extras.optim.inspection import children_of, needs_closure
from lightning_extras.outputs.shapes import upcast

CHECKPOINT_KEY = "lightning_extras_epoch_log"
FORMAT = 2  # format 1 had a confusion matrix for `iou`
F = TypeVar("F", bound=Callable[..., Any])


def compiler_disabled(method: F) -> F:
    """Keep `torch.compile` out of a method whose changing Python state would make it compile again and again."""
    return cast(F, torch.compiler.disable(method))


class EpochLogging(epoch_log.TrainerWatcher):
    """The base of the mixins that log. It puts their hidden callbacks on any Trainer that takes the module."""

    # `set_loss` and `set_metrics` replace these. They are not submodules, so they add nothing to the `state_dict`.
    _lx_losses, _lx_metrics = NO_LOSSES, NO_METRICS  # for training, and for each stage that has none of its own
    _lx_stage_losses: Mapping[str, LossSettings] = {}
    _lx_stage_metrics: Mapping[str, MetricSettings] = {}

    def _lx_attach(self, trainer: Trainer) -> None:
        ensure_callback(trainer, EpochLog)
        ensure_callback(trainer, UpdateWeights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickles.upgrade_module(state))  # type: ignore[misc]

    @compiler_disabled
    def _log_mean(self, name: str, value: Tensor, batch_size: int) -> None:
        """Add a batch's mean to `<stage>_<name>`, the epoch's mean over all samples and ranks."""
        if (stage := stage_in_step(self)) is not None:
            value = stage.step_values[f"train_{name}_step"] = upcast(value.detach().reshape(()))
            stage.trackers(self).means.add(name, value * batch_size, batch_size)


@dataclass
class _RunState:
    """What `EpochLog` holds during one call of `fit`, `validate` or `test`."""

    training: StageMetrics
    evaluation: dict[int | None, StageMetrics] = field(default_factory=dict)  # by dataloader, until they are logged
    current: StageMetrics | None = None  # the stage of the batch that is under way
    repeats: StageMetrics | None = None  # takes, and never logs, the further evaluations of a batch by SAM or LBFGS
    has_stepped: bool = False  # in this training batch
    epoch: int | None = None  # the unfinished epoch that the training sums belong to
    restored: dict[str, Any] | None = None  # the checkpoint's sums, until training starts
    saves_alone: bool = False  # whether a checkpoint may now be saved without the other ranks
    logs_directly: bool = False
    modules: list[EpochLogging] = field(default_factory=list)  # those that log in training
    global_step: int = 0  # at the start of the batch
    targets: TargetCheck = field(default_factory=TargetCheck)
    patches: ExitStack = field(default_factory=ExitStack)

    def run_step(self, *arguments: Any, **keywords: Any) -> Any:
        """Run a step for the current stage. The Tuner's trial runs have none, since it removes the callbacks."""
        stage = self.current
        if stage is self.training and self.repeats is not None and stage.updates is not None:
            if self.has_stepped:
                stage.updates.keep_loss()
                stage = self.repeats
                stage.reset()
            self.has_stepped = True
        return run_step(stage, *arguments, **keywords)

    def recent_metrics(self) -> StageMetrics | None:
        """Return the training metrics since the last logged step, if any module has set `on_step`."""
        wanted = any(metrics_of(module, "train").on_step for module in self.modules)
        return self.training.recent if wanted else None

    def run_requeue_handler(self, handler: Callable[..., Any], *arguments: Any) -> None:
        """Let Lightning's SLURM handler save without the other ranks, which the signal may reach at another point."""
        self.saves_alone = True
        try:
            handler(*arguments)
        finally:
            self.saves_alone = False


class EpochLog(HiddenCallback):
    """Picks the `StageMetrics` for each step, logs it at the end of the epoch, and saves it in checkpoints.

    It goes before the user's callbacks, so that those can monitor what it logs.
    """

    def __init__(self) -> None:
        self._run = _RunState(StageMetrics(None, "train"))
        self._in_bar: dict[str, bool] = {}  # by logged name. Lightning refuses another choice in a later epoch.
        self.higher_is_better: dict[str, bool | None] = {}  # by logged name, for plateau schedules

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochLog, ()  # a Trainer is pickled only on its way to new processes, which start a new run

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.patches.close()
        self._run = _RunState(StageMetrics(pl_module, "train"))
        epoch_log.wrap_steps(trainer.strategy, self._run.run_step, self._run.patches)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.patches.close()
        self._run = _RunState(StageMetrics(None, "train"))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._run.patches.close()
        self._run.saves_alone = True

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        run.logs_directly = step_logging.can_log_directly(trainer)
        epoch_log.wrap_requeue_handler(trainer.strategy, run.run_requeue_handler)
        run.modules = [module for module in pl_module.modules() if isinstance(module, EpochLogging)]
        recent = run.training.recent = StageMetrics(pl_module, "train")
        if pl_module.automatic_optimization:
            run.training.updates = ensure_callback(trainer, UpdateWeights)
            run.training.updates.start_run(trainer)
            if any(needs_closure(child) for optimizer in trainer.optimizers for child in children_of(optimizer)):
                run.repeats = StageMetrics(pl_module, "train")
                run.repeats.updates = run.training.updates
        restored, run.restored = run.restored, None
        if restored is not None and len(restored["ranks"]) == trainer.world_size:
            run.epoch = restored["epoch"]
            run.training.load_state_dict(restored["ranks"][trainer.global_rank])
            if "recent" in restored:
                recent.load_state_dict(restored["recent"][trainer.global_rank])
        elif restored is not None and restored["epoch"] is not None and trainer.is_global_zero:
            warnings.warn(
                f"The checkpoint lacks the running sums of {trainer.world_size} ranks, so the training values of the "
                "resumed epoch cover only the batches that remain.",
                stacklevel=1,
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        run = self._run
        if batch_idx == 0 or trainer.current_epoch != run.epoch:  # a resume may skip on_train_epoch_start
            run.training.reset()
            run.epoch = trainer.current_epoch
        run.current, run.global_step, run.has_stepped = run.training, trainer.global_step, False
        if run.training.updates is not None:
            run.training.updates.start_batch(batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run = self._run
        run.current, values, updates = None, run.training.step_values, run.training.updates
        if updates is not None and (loss := updates.end_batch()) is not None:
            values[step_logging.LOSS] = loss
        if trainer.barebones:
            return
        is_due = step_logging.is_due(trainer, run.global_step, directly=run.logs_directly)
        step_logging.log_losses(trainer, values, batch_idx, is_due=is_due, directly=run.logs_directly)
        values.pop(step_logging.LOSS, None)  # the next batch may have no loss
        if is_due and updates is not None and trainer.loggers:  # logging waits for the device anyway
            updates.warn_if_inexact()
        if is_due and (recent := run.recent_metrics()) is not None:
            with alone(trainer.world_size == 1):
                metrics = {f"train_{name}_step": value for name, value in recent.compute(for_step=True).items()}
            recent.reset()
            step_logging.log_metrics(trainer, metrics, directly=run.logs_directly)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        run.current = None  # a hook may have cut the last batch short
        if run.epoch == trainer.current_epoch:
            self._log(run.training, trainer)
            run.targets.warn()
        if trainer.is_last_batch:  # otherwise max_steps cut the epoch short, and a later run may finish it
            run.training.reset()
            run.epoch = None

    # Validation and test. Lightning passes `dataloader_idx` only if there are several, and then adds suffixes too.

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        run = self._run
        if dataloader_idx not in run.evaluation:
            stage = "test" if trainer.testing else "val"
            run.evaluation[dataloader_idx] = StageMetrics(pl_module, stage, dataloader_idx)
        run.current = run.evaluation[dataloader_idx]
        run.current.padded_size = padded_size(trainer, dataloader_idx or 0, batch_idx)

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        self._run.current = None
        # `validate` and `test` give a value to one loader's results and column only if it is logged in its batches.
        if dataloader_idx is not None and trainer.state.fn != "fit":
            lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            if batch_idx + 1 == lengths[dataloader_idx]:
                self._log(self._run.evaluation.pop(dataloader_idx), trainer, in_batch=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stages, self._run.evaluation = self._run.evaluation, {}
        with warnings.catch_warnings():
            # A monitored name must exist in the sanity check too, but warnings about its few batches would mislead.
            if trainer.sanity_checking:
                warnings.simplefilter("ignore", UserWarning)
            for stage in stages.values():
                self._log(stage, trainer)
        self._run.targets.warn()  # only now, since each loader may have the targets of another output

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _log(self, stage: StageMetrics, trainer: Trainer, *, in_batch: bool = False) -> None:
        if trainer.barebones:
            return
        with alone(trainer.world_size == 1):
            values = stage.compute()
            if not trainer.sanity_checking:
                self._run.targets.note(stage.has_targets())
        suffix = "" if stage.dataloader_idx is None or in_batch else f"/dataloader_idx_{stage.dataloader_idx}"
        shows_all = stage.stage != "train" and len(values) <= 4
        for name, value in values.items():
            key = f"{stage.stage}_{name}{suffix}"
            self.higher_is_better[key] = stage.higher_is_better(name)
            in_bar = shows_all or name == "loss" or ("loss" not in values and name.endswith("loss"))
            stage.root.log(
                key,
                value.to(stage.root.device),  # NCCL syncs no CPU tensor
                prog_bar=self._in_bar.setdefault(key, in_bar),
                on_step=False,
                on_epoch=True,
                add_dataloader_idx=in_batch,
                batch_size=1,
                # All ranks have the same value. Lightning warns unless it syncs too, and the maximum changes no bit.
                sync_dist=True,
                reduce_fx="max",
            )

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        run = self._run
        if run.restored is not None:  # saved again before training went on
            checkpoint[CHECKPOINT_KEY] = run.restored
        elif (recent := run.recent_metrics()) is not None or run.epoch is not None:
            stages = {"ranks": run.training} if recent is None else {"ranks": run.training, "recent": recent}
            checkpoint[CHECKPOINT_KEY] = {"format": FORMAT, "epoch": run.epoch}
            for key, stage in stages.items():
                state = stage.state_dict()
                is_alone = run.saves_alone or trainer.world_size == 1
                checkpoint[CHECKPOINT_KEY][key] = [state] if is_alone else gather(state)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        restored = self._run.restored = checkpoint.get(CHECKPOINT_KEY) if trainer.state.fn == "fit" else None
        if restored is not None and restored["format"] > FORMAT:
            raise ValueError(
                f"The checkpoint's running sums have format {restored['format']}, and this version reads up to "
                f"{FORMAT}. Upgrade lightning-extras."
            )
