"""A small classifier with the mixins, and the epoch values that torch and scikit-learn give for it."""

import lightning as L
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx

FROZEN = {"name": "sgd", "lr": 0}
METRICS = ["accuracy", {"name": "f1_score", "average": "macro"}, "auc"]


class Parts(lx.SupervisedMixin):
    def __init__(self, loss="cross_entropy", metrics=METRICS, optimizer=FROZEN, net=None):
        super().__init__()
        self.net = net or nn.Linear(4, 3)
        self.set_optimizer(optimizer)
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        return self.net(x)


class Net(Parts, L.LightningModule):
    pass


def data(size, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(size, 4, generator=random), torch.randperm(size, generator=random) % 3


def loader(*columns, batch_size=8):
    return DataLoader(TensorDataset(*columns), batch_size=batch_size)


def expected(model, x, y, stage, suffix=""):
    """The values of the whole data at once, from torch and scikit-learn."""
    logits = model(x).detach()
    values = {
        "loss": F.cross_entropy(logits, y).item(),
        "accuracy": sk.accuracy_score(y, logits.argmax(1)),
        "f1_score": sk.f1_score(y, logits.argmax(1), average="macro"),
        "auc": sk.roc_auc_score(y, logits.softmax(1), multi_class="ovr"),
    }
    return {f"{stage}_{name}{suffix}": pytest.approx(value, rel=1e-5) for name, value in values.items()}


def logged(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items() if name != "train_loss_step"}
