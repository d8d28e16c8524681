"""AutoResume's files, its errors, and its life beside the rest of Lightning."""

import logging
import os
import pickle
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelCheckpoint,
    TQDMProgressBar,
    WeightAveraging,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import lightning_extras as lx
from lightning_extras.checkpoints import checksum
from lightning_extras.checkpoints.background import wait_for_saves
from lightning_extras.checkpoints.checksum import DamagedCheckpointError
from tests.support import make_trainer
from tests.support.disk_faults import flip_a_bit, full_disk
from tests.support.resuming import (
    At,
    Plain,
    Stream,
    assert_exact,
    assert_same,
    caught,
    fit,
    fit_from_yaml,
    names,
    outcome,
    seed_generators,
    shuffled,
    steps,
    validation,
    weights,
)

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
EPOCHS = {"every": "1 epoch"}


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        ("1 epoch", [6, 12, 18]),
        ("2 Epochs", [12, 18]),
        ("0.5 epochs", [3, 6, 9, 12, 15, 18]),
        (7, [7, 14, 18]),
        ("7 steps", [7, 14, 18]),
        ("25 %", [5, 10, 15, 18]),
        ("10 min", [18]),
    ],
)
def test_when_it_saves(every, expected):
    fit("run", resume={"every": every, "keep": None})
    assert names("run") == sorted(f"step_{step}_epoch_{step // 6}.pt" for step in expected)


