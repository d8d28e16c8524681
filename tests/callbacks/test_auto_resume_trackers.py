"""A rerun goes on in its run of MLflow, on a local store, and of Weights & Biases, offline."""

import os
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger

from lightning_extras._compat import trackers
from lightning_extras._compat.patching import has_name
from tests.support.resuming import Plain, fit, shuffled
from tests.support.wandb_files import offline_logger

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # of those packages


class Saving(Plain):
    def __init__(self, batch_size=4, width=1):
        super().__init__()
        self.save_hyperparameters("batch_size", "width")


def mlflow(**options):
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    return MLFlowLogger("tests", tracking_uri=Path("mlruns").resolve().as_uri(), **options)


def run(logger, folder="run", crash=None, batch_size=4, width=1, **options):
    options = {"model": lambda: Saving(batch_size, width), "train": lambda: shuffled(12), "max_epochs": 2, **options}
    fit(folder, logger=logger, crash=crash, **options)
    return logger


def runs_of(logger):
    return {one.info.run_id: one for one in logger.experiment.search_runs([logger.experiment_id])}


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_mlflow_gets_one_run_with_every_step_also_if_the_first_job_saved_nothing():
    first = run(mlflow(), crash=1)
    run(mlflow(), crash=5, enable_checkpointing=True)
    last = run(mlflow(), enable_checkpointing=True)
    (only,) = runs_of(last).values()
    assert (only.info.run_id, only.info.status) == (first.run_id, "FINISHED")
    history = last.experiment.get_metric_history(last.run_id, "train_loss_step")
    assert {value.step for value in history} == set(range(6))


def test_a_changed_hyperparameter_does_not_stop_the_rerun():
    run(mlflow(), crash=4)
    with pytest.warns(UserWarning, match="batch_size was 4 and is 8"):
        (only,) = runs_of(run(mlflow(), batch_size=8)).values()
    assert (only.data.params["batch_size"], only.data.tags["resumed with batch_size"]) == ("4", "8")


def test_a_refused_rerun_leaves_the_run_as_it_was():
    first = run(mlflow())
    with pytest.raises(ValueError, match="is from another run"):
        run(mlflow(), width=2)
    assert [one.info.status for one in runs_of(first).values()] == ["FINISHED"]


def test_another_program_and_a_copy_of_the_folder_get_runs_of_their_own():
    unsaved = run(mlflow(), crash=1)
    other = run(mlflow(), crash=4, width=2)
    shutil.copytree("run", "copy")
    copied = run(mlflow(), "copy", width=2)
    assert len({unsaved.run_id, other.run_id, copied.run_id}) == len(runs_of(copied)) == 3
    assert runs_of(copied)[unsaved.run_id].data.params["width"] == "1"


def test_a_deleted_run_and_an_id_of_the_users_own_are_not_taken_over():
    first = run(mlflow(), crash=3)
    first.experiment.delete_run(first.run_id)
    with pytest.warns(UserWarning, match=f"can't go on in the mlflow run '{first.run_id}', so a new one begins"):
        second = run(mlflow(), crash=2)
    given = mlflow().run_id
    with pytest.warns(UserWarning, match=f"has logged to '{second.run_id}', but MLFlowLogger had its own id"):
        assert run(mlflow(run_id=given)).run_id == given
    assert second.run_id != first.run_id


@pytest.mark.in_child
def test_wandb_goes_on_under_one_id():
    import wandb

    def job(*arguments, **options):
        logger = run(offline_logger(pytest.MonkeyPatch()), *arguments, **options)
        assert all(has_name(logger, name) for name in trackers.WANDB_NAMES)
        run_id = logger.version
        wandb.finish()
        return run_id

    first, second, other = job(crash=3), job(), job("other")
    wandb.teardown()
    assert first == second != other
    assert {path.stem for path in Path("wandb").glob("offline-*/*.wandb")} == {f"run-{first}", f"run-{other}"}
