"""Epoch values across a resume and across ranks. Run as a script, this file is the 2-process part."""

import json
import os
import signal
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from lightning_extras.mixins._epoch_log import CHECKPOINT_KEY, EpochLog
from tests.mixins.test_supervised import Net, data, expected, loader, logged
from tests.support import make_trainer, run_python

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


class Watch(L.Callback):
    """Keeps each epoch's values, and saves at the start of one batch."""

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
    assert CHECKPOINT_KEY not in torch.load("end.ckpt")
    checkpoint = torch.load("middle.ckpt", weights_only=True)
    checkpoint[CHECKPOINT_KEY]["format"] += 1
    torch.save(checkpoint, "middle.ckpt")
    with pytest.raises(ValueError, match="Upgrade lightning-extras"):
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
    monkeypatch.setattr(EpochLog, "_log", lambda *_: None)  # which pools too
    monkeypatch.setattr("lightning_extras.mixins._epoch_log.gather", lambda _: pytest.fail("waited for other ranks"))
    strategy = SingleDeviceStrategy()
    strategy.cluster_environment = SLURMEnvironment()  # as DDP has it
    run(max_epochs=1, callbacks=[Interrupt()], strategy=strategy)
    assert requeued == [["scontrol", "requeue", "1"]]
    assert len(torch.load("hpc_ckpt_1.ckpt")[CHECKPOINT_KEY]["ranks"]) == 1
    assert signal.getsignal(signal.SIGUSR1) == before


class Uneven(Net):
    def extra_losses(self, outputs, batch):
        return {"only_second": torch.tensor(3.0)} if self.global_rank else {}


def two_processes():
    warnings.simplefilter("error")
    for text in (*EXPECTED_WARNINGS, ".*does not have many workers", "Using `DistributedSampler`", ".*LeafSpec"):
        warnings.filterwarnings("ignore", text)
    options, results = {"devices": 2, "strategy": "ddp"}, {}
    torch.manual_seed(0)
    model, trainer = Net(), make_trainer(max_epochs=2, num_sanity_val_steps=1, val_check_interval=2, **options)
    # Odd sizes make the sampler repeat a sample: alone in a batch for 17, and after others for 21.
    sets = [loader(*data(size, seed=size)) for size in (17, 21, 20)]
    trainer.fit(model, loader(*data(34)), sets)
    results["fit"], results["test"] = logged(trainer), trainer.test(model, sets[:2], verbose=False)
    results["uneven"] = trainer.validate(Uneven(), DataLoader(TensorDataset(*data(20)), 5), verbose=False)
    results["straight"], results["saving"] = run(**options)[0], run(save_at=(1, 3), **options)[0]
    results["resumed"] = run(resume_at=3, **options)[0]
    Path(f"rank_{trainer.global_rank}.json").write_text(json.dumps(results))
    trainer.strategy.barrier()


def test_two_processes_pool_and_resume_their_values():
    run_python(__file__)
    first, second = (json.loads(Path(f"rank_{rank}.json").read_text()) for rank in range(2))
    assert first == second
    torch.manual_seed(0)
    model, sets = Net(), [data(size, seed=size) for size in (17, 21, 20)]
    each = {
        stage: [expected(model, *item, stage, f"/dataloader_idx_{i}") for i, item in enumerate(sets)]
        for stage in ("val", "test")
    }
    assert first["fit"] == expected(model, *data(34), "train") | each["val"][0] | each["val"][1] | each["val"][2]
    assert first["test"] == each["test"][:2]
    assert first["uneven"][0]["val_only_second"] == 3
    assert first["saving"] == first["straight"]
    assert first["resumed"] == {epoch: first["straight"][epoch] for epoch in "12"}
    inputs = torch.cat([data(37, seed=rank)[0] for rank in range(2)])
    assert first["resumed"]["1"]["train_input"] == pytest.approx(inputs.mean().item(), rel=1e-5)

    with pytest.warns(UserWarning, match="cover only the batches that remain"):
        alone = run(resume_at=3)[0]
    assert alone[1]["train_input"] == pytest.approx(data(37)[0][24:].mean().item(), rel=1e-5)


if __name__ == "__main__":
    two_processes()
