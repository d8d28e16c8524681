"""Steer one `fit` under `AutoResume`: resume it, save it at safe points, and end it on SIGTERM.

A checkpoint is built where nothing is half done: before an epoch's first hook, a batch's fetch or a validation. No
public hook runs there. By `on_train_batch_start`, transfer hooks and other callbacks may have drawn random numbers.
"""

import enum
from collections.abc import Callable
from contextlib import ExitStack

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._compat.loop import Point
from lightning_extras.resume import ending
from lightning_extras.resume.changes.check import ChangeCheck
from lightning_extras.resume.data.workers import protecting_workers
from lightning_extras.resume.folder import occupied
from lightning_extras.resume.load import CheckpointLoader
from lightning_extras.resume.loadable import require_loadable_hyperparameters
from lightning_extras.resume.parts import StateParts
from lightning_extras.resume.parts.base import Phase
from lightning_extras.resume.records import Records
from lightning_extras.resume.run import ResumeSettings, Run
from lightning_extras.resume.save import Saver
from lightning_extras.resume.signals import SigtermHandler, Validations


class _Stage(enum.Enum):
    """Where a fit stands. It goes through these in order, and then back and forth between the last two."""

    LOADING = enum.auto()  # from `setup` until Lightning starts its training loop
    STARTING = enum.auto()  # in that loop, before its first epoch
    BEFORE_FIRST_BATCH = enum.auto()  # in the first epoch of this process, which may be a resumed one
    IN_EPOCH = enum.auto()
    BETWEEN_EPOCHS = enum.auto()  # from the start of any later epoch until its first batch


