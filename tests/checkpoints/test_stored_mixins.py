"""`format_1_mixins.pt` is what `fit(crash=10)` left in release 0.1.0. It must never be written again."""

import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

import lightning_extras as lx
from tests.optim.plain import loader
from tests.support import make_trainer

STORED = Path(__file__).with_name("format_1_mixins.pt")
OPTIMIZER = {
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


class Net(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, optimizer, loss, metrics):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
        for param in self.parameters():  # no generator, whose stream another torch may change
            param.data = torch.arange(param.numel()).sin().view_as(param)
        self.set_optimizer(optimizer)
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        return self.net(x)


class Notes(L.Callback):
    def __init__(self, crash):
        self.crash, self.epochs = crash, {}

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.crash:
            raise InterruptedError

    def on_train_epoch_end(self, trainer, _):
        self.epochs[trainer.current_epoch] = dict(trainer.callback_metrics)


def fit(folder="run", crash=None):
    model, notes = Net(OPTIMIZER, {"name": "huber", "scale": 2}, ["mae", "r2_score"]), Notes(crash)
    batches = [(rows[:, :4], rows[:, 4:]) for rows in torch.arange(7 * 36.0).square().cos().view(7, 6, 6)]
    callbacks = [lx.StepDecay(0.5, every=1), lx.AutoResume(folder, every=10), notes]
    make_trainer(max_epochs=3, callbacks=callbacks).fit(model, loader(batches))
    return model, notes.epochs


def test_it_resumes_with_its_schedules_decay_and_epoch_values():
    Path("run").mkdir()
    shutil.copy(STORED, "run/step_10_epoch_1.pt")
    (resumed, later), (straight, every) = fit(), fit("straight")
    assert list(later) == [1, 2]
    # Not to the last bit, since another processor wrote the file.
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=1e-4, atol=1e-5)
    for epoch, values in later.items():
        assert {key: float(value) for key, value in values.items()} == pytest.approx(
            {key: float(value) for key, value in every[epoch].items()}, rel=1e-4
        )


def test_its_hyperparameters_build_the_same_module():
    assert Net.load_from_checkpoint(STORED, weights_only=True).optimizer_plan() == fit()[0].optimizer_plan()
