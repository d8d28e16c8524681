"""Stored checkpoints must resume in every later release. They have format 1, unless their names say otherwise.

`tests/stored/<name>.pt` is a half-finished run of `RUNS[name]`. `<name>.expected.pt` holds its release's results for
the undisturbed run: the final weights, each parameter's rate at each batch, and each epoch's logged values. Neither
file may be written again, so the runs below must not change either. They use only the public API, and depend on no
random numbers, since another torch may draw others.
"""

import collections
import dataclasses
import hashlib
import io
import pickle
import random
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import fsspec
import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BaseFinetuning, EMAWeightAveraging, ModelCheckpoint, ModelPruning
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Sampler

import lightning_extras as lx
from tests.support import ROOT, Observer, make_trainer, pickled, ranks, resuming, stateful

STORED = ROOT / "tests/stored"
BATCHES = 7
ROWS = torch.arange(BATCHES * 36.0).square().cos().view(BATCHES, 6, 6)
# ModelCheckpoint stores its folder and warns of another on a resume. This one is the same on every machine.
MODEL_CHECKPOINT_FOLDER = "memory://stored"


def regression(rows):
    return rows[:, :4], rows[:, 4:]


def classification(rows):
    return rows[:, :4], rows[:, :3].argmax(1)


def two_tasks(rows):
    return rows[:, :4], {"kind": rows[:, :3].argmax(1), "size": rows[:, 4]}


def fixed_net(outputs=2):
    net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, outputs))
    for param in net.parameters():
        param.data = torch.arange(param.numel()).sin().view_as(param)
    return net


class Supervised(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, optimizer, loss="mse", metrics="mae", outputs=2):
        super().__init__()
        self.net = fixed_net(outputs)
        self.set_optimizer(optimizer)
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        return self.net(x)


class MeanOfBatches(Supervised):
    """Accumulates as release 0.1.0 did, which made a smaller update of an epoch's short last window."""

    def __init__(self, optimizer):
        super().__init__(optimizer)
        self.set_loss("mse", normalize="batch")


class Staged(Supervised):
    """Release 0.2.0 took its head for an early layer, decayed only its second stage, and didn't know the mark."""

    def __init__(self):
        super().__init__(COSINE | {"layer_decay": 0.5, "no_decay": "auto", "weight_decay": 0.1})
        self.head = self.net[2]
        self.layer1, self.layer2 = (nn.Sequential(*(fixed_net(4) for _ in range(count))) for count in (2, 3))
        self.last = self.net[0]
        self.layer1[0][0].weight._no_weight_decay = True
        del self.net

    def forward(self, x):
        return self.head(self.last(self.layer2(self.layer1(x))))


class WithHyperparameters(Supervised):
    def __init__(self, optimizer, loss, metrics):
        super().__init__(optimizer, loss, metrics)
        self.save_hyperparameters()


class Classifier(Supervised):
    """Has metrics by name, a collection, and a torchmetrics object of its own."""

    def __init__(self):
        collection = torchmetrics.MetricCollection(
            {
                "kappa": torchmetrics.CohenKappa("multiclass", num_classes=3),
                "specificity": torchmetrics.Specificity("multiclass", num_classes=3),
            }
        )
        metrics = ["accuracy", "auc", "iou", {"name": "f1_score", "average": "macro"}, "confusion_matrix", collection]
        super().__init__({"name": "adam", "lr": 0.03}, {"name": "cross_entropy", "weight": [1, 2, 5]}, metrics, 3)
        self.confidence = torchmetrics.MeanMetric()

    def extra_losses(self, outputs, batch):
        if self.training:
            self.confidence(outputs.detach().softmax(1).amax(1))
            self.log("confidence", self.confidence, on_step=False, on_epoch=True)
            self.log("largest", outputs.detach().max(), on_step=False, on_epoch=True)
        return {}


class TwoTasks(Supervised):
    def __init__(self):
        terms = {"ce": "cross_entropy", "dice": {"name": "dice", "scale": 0.5}}
        loss = {"kind": {"name": "sum", "terms": terms}, "size": "huber"}
        metrics = {"kind": ["accuracy", "auc"], "size": ["rmse", "r2_score"]}
        super().__init__({"name": "adam", "lr": 0.03}, loss, metrics, 4)

    def forward(self, x):
        outputs = self.net(x)
        return {"kind": outputs[:, :3], "size": outputs[:, 3]}

    def extra_losses(self, outputs, batch):
        return {"penalty": outputs["kind"].square().mean() / 10}


class Plain(L.LightningModule):
    """Has no mixin. `configure(net)` stands for `configure_optimizers`."""

    def __init__(self, configure=None):
        super().__init__()
        self.net, self.configure = fixed_net(), configure

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(batch), on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return self.configure(self.net)


class Manual(lx.OptimizerMixin, Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.set_optimizer({"body": BODY, "head": adamw({"name": "linear", "warmup": 3})})

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(super().training_step(batch))
        for optimizer in self.optimizers():
            optimizer.step()
        for scheduler in self.lr_schedulers():
            scheduler.step()


class Phases(lx.AlternatingMixin, L.LightningModule):
    loss, validation_step = Plain.loss, Plain.validation_step

    def __init__(self, same_batch):
        super().__init__()
        self.net = fixed_net()
        self.set_optimizer({"body": BODY, "head": adamw({"name": "linear", "warmup": 3})})
        self.set_phases(["head", "head", "body"], same_batch=same_batch)

    def phase_loss(self, phase, batch):
        return self.loss(batch) if phase == "head" else F.huber_loss(self.net(batch[0]), batch[1])


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, lr=0.004)


