"""`set_metrics(on_step=True)`, alone and with the other options of `set_loss` and `set_metrics`."""

from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger
from sklearn import metrics as sk

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.classification import Net, data, loader
from tests.support.ranks import ddp, rank
from tests.support.resuming import Crash, expect_crash

NAMES = ["road", "sky", "tree"]
METRICS = ["accuracy", "auc", {"name": "recall", "average": "none"}]
BATCHES, SIZE = 5, 12  # of an epoch, and of a batch


class Stepwise(Net):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(metrics=None)
        self.set_loss({"name": "ce", "label_smoothing": 0.1}, stages="val")
        self.set_metrics(METRICS, class_names=NAMES, stages="train", on_step=True)


class Stop(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.step:
            raise Crash


class StepMetrics(Logger):
    name = version = "steps"

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            if name.endswith("_step") and name != "train_loss_step":
                self.rows.setdefault(step, {})[name] = value


def step_rows(make=make_trainer, *, seed=0, every=3, crashes=(), **options):
    """Train for two epochs, and return the metrics that were logged for each step."""
    logger = StepMetrics()
    for crash in (*crashes, None):
        callbacks = [lx.AutoResume("run", every=1), Stop(crash)] if crashes else []
        trainer = make(max_epochs=2, logger=logger, log_every_n_steps=every, callbacks=callbacks, **options)
        with expect_crash(crash is not None):
            trainer.fit(Stepwise(), loader(*data(BATCHES * SIZE, seed), batch_size=SIZE))
    return logger.rows


def expected_rows(batches_by_step, seeds=(0,)):
    rows, net = {}, Stepwise()
    for step, batches in batches_by_step.items():
        parts = [
            [column.split(SIZE)[i % BATCHES] for column in data(BATCHES * SIZE, s)] for s in seeds for i in batches
        ]
        x, y = map(torch.cat, zip(*parts, strict=True))
        logits = net(x).detach()
        values = dict(
            zip([f"recall_{name}" for name in NAMES], sk.recall_score(y, logits.argmax(1), average=None), strict=True)
        )
        values["accuracy"] = sk.accuracy_score(y, logits.argmax(1))
        values["auc"] = sk.roc_auc_score(y, logits.softmax(1), multi_class="ovr")
        rows[step] = {f"train_{name}_step": pytest.approx(value, rel=1e-5) for name, value in values.items()}
    return rows


EVERY_THIRD = {2: range(3), 5: range(3, 6), 8: range(6, 9)}


def test_a_step_covers_the_batches_since_the_last_logged_one_across_epochs():
    rows = step_rows(every=2, accumulate_grad_batches=2)
    assert rows == expected_rows({1: range(4), 3: range(4, 7), 5: range(7, 10)})


def test_a_resume_inside_an_epoch_or_between_two_loses_no_batch():
    assert step_rows(crashes=(1, 5)) == expected_rows(EVERY_THIRD)


@pytest.mark.two_ranks
def test_two_ranks_pool_their_steps_through_a_resume_and_wait_only_to_log():
    wanted = expected_rows(EVERY_THIRD, seeds=(0, 1))
    assert step_rows(ddp, seed=rank(), crashes=(4,)) == wanted
    install()
    # A metric from torchmetrics also waits in its first batch after each logged step.
    options = {"ranks": 2, "busy": (2, 3, 6, 8, 9), "use_distributed_sampler": False}
    assert step_rows(make_device_trainer, seed=rank(), **options) == wanted


def test_on_step_is_a_flag_and_for_training():
    with pytest.raises(ValueError, match="on_step: 'yes' is not true or false"):
        Net().set_metrics("accuracy", on_step="yes")
    with pytest.raises(ValueError, match="on_step is for training, but stages is 'val'"):
        Net().set_metrics("accuracy", on_step=True, stages="val")


class Configurable(Net):
    def __init__(
        self, metrics: lx.MetricsConfig, class_names: list[str], stages: list[str], on_step: bool, normalize: str
    ):
        super().__init__()
        self.set_loss("ce", normalize=normalize)
        self.set_metrics(metrics, class_names=class_names, stages=stages, on_step=on_step)


@pytest.mark.usefixtures("no_arguments")
@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_the_options_come_from_yaml():
    Path("config.yaml").write_text("""
        model:
          metrics: {name: recall, options: {average: none}}
          class_names: [road, sky, tree]
          stages: [train, test]
          on_step: true
          normalize: batch
    """)
    cli = LightningCLI(Configurable, args=["--config=config.yaml"], run=False, seed_everything_default=False)
    trainer = make_trainer(max_epochs=1, log_every_n_steps=1)
    trainer.fit(cli.model, loader(*data(24), batch_size=12), loader(*data(12)))
    assert {"train_recall_sky", "train_recall_sky_step", "val_accuracy"} <= trainer.callback_metrics.keys()