def test_wall_time_counts_from_the_last_save(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Slow(Plain):
        def on_train_batch_end(self, *_):
            now[0] += 130

    fit("run", model=Slow, resume={"every": "10min", "keep": None})
    assert steps("run") == [5, 10, 15, 18]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"every": 0}, "every: 0 must be more than zero"),
        ({"every": "0 min"}, "every: '0 min' must be more than zero"),
        ({"every": "soon"}, "every: 'soon' is not a duration"),
        ({"keep": 0}, "keep: 0 is too small"),
        ({"exact": "false"}, "exact: 'false' is not true or false"),
        ({"on_change": "ignore"}, "on_change: .*ignore"),
        ({"keep_every": 0}, "keep_every: 0 must be more than zero"),
        ({"save_frozen": "no"}, "save_frozen: .no. is not true or false"),
        ({"dirpath": ""}, "dirpath '' is not a folder"),
        ({"dirpath": None}, "dirpath None is not a folder"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(ValueError, match=f"AutoResume: {message}"):
        lx.AutoResume(**{"dirpath": "run", **arguments})


def test_a_percentage_of_an_unknown_length_is_refused_before_the_first_step():
    with pytest.raises(ValueError, match="every: '5%' can't be counted"):
        fit("run", train=lambda: DataLoader(Stream(), 4), resume={"every": "5%"}, crash=1)


def test_two_of_them_are_refused():
    with pytest.raises(ValueError, match="several"):
        fit("run", callbacks=lambda: [lx.AutoResume("other")])


def test_stock_lightning_and_plain_torch_open_the_files():
    done = fit("run", resume={**EPOCHS, "keep": None})
    assert_same(torch.load("run/step_18_epoch_3.pt", weights_only=True, mmap=True)["state_dict"], weights(done))
    assert_same(Plain.load_from_checkpoint("run/step_18_epoch_3.pt").state_dict(), weights(done))
    stock = fit(None, ckpt_path="run/step_6_epoch_1.pt")
    assert min(step for step, key in stock.logger.rows if key == "train_loss_step") == 6
    assert (stock.global_step, stock.current_epoch) == (18, 3)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(("trigger", "name"), [({}, "epoch=0-step=6"), ({"every_n_train_steps": 4}, "epoch=1-step=8")])
@pytest.mark.slow
def test_it_goes_on_from_lightnings_own_files_and_leaves_them(trigger, name):
    fit(None, crash=9, callbacks=lambda: [ModelCheckpoint("run", **trigger)], enable_checkpointing=True)
    loader = shuffled()
    with pytest.warns(UserWarning, match=f"{name}.ckpt', but not exactly"):
        trainer = fit("run", train=lambda: loader, resume={"keep": 1})
    assert len(loader.dataset.loaded) == (36 if trigger else 44)
    assert trainer.global_step == 18
    assert names("run") == [f"{name}.ckpt", "step_18_epoch_3.pt"]


def test_a_newer_format_raises():
    fit("run", max_epochs=1, resume={"keep": 1})
    checkpoint = torch.load("run/step_6_epoch_1.pt")
    checkpoint["lightning_extras"] = {"version": 4}
    torch.save(checkpoint, "run/step_6_epoch_1.pt")
    with pytest.raises(RuntimeError, match=r"format version 4.*up to 3. Upgrade"):
        fit("run")


@pytest.mark.slow
def test_a_damaged_newest_file_falls_back_and_the_result_is_the_same():
    first = fit("run", crash=11)
    flip_a_bit("run/step_10_epoch_1.pt")
    with pytest.warns(UserWarning, match="Using step_9_epoch_1.pt"):
        second = fit("run")
    assert_same(outcome(first, second), outcome(fit("straight")))


def test_if_all_are_damaged_nothing_is_trained_or_deleted():
    fit("run", crash=5)
    for name in (before := names("run")):
        flip_a_bit(f"run/{name}")
    with pytest.raises(DamagedCheckpointError, match=r"No checkpoint in '.*run' is valid"):
        fit("run", crash=1)
    assert names("run") == before


def test_a_folder_that_cannot_be_used_raises_before_training():
    Path("file").touch()
    for folder in ("file", "file/below"):
        with pytest.raises(OSError):
            fit(folder, crash=1)


@pytest.mark.slow
def test_pruning_takes_only_our_files_and_leftovers():
    Path("run/.step_90_epoch_1.pt.0123456789ab.partial").mkdir(parents=True)
    Path("run/.step_91_epoch_1.pt.0123456789ab.partial").touch()
    others = [".last.ckpt.0123456789ab.partial", "notes.txt", "step_1_epoch_0.pt.bak"]
    for name in others:
        Path("run", name).touch()
    by_hand = At(3, lambda: torch.save({}, "run/step_0_epoch_0.pt"))
    fit("run", resume={"keep": 2}, callbacks=lambda: [by_hand])
    assert names("run") == sorted([*others, "step_0_epoch_0.pt", "step_17_epoch_2.pt", "step_18_epoch_3.pt"])


def test_damaged_files_ahead_do_not_push_valid_ones_out():
    fit("run", crash=14, resume={"every": 6})
    flip_a_bit("run/step_12_epoch_2.pt")
    with pytest.warns(UserWarning, match="Damaged"):
        fit("run", crash=3, resume={"keep": 1})
    assert steps("run") == [8, 12]


def test_nothing_is_pruned_unless_the_new_file_reads_back_valid(monkeypatch):
    fit("run", crash=3, resume={"keep": 1})
    dump = checksum.dump
    monkeypatch.setattr(checksum, "dump", lambda one, file, _: (dump(one, file), file.seek(99), file.write(b"lost")))
    with pytest.raises(DamagedCheckpointError, match="was just written"):
        fit("run", resume={"keep": 1})
    assert torch.load("run/step_2_epoch_0.pt")["global_step"] == 2


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("every", [1, 1000])
@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_loses_nothing(background, every):
    first = fit("run", crash=5)
    before = names("run")
    with full_disk(after=10_000), pytest.raises(OSError, match="too large"):
        fit("run", resume={"background": background, "every": every})
    assert names("run") == before
    assert_same(outcome(first, fit("run")), outcome(fit("straight")))


def test_a_background_failure_is_raised_at_the_next_step():
    class Waiting(Plain):
        def on_train_batch_end(self, *_):
            wait_for_saves()
            assert self.global_step <= 7

    with full_disk(after=10_000), pytest.raises(OSError, match="too large"):
        fit("run", model=Waiting, resume=EPOCHS)


@pytest.mark.parametrize("limit", [{}, {"max_steps": 8}], ids=str)
@pytest.mark.slow
def test_a_finished_run_says_so_and_has_its_weights_and_values(limit, caplog):
    first = fit("run", **limit)
    times = [path.stat().st_mtime_ns for path in sorted(Path("run").iterdir())]
    logger = logging.getLogger("lightning.pytorch")
    logger.addHandler(caplog.handler)
    try:
        again = fit("run", seed=1, num_sanity_val_steps=2, **limit)
    finally:
        logger.removeHandler(caplog.handler)
    assert f"finished at step {first.global_step}" in caplog.text
    assert not again.logger.rows and "val_loss" in again.callback_metrics
    assert_same(outcome(first, again), outcome(first))
    assert times == [path.stat().st_mtime_ns for path in sorted(Path("run").iterdir())]


@pytest.mark.slow
def test_weights_that_are_set_at_the_end_of_training_are_what_a_rerun_gets():
    options = {"callbacks": lambda: [WeightAveraging()]}
    straight = fit("straight", **options)
    for crash in (9, None, None):
        trainer = fit("run", crash=crash, **options)
        assert crash or trainer.lightning_module.net[0].weight.equal(straight.lightning_module.net[0].weight)


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 4}, {"min_epochs": 5}], ids=str)
@pytest.mark.slow
def test_a_stopped_run_stays_stopped(options):
    options = {"callbacks": lambda: [EarlyStopping("val_loss", min_delta=10, patience=2)], **options}
    straight = assert_exact(crashes=(8, 7), max_epochs=9, **options)
    assert straight.current_epoch < 9
    assert fit("resumed", max_epochs=20, **options).global_step == straight.global_step


