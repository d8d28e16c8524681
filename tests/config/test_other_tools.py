"""Following the advice on another tool's word gives what that tool would."""

import ast
import re

import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.resuming import Supervised, validation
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


def as_pasted_or_advised(build, config):
    """Return the result, and whether it took the spec from the error."""
    try:
        return build(config), False
    except ValueError as error:
        return build(ast.literal_eval(re.search(r"\{'name'.*\}", str(error))[0])), True


def test_torchtunes_component():
    config = {"_component_": "torch.optim.AdamW", "amsgrad": True, "lr": "3e-4"}
    optimizer = lx.build_optimizer(nn.Linear(2, 2), config)
    assert (type(optimizer), optimizer.defaults["lr"], optimizer.defaults["amsgrad"]) == (torch.optim.AdamW, 3e-4, True)
    loss, _ = as_pasted_or_advised(lx.build_loss, {"_component_": "torchtune.modules.loss.LinearCrossEntropyLoss"})
    logits, labels = torch.randn(2, 3, 3), torch.tensor([[0, 1, -100], [2, 2, 1]])
    torch.testing.assert_close(loss(logits, labels), nn.functional.cross_entropy(logits.mT, labels))


def rates_under(optimizer):
    rates = []
    note = LambdaCallback(on_train_epoch_start=lambda run, _: rates.append(run.optimizers[0].param_groups[0]["lr"]))
    make_trainer(max_epochs=4, callbacks=note).fit(Supervised(optimizer), validation(), validation())
    return rates


PLATEAU = {"_target_": "torch.optim.lr_scheduler.ReduceLROnPlateau", "factor": 0.5, "patience": 0, "threshold": 0.9}
HALVING = {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}}
COSINE = {"_component_": "torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup", "num_warmup_steps": 4}


@pytest.mark.parametrize(
    ("scheduler", "rates", "is_advised"),
    [
        ({"scheduler": PLATEAU, "monitor": "val_loss", "interval": "epoch", "frequency": 1}, [8, 8, 4, 2], False),
        ({"scheduler": PLATEAU, "reduce_on_plateau": True, "strict": True, "name": None}, [8, 8, 4, 2], False),
        ({"scheduler": HALVING}, [8, 4, 2, 1], False),
        ({"scheduler": HALVING, "interval": "step"}, [8, 2, 0.5, 0.125], False),
        ({"scheduler": HALVING, "monitor": "val_loss"}, [8, 4, 2, 1], True),
        ({"scheduler": HALVING, "frequency": 2, "name": "rate"}, [8, 4, 2, 1], True),
        (COSINE, [2, 6, 8, 4], True),
    ],
)
def test_lightnings_scheduler_mapping_runs_or_shows_its_spec(scheduler, rates, is_advised):
    found = as_pasted_or_advised(lambda spec: rates_under({"name": "sgd", "lr": 0.08, "scheduler": spec}), scheduler)
    assert found == (pytest.approx([rate / 100 for rate in rates]), is_advised)


@pytest.mark.parametrize("scheduler", [HALVING, {"scheduler": HALVING, "interval": "epoch"}])
def test_the_whole_mapping_of_configure_optimizers(scheduler):
    config = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.08}, "lr_scheduler": scheduler}
    assert rates_under(config) == pytest.approx([0.08, 0.04, 0.02, 0.01])


@pytest.mark.parametrize("word", ["AUTO", "Auto", ["AUTO"]])
def test_auto_in_any_case(word):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm([2, 2]))
    groups = lx.build_optimizer(model, {"name": "adamw", "no_decay": word}).param_groups
    assert [(len(group["params"]), group["weight_decay"]) for group in groups] == [(1, 0.01), (3, 0)]
