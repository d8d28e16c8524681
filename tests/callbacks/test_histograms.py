import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch import distributed, nn

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.event_files import assert_statistics, histograms, scalars
from tests.support.monitored import SCALED, Manual, every_kind_of_run, first_gradients
from tests.support.phases import Gan
from tests.support.ranks import CONFIG_FOR_FSDP, Sharded, ddp, fsdp, full, own_batches
from tests.support.regression import (
    CONFIG,
    Configured,
    assert_same_weights,
    loader,
    make_net,
    scaler_plugin,
    sparse_case,
)


def fit(model, callback, batches=None, **options):
    logger = TensorBoardLogger(".", "run", "")
    make_trainer(**{"max_epochs": 2, **options}, logger=logger, callbacks=callback).fit(model, loader(batches))
    return histograms("run")


@every_kind_of_run
def test_gradients_are_accumulated_unscaled_and_unclipped(make, options, reference):
    found = fit(model := make(), lx.Histograms(every=1), **options())
    for name, gradient in first_gradients(**(SCALED if reference is None else reference)).items():
        tag = f"{type(model).__name__}/net/{name.replace('.', '/')}"
        assert_statistics(found[f"{tag}/grad"][1], gradient)
        assert_statistics(found[tag][model.trainer.global_step], model.net.get_parameter(name))


@every_kind_of_run
def test_training_is_the_same_with_the_monitors(make, options, reference):
    def run(callbacks):
        model = make()
        model.net.append(nn.Dropout(0.5))
        fit(model, callbacks, **options())
        return model

    assert_same_weights(run([lx.Histograms(every=1), lx.HealthMonitor(every=1, on_nonfinite="skip")]), run([]))


@pytest.mark.parametrize(
    ("every", "options", "steps"),
    [
        ("1 epoch", {}, [7, 14]),
        ("2 epochs", {"max_epochs": 5}, [14, 28]),
        ("1 epoch", {"accumulate_grad_batches": 3, "limit_train_batches": 4}, [2, 4]),
        ("1 epoch", {"max_steps": 10}, [7, 10]),
        (5, {}, [5, 10]),
        ("50%", {"max_epochs": 4}, [14, 28]),
        ("1h", {}, []),
        ("1e-9 s", {"max_steps": 3}, [1, 2, 3]),
    ],
)
def test_every(every, options, steps):
    found = fit(Configured("sgd"), lx.Histograms(every), **options)
    assert [list(found.get(f"Configured/net/0/bias{suffix}", {})) for suffix in ("", "/grad")] == [steps, steps]


def test_a_manual_epoch_that_ends_without_a_step_is_still_written():
    found = fit(Manual(), lx.Histograms())
    assert (list(found["Manual/net/0/bias"]), list(found["Manual/net/0/bias/grad"])) == ([3, 6], [4])


@pytest.mark.parametrize("same_batch", [False, True])
def test_each_phase_gives_its_own_gradients(same_batch):
    class Noting(Gan):
        def on_before_optimizer_step(self, optimizer):
            for label in ("critic", "generator"):
                if (grad := getattr(self, label)[0].weight.grad) is not None:
                    seen.setdefault((label, self.global_step + 1), grad.clone())

    seen = {}
    found = fit(Noting(same_batch), lx.Histograms(every=6), max_steps=9)
    for label, step in {"critic": 6 if same_batch else 7, "generator": 6}.items():
        assert list(found[f"Noting/{label}/0/weight/grad"]) == [step]
        assert_statistics(found[f"Noting/{label}/0/weight/grad"][step], seen[label, step])


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scalers_overflow_is_passed_over_without_a_warning():
    found = fit(Configured(CONFIG), lx.Histograms(every=1), plugins=scaler_plugin())
    assert min(found["Configured/net/0/bias/grad"]) > 1


def test_sparse_and_frozen_parameters_and_patterns():
    model, batches = sparse_case(by_hand=False)
    model.net[1].weight.requires_grad_(False)
    found = fit(model, lx.Histograms(params="*.weight"), batches)
    assert set(found) == {"Configured/net/0/weight", "Configured/net/0/weight/grad", "Configured/net/1/weight"}
    assert_statistics(found["Configured/net/0/weight/grad"][14], model.net[0].weight.grad.coalesce())


def test_nan_draws_one_warning():
    model = Configured("sgd")
    model.spoilt = nn.Parameter(torch.tensor([torch.nan, 1.0]), requires_grad=False)
    with pytest.warns(UserWarning, match="histogram of Configured/spoilt") as caught:
        fit(model, lx.Histograms(every=1))
    assert sum("histogram" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("logger", [False, CSVLogger(".")])
def test_without_tensorboard_the_error_says_what_to_add(logger):
    with pytest.raises(ValueError, match=r"Add one: Trainer\(logger=TensorBoardLogger"):
        make_trainer(max_epochs=1, logger=logger, callbacks=lx.Histograms()).fit(Configured("sgd"), loader())


def test_bad_settings_are_refused_before_training():
    with pytest.raises(ValueError, match="Histograms: every: 0 must be more than zero"):
        lx.Histograms(every=0)
    with pytest.raises(ValueError, match="Histograms: max_samples: 0 is too small"):
        lx.Histograms(max_samples=0)
    with pytest.raises(ValueError, match=r"Histograms: params: pattern 'nett\.0\.bias' matches no parameter"):
        fit(model := Configured("sgd"), lx.Histograms(params="nett.0.bias"))
    assert not model.rates


@pytest.mark.two_ranks
def test_under_ddp_only_rank_0_writes_events_and_each_rank_notes_its_host():
    callbacks = [lx.Histograms(), lx.HealthMonitor(every=7), lx.RunLog("ddp")]
    ddp(callbacks=callbacks, logger=TensorBoardLogger(".", "ddp", "")).fit(
        model := Configured(CONFIG), loader(own_batches())
    )
    distributed.barrier()
    assert len(list(Path("ddp").glob("events*"))) == 1
    assert_statistics(histograms("ddp")["Configured/net/0/weight/grad"][14], model.net[0].weight.grad)
    marks = re.findall(r"\[rank (\d)\] (host|epoch)", Path("ddp/log.txt").read_text(encoding="utf-8"))
    assert marks == [("0", "host"), ("1", "host"), ("0", "epoch"), ("0", "epoch")]


@pytest.mark.two_ranks
def test_under_fsdp2_training_and_the_monitors_agree_with_ddp():
    callbacks = [lx.StepDecay(every=1, first=0), lx.Histograms(), lx.HealthMonitor(every=7)]
    fsdp(callbacks=callbacks, logger=TensorBoardLogger(".", "fsdp", "")).fit(
        whole := Sharded(CONFIG_FOR_FSDP), loader(own_batches())
    )
    plain = Configured(CONFIG_FOR_FSDP, lx.initialize(make_net(), "orthogonal", seed=1))
    ddp(callbacks=callbacks[::2], logger=TensorBoardLogger(".", "peer", "")).fit(plain, loader(own_batches()))
    torch.testing.assert_close(full(whole), list(plain.parameters()))
    distributed.barrier()
    assert_statistics(histograms("fsdp")["Sharded/net/0/weight"][14], full(whole)[0])
    assert histograms("fsdp")["Sharded/net/0/weight/grad"][14].num == 32
    assert scalars("fsdp")["health/grad_norm"] == pytest.approx(scalars("peer")["health/grad_norm"], rel=1e-4)
