"""Turn a SIGTERM to any rank into a save and an exit of all ranks at the same step, in a validation too."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_extras._compat import loop, processes
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import class_for
from lightning_extras._utils import random_state
from lightning_extras._utils.ranks import Poll, gather_from
from lightning_extras.optim.inspection import training_point_kept
from lightning_extras.resume.data.workers import kill_workers_when_stuck
from lightning_extras.resume.run import PendingValidation
from lightning_extras.resume.save import Saver

# Seconds after a SIGTERM by which all waiting ends. torchrun, SLURM and Kubernetes kill after 30.
PATIENCE = 20.0


class SigtermHandler:
    """Notes the signal, in place of Lightning's handler, which would end the run wherever it stands."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._poll = Poll(shared=trainer.world_size > 1)
        self._received = False
        self._deadline = math.inf
        self._uninstalled = threading.Event()
        self._at_once: Callable[[], None] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handle SIGTERM inside this block."""
        processes.terminate_with_launcher(self._trainer)
        try:
            with loop.instead_of_sigterm_handler(self._trainer, self._handle):
                yield
        finally:
            self._uninstalled.set()

    def _handle(self) -> None:
        if not self._received:
            self._received, self._deadline = True, time.monotonic() + PATIENCE
            kill_workers_when_stuck(PATIENCE, until=self._uninstalled)
            if self._at_once is not None:
                self._at_once()

    def has_time(self, seconds: float) -> bool:
        """Return whether the job can afford to wait this long."""
        return time.monotonic() + seconds < self._deadline

    @contextlib.contextmanager
    def interrupting_validation(self, at_once: Callable[[], None], stop: Callable[[], None]) -> Iterator[None]:
        """Have a SIGTERM in this block's validation call `at_once`, and then `stop` on all ranks between batches."""
        poll, is_closed = Poll(shared=self._trainer.world_size > 1), False

        def stop_if(is_agreed: bool) -> None:
            if self._noting(is_agreed):
                stop()

        def after_last_batch() -> None:
            nonlocal is_closed
            if not is_closed:
                is_closed = True
                stop_if(poll.close(lambda: self._received))

        self._at_once = at_once
        if self._received:
            at_once()
        try:
            with (
                loop.before(self._trainer, Point.VALIDATION_BATCH, lambda: stop_if(poll.any_rank(self._received))),
                loop.before(self._trainer, Point.VALIDATION_END, after_last_batch),
            ):
                yield
            after_last_batch()  # of a rank that has had no batches
        finally:
            self._at_once = None

    def poll(self, *, has_failed: bool) -> bool:
        """Return whether all ranks must stop at this step, for the signal or since one `has_failed`.

        It waits for no other rank unless they must.
        """
        return self._noting(self._poll.any_rank(self._received or has_failed))

    def _noting(self, must_stop: bool) -> bool:
        if must_stop:  # the signal may have gone to another rank
            self._deadline = min(self._deadline, time.monotonic() + PATIENCE)
        return must_stop

    def has_reached_any_rank(self) -> bool:
        """Wait for all ranks, and return whether any has received the signal."""
        return any(gather_from(self._trainer, self._received))

    def exit(self) -> NoReturn:
        """Exit with the code 143. Every rank must call this."""
        rank_zero_info(f"AutoResume: SIGTERM at step {self._trainer.global_step}. Run the same command to go on.")
        loop.let_ranks_exit(self._trainer)
        self._trainer.strategy.barrier()
        stop = class_for(self._trainer, SIGTERMException)()  # its constructor differs between releases of Lightning
        stop.code = 128 + signal.SIGTERM
        raise stop


class Validations:
    """Runs a fit's validations so that a SIGTERM can end one at once. Every rank must make the same calls.

    A validation's hooks may change any state, and swap the weights too. So the checkpoint for that case is built
    beforehand: just before the validation, or else before the first of the accumulated batches around it.
    """

    def __init__(self, trainer: Trainer, saver: Saver, sigterm: SigtermHandler, leave: Callable[[], None]) -> None:
        """`leave` ends the job."""
        self._trainer, self._saver, self._sigterm, self._leave = trainer, saver, sigterm, leave
        self._is_prepared = False

    def before_update(self, batch: int) -> None:
        """Prepare for a validation that is due before the update which begins with this batch of the epoch."""
        trainer, interval = self._trainer, self._trainer.val_check_batch
        self._saver.drop_held()
        self._is_prepared = False
        if trainer.accumulate_grad_batches == 1 or interval is None or math.isinf(interval):
            return
        done = loop.batches_started(trainer) if trainer.check_val_every_n_epoch is None else batch
        window = min(trainer.accumulate_grad_batches, trainer.num_training_batches - batch)
        if trainer.enable_validation and interval - done % interval < window:
            self._saver.hold(batch, None)
            self._is_prepared = True

    def run(self, validate: Callable[[], Any]) -> Any:
        """Call Lightning's `validate`."""
        trainer = self._trainer
        batch, ends_epoch = loop.batches_done(trainer), loop.epoch_is_complete(trainer)
        follows_update = ends_epoch or batch % trainer.accumulate_grad_batches == 0
        if trainer.val_check_batch is None and not follows_update and not trainer.should_stop:
            return []  # it is due by the clock, which `before_update` can't foresee, and so after the next batch too
        is_due = not loop.validates_only_to_stop(trainer)
        with contextlib.ExitStack() as stack:
            if follows_update or not is_due:  # at a stop, the checkpoint holds the accumulated gradients anyway
                trainer.training = True  # for the hooks and the logged values
                self._saver.hold(batch, PendingValidation(is_due=is_due, ends_epoch=ends_epoch))
                trainer.validating = self._is_prepared = True
                stack.callback(self._saver.drop_held)
            if self._is_prepared:
                stack.callback(self._saver.finish_held)
                stack.enter_context(self._sigterm.interrupting_validation(self._saver.start_held, self._save_and_leave))
            if not is_due:
                stack.enter_context(_leaving_no_trace(trainer))
            return validate()

    def _save_and_leave(self) -> None:
        self._saver.save_held()
        self._leave()


@contextlib.contextmanager
def _leaving_no_trace(trainer: Trainer) -> Iterator[None]:
    """Leave the run as it was after a validation that only precedes a stop, as for `max_time`."""
    device = trainer.strategy.root_device
    before = random_state.capture(device)
    with training_point_kept(trainer.optimizers):
        yield
    random_state.restore(before, device)
