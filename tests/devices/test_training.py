"""The mixins, the callbacks and resumes on the simulated accelerator, under the rules of CUDA, NCCL and MPS."""

import functools
import re
import signal
import threading
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from lightning_extras._utils.nests import tensors_in
from lightning_extras.checkpoints.background import wait_for_saves
from lightning_extras.checkpoints.nonfinite import FiniteCheck
from tests.support import ROOT, batching, make_trainer
from tests.support.accelerator import DEVICE, install, make_device_trainer, on_cpu
from tests.support.classification import METRICS, Net, data, expected, loader, logged
from tests.support.disk_faults import FullDisk
from tests.support.event_files import histograms, scalars
from tests.support.monitored import marked, plant
from tests.support.phases import Gan
from tests.support.recipes import RECIPE, Blocks, unfused
from tests.support.regression import CONFIG, Configured, make_batches
from tests.support.regression import loader as regression_loader
from tests.support.resuming import TWO, At, Supervised, assert_same, caught, expect_crash, shuffled
from tests.support.stateful import Ema

pytestmark = pytest.mark.filterwarnings("ignore:Checkpoint directory")
everywhere = pytest.mark.parametrize(
    ("like", "ranks"),
    [
        pytest.param("cuda", 1, marks=pytest.mark.in_child, id="cuda"),
        pytest.param("mps", 1, marks=pytest.mark.in_child, id="mps"),
        pytest.param("cuda", 2, marks=pytest.mark.two_ranks, id="nccl"),
    ],
)


def checked_steps(trainer):
    return next(callback.checked for callback in trainer.callbacks if hasattr(callback, "checked"))


@everywhere
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders")
def test_the_mixins_log_the_true_values_without_waiting(like, ranks):
    install(like)
    model, (x, y) = Net(), data(63)
    truth = {stage: expected(model, x, y, stage) for stage in ("val", "test")}
    truth["train"] = expected(model, *data(64), "train")
    trainer = make_device_trainer(ranks=ranks, max_epochs=2, num_sanity_val_steps=2)
    trainer.fit(model, loader(*data(64)), loader(x, y))
    assert logged(trainer) == truth["train"] | truth["val"]
    assert trainer.test(model, loader(x, y), verbose=False) == [truth["test"]]
    assert checked_steps(trainer) == 5 * (8 // ranks - 1) + 3 * (ranks - 1)  # the repeat has a batch of its own
    outputs = torch.cat(on_cpu(trainer.predict(model, loader(x, y))))
    torch.testing.assert_close(outputs, model(x)[trainer.global_rank :: ranks])


@everywhere
@pytest.mark.parametrize(
    "make", [functools.partial(Configured, CONFIG), functools.partial(Gan, True)], ids=["two", "gan"]
)
def test_several_optimizers_train_as_on_the_cpu(like, ranks, make):
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    models = [make(), make()]
    for model in models:
        model.log = lambda *_, **__: None  # a number that is logged is copied to the device
    make_trainer(callbacks=[lx.StepDecay(every=1)], **options).fit(models[0], regression_loader())
    install(like)
    trainer = make_device_trainer(
        ranks=ranks, callbacks=[lx.StepDecay(every=1)], use_distributed_sampler=False, **options
    )
    trainer.fit(models[1], regression_loader())
    torch.testing.assert_close(models[1].state_dict(), models[0].state_dict())
    assert checked_steps(trainer) == 12


@everywhere
def test_a_recipe_and_other_packages_optimizers_train_as_on_the_cpu(like, ranks):
    import pytorch_optimizer
    import schedulefree

    inner = {"name": pytorch_optimizer.Lookahead, "optimizer": "sgd", "lr": 0.1, "params": "net.head.*"}
    configs = [unfused(RECIPE), {"head": inner, "rest": {"name": schedulefree.SGDScheduleFree, "lr": 0.01}}]
    pairs = [[Configured(config, Blocks()) for _ in range(2)] for config in configs]
    for model in (model for pair in pairs for model in pair):
        model.log = lambda *_, **__: None
    for expected_model, _ in pairs:
        make_trainer(max_epochs=1).fit(expected_model, regression_loader())
    install(like)
    for expected_model, model in pairs:
        trainer = make_device_trainer(ranks=ranks, max_epochs=1, use_distributed_sampler=False)
        trainer.fit(model, regression_loader())
        torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=0, atol=1e-3)
        assert checked_steps(trainer) == 6


