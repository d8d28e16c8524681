import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torchmetrics import MeanSquaredError

import lightning_extras as lx
from tests.support import classification, make_trainer
from tests.support.accelerator import install, make_device_trainer, on_cpu
from tests.support.event_files import scalars
from tests.support.monitored import SCALED, Fused, Manual, every_kind_of_run, first_gradients, marked, plant
from tests.support.phases import Gan
from tests.support.ranks import Sharded, ddp, fsdp, full, rank
from tests.support.regression import (
    CONFIG,
    Configured,
    assert_same_weights,
    loader,
    make_batches,
    make_net,
    scaler_plugin,
)
from tests.support.resuming import At, expect_crash


def fit(model, batches, monitor=None, **options):
    trainer = make_trainer(**{"max_epochs": 1, **options}, callbacks=monitor or lx.HealthMonitor())
    trainer.fit(model, loader(batches))
    return trainer


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("options", "step"), [({}, 4), ({"accumulate_grad_batches": 3}, 1), ({"precision": "bf16-mixed"}, 4)]
)
def test_it_names_the_module_and_the_step(direction, options, step):
    model = plant(Configured(CONFIG), direction)
    with pytest.raises(FloatingPointError, match=rf"at step {step}, .* the {direction} pass of 'net\.2' \(Fault\)"):
        fit(model, marked(4), **options)
    assert all(param.isfinite().all() for param in model.parameters())


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # from torch.compile itself
@pytest.mark.slow
def test_it_names_a_module_inside_a_compiled_model():
    model = plant(Configured("sgd"), "backward")
    model.net = torch.compile(model.net, backend="eager")
    with pytest.raises(FloatingPointError, match=r"backward pass of 'net\.2' \(Fault\), in SqrtBackward0"):
        fit(model, marked(1))


def test_it_replays_the_dropout_that_caused_the_fault():
    class Inverse(nn.Module):
        def forward(self, x):
            return 1 / x

    model = Configured("sgd", nn.Sequential(nn.Linear(4, 2), nn.Dropout(0.003), Inverse(), nn.Tanh()))
    with pytest.raises(FloatingPointError, match=r"forward pass of 'net\.2' \(Inverse\)"):
        fit(model, make_batches(), max_epochs=50)


@pytest.mark.parametrize(
    ("part", "place"), [(0, "the input of 'net' .*from the batch"), (1, "the loss.*check the targets")]
)
def test_it_tells_bad_data_from_a_bad_layer(part, place):
    with pytest.raises(FloatingPointError, match=place):
        fit(Configured("sgd"), marked(2, value=torch.nan, part=part))


@pytest.mark.parametrize(
    ("direction", "place"), [("forward", r"forward pass of 'net\.2'"), ("backward", r"gradient of 'net\.0\.bias'")]
)
def test_under_manual_optimization(direction, place):
    class Unclipped(Manual):
        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(self.net(batch[0]).mean())
            self.optimizers().step()

    with pytest.raises(FloatingPointError, match=f"at step 3, .*{place}"):
        fit(plant(Unclipped(), direction), marked(3))


@pytest.mark.filterwarnings("ignore:.*dataloader_iter")
def test_a_step_that_fetches_its_own_batches():
    class Fetching(Configured):
        def training_step(self, dataloader_iter):
            return self.net(next(dataloader_iter)[0][0]).mean()

    with pytest.raises(FloatingPointError, match=r"at step 3, .*forward pass of 'net\.2'"):
        fit(plant(Fetching("sgd"), "forward"), marked(3))


def test_under_alternating_phases():
    with pytest.raises(FloatingPointError, match=r"at step 2, .*the input of 'generator'"):
        fit(Gan(True), marked(2, value=torch.inf), accumulate_grad_batches=1)


class Normed(lx.MetricsMixin, Configured):
    def __init__(self):
        super().__init__("adamw", make_net().append(nn.BatchNorm1d(2)))
        self.set_metrics("mae")

    def training_step(self, batch, batch_idx):
        self.update_metrics(batch[0], 2 * batch[0])
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_skip_equals_a_run_without_that_batch(direction):
    batches = marked(3)
    with pytest.warns(UserWarning, match=r"at step 3, .*'net\.2'.*dropped"):
        trainer = fit(
            model := plant(Normed(), direction), batches, lx.HealthMonitor(on_nonfinite="skip"), gradient_clip_val=1
        )
    fit(clean := plant(Normed(), direction), batches[:3] + batches[4:], gradient_clip_val=1)
    assert_same_weights(model, clean)
    assert trainer.callback_metrics["train_mae"] == pytest.approx(
        torch.cat([x for x, _ in batches[:3] + batches[4:]]).abs().mean()
    )


