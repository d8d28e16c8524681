"""Following the advice on another tool's word gives what that tool would."""

import re

import pytest
import torch
import yaml
from torch import nn

import lightning_extras as lx
from tests.support.schedules import model_with


def advice(config):
    with pytest.raises(ValueError, match="[Ww]rite|Its optimizer") as caught:
        lx.MultiOptim.from_config(nn.Linear(2, 2), config)
    return str(caught.value)


def quoted(message):
    return yaml.safe_load(re.search("`(.*?)`", message)[1])


def rates(config, steps=20):
    multi, found = lx.MultiOptim.from_config(nn.Linear(2, 2), config, total_steps=steps), []
    for _ in range(steps):
        found.append(multi.get_lr(0, 0))
        multi.step()
    return [*found, multi.get_lr(0, 0)]


@pytest.mark.parametrize(
    ("word", "step", "rate"),
    [
        ({"warmup_ratio": 0.2}, 1, 0.5),
        ({"warmup_steps": 4}, 1, 0.5),
        ({"num_warmup_steps": 0.2}, 1, 0.5),
        ({"eta_min": "1e-2"}, 20, 0.01),
        ({"lr_end": 0.01}, 20, 0.01),
        ({"min_lr_rate": 0.25}, 20, 0.25),
        ({"num_training_steps": 40}, 20, 0.5),
    ],
)
def test_words_of_schedules(word, step, rate):
    for config in ({"scheduler": {"name": "cosine", **word}}, {"scheduler": "cosine", **word}):
        fix = quoted(advice({"name": "sgd", **config}))
        assert rates({"name": "sgd", "lr": 1, "scheduler": {"name": "cosine", **fix}})[step] == pytest.approx(rate)


def test_min_lr_in_another_place_leads_to_the_option():
    for config in ({"min_lr": 1e-4}, {"scheduler": {"name": "one_cycle", "min_lr": 1e-4}}):
        assert quoted(advice({"name": "sgd", **config})) == {"options": {"min_lr": 1e-4}}


def test_a_share_as_the_warm_up_leads_to_a_percentage():
    with pytest.raises(ValueError, match="For that share of the run, write '6%'"):
        model_with({"name": "cosine", "warmup": 0.06})


@pytest.mark.slow
def test_adamw_torch_leads_to_the_optimizer_of_hugging_faces_trainer():
    from transformers import TrainingArguments

    config = yaml.safe_load(re.search(r"\{.*\}", advice("adamw_torch"))[0])
    ours = lx.MultiOptim.from_config(nn.Linear(2, 2), config, total_steps=2)[0].optim.param_groups[0]
    theirs = TrainingArguments(use_cpu=True)
    assert (ours["lr"], ours["weight_decay"]) == (theirs.learning_rate, theirs.weight_decay)
    assert (ours["betas"], ours["eps"]) == ((theirs.adam_beta1, theirs.adam_beta2), theirs.adam_epsilon)
    assert (config["clip_norm"], config["scheduler"]) == (theirs.max_grad_norm, theirs.lr_scheduler_type)


@pytest.mark.parametrize("name", ["constant_with_warmup", "cosine_with_min_lr", "warmup_stable_decay", "warmup_linear"])
def test_names_of_schedules_lead_to_a_spec_that_reaches_the_rate(name):
    fix = yaml.safe_load(re.search(r"\{.*\}", advice({"name": "sgd", "scheduler": name}))[0])
    assert max(rates({"name": "sgd", "lr": 1, "scheduler": fix})) == 1


@pytest.mark.parametrize("name", ["focal_loss", "FocalLoss", "sigmoid_focal_loss"])
def test_focal_leads_to_the_loss_of_logits(name):
    with pytest.raises(ValueError, match="Write `focal`, which takes logits"):
        lx.build_loss(name)


def test_focal_as_a_metric_and_psnr_as_a_loss():
    logits, labels = torch.randn(8, 3), torch.arange(8) % 3
    metric = lx.build_metric("focal", from_logits=True)
    torch.testing.assert_close(metric(logits, labels), lx.build_loss("focal")(logits, labels))
    with pytest.raises(ValueError, match="That is a metric, and better when higher"):
        lx.build_loss("psnr")