class Freezing(Plain):
    """Has a frozen bias, and freezes another layer in its second epoch."""

    def __init__(self):
        super().__init__(torch_scheduler)
        self.net[0].bias.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[2].requires_grad_(False)


class Stateful(Supervised):
    """Its loss depends on attributes of many kinds, and a hook replaces that loss. Python's generator never changes."""

    def __init__(self):
        super().__init__(COSINE)
        self.count, self.table, self.noise = 0, np.zeros(3, np.uint32), random.Random(0)
        self.queue, self.mean = collections.deque(maxlen=3), stateful.Slotted()

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.teacher, self.mode = stateful.Ema(self.net), stateful.Mode.HIGH
            self.set_loss({"name": "huber", "delta": 0.2})

    def extra_losses(self, outputs, batch):
        if not self.training:
            return {}
        self.count += 1
        self.table[self.count % 3] += self.count
        self.queue.append(outputs.detach().mean())
        factor = self.mean.add(self.noise.random()) + sum(self.queue).abs() + int(self.table[0]) / 100
        if self.current_epoch:
            self.teacher.update()
            factor = factor + self.mode.value * self.teacher.shadow["0.bias"].abs().sum()
        return {"penalty": factor * outputs.square().mean() / 10}


class Turning(Sampler):
    """Starts one batch later in each epoch."""

    epochs = 0

    def __len__(self):
        return BATCHES

    def __iter__(self):
        self.epochs += 1
        return iter([(index + self.epochs) % BATCHES for index in range(BATCHES)])

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


def adamw(scheduler):
    return {"name": "adamw", "lr": 0.02, "weight_decay": 0.1, "scheduler": scheduler}


def torch_scheduler(net):
    optimizer = optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    return [optimizer], [{"scheduler": lr_scheduler.StepLR(optimizer, 4, 0.8), "interval": "step"}]


def multi_optim(net):
    body, head = optim.SGD(net[0].parameters(), lr=0.1, momentum=0.9), optim.AdamW(net[2].parameters(), lr=0.02)
    pairs = [
        lx.OptimSched(body, lr_scheduler.StepLR(body, 4, 0.8)),
        lx.OptimSched(head, lr_scheduler.StepLR(head, 1, 0.5), True),
    ]
    return lx.MultiOptim(pairs).to_lightning()


def step_decay():
    return [lx.StepDecay(0.5, every=1)]


BODY = {"name": "sgd", "lr": 0.1, "momentum": 0.9, "params": "net.0.*", "scheduler": {"name": "cosine", "warmup": 5}}
SEVERAL = {
    "body": BODY | {"weight_decay": 0.05, "no_decay": True, "scheduler": {"name": "cosine", "warmup": "25%"}},
    "rest": adamw({"name": "step", "interval": "epoch", "warmup": 5, "step_size": 1, "gamma": 0.5})
    | {"no_decay": True, "groups": {"head": {"params": "net.2.weight", "lr": 0.01}}},
}
RECIPE = {
    "body": BODY | {"scheduler": {"name": "plateau", "interval": "validation", "patience": 0, "threshold": 0.9}},
    "rest": adamw({"name": "cosine", "min_lr": 1e-3})
    | {"layer_decay": 0.5, "clip_norm": 0.1, "schedules": {"beta1": {"name": "linear", "end": 0.5}}},
}
SPECS = {
    "body": lx.OptimizerSpec(
        "sgd", lr=0.1, momentum=0.9, params="net.0.*", scheduler=lx.SchedulerSpec("cosine", warmup="20%")
    ),
    "rest": {
        "name": "AdamW",
        "no_decay": True,
        "groups": {"head": {"params": ["net.2.weight"], "lr": "1e-2"}},
        "scheduler": {"name": "step", "interval": "epoch", "warmup": 2, "options": {"step_size": 1}},
    },
}
COSINE = adamw({"name": "cosine", "warmup": "20%"})
EXPONENTIAL = adamw({"name": "exponential", "interval": "step", "gamma": 0.95, "warmup": 2})
# No epoch improves by this threshold, so every second one cuts the rate, whatever the rounding.
PLATEAU = adamw({"name": "plateau", "warmup": 4, "patience": 1, "factor": 0.5, "threshold": 0.9})
ONE_CYCLE = {"body": BODY | {"scheduler": "one_cycle"}, "head": adamw({"name": "one_cycle", "warmup": 2})}
PARTIAL = {"name": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True), "scheduler": "cosine"}


@dataclasses.dataclass
class Run:
    model: Callable
    saved_after: int = 10  # batches
    epochs: int = 3
    callbacks: Callable = list
    batch: Callable = regression
    accumulate: int = 1
    validates: bool = True
    auto_resume: bool = True
    sampler: Callable = lambda: None


