"""One `fit` under `AutoResume`: the choice of a checkpoint, the points at which to save, and the way out.

Saves are made where nothing is half done: ahead of an epoch's first hook, or ahead of a batch's fetch. No public hook
runs there. By `on_train_batch_start`, transfer hooks and other callbacks may have drawn random numbers.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_extras._compat import fit_loop
from lightning_extras.checkpoints import discovery
from lightning_extras.checkpoints.storage import Location
from lightning_extras.distributed import Poll, alone, gather
from lightning_extras.resume import optimizer_config, state, workers
from lightning_extras.resume.folder import RunFolder
from lightning_extras.resume.loaders import ResumableLoaders, workers_shielded
from lightning_extras.resume.restore import Resumption
from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import RunLength
from lightning_extras.timing.trigger import Trigger


class ResumeController:
    """Joins a Trainer from `setup` on, until `close`."""

    def __init__(self, trainer: Trainer, folder: RunFolder, every: Duration, *, exact: bool, tuned: bool) -> None:
        self._trainer, self._folder, self._every, self._exact, self._tuned = trainer, folder, every, exact, tuned
        self._path, self._named = "", False
        self._checkpoint: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        self._optimizers: dict[str, Any] = {}
        self._resumption: Resumption | None = None
        self._feed: ResumableLoaders | None = None
        self._cadence: Trigger | None = None
        self._pending_log_steps: dict[int, int] = {}
        self._epoch_is_open = False
        self._unsaved = False
        self._terminated = False
        self._closed = threading.Event()
        with alone(trainer.world_size == 1):
            self._poll = Poll()
        self._undo = contextlib.ExitStack()
        self._undo.callback(self._closed.set)
        self._undo.enter_context(fit_loop.around_restore(trainer, self._restore))
        self._undo.enter_context(fit_loop.instead_of_sigterm_handler(trainer, self._note_sigterm))
        self._undo.enter_context(fit_loop.without_sigterm_broadcast(trainer))
        self._undo.enter_context(workers_shielded(trainer, exact=exact))

    def close(self) -> None:
        """Leave the Trainer as it was."""
        self._undo.close()

    def _note_sigterm(self) -> None:
        if not self._terminated:
            self._terminated = True
            workers.kill_workers_when_stuck(until=self._closed)

    def _restore(self, restore: Callable[..., None], given: Location | None, weights_only: bool | None = None) -> None:
        path, self._named = self._folder.choose(given, weights_only)
        self._path = path or ""
        with fit_loop.around_read(self._trainer, self._read) if path else contextlib.nullcontext():
            restore(path, weights_only)

    def _read(self, read: Callable[..., None], *arguments: Any, **options: Any) -> None:
        with contextlib.nullcontext() if self._named else self._folder.reading():
            read(*arguments, **options)
        checkpoint = fit_loop.pending_checkpoint(self._trainer)
        self._saved = state.read(checkpoint, self._path)
        if self._named:
            self._folder.warn_if_behind(checkpoint.get("global_step", 0))
        elif self._saved is None:
            rank_zero_warn(f"AutoResume: going on from {self._path!r}, but not exactly: it has no random state.")
        if not self._optimizers:  # FSDP reads later, when the optimizers exist
            self._checkpoint = checkpoint
            if declared := fit_loop.declared_optimizer_config(self._trainer.lightning_module):
                self._optimizers = {**optimizer_config.from_config(declared), "tuned": self._tuned}
        if self._optimizers:
            self._compare_optimizers()

    def fit_starts(self) -> None:
        """Go on once the optimizers exist, and any `LearningRateFinder` has run."""
        trainer = self._trainer
        if self._checkpoint:  # such a finder has made Lightning forget it, and would leave the run at step 0
            fit_loop.set_pending_checkpoint(trainer, self._checkpoint)
            self._checkpoint = {}
        if not self._optimizers:
            declared = fit_loop.declared_optimizer_config(trainer.lightning_module)
            built = optimizer_config.from_objects(trainer.optimizers, trainer.lr_scheduler_configs)
            self._optimizers = {**(optimizer_config.from_config(declared) if declared else built), "tuned": self._tuned}
            self._compare_optimizers()
        self._undo.enter_context(fit_loop.around_fit_loop(trainer, self._train))

    def _compare_optimizers(self) -> None:
        changes = self._saved and optimizer_config.differences(self._saved["optimizers"], self._optimizers)
        if not changes:
            return
        message = f"AutoResume: the optimizer config has changed since {self._path!r}: {'; '.join(changes)}.\n"
        if not self._named:
            raise ValueError(
                f"{message}Resuming would bring the old values back. Undo the change, or use another dirpath."
            )
        rank_zero_warn(f"{message}Lightning loads the old values.")

    def _train(self, train: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._cadence is not None:
            raise RuntimeError(
                "AutoResume: a tuner was started in the middle of training, where its trial steps would be saved as "
                "the run's. Tune before `fit`, or from `on_fit_start`."
            )
        with contextlib.ExitStack() as undo:
            undo.callback(self._folder.writer.close)
            if self._saved is not None:
                self._resumption = Resumption(trainer, self._saved, exact=self._exact, named=self._named)
                undo.callback(self._resumption.close)
                self._pending_log_steps = {} if state.reloads_loaders(trainer) else self._saved["validation_log_steps"]
                self._saved = None
            if self._exact:
                seed = self._resumption.seed if self._resumption else None
                self._feed = ResumableLoaders(
                    trainer, int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
                )
                undo.enter_context(self._feed.installed())
            if self._resumption is not None:
                self._resumption.before_training(self._path)
            undo.enter_context(fit_loop.before_epoch(trainer, self._before_epoch))
            undo.enter_context(fit_loop.before_batch(trainer, self._before_batch))
            train()
            if self._unsaved:  # after every `on_train_end`, since a rerun gets none, and some set the weights
                limited = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
                cut_short = limited and not fit_loop.epoch_is_complete(trainer)
                self._save(fit_loop.batches_done(trainer) if cut_short else 0, finished=True)
            self._folder.wait()
            if self._on_any_rank(self._terminated):
                self._exit()

    def _before_epoch(self) -> None:
        trainer = self._trainer
        if self._cadence is None:
            now = {"step": trainer.global_step, "epoch": trainer.current_epoch}
            self._cadence = Trigger(self._every, RunLength.of(trainer), "AutoResume: every", **now)
            if self._resumption is not None:
                self._resumption.before_first_epoch()
        elif self._resumption is not None:
            self._resumption.close()
            self._resumption = None
        self._epoch_is_open = False
        if self._feed is not None:
            self._feed.pause()
        self._consider_saving(0)

    def _before_batch(self) -> None:
        trainer = self._trainer
        if not self._epoch_is_open:
            self._epoch_is_open = True
            if self._resumption is not None:
                self._resumption.before_first_batch()
            if self._feed is not None:
                self._feed.open(self._resumption.places if self._resumption else None)
        elif (batch := fit_loop.batches_done(trainer)) % trainer.accumulate_grad_batches == 0:
            self._consider_saving(batch)

    def batch_starts(self) -> None:
        """Note that there will be something to save."""
        self._unsaved = True

    def validation_starts(self) -> None:
        """Go on with the steps at which validation logs. Lightning makes the table anew with the loaders."""
        if not self._trainer.sanity_checking:
            fit_loop.validation_log_steps(self._trainer).update(self._pending_log_steps)
            self._pending_log_steps = {}

    def _consider_saving(self, batch: int) -> None:
        assert self._cadence is not None
        self._folder.writer.check()
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        terminated, due = self._agree(due=self._cadence.is_due(step=step, epoch=epoch))
        if self._unsaved and (terminated or due):
            self._save(batch, finished=False)
            self._cadence.restart(step=step, epoch=epoch)
        if terminated:
            self._folder.wait()
            self._exit()

    def _agree(self, *, due: bool) -> tuple[bool, bool]:
        """Return whether any rank has had a SIGTERM, and whether any finds a save due; their clocks differ."""
        by_clock = self._every.unit == "seconds"
        if not self._poll.is_meeting(self._terminated or (due and by_clock)):
            return False, due and not by_clock
        return self._on_any_rank(self._terminated), self._on_any_rank(due)

    def _on_any_rank(self, flag: bool) -> bool:
        return any(gather(flag)) if self._trainer.world_size > 1 else flag

    def _save(self, batch: int, *, finished: bool) -> None:
        trainer = self._trainer
        checkpoint = fit_loop.dump_checkpoint(trainer)
        checkpoint[state.KEY] = state.capture(
            trainer,
            self._feed,
            batch=batch,
            finished=finished,
            optimizers=self._optimizers,
            validation_log_steps=self._pending_log_steps or fit_loop.validation_log_steps(trainer),
        )
        self._folder.save(checkpoint, discovery.file_name(trainer.global_step, trainer.current_epoch))
        self._unsaved = False

    def _exit(self) -> None:
        rank_zero_info(f"AutoResume: SIGTERM at step {self._trainer.global_step}. Run the same command to go on.")
        fit_loop.let_ranks_exit(self._trainer)
        self._trainer.strategy.barrier()
        stop = SIGTERMException()  # its constructor differs between releases of Lightning
        stop.code = 128 + signal.SIGTERM
        raise stop
