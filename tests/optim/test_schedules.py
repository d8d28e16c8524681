import math

import pytest
import torch
from lightning.pytorch.callbacks import Callback, GradientAccumulationScheduler, ModelCheckpoint

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import ddp
from tests.support.regression import CONFIG, ByHand, Configured, loader, make_batches, make_net, two
from tests.support.schedules import CLASSES, FORMULAS, model_with, torch_rates


def rates_of(scheduler, batches=None, **options):
    model = model_with(scheduler)
    make_trainer(**(options or {"max_epochs": 3})).fit(model, batches or loader())
    return model.first_rates


def warm_up(updates):
    return [0.1 * (t + 1) / updates for t in range(updates)]


def cosine(total, warmup=0):
    span = total - warmup
    return warm_up(warmup) + [0.1 * (1 + math.cos(math.pi * t / span)) / 2 for t in range(span)]


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize(("spec", "factor"), FORMULAS)
def test_a_schedule_follows_its_formula(spec, factor, warmup):
    expected = warm_up(warmup) + [0.1 * factor(t, 21 - warmup) for t in range(21 - warmup)]
    assert rates_of(spec | {"warmup": warmup}) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("warmup", [0, 5])
@pytest.mark.parametrize(("spec", "make"), CLASSES)
def test_a_schedule_equals_torchs_class(spec, make, warmup):
    expected = warm_up(warmup) + torch_rates(lambda optimizer: make(optimizer, 21 - warmup), 21 - warmup)
    assert rates_of(spec | {"warmup": warmup, "interval": "step"}) == expected


def test_warm_up_counts_updates_under_a_per_epoch_schedule():
    spec = {"name": "exponential", "gamma": 0.5, "interval": "epoch"}
    assert rates_of(spec | {"warmup": 3}) == warm_up(3) + [0.1] * 4 + [0.05] * 7 + [0.025] * 7
    assert rates_of(spec | {"warmup": "1 epoch"}) == warm_up(7) + [0.1] * 7 + [0.05] * 7
    by_epoch = rates_of({"name": "linear", "interval": "epoch", "warmup": "1 epoch"}, max_epochs=5)
    assert by_epoch[7::7] == pytest.approx([0.1, 0.075, 0.05, 0.025])


def test_plateau_waits_for_the_warm_up():
    spec = {"name": "plateau", "monitor": "flat_epoch", "patience": 0, "factor": 0.5, "warmup": 9}
    assert rates_of(spec, max_epochs=4) == warm_up(9) + [0.1] * 12 + [0.05] * 7
    per_step = rates_of(spec | {"monitor": "flat_step", "interval": "step", "warmup": 2}, max_steps=6)
    assert per_step == [0.05, 0.1, 0.1, 0.1, 0.05, 0.025]


def test_plateau_counts_only_the_epochs_that_validate():
    class Validated(Configured):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 1.0, batch_size=1)

    model = Validated({"name": "sgd", "lr": 0.1, "scheduler": {"name": "plateau", "patience": 0, "factor": 0.5}})
    make_trainer(max_epochs=7, check_val_every_n_epoch=2).fit(model, loader(), loader())
    assert model.first_rates[::7] == [0.1] * 4 + [0.05] * 2 + [0.025]


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({"max_epochs": 4, "accumulate_grad_batches": 3}, 12),
        ({"max_epochs": 4, "limit_train_batches": 5}, 20),
        ({"max_epochs": 4, "limit_train_batches": 0.6}, 16),
        ({"max_steps": 16}, 16),
        ({"max_steps": 100, "max_epochs": 4}, 28),
        ({"max_epochs": 2, "callbacks": [GradientAccumulationScheduler({1: 7})]}, 8),
    ],
)
def test_percentages_and_the_total_fit_the_run(options, total):
    assert rates_of({"name": "cosine", "warmup": "25 %"}, **options) == cosine(total, total // 4)


def test_a_schedule_holds_its_last_rate_past_its_total():
    with pytest.warns(UserWarning, match="has run out, and training goes on at the rate 0") as caught:
        assert rates_of({"name": "cosine", "total": 10, "warmup": "20%"}) == cosine(10, 2) + [0] * 11
        assert rates_of({"name": "cosine", "total": "2 epochs"}) == cosine(14) + [0] * 7
    assert sum("has run out" in str(item.message) for item in caught) == 2
    assert len(set(rates_of({"name": "one_cycle", "total": 10})[9:])) == 1


class Stream:
    def __iter__(self):
        return iter(make_batches())


def test_a_run_of_unknown_length_asks_for_total():
    with pytest.raises(ValueError, match=r"optimizer\.scheduler: cosine can't be counted.*Give `total`"):
        rates_of("cosine", Stream())
    assert rates_of({"name": "cosine", "total": 21, "warmup": "10%"}, Stream()) == cosine(21, 2)
    assert rates_of("cosine", Stream(), max_steps=10) == cosine(10)
    assert rates_of({"name": "constant", "warmup": 2}, Stream()) == warm_up(2) + [0.1] * 19


def test_a_warm_up_longer_than_the_run_is_refused_except_in_a_trial():
    with pytest.raises(ValueError, match=r"scheduler\.warmup: '22 steps' is longer than the 21 updates of the run"):
        rates_of({"name": "cosine", "warmup": 22})
    assert rates_of({"name": "cosine", "warmup": 22}, fast_dev_run=2) == warm_up(22)[:2]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cosin", r"optimizer\.scheduler: unknown name 'cosin'\. Did you mean 'cosine'"),
        ({"name": "step", "step_size": 2}, "step needs an interval"),
        ({"name": "step", "interval": "epoch"}, "step needs 'step_size'"),
        ({"name": "step", "interval": "epoch", "step_size": 0}, "step_size: 0 is too small"),
        ({"name": "cosine", "interval": "epochs"}, "Did you mean 'epoch'"),
        ({"name": "cosine", "warmpu": 3}, "no option 'warmpu'.*'warmup'"),
        ({"name": "cosine", "warmup": 0.05}, "0.05 is not a whole number of steps.*'5%'"),
        ({"name": "cosine", "warmup": -1}, "warmup: -1 must be zero or more"),
        ({"name": "cosine", "warmup": 11, "total": 10}, "longer than the 10 updates of `total`"),
        ({"name": "cosine", "total": 0}, "total: 0 must be more than zero"),
        ({"name": "cosine", "final": 2}, "final .* 2 is too large"),
        ({"name": "cosine", "monitor": "val_loss"}, "cosine can't watch 'val_loss'"),
        ({"name": "one_cycle", "total_steps": 5}, "Use the field `total`"),
        ({"name": "plateau", "mode": "minimum"}, "optimizer.scheduler: mode minimum"),
    ],
)
def test_a_bad_spec_is_refused_when_the_module_is_built(spec, message):
    with pytest.raises(ValueError, match=message):
        model_with(spec)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("warmup", [3, 10])