RUNS = {
    "format_1_mixins": Run(
        partial(WithHyperparameters, SPECS, {"name": "huber", "scale": 2}, ["mae", "r2_score"]),
        callbacks=step_decay,
        validates=False,
    ),
    "several_in_warmup": Run(partial(Supervised, SEVERAL), saved_after=3, epochs=4),
    "several_after_warmup": Run(partial(Supervised, SEVERAL), saved_after=17, epochs=4),
    "several_accumulating": Run(partial(MeanOfBatches, SEVERAL), saved_after=18, epochs=4, accumulate=2),
    "phases": Run(partial(Phases, same_batch=False)),
    "phases_same_batch": Run(partial(Phases, same_batch=True)),
    "plateau": Run(partial(Supervised, PLATEAU), saved_after=31, epochs=8),
    "step_decay_cosine": Run(partial(Supervised, COSINE), callbacks=step_decay),
    "step_decay_exponential": Run(partial(Supervised, EXPONENTIAL), callbacks=step_decay),
    "step_decay_by_hand": Run(partial(Plain, torch_scheduler), callbacks=step_decay),
    "one_cycle": Run(partial(Supervised, ONE_CYCLE)),
    "multi_optim": Run(partial(Plain, multi_optim)),
    "manual": Run(Manual),
    "finetuning": Run(partial(Supervised, COSINE | {"no_decay": True}), callbacks=lambda: [Unfreeze()]),
    "metrics": Run(Classifier, batch=classification),
    "several_outputs": Run(TwoTasks, batch=two_tasks),
    "partial": Run(partial(Supervised, PARTIAL)),
    # Release 0.1.0 recorded only the type of this sequence, and took this key for a label.
    "range": Run(partial(Supervised, adamw({"name": "multistep", "interval": "step", "milestones": range(4, 20, 4)}))),
    "class_path": Run(partial(Supervised, {"class_path": "torch.optim.Adam"})),
    # These two were saved under `max_epochs=2`. Their expected results are those of the same resume in release 0.1.0.
    "longer_in_epoch": Run(partial(Supervised, SEVERAL), epochs=4),
    "longer_after_end": Run(partial(Supervised, SEVERAL), saved_after=14, epochs=4),
    "model_checkpoint": Run(partial(Supervised, SEVERAL), 14, epochs=4, callbacks=step_decay, auto_resume=False),
    "model_checkpoint_in_epoch": Run(partial(Supervised, SEVERAL), auto_resume=False),
    # A milestone, saved with `save_frozen=False`.
    "format_2_flags": Run(Freezing, sampler=Turning),
    "format_2_several": Run(partial(Supervised, SEVERAL | {"rest": PARTIAL}, {"name": "huber", "delta": 0.5})),
    "format_2_recipe": Run(partial(Supervised, RECIPE, "cross_entropy", "iou", 3), batch=classification),
    # Saved at the end of a run with `max_epochs=2`.
    "format_2_average": Run(
        partial(Supervised, adamw(None)), saved_after=14, callbacks=lambda: [EMAWeightAveraging(decay=0.8)]
    ),
    "format_3_attributes": Run(Stateful, callbacks=lambda: [Unfreeze()], sampler=Turning),
    "format_3_groups": Run(Staged),
    "format_3_metrics": Run(
        Classifier, batch=classification, callbacks=lambda: [ModelPruning("l1_unstructured", amount=0.1)]
    ),
    "format_3_recipe": Run(
        partial(Supervised, RECIPE, "cross_entropy", "iou", 3), 11, batch=classification, accumulate=2
    ),
}


