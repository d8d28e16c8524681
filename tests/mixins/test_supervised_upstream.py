"""What the losses, metrics and their logging rely on in Lightning and torchmetrics, and what happens without it."""

import signal
from importlib import metadata

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy
from sklearn.metrics import cohen_kappa_score
from torchmetrics import classification

import lightning_extras as lx
from lightning_extras._compat import logged_values, loop, metric_states
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.classification import Net, data, loader, logged
from tests.support.upstream import renamed


def lacks(name, package):
    return pytest.raises(RuntimeError, match=f"'{name}', which {package} {metadata.version(package)} lacks")


@pytest.mark.parametrize("name", [*logged_values.NAMES, *(point.value for point in loop.STEPS)])
def test_without_a_name_that_their_logging_needs_the_mixins_stop_at_set_up(name):
    trainer = make_trainer(max_epochs=1)
    with renamed(trainer, name), lacks(name, "lightning"):
        trainer.fit(Net(), loader(*data(8)))
    assert trainer.global_step == 0


def test_lightning_hands_out_its_own_dicts_of_metrics():
    trainer = make_trainer(max_epochs=1, enable_progress_bar=True, callbacks=[TQDMProgressBar()])
    trainer.fit(Net(), loader(*data(20)))
    assert "train_loss_step" in trainer.callback_metrics and "train_loss_step" in trainer.progress_bar_metrics


def test_without_a_trainer_property_the_mixins_stop_at_set_up(monkeypatch):
    monkeypatch.setattr(L.LightningModule, "trainer", None)
    with lacks("trainer.fset", "lightning"):
        make_trainer(max_epochs=1).fit(Net(), loader(*data(8)))


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["auto_requeue", "requeue_signal"])
def test_without_slurms_settings_only_a_run_on_slurm_stops(name):
    strategy, before = SingleDeviceStrategy(), signal.getsignal(signal.SIGUSR1)
    strategy.cluster_environment = SLURMEnvironment()
    with renamed(strategy.cluster_environment, name):
        make_trainer(max_epochs=1).fit(Net(), loader(*data(8)))
        with lacks(name, "lightning"):
            make_trainer(max_epochs=1, strategy=strategy).fit(Net(), loader(*data(8)))
    assert signal.getsignal(signal.SIGUSR1) == before


@pytest.mark.parametrize("name", metric_states.R2_STATES)
def test_without_one_of_its_states_only_r2_stops(name):
    with renamed(torchmetrics.R2Score(), name):
        make_trainer().test(Net(), loader(*data(20)), verbose=False)
        with lacks(name, "torchmetrics"):
            Net(metrics="r2")


def test_r2s_states_are_the_sums_that_we_take_them_for():
    metric = torchmetrics.R2Score()
    metric.update(torch.tensor([1.0, 1.0]), torch.tensor([2.0, 4.0]))
    assert metric_states.r2_sums(metric) == [2, 1 + 9, 2 + 4, 4 + 16]


def test_without_the_sync_condition_only_torchmetrics_metrics_stop():
    with renamed(classification.MulticlassAUROC(3), "distributed_available_fn"):
        make_trainer().test(Net(metrics="accuracy"), loader(*data(20)), verbose=False)
        with lacks("distributed_available_fn", "torchmetrics"):
            make_trainer().test(Net(metrics="auc"), loader(*data(20)), verbose=False)


def test_torchmetrics_asks_our_condition_before_it_syncs_and_a_users_own_stays():
    asked, ours, theirs = [], torchmetrics.SumMetric(), torchmetrics.SumMetric(distributed_available_fn=bool)
    for metric in (ours, theirs):
        metric_states.sync_only_if(metric, lambda: asked.append(True))
        metric.update(1.0)
        metric.compute()
    assert asked == [True]


@pytest.mark.in_child
@pytest.mark.parametrize("name", ["confmat", "compute_with_cache"])
def test_without_access_to_a_confusion_matrix_it_is_updated_in_the_public_way(name):
    install()
    model, (x, y) = Net(metrics="cohen_kappa"), data(40)
    kappa = cohen_kappa_score(y, model(x).argmax(1))
    trainer = make_device_trainer(max_epochs=1)
    with renamed(classification.MulticlassCohenKappa(3), name):
        assert not metric_states.is_confusion_matrix(classification.MulticlassCohenKappa(3))
        trainer.fit(model, loader(x, y))
    assert logged(trainer)["train_cohen_kappa"] == pytest.approx(kappa, abs=1e-6)


def test_adding_to_a_confusion_matrix_is_an_update():
    ours, theirs = classification.MulticlassConfusionMatrix(2), classification.MulticlassConfusionMatrix(2)
    assert metric_states.is_confusion_matrix(ours)
    metric_states.disable_cache(ours)
    for _ in range(2):
        theirs.update(torch.tensor([1]), torch.tensor([0]))
        metric_states.add_to_confusion_matrix(ours, lambda size: torch.eye(size, dtype=torch.long)[1])
        assert torch.equal(metric_states.compute_quietly(ours), theirs.compute())  # a warning would fail the test


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_a_saved_state_that_torchmetrics_has_renamed_is_not_dropped_in_silence():
    class Save(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == 1:
                trainer.save_checkpoint("middle.ckpt")

    make_trainer(max_epochs=1, callbacks=[Save()]).fit(Net(), loader(*data(20)))
    checkpoint = torch.load("middle.ckpt")
    states = checkpoint["lightning_extras_epoch_log"]["ranks"][0][":metrics"]["metrics"]["auc"]["states"][""]
    states["old_name"] = states.pop("preds")
    torch.save(checkpoint, "middle.ckpt")
    with lacks("old_name", "torchmetrics"):
        make_trainer(max_epochs=1).fit(Net(), loader(*data(20)), ckpt_path="middle.ckpt")


def test_states_that_are_not_plain_attributes_are_set_in_the_public_way():
    metric = lx.build_metric("mae")
    metric.register_buffer("total", vars(metric).pop("total"))
    for _ in range(2):
        metric.update(torch.ones(2), torch.zeros(2))
    assert "total" not in vars(metric) and metric.total == 4


def test_a_view_of_a_containers_loss_is_never_cached_and_never_warns():
    losses = lx.LossesContainer("mae")
    losses(torch.ones(2), torch.zeros(2))
    (view,) = losses.metrics
    assert view.compute() == 1
    losses(torch.full((2,), 3.0), torch.zeros(2))
    assert view.compute() == 2
