import math

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import CONFIG_FOR_FSDP, Sharded, fsdp, full, own_batches
from tests.support.regression import CONFIG, ByHand, Configured, Recording, loader, loss_of, two
from tests.support.schedules import CLASSES, FORMULAS, model_with


class Stock(Recording):
    """A scheduler that overwrites the rate, with none of our classes."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return [optimizer], [{"scheduler": self.scheduler, "interval": "step"}]


class Manual(Stock):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(loss_of(self.net, batch))
        self.optimizers().step()
        self.scheduler.step()


MODELS = [
    Stock,
    Manual,
    lambda: ByHand(two),
    lambda: Configured(CONFIG),
    lambda: Configured("adam"),
    *(lambda spec=spec: model_with(spec | {"interval": "step", "warmup": 9}) for spec, _ in [FORMULAS[3], *CLASSES]),
]


def fit(model, *callbacks, ckpt_path=None, **options):
    make_trainer(max_epochs=4, callbacks=list(callbacks), **options).fit(model, loader(), ckpt_path=ckpt_path)
    return model.rates


@pytest.mark.parametrize("make", MODELS)
def test_it_multiplies_any_schedule_once_also_after_a_resume(make):
    expected = [[rate * 0.75 ** (step // 7) for rate in rates] for step, rates in enumerate(fit(make()))]
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    assert fit(make(), lx.StepDecay(every=1), saver, enable_checkpointing=True) == expected
    assert fit(make(), lx.StepDecay(every=1), ckpt_path="saved/epoch=1.ckpt") == expected[14:]


def test_it_multiplies_plateau():
    model = model_with({"name": "plateau", "monitor": "flat_epoch", "patience": 0, "factor": 0.5})
    assert [rates[0] for rates in fit(model, lx.StepDecay(0.1, 2))[::7]] == pytest.approx([0.1, 0.1, 0.005, 0.0025])


def test_a_second_fit_of_a_kept_optimizer_starts_undecayed():
    class Keeps(Recording):
        def configure_optimizers(self):
            return vars(self).setdefault("kept", torch.optim.SGD(self.parameters(), lr=0.1))

    model, decay = Keeps(), lx.StepDecay(0.5, "2 epochs", first=0)
    fit(model, decay)
    assert fit(model, decay) == ([[0.05]] * 14 + [[0.025]] * 14) * 2


@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_a_rate_monitor_that_comes_first_sees_it(interval):
    monitor = LearningRateMonitor(interval)
    rates = fit(Stock(), monitor, lx.StepDecay(0.5, 1, 0), logger=CSVLogger("."), log_every_n_steps=1)
    assert monitor.lrs["lr-SGD"] == [rate for (rate,) in rates[:: 7 if interval == "epoch" else 1]]


def test_two_decays_multiply_and_leave_the_scheduler_as_it_was():
    model = Stock()
    assert fit(model, lx.StepDecay(0.5, 1), lx.StepDecay(0.5, 2))[14] == [0.1 * (1 / 15) / 8]
    assert "step" not in vars(model.scheduler)


def test_a_scheduler_that_lightning_does_not_know_draws_a_warning():
    class Hidden(Manual):
        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    with pytest.warns(UserWarning, match="Return that scheduler"):
        fit(Hidden(), lx.StepDecay())


def test_the_often_copied_formula_is_first_zero():
    for epoch in range(35):
        assert lx.step_decay(epoch, 0.1, 0.75, 10, first=0) == 0.1 * 0.75 ** math.floor(1 + epoch / 10)
        assert lx.step_decay(epoch + 1, 0.1, 0.75, 10, first=1) == 0.1 * 0.75 ** math.floor(1 + epoch / 10)


@pytest.mark.parametrize("options", [{"drop": 0}, {"drop": 75}, {"every": 0}, {"every": "5 steps"}, {"first": -1}])
def test_bad_settings_are_named(options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"StepDecay: {name}: {value!r}"):
        lx.StepDecay(**options)


@pytest.mark.two_ranks
@pytest.mark.parametrize("sharded_files", [True, False])
def test_under_fsdp2_a_resume_has_the_same_rates_and_weights(sharded_files):
    """Only the undisturbed run has the monitors, which must change nothing."""
    callbacks = [lx.StepDecay(every=1, first=0), lx.Histograms(), lx.HealthMonitor(every=7)]
    trainer = fsdp(callbacks=callbacks, logger=TensorBoardLogger(".", "fsdp", ""))
    trainer.fit(whole := Sharded(CONFIG_FOR_FSDP), loader(own_batches()))
    trainer = fsdp(sharded_files, max_epochs=1, callbacks=lx.StepDecay(every=1, first=0))
    trainer.fit(Sharded(CONFIG_FOR_FSDP), loader(own_batches()))
    trainer.save_checkpoint("half.ckpt")
    trainer = fsdp(sharded_files, callbacks=lx.StepDecay(every=1, first=0))
    trainer.fit(resumed := Sharded(CONFIG_FOR_FSDP), loader(own_batches()), ckpt_path="half.ckpt")
    assert resumed.rates == whole.rates[7:]
    torch.testing.assert_close(full(resumed), full(whole), rtol=0, atol=0)