@pytest.mark.slow
def test_a_stopped_run_trains_on_from_a_named_checkpoint():
    class Stopping(Plain):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_step == 4

    assert fit("run", model=Stopping).global_step == fit("run").global_step == 4
    assert fit("run", ckpt_path=lx.latest_checkpoint("run")).global_step == 18


@pytest.mark.slow
def test_a_stopped_run_obeys_a_raised_min_epochs():
    options = {"callbacks": lambda: [EarlyStopping("val_loss", min_delta=10, patience=1)], "max_steps": 99}
    parts = [fit("run", min_epochs=epochs, **options) for epochs in (1, 4)]
    assert [part.global_step for part in parts] == [12, 24]
    assert_same(weights(parts[1]), weights(fit("straight", min_epochs=4, **options)))


def test_a_tuner_in_the_middle_of_training_is_refused():
    class Late(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            self.lr_find(trainer, module)

    with pytest.raises(RuntimeError, match="tuner was started in the middle"):
        fit("run", callbacks=lambda: [Late()])
    assert names("run") == []


@pytest.mark.slow
def test_raising_max_time_continues():
    class Slow(Plain):
        def on_train_batch_start(self, *_):
            if self.global_step == 3:
                next(one for one in self.trainer.callbacks if hasattr(one, "time_elapsed"))._offset += 7200

    assert [fit("run", model=Slow, max_time={"hours": hours}).global_step for hours in (1, 1, 9)] == [4, 4, 18]


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")
@pytest.mark.slow
def test_beside_model_checkpoint_in_one_folder():
    def run(folder, crash=None):
        best = ModelCheckpoint(folder, filename="best-{step}", monitor="val_loss", save_last=True)
        return fit(folder, crash=crash, callbacks=lambda: [best], enable_checkpointing=True)

    straight, _, resumed, again = run("straight"), run("run", crash=14), run("run"), run("run")
    assert "step_13_epoch_2" in resumed.ckpt_path
    assert names("run") == names("straight")
    results = [one.validate(dataloaders=validation(), ckpt_path="best", verbose=False) for one in (straight, again)]
    assert results[0] == results[1]


@pytest.mark.slow
def test_an_explicit_ckpt_path_wins_and_is_not_pruned():
    straight = fit("run", resume={"every": 4, "keep": None})
    with pytest.raises(ValueError, match="at step 4, but the folder holds a later checkpoint, .*step_18_epoch_3.pt"):
        fit("run", ckpt_path="run/step_4_epoch_0.pt", crash=1)
    assert steps("run") == [4, 8, 12, 16, 18]
    while lx.find_latest_step("run") > 4:
        os.remove(lx.latest_checkpoint("run"))
    again = fit("run", ckpt_path="run/step_4_epoch_0.pt", resume={"keep": 1}, seed=1, crash=3)
    assert min(step for step, key in again.logger.rows if key == "train_loss_step") == 4
    again = fit("run", resume={"keep": 1})
    assert_same(weights(again), weights(straight))
    assert steps("run") == [4, 18]
    flip_a_bit("run/step_4_epoch_0.pt")
    with pytest.raises(DamagedCheckpointError, match=r"step_4_epoch_0.pt' is damaged"):
        fit("elsewhere", ckpt_path="run/step_4_epoch_0.pt")


def sgd(scheduler=None, **options):
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters(), **{"lr": 0.1, **options})
        return ([optimizer], [scheduler(optimizer, 1)]) if scheduler else optimizer

    return lambda: Plain(configure)


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        (sgd(lr_scheduler.StepLR, lr=0.2), "optimizer0.group0.lr was 0.1 and is 0.2"),
        (sgd(lr_scheduler.StepLR, momentum=0.9), "momentum was 0 and is 0.9"),
        (sgd(), "schedulers was ['StepLR per epoch'] and is []"),
        (Plain, "optimizers was ['SGD'] and is ['AdamW']"),
    ],
)
@pytest.mark.slow
def test_a_changed_optimizer_raises_and_shows_the_difference(model, difference):
    fit("run", model=sgd(lr_scheduler.StepLR), crash=9)
    with pytest.raises(ValueError, match="optimizer config has changed") as raised:
        fit("run", model=model, crash=1)
    assert difference in str(raised.value)
    assert fit("run", model=sgd(lr_scheduler.StepLR, foreach=True)).global_step == 18


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.slow
def test_lr_find_is_left_alone_and_its_rate_is_no_change():
    def run(seed, callbacks, folder=None):
        seed_generators(seed)
        model, trainer = Plain(), make_trainer(max_epochs=9, limit_val_batches=0, callbacks=callbacks)
        found = Tuner(trainer).lr_find(model, shuffled(), validation(), num_training=25, max_lr=10.0**-seed)
        assert trainer.global_step == 0
        if folder:
            trainer.fit_loop.max_epochs = seed
            trainer.fit(model, shuffled(), validation())
        return found.results, trainer

    stock, _ = run(1, [])
    results, first = run(1, [lx.AutoResume("run")], "run")
    assert results == stock and steps("run") == [6]
    _, second = run(2, [lx.AutoResume("run")], "run")
    assert second.lightning_module.lr != first.lightning_module.lr
    assert second.optimizers[0].param_groups[0]["lr"] == first.lightning_module.lr
    assert steps("run") == [6, 12]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.slow