class ResumeController:
    """Takes part in a fit from `setup` until `close`. It says when state is loaded and saved, but not which."""

    def __init__(self, trainer: Trainer, settings: ResumeSettings) -> None:
        self._trainer, self._run, self._parts = trainer, Run(trainer, settings), StateParts()
        self._changes = ChangeCheck(self._run)
        self._loader = CheckpointLoader(self._run, self._parts, self._changes)
        self._saver = Saver(self._run, self._parts)
        self._sigterm = SigtermHandler(trainer)
        self._validations = Validations(trainer, self._saver, self._sigterm, self._leave)
        self._stage = _Stage.LOADING
        self._until_first_epoch, self._in_first_epoch = ExitStack(), ExitStack()
        with ExitStack() as patches:
            self._claim = patches.enter_context(occupied(trainer, settings.folder))
            patches.callback(self._changes.identity.close)
            self._records = Records(self._run, patches)
            patches.enter_context(loop.around(trainer, Point.RESTORE, self._loader.restore))
            patches.enter_context(loop.around(trainer, Point.SETUP_OPTIMIZERS, self._changes.set_up_optimizers))
            patches.enter_context(self._sigterm.installed())
            patches.enter_context(protecting_workers(trainer, exact=settings.exact))
            patches.callback(self._run.patches.close)  # if the fit ends before training
            self._patches = patches.pop_all()

    def close(self) -> None:
        """Leave the Trainer as it was, and the folder to the next job."""
        self._patches.close()

    def on_fit_start(self) -> None:
        """Finish loading, and take over the training loop."""
        self._loader.on_fit_start()
        if not self._trainer.strategy.restore_checkpoint_after_setup:  # before the hyperparameters are logged
            self._records.settle_trackers()
        self._patches.enter_context(loop.around(self._trainer, Point.TRAIN, self._train))

    def on_validation_start(self) -> None:
        """Pass Lightning's hook on to the parts."""
        for part in self._parts if self._stage is not _Stage.LOADING else ():
            part.on_validation_start()

    def _train(self, train: Callable[[], None]) -> None:
        """Run Lightning's training loop, `train`, with saves in it and after it."""
        trainer, patches = self._trainer, self._run.patches
        if self._stage is not _Stage.LOADING:
            raise RuntimeError(
                "AutoResume: a tuner was started in the middle of training, where its trial steps would be saved as "
                "the run's. Tune before `fit`, or from `on_fit_start`."
            )
        self._stage = _Stage.STARTING
        with patches:
            patches.callback(self._claim.release)
            patches.callback(self._saver.close)
            self._before_training()
            patches.enter_context(loop.before(trainer, Point.EPOCH_START, self._before_epoch))
            patches.enter_context(loop.before(trainer, Point.BATCH, self._before_batch))
            patches.enter_context(loop.around(trainer, Point.VALIDATION, self._validations.run))
            patches.enter_context(loop.before(trainer, Point.EPOCH_END, self._before_epoch_end))
            patches.enter_context(loop.before(trainer, Point.TRAIN_END, self._before_train_end))
            train()
            if self._stage is _Stage.STARTING:  # the limits have left no epoch to train
                self._parts.load(Phase.FIRST_EPOCH)
            # The last save follows every `on_train_end`, since some of those set the weights and a rerun gets none.
            if self._saver.needs_final_save():
                self._records.model_checkpoints.settle()
                self._saver.save_finished(self._batches_of_unfinished_epoch())
            self._saver.wait()
            self._claim.release()  # the ranks meet once more, so that none returns before this is done
            if self._sigterm.has_reached_any_rank():
                self._sigterm.exit()

    def _before_training(self) -> None:
        trainer, run = self._trainer, self._run
        is_out_of_time = run.is_over and ending.is_out_of_time(callbacks_of(trainer, Timer))
        trainer.should_stop |= run.stays_stopped or is_out_of_time
        self._parts.load(Phase.TRAIN_START)
        for part in self._parts:
            part.on_train_start()
        run.checkpoint = {}
        self._changes.compare_rows()
        if run.loads_safely and not run.is_over:
            require_loadable_hyperparameters(trainer)
        if trainer.strategy.restore_checkpoint_after_setup:
            self._records.settle_trackers()
        self._records.start(self._changes)
        self._saver.mark_saved()
        if run.is_over:
            self._records.continue_logs()
        else:
            self._changes.apply()
        run.report()
        if run.validation is not None:  # the saved run had begun one, which comes first
            run.patches.enter_context(self._until_first_epoch).enter_context(loop.not_done(trainer))
            validating = loop.validating_first(trainer, self._enter_epoch, is_due=run.validation["is_due"])
            run.patches.enter_context(self._in_first_epoch).enter_context(validating)

    def _before_first_epoch(self) -> None:
        self._until_first_epoch.close()
        self._parts.load(Phase.FIRST_EPOCH)
        for part in self._parts:
            part.on_first_epoch()
        self._saver.start(self._claim, self._sigterm.has_time)
        self._records.continue_logs()
        if not self._run.batch:
            self._parts.load(Phase.SAVE_POINT)

    def _before_epoch(self) -> None:
        is_first = self._stage is _Stage.STARTING
        self._stage = _Stage.BEFORE_FIRST_BATCH if is_first else _Stage.BETWEEN_EPOCHS
        if is_first:
            self._before_first_epoch()
        for part in self._parts:
            part.on_epoch_start()
        self._save_if_due(0)
        self._saver.drop_snapshot()
        if self._run.in_closing_epoch:
            self._saver.snapshot_before_end(0)
        self._validations.before_update(loop.batches_done(self._trainer) if is_first and self._run.batch else 0)

    def _enter_epoch(self) -> None:
        for part in self._parts:
            part.after_epoch_start()
        if self._stage is _Stage.BEFORE_FIRST_BATCH and self._run.batch:
            self._parts.load(Phase.SAVE_POINT)
        self._stage = _Stage.IN_EPOCH

    def _before_batch(self) -> None:
        if self._stage is not _Stage.IN_EPOCH:
            self._enter_epoch()
        elif (batch := loop.batches_done(self._trainer)) % self._trainer.accumulate_grad_batches == 0:
            self._save_if_due(batch)
            self._validations.before_update(batch)
        for part in self._parts:
            part.on_batch_start()

    def _before_epoch_end(self) -> None:
        self._in_first_epoch.close()
        self._saver.drop_held()
        if batch := self._batches_of_unfinished_epoch():
            self._saver.snapshot_before_end(batch)
        for part in self._parts:
            part.on_epoch_end()

    def _before_train_end(self) -> None:
        if self._saver.has_unsaved_steps:
            self._saver.snapshot_before_end(0)

    def _batches_of_unfinished_epoch(self) -> int:
        """Return the batches done in an epoch that a limit has cut short, or else 0."""
        trainer = self._trainer
        hit_limit = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return loop.batches_done(trainer) if hit_limit and not loop.epoch_is_complete(trainer) else 0

    def _save_if_due(self, batch: int) -> None:
        saver = self._saver
        must_exit = self._sigterm.poll(has_failed=saver.has_failed())
        is_due, is_milestone = saver.poll()
        if must_exit:
            if saver.needs_final_save():  # after a failure this raises
                saver.save(batch, milestone=is_milestone, final=True)
                saver.wait()
            self._leave()
        if (is_due or self._run.wants_save or self._run.in_closing_epoch) and saver.has_unsaved_steps:
            saver.wait()
            saver.save(batch, milestone=is_milestone, final=False)

    def _leave(self) -> None:
        self._claim.release()
        self._sigterm.exit()
