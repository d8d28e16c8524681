"""What the module, its layers, the data module and the callbacks keep for themselves survives a resume."""

import copy
import os
import random
import signal
import subprocess
import threading
import weakref
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Subset
from tqdm import tqdm

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import rank
from tests.support.resuming import (
    Augmented,
    Plain,
    Supervised,
    assert_exact,
    assert_same,
    caught,
    fit,
    shuffled,
    weights,
)
from tests.support.stateful import HOOKS, KINDS, Ema, Keeping, assert_keeps

ADAM = {"name": "adam", "lr": 0.05}


def saved(folder="run"):
    return torch.load(lx.latest_checkpoint(folder), weights_only=True)["lightning_extras"]["attributes"]


def assert_resumes(crashes=(3, 5, 2), **options):
    """Crash inside the first epoch, at the start of the second, and inside that."""
    return assert_exact(crashes, **{"max_epochs": 2, **options})


def hooked(base=Plain, **hooks):
    return type("Hooked", (base,), {"__module__": __name__, **hooks})


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_train_epoch_start"])
def test_every_kind_of_attribute_survives(hook):
    plan = [(kind, hook) for kind in KINDS]
    assert_keeps([plan, [], plan, []], [2, 3, 4])


@pytest.mark.parametrize("seed", range(12))
def test_random_attributes_and_hooks_survive_a_crash_anywhere(seed):
    draw = random.Random(seed)
    plans = [[(kind, draw.choice(HOOKS)) for kind in draw.sample(sorted(KINDS), draw.randint(0, 7))] for _ in range(4)]
    options = {
        "every": draw.choice([1, 1, 2, "1 epoch"]),
        "num_sanity_val_steps": draw.randint(0, 1),
        "val_check_interval": draw.choice([1, 2, 3]),
        "accumulate_grad_batches": draw.choice([1, 1, 2]),
    }
    assert_keeps(plans, [draw.randint(4, 6), draw.randint(1, 3)], **options)


@pytest.mark.two_ranks
def test_each_rank_gets_its_own_and_what_they_share_is_stored_once():
    class OwnNumbers(L.Callback):
        def on_train_start(self, trainer, module):
            random.seed(rank())

    def trainer(callbacks, **options):
        return make_trainer(callbacks=[OwnNumbers(), *callbacks], strategy="ddp", devices=2, **options)

    plan = [(kind, "on_train_batch_end") for kind in KINDS]
    resumed = assert_keeps([[], [], plan, plan[:3]], [2, 3], trainer=trainer, limit_train_batches=2)
    torch.distributed.all_gather_object(both := [None, None], resumed.seen)
    assert both[0] != both[1]
    (second,) = saved("resumed")["other_ranks"]
    rolled = ("<KeepingCallback 0>", f"kept{list(KINDS).index('rolled')}")
    assert second[rolled] == {"[items]": ()}


def test_outputs_of_the_epoch_are_there_after_a_sigterm_in_its_last_validation():
    class Collecting(Plain):
        def __init__(self):
            super().__init__()
            self.outputs, self.means = [], []

        def on_train_batch_end(self, outputs, *_):
            self.outputs.append(outputs["loss"])

        def on_train_epoch_end(self):
            self.means.append(torch.stack(self.outputs).mean().item())
            self.outputs.clear()

    class Preempt(L.Callback):
        def on_validation_batch_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        fit("run", model=Collecting, callbacks=lambda: [Preempt()], max_epochs=2)
    resumed, straight = (fit(name, model=Collecting, max_epochs=2).lightning_module for name in ("run", "straight"))
    assert resumed.means == straight.means and len(resumed.means) == 2


# What is the run's, and what the program's


