"""`log_name`, and the names of the groups in MLflow."""

import os
from functools import partial
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import LearningRateMonitor, TQDMProgressBar
from lightning.pytorch.loggers import MLFlowLogger

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.resuming import Alternating, Plain, Supervised, assert_exact, fit, shuffled, validation

PLATEAU = {"name": "plateau", "options": {"patience": 0, "threshold": 0.9, "factor": 0.5}}


def named(template, base=Supervised):
    return type("Named", (base,), {"log_name": template})


def build(kind):
    model = kind({"name": "sgd", "lr": 0.1, "scheduler": PLATEAU})
    model.set_metrics(["accuracy"], on_step=True)
    return model


@pytest.mark.parametrize("template", ["{stage}/{name}", "{name}/{stage}", "my.{stage}-{name}"])
def test_only_the_names_change(template):
    def rename(key):
        stage, _, name = key.partition("_")
        return template.format(stage=stage, name=name)

    options = {"max_epochs": 6, "check_val_every_n_epoch": 2, "enable_progress_bar": True}
    plain, own = (
        fit(None, model=partial(build, kind), callbacks=lambda: [TQDMProgressBar(0)], **options)
        for kind in (Supervised, named(template))
    )
    assert own.logger.rows == {(step, rename(key)): value for (step, key), value in plain.logger.rows.items()}
    assert own.progress_bar_metrics == {rename(key): value for key, value in plain.progress_bar_metrics.items()}
    assert {rename("train_loss_step"), rename("val_accuracy")} <= own.progress_bar_metrics.keys()
    assert own.optimizers[0].param_groups[0]["lr"] == 0.025


def test_through_a_resume():
    assert "train/accuracy" in assert_exact((3, 5), model=partial(build, named("{stage}/{name}"))).callback_metrics


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders")
def test_several_loaders_on_two_ranks():
    trainer = make_trainer(strategy="ddp", devices=2)
    results = trainer.test(named("{stage}/{name}")(), [validation(), validation()], verbose=False)
    assert sorted(results[1]) == ["test/accuracy/dataloader_idx_1", "test/loss/dataloader_idx_1"]


def test_phases():
    assert {"train/rest_loss", "train/body_loss"} < fit(
        None, model=named("{stage}/{name}", Alternating)
    ).callback_metrics.keys()


def test_it_may_come_from_a_later_base_class_or_the_instance():
    class Base(L.LightningModule):
        log_name = "{stage}/{name}"

    model = type("Net", (Supervised, Base), {})()
    assert "val/loss" in make_trainer().validate(model, validation(), verbose=False)[0]
    model.log_name = "{stage}:{name}"
    assert "val:loss" in make_trainer().validate(model, validation(), verbose=False)[0]
    model.log_name = "my experiment"  # the program's own attribute
    assert "val/loss" in make_trainer().validate(model, validation(), verbose=False)[0]


@pytest.mark.parametrize("template", ["stage/name", "{stage}", "{stage}/{metric}", "{stage.__class__}{stage}{name}", 3])
def test_a_bad_one_is_refused_before_the_first_step(template):
    with pytest.raises(ValueError, match=r"Named.log_name: .* Write it like '\{stage\}/\{name\}'"):
        fit(None, model=named(template))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # of MLflow
@pytest.mark.parametrize("has_mixins", [True, False])
def test_each_groups_rate_reaches_mlflows_folder(has_mixins):
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    logger = MLFlowLogger("tests", tracking_uri=Path("mlruns").resolve().as_uri())
    spec = {"name": "adamw", "lr": 0.1, "no_decay": True, "groups": {"head": {"params": "net.4.*", "lr": 0.2}}}
    model = Supervised(spec) if has_mixins else Plain(lambda module: lx.build_optimizer(module, spec))
    make_trainer(max_steps=2, logger=logger, log_every_n_steps=1, callbacks=LearningRateMonitor()).fit(
        model, shuffled()
    )
    logged = logger.experiment.get_run(logger.run_id).data.metrics
    rates = {name.removeprefix("lr-AdamW/"): rate for name, rate in logged.items() if name.startswith("lr")}
    assert rates == {"default_": 0.1, "default/no_decay": 0.1, "head_": 0.2, "head/no_decay": 0.2}
