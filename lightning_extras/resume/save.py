"""Decide when a save is due and build its checkpoint; then check its values, write it with retries, and prune."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch.callbacks import Timer

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._utils.messages import warn, warn_on_rank_zero
from lightning_extras._utils.ranks import run_on_rank_zero
from lightning_extras.checkpoints import discovery, storage
from lightning_extras.checkpoints.background import Buffers, wait_for_saves
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from lightning_extras.checkpoints.claim import FolderClaim
from lightning_extras.checkpoints.discovery import RunFiles
from lightning_extras.checkpoints.reading import STATE_KEY, VERSION
from lightning_extras.checkpoints.writers import FileWriter, ShardWriter, choose_writer
from lightning_extras.config.errors import list_some
from lightning_extras.resume import ending
from lightning_extras.resume.history import folder_id
from lightning_extras.resume.loadable import describe_unloadable
from lightning_extras.resume.parts import StateParts
from lightning_extras.resume.parts.base import SavePoint
from lightning_extras.resume.run import PendingValidation, Run
from lightning_extras.timing.durations import Duration
from lightning_extras.timing.run_length import Trigger

MAX_FAILURES = 10  # periodic saves in a row


class SaveRequest(NamedTuple):
    """A save. It is `final` if the job ends with it."""

    step: int
    epoch: int
    milestone: bool
    final: bool


class SaveAttempts:
    """Carries out a job's saves, one at a time, in the writer's thread. It lets a periodic save fail.

    Attributes:
        failures: How many of the latest saves have failed.
    """

    def __init__(
        self, run: Run, writer: FileWriter | ShardWriter, claim: FolderClaim, has_time: Callable[[float], bool]
    ) -> None:
        """`has_time` says whether the job may wait so many seconds."""
        self._writer, self._claim, self._history, self._finite = writer, claim, run.history, run.finite
        self._last_good, self._has_time, self._is_rank_zero = run.path, has_time, run.trainer.is_global_zero
        self._files = RunFiles(run.history.folder, run.settings.keep, run.history.may_prune)
        self._is_first = True
        self._warnings: collections.deque[str] = collections.deque()
        self.failures = 0

    def save(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        """Save a checkpoint, or note why not. Raise if the job should not go on."""
        run_on_all_writers = self._writer.run_on_all_writers
        run_on_all_writers(lambda: self._require_finite(checkpoint, request.step))
        path, is_named = storage.join(self._history.folder, discovery.file_name(request.step, request.epoch)), False

        def choose_path() -> str:
            self._claim.require()
            return self._files.path_for(request.step, request.epoch) if self._is_rank_zero and not is_named else path

        def attempt() -> None:
            nonlocal path, is_named
            path, is_named = run_on_all_writers(choose_path)[0], True
            self._writer.write(checkpoint, path, milestone=request.milestone)
            run_on_all_writers(lambda: self._tidy(path))

        is_first_after_resume = self._is_first and self._last_good is not None  # so the settings have worked before
        try:
            errors = storage.retry(
                attempt,
                patient=request.final or request.milestone or is_first_after_resume,
                has_time=lambda seconds: all(run_on_all_writers(lambda: self._has_time(seconds))),
            )
        except Exception as error:
            if self._is_first or request.final or not storage.is_retryable(error):
                raise
            self._note_failure(f"the milestone {path!r}" if request.milestone else repr(path), error)
            return
        if errors:
            self._warn(f"saved {path!r} at try {len(errors) + 1}, after {errors[0]!r}.")
        self._is_first, self._last_good, self.failures = False, path, 0

    def show_warnings(self) -> None:
        """Warn of what the saves so far have met. Call it from the main thread, whose filters the user sets."""
        while self._warnings:
            warn(self._warnings.popleft())

    def _warn(self, message: str) -> None:
        if self._is_rank_zero:
            self._warnings.append(f"AutoResume: {message}")

    def _note_failure(self, target: str, error: Exception) -> None:
        self.failures += 1
        if self.failures == MAX_FAILURES:
            raise OSError(
                f"AutoResume: {MAX_FAILURES} saves in a row have failed, the last with {error!r}.\n"
                f"{self._name_last_good()} Mend the storage, and run the same command."
            ) from error
        self._warn(
            f"could not save {target}: {error!r}. {self._name_last_good()} Training goes on, until {MAX_FAILURES} "
            f"saves in a row have failed ({self.failures} so far)."
        )

    def _require_finite(self, checkpoint: dict[str, Any], step: int) -> None:
        if self._finite is not None and (faults := self._finite.faults(checkpoint)):
            raise FloatingPointError(
                f"AutoResume: the run has diverged by step {step}, which is not saved: {list_some(faults)}.\n"
                f"{self._name_last_good()} Lower the rate with on_change='apply', or find the cause with "
                "lx.HealthMonitor. If these values are meant, pass check_finite=False."
            )

    def _tidy(self, written: str) -> None:
        if not self._is_rank_zero:
            return
        for work in (functools.partial(self._files.prune, written), self._history.remove_markers):
            try:
                work()
            except DamagedCheckpointError:
                raise
            except Exception as error:  # noqa: BLE001  # each back end has errors of its own
                self._warn(
                    f"could not prune {self._history.folder!r}, and will try again after the next save: {error!r}"
                )

    def _name_last_good(self) -> str:
        return f"The last good checkpoint is {self._last_good!r}." if self._last_good else "There is no checkpoint yet."


STREAM_INTERVAL = Duration(600, "seconds")  # for a run whose epoch may never end


class Saver:
    """Saves one fit. Every rank must make the same calls. `batch` counts an epoch's batches, and is 0 between two."""

    def __init__(self, run: Run, parts: StateParts) -> None:
        self._run, self._trainer, self._settings, self._parts = run, run.trainer, run.settings, parts
        self._writer = choose_writer(run.trainer.strategy, run.settings.folder, run.settings.background)
        self._is_sharded = isinstance(self._writer, ShardWriter)
        if self._is_sharded and not run.settings.save_frozen:
            raise ValueError(
                f"AutoResume: save_frozen=False can't leave weights out of {type(run.trainer.strategy).__name__}'s "
                "shards. Use one device or DDP, or save_frozen=True."
            )
        self._triggers: list[Trigger] = []
        self._milestone_trigger: Trigger | None = None
        self._attempts: SaveAttempts | None = None  # from the first epoch on
        self._saved_at = 0, 0  # the run's batches and epochs at its last save or its resume
        self._before_end: dict[str, Any] | None = None  # empty on the ranks that write nothing
        self._ends_at_milestone = self._has_saved = False
        self._put_off = False, False  # what `poll` had answered ahead of a validation
        self._held: list[tuple[dict[str, Any], SaveRequest]] = []  # one at most
        self._held_buffers = Buffers()
        self._writes_held = False

    def mark_saved(self) -> None:
        """Note that the current step is saved."""
        self._saved_at = loop.batches_started(self._trainer), self._trainer.current_epoch

    @property
    def has_unsaved_steps(self) -> bool:
        """Whether the run has gone on since `mark_saved`."""
        return (loop.batches_started(self._trainer), self._trainer.current_epoch) != self._saved_at

    def needs_final_save(self) -> bool:
        """Wait for the save under way, and return whether the folder lacks the latest step."""
        return not self.wait() or self.has_unsaved_steps

    def start(self, claim: FolderClaim, has_time: Callable[[float], bool]) -> None:
        """Begin to count, once the run's length is known and the module is as training will find it."""
        trainer, settings = self._trainer, self._settings
        self._attempts = SaveAttempts(self._run, self._writer, claim, has_time)
        self._triggers = [Trigger(settings.every, trainer, "AutoResume: every", on_all_ranks=True)]
        if settings.every.unit == "epochs" and math.isinf(trainer.num_training_batches):
            self._triggers.append(Trigger(STREAM_INTERVAL, trainer, "AutoResume: every", on_all_ranks=True))
            warn_on_rank_zero(
                f"AutoResume: every is {str(settings.every)!r}, but the train loader has no length and may never end, "
                "so it also saves every ten minutes. Give `every` in steps or minutes to choose."
            )
        if settings.keep_every is not None:
            self._milestone_trigger = Trigger(settings.keep_every, trainer, "AutoResume: keep_every", on_all_ranks=True)

    def poll(self) -> tuple[bool, bool]:
        """Return whether a save is due now, and whether it is a milestone."""
        (was_due, was_milestone), self._put_off = self._put_off, (False, False)
        step, epoch = self._trainer.global_step, self._trainer.current_epoch
        fired = [trigger.fires(step, epoch) for trigger in self._triggers]
        is_milestone = self._milestone_trigger is not None and self._milestone_trigger.fires(step, epoch)
        return any(fired) or is_milestone or was_due, is_milestone or was_milestone

    def save(self, batch: int, *, milestone: bool, final: bool) -> None:
        """Save the run as it stands, after `wait`. If the job ends with this save, it is `final`, and must succeed."""
        self._write(self._build(batch), self._request(milestone=milestone, final=final))
        for trigger in self._triggers:
            trigger.restart()  # so that the time of the save doesn't count
        self.mark_saved()
        self._run.wants_save = False

    def hold(self, batch: int, validation: PendingValidation | None) -> None:
        """Build a checkpoint for `save_held`, if one is needed. It shares the moments, so an update spoils it."""
        if not self.has_unsaved_steps or self._run.in_closing_epoch:
            return
        self._put_off = self.poll()
        checkpoint, request = self._build(batch, validation), self._request(milestone=self._put_off[1], final=True)
        if self._is_sharded or self._trainer.is_global_zero:
            buffers = self._held_buffers if self._settings.background else Buffers()
            self._held = [(buffers.snapshot_but_moments(checkpoint), request)]

    def start_held(self) -> None:
        """Begin to write the held checkpoint in a thread, if that needs no other rank. A signal handler may call it."""
        if not self._is_sharded:
            with contextlib.suppress(IndexError):
                checkpoint, request = self._held.pop()
                assert self._attempts is not None
                self._writer.queue.start(partial(self._attempts.save, checkpoint, request))
                self._writes_held = True

    def finish_held(self) -> None:
        """Wait for any write that `start_held` has begun, so that training may go on."""
        if self._writes_held:
            wait_for_saves()

    def save_held(self) -> None:
        """Save the held checkpoint, unless its write has begun already, and wait for it."""
        self.start_held()
        self.wait()
        if self._held:
            checkpoint, request = self._held.pop()
            self._write(checkpoint, request)
            self.wait()

    def drop_held(self) -> None:
        """Forget the held checkpoint."""
        self._held = []

    def snapshot_before_end(self, batch: int) -> None:
        """Keep the state from which a longer run would go on, unless one is kept already."""
        if self._before_end is not None:
            return
        self._ends_at_milestone = self.poll()[1]
        self._held_buffers = Buffers()  # so that there is only one copy of the weights
        checkpoint, is_needed = self._build(batch), self._trainer.is_global_zero
        self._before_end = ending.snapshot(checkpoint, has_shards=self._is_sharded) if is_needed else {}

    def drop_snapshot(self) -> None:
        """Forget the snapshot from before the end, since a hook has let the run go on."""
        self._before_end = None

    def save_finished(self, batch: int) -> None:
        """Save the finished run, after `wait`."""
        checkpoint = self._build(batch, finished=True)
        if self._before_end:
            ending.store_pre_end_diff(checkpoint, self._before_end, self._trainer)
        self._before_end = None
        self._write(checkpoint, self._request(milestone=self._ends_at_milestone, final=True))

    def has_failed(self) -> bool:
        """Warn of the trouble that saves have met, and return whether `wait` will raise. It doesn't wait itself."""
        if self._attempts is not None:
            self._attempts.show_warnings()
        return self._writer.queue.has_failed

    def wait(self) -> bool:
        """Block until the last save is over, and return whether it was written. If it ends the job, all ranks raise."""

        def finish() -> bool:
            self._writer.queue.wait()
            return self._attempts is None or not self._attempts.failures

        is_written = run_on_rank_zero(self._trainer.strategy, finish)
        self._writer.queue.wait()  # the other ranks may have shards to write
        if self._attempts is not None:
            self._attempts.show_warnings()
        return is_written

    def close(self) -> None:
        """Wait for this rank's part of the last save, and free its memory."""
        self._held, self._held_buffers = [], Buffers()
        self._writer.close()

    def _request(self, *, milestone: bool, final: bool) -> SaveRequest:
        return SaveRequest(self._trainer.global_step, self._trainer.current_epoch, milestone, final)

    def _write(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        assert self._attempts is not None
        needs_check = not self._has_saved and self._run.loads_safely and self._trainer.is_global_zero
        if needs_check and (warning := describe_unloadable(self._trainer, checkpoint)):
            warn_on_rank_zero(warning)
        self._has_saved = True
        self._writer.submit(checkpoint, partial(self._attempts.save, request=request))

    def _build(
        self, batch: int, validation: PendingValidation | None = None, *, finished: bool = False
    ) -> dict[str, Any]:
        trainer = self._trainer
        checkpoint = loop.dump_checkpoint(trainer)
        checkpoint[STATE_KEY] = {
            "version": VERSION,
            "folder": folder_id(self._settings.folder),
            "batch": batch,
            "validation": validation,
            "finished": finished,
            # `max_time` is not stored as a stop, so that a rerun can raise that limit.
            "stopped": trainer.should_stop and not ending.is_out_of_time(callbacks_of(trainer, Timer)),
            "before_end": [],
            "final_weights": None,
            **self._parts.state_dict(trainer, SavePoint(checkpoint, batch, validation)),
        }
        return checkpoint
