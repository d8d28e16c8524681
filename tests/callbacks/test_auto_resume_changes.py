"""A changed config at a resume: what is noticed, what a checkpoint records, and `on_change="apply"`."""

import copy
import math
from functools import partial

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BackboneFinetuning, StochasticWeightAveraging
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import Sharded, fsdp, own_batches
from tests.support.regression import loader
from tests.support.resuming import (
    Alternating,
    At,
    Crash,
    Plain,
    Supervised,
    assert_same,
    caught,
    fit,
    shuffled,
    weights,
)

SELDOM = {"every": 4}
APPLY = {"every": 4, "on_change": "apply"}


def own(make_optimizer, make_scheduler=None, interval="step"):
    def configure(module):
        optimizer = make_optimizer(module.parameters())
        if make_scheduler is None:
            return optimizer
        return [optimizer], [{"scheduler": make_scheduler(optimizer), "interval": interval, "monitor": "val_loss"}]

    return lambda: Plain(configure)


def named(optimizer):
    return lambda: Supervised(optimizer)


def sgd(scheduler=None, **options):
    return {"name": "sgd", "lr": 0.1, "scheduler": scheduler, **options}


class Scaled(optim.SGD):
    def __init__(self, params, lr=0.1, factor=1.0):
        super().__init__(params, lr)
        self.factor = factor


def steps(scheduler):
    return {"name": scheduler, "interval": "step"}


NOTICED = {
    "partial": (lambda lr: named(partial(optim.Adam, lr=lr)), "lr was 0.1 and is 0.2"),
    "function": (lambda lr: named(lambda groups: optim.Adam(groups, lr=lr)), "lr was 0.1 and is 0.2"),
    "keyword outside the groups": (lambda factor: named(partial(Scaled, factor=factor)), "factor was 0.1 and is 0.2"),
    "partial as an option": (
        lambda digits: named({"name": Scaled, "factor": partial(round, ndigits=digits)}),
        "factor.ndigits was 0.1 and is 0.2",
    ),
    "partial scheduler": (
        lambda gamma: named(sgd(steps(partial(lr_scheduler.ExponentialLR, gamma=gamma)))),
        "gamma was 0.1 and is 0.2",
    ),
    "own scheduler": (
        lambda gamma: own(optim.SGD, partial(lr_scheduler.StepLR, step_size=9, gamma=gamma)),
        "gamma was 0.1 and is 0.2",
    ),
    "option of one of several": (
        lambda alpha: named({"a": sgd(params="net.0.*"), "b": partial(optim.RMSprop, alpha=alpha)}),
        "alpha was 0.1 and is 0.2",
    ),
}


@pytest.mark.parametrize("name", NOTICED)
def test_a_change_inside_a_factory_raises(name):
    model, difference = NOTICED[name]
    fit("run", model=model(0.1), crash=2)
    with pytest.raises(ValueError, match=f"optimizer config has changed.*{difference}"):
        fit("run", model=model(0.2), crash=1)
    assert fit("run", model=model(0.1), crash=1).ckpt_path


def test_a_change_inside_a_schedulers_function_warns_and_the_old_value_stays_on_record():
    def model(gamma):
        return named(sgd(steps(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, gamma))))

    fit("run", model=model(0.5), crash=2)
    with pytest.warns(UserWarning, match="gamma was 0.5 and is 0.9, but the checkpoint's values stay in force"):
        fit("run", model=model(0.9), crash=2)
    assert fit("run", model=model(0.5), max_steps=3).optimizers[0].param_groups[0]["lr"] == 0.1 / 8


def test_an_own_scheduler_that_follows_the_runs_length_only_warns():
    def model(length):
        return own(optim.SGD, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, length))

    fit("run", model=model(2), max_steps=2)
    with pytest.warns(UserWarning, match="T_max was 2 and is 4. Lightning loads the old values"):
        assert fit("run", model=model(4), max_steps=4).lr_scheduler_configs[0].scheduler.T_max == 2


@pytest.mark.parametrize("model", [lambda lr: named(sgd(lr=lr)), lambda lr: own(partial(optim.SGD, lr=lr))])
def test_a_checkpoint_records_the_rate_that_is_in_force(model):
    fit("run", model=model(0.1), max_steps=1)
    with pytest.warns(UserWarning, match="lr was 0.1 and is 0.2"):
        fit("run", model=model(0.2), max_steps=2, ckpt_path=lx.latest_checkpoint("run"))
    with pytest.raises(ValueError, match=r"lr was 0\.1 and is 0\.2"):
        fit("run", model=model(0.2), max_steps=3)
    assert fit("run", model=model(0.1), max_steps=3).optimizers[0].param_groups[0]["lr"] == 0.1


