"""Epoch values across a resume and across ranks."""

import os
import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from sklearn.metrics import r2_score
from torch import distributed
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.checkpoints.reading import SUMS_KEY
from tests.support import Observer, make_trainer, regression
from tests.support.children import on_ranks
from tests.support.classification import Net, data, expected, loader, logged
from tests.support.ranks import ddp, rank
from tests.support.regression import make_batches, supervised

EXPECTED_WARNINGS = ("You defined a `validation_step`", "You're resuming from a checkpoint that ended before")
pytestmark = [pytest.mark.filterwarnings(f"ignore:{text}") for text in EXPECTED_WARNINGS]


class Learner(Net):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__({"name": "ce", "weight": [1, 2, 5]}, optimizer={"name": "sgd", "lr": 0.1})

    def setup(self, stage): ...
    def configure_callbacks(self): ...

    def extra_losses(self, outputs, batch):
        self._log_mean("input", batch[0].mean(), len(outputs))
        return {"size": outputs.square().mean() / 10}


class Rest:
    """A rank's batches. The first pass starts at `skip`, as a resumed loader does."""

    def __init__(self, skip=0, rank=0):
        self.batches, self.skip = list(loader(*data(37, seed=rank))), skip

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        skip, self.skip = self.skip, 0
        yield from self.batches[skip:]


