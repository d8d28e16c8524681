"""Steer one `fit` under `AutoResume`: resume it, save it at safe points, and end it on SIGTERM.

A save is made where nothing is half done: before an epoch's first hook, or before a batch is fetched. No public hook
runs there. By `on_train_batch_start`, transfer hooks and other callbacks may have drawn random numbers.
"""

import contextlib
import enum
from collections.abc import Callable
from functools import partial

import torch
from lightning.pytorch import Trainer

from lightning_extras._compat import fit_loop
from lightning_extras.checkpoints import discovery, storage
from lightning_extras.checkpoints.background import SaveQueue
from lightning_extras.checkpoints.writers import choose_writer
from lightning_extras.distributed import run_on_rank_zero
from lightning_extras.resume import state
from lightning_extras.resume.loaders import ResumableLoaders
from lightning_extras.resume.restore import LoopRestorer
from lightning_extras.resume.sigterm import SigtermHandler
from lightning_extras.resume.startup import Startup
from lightning_extras.resume.workers import protecting_workers
from lightning_extras.timing.durations import Duration
from lightning_extras.timing.trigger import Trigger


class Phase(enum.Enum):
    """Where a fit stands. It goes through these in order, and then back and forth between the last two."""

    LOADING = enum.auto()  # from `setup` until Lightning starts its training loop
    STARTING = enum.auto()  # in that loop, before its first epoch
    BEFORE_FIRST_BATCH = enum.auto()  # in the first epoch of this process, which may be a resumed one
    IN_EPOCH = enum.auto()
    BETWEEN_EPOCHS = enum.auto()  # from the start of any later epoch until its first batch


class ResumeController:
    """Takes part in a fit from `setup` until `close`."""

    _trigger: Trigger  # made for the first epoch, when the run's length is known

    def __init__(
        self,
        trainer: Trainer,
        folder: str,
        *,
        every: Duration,
        keep: int | None,
        exact: bool,
        background: bool,
        rate_was_tuned: bool,
    ) -> None:
        self._trainer, self._folder, self._every, self._keep, self._exact = trainer, folder, every, keep, exact
        self._queue = SaveQueue(background)
        self._writer = choose_writer(trainer.strategy, folder, self._queue)
        self._startup = Startup(trainer, folder, rate_was_tuned=rate_was_tuned)
        self._sigterm = SigtermHandler(trainer)
        self._restorer: LoopRestorer | None = None  # if the fit resumes from our state
        self._loaders: ResumableLoaders | None = None  # if it is exact
        self._phase = Phase.LOADING
        self._has_unsaved_steps = False
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(fit_loop.around_restore(trainer, self._startup.restore))
        self._patches.enter_context(self._sigterm.installed())
        self._patches.enter_context(protecting_workers(trainer, exact=exact))

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self._patches.close()

    def on_fit_start(self) -> None:
        """Finish loading, and take over the training loop."""
        self._startup.on_fit_start()
        self._patches.enter_context(fit_loop.around_fit_loop(self._trainer, self._train))

    def on_train_batch_start(self) -> None:
        """Note that there will be something to save."""
        self._has_unsaved_steps = True

    def on_validation_start(self) -> None:
        """Continue the steps at which validation logs."""
        if self._restorer is not None and not self._trainer.sanity_checking:
            self._restorer.before_validation()

    def _train(self, train: Callable[[], None]) -> None:
        """Run Lightning's training loop, `train`, with saves in it and after it."""
        trainer = self._trainer
        if self._phase is not Phase.LOADING:
            raise RuntimeError(
                "AutoResume: a tuner was started in the middle of training, where its trial steps would be saved as "
                "the run's. Tune before `fit`, or from `on_fit_start`."
            )
        self._phase = Phase.STARTING
        with contextlib.ExitStack() as patches:
            patches.callback(self._queue.close)
            if self._startup.saved is not None:
                self._restorer = LoopRestorer(trainer, self._startup, exact=self._exact)
                patches.callback(self._restorer.close)
            if self._exact:
                seed = self._restorer.seed if self._restorer else None
                if seed is None:
                    seed = int(torch.randint(2**62, (), device="cpu"))
                self._loaders = ResumableLoaders(trainer, seed)
                patches.enter_context(self._loaders.installed())
            if self._restorer is not None:
                self._restorer.before_training()
            patches.enter_context(fit_loop.before_epoch(trainer, self._before_epoch))
            patches.enter_context(fit_loop.before_batch(trainer, self._before_batch))
            train()
            # The last save follows every `on_train_end`, since some of those set the weights and a rerun gets none.
            if self._has_unsaved_steps:
                hit_limit = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
                in_epoch = hit_limit and not fit_loop.epoch_is_complete(trainer)
                self._save(fit_loop.batches_done(trainer) if in_epoch else 0, finished=True)
            self._wait_for_save()
            if self._sigterm.has_reached_any_rank():
                self._sigterm.exit()

    def _before_epoch(self) -> None:
        if self._phase is Phase.STARTING:
            self._phase = Phase.BEFORE_FIRST_BATCH
            self._trigger = Trigger(self._every, self._trainer, "AutoResume: every", on_all_ranks=True)
            if self._restorer is not None:
                self._restorer.before_first_epoch()
        else:
            self._phase = Phase.BETWEEN_EPOCHS
            if self._restorer is not None:
                self._restorer.close()
        if self._loaders is not None:
            self._loaders.pause()
        self._save_if_due(0)

    def _before_batch(self) -> None:
        if self._phase is Phase.IN_EPOCH:
            batch = fit_loop.batches_done(self._trainer)
            if batch % self._trainer.accumulate_grad_batches == 0:
                self._save_if_due(batch)
            return
        positions = None
        if self._phase is Phase.BEFORE_FIRST_BATCH and self._restorer is not None:
            self._restorer.before_first_batch()
            positions = self._restorer.positions
        self._phase = Phase.IN_EPOCH
        if self._loaders is not None:
            self._loaders.start_epoch(positions)

    def _save_if_due(self, batch: int) -> None:
        self._queue.raise_failure()
        is_due = self._trigger.fires(self._trainer.global_step, self._trainer.current_epoch)
        must_exit = self._sigterm.poll()
        if self._has_unsaved_steps and (is_due or must_exit):
            self._save(batch, finished=False)
            self._trigger.restart()  # so that the time of the save doesn't count
        if must_exit:
            self._wait_for_save()
            self._sigterm.exit()

    def _save(self, batch: int, *, finished: bool) -> None:
        trainer, startup = self._trainer, self._startup
        assert startup.optimizers is not None
        log_steps = self._restorer.validation_log_steps if self._restorer else {}
        checkpoint = fit_loop.dump_checkpoint(trainer)
        checkpoint[state.KEY] = state.capture(
            trainer, self._loaders, startup.optimizers, batch=batch, finished=finished, pending_log_steps=log_steps
        )
        name = discovery.file_name(trainer.global_step, trainer.current_epoch)
        spare = storage.absolute(startup.path) if startup.path and startup.is_explicit else None
        prune = partial(discovery.prune, self._folder, name, self._keep, spare)
        self._writer.save(checkpoint, storage.join(self._folder, name), then=prune)
        self._has_unsaved_steps = False

    def _wait_for_save(self) -> None:
        run_on_rank_zero(self._trainer.strategy, self._queue.wait, "AutoResume")
