"""Outputs that are NaN, targets far from 0, and targets that 16 bits can't hold."""

import math

import lightning as L
import pytest
import torch
from scipy import stats
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.accelerator import install, make_device_trainer
from tests.support.ranks import ddp
from tests.support.resuming import At, expect_crash

ROWS = 24


class Echo(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, loss, metrics):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))
        self.set_optimizer({"name": "sgd", "lr": 0.0})
        self.set_loss(loss)
        self.set_metrics(metrics)

    def forward(self, x):
        return x + 0 * self.unused


def rows(*tensors):
    return DataLoader(TensorDataset(*tensors), 4)


def validate(model, *tensors, make=make_trainer, **options):
    return make(**options).validate(model, rows(*tensors), verbose=False)[0]


def tasks():
    labels, values = torch.arange(ROWS) % 3, torch.arange(ROWS).sin() + 2
    yield torch.randn(ROWS, 3).softmax(1), labels
    yield torch.rand(ROWS), labels % 2
    yield torch.rand(ROWS, 3), torch.eye(3).long()[labels].flip(1) | torch.eye(3).long()[labels]
    yield values + torch.rand(ROWS), values
    yield torch.rand(2, 1, 12, 12), torch.rand(2, 1, 12, 12)


def value_or_none(name, outputs, targets):
    try:
        metric = lx.build_metric(name)
        for batch in zip(outputs.chunk(2), targets.chunk(2), strict=True):
            metric.update(*batch)
        value = metric.compute()
    except (ValueError, TypeError, RuntimeError, IndexError, ImportError):  # it is for another task
        return None
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else [value]
    return torch.cat([part.double().flatten() for part in parts if isinstance(part, torch.Tensor)] or [torch.ones(0)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_no_metric_gives_a_number_for_a_nan_output():
    scored, rewarded = set(), []
    for name in lx.names("metric"):
        for outputs, targets in tasks():
            clean = value_or_none(name, outputs, targets)
            if clean is not None and clean.isfinite().any():
                outputs[-1] = math.nan
                scored.add(name)
                if (value := value_or_none(name, outputs, targets)) is not None and not value.isnan().any():
                    rewarded.append((name, tuple(outputs.shape), value))
    assert not rewarded and len(scored) > 100


CLASSES = ["accuracy", "auc", "iou", "cohen_kappa", {"name": "f1_score", "average": "macro"}]


def check_one_nan(make=make_trainer, **options):
    logits, labels = torch.arange(ROWS * 3.0).sin().view(ROWS, 3), torch.arange(ROWS) % 3
    clean = validate(Echo("ce", CLASSES), logits, labels.where(torch.arange(ROWS) != 9, -100), make=make, **options)
    logits[9, 1] = math.nan
    logged = validate(Echo("ce", CLASSES), logits, labels, make=make, **options)
    assert logged.keys() == clean.keys() and all(map(math.isnan, logged.values())), logged
    labels[9] = -100
    assert validate(Echo("ce", CLASSES), logits, labels, make=make, **options) == pytest.approx(clean)


def test_one_nan_output_shows_in_every_metric_unless_it_is_ignored():
    check_one_nan()


@pytest.mark.two_ranks
@pytest.mark.filterwarnings("ignore:Using `DistributedSampler` with the dataloaders")
def test_it_shows_on_all_ranks_and_without_a_wait():
    check_one_nan(ddp, use_distributed_sampler=True)
    install()
    check_one_nan(make_device_trainer, ranks=2)


def fit_with_a_crash(make_model, loader, make=make_trainer, **options):
    for crash in ([At(3)], []):
        trainer = make(max_epochs=1, callbacks=[lx.AutoResume("run", every=1), *crash], **options)
        with expect_crash(crash):
            trainer.fit(make_model(), loader)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


def test_it_shows_after_a_resume():
    logits, labels = torch.randn(ROWS, 3), torch.arange(ROWS) % 3
    logits[1] = math.nan

    class Watching(Echo):
        def training_step(self, batch):
            self.update_metrics(*batch)
            return 0 * self.unused

    logged = fit_with_a_crash(lambda: Watching("ce", CLASSES), rows(logits, labels))
    assert len(logged) == len(CLASSES) and all(map(math.isnan, logged.values()))


def check_far_from_zero(make=make_trainer, **options):
    """The targets are times in seconds, whose squares are too large to hold their variance."""
    targets = 1.7e9 + 10 * torch.arange(ROWS, dtype=torch.float64).sin() + torch.arange(ROWS)
    outputs = targets + 5 * torch.arange(ROWS).cos()
    metrics = ["r2_score", "explained_variance", "relative_squared_error", "pearson_corr_coef"]
    logged = fit_with_a_crash(lambda: Echo("mse", metrics), rows(outputs, targets), make, **options)
    assert logged["train_r2_score"] == pytest.approx(sk.r2_score(targets, outputs))
    assert logged["train_relative_squared_error"] == pytest.approx(1 - sk.r2_score(targets, outputs))
    assert logged["train_explained_variance"] == pytest.approx(sk.explained_variance_score(targets, outputs))
    assert logged["train_pearson_corr_coef"] == pytest.approx(stats.pearsonr(outputs, targets).statistic)


def test_targets_far_from_zero():
    check_far_from_zero()


@pytest.mark.two_ranks
def test_targets_far_from_zero_on_two_ranks():
    check_far_from_zero(ddp, use_distributed_sampler=True)


class Masked(Echo):
    def unpack_batch(self, batch):
        return batch[0], batch[1], None, ~batch[1].isnan()


def check_missing_targets(make=make_trainer, **options):
    draw = torch.Generator().manual_seed(0)
    targets, noise = torch.randn(2, ROWS, 3, generator=draw)
    outputs, known = targets + noise, torch.rand(ROWS, 3, generator=draw) < 0.6
    known[:8, 2] = False
    data = rows(outputs, targets.where(known, math.nan))
    logged = fit_with_a_crash(lambda: Masked("mse", ["pearson_corr_coef"]), data, make, **options)
    for column, kept in enumerate(known.T):
        expected = stats.pearsonr(outputs[kept, column], targets[kept, column]).statistic
        assert logged[f"train_pearson_corr_coef_{column}"] == pytest.approx(expected, rel=1e-5)


def test_pearsons_correlation_scores_each_column_on_its_known_rows():
    check_missing_targets()


@pytest.mark.two_ranks
def test_it_does_so_on_the_accelerators_of_two_ranks():
    install()
    check_missing_targets(make_device_trainer, ranks=2, busy=range(9))


class Column(Echo):
    def unpack_batch(self, batch):
        return batch[0], batch[1][:, 1]


def check_unrounded(precision, make=make_trainer, kinds=(Echo, Column)):
    outputs, targets = torch.full((ROWS,), 4096.0), 4096 + torch.linspace(0, 1, ROWS)  # 16 bits make those 4096
    expected = {"val_loss": (targets - outputs).square().mean().item(), "val_mae": 0.5}
    for kind in kinds:
        given = targets if kind is Echo else torch.stack([outputs, targets], 1)
        logged = validate(kind("mse", ["mae"]), outputs, given, make=make, precision=precision)
        assert logged == pytest.approx(expected), (kind, logged)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_a_true_half_precision_leaves_the_targets_whole(precision):
    check_unrounded(precision)


@pytest.mark.in_child
def test_it_does_so_on_an_accelerator():
    install()
    check_unrounded("bf16-true", make_device_trainer, [Echo])  # the simulated views share no storage