def test_a_learning_rate_finder_callback_does_not_lose_the_run():
    assert_exact(crashes=(9, 5), callbacks=lambda: [LearningRateFinder(num_training_steps=16)], limit_val_batches=0)


def test_other_stages_and_fast_dev_run_neither_load_nor_save():
    class Everything(Plain):
        test_step = Plain.validation_step

        def predict_step(self, batch):
            return self.net(batch[0])

    fit("run", crash=5)
    before, model = names("run"), Everything()
    fresh = model.net[0].weight.clone()
    trainer = make_trainer(callbacks=[lx.AutoResume("run", every=1)])
    for stage in (trainer.validate, trainer.test, trainer.predict):
        stage(model, validation())
    assert model.net[0].weight.equal(fresh)
    trainer = make_trainer(fast_dev_run=2, callbacks=[lx.AutoResume("run", every=1)])
    trainer.fit(model, shuffled(), validation())
    assert trainer.global_step == 2 and trainer.ckpt_path is None and names("run") == before


@pytest.mark.slow
def test_one_trainer_can_fit_again_and_is_left_as_it_was():
    L.seed_everything(0, verbose=False)
    model, trainer = Plain(), make_trainer(max_epochs=1, callbacks=[lx.AutoResume("run")])
    trainer.fit(model, shuffled(), validation())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, shuffled(), validation())
    assert_same(weights(trainer), weights(fit("straight")))
    for part in (trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer._checkpoint_connector):
        assert not [name for name in vars(part) if callable(getattr(type(part), name, None))]


class Bringing(Plain):
    def configure_callbacks(self):
        return lx.AutoResume("run")


@pytest.mark.slow
def test_it_can_come_from_configure_callbacks():
    fit(None, model=Bringing, crash=9)
    assert_same(weights(fit(None, model=Bringing)), weights(fit("straight")))


class Pickling(Plain):
    def on_train_batch_end(self, *_):
        self.twin = pickle.loads(pickle.dumps(self.trainer)).global_step


def test_the_trainer_can_be_pickled_in_the_run_as_spawned_workers_may_need():
    fit("run", crash=3)
    assert fit("run", model=Pickling, max_epochs=1, limit_val_batches=0).lightning_module.twin == 6