class Scored(lx.SupervisedMixin, L.LightningModule):
    """It has each kind of running sum: the mixins', one of `self.log`, and a metric of its own."""

    def __init__(self):
        super().__init__()
        self.net, self.own = make_net(), MeanSquaredError()
        self.set_optimizer("adam")
        self.set_loss("mse")
        self.set_metrics(["mae", "r2", "kendall_rank_corr_coef"])

    def forward(self, x):
        return self.net(x)

    def extra_losses(self, outputs, batch):
        self.own.update(outputs.detach(), batch[1])
        self.log_dict({"own": self.own, "size": outputs.abs().mean()}, on_step=False, on_epoch=True, sync_dist=True)
        return {"energy": outputs.square().mean()}


def check_skip(place, accumulate=1, *, crash=None, make=make_trainer, is_faulty=True, **options):
    """Compare the weights and the epoch's values with those of a run without the faulty update's batches."""
    batches, start = marked(*[place] * is_faulty, value=torch.nan), place - place % accumulate
    options |= {"max_epochs": 1, "accumulate_grad_batches": accumulate}
    for crashes in [[At(crash)], []] if crash else [[]]:
        saver = [lx.AutoResume("run", every=1)] if crash else []
        trainer = make(callbacks=[lx.HealthMonitor(on_nonfinite="skip"), *saver, *crashes], **options)
        with expect_crash(crashes):
            trainer.fit(model := Scored(), loader(batches))
    (other := make(**options)).fit(clean := Scored(), loader(batches[:start] + batches[start + accumulate :]))
    actual, expected = (dict(one.callback_metrics, train_loss_step=0) for one in (trainer, other))
    assert len(expected) > 7
    torch.testing.assert_close(on_cpu([actual, model.state_dict()]), on_cpu([expected, clean.state_dict()]))


@pytest.mark.filterwarnings("ignore:.*The update is dropped")
@pytest.mark.parametrize(
    ("place", "accumulate", "crash"), [(0, 1, None), (3, 1, 6), (6, 1, 5), (0, 2, None), (2, 2, 6), (5, 3, None)]
)
def test_a_skipped_update_counts_in_no_value_of_the_epoch(place, accumulate, crash):
    check_skip(place, accumulate, crash=crash, gradient_clip_val=0.1, gradient_clip_algorithm="value")


@pytest.mark.filterwarnings("ignore:.*The update is dropped")
@pytest.mark.parametrize("accumulate", [1, 3])
def test_nor_among_the_small_batches_that_a_metric_counts_together(accumulate):
    x, y = classification.data(200)
    windows = torch.arange(200) // (2 * accumulate)
    x[[0, 64, 67, 131]] = torch.nan
    kept = ~torch.isin(windows, windows[x.isnan().any(1)])
    monitor = lx.HealthMonitor(on_nonfinite="skip")
    trainer = make_trainer(max_epochs=1, callbacks=monitor, accumulate_grad_batches=accumulate)
    trainer.fit(model := classification.Net(metrics="accuracy"), classification.loader(x, y, batch_size=2))
    expected = classification.expected(model, x[kept], y[kept], "train")
    assert classification.logged(trainer) == {name: expected[name] for name in ("train_loss", "train_accuracy")}


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:.*The update is dropped")
def test_it_counts_on_no_rank():
    check_skip(3, 2, make=ddp, is_faulty=rank() == 1)


@pytest.mark.in_child
@pytest.mark.filterwarnings("ignore:.*The update is dropped")
def test_it_counts_in_no_batch_that_an_accelerator_holds_back():
    install()
    check_skip(3, make=make_device_trainer, busy=range(7))


