"""A SIGTERM leads to a save within the grace period: in a validation, in an outage, and under a launcher."""

import os
import signal
import sys
import time
from datetime import timedelta
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import schedulefree
import torch
import torchmetrics
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_extras as lx
from lightning_extras.checkpoints import storage
from tests.support import Observer, make_trainer
from tests.support.disk_faults import FullDisk
from tests.support.ranks import rank
from tests.support.resuming import (
    At,
    Augmented,
    Plain,
    Records,
    Stream,
    Supervised,
    assert_same,
    caught,
    fit,
    names,
    outcome,
    shuffled,
    steps,
    weights,
)

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals"),
    pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty"),
    pytest.mark.slow,
]
SELDOM = {"every": 1000}


def sigterm():
    signal.raise_signal(signal.SIGTERM)


class Preempt(Observer, L.Callback):
    """Calls `action` in the second batch of this process's validation number `count`."""

    notes = ("left", "trainer", "batches")

    def __init__(self, count, action=sigterm):
        self.left, self.action, self.trainer, self.batches = count, action, None, 0

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches += self.trainer is not None
        self.left -= batch_idx == 1
        if batch_idx == 1 and self.left == 0:
            self.trainer = trainer
            self.action()


def noisy_validation(size=16):
    return DataLoader(Augmented(size), 4)


def preempted(count, callbacks=list, folder="run", action=sigterm, **options):
    preempt = Preempt(count, action)
    with pytest.raises(SystemExit) as stop:
        fit(folder, callbacks=lambda: [*callbacks(), preempt], **options)
    assert stop.value.code == 143 and preempt.batches <= preempt.trainer.world_size - 1
    return preempt.trainer


class Counting(Plain):
    """Has metrics of its own in both stages, and swaps its weights for a validation."""

    def __init__(self):
        super().__init__()
        self.train_mean, self.val_mean = torchmetrics.MeanMetric(), torchmetrics.MeanMetric()

    def training_step(self, batch):
        self.train_mean(loss := super().training_step(batch))
        self.log("mean", self.train_mean, on_step=False, on_epoch=True)
        for kind in ("max", "sum"):
            self.log(kind, -loss, on_step=False, on_epoch=True, reduce_fx=kind, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.val_mean(self.loss(batch))
        self.log("val_loss", self.val_mean, on_step=True, on_epoch=True)

    def on_validation_start(self):
        self.net[0].weight.data.neg_()

    on_validation_end = on_validation_start


class StopAt(L.Callback):
    def __init__(self, batch):
        self.batch = batch

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.fit_loop.total_batch_idx == self.batch


PLATEAU = {"name": "adamw", "scheduler": {"name": "plateau", "patience": 0, "threshold": 0.9, "interval": "validation"}}
STATEFUL = {
    "train": lambda: StatefulDataLoader(Augmented(), 4, shuffle=True),
    "callbacks": lambda: [ModelCheckpoint()],  # which asks the loader for its state before its next batch
    "enable_checkpointing": True,
}
RUNS = {
    "plain": {"model": Counting},
    "mixins": {"model": Supervised},
    "inside an epoch": {"model": Counting, "val_check_interval": 4},
    "at the last step": {"max_steps": 9, "val_check_interval": 3, "callbacks": lambda: [EMAWeightAveraging(decay=0.5)]},
    "before a stop": {"callbacks": lambda: [StopAt(13), EMAWeightAveraging(decay=0.5)]},
    "before a stop inside a window": {
        "callbacks": lambda: [StopAt(14)],
        "accumulate_grad_batches": 2,
    },
    "after a short window": {"model": Supervised, "accumulate_grad_batches": 4},
    "inside a window": {"model": Supervised, "accumulate_grad_batches": 2, "val_check_interval": 3},
    "across epochs": {"accumulate_grad_batches": 3, "val_check_interval": 5, "check_val_every_n_epoch": None},
    "plateau": {"model": partial(Supervised, PLATEAU), "val_check_interval": 3},
    "schedule-free": {"model": partial(Supervised, {"name": schedulefree.AdamWScheduleFree})},
    "stream": {"train": lambda: DataLoader(Stream(), 4)},
    "inside a stream": {"train": lambda: DataLoader(Stream(), 4), "model": Counting, "val_check_interval": 3},
    "stateful loader": STATEFUL | {"resume": {"every": "1 epoch"}},
    "inside a stateful loader": STATEFUL | {"val_check_interval": 4},
    "reloaded": {"reload_dataloaders_every_n_epochs": 1},
    "foreground": {"resume": SELDOM | {"background": False}},
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
def test_a_sigterm_ends_a_validation_at_once_and_the_rerun_is_exact(name):
    options = {"val": noisy_validation, "resume": SELDOM, **RUNS[name]}
    # The second process is ended in the validation that it repeats.
    parts = [preempted(count, seed=seed, **options) for seed, count in enumerate((1, 1, 2, 2))]
    assert_same(outcome(*parts, fit("run", seed=9, **options)), outcome(fit("straight", **options)))


def test_in_the_epoch_that_swa_adds_a_sigterm_loses_only_that_epoch():
    options = {"callbacks": lambda: [StochasticWeightAveraging(0.01, 2)], "max_epochs": 2, "resume": SELDOM}
    for count, newest in ((2, "step_12_epoch_1.pt"), (2, "step_12_epoch_2.pt")):
        preempted(count, val=noisy_validation, **options)
        assert names("run")[-1] == newest
    assert_same(*(weights(fit(folder, val=noisy_validation, **options)) for folder in ("run", "straight")))


def test_the_files_are_those_of_an_undisturbed_run():
    def options(folder):
        best = ModelCheckpoint(f"{folder}_best", monitor="val_loss", save_last=True)
        resume = {"keep_every": "2 epochs", "keep": 1}
        return {"callbacks": lambda: [best], "enable_checkpointing": True, "resume": resume, "val": noisy_validation}

    preempted(2, **options("run"))
    assert "step_12_epoch_1.pt" in names("run")
    for folder in ("run", "straight"):
        fit(folder, **options(folder))
    assert names("run") == names("straight") and names("run_best") == names("straight_best")


def test_the_save_does_not_wait_for_a_long_batch():
    def long_batch():
        sigterm()
        assert lx.find_latest_step("run") == 6

    preempted(1, action=long_batch, val=noisy_validation, resume=SELDOM)


def test_a_validation_by_the_clock_waits_for_the_update_and_is_repeated():
    options = {"val": noisy_validation, "resume": SELDOM, "accumulate_grad_batches": 3}
    assert preempted(1, val_check_interval=timedelta(microseconds=1), **options).global_step == 1
    trainer = preempted(1, val_check_interval=timedelta(hours=1), **options)
    assert trainer.global_step == 1 and steps("run") == [1]


def test_a_rerun_with_other_batches_and_another_length_ends_the_epoch_first():
    def model(length):
        def configure(module):
            optimizer = torch.optim.SGD(module.parameters(), 1e-3)
            return [optimizer], [torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, length)]

        return partial(Plain, configure)

    preempted(1, model=model(3), val=noisy_validation, resume=SELDOM)
    with caught():
        trainer = fit("run", model=model(4), train=lambda: shuffled(22, 2), max_epochs=2, resume=SELDOM)
    assert trainer.global_step == 6 + 11 and (5, "val_loss_epoch") in trainer.logger.rows
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.5e-3)