class StatefulBatches:
    """A loader that keeps its own place, which lets Lightning alone resume inside an epoch."""

    def __init__(self, batches):
        self.batches, self.done = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.done %= len(self.batches)
        for batch in self.batches[self.done :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Results(Observer, L.Callback):
    """Notes the rate and momentum of each parameter at each batch that updates it, and each epoch's logged values."""

    notes = ("rates", "momenta", "epochs", "batch")

    def __init__(self):
        self.rates, self.momenta, self.epochs = {}, {}, {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batch = trainer.current_epoch * BATCHES + batch_idx

    def on_before_optimizer_step(self, trainer, module, optimizer):
        groups = {param: group for group in optimizer.param_groups for param in group["params"]}
        for name, param in module.named_parameters():
            if param in groups and param.grad is not None:
                group = groups[param]
                momentum = group["betas"][0] if "betas" in group else group["momentum"]
                self.rates.setdefault(self.batch, {})[name] = float(group["lr"])
                self.momenta.setdefault(self.batch, {})[name] = float(momentum)

    def on_train_epoch_end(self, trainer, module):
        values = trainer.callback_metrics.items()
        self.epochs[trainer.current_epoch] = {key: float(value) for key, value in values if key != "train_loss_step"}


def fit(run, saver, ckpt_path=None):
    model, results, batches = run.model(), Results(), [run.batch(rows) for rows in ROWS]
    train = DataLoader(batches, None, sampler=run.sampler()) if run.auto_resume else StatefulBatches(batches)
    val = DataLoader(batches[:2], batch_size=None) if run.validates else None
    trainer = make_trainer(
        max_epochs=run.epochs,
        accumulate_grad_batches=run.accumulate,
        callbacks=[*run.callbacks(), saver, results],
        enable_checkpointing=not run.auto_resume,
    )
    trainer.fit(model, train, val, ckpt_path=ckpt_path, weights_only=True)
    return {"rates": results.rates, "momenta": results.momenta, "epochs": results.epochs, "weights": model.state_dict()}


def model_checkpoint(run):
    in_epoch = run.saved_after % BATCHES != 0
    return ModelCheckpoint(MODEL_CHECKPOINT_FOLDER, every_n_train_steps=run.saved_after if in_epoch else None)


def resume(run, path):
    if run.auto_resume:
        step = torch.load(path, weights_only=True)["global_step"]
        Path("run").mkdir()
        shutil.copy(path, f"run/step_{step}_epoch_{run.saved_after // BATCHES}.pt")
        return fit(run, lx.AutoResume("run", every=1000))
    filesystem = fsspec.filesystem("memory")
    filesystem.makedirs(MODEL_CHECKPOINT_FOLDER)
    try:
        return fit(run, model_checkpoint(run), ckpt_path=path)
    finally:
        filesystem.rm(MODEL_CHECKPOINT_FOLDER, recursive=True)


def assert_continues(actual, expected, saved_after):
    """Rates come from Python's own arithmetic. The rest allows for another processor's or torch's rounding."""
    for part, first, tolerance in (
        ("rates", saved_after, {"rel": 1e-9}),
        ("momenta", saved_after, {"rel": 1e-9}),
        ("epochs", saved_after // BATCHES, {"rel": 2e-5, "abs": 2e-6}),
    ):
        remaining = {index: values for index, values in expected[part].items() if index >= first}
        assert list(actual[part]) == list(remaining), part
        for index, values in remaining.items():
            assert actual[part][index] == pytest.approx(values, **tolerance), f"{part}[{index}]"
    torch.testing.assert_close(dict(actual["weights"]), expected["weights"], rtol=2e-5, atol=5e-6)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_ends_as_it_did_in_its_release(name):
    with warnings.catch_warnings(record=True) as caught:
        # The suite overlooks this one, which says that a callback's stored state has found no owner.
        warnings.filterwarnings("always", "Be aware that when using `ckpt_path`")
        actual = resume(RUNS[name], STORED / f"{name}.pt")
    assert [str(warning.message) for warning in caught] == []
    assert_continues(actual, torch.load(STORED / f"{name}.expected.pt", weights_only=True), RUNS[name].saved_after)


@pytest.mark.parametrize("auto_resume", [True, False])
def test_a_stored_run_keeps_its_groups_through_further_resumes(auto_resume):
    run = Run(Staged, saved_after=14, epochs=4, auto_resume=auto_resume)
    expected = torch.load(STORED / "format_2_groups.expected.pt", weights_only=True)
    assert expected["rates"][0] != torch.load(STORED / "format_3_groups.expected.pt", weights_only=True)["rates"][0]
    stop = resuming.At(BATCHES + 1)
    saver = partial(lx.AutoResume, "run", every=1) if auto_resume else partial(ModelCheckpoint, "run")
    with pytest.warns(UserWarning, match="optimizer: this run keeps the groups"), resuming.expect_crash([stop]):
        fit(dataclasses.replace(run, callbacks=lambda: [stop]), saver(), STORED / "format_2_groups.pt")
    with pytest.warns(UserWarning, match="this run keeps the groups|exists and is not empty"):
        actual = fit(run, saver(), None if auto_resume else next(Path("run").iterdir()))
    assert_continues(actual, expected, 3 * BATCHES)


def test_a_run_that_ignores_its_checkpoint_does_not_pass():
    run, expected = RUNS["partial"], torch.load(STORED / "partial.expected.pt", weights_only=True)
    with pytest.raises(AssertionError, match="rates"):
        assert_continues(fit(run, lx.AutoResume("empty")), expected, run.saved_after)


def test_a_stored_run_that_accumulates_goes_on_with_todays_default():
    run = dataclasses.replace(RUNS["several_accumulating"], model=partial(Supervised, SEVERAL))
    rates = torch.load(STORED / "several_accumulating.expected.pt", weights_only=True)["rates"]
    resumed = resume(run, STORED / "several_accumulating.pt")
    assert resumed["rates"] == {batch: pytest.approx(rates[batch]) for batch in rates if batch >= run.saved_after}


def test_a_resumed_run_ends_as_an_undisturbed_one_of_this_release():
    run = RUNS["format_1_mixins"]
    resumed, straight = resume(run, STORED / "format_1_mixins.pt"), fit(run, lx.AutoResume("straight"))
    assert list(resumed["epochs"]) == [1, 2]
    assert_continues(resumed, straight, run.saved_after)


def test_stored_hyperparameters_build_the_same_module():
    loaded = WithHyperparameters.load_from_checkpoint(STORED / "format_1_mixins.pt", weights_only=True)
    assert loaded.optimizer_plan() == RUNS["format_1_mixins"].model().optimizer_plan()


@pytest.mark.slow
def test_a_stored_run_with_shuffling_and_augmentation_resumes():
    """`format_1.pt` is what `fit("run", crash=9)` wrote. It alone depends on random streams."""
    Path("run").mkdir()
    shutil.copy(STORED / "format_1.pt", "run/step_8_epoch_1.pt")
    resumed, straight = resuming.fit("run", seed=5), resuming.fit("straight")
    assert min(step for step, key in resumed.logger.rows if key == "train_loss_step") == 8
    # Not to the last bit, since another processor wrote the file. Adam blows up the noise in a bias before a norm.
    for key in ("net.0.weight", "net.4.weight"):
        actual, expected = (trainer.lightning_module.get_parameter(key) for trainer in (resumed, straight))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)


def resume_on_other_batches(batch_size, **options):
    seen = []

    class Seeing(Plain):
        def training_step(self, batch):
            seen.extend(batch.tolist())
            return self.net(ROWS[0, :, :4]).mean()

    trainer = make_trainer(limit_val_batches=0, callbacks=[lx.AutoResume("run")], **options)
    trainer.fit(Seeing(torch_scheduler), DataLoader(range(30), batch_size), weights_only=True)
    return seen


def test_a_stored_run_goes_on_inside_an_epoch_whose_batch_size_had_changed():
    """`format_2_cut.pt` is from two steps with a batch size of 4, and then three with one of 3."""
    Path("run").mkdir()
    shutil.copy(STORED / "format_2_cut.pt", "run/step_5_epoch_1.pt")
    assert resume_on_other_batches(3, max_epochs=1) == list(range(17, 30))


def test_a_changed_config_is_applied_to_a_run_of_format_1():
    slower = SEVERAL | {"body": SEVERAL["body"] | {"lr": 0.05, "momentum": 0.5}}
    run = Run(partial(Supervised, slower), epochs=4)
    Path("run").mkdir()
    shutil.copy(STORED / "several_after_warmup.pt", "run/step_17_epoch_2.pt")
    with pytest.warns(UserWarning, match="applies from step 17 on: body.lr was 0.1 and is 0.05"):
        resumed = fit(run, lx.AutoResume("run", on_change="apply"))
    straight = fit(run, lx.AutoResume("straight"))
    for part in ("rates", "momenta"):
        assert resumed[part] == {batch: pytest.approx(straight[part][batch]) for batch in range(17, 28)}


def test_a_stored_milestone_is_not_pruned():
    resume(RUNS["format_2_flags"], STORED / "format_2_flags.pt")
    fit(dataclasses.replace(RUNS["format_2_flags"], epochs=4), lx.AutoResume("run", keep=1))
    assert resuming.names("run") == ["step_10_epoch_1.pt", "step_28_epoch_4.pt"]


def test_format_1_has_no_flags_but_what_was_unfrozen_trains_on():
    """Without the mixin, nothing else makes the added group trainable again."""

    def run(folder, crash):
        def configure(module):
            return optim.SGD(module.net[4].parameters(), 0.1)

        return resuming.fit(folder, model=lambda: resuming.Plain(configure), callbacks=lambda: [Thaw()], crash=crash)

    class Thaw(Unfreeze):
        def freeze_before_training(self, module):
            self.freeze(module.net[:2], train_bn=False)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[:2], optimizer)

    run("run", 9)
    checkpoint = torch.load(path := lx.latest_checkpoint("run"))
    checkpoint["lightning_extras"].pop("attributes")  # as the migration leaves it
    torch.save(checkpoint, path)
    resuming.assert_same(resuming.weights(run("run", None)), resuming.weights(run("straight", None)))


def test_objects_that_were_pickled_whole_still_work_and_can_be_pickled_again():
    """Saved hyperparameters may hold a built loss or metric, a container or a whole module."""
    objects = torch.load(STORED / "pickled_objects.pt", weights_only=False)
    expected = torch.load(STORED / "pickled_objects.expected.pt")
    torch.save(objects, "again.pt")
    torch.testing.assert_close(pickled.results(objects), expected)
    torch.testing.assert_close(pickled.results(torch.load("again.pt", weights_only=False)), expected)


def test_every_kind_of_loss_and_metric_that_format_2_pickled_whole_still_works():
    objects = torch.load(STORED / "format_2_objects.pt", weights_only=False)
    expected = torch.load(STORED / "format_2_objects.expected.pt")
    torch.testing.assert_close(pickled.results_of_every_name(objects), expected)


@pytest.mark.filterwarnings("ignore:.*softmax would be applied twice")  # the stored scores are probabilities
def test_a_trained_module_used_containers_and_callbacks_that_format_2_pickled_whole_still_work():
    objects = torch.load(STORED / "format_2_used.pt", weights_only=False)
    expected = torch.load(STORED / "format_2_used.expected.pt")
    torch.testing.assert_close(pickled.results_of_used_objects(objects), expected)


def test_built_losses_and_metrics_pickle_through_one_function():
    objects = torch.load(STORED / "format_2_objects.pt", weights_only=False)
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            named.add((module, name, isinstance(found, type)))
            return found

    Recorder(io.BytesIO(pickle.dumps([objects["every_loss"], objects["every_metric"]]))).load()
    assert ("lightning_extras._migrate.pickles", "new_object", False) in named
    ours = {name for module, name, is_class in named if is_class and module.startswith("lightning_extras")}
    assert ours <= {"R2Score", "PSNR", "SSIM"}  # an adapter holds these classes themselves, to build its metric


def fit_finished_in_epoch(max_steps):
    """The files `*finished_in_epoch.pt` are from the end of a run with `max_steps=10`."""
    model, results = Supervised(EXPONENTIAL), Results()
    trainer = make_trainer(max_steps=max_steps, callbacks=[lx.AutoResume("run", every=1000), results])
    trainer.fit(model, DataLoader([regression(rows) for rows in ROWS], None))
    return {"rates": results.rates, "momenta": results.momenta, "epochs": results.epochs, "weights": model.state_dict()}


@pytest.mark.parametrize("name", [f"{prefix}finished_in_epoch" for prefix in ("", "format_2_", "format_3_")])
def test_a_stored_run_that_finished_inside_an_epoch_stays_finished_or_trains_on(name):
    Path("run").mkdir()
    shutil.copy(STORED / f"{name}.pt", "run/step_10_epoch_2.pt")
    again = fit_finished_in_epoch(10)
    assert again["rates"] == {}
    resuming.assert_same(again["weights"], torch.load(STORED / f"{name}.pt")["state_dict"])
    assert_continues(fit_finished_in_epoch(21), torch.load(STORED / f"{name}.expected.pt"), 10)


class Sharded(Supervised):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded(folder, *callbacks):
    """The folders `*_shards` are what two ranks of this run saved after 10 steps."""
    model, results = Sharded(COSINE), Results()
    trainer = ranks.fsdp(max_epochs=3, callbacks=[lx.AutoResume(folder, every=10), results, *callbacks])
    trainer.fit(model, DataLoader([regression(rows) for rows in ROWS[:, ranks.rank() :: 2]], None))
    weights = {name: weight.full_tensor() for name, weight in model.state_dict().items()}
    return {"rates": results.rates, "momenta": results.momenta, "epochs": results.epochs, "weights": weights}


@pytest.mark.two_ranks
@pytest.mark.parametrize("name", ["format_2_shards", "format_3_shards"])
def test_a_stored_folder_of_shards_resumes(name):
    if ranks.rank() == 0:
        shutil.copytree(STORED / name, "run/step_10_epoch_1.pt")
    assert_continues(fit_sharded("run"), torch.load(STORED / f"{name}.expected.pt"), 10)


def test_a_run_of_format_2_keeps_its_share_of_the_schedule_under_another_accumulation():
    run = dataclasses.replace(RUNS["format_2_recipe"], accumulate=2)
    rates = torch.load(STORED / "format_2_recipe.expected.pt")["rates"]
    with pytest.warns(UserWarning, match="accumulation was 1 and is 2"):
        resumed = resume(run, STORED / "format_2_recipe.pt")["rates"]
    for batch in (15, 17, 19):  # each ends an update of two batches
        assert rates[batch + 1]["net.2.weight"] < resumed[batch]["net.2.weight"] < rates[batch - 2]["net.2.weight"]


def test_no_stored_file_has_changed():
    files = {path.relative_to(STORED).as_posix(): path for path in STORED.rglob("*") if path.is_file()}
    found = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    assert found == SHA256, "Restore the file from git. A new format gets further files, and keeps the old ones."


SHA256 = {
    "class_path.expected.pt": "220b4692e1101489aaf603eaced6c49e71564445a04553860256b8fc5cf13949",
    "class_path.pt": "93bb09f65f10608c340bd65623c77c4205b35557fb4a0b056c3c48e5a8e796d0",
    "finetuning.expected.pt": "691abc387958ad6345af7c9ca447e057abf9ad93aab785065cc5b8877c26cd64",
    "finetuning.pt": "0d33c91b501f73123de039d6a0f9e19293973db0c6605e88e3627ea08018bde1",
    "finished_in_epoch.expected.pt": "f30cac8b0f8fc879b6f5831c157e1d1e0d4e7794dfd245b5a863911fc64d138e",
    "finished_in_epoch.pt": "de20fb1ef99934860069db066a30718367d193bcae7a0e729428a4bd8f7cd244",
    "format_1.pt": "cfe404ecd01534f7c66a5b206678ad330d2eaf8845492eb27cc74f483336f2d3",
    "format_1_mixins.expected.pt": "f875e520ba6027a6b92f3ec1be6fa03dde1b1aed046721dedf748563c21788b2",
    "format_1_mixins.pt": "1eb8772951d9da92848267b82053ee63decbf24d63953ec835438d53666d3c4b",
    "format_2_average.expected.pt": "dd0e95c416f29145681bc01027e1ef715fe7db02ac31dd495fe059be5eb66765",
    "format_2_average.pt": "ff278a48de8bdd355071ff39155f6c9fd9a6d3382d564f76e3f91a9f949ab503",
    "format_2_cut.pt": "5b2c7e038425893c7474ecc4dd5b0efe1e837905f88c20d3b68fd3ad601bcafc",
    "format_2_flags.expected.pt": "dae94fbaadd44081cd7a7c13c89b8792b931bb39356a644a53cc0bfeb63ebfeb",
    "format_2_flags.pt": "845af283a391c43e8c1f028ff0c800629c63cda99a8cc97d8d98ce0938580526",
    "format_2_groups.expected.pt": "67bb8272091915dbf981ca63d762053c3e3d1169041142b9c7189930455abe29",
    "format_2_groups.pt": "152a7af72985edbbac66ddfe797ad235ee15a6cfbee2e4ca674d5a0d01177c20",
    "format_2_objects.expected.pt": "5b7f0d2fd2e08eaea2340fbffd932788f3c9750e526e29a69e8bf29f6d7e6707",
    "format_2_objects.pt": "73c54fc3ec7dc9aac9c19d035640e87a18de8a534d4bf270adc72eef6b95ff7b",
    "format_2_recipe.expected.pt": "dff4cc84425d158182ce2a305c42595da423956f734403b7b1d9f6e1ed24be6d",
    "format_2_recipe.pt": "598f232c042d403ae2da82e48149c44aa93237c43bf4243db1740a99550a9b92",
    "format_2_several.expected.pt": "5307fc1dde76ba762dd15c671788099edc137417f0cba0cdbc4004a0d4737d1f",
    "format_2_several.pt": "66e5331f3b0dc203861bdf9c194945bba4290c66d7f5af5e6ef99a52c4ea8f9e",
    "format_2_shards.expected.pt": "7a8a12bb5b0ebe781b427f0c08fd60da8917390b791df9660ffafd9fd0aa4e0c",
    "format_2_shards/.metadata": "bde22abd9aefb2fbbc2163e84ff63854ba5363a5e28a616541bec70349ebdf81",
    "format_2_shards/SHA256SUMS": "f874aaaad52bd37c20bcbe116b2743a9561b1d6c703ec37695a25a2a66ebca9d",
    "format_2_shards/__0_0.distcp": "4009de3ea98c6235fb7721fcd04859d512b5a26fd8d8bbcb5e910c39d5df5317",
    "format_2_shards/__1_0.distcp": "99cbf476ca7c845fb4755f83b3b33f4d6b2929019e8adf47351f4f8ea7abfa27",
    "format_2_shards/meta.pt": "87c5245d2aecad6f16f25afcbce3509d40f3f644e4b29ad2b27da63a98ac04d2",
    "longer_after_end.expected.pt": "05571c9a1c92f2b65d30064dd81f60098c3439e249c06e44e5fcd2233dc1bba1",
    "longer_after_end.pt": "218ff2cea14457d921eeb47f1a965e49f93c8fad19c4ae97ae69933764a4e097",
    "longer_in_epoch.expected.pt": "2f276b61249033a901c854a8a16994f53447065bfb9db71a5a5b87ffaa65d7b0",
    "longer_in_epoch.pt": "8d47d70dab4be7e04300b5ba3aecf0f9b704d9c2f2c6ec05f4a4a9df38113adf",
    "manual.expected.pt": "d010ce6d0821fc2ecbfb956370158e47dd42622fd83f7ef6faa631ff37a45824",
    "manual.pt": "6dd5772752c5766e4301eb8f9971f840c51dc67bf5ee4072089a2322ac3307b1",
    "metrics.expected.pt": "9a997ed660ac11fb6e0abe3f63e0bf05d5e9c9efb19cd44668df137bcd6a1d77",
    "metrics.pt": "18c53281c650aed043895b68c4fe5d3b18c70f59da7ed1c6e78134f6d71e4424",
    "model_checkpoint.expected.pt": "4fb997ce59d78c1b569d2397607878f22cd955ed6aa49edbcfe96a4672a190ce",
    "model_checkpoint.pt": "d31554eb3d779b1897a333a5a2436b2dff171089379be744d1680b0551754ee6",
    "model_checkpoint_in_epoch.expected.pt": "0360d4eb143b41e588fbe735d898d8ee5750b380d126d4e5a0b6a0adae883164",
    "model_checkpoint_in_epoch.pt": "7abbbab7b53dae7d33737dcee9030adb42416e68998925b6ace4d87ee765de51",
    "multi_optim.expected.pt": "0498447b2a22e351f2cdf5f523e7e780c566d1521bac52845feba68b7d6d2f25",
    "multi_optim.pt": "2be7a2dd7089abc495e77e6384177ba60ed8c9f2f9855bc1e7f26b7455dd7ed4",
    "one_cycle.expected.pt": "fb7d0f4dfdcc7360e42dea47e69dccf0ea1e2b865a4a59f94ff13c85a97f336a",
    "one_cycle.pt": "e6a22a3fc3d1cfe273bbabfb5a96d075c8f0feef0497bba9941ab32076b9f2f5",
    "partial.expected.pt": "39357a0e182a4c91724201ff98e9dc0ed33c8dc02a2484a686e53308dba36d5f",
    "partial.pt": "83a0f32945f8d1dd01617cfff7c4d83158cfdc00a3e79bb6a41ea05cbc3136a0",
    "phases.expected.pt": "a7d703a78d91ba10062ca601e083dd89c5c035b3d96b84f2ab68c6611ade9b46",
    "phases.pt": "02872ef208678ebf03a95dd1915a110192e14bcb308a1966f4d6099b7d2b89af",
    "phases_same_batch.expected.pt": "d355e30af093db88abc69cbf04a592561bcb5baa7a6b0f22007562fa04b234b1",
    "phases_same_batch.pt": "5b5e3a7d404fe208a04eec0cd8841d0fc46d3614eee65d4962dfebabbee177d1",
    "pickled_objects.expected.pt": "2fcb81f8316f227c89a0c2a79b0637fdf37803735b9aefad4b78e66402eb465a",
    "pickled_objects.pt": "d6f3ccdb65b2d61e1a2e95271580334a9f30ebacb75fa4ae219116e30e5d3771",
    "plateau.expected.pt": "750da5a5f9f2b4e71c6d9d907339312a3afb8e0b9711806536fcb45c4bf66913",
    "plateau.pt": "c225c1026010eedc830c9660f8bfd48e1c24a3f4f244fa71c0b2eac24d07aab0",
    "range.expected.pt": "31b101010dbc624970cc739ce1b892017d56628903468576b4c6cfe7b8399ed2",
    "range.pt": "f8ee43f6fe16061f1afae59a421ef4d801b548e0645a84bfa08bfcc665d946a7",
    "several_accumulating.expected.pt": "bfd386b2ffc56279c948a5648a17997d2d5572141d31926d7799d3447ccc1c14",
    "several_accumulating.pt": "5d0efdce43badf7ad47d9cff7e388decb8cdcc441525f8b58d03ddb7aaa4a121",
    "several_after_warmup.expected.pt": "814ca755de6ed453148a3065a5a3b6f050549f15321198bdd58774a6c97de91c",
    "several_after_warmup.pt": "076ae699536cf9d213f6fb4022edb033bbc041e57c8c27c3a0814a4544650af2",
    "several_in_warmup.expected.pt": "8c673e846a0856f13973574bb9cdd21ebf953e8794ec59d2ad1e20af719de441",
    "several_in_warmup.pt": "aa9a237a609a3c0aa7250c397e0a89afd97b0a74a34c547e00230689d63c146d",
    "several_outputs.expected.pt": "5b6538c1b24d1cddc524cdd5261cdb4c1422a2731bd537b4019562e878490f64",
    "several_outputs.pt": "06fb9c296538e72e3389ce1f301754f49b24ef731817f33fbbc1d3f31db6546e",
    "step_decay_by_hand.expected.pt": "08f4b4f58b5c9de5035d172d267774f9b7e8bd21408c9f74365f37f7c4dee1e5",
    "step_decay_by_hand.pt": "559302ff4e9f64d4307bf422db599281fac911889be1c79a2fafd4c32c174f11",
    "step_decay_cosine.expected.pt": "b0708b2794a755e135ff4c0a9d08fd724ee894e86df362642d03c51bba6be0d9",
    "step_decay_cosine.pt": "3b6d0578435ac5dae4babffdfd29f2e57b289f6586229eb9637e4a36018a0d3c",
    "step_decay_exponential.expected.pt": "c9490da4e3e8a68238709b54c2f585a69c6e94347d954dba457fe25d65d4a0ec",
    "step_decay_exponential.pt": "1b4ca16707027556c25517e3fb4acd49cabc4df0b5ce36be4cf75e96faf43afb",
    "format_2_finished_in_epoch.expected.pt": "ba40ce0ab3df448f0c2c151ac2aaf2d825e75a45f33c2d2a7e4cb434cf254138",
    "format_2_finished_in_epoch.pt": "94ded949ea25bd471527a4f4983fb93a1a6068e7f90c412c379ddcb9ad030fa6",
    "format_2_used.expected.pt": "7f374fb0ec29508789411fd5dd8c4ab31037fc4fbe26b4c05580b89fcd72d98b",
    "format_2_used.pt": "a37ffa450f91ae4bbeaa42f1e54799a7fb1d4ea9a75de4f56679c69dca51a68c",
    "format_3_attributes.expected.pt": "8a86e330093820061cb705e0b4f925c3962189400879e257688ca06075910364",
    "format_3_attributes.pt": "cc706f33e5605365ee2555b9adc318cfe3497c322fb1542c7618d8605a3887ec",
    "format_3_finished_in_epoch.expected.pt": "02207d524cc69e1317ec05d4e99fe7ea4a7ccecddfe2eb41088a015438cb4a19",
    "format_3_finished_in_epoch.pt": "11bc2321cfec9d0d10e3133406ec851c100bd5aaee043caf456908ebecf08a16",
    "format_3_groups.expected.pt": "3bc33b88c9afc8fb1445fb4ea2ce6d8dd1372ad2d0a784c42af09aabdaa3a1a5",
    "format_3_groups.pt": "599da1d8eccbf485da0ee4ab9798b58c25148ab601841ee69894e8b627c55f97",
    "format_3_metrics.expected.pt": "e2050e8448b8d310fcf65ccdef076150de9d9632ac714f8c2fe99a015b9e0d8a",
    "format_3_metrics.pt": "f95be67f7d374aabb7c53bb9d2e14ed3e26c0283e3dc3b8ed2232622bf8f7ab7",
    "format_3_recipe.expected.pt": "173f209d1189c4a6ba786e0f1a64ceeb1745548cf7f388b771f767649d49cc33",
    "format_3_recipe.pt": "16b592fb9b43fa1888a2d6669215f798c4f0891120c84172582e7072004682a4",
    "format_3_shards/.metadata": "55232c1e45d7307eb6e07e6c9959bd330c2e84e86a22dd2b309618d2db63d7e0",
    "format_3_shards/SHA256SUMS": "2b87b8c1711babee327208c198f991009338fe2d59066b56b16de2200a78326f",
    "format_3_shards/__0_0.distcp": "949784d23857ed7672d47ae309e09a97cc20a386da60a976df1dcf2283de17c0",
    "format_3_shards/__1_0.distcp": "a9b8ea1a0111589fb0c10e787862059f3099d854dad4acd5cf8aaef9112d0355",
    "format_3_shards/meta.pt": "0f1bcd2ad2b82869482741edd155a9b00554cd10491b04a4fe72f33d092a3747",
    "format_3_shards.expected.pt": "2ff461373f1e303c90eaaef66e06563e0159f517e2c94a9b486defd94e11ec83",
}
