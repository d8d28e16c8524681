"""A rate, a decay or a limit that a config names reaches the update, or is refused."""

import lightning as L
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch import nn

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.ranks import FsdpOnCpu, Sharded, ddp, fsdp
from tests.support.regression import Configured, loader, make_batches
from tests.support.resuming import At, expect_crash
from tests.support.schedules import model_with


def rates_of(make_model, *loaders, crash=None, **options):
    """Return the first group's rate in each update of a run, which may be resumed once."""
    rates = []
    for crashes in [[At(crash)], []] if crash else [[]]:
        callbacks = [lx.AutoResume("run", every=1), *crashes] if crash else []
        trainer = make_trainer(callbacks=callbacks, **options)
        with expect_crash(crashes):
            trainer.fit(model := make_model(), *loaders)
        rates[trainer.global_step - len(model.rates) :] = model.first_rates
    return rates


@pytest.mark.parametrize("crash", [None, 5])
@pytest.mark.parametrize(
    ("fields", "milestones", "drops"),
    [
        ({"interval": "step"}, ["50%", "75%"], [8, 12]),
        ({"interval": "step"}, [2, "1 epoch", "10 steps"], [2, 4, 10]),
        ({"interval": "step", "warmup": 1}, ["50%"], [8]),
        ({"interval": "epoch"}, ["50%", 3], [8, 12]),
    ],
)
def test_milestones_take_durations(fields, milestones, drops, crash):
    spec = {"name": "multistep", "milestones": milestones, **fields}
    rates = rates_of(lambda: model_with(spec), loader(make_batches(4)), crash=crash, max_epochs=4)
    assert rates == pytest.approx([0.1 * 0.1 ** sum(step >= drop for drop in drops) for step in range(16)])


@pytest.mark.parametrize(("milestones", "words"), [([0.5], "write '50%'"), ("50%", "not a list"), (["half"], "half")])
def test_a_milestone_that_would_never_come_is_refused(milestones, words):
    with pytest.raises(ValueError, match=f"milestones.*{words}"):
        model_with({"name": "multistep", "interval": "step", "milestones": milestones})


class Stuck(Configured):
    def __init__(self, value, **options):
        super().__init__({"name": "sgd", "lr": 1.0, "scheduler": {"name": "plateau", "patience": 0, **options}})
        self.value = value

    def validation_step(self, batch):
        self.log("val_loss", self.value, batch_size=1)


@pytest.mark.parametrize("value", [-1.0, 1.0])
@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_value_that_is_stuck_is_a_plateau_whatever_its_sign(value, mode):
    rates = rates_of(lambda: Stuck(value, mode=mode), loader(make_batches(1)), loader(), max_epochs=4)
    assert rates == pytest.approx([1, 1, 0.1, 0.01])


@pytest.mark.parametrize("crash", [None, 4, 6])
def test_a_plateau_counts_only_the_epochs_that_validate(crash):
    options = {"max_epochs": 9, "check_val_every_n_epoch": None, "val_check_interval": 5}
    rates = rates_of(lambda: Stuck(1.0), loader(make_batches(2)), loader(), crash=crash, **options)
    assert rates == pytest.approx([1] * 10 + [0.1] * 6 + [0.01] * 2)  # it validates after 5, 10 and 15 batches


class Slope(lx.OptimizerMixin, L.LightningModule):
    def __init__(self, slope, dtype=torch.float32):
        super().__init__()
        self.weight, self.slope = nn.Parameter(torch.zeros(400, dtype=dtype)), slope
        self.set_optimizer({"name": "sgd", "lr": 1.0, "clip_norm": 1.0})

    def training_step(self, batch):
        return (self.weight.float() * self.slope).sum()


def check_clipping(slope, dtype=torch.float32, make=make_trainer):
    make(max_steps=3).fit(model := Slope(slope, dtype), loader())
    assert model.weight.float().norm().item() == pytest.approx(3, rel=1e-2)


@pytest.mark.parametrize(("slope", "dtype"), [(1e20, torch.float32), (1e20, torch.bfloat16), (1e4, torch.float16)])
def test_clipping_keeps_gradients_whose_norm_overflows(slope, dtype):
    check_clipping(slope, dtype)


@pytest.mark.in_child
@pytest.mark.parametrize("like", ["cuda", "mps"])
def test_it_does_so_without_a_wait(like):
    install(like)
    for slope in (1, 1e20):
        check_clipping(slope, make=make_device_trainer)


class Tunable(Configured):
    def __init__(self, lr=0.1, weight_decay=0.0):
        super().__init__({"name": "sgd", "lr": lr, "weight_decay": weight_decay})
        self.save_hyperparameters()


def test_a_rate_that_is_assigned_later_is_used():
    (model := Tunable()).hparams.lr = 0.5
    assert rates_of(lambda: model, loader(), max_steps=1) == [0.5]


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize("update_attr", [False, True])
def test_the_finders_suggestion_is_applied_once(update_attr):
    model, trainer = Tunable(), make_trainer(max_steps=1)
    finder = Tuner(trainer).lr_find(model, loader(), num_training=20, update_attr=update_attr)
    model.hparams.lr = suggestion = finder.suggestion()
    model.rates.clear()
    trainer.fit(model, loader())
    assert model.first_rates == pytest.approx([suggestion])


def test_another_setting_that_is_assigned_later_is_refused():
    (model := Tunable()).hparams.weight_decay = 0.1
    with pytest.raises(ValueError, match=r"hparams\.weight_decay: was 0\.0 .* now 0\.1.*set_optimizer"):
        make_trainer(max_steps=1).fit(model, loader())
    model.set_optimizer({"name": "sgd", **model.hparams})
    (trainer := make_trainer(max_steps=1)).fit(model, loader())
    assert trainer.optimizers[0].param_groups[0]["weight_decay"] == 0.1


def decayed(model, optimizer):
    params = {param for group in optimizer.param_groups if group["weight_decay"] for param in group["params"]}
    return [name for name, param in model.named_parameters() if param in params]


def test_no_decay_auto_spares_marked_parameters_and_norms_of_any_rank():
    class ChannelRMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(1, 4, 1))

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm((4, 4)), ChannelRMSNorm(), nn.Linear(4, 4))
    model[3].weight._no_weight_decay = True
    assert decayed(model, lx.build_optimizer(model, "adamw", no_decay="auto")) == ["0.weight"]


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*CPU")  # torch's, about FSDP
def test_both_kinds_of_fsdp_keep_the_parameters_ranks_and_marks():
    config = {"name": "adamw", "no_decay": "auto", "groups": {"vectors": {"ndim": 1, "lr": 0.5}}}
    for model, trainer in [
        (Configured(config), ddp(strategy=FsdpOnCpu(), max_steps=1)),
        (Sharded(config), fsdp(max_steps=1)),
    ]:
        model.net[2].weight._no_weight_decay = True
        trainer.fit(model, loader())
        assert decayed(model, trainer.optimizers[0]) == ["net.0.weight"]
        assert sum(len(group["params"]) for group in trainer.optimizers[0].param_groups if group["lr"] == 0.5) == 2
    with pytest.raises(ValueError, match="use_orig_params=True"):
        ddp(strategy=FsdpOnCpu(use_orig_params=False), max_steps=1).fit(Configured(config), loader())
