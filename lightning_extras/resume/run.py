"""The settings and facts of one fit, which its controller and its state parts share."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, TypedDict

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_extras._utils.messages import warn_on_rank_zero
from lightning_extras.checkpoints.nonfinite import FiniteCheck
from lightning_extras.optim.inspection import GroupNames
from lightning_extras.resume.history import History
from lightning_extras.timing.durations import Duration


@dataclass(frozen=True)
class ResumeSettings:
    """The checked arguments of `AutoResume`. `folder` is absolute."""

    folder: str
    every: Duration
    keep: int | None
    keep_every: Duration | None
    exact: bool
    background: bool
    applies_changes: bool
    save_frozen: bool
    check_finite: bool
    rate_was_tuned: bool


class PendingValidation(TypedDict):
    """The validation that a SIGTERM cut short. One that is not due runs only because the Trainer is about to stop."""

    is_due: bool
    ends_epoch: bool


@dataclass
class Run:
    """One fit under `AutoResume`."""

    trainer: Trainer
    settings: ResumeSettings
    patches: ExitStack = field(default_factory=ExitStack)  # closed when training ends
    history: History = field(init=False)  # the files that the run has written

    # The checkpoint that it goes on from
    path: str | None = None
    is_explicit: bool = False  # whether the user passed it as `ckpt_path`
    loads_safely: bool = True  # whether the user has left torch's safe loader on
    checkpoint: dict[str, Any] = field(default_factory=dict)  # until training starts
    saved: dict[str, Any] = field(default_factory=dict)  # our state in it, if it has any
    had_finished: bool = False
    is_over: bool = False  # whether the Trainer's limits leave it finished
    stays_stopped: bool = False  # whether something other than a limit had ended it, and still does

    # For the user, in one warning
    inexact: list[str] = field(default_factory=list)  # the reasons why the resume is not exact
    notes: list[str] = field(default_factory=list)  # sentences about changes that don't stop the run

    built: dict[str, Any] = field(default_factory=dict)  # a description of the optimizers as the program built them
    built_params: dict[str, Any] = field(default_factory=dict)  # the module's parameters at that time, by name
    built_groups: GroupNames = field(default_factory=list)  # and the names in each group
    owns_rates: bool = True  # False once a callback has taken the rates over from the schedulers
    rows_may_differ: bool = False  # whether a hook or another layout explains other training rows
    in_closing_epoch: bool = False  # whether this epoch only finishes the run, so that no resume can begin inside it
    wants_save: bool = False  # at the next chance, whatever the interval
    finite: FiniteCheck | None = None
    changed_attributes: Callable[..., Any] | None = None  # `Tracker.changes`, from the first epoch on

    @property
    def batch(self) -> int:
        """The batches that were done in the resumed epoch, or 0 if the run goes on with a new one."""
        return int(self.saved.get("batch", 0))

    @property
    def validation(self) -> PendingValidation | None:
        """The validation that the saved run had begun, if any."""
        return self.saved.get("validation")

    @property
    def has_own_rank(self) -> bool:
        """Whether this rank saved the state that it loads. With another number of ranks, all load rank 0's."""
        return len(self.saved["ranks"]) == self.trainer.world_size or self.trainer.is_global_zero

    def report(self) -> None:
        """Say whether the run is over, and in one warning all that has changed or is not exact."""
        reasons = f", but not exactly: {'; '.join(self.inexact)}" if self.inexact else ""
        start = f"going on from {self.path!r}{reasons}"
        if self.is_over:
            advice = "Raise max_epochs, max_steps or max_time to train on, or use another dirpath to start afresh."
            if self.stays_stopped:
                advice = "It was stopped early; pass that file as ckpt_path to train on."
            step = self.trainer.global_step
            rank_zero_info(f"AutoResume: the run finished at step {step}, in {self.path!r}.\n{advice}")
            start = f"the run in {self.path!r} is finished, and trains no more"
        if self.notes or (self.inexact and not self.is_over):
            warn_on_rank_zero(" ".join([f"AutoResume: {start}.", *self.notes]))