def test_a_checkpoint_records_a_new_curve_with_the_old_rate():
    fit("run", model=named(sgd("constant")), max_steps=1)
    with pytest.warns(UserWarning, match="scheduler.name was 'constant' and is 'linear'"):
        fit("run", model=named(sgd("linear", lr=0.2)), max_steps=4, crash=2, ckpt_path=lx.latest_checkpoint("run"))
    trainer = fit("run", model=named(sgd("linear")), max_steps=4, crash=1)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.1 / 4)


class Recipe(Supervised):
    def __init__(self, loss="cross_entropy", metrics="accuracy", width=8, smoothing=0.0, top_k=1):
        super().__init__("adamw")
        self.save_hyperparameters("width")
        self.set_loss(loss)
        self.set_metrics(metrics)
        self.criterion = nn.CrossEntropyLoss(label_smoothing=smoothing)
        self.own = torchmetrics.Accuracy("multiclass", num_classes=3, top_k=top_k)


RECIPES = {
    "loss.label_smoothing was None and is 0.3": {"loss": {"name": "ce", "label_smoothing": 0.3}},
    "loss.weight was None and is [1.0, 2.0, 3.0]": {"loss": {"name": "ce", "weight": torch.arange(1.0, 4)}},
    "metrics.name was 'accuracy' and is 'auc'": {"metrics": "auc"},
    "hparams.width was 8 and is 9": {"width": 9},
    "criterion.label_smoothing was 0.0 and is 0.1": {"smoothing": 0.1},
    "own.top_k was 1 and is 2": {"top_k": 2},
}


@pytest.mark.parametrize("difference", RECIPES)
def test_a_changed_recipe_draws_one_warning(difference):
    fit("run", model=Recipe, max_steps=1, limit_train_batches=1)
    for limit, expected in ((1, 1), (2, 1), (3, 0)):  # finished, trained on, and then on record
        with caught() as warnings:
            fit("run", model=lambda: Recipe(**RECIPES[difference]), max_steps=limit, limit_train_batches=1)
        assert [difference in warning for warning in warnings] == [True] * expected, warnings


@pytest.mark.parametrize("epochs", [1, 2])
def test_several_changes_share_one_warning(epochs):
    fit("run", model=Recipe, max_epochs=1, resume=SELDOM)
    with caught() as warnings:
        fit("run", model=lambda: Recipe(width=9), train=lambda: shuffled(23), max_epochs=epochs, resume=SELDOM)
    assert len(warnings) == 1 and "dataset length was [22] and is [23]" in warnings[0] and "width was 8" in warnings[0]


def test_another_spelling_is_no_change():
    fit("run", model=lambda: Recipe({"name": "ce", "label_smoothing": 0.1}), max_steps=6)
    respelt = Recipe(lx.LossSpec("CrossEntropy", options={"label_smoothing": "1e-1"}), ["acc"])
    assert fit("run", model=lambda: respelt, max_steps=7).ckpt_path


class Values(L.Callback):
    """Notes each group's values at each update."""

    def __init__(self):
        self.rows = {}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        keys = ("lr", "weight_decay", "momentum", "betas", "eps")
        self.rows[trainer.global_step] = [
            {key: one[key] for key in keys if key in one} for one in optimizer.param_groups
        ]


def values_of(folder, callbacks=list, **options):
    values = Values()
    fit(folder, callbacks=lambda: [values, *callbacks()], **options)
    return values.rows


def two(body, head, **options):
    return named({"body": sgd(body, params="net.0.*"), "head": {"name": "adamw", "scheduler": head, **options}})


def in_turns(lr):
    module = Alternating()
    module.set_optimizer({"body": sgd("linear", params="net.0.*", lr=lr), "rest": sgd("cosine", lr=lr)})
    return module


