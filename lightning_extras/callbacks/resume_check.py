"""`check_resume`: find out whether a training function resumes exactly, and what differs first if it doesn't."""

import contextlib
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_extras.callbacks.auto_resume import AutoResume
from lightning_extras.config.errors import shown
from lightning_extras.config.limits import checked_list
from lightning_extras.config.values import integer
from lightning_extras.distributed import gather
from lightning_extras.resume.trace import Trace


def check_resume(fit: Callable[[list[Callback]], object], steps: int | Iterable[int] | None = None) -> None:
    """Raise `AssertionError` unless a run that is interrupted and run again goes on exactly as an undisturbed one.

    The message names the first step that differs, and what does: the batch, a rate, a flag, a buffer or a weight.
    Each run has a temporary working folder, so give paths to data in full.

    Args:
        fit: A function that seeds, builds the model, the data and a Trainer with the given callbacks added, and fits.
            It is called several times, so keep it to a few short epochs, and leave your own `AutoResume` out.
        steps: The optimizer steps after which to interrupt. The default is a few inside and between epochs, and the
            run's last.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> from lightning.pytorch.demos import BoringModel
        >>> def fit(callbacks):
        ...     L.seed_everything(0)
        ...     quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        ...     L.Trainer(max_steps=4, callbacks=callbacks, **quiet).fit(BoringModel())
        >>> lx.check_resume(fit, steps=[2])
    """
    if not callable(fit):
        raise ValueError(
            f"check_resume: fit is {shown(fit)}. Pass a function that takes a list of callbacks, and trains."
        )
    given = None
    if steps is not None:
        listed = checked_list(steps, "check_resume: steps")
        given = [integer(step, "check_resume: steps", minimum=1) for step in listed]
        if not given:
            raise ValueError("check_resume: steps is empty, which would check nothing. Give a step, or leave it out.")

    undisturbed = _run(fit, None)
    if not undisturbed.batches:
        raise ValueError(
            "check_resume: the callbacks saw no training step. Pass them to the Trainer, as in "
            "Trainer(callbacks=[*callbacks, ...]), and fit in this process."
        )
    if given and max(given) > undisturbed.steps:
        raise ValueError(
            f"check_resume: steps: {max(given)} is past the run's {undisturbed.steps}. Give an earlier one."
        )
    _require_same(_run(fit, None), undisturbed, "Two undisturbed runs differ already", " Seed everything in `fit`.")
    for step in given or _default_steps(undisturbed):
        _require_same(_run(fit, step), undisturbed, f"After a resume from step {step}, the run differs", "")


def _default_steps(trace: Trace) -> list[int]:
    """Return the end of the first epoch and the start of the last, a step inside three epochs, and the last step."""
    starts = [*sorted({step for (_, index), step in trace.batches.items() if index == 0}), trace.steps]
    middles = [(first + last) // 2 for first, last in itertools.pairwise(starts)]
    chosen = {starts[1], starts[-2], middles[0], middles[len(middles) // 2], middles[-1], trace.steps}
    return sorted(chosen - {0})


def _require_same(actual: Trace, expected: Trace, what: str, advice: str) -> None:
    """Raise on every rank if the traces differ on any."""
    found = [(rank, one) for rank, one in enumerate(gather(actual.first_difference(expected))) if one is not None]
    if found:
        rank, (_, difference) = min(found, key=lambda item: item[1][0])
        raise AssertionError(f"{what}{f' on rank {rank}' if rank else ''} {difference}.{advice}")


class _Interrupted(BaseException):
    """Ends a run as a kill would. It is no `Exception`, so that the user's function doesn't catch it."""


class _Recorder(Callback):
    """Adds a process's part of a run to a trace, and interrupts it once `last_step` steps are done."""

    def __init__(self, trace: Trace, last_step: int | None) -> None:
        self._trace, self._last_step = trace, last_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._last_step is not None and trainer.global_step >= self._last_step:
            raise _Interrupted
        self._trace.before_batch(trainer, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._trace.after_batch(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trace.after_fit(trainer)


def _run(fit: Callable[[list[Callback]], object], interrupt_after: int | None) -> Trace:
    """Return the trace of a whole run in a new folder."""
    trace, previous = Trace(), os.getcwd()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chdir(folder)
        try:
            if interrupt_after is not None:
                with contextlib.suppress(_Interrupted):
                    fit([AutoResume("resume", interrupt_after, background=False), _Recorder(trace, interrupt_after)])
            fit([AutoResume("resume", sys.maxsize, background=False), _Recorder(trace, None)])
            gather(None)  # the other ranks read from rank 0's folder
        finally:
            os.chdir(previous)
    return trace
