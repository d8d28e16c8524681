import contextlib

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger

from tests.support import make_trainer
from tests.support.phases import Darts, Gan
from tests.support.ranks import average_over_ranks, ddp, own_batches
from tests.support.regression import CLIP, assert_same_weights, loader, make_batches, scaler_plugin


def plain_turns(model, batches, same_batch, *, accumulate=1, clip=None, scaler=None, reduce=None):
    """Train for two epochs with torch alone, and return each phase's losses in the last."""
    params = {label: list(getattr(model, label).parameters()) for label in model.order}
    optimizers = {label: torch.optim.AdamW(params[label], lr=0.01, fused=True) for label in params}
    schedulers = {label: torch.optim.lr_scheduler.ExponentialLR(optimizers[label], 0.9) for label in params}
    windows = [batches[start : start + accumulate] for start in range(0, len(batches), accumulate)]
    for step, window in enumerate(windows * 2):
        if step % len(windows) == 0:
            losses = {label: [] for label in params}
        phases = model.order if same_batch else [model.order[step % len(model.order)]]
        sums = [[0] * len(params[label]) for label in phases]  # unscaled
        for batch in window:
            for position, label in enumerate(phases):
                with torch.autocast("cpu", torch.float16) if scaler else contextlib.nullcontext():
                    loss = model.phase_loss(label, batch)
                losses[label].append(loss.item())
                scale = scaler.get_scale() if scaler else 1
                grads = torch.autograd.grad(
                    scaler.scale(loss / accumulate) if scaler else loss / accumulate,
                    params[label],
                    materialize_grads=False,
                    allow_unused=True,
                )
                sums[position] = [
                    old + new / scale if new is not None else None
                    for old, new in zip(sums[position], grads, strict=True)
                ]
                if batch is not window[-1]:
                    continue
                for param, grad in zip(params[label], sums[position], strict=True):
                    param.grad = grad.contiguous() * scale
                if reduce:
                    reduce(params[label])
                if scaler:
                    scaler.unscale_(optimizers[label])
                for param in params[label]:
                    param.grad *= accumulate / len(window)
                if clip:
                    clip(params[label])
                if scaler:
                    scaler.step(optimizers[label])
                    scaler.update()
                else:
                    optimizers[label].step()
                schedulers[label].step()
    return losses


both_modes = pytest.mark.parametrize("same_batch", [False, True])


@both_modes
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("clip", [None, CLIP])
@pytest.mark.parametrize("problem", [Gan, Darts])
def test_it_equals_a_plain_loop(problem, clip, accumulate, same_batch):
    trainer = make_trainer(max_epochs=2, accumulate_grad_batches=accumulate, gradient_clip_val=clip and 0.3)
    trainer.fit(model := problem(same_batch), loader())
    losses = plain_turns(plain := problem(same_batch), make_batches(), same_batch, accumulate=accumulate, clip=clip)
    assert_same_weights(model, plain)
    assert trainer.global_step == (14 if accumulate == 1 else 6)
    for label, values in losses.items():
        assert trainer.callback_metrics[f"train_{label}_loss"] == pytest.approx(sum(values) / len(values), abs=1e-6)


@both_modes
def test_a_scale_that_changes_between_phases_spoils_no_pending_gradient(same_batch):
    plugin, reference = (scaler_plugin(2.0**10, growth_interval=1) for _ in range(2))
    make_trainer(max_epochs=2, accumulate_grad_batches=2, plugins=plugin).fit(model := Darts(same_batch), loader())
    plain_turns(plain := Darts(same_batch), make_batches(), same_batch, accumulate=2, scaler=reference.scaler)
    assert_same_weights(model, plain)
    assert plugin.scaler.get_scale() == reference.scaler.get_scale() > 2**10


@both_modes
def test_each_schedule_runs_over_its_own_updates(same_batch):
    class Noting(Gan):
        def on_before_optimizer_step(self, optimizer):
            (group,) = optimizer.param_groups
            rates[group["name"]].append(group["lr"])

    rates = {"critic": [], "generator": []}
    make_trainer(max_steps=12).fit(Noting(same_batch, {"name": "linear", "warmup": "25%"}), loader())
    for label, total in {"critic": 8, "generator": 4}.items():
        total *= 3 if same_batch else 1
        rising = [(t + 1) / (total // 4) for t in range(total // 4)]
        falling = [1 - t / (total * 3 // 4) for t in range(total * 3 // 4)]
        assert rates[label] == pytest.approx([0.01 * factor for factor in rising + falling])


def test_without_schedulers_the_rate_monitor_keeps_its_released_names():
    model, monitor = Gan(False), LearningRateMonitor()
    model.set_optimizer({"critic": {"name": "sgd", "params": "critic.*"}, "generator": "sgd"})
    make_trainer(max_steps=1, callbacks=monitor, logger=CSVLogger(".")).fit(model, loader())
    assert set(monitor.lrs) == {"lr-AlternatingOptimizer/critic", "lr-AlternatingOptimizer/generator"}


def test_a_resume_goes_on_inside_the_cycle():
    trainer = make_trainer(max_epochs=1)
    trainer.fit(Gan(False), loader())
    trainer.save_checkpoint("half.ckpt")
    make_trainer(max_epochs=2).fit(model := Gan(False), loader(), ckpt_path="half.ckpt")
    plain_turns(plain := Gan(False), make_batches(), False)
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        (["critic", "generater"], "no optimizer has the label 'generater'. Did you mean 'generator'"),
        (["critic"], "'generator' has no turn"),
        ("critic", "not a list of labels"),
    ],
)
def test_bad_phases_are_refused_at_once(phases, message):
    with pytest.raises(ValueError, match=message):
        Gan(False).set_phases(phases)


def test_what_cannot_take_turns_is_refused():
    model = Darts(False)
    model.set_optimizer({"architecture": {"name": "lbfgs", "params": "architecture.*"}, "weights": "sgd"})
    with pytest.raises(ValueError, match="LBFGS can't take turns"):
        make_trainer(max_epochs=1).fit(model, loader())
    model = Darts(False)
    model.phase_loss = lambda phase, batch: 0.5
    with pytest.raises(ValueError, match="'architecture' returned 0.5"):
        make_trainer(max_epochs=1).fit(model, loader())


@pytest.mark.two_ranks
@both_modes
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("problem", [Gan, Darts])
def test_under_ddp_it_equals_a_plain_loop(problem, same_batch, accumulate):
    trainer = ddp(accumulate_grad_batches=accumulate, gradient_clip_val=0.3)
    trainer.fit(model := problem(same_batch), loader(own_batches()))
    plain = problem(same_batch)
    plain_turns(plain, own_batches(), same_batch, accumulate=accumulate, clip=CLIP, reduce=average_over_ranks)
    assert_same_weights(model, plain)
