"""`HealthMonitor(on_spike="skip")` against runs that never had the bad batch, and against the rule done by hand."""

import re

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.monitored import Manual
from tests.support.ranks import ddp, fsdp, rank
from tests.support.regression import loader, make_batches, scaler_plugin
from tests.support.resuming import At, assert_same, caught, expect_crash


class Line(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, optimizer="sgd", noisy=True):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), *[nn.BatchNorm1d(8), nn.Dropout(0.1)] * noisy, nn.Linear(8, 1))
        self.set_optimizer({"name": optimizer, "lr": 0.003, **({"fused": True} if optimizer == "adam" else {})})
        self.set_loss("mse")
        self.set_metrics("mae")

    def forward(self, x):
        return self.net(x)


def batches(count=30, spoilt=(), seed=0, factor=30):
    x, noise = torch.randn(2, count, 32, 4, generator=torch.Generator().manual_seed(seed))
    y = x.sum(-1, keepdim=True) + noise[..., :1]
    return [(x[i] * (factor if i in spoilt else 1), y[i] * (factor if i in spoilt else 1)) for i in range(count)]


def fit(model, data, *callbacks, make=make_trainer, monitor=None, **options):
    """Return the Trainer, and what was said at each step."""
    monitor = lx.HealthMonitor(**{"on_spike": "skip", "spike_window": 16, **(monitor or {})})
    trainer = make(**{"max_epochs": 1, **options}, callbacks=[monitor, *callbacks])
    with caught() as said, expect_crash(callbacks):
        trainer.fit(model, data if isinstance(data, DataLoader) else DataLoader(data, None))
    return trainer, {int(found[1]): text for text in said if (found := re.search(r"a spike at step (\d+)", text))}


def outcome(trainer):
    return trainer.lightning_module.state_dict(), {
        name: trainer.callback_metrics[name] for name in ("train_loss", "train_mae")
    }