def test_the_list_of_callbacks_below_is_complete():
    kinds = [getattr(lx, name) for name in lx.__all__]
    found = {kind.__name__ for kind in kinds if isinstance(kind, type) and issubclass(kind, L.Callback)}
    assert found == {"AutoResume", "Batching", "EMA", "HealthMonitor", "Histograms", "RunLog", "StepDecay"}


@everywhere
@pytest.mark.parametrize("every", [6, "10min"])
def test_callbacks_wait_only_in_the_steps_in_which_they_write(like, ranks, every):
    install(like)
    callbacks = [lx.AutoResume("run", every), lx.Histograms(4), lx.RunLog("run"), lx.StepDecay(every=1)]
    callbacks += [lx.EMA(0), lx.Batching(samples_per_update=8 * ranks, micro_batch=3)]
    trainer = make_device_trainer(
        ranks=ranks,
        max_epochs=1,
        callbacks=callbacks,
        busy=[3, 7, 6] if every == 6 else [3, 7],
        logger=TensorBoardLogger("logs", "", ""),
        plugins=[lx.SafeCheckpointIO(background=True)],
    )
    trainer.fit(model := Net(optimizer="adamw"), loader(*data(64 * ranks)))
    assert checked_steps(trainer) == (4 if every == 6 else 5)
    assert lx.find_latest_step("run") == 8
    if trainer.is_global_zero:
        written, weight = histograms("logs")["Net/net/weight"][8], model.net.weight.detach()
        assert (written.min, written.max, sum(written.bucket)) == (weight.min(), weight.max(), 12)
        assert written.sum == pytest.approx(weight.sum().item(), abs=1e-6)
        assert "epoch 0, step 8" in Path("run/log.txt").read_text(encoding="utf-8")


@everywhere
def test_the_health_monitor_waits_once_a_step_and_finds_the_fault(like, ranks):
    install(like)
    waits = []
    model = plant(Configured("adamw"), "forward")
    model.log = lambda *_, **__: None
    model.on_train_batch_end = lambda *_: waits.append(DEVICE.waits.count("aten::_local_scalar_dense"))
    trainer = make_device_trainer(
        ranks=ranks,
        max_epochs=1,
        callbacks=[lx.HealthMonitor(every=4)],
        busy=range(7),
        logger=TensorBoardLogger("logs", "", ""),
        use_distributed_sampler=False,
    )
    with pytest.raises(FloatingPointError, match=r"step 5.*forward pass of 'net\.2'"):
        trainer.fit(model, regression_loader(marked(5)))
    assert waits[2] - waits[1] == (2 if ranks == 1 else 3)  # the planted layer waits too, and so does Lightning's DDP
    if trainer.is_global_zero:
        assert list(scalars("logs")["health/grad_norm"]) == [4]


@everywhere
@pytest.mark.filterwarnings(batching.OUT_OF_MEMORY)
@pytest.mark.parametrize("kind", [batching.Tagger, batching.Counted])
def test_batches_in_parts_train_as_on_the_cpu(like, ranks, kind):
    """Memory runs out in the forward pass, since an error in a backward pass aborts the simulation."""
    options = {"data": batching.sentences(32), "accumulate_grad_batches": 2, "use_distributed_sampler": False}
    options |= {"logger": False, "log_every_n_steps": 50, "max_epochs": 1}
    expected_model = batching.fit(kind(), **options).lightning_module
    install(like)
    make = functools.partial(make_device_trainer, ranks=ranks)
    for micro_batch in (3, "auto"):
        trainer = batching.fit(model := kind(3), lx.Batching(micro_batch=micro_batch), make=make, **options)
        torch.testing.assert_close(model.state_dict(), expected_model.state_dict())
        assert checked_steps(trainer) == 6