EPOCHS = {"name": "step", "interval": "epoch", "step_size": 1}
PLATEAU = {"name": "plateau", "patience": 0, "threshold": 0.99}
plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.99)
APPLIED = {
    "rate": (named(sgd()), named(sgd(lr=0.03))),
    "decay and momentum": (named(sgd(no_decay=True)), named(sgd(no_decay=True, weight_decay=0.1, momentum=0.5))),
    "a group's rate": tuple(named(sgd(groups={"a": {"params": "net.0.*", "lr": lr}})) for lr in (0.01, 0.02)),
    "rate under a curve": (named(sgd("cosine")), named(sgd("cosine", lr=0.03))),
    "back into the warm-up": (named(sgd("cosine")), named(sgd({"name": "cosine", "warmup": 11}))),
    "a new cooldown": (named(sgd()), named(sgd({"name": "wsd", "decay": 6}))),
    "no schedule any more": (named(sgd("one_cycle", momentum=0.5)), named(sgd(momentum=0.5))),
    "one cycle": (named(sgd("cosine", momentum=0.5)), named(sgd("one_cycle", momentum=0.5))),
    "by epochs": (named(sgd(EPOCHS)), named(sgd(EPOCHS | {"gamma": 0.5, "warmup": 3}))),
    "several": (two("cosine", EPOCHS), two(None, EPOCHS | {"warmup": 7}, betas=(0.8, 0.9), eps=1e-3)),
    "beside a plateau": (two(None, PLATEAU), two("linear", PLATEAU, lr=0.004)),
    "in turns": (partial(in_turns, 0.1), partial(in_turns, 0.02)),
    "partial": (named(partial(optim.Adam, lr=0.1)), named(partial(optim.Adam, lr=0.01, weight_decay=0.1))),
    "own optimizer": (own(optim.Adam), own(partial(optim.Adam, lr=0.02))),
    "own scheduler": tuple(
        own(partial(optim.SGD, lr=lr), partial(lr_scheduler.StepLR, step_size=3, gamma=lr)) for lr in (0.3, 0.5)
    ),
    "own new scheduler": (own(optim.SGD), own(optim.SGD, partial(lr_scheduler.ExponentialLR, gamma=0.5), "epoch")),
    "own plateau": tuple(own(partial(optim.SGD, lr=lr), plateau, "epoch") for lr in (0.1, 0.03)),
}


@pytest.mark.parametrize("name", APPLIED)
@pytest.mark.slow
def test_each_applied_value_is_what_a_run_of_the_new_config_has_at_that_step(name):
    old, new = APPLIED[name]
    options = {"callbacks": lambda: [lx.StepDecay(0.5, every=2)], "max_epochs": 4, "limit_val_batches": 1}
    first = 16 if "plateau" in name else 8  # a plateau has cut the rate by then
    fit("run", model=old, crash=first + 1, resume=SELDOM, **options)
    with pytest.warns(UserWarning, match=f"The new optimizer config applies from step {first} on: .* was .* and is"):
        rows = values_of("run", model=new, crash=5, resume=APPLY, **options)
    rows |= values_of("run", model=new, resume=SELDOM, **options)  # the new config is on record
    expected = values_of(None, model=new, **options)
    assert list(rows) == list(range(first, 24))
    for step, row in rows.items():
        torch.testing.assert_close(row, expected[step], rtol=1e-12, atol=0, msg=f"step {step}")


class Linear(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, lr, decay):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        body = {"name": "sgd", "params": "net.0.*", "lr": lr, "momentum": 0.9}
        self.set_optimizer({"body": body, "head": {"name": "adamw", "weight_decay": decay, "scheduler": "cosine"}})
        self.set_loss("mse")

    def forward(self, x):
        return self.net(x)


def check_against_a_plain_loop(**options):
    batches = [(x, x.sum(1, keepdim=True)) for x in torch.randn(8, 5, 4, generator=torch.Generator().manual_seed(1))]
    net = copy.deepcopy(Linear(0.1, 0).net)
    body, head = optim.SGD(net[0].parameters(), 0.1, momentum=0.9), optim.AdamW(net[1].parameters())
    for step, (x, y) in enumerate(batches):
        body.param_groups[0]["lr"] = 0.02 if step < 3 else 0.005
        head.param_groups[0].update(lr=1e-3 * (1 + math.cos(math.pi * step / 8)) / 2, weight_decay=0 if step < 3 else 9)
        net.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        body.step(), head.step()

    resume, data = lx.AutoResume("run", every=3, on_change="apply"), DataLoader(batches, None)
    with pytest.raises(Crash):
        make_trainer(max_epochs=1, callbacks=[resume, At(4)], **options).fit(Linear(0.02, 0), data)
    with caught():
        make_trainer(max_epochs=1, callbacks=[resume], **options).fit(model := Linear(0.005, 9), data)
    torch.testing.assert_close(model.net.state_dict(), net.state_dict())


def test_the_moments_stay_as_in_a_plain_loop():
    check_against_a_plain_loop()