@pytest.mark.filterwarnings("ignore:.*The update is dropped")
def test_skip_gives_up_after_too_many_in_a_row():
    monitor = lx.HealthMonitor(on_nonfinite="skip", max_skips=2)
    assert fit(plant(Configured("sgd"), "forward"), marked(0, 1, 3, 4), monitor).global_step == 7
    with pytest.raises(FloatingPointError, match=r"at step 3, .*Giving up, after 2"):
        fit(plant(Configured("sgd"), "forward"), marked(1, 2, 3), monitor)


@pytest.mark.parametrize("make", [lambda: Configured("adam"), Fused, Manual])
@pytest.mark.parametrize("scale", [2.0**20, 2.0**127])
def test_a_scalers_overflow_is_no_alarm(make, scale):
    plugin = scaler_plugin(scale)
    fit(make(), marked(0, value=10.0, part=1), lx.HealthMonitor(every=1), plugins=plugin)
    assert plugin.scaler.get_scale() < scale


@pytest.mark.parametrize(("direction", "step"), [("forward", 0), ("backward", 3)])
def test_a_real_fault_under_a_scaler_is_one(direction, step):
    with pytest.raises(FloatingPointError, match=rf"at step {step}, .*{direction} pass of 'net\.2'"):
        fit(plant(Configured("adam"), direction), marked(*range(7)), plugins=scaler_plugin(8.0))


@pytest.mark.parametrize("epochs", [1, 20])
def test_parameters_without_a_gradient_are_named_once(epochs):
    model = Configured("sgd")
    model.unused, model.frozen = nn.Linear(1, 1), nn.Linear(1, 1).requires_grad_(False)
    with pytest.warns(UserWarning, match="no gradient has reached unused.weight, unused.bias in") as caught:
        fit(model, make_batches(), max_epochs=epochs)
    assert sum("HealthMonitor" in str(warning.message) for warning in caught) == 1


@every_kind_of_run
def test_a_healthy_run_is_silent_and_logs_true_norms(make, options, reference):
    logger = TensorBoardLogger(".", "run", "")
    fit(model := make(), make_batches()[:2], lx.HealthMonitor(every=1), logger=logger, **options())
    found, start = scalars("run"), make_net().state_dict()
    gradients = first_gradients(**(SCALED if reference is None else reference))
    total = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    assert found["health/grad_norm"] == {1: pytest.approx(total.item(), rel=1e-5)}
    for name, gradient in gradients.items():
        ratio = (model.net.state_dict()[name] - start[name]).norm() / start[name].norm()
        assert found[f"grad_norm/net.{name}"] == {1: pytest.approx(gradient.norm().item(), rel=1e-5)}
        assert found[f"update_ratio/net.{name}"] == {1: pytest.approx(ratio.item(), rel=1e-5)}


def test_idle_phases_are_not_named_as_unreached():
    assert fit(Gan(False), make_batches(), lx.HealthMonitor(every=1), max_epochs=9).global_step == 63


def test_bad_settings():
    with pytest.raises(ValueError, match="on_nonfinite: unknown value 'skipp'. Did you mean 'skip'"):
        lx.HealthMonitor(on_nonfinite="skipp")
    with pytest.raises(ValueError, match="every: 0 must be more than zero"):
        lx.HealthMonitor(every=0)


@pytest.mark.two_ranks
def test_under_ddp_a_fault_on_one_rank_is_skipped_on_both():
    batches = marked(*[3] * rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = plant(Configured("adam"), "backward")
        ddp(callbacks=lx.HealthMonitor(on_nonfinite="skip"), max_epochs=1).fit(model, loader(batches))
    ddp(max_epochs=1).fit(clean := plant(Configured("adam"), "backward"), loader(batches[:3] + batches[4:]))
    assert_same_weights(model, clean)
    messages = [str(item.message) for item in caught if "HealthMonitor" in str(item.message)]
    assert [("'net.2' (Fault)" in text, "on rank 1" in text) for text in messages] == [
        (True, True)
    ] * model.trainer.is_global_zero


@pytest.mark.two_ranks
def test_under_fsdp2_a_fault_on_one_rank_is_skipped_on_both():
    model = plant(Sharded("adam"), "backward")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fsdp(callbacks=lx.HealthMonitor(on_nonfinite="skip")).fit(model, loader(marked(*[3] * rank())))
    assert all(param.isfinite().all() for param in full(model))
    assert sum("'net.2' (Fault)" in str(item.message) for item in caught) == 2 * model.trainer.is_global_zero