@pytest.mark.parametrize("spec", [FORMULAS[3][0], *(spec | {"interval": "step"} for spec, _ in CLASSES)])
def test_a_resume_goes_on_along_the_schedule(spec, warmup):
    spec = spec | {"warmup": warmup}
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = rates_of(spec, max_epochs=3, callbacks=saver, enable_checkpointing=True)
    make_trainer(max_epochs=3).fit(model := model_with(spec), loader(), ckpt_path="epoch=0.ckpt", weights_only=True)
    assert model.first_rates == whole[7:]


@pytest.mark.parametrize("name", ["cosine", "one_cycle"])
def test_a_longer_run_stretches_a_finished_schedule(name):
    spec = {"name": name, "warmup": 2}
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model_with(spec), loader())
    trainer.save_checkpoint("done.ckpt")
    make_trainer(max_epochs=3).fit(model := model_with(spec), loader(), ckpt_path="done.ckpt")
    assert model.first_rates == rates_of(spec)[7:]


def test_a_second_fit_of_one_trainer_schedules_what_is_left():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(model := model_with("cosine"), loader())
    trainer.fit_loop.max_epochs = 3
    trainer.fit(model, loader())
    assert model.first_rates == cosine(7) + cosine(14)


def scheduler_positions(model):
    trainer = make_trainer(max_epochs=2)
    trainer.fit(model, loader())
    return [(config.scheduler.base_lrs, config.scheduler.last_epoch) for config in trainer.lr_scheduler_configs]


def test_lightnings_schedulers_have_base_lrs_and_last_epoch():
    def plateau(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        return [(optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), True)]

    assert scheduler_positions(model_with({"name": "cosine", "warmup": 3})) == [([0.1], 14)]
    assert scheduler_positions(model_with({"name": "cosine", "warmup": 3, "interval": "epoch"})) == [([0.1], 2)] * 2
    assert scheduler_positions(Configured(CONFIG)) == scheduler_positions(ByHand(two)) == [([0.1], 14), ([0.01], 2)]
    assert scheduler_positions(ByHand(plateau)) == [([0.1], 2)]


@pytest.mark.parametrize("decay", [1.0, 0.5])
def test_a_written_rate_lasts_under_a_relative_schedule_and_one_update_under_a_curve(decay):
    class Writing(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                trainer.optimizers[0].param_groups[0]["lr"] = 0.5

    def rates(spec):
        return rates_of(spec, max_steps=3, callbacks=[lx.StepDecay(decay, first=0), Writing()])

    assert rates({"name": "exponential", "interval": "step", "gamma": 0.5}) == [0.1 * decay, 0.5, 0.25]
    assert rates("constant") == [0.1 * decay, 0.5, 0.1 * decay]


def test_a_curve_keeps_a_tensor_rate_and_equals_lambda_lr():
    def sgd():
        return {"name": "sgd", "lr": torch.tensor(0.013)}

    multi = lx.MultiOptim.from_config(make_net(), sgd() | {"scheduler": "linear"}, total_steps=30)
    rate, plain = multi[0].optim.param_groups[0]["lr"], lx.build_optimizer(make_net(), sgd())
    scheduler = torch.optim.lr_scheduler.LambdaLR(plain, lambda step: 1 - step / 30)
    for _ in range(30):
        multi.step()
        plain.step()
        scheduler.step()
        assert torch.equal(rate, plain.param_groups[0]["lr"])


def test_from_config_takes_the_length():
    config = {"name": "sgd", "lr": 0.1, "scheduler": {"name": "cosine", "warmup": "1 epoch"}}
    multi, rates = lx.MultiOptim.from_config(make_net(), config, total_steps=12, steps_per_epoch=4), []
    for _ in range(12):
        rates.append(multi.get_lr(0, 0))
        multi.step()
    assert rates == cosine(12, 4)


@pytest.mark.two_ranks
def test_under_ddp_the_length_is_that_of_one_ranks_share():
    model = model_with({"name": "cosine", "warmup": "25%"})
    ddp(use_distributed_sampler=True).fit(model, torch.utils.data.DataLoader(make_batches(8)))
    assert model.first_rates == cosine(8, 2)
