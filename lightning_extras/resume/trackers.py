"""Have a rerun go on in its run of Weights & Biases or MLflow, and not open another."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_extras._compat import trackers
from lightning_extras._compat.patching import intercept, is_instance_of
from lightning_extras._utils.messages import warn
from lightning_extras.resume.history import History, Mark, folder_id


def trackers_of(trainer: Trainer) -> dict[str, Any]:
    """Return the Trainer's loggers of those two kinds, by their keys in a checkpoint's marks."""
    found: dict[str, Any] = {}
    for logger in trainer.loggers:
        for name, kind in (("wandb", "WandbLogger"), ("mlflow", "MLFlowLogger")):
            if is_instance_of(logger, kind):
                found[f"{name} {sum(key.startswith(name) for key in found)}"] = logger
    return found


def runs_in(history: History, key: str) -> list[str]:
    """Return the ids that the run's jobs have logged to. A copy of the folder leaves those to the original."""
    marks: list[Mark] = [*history.saved_logs, *history.later_logs]
    return [one["name"] for one in marks if one["logger"] == key and one["job"].startswith(folder_id(history.folder))]


def open_earlier_runs(trainer: Trainer, read_history: Callable[[], History]) -> None:
    """Open the folder's run for each logger that has no id of its own.

    Lightning opens a run before the first hook, when no checkpoint has been chosen. `TrackedRun` corrects this guess.
    """
    loggers = {key: logger for key, logger in trackers_of(trainer).items() if not trackers.has_run(logger)}
    history = read_history() if loggers else None
    for key, logger in loggers.items():
        trackers.note_guess(logger, None)
        if history is not None and (ids := runs_in(history, key)):
            try:
                trackers.open_run(logger, ids[0])
            except Exception as error:  # noqa: BLE001  # each client has errors of its own
                trackers.forget_run(logger)
                warn(f"AutoResume: can't go on in the {key.split()[0]} run {ids[0]!r}, so a new one begins: {error!r}")
            else:
                trackers.note_guess(logger, ids[0])


class TrackedRun:
    """A tracker's run, from `setup` until the fit ends."""

    def __init__(self, key: str, logger: Any, patches: ExitStack) -> None:
        self.key, self._logger = key, logger
        self.run_id: str | None = None  # from `settle` on
        patches.callback(self._leave_if_refused)
        if is_instance_of(logger, "MLFlowLogger"):
            patches.enter_context(intercept(logger, "log_hyperparams", self._log_hyperparameters))

    def settle(self, history: History) -> None:
        """Keep the run that was opened if it is this history's, or else begin a new one. Nothing is logged before."""
        logger, ids = self._logger, runs_in(history, self.key)
        if (guess := trackers.take_guess(logger)) is not None and guess not in ids:
            trackers.forget_run(logger)
        elif guess is not None and is_instance_of(logger, "MLFlowLogger"):
            logger.experiment.update_run(guess, status="RUNNING")
        elif ids and logger.version not in ids and not trackers.was_free(logger):
            warn(
                f"AutoResume: this run has logged to {ids[0]!r}, but {type(logger).__name__} had its own id or was "
                f"used before `fit`, and goes on in {logger.version!r}."
            )
        _ = logger.experiment
        self.run_id = logger.version

    def _log_hyperparameters(self, log: Callable[[Any], None], params: Any) -> None:
        """MLflow refuses a new value of a parameter, so one that a rerun has changed becomes a tag."""
        client, run_id = self._logger.experiment, self._logger.run_id
        logged = client.get_run(run_id).data.params
        given = trackers.as_mlflow_params(params)
        for name in given.keys() & logged.keys():
            if given[name] != logged[name]:
                client.set_tag(run_id, f"resumed with {name}", given[name])
        log({name: value for name, value in given.items() if name not in logged})

    def _leave_if_refused(self) -> None:
        """If the fit was refused, leave the earlier run as it was, where Lightning would mark it as failed."""
        if trackers.take_guess(self._logger) is not None:
            trackers.forget_run(self._logger)