def test_the_progress_bar_knows_a_resumed_epoch(capsys):
    fit("run", crash=10, max_epochs=2)
    fit("run", max_epochs=2, callbacks=lambda: [TQDMProgressBar()], enable_progress_bar=True)
    assert "Epoch 1: 100%" in capsys.readouterr().out


class Configured(Plain):
    def __init__(self, lr: float = 0.05):
        super().__init__(lr=lr)

    def train_dataloader(self):
        return shuffled()

    def val_dataloader(self):
        return validation()


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
@pytest.mark.slow
def test_from_yaml_through_the_stock_cli(no_arguments):
    for epochs, more in ((1, []), (2, ["--trainer.callbacks.every=10 min"])):
        fit_from_yaml(Configured, "{dirpath: run, every: 4, keep: null}", f"--trainer.max_epochs={epochs}", *more)
    assert steps("run") == [4, 6, 12]


def sigterm():
    signal.raise_signal(signal.SIGTERM)


@posix_only
@pytest.mark.parametrize(("batch", "accumulate", "step"), [(3, 1, 3), (6, 1, 6), (7, 4, 3), (18, 1, 18)])
@pytest.mark.slow
def test_sigterm_saves_at_the_next_step_and_exits_143(batch, accumulate, step):
    heard, options = [], {"resume": {"every": 1000}, "accumulate_grad_batches": accumulate}
    before = signal.signal(signal.SIGTERM, users := lambda *_: heard.append(True))
    try:
        with pytest.raises(SystemExit) as exit_:
            fit("run", callbacks=lambda: [At(batch, sigterm)], **options)
        assert signal.getsignal(signal.SIGTERM) is users
    finally:
        signal.signal(signal.SIGTERM, before)
    assert exit_.value.code == 143 and heard == [True] and steps("run") == [step]
    assert_same(weights(fit("run", **options)), weights(fit("straight", **options)))


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    """A job's environment, with an `scontrol` that only notes its arguments."""
    Path("scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/requests"\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, value in {"NTASKS": 1, "JOB_ID": 7, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert SLURMEnvironment.detect()
    return lambda: signal.raise_signal(signal.SIGUSR1)


@posix_only
def test_a_slurm_requeue_ends_in_an_exact_resume(slurm):
    options = {"resume": {"every": 1000}}
    with pytest.raises(SystemExit):  # `scontrol requeue` is followed by SIGTERM
        fit("run", callbacks=lambda: [At(4, slurm), At(4, sigterm)], **options)
    assert Path("requests").read_text() == "requeue 7\n" and Path("hpc_ckpt_1.ckpt").exists()
    resumed = fit("run", **options)
    assert_same(weights(resumed), weights(fit("straight", default_root_dir="elsewhere", **options)))


@posix_only
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_a_requeues_checkpoint_is_used_while_it_is_ahead(slurm):
    fit("run", callbacks=lambda: [At(9, slurm)], crash=10, resume=EPOCHS)
    with caught() as warnings:
        second = fit("run", crash=5, resume=EPOCHS)
    assert second.ckpt_path.endswith("hpc_ckpt_1.ckpt") and "not exactly" in warnings[0]
    assert fit("run", resume=EPOCHS).ckpt_path.endswith("step_12_epoch_2.pt")


@posix_only
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_only_the_runs_own_requeue_file_is_used(slurm):
    fit("run", crash=7, resume=EPOCHS)
    fit("other", callbacks=lambda: [At(3, slurm)], crash=4, resume=EPOCHS, seed=1)
    with pytest.warns(UserWarning, match="passing over .*hpc_ckpt_1.ckpt', which is not from the run in"):
        assert fit("new", max_steps=1).ckpt_path is None
    with pytest.warns(UserWarning, match="not exactly"):  # it has no other checkpoint yet
        assert fit("other", callbacks=lambda: [At(9, slurm)], crash=10, resume=EPOCHS).ckpt_path.endswith("_1.ckpt")
    with pytest.warns(UserWarning, match="passing over .*hpc_ckpt_2.ckpt"):
        resumed = fit("run", resume=EPOCHS)
    assert_same(weights(resumed), weights(fit("straight", default_root_dir="elsewhere")))
