"""The hidden callback of the mixins that log losses and metrics."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_extras._compat import logged_values, loop
from lightning_extras._compat.callbacks import HiddenCallback
from lightning_extras._compat.loop import Point
from lightning_extras._compat.patching import require_names
from lightning_extras._compat.torch_internals import share_buffers_now
from lightning_extras._migrate.checkpoints import upgrade
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import gather_from, ranks_taken_over, without_collectives
from lightning_extras._utils.rollback import Undo
from lightning_extras.checkpoints.reading import SUMS_KEY, TERMS_KEY, VERSION
from lightning_extras.optim.inspection import children_of, needs_closure
from lightning_extras.outputs import checks
from lightning_extras.outputs.counting import Source, coming_from, flat_loaders
from lightning_extras.scoring.repeats import index_of_repeat, with_last_sample_alone
from lightning_extras.scoring.settings import ScoredModule, metrics_of
from lightning_extras.scoring.stage import STEP_LOSS, StageMetrics, TargetCheck, run_step
from lightning_extras.scoring.unrounded import Unrounded
from lightning_extras.scoring.update_weights import UpdateWeights


@dataclass
class _RunState:
    """What `ScoringCallback` holds during one call of `fit`, `validate` or `test`."""

    training: StageMetrics
    evaluation: dict[int | None, StageMetrics] = field(default_factory=dict)  # by dataloader, until they are logged
    current: StageMetrics | None = None  # the stage of the batch that is under way
    repeats: StageMetrics | None = None  # takes, and never logs, the further evaluations of a batch by SAM or LBFGS
    source: Source = field(default_factory=Source)
    run_step: Callable[..., Any] = run_step
    loaded: Any = None  # that batch, before a precision of 16 bits rounded it
    repeats_at: dict[int | None, int | None] = field(default_factory=dict)  # by evaluation loader
    undo: list[Undo] = field(default_factory=list)  # takes back the batches of a dropped update
    fault: str | None = None  # what a check on values has found
    history: dict[str, Any] | None = None  # the checkpoint's `TermHistory`, until training starts
    loaders: Sequence[Any] = ()  # of this training epoch
    step_loss_key: str = ""
    has_stepped: bool = False  # in this training batch
    epoch: int | None = None  # the unfinished epoch that the training sums belong to
    restored: dict[str, Any] | None = None  # the checkpoint's sums, until training starts
    saves_alone: bool = False  # whether a checkpoint may now be saved without the other ranks
    modules: list[ScoredModule] = field(default_factory=list)  # those that log in training
    targets: TargetCheck = field(default_factory=TargetCheck)
    patches: ExitStack = field(default_factory=ExitStack)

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


class ScoringCallback(HiddenCallback):
    """Picks the `StageMetrics` for each step, logs it at the end of the epoch, and saves it in checkpoints.

    It goes before the user's callbacks, so that those can monitor what it logs, and see the final gradients.
    """

    def __init__(self) -> None:
        self._run = _RunState(StageMetrics(None, "train"))
        self._in_bar: dict[str, bool] = {}  # by logged name. Lightning refuses another choice in a later epoch.
        self.higher_is_better: dict[str, bool | None] = {}  # by logged name, for plateau schedules

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run.patches.close()
        self._run = _RunState(StageMetrics(pl_module, "train"))
        checks.forget_faults()  # those of a run that has ended
        logged_values.check_names(trainer)
        patches: dict[Point, Callable[..., Any]] = dict.fromkeys(loop.STEPS, self._run_step)
        if trainer.strategy.root_device.type != "cpu":  # where a check on values raises at once
            require_names("the mixins' logging", "lightning", trainer, [Point.DUMP.value])
            patches[Point.DUMP] = partial(self._dump, trainer)
        if trainer.precision in ("bf16-true", "16-true"):
            patches[Point.CONVERT_BATCH] = self._convert_batch
        if trainer.world_size > 1:
            patches[Point.PROCESS_LOADER] = partial(_process_loader, trainer)
        if stage in ("validate", "test"):
            self._run.patches.enter_context(logged_values.results_by_loader(trainer, self.higher_is_better))
        for point, call in patches.items():
            self._run.patches.enter_context(loop.around(trainer, point, call))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        self._run = _RunState(StageMetrics(None, "train"))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()
        self._run.saves_alone = True

    def _close(self) -> None:
        if (updates := self._run.training.updates) is not None:
            with contextlib.suppress(RuntimeError):  # the device itself may have failed
                self._run.history = updates.history.state_dict()
        self._run.patches.close()
        self.on_before_backward = self.on_before_optimizer_step = self._run.training.updates = None

    def _run_step(self, *arguments: Any, **keywords: Any) -> Any:
        """Run a step for the current stage. The Tuner's trial runs have none, since it removes the callbacks."""
        run = self._run
        stage = run.current
        if stage is not None and (updates := stage.updates) is not None:
            if run.has_stepped and run.repeats is not None:
                updates.keep_loss()
                stage = run.repeats
                stage.reset()
            run.has_stepped = True
            hooks = (updates.weight_batch, updates.correct_gradients) if updates.start_step() else (None, None)
            self.on_before_backward, self.on_before_optimizer_step = hooks
        with coming_from(run.source):
            return run.run_step(stage, *arguments, **keywords)

    def _convert_batch(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self._run.current is None:  # a step may call it too
            self._run.loaded = batch
        return convert(batch)

    def _start_batch(self, stage: StageMetrics, batch: Any, loaders: Sequence[Any], batch_idx: int) -> None:
        run = self._run
        run.current, run.source = stage, Source(loaders, batch_idx)
        stage.unrounded, run.loaded = None if run.loaded is None else Unrounded(run.loaded, batch), None

    def _raise_if_faulty(self, trainer: Trainer, *, on_all_ranks: bool) -> None:
        """Raise what the checks on values have found. This waits for the device."""
        run = self._run
        faults = [run.fault or checks.take_fault()]
        run.fault = next(filter(None, gather_from(trainer, faults[0]) if on_all_ranks else faults), None)
        if run.fault is not None:
            raise ValueError(run.fault)

    def _dump(self, trainer: Trainer, dump: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._raise_if_faulty(trainer, on_all_ranks=not self._run.saves_alone)
        return dump(*arguments, **keywords)

    def mark(self) -> Undo:
        """Return a function that takes back the training batches from now on."""
        return self._run.training.mark()

    def at_batch_end(self, undo: Undo) -> None:
        """Call this once the running training batch has ended, and before any of it is logged."""
        self._run.undo.append(undo)

    def leave_out_batch(self) -> None:
        """Have the training batch that has just begun count in no sum, and in no update's weights."""
        self.at_batch_end(self.mark())
        if (updates := self._run.training.updates) is not None:
            updates.counts_batch = False

    def run_steps_with(self, run: Callable[..., Any]) -> None:
        """Have this call of the Trainer use `run` in place of `scoring.stage.run_step`."""
        self._run.run_step = run

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        run.step_loss_key = run.training.names.key("train", STEP_LOSS)
        loop.wrap_requeue_handler(trainer.strategy, run.run_requeue_handler)
        run.modules = [module for module in pl_module.modules() if isinstance(module, ScoredModule)]
        recent = run.training.recent = StageMetrics(pl_module, "train")
        if pl_module.automatic_optimization:
            run.training.updates = UpdateWeights(trainer, run.history, run.patches)
            if any(map(needs_closure, children_of(*trainer.optimizers))):
                run.repeats = StageMetrics(pl_module, "train")
                run.repeats.updates = run.training.updates
        restored, run.restored = run.restored, None
        if restored is None:
            return
        run.epoch, rank, count = restored["epoch"], trainer.global_rank, len(restored["ranks"])
        for key, stage in (("ranks", run.training), ("recent", recent)):
            if key in restored and count == trainer.world_size:
                stage.load_state_dict(restored[key][rank])
            elif key in restored:
                stage.load_share(restored[key], ranks_taken_over(trainer, count))
        if restored.get("is_partial") and run.epoch is not None and trainer.is_global_zero:
            warn(
                "The checkpoint was saved by one rank alone, so the training values of the resumed epoch lack the "
                "batches that the other ranks had done."
            )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        run = self._run
        if batch_idx == 0 or trainer.current_epoch != run.epoch:  # a resume may skip on_train_epoch_start
            run.training.reset()
            run.epoch, run.loaders = trainer.current_epoch, ()
        run.loaders = run.loaders or flat_loaders(trainer.train_dataloader)
        self._start_batch(run.training, batch, run.loaders, batch_idx)
        run.has_stepped = False
        if run.training.updates is not None:
            run.training.updates.start_batch(batch_idx)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run = self._run
        run.current, values, updates = None, run.training.step_values, run.training.updates
        if updates is not None and (loss := updates.end_batch()) is not None:
            values[STEP_LOSS] = loss
        while run.undo:
            run.undo.pop()()
        if trainer.barebones:
            return
        is_due = logged_values.is_logging_step(trainer)
        if is_due and trainer.loggers:  # logging waits for the device anyway
            self._raise_if_faulty(trainer, on_all_ranks=False)
        key = run.training.names.key
        if values and (is_due or batch_idx == 0) and trainer.progress_bar_callback is not None:
            trainer.progress_bar_metrics.update({key("train", name): value.item() for name, value in values.items()})
        if (loss := values.pop(STEP_LOSS, None)) is not None:  # the next batch may have none
            logged_values.offer_to_callbacks(trainer, run.step_loss_key, loss)
            if is_due:
                logged_values.log_now(trainer, {run.step_loss_key: loss})
        if is_due and (recent := run.recent_metrics()) is not None:
            with without_collectives(trainer.world_size == 1):
                metrics = {key("train", f"{name}_step"): value for name, value in recent.compute(for_step=True).items()}
            recent.reset()
            trainer.callback_metrics.update(metrics)
            logged_values.log_now(trainer, metrics)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self._run
        run.current = None  # a hook may have cut the last batch short
        self._raise_if_faulty(trainer, on_all_ranks=False)
        if run.epoch == trainer.current_epoch:
            self._log(run.training, trainer)
            run.targets.warn()
        if trainer.is_last_batch:  # otherwise max_steps cut the epoch short, and a later run may finish it
            run.training.reset()
            run.epoch = None

    # Validation and test. Lightning passes `dataloader_idx` only if there are several, and then adds suffixes too.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        share_buffers_now(trainer.model)  # a rank without batches would miss that

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int | None = None
    ) -> None:
        run = self._run
        loaders = flat_loaders(trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders)
        own = loaders[dataloader_idx or 0 :][:1]
        if dataloader_idx not in run.evaluation:
            run.evaluation[dataloader_idx] = _evaluation_stage(trainer, dataloader_idx)
            run.repeats_at[dataloader_idx] = index_of_repeat(own[0]) if own else None
        stage = run.evaluation[dataloader_idx]
        self._start_batch(stage, batch, own, batch_idx)
        if batch_idx == run.repeats_at[dataloader_idx]:
            run.current = None

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._run.current = None

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stages, self._run.evaluation = self._run.evaluation, {}
        self._raise_if_faulty(trainer, on_all_ranks=False)
        # A rank may have had no batch of some loader.
        indices = {index for rank in gather_from(trainer, list(stages)) for index in rank}
        with warnings.catch_warnings():
            # A monitored name must exist in the sanity check too, but warnings about its few batches would mislead.
            if trainer.sanity_checking:
                warnings.simplefilter("ignore", UserWarning)
            for index in sorted(indices, key=lambda index: index or 0):
                self._log(stages.get(index) or _evaluation_stage(trainer, index), trainer)
        self._run.targets.warn()  # only now, since each loader may have the targets of another output

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _log(self, stage: StageMetrics, trainer: Trainer) -> None:
        if trainer.barebones:
            return
        with without_collectives(trainer.world_size == 1):
            values = stage.compute()
            if not trainer.sanity_checking:
                self._run.targets.note(stage.has_targets())
        suffix = "" if stage.dataloader_idx is None else f"/dataloader_idx_{stage.dataloader_idx}"
        shows_all = stage.stage != "train" and len(values) <= 4
        for name, value in values.items():
            key = stage.names.key(stage.stage, name) + suffix
            self.higher_is_better[key] = stage.higher_is_better(name)
            in_bar = shows_all or name == "loss" or ("loss" not in values and name.endswith("loss"))
            stage.root.log(
                key,
                value.to(stage.root.device),  # NCCL syncs no CPU tensor
                prog_bar=self._in_bar.setdefault(key, in_bar),
                on_step=False,
                on_epoch=True,
                add_dataloader_idx=False,
                batch_size=1,
                # All ranks have the same value. Lightning warns unless it syncs too, and the maximum changes no bit.
                sync_dist=True,
                reduce_fx="max",
            )

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        run = self._run
        self._raise_if_faulty(trainer, on_all_ranks=False)  # a callback may save after an exception
        if history := run.history if run.training.updates is None else run.training.updates.history.state_dict():
            checkpoint[TERMS_KEY] = history
        if run.restored is not None:  # saved again before training went on
            checkpoint[SUMS_KEY] = run.restored
        elif (recent := run.recent_metrics()) is not None or run.epoch is not None:
            stages = {"ranks": run.training} if recent is None else {"ranks": run.training, "recent": recent}
            checkpoint[SUMS_KEY] = {"format": VERSION, "epoch": run.epoch}
            if run.saves_alone and trainer.world_size > 1:
                checkpoint[SUMS_KEY]["is_partial"] = True
            for key, stage in stages.items():
                state = stage.state_dict()
                checkpoint[SUMS_KEY][key] = [state] if run.saves_alone else gather_from(trainer, state)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._run.history = checkpoint.get(TERMS_KEY)
        if trainer.state.fn == "fit" and SUMS_KEY in checkpoint:
            self._run.restored = upgrade({SUMS_KEY: checkpoint[SUMS_KEY]})[SUMS_KEY]


def _evaluation_stage(trainer: Trainer, dataloader_idx: int | None) -> StageMetrics:
    return StageMetrics(trainer.lightning_module, "test" if trainer.testing else "val", dataloader_idx)


def _process_loader(trainer: Trainer, process: Callable[[Any], Any], loader: Any) -> Any:
    return process(with_last_sample_alone(loader) if trainer.evaluating or trainer.sanity_checking else loader)
