"""Exact resumes of the package's own optimizers, schedules and epoch values."""

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from torch.optim import lr_scheduler

import lightning_extras as lx
from tests.support.resuming import Alternating, Plain, Supervised, assert_exact, assert_same, fit, outcome

pytestmark = pytest.mark.slow

SCHEDULES = [
    *({"name": name, "warmup": "20%"} for name in ("cosine", "wsd", "inverse_sqrt")),
    {"name": "one_cycle"},
    {"name": "cosine", "interval": "epoch", "warmup": 4},
    {"name": "step", "interval": "epoch", "options": {"step_size": 1}},
    {"name": "multistep", "interval": "step", "warmup": "1 epoch", "options": {"milestones": [2, 7]}},
    {"name": "exponential", "interval": "step", "options": {"gamma": 0.9}},
    {"name": "plateau", "monitor": "val_loss", "warmup": 4, "options": {"patience": 0, "threshold": 0.9}},
    {"name": "plateau", "monitor": "train_loss", "options": {"patience": 0, "threshold": 0.9}},
]


def decaying():
    return [lx.StepDecay(0.5, every=1), LearningRateMonitor("step")]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule["name"])
def test_schedules_under_step_decay(schedule):
    optimizer = {"name": "adamw", "lr": 0.05, "no_decay": True, "scheduler": schedule}
    straight = assert_exact(model=lambda: Supervised(optimizer), callbacks=decaying)
    assert {"train_loss", "train_accuracy", "val_loss", "val_accuracy"} <= set(straight.callback_metrics)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_steps": 17}, {"accumulate_grad_batches": 2, "val_check_interval": 3, "crashes": (5, 4, 5)}],
    ids=str,
)
def test_two_optimizers(options):
    assert_exact(model=Supervised, callbacks=decaying, **options)


def test_multi_optim_from_a_plain_module():
    def configure(module):
        first, last = torch.optim.Adam(module.net[:2].parameters()), torch.optim.SGD(module.net[2:].parameters(), 0.1)
        pairs = [
            lx.OptimSched(first, lr_scheduler.CosineAnnealingLR(first, 18)),
            lx.OptimSched(last, lr_scheduler.StepLR(last, 1), sched_on_epoch=True),
        ]
        return lx.MultiOptim(pairs).to_lightning()

    assert_exact(model=lambda: Plain(configure), callbacks=decaying)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("same_batch", [False, True])
def test_alternating(same_batch, accumulate):
    assert_exact(crashes=(5, 4, 5), model=lambda: Alternating(same_batch), accumulate_grad_batches=accumulate)


def test_a_raised_max_epochs_continues_with_the_same_decay():
    options = {"model": lambda: Supervised({"name": "adam", "scheduler": SCHEDULES[-2]}), "callbacks": decaying}
    parts = [fit("run", max_epochs=epochs, **options) for epochs in (1, 2, 4)]
    straight = fit("straight", max_epochs=4, **options)
    for key in ("weights", "optimizers", "metrics", "logged"):
        assert_same(outcome(*parts)[key], outcome(straight)[key])


def test_a_changed_config_raises_before_anything_is_loaded():
    fit("run", model=lambda: Supervised({"name": "AdamW", "lr": "1e-2", "scheduler": "cosine"}), crash=4)
    changed = Supervised({"name": "adamw", "lr": 0.02, "scheduler": {"name": "cosine", "warmup": 2}})
    before = changed.net[0].weight.clone()
    with pytest.raises(ValueError, match=r"lr was 0\.01 and is 0\.02; .*warmup was None and is"):
        fit("run", model=lambda: changed)
    assert changed.net[0].weight.equal(before)
    respelt = {"name": "adam_w", "lr": 0.01, "scheduler": {"name": "Cosine"}}
    assert fit("run", model=lambda: Supervised(respelt)).global_step == 18
