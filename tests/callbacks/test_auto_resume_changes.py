"""A changed config at a resume: what is noticed, what a checkpoint records, and `on_change="apply"`."""

import copy
import math
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint, StochasticWeightAveraging
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import Observer, make_trainer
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


class Values(Observer, L.Callback):
    """Notes each group's values at each update."""

    notes = ("rows",)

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


class Factor:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


def own_steps(kind, *arguments, **options):
    return own(optim.SGD, lambda optimizer: kind(optimizer, *arguments, **options))


def own_plateau(factor):
    return named(
        sgd({"name": lambda optimizer: plateau(optimizer, factor=factor), "interval": "epoch", "monitor": "val_loss"})
    )


IN_A_SCHEDULER = {
    "T_max": [own_steps(lr_scheduler.CosineAnnealingLR, length) for length in (12, 18)],
    "total_steps": [own_steps(lr_scheduler.OneCycleLR, 0.1, length) for length in (12, 18)],
    "gamma": [own_steps(lr_scheduler.StepLR, 3, gamma) for gamma in (0.5, 0.9)],
    "milestones": [own_steps(lr_scheduler.MultiStepLR, milestones) for milestones in ([3, 14], [3, 5, 10])],
    "function": [own_steps(lr_scheduler.LambdaLR, lambda step, end=end: 1 - step / end) for end in (12, 18)],
    "rate": [own_steps(lr_scheduler.LambdaLR, Factor(rate)) for rate in (0.5, 0.9)],
    "scheduler: gamma": [named(sgd(steps(lambda one, k=k: lr_scheduler.ExponentialLR(one, k)))) for k in (0.5, 0.9)],
    "scheduler: class": [
        named(sgd(steps(lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)))),
        named(sgd(steps(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 18)))),
    ],
    "scheduler: function": [
        named(sgd(steps(lr_scheduler.LambdaLR) | {"lr_lambda": lambda step, end=end: 1 - step / end}))
        for end in (12, 18)
    ],
}


@pytest.mark.parametrize("option", IN_A_SCHEDULER)
@pytest.mark.slow
def test_a_change_in_the_users_own_scheduler_is_applied(option):
    old, new = IN_A_SCHEDULER[option]
    fit("run", model=old, crash=9, resume=SELDOM)
    with pytest.warns(UserWarning, match=f"{option} was .* and is"):
        rows = values_of("run", model=new, crash=5, resume=SELDOM)
    rows |= values_of("run", model=new, resume=SELDOM)  # the new option is on record
    expected = values_of(None, model=new)
    torch.testing.assert_close(rows, {step: expected[step] for step in range(8, 18)}, rtol=1e-12, atol=0)


def test_a_plateau_from_a_function_keeps_its_cuts_and_takes_the_new_factor():
    fit("run", model=own_plateau(0.5), max_epochs=2, resume=SELDOM)
    with pytest.warns(UserWarning, match="factor was 0.5 and is 0.1"):
        rows = values_of("run", model=own_plateau(0.1), max_epochs=4, resume=SELDOM)
    cut = rows[12][0]["lr"]
    assert cut in (0.05, 0.025) and rows[18][0]["lr"] == pytest.approx(cut / 10)


def test_a_scheduler_that_cannot_take_a_change_raises():
    fit("run", model=own(optim.SGD, plateau, "epoch"), crash=2)
    with pytest.raises(ValueError, match="AutoResume: can't apply this change .*mode was 'min' and is 'max'"):
        fit("run", model=own(optim.SGD, partial(plateau, mode="max"), "epoch"), crash=1)


@pytest.mark.parametrize("model", [lambda lr: named(sgd("cosine", lr=lr)), lambda lr: own(partial(optim.SGD, lr=lr))])
@pytest.mark.parametrize("source", ["AutoResume", "ModelCheckpoint beside it", "Lightning alone"])
def test_a_changed_config_with_a_ckpt_path_is_refused_or_applied(model, source):
    best = ModelCheckpoint("best", every_n_train_steps=6)
    first = None if source == "Lightning alone" else "first"
    fit(
        first,
        model=model(0.1),
        crash=7,
        resume={"every": "1 epoch"},
        callbacks=lambda: [best],
        enable_checkpointing=True,
    )
    path = lx.latest_checkpoint("first" if source == "AutoResume" else "best")
    with pytest.raises(ValueError, match=r"optimizer config has changed.*lr was 0\.1 and is 0\.2"):
        fit("run", model=model(0.2), ckpt_path=path, crash=1)
    with caught():
        assert fit("same", model=model(0.1), ckpt_path=path, crash=1).global_step == 7
        rows = values_of("run", model=model(0.2), ckpt_path=path, resume=APPLY, crash=1)
    assert rows[6][0]["lr"] == pytest.approx(values_of(None, model=model(0.2))[6][0]["lr"])


def test_a_scheduler_in_a_file_of_lightnings_takes_the_programs_options():
    old, new = IN_A_SCHEDULER["T_max"]
    fit(None, model=old, max_epochs=1).save_checkpoint("stock.ckpt")
    with caught():
        rows = values_of("run", model=new, ckpt_path="stock.ckpt", crash=1)
    assert rows[6][0]["lr"] == pytest.approx(1e-3 * (1 + math.cos(math.pi * 6 / 18)) / 2)


def test_a_file_of_lightnings_has_no_config_to_compare_with():
    fit(None, max_epochs=1).save_checkpoint("stock.ckpt")
    with pytest.warns(UserWarning, match="records no config, so on_change='apply' sees only"):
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
