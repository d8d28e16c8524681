"""Missing targets, whole losses and the other options, from YAML, through a resume, on two ranks and on a device."""

import lightning as L
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.classification import FROZEN, logged
from tests.support.resuming import At, Crash

CONFIG = """
loss:
  kind:
    name: sum
    terms:
      ce: {name: cross_entropy, options: {z_loss: 1e-1, ignore_index: 255}}
      focal: {name: focal, options: {alpha: 1}}
      jaccard: {name: jaccard, options: {smooth: 2}}
      own: {name: squared_error_of_maps}
  tags: {name: bce_with_logits, options: {pos_weight: [1, 3], ignore_index: -1}}
  size: {name: gaussian, options: {whole: true}}
  price: {name: quantile, options: {quantile: 0.9, ignore_index: -999}}
metrics:
  kind: [balanced_accuracy, {name: iou, options: {average: null}}]
  tags: [{name: auc, options: {class_dim: 1}}]
  price: [r2_score]
  image: [{name: psnr, options: {data_range: 2}}]
"""
pytestmark = [
    pytest.mark.usefixtures("scratch_registry"),
    pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders", "ignore:Checkpoint directory"),
]


class SquaredErrorOfMaps(nn.Module):
    ignore_index = 255

    def forward(self, logits, labels):
        return (logits[:, 0, :, :] - labels).square().where(labels != 255, 0).sum() / (labels != 255).sum()


def gaussian(outputs, targets):
    mean, log_variance = outputs
    return ((mean - targets).square() / log_variance.exp() + log_variance).mean()


class Passing(lx.SupervisedMixin, L.LightningModule):
    """Its inputs are its outputs."""

    def __init__(self, loss: lx.LossConfig, metrics: lx.MetricsConfig):
        super().__init__()
        lx.register("loss", "squared_error_of_maps", SquaredErrorOfMaps)
        lx.register("loss", "gaussian", gaussian)
        self.one = nn.Parameter(torch.ones(()))
        self.set_optimizer(FROZEN)
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        scaled = {name: value * self.one for name, value in x.items()}
        return scaled | {"size": scaled["size"].unbind(1)}


def make_model():
    return Passing(**yaml.safe_load(CONFIG))


def make_data(size=24):
    torch.manual_seed(0)
    shapes = {"kind": (3, 2, 4), "tags": (2, 5), "size": (2,), "price": (2,), "image": (1, 3, 3)}
    x = {name: torch.randn(size, *shape) for name, shape in shapes.items()}
    x["price"] += torch.tensor([0, 50])

    def with_gaps(values, label):
        return values.where(torch.rand(values.shape) > 0.3, label)

    y = {
        "kind": with_gaps(torch.randint(3, (size, 2, 4)), 255),
        "tags": with_gaps(torch.randint(2, (size, 2, 5)), -1),
        "size": torch.randn(size),
        "price": with_gaps(x["price"] + torch.randn(size, 2), -999),
        "image": torch.randn(size, 1, 3, 3),
    }
    return x, y


def loader(x, y):
    return DataLoader([tuple({k: v[i] for k, v in part.items()} for part in (x, y)) for i in range(len(y["size"]))], 4)


def expected(x, y, stage):
    def columns(name, ignored):
        pairs = zip(y[name].unbind(1), x[name].unbind(1), strict=True)
        return [(truth[truth != ignored], guess[truth != ignored]) for truth, guess in pairs]

    logits, labels = x["kind"].movedim(1, -1)[y["kind"] != 255], y["kind"][y["kind"] != 255]
    costs = F.cross_entropy(logits, labels, reduction="none")
    both, prices = (-costs).exp().sum(), columns("price", -999)
    tags = F.binary_cross_entropy_with_logits(
        x["tags"], y["tags"].float(), pos_weight=torch.tensor([[1], [3]]), reduction="none"
    )
    terms = {
        "kind_ce_loss": costs.mean() + 0.1 * logits.logsumexp(1).square().mean(),
        "kind_focal_loss": ((1 - (-costs).exp()) ** 2 * costs).mean(),
        "kind_jaccard_loss": 1 - (both + 12) / (2 * len(labels) - both + 12),  # each of six batches adds `smooth`
        "kind_own_loss": (logits[:, 0] - labels).square().mean(),
    }
    losses = {
        "kind_loss": sum(terms.values()),
        "tags_loss": tags[y["tags"] != -1].mean(),
        "size_loss": gaussian(x["size"].T, y["size"]),
        "price_loss": sk.mean_pinball_loss(*map(torch.cat, zip(*prices, strict=True)), alpha=0.9),
    }
    metrics = {
        "kind_balanced_accuracy": sk.balanced_accuracy_score(labels, logits.argmax(1)),
        **{f"kind_iou_{i}": iou for i, iou in enumerate(sk.jaccard_score(labels, logits.argmax(1), average=None))},
        "tags_auc": np.mean([sk.roc_auc_score(*column) for column in columns("tags", -1)]),
        "price_r2_score": np.mean([sk.r2_score(*column) for column in prices]),
        "image_psnr": 10 * (4 / F.mse_loss(x["image"], y["image"])).log10(),
    }
    values = {"loss": sum(losses.values()), **terms, **losses, **metrics}
    return pytest.approx({f"{stage}_{name}": float(value) for name, value in values.items()}, rel=1e-5)


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_from_yaml(no_arguments):
    trainer = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    arguments = {"seed_everything": 0, "model": yaml.safe_load(CONFIG), "trainer": trainer}
    cli = LightningCLI(Passing, args=arguments, run=False)
    data = make_data()
    assert cli.trainer.validate(cli.model, loader(*data), verbose=False) == [expected(*data, "val")]


def test_through_a_resume_in_the_middle_of_an_epoch():
    data, options = make_data(), {"max_epochs": 1, "limit_val_batches": 0}
    with pytest.raises(Crash):
        make_trainer(callbacks=[lx.AutoResume("run", 1), At(4)], **options).fit(make_model(), loader(*data))
    assert lx.find_latest_step("run") == 3
    trainer = make_trainer(callbacks=[lx.AutoResume("run", 1)], **options)
    trainer.fit(make_model(), loader(*data))
    assert logged(trainer) == expected(*data, "train")


@pytest.mark.parametrize(
    ("like", "ranks"),
    [pytest.param("mps", 1, marks=pytest.mark.in_child), pytest.param("cuda", 2, marks=pytest.mark.two_ranks)],
)
def test_on_an_accelerator_and_on_two_ranks_without_waiting(like, ranks):
    data = make_data()
    truth = expected(*data, "train")
    install(like)
    trainer = make_device_trainer(ranks=ranks, max_epochs=1, limit_val_batches=0)
    trainer.fit(make_model(), loader(*data))
    assert logged(trainer) == truth