@pytest.mark.parametrize(
    ("optimizer", "accumulate", "scaled"), [("sgd", 1, False), ("adamw", 2, False), ("sgd", 1, True), ("adam", 1, True)]
)
def test_the_run_is_the_one_that_never_had_that_update(optimizer, accumulate, scaled):
    def run(data, **monitor):
        options = {"plugins": scaler_plugin(4.0)} if scaled else {"gradient_clip_val": 2.0}
        return fit(Line(optimizer), data, monitor=monitor, accumulate_grad_batches=accumulate, **options)

    data = batches(spoilt=[21], factor=6)
    (watched, said), start = run(data), 21 - 21 % accumulate
    clean, _ = run(data[:start] + data[22:], on_spike="ignore")
    assert list(said) == [21 // accumulate] and "the loss is" in said[21 // accumulate]
    torch.testing.assert_close(outcome(watched), outcome(clean), rtol=0, atol=1e-5 if optimizer == "adam" else 0)


def test_a_scalers_overflow_is_no_spike_unless_the_loss_is_one():
    data, model = batches(spoilt=[20], factor=3000), Line()
    model.net[0].weight.register_hook(lambda grad: grad * (torch.inf if model.global_step == 12 else 1))
    trainer, said = fit(model, data, plugins=scaler_plugin(256.0))
    assert list(said) == [20] and trainer.precision_plugin.scaler.get_scale() == 64
    assert trainer.callback_metrics["train_loss"] < 10


def test_the_rule_by_hand():
    model, seen = Line(noisy=False), []

    def note(trainer, module, optimizer=None):
        seen.append([loss.item(), torch.cat([param.grad.ravel() for param in module.parameters()]).norm().item()])

    def keep(trainer, module, value):
        nonlocal loss
        loss = value

    loss, notes = None, LambdaCallback(on_before_backward=keep, on_after_backward=note)
    _, said = fit(model, batches(120), notes, monitor={"spike_sigma": 1.5, "spike_window": 20})
    kept, dropped = [], []
    for step, values in enumerate(seen):
        window = np.array(kept[-20:])
        if len(kept) >= 10 and (values > window.mean(0) + 1.5 * window.std(0, ddof=1)).any():
            dropped.append(step)
        else:
            kept.append(values)
    assert list(said) == dropped and len(dropped) > 3


def test_it_names_the_parameter_whose_gradient_grew_most():
    model = Line()
    model.net[0].weight.register_hook(lambda grad: grad * (300 if model.global_step == 12 else 1))
    _, said = fit(model, batches())
    assert list(said) == [12]
    assert re.search(
        r"gradient norm is .* last 12 updates .* 'net\.0\.weight' grew most. The update is dropped", said[12]
    )


def test_a_gradient_whose_square_overflows_is_a_spike():
    model = Line()
    model.net[0].weight.register_hook(lambda grad: grad * (1e25 if model.global_step == 12 else 1))
    assert list(fit(model, batches())[1]) == [12]


def test_it_waits_for_half_a_window_and_is_off_by_default():
    assert not fit(Line(), batches(9, spoilt=[7]))[1]
    assert list(fit(Line(), batches(9, spoilt=[8]))[1]) == [8]
    assert (
        lx.HealthMonitor().on_spike == "ignore"
        and not fit(Line(), batches(spoilt=[20]), monitor={"on_spike": "ignore"})[1]
    )


@pytest.mark.slow
def test_ordinary_noise_and_an_epochs_short_last_batch_skip_nothing():
    x, y = (torch.cat(column) for column in zip(*batches(101), strict=True))
    data = DataLoader(TensorDataset(x[:-31], y[:-31]), 32, shuffle=True)
    assert not fit(Line(noisy=False), data, monitor={"spike_window": 128}, max_epochs=6)[1]
    y[-32] += 1000
    assert list(fit(Line(noisy=False), DataLoader(data.dataset, 32), monitor={"spike_window": 128})[1]) == [100]


def test_a_level_that_stays_becomes_normal():
    data = batches(40, spoilt=range(12, 40), factor=4)
    data[35] = data[35][0], data[35][1] * 100
    _, said = fit(Line(), data, monitor={"max_skips": 3})
    assert list(said) == [12, 13, 14, 15, 35]
    assert "After 3 dropped updates in a row (max_skips), this level counts as normal" in said[15]


def test_random_numbers_that_cause_a_fault_do_not_come_back_for_ever():
    class Unlucky(Line):
        def extra_losses(self, outputs, batch):
            draw = torch.rand(()).item()
            self.unlucky = draw if self.global_step == 12 else getattr(self, "unlucky", None)
            return {"luck": outputs.mean() * 0 + 1000 * (draw == self.unlucky)}

    assert list(fit(Unlucky(), batches())[1]) == [12, 13]


class Turns(lx.AlternatingMixin, L.LightningModule):
    """One phase's loss is far above the other's. At step 40, `jumps` has a higher loss, but its usual gradient."""

    def __init__(self, phases, same_batch=False, jumps=None):
        super().__init__()
        self.small, self.large, self.jumps = nn.Linear(4, 1), nn.Linear(4, 1), jumps
        self.set_optimizer({name: {"name": "sgd", "lr": 1e-7, "params": f"{name}.*"} for name in ("small", "large")})
        self.set_phases(phases, same_batch=same_batch)

    def phase_loss(self, phase, batch):
        loss = (getattr(self, phase)(batch[0]) - batch[1]).square().mean() * (1e4 if phase == "large" else 1)
        return loss + 100 * (phase == self.jumps and self.trainer.fit_loop.batch_idx == 80)


def test_each_phase_has_its_own_window():
    torch.manual_seed(0)
    model, monitor = Turns(["small"] * 4 + ["large"]), {"spike_window": 32}
    _, said = fit(model, batches(110, spoilt=[100, 104], factor=5), monitor=monitor)
    assert [(step, re.search(r"'(\w+)\.", text)[1]) for step, text in said.items()] == [(100, "small"), (104, "large")]
    model = Turns(["large", "small"], same_batch=True, jumps="small")
    _, said = fit(model, batches(84), monitor=monitor, accumulate_grad_batches=2)
    assert list(said) == [40] and "'small." in said[40]


def test_under_manual_optimization():
    data = make_batches(40)
    spoilt = [*data[:30], (data[30][0], data[30][1] * 1000), data[31], *data[30:]]
    (watched, said), (clean, _) = (fit(Manual(), one) for one in (spoilt, data))
    assert list(said) == [15]
    assert_same(watched.lightning_module.state_dict(), clean.lightning_module.state_dict())


def test_beside_batches_that_are_taken_again():
    class Cramped(Line):
        def forward(self, x):
            outputs = super().forward(x)
            if len(x) > 16 and self.trainer.fit_loop.batch_idx == 21:
                raise torch.OutOfMemoryError
            return outputs

    data, options = batches(spoilt=[20]), {"accumulate_grad_batches": 2}
    watched, said = fit(Cramped(noisy=False), data, lx.Batching(micro_batch="auto"), **options)
    assert list(said) == [10]
    torch.testing.assert_close(outcome(watched), outcome(fit(Line(noisy=False), data[:20] + data[22:], **options)[0]))


def test_a_resume_makes_the_same_decisions():
    data, monitor = batches(30, spoilt=[10, *range(18, 30)], factor=5), {"max_skips": 4}

    def run(folder, *crash, **options):
        L.seed_everything(0, verbose=False)
        return fit(Line(), data, lx.AutoResume(folder, every=1), *crash, monitor=monitor, **options)

    whole, expected = run("whole")
    parts = [run("run", At(10)), run("run", max_steps=17), run("run", At(4)), run("run")]
    assert list(expected) == [10, 18, 19, 20, 21, 22]
    assert {step: text for _, said in parts for step, text in said.items()} == expected
    assert_same(outcome(parts[-1][0]), outcome(whole))


class ShardedLine(Line):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


@pytest.mark.two_ranks
def test_all_ranks_drop_what_one_has_seen_and_measure_it_alike():
    data, texts = batches(spoilt=[20] * rank(), seed=rank()), []
    for kind, make in ((Line, ddp), (ShardedLine, fsdp)):
        watched, said = fit(kind(noisy=False), data, make=make)
        clean, _ = fit(kind(noisy=False), data[:20] + data[21:], make=make)
        assert list(said) == [20] * (1 - rank())
        torch.testing.assert_close(outcome(watched), outcome(clean), rtol=0, atol=0)
        model = kind(noisy=False)
        scale = LambdaCallback(
            on_after_backward=lambda _, own: own.net[0].weight.grad.mul_(1 + 99 * (own.global_step == 9))
        )
        texts.append(fit(model, data[:10], scale, make=make)[1])
    assert texts[0] == texts[1] and (rank() or "gradient norm" in texts[0][9])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"on_spike": "skp"}, "on_spike: unknown value 'skp'. Did you mean 'skip'"),
        ({"spike_sigma": 0}, "spike_sigma: 0 is too small"),
        ({"spike_window": 1}, "spike_window: 1 is too small. Use 4 or more"),
    ],
)
def test_bad_settings(setting, message):
    with pytest.raises(ValueError, match=message):
        lx.HealthMonitor(**setting)


def test_an_optimizer_that_tries_other_weights_is_refused():
    with pytest.raises(ValueError, match="on_spike is 'skip', but LBFGS evaluates the loss several times"):
        make_trainer(max_steps=1, callbacks=lx.HealthMonitor(on_spike="skip")).fit(Line("lbfgs"), loader())