class Sharded(Counting):
    def __init__(self):
        super().__init__()
        self.net[1] = torch.nn.Identity()

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)


@pytest.mark.two_ranks
@pytest.mark.parametrize("job", ["ddp", "uneven", "fsdp2"])
def test_a_sigterm_to_either_rank_ends_the_validation_of_both(job):
    def options():
        chosen = {"strategy": "ddp", "model": Counting, "val": partial(noisy_validation, 48)}
        if job == "uneven":
            chosen |= {"model": Supervised, "val": partial(noisy_validation, 12 + 4 * rank())}
            chosen["use_distributed_sampler"] = False
        if job == "fsdp2":
            chosen |= {"strategy": ModelParallelStrategy(2, 1), "model": Sharded}
        return {"devices": 2, "resume": SELDOM, "max_epochs": 2, **chosen}

    def signal_rank(target):
        if rank() == target:
            sigterm()

    for count, target in ((1, 1), (2, 0)):
        preempt = Preempt(count, partial(signal_rank, target))
        with pytest.raises(SystemExit):
            fit("run", callbacks=lambda preempt=preempt: [preempt], **options())
        assert lx.find_latest_epoch_and_step("run")[1] == count - 1
    resumed, straight = fit("run", **options()), fit("straight", **options())
    local = [[getattr(one, "_local_tensor", one) for one in run.model.parameters()] for run in (resumed, straight)]
    assert_same(*local)
    assert_same(
        *({key: run.callback_metrics[key] for key in ("val_loss", "train_loss")} for run in (resumed, straight))
    )


def test_the_tries_after_a_sigterm_end_within_the_grace_period(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(storage, "FIRST_WAIT", 0.5)
    monkeypatch.setattr(storage, "_sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    fit("run", crash=2)
    callbacks = [FullDisk(2, 100), At(1, sigterm)]
    with pytest.raises(OSError, match="too large"):
        fit("run", callbacks=lambda: callbacks)
    assert now == [15.5]


class SignalLauncher(L.Callback):
    def __init__(self, launcher):
        self.launcher = launcher

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 2 and trainer.is_global_zero:
            os.kill(self.launcher, signal.SIGTERM)
        time.sleep(0.3 * (trainer.global_step >= 2))


def launch(strategy, *callbacks):
    L.seed_everything(0, verbose=False)
    options = {"strategy": strategy, "devices": 2, "max_epochs": 1, "limit_val_batches": 0, "logger": Records()}
    trainer = make_trainer(callbacks=[lx.AutoResume("run", every=1000), *callbacks], **options)
    trainer.fit(Plain(), shuffled(64))
    return trainer


@pytest.mark.in_child
@pytest.mark.parametrize("strategy", ["ddp_fork", "ddp_spawn"])
def test_a_launcher_passes_a_sigterm_on_and_waits_for_the_save(strategy):
    with pytest.raises(SystemExit) as stop:
        launch(strategy, SignalLauncher(os.getpid()))
    assert stop.value.code == 143 and steps("run") in ([2], [3], [4], [5])  # of 8
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    if strategy == "ddp_fork":
        resumed = launch(strategy)
        Path("run").rename("resumed")
        assert_same(weights(resumed), weights(launch(strategy)))
