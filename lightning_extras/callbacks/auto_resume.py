"""`AutoResume`: kill the job whenever you like, run the same command, and get the same model."""

import contextlib
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateFinder

from lightning_extras._compat import loop, processes
from lightning_extras._compat.callbacks import STEP_HOOKS, LoggerWatcher, callbacks_of, is_tuning, without_idle_hooks
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import Callback
from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.messages import redact_error, redacting_errors, redacting_log
from lightning_extras.checkpoints.filesystems import absolute
from lightning_extras.config.values import choice, flag, folder, integer
from lightning_extras.optim.unfrozen import averaging_unfrozen
from lightning_extras.timing.durations import TIMED, Duration, parse_duration

if TYPE_CHECKING:  # `resume` is imported where it is used, since it would be a tenth of the package's import
    from lightning_extras.resume.controller import ResumeController


class AutoResume(Pickled, LoggerWatcher, Callback):
    """Save the run as it goes, and make a plain `trainer.fit(model)` go on from the newest valid checkpoint.

    The files are named `step_<n>_epoch_<m>.pt`. The end of the run is saved too. SIGTERM saves at the next step, or
    at once in a validation, and exits with 143.

    Args:
        dirpath: The run's folder: a path or an fsspec URL. All ranks must see it, and one job at a time may use it.
        every: How often to save: 500 (steps), "2 epochs", "5%" or "10min".
        keep: How many checkpoints to keep, or `None` for all.
        exact: Take over the train loader's randomness, so that a resumed run ends bit-equal to an uninterrupted one.
            The shuffle then differs from a run without this callback, and still follows the seed.
        background: Write from a thread, out of one extra copy of the state in CPU memory.
        on_change: What a rerun does if its seed, layers, loss, hyperparameters, training rows or optimizer config are
            not the checkpoint's: "raise", or "apply" them from that step on.
        keep_every: Also save at this interval, in the units of `every`, and never prune those files.
        save_frozen: With False, frozen parameters are left out, and a resume checks the module's own against a digest.
        check_finite: Raise in place of saving weights or optimizer states that have turned NaN or infinite, and never
            resume from such.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(max_epochs=90, callbacks=[lx.AutoResume("runs/first", every="10min")])
    """

    _controller: "ResumeController | None" = None  # during a fit
    _patches: contextlib.ExitStack | None = None  # during any stage

    def __init__(
        self,
        dirpath: str | Path,
        every: int | str = "1 epoch",
        keep: int | None = 3,
        exact: bool = True,
        *,
        background: bool = True,
        on_change: Literal["raise", "apply"] = "raise",
        keep_every: int | str | None = None,
        save_frozen: bool = True,
        check_finite: bool = True,
    ) -> None:
        folder(dirpath, "AutoResume: dirpath")
        self.dirpath = dirpath
        self.every = every
        self.keep = None if keep is None else integer(keep, "AutoResume: keep", minimum=1)
        self.exact = flag(exact, "AutoResume: exact")
        self.background = flag(background, "AutoResume: background")
        self._every = parse_duration(every, "AutoResume: every", units=TIMED)
        self.on_change = choice(on_change, "AutoResume: on_change", ("raise", "apply"))
        self.keep_every = keep_every
        self._keep_every: Duration | None = None
        if keep_every is not None:
            self._keep_every = parse_duration(keep_every, "AutoResume: keep_every", units=TIMED)
        self.save_frozen = flag(save_frozen, "AutoResume: save_frozen")
        self.check_finite = flag(check_finite, "AutoResume: check_finite")
        self._rate_was_tuned = False
        self._patch_lightning()

    @staticmethod
    def _patch_lightning() -> None:
        processes.forward_sigterm(AutoResume)
        loop.offer_last_checkpoint(AutoResume, _last_checkpoint)

    def _before_loggers_open(self, trainer: Trainer) -> None:
        from lightning_extras.resume.records import open_trackers

        open_trackers(trainer, absolute(self.dirpath))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Enable saving and resuming for `fit`, but not for the Tuner. In other stages, only complete a `ckpt_path`."""
        from lightning_extras.resume.controller import ResumeController
        from lightning_extras.resume.load import load_for_evaluation
        from lightning_extras.resume.records import continue_logs_in_evaluation
        from lightning_extras.resume.run import ResumeSettings

        self._close()
        if len(callbacks_of(trainer, AutoResume)) > 1:
            raise ValueError("AutoResume: the Trainer has several, but a run resumes from one folder. Keep one.")
        self._rate_was_tuned |= bool(callbacks_of(trainer, LearningRateFinder))
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(loop.before(trainer, Point.EXCEPTION, self._close))  # no `teardown` follows one
        self._patches.enter_context(redacting_log())
        if stage != "fit":
            self._patches.enter_context(
                loop.around(trainer, Point.LOAD_FILE, functools.partial(load_for_evaluation, trainer))
            )
            continue_logs_in_evaluation(trainer, absolute(self.dirpath))
            return
        if trainer.fast_dev_run or is_tuning(trainer):  # type: ignore[attr-defined]
            return
        self._patches.enter_context(averaging_unfrozen(trainer))
        loop.check_names(trainer, exact=self.exact)
        processes.check_names()
        settings = ResumeSettings(
            folder=trainer.strategy.broadcast(absolute(self.dirpath)),  # all ranks must decide alike
            every=self._every,
            keep=self.keep,
            keep_every=self._keep_every,
            exact=self.exact,
            background=self.background,
            applies_changes=self.on_change == "apply",
            save_frozen=self.save_frozen,
            check_finite=self.check_finite,
            rate_was_tuned=self._rate_was_tuned,
        )
        self._controller = ResumeController(trainer, settings)
        self._patches.callback(self._controller.close)
        self._patches.enter_context(without_idle_hooks(self))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Compare the optimizers with the checkpoint's."""
        if self._controller is not None:
            self._controller.on_fit_start()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Continue the steps at which validation logs."""
        if self._controller is not None:
            self._controller.on_validation_start()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Keep any password in `dirpath` out of the error."""
        redact_error(exception)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Leave the Trainer as it was."""
        self._close()

    def _close(self) -> None:
        if self._patches is not None:
            self._patches.close()
        self._controller = self._patches = None

    def __getstate__(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if value is not None or name not in STEP_HOOKS}
        return {**own, "_controller": None, "_patches": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._patch_lightning()  # in a spawned rank too


def _last_checkpoint(callback: AutoResume, trainer: Trainer) -> str | None:
    from lightning_extras.resume.folder import last_of_run

    with redacting_errors():
        return last_of_run(trainer, absolute(callback.dirpath))
