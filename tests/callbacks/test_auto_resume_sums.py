"""An epoch's values cover all of its batches, also after a resume on other ranks."""

import os

import lightning as L
import numpy as np
import pytest
import torch
import torchmetrics
from scipy.stats import pearsonr
from sklearn.metrics import accuracy_score, log_loss, r2_score, roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.children import on_ranks
from tests.support.resuming import Alternating, At, assert_exact, caught, expect_crash

X = torch.randn(24, 3, generator=torch.Generator().manual_seed(0))
FROM_LOGITS = {"name": "binary_crossentropy", "from_logits": True}
LABELS, SIZES = (X[:, 0] + X[:, 2] > 0).long(), X[:, 1] + X[:, 2]


class Fixed(lx.SupervisedMixin, L.LightningModule):
    """Its outputs are its inputs, so that an epoch's values are known."""

    def __init__(self):
        super().__init__()
        self.unused, self.mean, self.rows = (
            nn.Parameter(torch.zeros(())),
            torchmetrics.MeanMetric(),
            torchmetrics.CatMetric(),
        )
        self.set_optimizer("sgd")
        self.set_loss({"kind": FROM_LOGITS, "size": "mse"})
        self.set_metrics({"kind": ["accuracy", "auc"], "size": ["r2_score", "pearson_correlation"]})

    def forward(self, x):
        self.mean(x[:, 2])
        self.rows(x[:, 2])
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        for kind in ("mean", "max", "sum"):
            value = getattr(x[:, 2], kind)()
            self.log(
                f"own_{kind}", value, on_step=False, on_epoch=True, reduce_fx=kind, sync_dist=True, batch_size=len(x)
            )
        return {"kind": x[:, 0] + 0 * self.unused, "size": x[:, 1] + 0 * self.unused}

    def unpack_batch(self, batch):
        return batch[0], {"kind": batch[1], "size": batch[2]}

    def extra_losses(self, outputs, batch):
        return {"third": batch[0][:, 2].square().mean() + 0 * self.unused}

    def on_train_epoch_end(self):
        self.log("rows", float(len(self.rows.compute())), sync_dist=True)


def leg(ranks, crash):
    L.seed_everything(0, verbose=False)
    callbacks = [lx.AutoResume("run", 1), *([At(crash)] if crash else [])]
    devices = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer = make_trainer(max_epochs=1, limit_val_batches=0, callbacks=callbacks, **devices)
    with caught() as warnings, expect_crash(bool(crash)):
        trainer.fit(Fixed(), DataLoader(TensorDataset(X, LABELS, SIZES), 2))
    assert all("goes on at its next sample" in warning for warning in warnings), warnings
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [(2, 1, 2), (1, 2, 1)])
def test_each_value_is_that_of_the_whole_epoch(ranks):
    for count, crash in zip(ranks, (3, 3, None), strict=True):
        logged = on_ranks(leg, count, crash, ranks=count)[0] if count > 1 else leg(count, crash)
    third, losses = X[:, 2], [log_loss(LABELS, X[:, 0].sigmoid()), X[:, 2].square().mean().item()]
    expected = {
        "train_loss": losses[0] + 2 * losses[1],
        "train_kind_loss": losses[0],
        "train_third": losses[1],
        "train_kind_accuracy": accuracy_score(LABELS, X[:, 0] > 0),
        "train_kind_auc": roc_auc_score(LABELS, X[:, 0]),
        "train_size_r2_score": r2_score(SIZES, X[:, 1]),
        "train_size_pearson_correlation": pearsonr(SIZES, X[:, 1])[0],
        **dict.fromkeys(("mean", "own_mean"), third.mean().item()),
        "own_max": third.max().item(),
        "own_sum": third.sum().item(),
        "rows": 24,
    }
    assert {name: logged[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_the_rows_of_a_curve_are_saved_in_one_record():
    class Curves(lx.SupervisedMixin, L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.own = nn.Linear(3, 1), torchmetrics.CatMetric()
            self.set_optimizer("sgd")
            self.set_loss(FROM_LOGITS)
            self.set_metrics("auc")

        def forward(self, x):
            self.own.update(x[:, 0])
            return self.net(x)[:, 0]

    sizes = []
    for steps in (20, 220):
        data = DataLoader(TensorDataset(X.repeat(20, 1), LABELS.repeat(20)), 2)
        make_trainer(max_steps=steps, callbacks=[lx.AutoResume(f"run{steps}")]).fit(Curves(), data)
        sizes.append(os.path.getsize(lx.latest_checkpoint(f"run{steps}")))
    assert np.diff(sizes) < 200 * 2 * 40  # a row is 16 bytes, and the file has the epoch before and after its end


def test_the_monitors_lose_no_phase_that_was_waiting_for_its_turn():
    straight = assert_exact([4, 2, 3], model=Alternating, callbacks=lambda: [lx.HealthMonitor(every=3)], max_epochs=2)
    assert len({step for step, name in straight.logger.rows if name == "grad_norm/net.0.weight"}) == 3
