"""What happens to a checkpoint once it is built: the check of its values, the write with its retries, and pruning."""

import collections
import warnings
from typing import Any, NamedTuple

from lightning_extras.checkpoints import discovery, retries, storage
from lightning_extras.checkpoints.claim import FolderClaim
from lightning_extras.checkpoints.writers import FileWriter, ShardWriter
from lightning_extras.config.errors import list_some
from lightning_extras.resume.finite import FiniteCheck
from lightning_extras.resume.settings import ResumeSettings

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
        self,
        settings: ResumeSettings,
        writer: FileWriter | ShardWriter,
        claim: FolderClaim,
        finite: FiniteCheck | None,
        *,
        resumed: str | None,
        spare: str | None,
        is_rank_zero: bool,
    ) -> None:
        """`resumed` is the checkpoint that the job started from, and `spare` one that pruning must leave."""
        self._settings, self._writer, self._claim, self._finite = settings, writer, claim, finite
        self._last_good, self._spare, self._is_rank_zero = resumed, spare, is_rank_zero
        self._is_first = True
        self._milestones: set[str] = set()
        self._warnings: collections.deque[str] = collections.deque()
        self.failures = 0

    def save(self, checkpoint: dict[str, Any], request: SaveRequest) -> None:
        """Save a checkpoint, or note why not. Raise if the job should not go on."""
        self._writer.together(lambda: self._require_finite(checkpoint, request.step))
        name = discovery.file_name(request.step, request.epoch)
        path = storage.join(self._settings.folder, name)

        def attempt() -> None:
            self._writer.together(self._claim.require)
            self._writer.write(checkpoint, path, milestone=request.milestone)
            self._writer.together(lambda: self._prune(name))

        is_first_after_resume = self._is_first and self._last_good is not None  # so the settings have worked before
        try:
            errors = retries.retry(attempt, patient=request.final or request.milestone or is_first_after_resume)
        except Exception as error:
            if self._is_first or request.final or not retries.may_pass(error):
                raise
            self._note_failure(f"the milestone {path!r}" if request.milestone else repr(path), error)
            return
        if errors:
            self._warn(f"saved {path!r} at try {len(errors) + 1}, after {errors[0]!r}.")
        self._is_first, self._last_good, self.failures = False, path, 0

    def show_warnings(self) -> None:
        """Warn of what the saves so far have met. Call it from the main thread, whose filters the user sets."""
        while self._warnings:
            warnings.warn(self._warnings.popleft(), stacklevel=2)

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

    def _prune(self, written: str) -> None:
        folder = self._settings.folder
        if self._is_rank_zero:
            for error in discovery.prune(folder, written, self._settings.keep, self._spare, self._milestones)[:1]:
                self._warn(f"could not prune {folder!r}, and will try again after the next save: {error!r}")

    def _name_last_good(self) -> str:
        return f"The last good checkpoint is {self._last_good!r}." if self._last_good else "There is no checkpoint yet."