class Watch(Observer, L.Callback):
    """Keeps each epoch's values, and saves at the start of one batch."""

    notes = ("epochs",)

    def __init__(self, save_at=None):
        self.save_at, self.epochs = save_at, {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == self.save_at:
            trainer.save_checkpoint("middle.ckpt")

    def on_train_epoch_end(self, trainer, module):
        self.epochs[trainer.current_epoch] = logged(trainer)


def run(*, save_at=None, resume_at=None, **options):
    watch = Watch(save_at)
    trainer = make_trainer(**{"max_epochs": 3, "callbacks": [watch], **options})
    batches = Rest(resume_at or 0, trainer.global_rank)
    trainer.fit(Learner(), batches, ckpt_path=None if resume_at is None else "middle.ckpt", weights_only=True)
    return watch.epochs, trainer


@pytest.mark.parametrize("batch", [0, 1, 4])
def test_a_resumed_epoch_has_bit_equal_values(batch):
    straight, saving = run()[0], run(save_at=(1, batch))[0]
    resumed = run(resume_at=batch)[0]
    assert set(straight[1]) == {f"train_{name}" for name in ("loss", "size", "input", "accuracy", "f1_score", "auc")}
    assert saving == straight
    assert resumed == {1: straight[1], 2: straight[2]}


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 2, "num_sanity_val_steps": 1}])
@pytest.mark.slow
def test_auto_resume_ends_with_bit_equal_epoch_values(options):
    class Crash(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 8:
                raise InterruptedError

    def fit(folder, *callbacks, max_steps=14):
        watch, resume = Watch(), lx.AutoResume(folder, every=1)
        trainer = make_trainer(max_steps=max_steps, callbacks=[watch, resume, *callbacks], **options)
        trainer.fit(Learner(), DataLoader(TensorDataset(*data(37)), 8, shuffle=True), loader(*data(17)))
        return watch.epochs

    straight = fit("straight")
    with pytest.raises(InterruptedError):
        fit("crashed", Crash())
    assert fit("crashed") == {1: straight[1], 2: straight[2]}
    fit("extended", max_steps=8)
    assert fit("extended") == {1: straight[1], 2: straight[2]}


def test_a_checkpoint_after_the_last_batch_restores_without_another_batch():
    class SaveInValidation(L.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.current_epoch == 0:
                trainer.save_checkpoint("last.ckpt")

    first, second = Watch(), Watch()
    make_trainer(max_epochs=2, callbacks=[first, SaveInValidation()]).fit(Learner(), Rest(), Rest())
    make_trainer(max_epochs=2, callbacks=[second]).fit(Learner(), Rest(), Rest(), ckpt_path="last.ckpt")
    training = [{key: value for key, value in watch.epochs[1].items() if "train" in key} for watch in (first, second)]
    assert training[0] == training[1]


def test_a_finished_epoch_leaves_nothing_in_the_checkpoint_and_a_newer_format_raises():
    run(save_at=(0, 2), max_epochs=1)[1].save_checkpoint("end.ckpt")
    assert SUMS_KEY not in torch.load("end.ckpt")
    checkpoint = torch.load("middle.ckpt", weights_only=True)
    checkpoint[SUMS_KEY]["format"] += 1
    torch.save(checkpoint, "middle.ckpt")
    with pytest.raises(RuntimeError, match="Upgrade lightning-extras"):
        run(resume_at=2)


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
def test_a_slurm_requeue_saves_without_waiting_for_other_ranks(monkeypatch):
    class Interrupt(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            if trainer.global_step == 2:
                os.kill(os.getpid(), signal.SIGUSR1)

    monkeypatch.setenv("SLURM_JOB_ID", "1")
    requeued, before = [], signal.getsignal(signal.SIGUSR1)
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda c: requeued.append(c) or 0)
    monkeypatch.setattr(ScoringCallback, "_log", lambda *_: None)  # which pools too
    monkeypatch.setattr("lightning_extras._utils.ranks.gather", lambda _: pytest.fail("waited for other ranks"))
    strategy = SingleDeviceStrategy()
    strategy.cluster_environment = SLURMEnvironment()  # as DDP has it
    run(max_epochs=1, callbacks=[Interrupt()], strategy=strategy)
    assert requeued == [["scontrol", "requeue", "1"]]
    assert len(torch.load("hpc_ckpt_1.ckpt")[SUMS_KEY]["ranks"]) == 1
    assert signal.getsignal(signal.SIGUSR1) == before


class Uneven(Net):
    def extra_losses(self, outputs, batch):
        return {"only_second": torch.tensor(3.0)} if self.global_rank else {}


DDP = {"devices": 2, "strategy": "ddp"}
# Odd sizes make the sampler repeat a sample: alone in a batch for 17, and after others for 21.
SIZES = (17, 21, 20)


def fit_and_test():
    torch.manual_seed(0)
    model, trainer = Net(), make_trainer(max_epochs=2, num_sanity_val_steps=1, val_check_interval=2, **DDP)
    sets = [loader(*data(size, seed=size)) for size in SIZES]
    trainer.fit(model, loader(*data(34)), sets)
    return {"fit": logged(trainer), "test": trainer.test(model, sets[:2], verbose=False)}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler`")
def test_two_ranks_pool_their_values():
    first, second = on_ranks(fit_and_test)
    assert first == second
    torch.manual_seed(0)
    model, sets = Net(), [data(size, seed=size) for size in SIZES]
    each = {
        stage: [expected(model, *item, stage, f"/dataloader_idx_{i}") for i, item in enumerate(sets)]
        for stage in ("val", "test")
    }
    assert first["fit"] == expected(model, *data(34), "train") | each["val"][0] | each["val"][1] | each["val"][2]
    assert first["test"] == each["test"][:2]


def validate_unevenly():
    return make_trainer(**DDP).validate(Uneven(), DataLoader(TensorDataset(*data(20)), 5), verbose=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler`")
def test_two_ranks_both_log_a_term_that_only_one_has():
    first, second = on_ranks(validate_unevenly)
    assert first == second
    assert first[0]["val_only_second"] == 3


def save_and_resume():
    return {
        "straight": run(**DDP)[0],
        "saving": run(save_at=(1, 3), **DDP)[0],
        "resumed": run(resume_at=3, **DDP)[0],
    }


@pytest.mark.slow
def test_two_ranks_resume_their_values_and_one_rank_takes_over_both():
    first, second = on_ranks(save_and_resume)
    assert first == second
    assert first["saving"] == first["straight"]
    assert first["resumed"] == {epoch: first["straight"][epoch] for epoch in (1, 2)}
    inputs = torch.cat([data(37, seed=seed)[0] for seed in range(2)])
    assert first["resumed"][1]["train_input"] == pytest.approx(inputs.mean().item(), rel=1e-5)

    seen = torch.cat([data(37)[0], data(37, seed=1)[0][:24]])
    assert run(resume_at=3)[0][1]["train_input"] == pytest.approx(seen.mean().item(), rel=1e-5)


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:It is recommended to use `self.log")
def test_one_rank_tests_alone():
    """The process group outlives a fit, but a Trainer on one device must not wait for it."""
    ddp(max_epochs=1).fit(supervised(L.LightningModule), regression.loader())
    if rank() == 0:
        model = supervised(L.LightningModule)
        model.set_metrics(["mae", "r2_score"])
        (result,) = make_trainer(devices=1).test(model, regression.loader(), verbose=False)
        x, y = map(torch.cat, zip(*make_batches(), strict=True))
        assert result["test_r2_score"] == pytest.approx(r2_score(y, model(x).detach()), rel=1e-5)
    distributed.barrier()