def test_an_unchanged_attribute_is_not_stored_however_large():
    def model():
        module = Plain()
        module.table, module.array = torch.rand(10**6), np.zeros(10**6)
        module.words = {str(index): [index] for index in range(10**4)}
        module.state = {"table": torch.rand(10**6), "steps": 0}
        return module

    class Counting(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            module.state["steps"] += 1

    fit("run", model=model, callbacks=lambda: [Counting()], max_steps=2)
    assert saved()["values"] == {("module", "state"): {("steps",): 2}}
    assert os.path.getsize(lx.latest_checkpoint("run")) < 100_000


def test_the_samples_of_a_data_module_are_not_walked_unless_they_change():
    reads = []

    class Sample:
        def __getstate__(self):
            reads.append(self)
            return vars(self)

    class Data(L.LightningDataModule):
        def setup(self, stage):
            self.test_samples, self.pool = [Sample() for _ in range(1001)], [(index,) for index in range(1001)]

        def train_dataloader(self):
            return shuffled(8)

    model = hooked(Supervised, on_train_epoch_end=lambda self: self.trainer.datamodule.pool.reverse())
    for _ in range(2):
        make_trainer(max_epochs=1, limit_val_batches=0, callbacks=[lx.AutoResume("run")]).fit(
            model(ADAM), data := Data()
        )
        assert data.pool[0] == (1000,) and not reads


def test_numbers_from_the_start_hooks_follow_the_program_and_a_copy_of_the_first_weights_stays():
    class Anchored(Plain):
        def on_fit_start(self):
            self.reference = copy.deepcopy(self.net).requires_grad_(False)

        def on_train_start(self):
            self.anchor = nn.utils.parameters_to_vector(self.net.parameters()).detach()
            self.epochs, self.ramp = self.trainer.max_epochs, np.arange(1.0, 1 + 2 * self.trainer.max_epochs)

        def loss(self, batch):
            drift = (nn.utils.parameters_to_vector(self.net.parameters()) - self.anchor).square().sum()
            gap = (self.net(batch[0]) - self.reference(batch[0])).square().mean()
            return super().loss(batch) + drift * self.ramp[2 * self.current_epoch + 1] + gap

    straight = assert_resumes([3], model=Anchored, max_epochs=1)
    longer = fit("resumed", model=Anchored, max_epochs=2)
    assert longer.lightning_module.epochs == 2 and longer.lightning_module.anchor.equal(
        straight.lightning_module.anchor
    )
    assert_same(weights(longer), weights(fit("long", model=Anchored, max_epochs=2, resume={"every": 99})))


def test_a_subclass_of_lightnings_callback_keeps_its_own_attributes_and_a_hyperparameter_may_change():
    class Counting(ModelCheckpoint):
        calls = 0

        def on_train_batch_end(self, trainer, module, *rest):
            super().on_train_batch_end(trainer, module, *rest)
            self.calls += 1
            module.hparams.scale = self.calls

    fit("run", callbacks=lambda: [Counting("best")], enable_checkpointing=True, max_epochs=1)
    hyperparameters = {("scale",): 6, "[order]": ("builtins", ["scale"])}
    assert saved()["values"] == {("<Counting 0>",): {"calls": 6}, ("module", "_hparams"): hyperparameters}


# What hooks do to the model


def add_teacher(module):
    module.teacher = copy.deepcopy(module.net).requires_grad_(False)


def add_head(module):
    module.head = nn.Linear(3, 3)
    module.trainer.optimizers[0].add_param_group({"params": module.head.parameters(), "lr": 0.2})


def swap_heads(module):
    module.active = module.heads[1]


def grow_buffers(module):
    module.history = torch.rand(5)
    module.register_buffer("cache", torch.rand(3), persistent=False)


def add_recurrent_layer(module):
    module.head = nn.Sequential(Recurrent(3, 3))


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


class Growing(Plain):
    def __init__(self, change):
        super().__init__()
        self.change, self.teacher, self.head = change, None, nn.Identity()
        self.active, other = nn.Linear(3, 3), nn.Linear(3, 3)
        self.heads = nn.ModuleList([self.active, other])
        self.register_buffer("history", torch.ones(1))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.change(self)

    def loss(self, batch):
        scores = self.head(self.active(self.net(batch[0]))) * self.history.mean() + getattr(self, "cache", 0)
        return nn.functional.cross_entropy(scores - (self.teacher(batch[0]) if self.teacher else 0), batch[1])


CHANGES = [add_teacher, add_head, swap_heads, grow_buffers, add_recurrent_layer]
CHANGES += [lambda module: prune.random_unstructured(module.net[0], "weight", 0.5)]


@pytest.mark.parametrize("change", CHANGES)
def test_layers_that_a_hook_adds_or_changes_come_back(change):
    assert_resumes([8, 3], model=lambda: Growing(change))


def test_lazy_layers_resume():
    def model():
        module = Plain()
        module.net[4] = nn.LazyLinear(3)
        return module

    assert_resumes([3], model=model, max_epochs=1)


@pytest.mark.parametrize(
    "options",
    [
        {"make_pruning_permanent": False},
        {"use_lottery_ticket_hypothesis": False, "use_global_unstructured": False},
        {"use_lottery_ticket_hypothesis": lambda epoch: epoch == 1},
        {"prune_on_train_epoch_end": False, "resample_parameters": True},
    ],
)
def test_pruning_resumes(options):
    def callbacks():
        return [ModelPruning("l1_unstructured", amount=0.3, parameter_names=["weight"], **options)]

    straight = assert_exact([4, 3, 3], callbacks=callbacks, train=lambda: shuffled(12))
    assert (straight.lightning_module.net[0].weight == 0).sum() > 10
    assert_same(weights(fit("resumed", callbacks=callbacks, train=lambda: shuffled(12))), weights(straight))


def squared(outputs, targets):
    return (outputs[:, 0] - targets).square()


OBJECTIVES = {
    "names": lambda self: (
        self.set_loss(
            {"name": "sum", "terms": {"ce": "ce", "dice": {"name": "dice", "scale": 0.5}}}, normalize="batch"
        ),
        self.set_metrics(["auc", {"name": "iou", "average": "none"}], class_names=["a", "b", "c"], on_step=True),
    ),
    "objects": lambda self: (
        self.set_loss(nn.CrossEntropyLoss(torch.rand(3)), stages="train"),
        self.set_loss(lx.build_loss({"name": "focal", "gamma": 3}), stages="val"),
        self.set_metrics({"kappa": torchmetrics.CohenKappa("multiclass", num_classes=3)}),
    ),
    "function": lambda self: self.set_loss(squared),
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_losses_and_metrics_that_a_hook_has_set_stay(name):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            OBJECTIVES[name](self)

    model = hooked(Supervised, on_train_epoch_start=on_train_epoch_start)
    assert_exact([5, 3], model=lambda: model(ADAM), train=lambda: shuffled(12))


def test_a_loss_object_and_metrics_in_a_callback_go_on():
    class Scoring(L.Callback):
        def __init__(self):
            self.mean = torchmetrics.MeanMetric()

        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.mean.update(outputs["loss"])
            module.log("so_far", self.mean.compute())

    def model():
        module = Supervised(ADAM)
        module.set_loss(lx.build_loss("focal"))
        return module

    assert_resumes([3], model=model, callbacks=lambda: [Scoring()], max_epochs=1)


@pytest.mark.parametrize("every", [1, 2])
def test_a_reloaded_loader_is_built_from_what_its_hook_found_then(every):
    class Curriculum(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.rows, self.generator, self.builds = Augmented(40), torch.Generator().manual_seed(1), 0
            self.chosen = Subset(self.rows, [0, 1, 2, 3, 4, 5])

        def train_dataloader(self):
            self.builds += 1
            self.extra = Augmented(self.trainer.current_epoch + self.builds + random.randint(1, 3))
            return DataLoader(self.chosen + self.extra, 4, shuffle=True, drop_last=True, generator=self.generator)

        def val_dataloader(self):
            return DataLoader(Subset(self.chosen, random.sample(range(6), 4)), 4)

    def choose(self, *_):
        self.trainer.datamodule.chosen = Subset(self.trainer.datamodule.rows, random.sample(range(40), 6))

    model = hooked(Supervised, on_train_batch_end=choose)
    options = {"reload_dataloaders_every_n_epochs": every, "max_epochs": 4, "val_check_interval": 2}
    cosine = ADAM | {"scheduler": "cosine", "schedules": {"beta1": {"name": "linear", "end": 0.5}}}
    assert_exact([2, 3, 2, 3], model=lambda: model(cosine), train=Curriculum, val=lambda: None, **options)


# What can't be stored


UNSTORABLE = {
    "scale": lambda self: setattr(self, "scale", lambda x, epoch=self.current_epoch: x * epoch),
    "numbers": lambda self: setattr(self, "numbers", iter(range(99))),
    "helper": lambda self: setattr(self, "helper", {"lock": threading.Lock(), "count": 1}),
    "the hooks of net.0": lambda self: self.net[0].register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("name", UNSTORABLE)
def test_what_cannot_be_stored_is_named_at_the_first_save_and_at_the_resume(name):
    model = hooked(on_train_epoch_start=UNSTORABLE[name])
    with caught() as warnings:
        fit("run", model=model, crash=3)
        fit("run", model=model, max_steps=4)
    first, second = warnings
    assert f"{name} can't be stored" in first and f"not exactly: {name} could not be stored" in second


def test_a_librarys_object_with_a_file_belongs_to_the_process():
    class Reporting(L.Callback):
        def on_train_start(self, *_):
            self.file = Path("report.txt").open("a")  # noqa: SIM115
            self.bar = tqdm(file=self.file)

        def on_train_batch_end(self, *_):
            self.bar.update()

        def on_train_end(self, *_):
            self.bar.close()
            self.file.close()

    fit("run", callbacks=lambda: [Reporting()], max_steps=2)
    assert saved()["values"] == {} and saved()["lost"] == []


def test_no_credential_is_stored(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "from-the-environment")

    def sign_in(self, *_):
        self.token, self.steps = f"hunter{self.global_step}", self.global_step
        self.headers |= {"Authorization": f"Bearer hunter{self.global_step}", "count": self.global_step}
        self.address, self.copied = "https://me:hunter@host/runs", f"key={os.environ['SERVICE_API_KEY']}"
        self.calls = [{"password": "hunter"}] * 99

    def model():
        module = hooked(on_train_batch_end=sign_in)()
        module.headers = {"Authorization": "the rerun's"}
        return module

    with pytest.warns(UserWarning, match="AutoResume: calls can't be stored"):
        fit("run", model=model, max_steps=2)
    stored = Path(lx.latest_checkpoint("run")).read_bytes()
    assert b"hunter" not in stored and b"from-the-environment" not in stored
    rerun = fit("run", model=model, max_steps=2).lightning_module
    assert (rerun.steps, rerun.headers) == (2, {"Authorization": "the rerun's", "count": 2})


@pytest.mark.parametrize(
    "stored",
    [
        ("code", "os", "system"),
        ("code", "builtins", "eval"),
        ("code", "torch.serialization", "load"),
        ("code", __name__, "subprocess.run"),
        ("code", "a_module_that_is_not_loaded", "Helper"),
        ("new", "x 0", ("object", ("subprocess", "Popen"), {})),
        ("new", "x 0", ("object", ("tempfile", "_TemporaryFileCloser"), {"name": "precious.txt"})),
        ("enum", ("code", __name__, "add_head"), "an argument"),
    ],
)
def test_a_checkpoint_can_name_no_code_that_reaches_outside(stored):
    assert subprocess.run
    Path("a_module_that_is_not_loaded.py").write_text("raise SystemExit")
    fit("run", crash=2)
    checkpoint = torch.load(path := lx.latest_checkpoint("run"))
    checkpoint["lightning_extras"]["attributes"]["values"] = {("module",): {"planted": stored}}
    torch.save(checkpoint, path)
    with pytest.warns(UserWarning, match="can't rebuild planted"):
        assert not hasattr(fit("run", max_steps=2).lightning_module, "planted")


def test_the_scan_keeps_nothing_alive_that_the_run_has_replaced():
    def on_train_batch_end(self, *_):
        self.ema = Ema(self.net)
        assert self.first() is None

    def model():
        module = hooked(on_train_batch_end=on_train_batch_end)()
        module.ema = Ema(module.net)
        module.first = weakref.ref(module.ema.shadow["0.weight"])
        return module

    assert fit("run", model=model, max_steps=3).global_step == 3


def test_the_modules_of_these_tests_depend_on_what_they_keep():
    plan = [[("counter", "on_train_batch_end")], [], [], []]
    module = Keeping(plan)
    make_trainer(max_steps=3, limit_val_batches=0).fit(module, module.others[1])
    assert module.seen == [[0], [1], [2]]