@pytest.mark.two_ranks
def test_the_moments_stay_under_ddp():
    check_against_a_plain_loop(strategy="ddp", devices=2, use_distributed_sampler=False)


def test_without_a_change_apply_is_exact_and_silent():
    for crash in (9, None):
        resumed = fit("run", model=Supervised, crash=crash, resume=APPLY)
    assert_same(weights(resumed), weights(fit("straight", model=Supervised, resume=SELDOM)))


class Manual(lx.OptimizerMixin, Plain):
    def __init__(self, lr):
        super().__init__()
        self.automatic_optimization = False
        schedule = {"name": "linear", "warmup": 2}
        self.set_optimizer({"a": sgd(schedule, params="net.0.*", lr=lr), "b": sgd(schedule)})

    def training_step(self, batch):
        self.manual_backward(self.loss(batch))
        for one in (*self.optimizers(), *self.lr_schedulers()):
            one.step()
        self.zero_grad()


def test_under_manual_optimization_each_schedule_goes_on_from_its_own_count():
    fit("run", model=lambda: Manual(0.1), crash=5, max_epochs=2, resume=SELDOM)
    with pytest.warns(UserWarning, match="a.lr was 0.1 and is 0.01"):
        rows = values_of("run", model=lambda: Manual(0.01), max_epochs=2, resume=APPLY)
    expected = values_of(None, model=lambda: Manual(0.01), max_epochs=2)
    assert rows == {step: expected[step] for step in range(8, 24)}


def test_a_group_that_was_added_in_mid_run_follows_in_proportion():
    def model(lr):
        module = Supervised(sgd(lr=lr))
        vars(module)["backbone"] = module.net[0]
        return module

    options = {"callbacks": lambda: [BackboneFinetuning(0, initial_denom_lr=1)], "max_epochs": 1}
    fit("run", model=lambda: model(0.1), crash=5, resume=SELDOM, **options)
    with pytest.warns(UserWarning, match="lr was 0.1 and is 0.05"):
        rows = values_of("run", model=lambda: model(0.05), resume=APPLY, **options)
    assert [group["lr"] for group in rows[4]] == pytest.approx([0.05, 0.005])


REFUSED = {
    "name was 'sgd' and is 'adam'": (named(sgd()), named({"name": "adam", "lr": 0.2})),
    "no_decay was None and is True": (named(sgd()), named(sgd(no_decay=True))),
    "amsgrad was False and is True": (own(optim.Adam), own(partial(optim.Adam, amsgrad=True))),
    "momentum was 0 and is 0.9": (own(optim.RMSprop), own(partial(optim.RMSprop, momentum=0.9))),
    "scheduler.name was None and is 'plateau'": (named(sgd()), named(sgd("plateau"))),
    "factor was 1.0 and is 2": (named(partial(Scaled)), named(partial(Scaled, factor=2))),
}


@pytest.mark.parametrize("difference", REFUSED)
def test_what_cannot_be_applied_raises(difference):
    old, new = REFUSED[difference]
    fit("run", model=old, crash=2)
    with pytest.raises(ValueError, match="on_change='apply' can't apply") as raised:
        fit("run", model=new, crash=1, resume=APPLY)
    assert difference in str(raised.value)


def test_a_file_of_lightnings_has_no_config_to_compare_with():
    fit(None, max_epochs=1).save_checkpoint("stock.ckpt")
    with pytest.warns(UserWarning, match="records no config, so on_change='apply' can't tell"):
        fit("run", max_epochs=2, ckpt_path="stock.ckpt", resume=APPLY)


@pytest.mark.two_ranks
def test_it_applies_under_fsdp2():
    def run(lr, epochs):
        resume = lx.AutoResume("run", on_change="apply")
        model = Sharded({"name": "adamw", "lr": lr, "scheduler": {"name": "linear", "total": 14}})
        with caught():
            fsdp(max_epochs=epochs, callbacks=[resume]).fit(model, loader(own_batches()))
        return model

    run(0.1, 1)
    assert [rates[0] for rates in run(0.014, 2).rates] == pytest.approx([0.001 * left for left in range(7, 0, -1)])


def test_a_rate_that_swa_has_taken_over_cannot_be_applied():
    swa = {"callbacks": lambda: [StochasticWeightAveraging(0.01, 1)]}
    fit("run", model=named(sgd()), crash=2, **swa)
    with pytest.raises(ValueError, match=r"can't apply.*lr was 0\.1"):
        fit("run", model=named(sgd(lr=0.2)), crash=1, resume=APPLY, **swa)
