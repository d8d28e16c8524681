"""A run changes or deletes only the files that it has written."""

import os
import random
import shutil
from pathlib import Path

import fsspec
import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

import lightning_extras as lx
from lightning_extras.checkpoints import claim, storage
from tests.support import make_trainer
from tests.support.resuming import At, Plain, assert_same, caught, contents, expect_crash, fit, names, steps, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")]


class Tiny(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.log("loss", loss := (self.weight - batch.float().mean()) ** 2)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


SAVERS = [
    {"every_n_train_steps": 2, "save_last": True},
    {"monitor": "loss", "filename": "best", "every_n_train_steps": 1},
    {"monitor": "loss", "save_top_k": 2, "every_n_train_steps": 3, "save_last": True},
    {"every_n_train_steps": 2, "save_top_k": -1, "save_weights_only": True},
]


def job(folder, lr, saver, crash=None, shared="shared"):
    """Run one job of an experiment, which shares the folders of its logs and of `ModelCheckpoint` with all others."""
    loggers = [TensorBoardLogger("logs", version=0), CSVLogger("logs", version=0, flush_logs_every_n_steps=2)]
    callbacks = [lx.AutoResume(folder, every=3, keep=1), ModelCheckpoint(shared, **saver), At(crash or 99)]
    trainer = make_trainer(
        max_epochs=3, logger=loggers, callbacks=callbacks, enable_checkpointing=True, log_every_n_steps=1
    )
    with caught(), expect_crash(crash is not None and lx.find_latest_step(folder) + crash <= 12):
        trainer.fit(model := Tiny(lr), DataLoader(range(8), 2))
    assert trainer.interrupted or trainer.global_step == 12
    return None if trainer.interrupted else model.weight.item()


def plain_result(lr):
    weight = 1.0
    for mean in (0.5, 2.5, 4.5, 6.5) * 3:
        weight -= lr * 2 * (weight - mean)
    return weight


@pytest.mark.parametrize("seed", range(8))
def test_experiments_over_shared_copied_and_moved_folders_leave_each_others_files(seed):
    draw, saver = random.Random(seed), SAVERS[seed % len(SAVERS)]
    runs = [{"folder": f"run{index}", "lr": 0.1 / (index + 1)} for index in range(2)]
    owners, crashes = {}, 0
    for turn in range(13):
        run = draw.choice(runs)
        action = draw.choice(["crash"] * 5 + ["copy", "move"]) if turn < 10 else "finish"
        run = run if turn < 10 else runs[turn % len(runs)]
        if action in ("copy", "move") and os.path.exists(run["folder"]):
            is_copy, target = action == "copy" and len(runs) < 3, f"folder{turn}"
            (shutil.copytree if is_copy else shutil.move)(run["folder"], target)
            if is_copy:
                runs.append(run := {**run})
            run["folder"] = target
            owners |= dict.fromkeys(contents(target), id(run))
            continue
        before = contents(".")
        result = job(**run, saver=saver, crash=draw.randint(1, 7) if action != "finish" else None)
        after = contents(".")
        changed = {path for path in before | after if before.get(path) != after.get(path)}
        changed -= {"logs/lightning_logs/version_0/hparams.yaml"}  # Lightning's loggers write that
        assert [path for path in changed if path in before and owners.get(path) != id(run)] == [], (turn, action)
        owners |= dict.fromkeys(changed, id(run))
        assert result is None or result == pytest.approx(plain_result(run["lr"]), rel=1e-5)
        crashes += result is None
    assert crashes >= 3


@pytest.mark.parametrize("saver", SAVERS[:3], ids=str)
@pytest.mark.parametrize("crash", [2, 5])
def test_a_backup_that_is_put_in_the_originals_place_leaves_what_that_wrote_later(saver, crash):
    job("run", 0.1, saver, crash)
    shutil.copytree("run", "backup")
    first = contents("shared")
    job("run", 0.1, saver)
    shutil.move("run", "finished")
    shutil.move("backup", "run")
    later = contents("shared").items() - first.items()
    job("run", 0.1, saver)
    assert later and later <= contents("shared").items()


def test_a_copy_deletes_nothing_behind_a_url():
    filesystem = fsspec.filesystem("memory")
    job("run", 0.1, SAVERS[0], 8, "memory://owned/run")
    shutil.copytree("run", "copy")
    before = filesystem.find("/owned/run")
    job("copy", 0.1, SAVERS[0], shared="memory://owned/copy")
    assert filesystem.find("/owned/run") == before
    filesystem.rm("/owned", recursive=True)


def test_a_name_that_the_run_has_used_and_another_has_taken_since_stays_the_others():
    saver = {"every_n_train_steps": 2}
    job("run", 0.1, saver, 9)  # its checkpoint knows step 6's file, which it has deleted since
    torch.save({"theirs": 1}, "shared/epoch=1-step=6.ckpt")
    job("run", 0.1, saver)
    assert names("shared") == ["epoch=1-step=6.ckpt", "epoch=2-step=12.ckpt"]


def test_another_experiment_in_a_folder_without_a_checkpoint_leaves_the_first_ones_files():
    job("run", 0.1, {"every_n_train_steps": 1}, 3)
    before = contents("shared")
    job("run", 0.2, {"every_n_train_steps": 1})
    assert before and before.items() <= contents("shared").items()


USERS_FILES = {
    "text": lambda path: Path(path).write_text("notes"),
    "weights": lambda path: torch.save({"weight": torch.ones(1)}, path),
    "with our checksum": lambda path: lx.SafeCheckpointIO().save_checkpoint({"weight": torch.ones(1)}, path),
    "another run's": lambda path: shutil.copy(lx.latest_checkpoint("straight"), path),
}


@pytest.mark.parametrize("kind", USERS_FILES)
def test_a_file_with_one_of_our_names_is_neither_replaced_nor_pruned(kind):
    straight, paths = fit("straight", max_epochs=1), ["run/step_0_epoch_0.pt", "run/step_4_epoch_0.pt"]
    options = {"resume": {"every": 2, "keep": 1}, "max_epochs": 1}
    before = {}

    def drop_in():
        for path in paths:
            USERS_FILES[kind](path)
        before.update({path: Path(path).read_bytes() for path in paths})

    fit("run", callbacks=lambda: [At(1, drop_in)], crash=5, **options)
    resumed = fit("run", **options)
    assert resumed.ckpt_path.endswith("step_4_epoch_0-v1.pt") and steps("run") == [0, 4, 6]
    assert before.items() <= contents("run").items()
    assert_same(weights(resumed), weights(straight))


def test_a_ckpt_path_from_elsewhere_prunes_none_of_the_folders_files():
    fit("run", max_steps=2)
    fit("other", max_steps=4)
    before = contents("run")
    fit("run", ckpt_path=lx.latest_checkpoint("other"), resume={"keep": 1}, max_steps=8)
    assert before.items() <= contents("run").items() and steps("run") == [1, 2, 8]


def test_last_means_the_runs_newest_state():
    options = {"callbacks": lambda: [ModelCheckpoint("best", save_last=True)], "enable_checkpointing": True}
    fit("run", crash=9, **options)
    resumed = fit("run", ckpt_path="last", **options)
    assert resumed.ckpt_path.endswith("step_8_epoch_1.pt") and names("best") == ["epoch=2-step=18.ckpt", "last.ckpt"]


def test_a_copy_says_that_its_last_file_has_another_name():
    options = {"callbacks": lambda: [ModelCheckpoint("best", save_last=True)], "enable_checkpointing": True}
    fit("run", crash=9, **options)
    shutil.copytree("run", "copy")
    with pytest.warns(UserWarning, match="last.ckpt' may be another run's"):
        fit("copy", **options)
    assert [torch.load(f"best/{name}.ckpt")["global_step"] for name in ("last", "last-v1")] == [6, 18]


def test_last_does_not_mean_another_runs_file():
    options = {"callbacks": lambda: [ModelCheckpoint("best", save_last=True)], "enable_checkpointing": True}
    other = Plain()
    other.net[3].p = 0.1
    fit("other", model=lambda: other, **options)
    with pytest.raises(ValueError, match="last.ckpt' is from another run: net.3.p was 0.1"):
        fit("run", ckpt_path="last", crash=1, **options)
    fit("run", crash=3, **options)
    with pytest.warns(UserWarning, match="passing over .*last.ckpt', which is not from the run in"):
        assert fit("run", ckpt_path="last", crash=1, **options).ckpt_path.endswith("step_2_epoch_0.pt")


def test_another_runs_file_from_an_exception_is_passed_over():
    options = {"callbacks": lambda: [OnExceptionCheckpoint(".")], "enable_checkpointing": True, "max_epochs": 1}
    with caught():
        fit("other", crash=3, **options)
    with caught() as warnings:
        assert fit("run", **options).ckpt_path is None
    assert any("on_exception.ckpt', which is not from the run in" in warning for warning in warnings)


def test_a_save_does_the_same_work_however_many_came_before(monkeypatch):
    calls, counts, resolve = [], [], storage.resolve
    monkeypatch.setattr(claim, "HEARTBEAT", 600)
    monkeypatch.setattr(storage, "resolve", lambda path: calls.append(1) or resolve(path))
    monkeypatch.setattr(
        storage, "list_names", lambda path, own=storage.list_names: calls.extend(own(path)) or own(path)
    )
    count = L.pytorch.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: counts.append(len(calls)))
    resume = lx.AutoResume("run", every=1, keep=2, keep_every=2, background=False)
    callbacks = [resume, count, ModelCheckpoint("all", save_top_k=-1)]
    trainer = make_trainer(max_epochs=20, callbacks=callbacks, enable_checkpointing=True, plugins=lx.SafeCheckpointIO())
    trainer.fit(Tiny(0.1), DataLoader(range(4), 2))
    assert counts[19] - counts[18] == counts[4] - counts[3] and len(steps("run")) == 21
    early, late = (Path("run", name).stat().st_size for name in ("step_6_epoch_3.pt", "step_38_epoch_19.pt"))
    assert late <= early + 64  # longer numbers in the names may cross the file's alignment