@everywhere
def test_a_spike_is_found_with_one_wait_a_step_and_outputs_are_drawn(like, ranks):
    install(like)
    waits, batches = [], make_batches(14)
    batches[12] = batches[12][0], batches[12][1] * 1000
    model = Configured("adamw")
    model.log = lambda *_, **__: None
    model.on_train_batch_end = lambda *_: waits.append(len(DEVICE.waits))
    callbacks = [lx.HealthMonitor(on_spike="skip", spike_window=24), lx.Histograms(14, activations="net.1")]
    options = {"max_epochs": 1, "logger": TensorBoardLogger("logs", "", ""), "use_distributed_sampler": False}
    trainer = make_device_trainer(ranks=ranks, callbacks=callbacks, busy=range(14), **options)
    with caught() as said:
        trainer.fit(model, regression_loader(batches))
    assert waits[3] - waits[2] == (1 if ranks == 1 else 3)  # Lightning's DDP waits twice
    if trainer.is_global_zero:
        assert ["spike at step 12" in text for text in said] == [True]
        assert histograms("logs")["Configured/net/1/output"][14].num == 6 * 8


class Everything(Supervised):
    """Keeps each kind of running state: our sums, torchmetrics' lists and tensors, and those behind `self.log`."""

    def __init__(self, dropout):
        super().__init__(TWO)
        self.net[3].p = dropout
        self.set_metrics([*METRICS, "iou"])
        self.own = torchmetrics.MeanMetric(nan_strategy="disable")

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.own.update(loss.detach(), torch.ones_like(loss))
        self.log("own", self.own, on_step=False, on_epoch=True)
        self.log("theirs", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
        return loss


def fit(ranks, *callbacks, dropout=0.3, train=None, ckpt_path=None):
    L.seed_everything(0, verbose=False)
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = make_device_trainer(
        ranks=ranks, max_epochs=2, callbacks=callbacks, busy=range(24), enable_checkpointing=saves
    )
    with expect_crash(callbacks):
        trainer.fit(
            model := Everything(dropout),
            train() if train else shuffled(16 * ranks),
            loader(*data(16)),
            ckpt_path=ckpt_path,
        )
    return on_cpu((dict(model.named_parameters()), dict(trainer.callback_metrics)))


@everywhere
def test_a_run_under_auto_resume_is_exact(like, ranks):
    install(like)
    straight = fit(ranks, lx.AutoResume("straight"))
    for crash in (3, 3):  # the second resume is from between the epochs
        fit(ranks, lx.AutoResume("resumed", every=1), At(crash))
    assert_same(fit(ranks, lx.AutoResume("resumed", every=1)), straight)

    terminate = LambdaCallback(on_validation_start=lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        fit(ranks, lx.AutoResume("preempted"), terminate)
    assert lx.find_latest_epoch_and_step("preempted") == (4, 0)
    assert_same(fit(ranks, lx.AutoResume("preempted")), straight)


@pytest.mark.in_child
@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_costs_a_save_and_a_divergence_the_run(background):
    install("cuda")
    model = Net(optimizer="adamw")
    spoil = At(6, lambda: model.net.weight.data.fill_(torch.nan))
    callbacks = [lx.AutoResume("run", every=2, background=background), FullDisk(3, 5), spoil]
    trainer = make_device_trainer(max_epochs=1, callbacks=callbacks, busy=range(24))
    with caught() as warnings, pytest.raises(FloatingPointError, match="(?s)by step 6.*step_2_epoch_0"):
        trainer.fit(model, loader(*data(64)))
    assert len(warnings) == 1 and "could not save" in warnings[0]


@pytest.mark.in_child
def test_a_slow_background_save_is_checked_and_written_during_ordinary_steps(monkeypatch):
    install("cuda")
    gate, faults = threading.Event(), FiniteCheck.faults
    monkeypatch.setattr(FiniteCheck, "faults", lambda *all_: gate.wait(60) and faults(*all_))
    finish = At(7, lambda: (gate.set(), wait_for_saves()))
    trainer = make_device_trainer(max_epochs=1, callbacks=[lx.AutoResume("run", every=5), finish], busy=[5])
    trainer.fit(Net(optimizer="adamw"), loader(*data(64)))
    assert checked_steps(trainer) == 6
    assert torch.load("run/step_5_epoch_0.pt")["global_step"] == 5


@everywhere
def test_an_average_of_a_partly_frozen_model_goes_on_with_a_new_rate_and_batch_size(like, ranks):
    install(like)

    def run(callbacks, lr=0.1, size=4, **limits):
        L.seed_everything(0, verbose=False)
        model = Net(optimizer={"name": "sgd", "lr": lr, "momentum": 0.9})
        model.net.bias.requires_grad_(False)
        trainer = make_device_trainer(ranks=ranks, callbacks=callbacks, busy=range(24), **limits)
        trainer.fit(model, DataLoader(TensorDataset(*data(12 * ranks)), size, shuffle=True))
        return trainer

    def resume(folder):
        lean = lx.AutoResume(folder, keep=1, keep_every=2, on_change="apply", save_frozen=False)
        return [lean, EMAWeightAveraging(decay=0.5)]

    run(resume("run"), max_steps=2)
    longer, straight = (run(resume(folder), max_steps=4).lightning_module for folder in ("run", "straight"))
    assert_same(on_cpu(longer.state_dict()), on_cpu(straight.state_dict()))
    with caught():
        changed = run(resume("run"), lr=0.01, size=8, max_epochs=2)
    assert (changed.global_step, changed.optimizers[0].param_groups[0]["lr"]) == (5, 0.01)
    assert "net.bias" not in torch.load("run/step_2_epoch_1.pt")["current_model_state"]
    if like == "cuda":
        lx.check_resume(lambda callbacks: run(callbacks, max_epochs=1), steps=1)


@everywhere
@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize("when", ["last validation", "end of the epoch", "inside the epoch"])
def test_a_resume_from_a_file_of_model_checkpoint(like, ranks, when):
    install(like)
    options = {"dropout": 0.0, "train": lambda: loader(*data(32 * ranks))}
    settings = {
        "last validation": {"save_on_train_epoch_end": False},
        "end of the epoch": {"save_on_train_epoch_end": True},
        "inside the epoch": {"every_n_train_steps": 2},
    }
    weights, values = fit(ranks, ModelCheckpoint("run", "{step}", save_top_k=-1, **settings[when]), **options)
    path = "run/step=6.ckpt" if when == "inside the epoch" else "run/step=4.ckpt"
    resumed_weights, resumed_values = fit(ranks, ckpt_path=path, **options)
    assert resumed_values.keys() == values.keys() and all(value.isfinite() for value in resumed_values.values())
    if when != "inside the epoch":  # there Lightning starts the loader again
        assert_same((resumed_weights, resumed_values), (weights, values))


@everywhere
@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_the_readmes_example_trains_saves_and_resumes(like, ranks):
    install(like)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert code.count("L.Trainer(") == code.count('"runs/first"') == 1

    def run(folder, *extra):
        def trainer(callbacks, **options):
            defaults = {"logger": True, "enable_checkpointing": True, "num_sanity_val_steps": 2}
            options["busy"] = range(10 // ranks - 1, 30, 10 // ranks)  # an epoch's last step has the histograms
            made.append(make_device_trainer(ranks=ranks, callbacks=[*callbacks, *extra], **defaults, **options))
            return made[-1]

        made = []
        L.seed_everything(0, verbose=False)
        with expect_crash(extra):
            exec(code.replace("L.Trainer(", "trainer(").replace("runs/first", folder), {"trainer": trainer})
        return made[0]

    straight = run("runs/straight")
    run("runs/resumed", At(10 // ranks + 2))
    resumed = run("runs/resumed")
    assert resumed.ckpt_path.endswith(f"step_{10 // ranks}_epoch_1.pt") and resumed.global_step == 30 // ranks
    assert_same(on_cpu(resumed.lightning_module.state_dict()), on_cpu(straight.lightning_module.state_dict()))
    assert_same(on_cpu(dict(resumed.callback_metrics)), on_cpu(dict(straight.callback_metrics)))


@pytest.mark.two_ranks
@pytest.mark.parametrize("every", [1000, "10min"])
def test_under_auto_resume_an_ordinary_step_has_no_wait_at_all_and_the_ranks_stay_equal(every):
    install()
    waits, model = [], Net(optimizer="adamw")
    model.on_train_batch_end = lambda *_: waits.append(len(DEVICE.waits))
    make_device_trainer(ranks=2, max_epochs=1, callbacks=[lx.AutoResume("run", every)]).fit(model, loader(*data(96)))
    assert len(waits) == 6 and len(set(waits[1:])) == 1
    torch.distributed.all_gather_object(both := [None, None], model.net.weight.detach())
    assert both[0].equal(both[1])


@pytest.mark.in_child
def test_the_helpers_and_every_initializer_work_on_mps():
    device, net = install("mps"), nn.Linear(4, 4)
    expected_output = net(torch.ones(4)).detach()
    torch.testing.assert_close(lx.predict_one(net.to(device), np.ones(4)).output.cpu(), expected_output)
    assert lx.one_hot(torch.tensor([1], device=device), 2).tolist() == [[0, 1]]
    assert lx.initialize(nn.Conv1d(1, 4, 8, device=device), "stft").weight.isfinite().all()
    for name in [name for name in lx.names("initializer") if "stft" not in name]:
        seeded = lx.initialize(nn.Linear(4, 4), name, seed=0).weight
        assert lx.initialize(net, name, seed=0).weight.cpu().equal(seeded), name
        assert lx.initialize(net, name).weight.isfinite().all() and net.weight.device == device


@everywhere
def test_attributes_on_the_device_resume_there(like, ranks):
    class OnDevice(Supervised):
        def __init__(self):
            super().__init__({"name": "sgd", "lr": 0.1})
            self.net, self.outputs = nn.Sequential(nn.Linear(4, 3)), []
            self.register_buffer("table", torch.ones(9000), persistent=False)

        def on_train_start(self):
            self.ema = Ema(self.net)

        def on_train_batch_end(self, outputs, *_):
            self.ema.update()
            self.outputs.append(outputs["loss"])
            self.queue = torch.cat([getattr(self, "queue", self.table[:40]), outputs["loss"][None]])
            self.table.data[1:].mul_(outputs["loss"])

    def run(folder, crash=None):
        L.seed_everything(0, verbose=False)
        model, callbacks = OnDevice(), [lx.AutoResume(folder, 2), *([At(crash)] if crash else [])]
        with expect_crash(bool(crash)):
            make_device_trainer(ranks=ranks, max_steps=3, busy=[1, 2], callbacks=callbacks).fit(model, shuffled(32))
        kept = [model.ema.shadow, model.outputs, model.queue]
        assert {tensor.device for tensor in tensors_in(kept)} == {device}
        return on_cpu([kept, model.table])

    device = install(like)
    run("run", 3)
    assert_same(run("run"), run("straight"))


@pytest.mark.in_child
def test_a_recurrent_layers_dropout_is_seeded_for_each_update():
    """cuDNN draws a new dropout state whenever the generator has been set, as the simulated device does here."""

    class Dropping(nn.RNNBase):
        """torch's own can't be loaded on the simulated device."""

        dropout, num_layers, __init__, _apply = 0.5, 2, nn.Module.__init__, nn.Module._apply

    class Recurrent(Supervised):
        def __init__(self):
            super().__init__({"name": "sgd", "lr": 0.1})
            self.net, self.rnn = nn.Linear(4, 3), Dropping()

        def forward(self, x):
            if not cudnn:
                cudnn.append(torch.Generator().manual_seed(int(torch.randint(99, (), generator=DEVICE.generator))))
            return self.net(x) * float(torch.rand((), generator=cudnn[0]))

    def run(folder, crash=None):
        L.seed_everything(0, verbose=False)
        cudnn.clear()
        model, callbacks = Recurrent(), [lx.AutoResume(folder, 2), *([At(crash)] if crash else [])]
        with expect_crash(bool(crash)):
            make_device_trainer(max_steps=4, busy=range(4), callbacks=callbacks).fit(model, shuffled(32))
        return on_cpu(model.net.state_dict())

    install()
    cudnn, set_state = [], DEVICE.set_rng_state
    DEVICE.set_rng_state = lambda *arguments: (cudnn.clear(), set_state(*arguments))
    run("run", 3)
    assert_same(run("run"), run("straight"))
