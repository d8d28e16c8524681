"""Hugging Face's and timm's schedulers, schedules that run out, and plateaus."""

import functools
import importlib
import sys
import types

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim
from torch.optim.lr_scheduler import ReduceLROnPlateau

import lightning_extras as lx
from tests.support import ROOT, make_trainer, ranks, resuming
from tests.support.regression import loader, make_batches
from tests.support.schedules import model_with, torch_rates


def rates_of(scheduler, *callbacks, **options):
    model = model_with(scheduler)
    with resuming.expect_crash(callbacks):
        make_trainer(**{"max_epochs": 3, "callbacks": list(callbacks), **options}).fit(model, loader())
    return model.first_rates


@pytest.fixture
def hugging_face():
    return importlib.import_module("transformers.optimization")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields", "arguments"),
    [
        ("linear_schedule_with_warmup", {"warmup": "10%"}, (2, 21)),
        ("linear_schedule_with_warmup", {}, (0, 21)),
        ("cosine_schedule_with_warmup", {"options": {"num_warmup_steps": 3}}, (3, 21)),
        ("cosine_schedule_with_warmup", {"num_warmup_steps": "1 epoch", "total": 30}, (7, 30)),
        ("cosine_schedule_with_warmup", {"num_warmup_steps": 1, "num_training_steps": 40}, (1, 40)),
        ("cosine_with_hard_restarts_schedule_with_warmup", {"warmup": 2, "num_cycles": 3}, (2, 21, 3)),
        ("polynomial_decay_schedule_with_warmup", {"warmup": 2, "lr_end": 1e-3}, (2, 21, 1e-3)),
        ("constant_schedule_with_warmup", {"warmup": 4}, (4,)),
        ("wsd_schedule", {"warmup": 2, "num_decay_steps": "20%"}, (2, 4, 21)),
    ],
)
def test_hugging_faces_functions_get_the_runs_length_and_resume(hugging_face, name, fields, arguments):
    function = getattr(hugging_face, f"get_{name}")
    expected = torch_rates(lambda optimizer: function(optimizer, *arguments), 21)
    first = rates_of({"name": function, **fields}, lx.AutoResume("run", 10), resuming.At(11))
    assert first[:10] + rates_of({"name": f"transformers.get_{name}", **fields}, lx.AutoResume("run", 100)) == expected


@pytest.mark.slow
def test_a_length_that_a_partial_has_bound_stays_and_a_short_one_warns(hugging_face):
    bound = functools.partial(hugging_face.get_linear_schedule_with_warmup, num_warmup_steps=2, num_training_steps=10)
    with pytest.warns(UserWarning, match="has run out, and training goes on at the rate 0"):
        assert rates_of({"name": bound}) == torch_rates(bound, 21)


@pytest.mark.slow
def test_a_longer_run_keeps_hugging_faces_warm_up(hugging_face):
    function = hugging_face.get_linear_schedule_with_warmup
    rates_of({"name": function, "warmup": "30%"}, lx.AutoResume("run"), max_epochs=1)
    longer = rates_of({"name": function, "warmup": "30%"}, lx.AutoResume("run"))
    assert longer == torch_rates(lambda optimizer: function(optimizer, 2, 21), 21)[7:]


@pytest.mark.slow
def test_no_other_function_has_a_dotted_path(hugging_face):
    for path in ("transformers.optimization.get_scheduler", "os.system"):
        with pytest.raises(ValueError, match="is not a loaded LRScheduler class"):
            model_with({"name": path, "interval": "step"})


@pytest.fixture
def timm_schedulers(monkeypatch):
    """timm's own schedulers, without the rest of the package, which needs torchvision."""
    if not (folder := ROOT / ".venv/timm/timm").exists():
        pytest.skip("needs `make .venv/timm`")
    package = types.ModuleType("timm")
    package.__path__ = [str(folder)]
    monkeypatch.setitem(sys.modules, "timm", package)
    yield importlib.import_module("timm.scheduler")
    for name in [name for name in sys.modules if name.startswith("timm.")]:
        del sys.modules[name]


def test_timms_schedulers_are_refused_at_once_with_an_equivalent(timm_schedulers):
    cosine, advice = timm_schedulers.CosineLRScheduler, r"timm's CosineLRScheduler .* Write \{name: cosine"
    for name in (cosine, functools.partial(cosine, t_initial=3), "timm.scheduler.CosineLRScheduler"):
        with pytest.raises(ValueError, match=rf"optimizer\.scheduler: {advice}"):
            model_with({"name": name})
    with pytest.raises(ValueError, match=advice):
        rates_of({"name": lambda optimizer: cosine(optimizer, 3), "interval": "epoch"})
    with pytest.raises(ValueError, match=advice):
        lx.OptimSched(optimizer := optim.SGD([nn.Parameter(torch.ones(1))]), cosine(optimizer, 3))


@pytest.mark.parametrize(
    ("kind", "theirs", "ours"),
    [
        ("Cosine", {"t_initial": 3, "lr_min": 0.01}, {"name": "cosine", "total": 3, "min_lr": 0.01}),
        ("Poly", {"t_initial": 3, "power": 2}, {"name": "polynomial", "total": 3, "power": 2}),
        ("Step", {"decay_t": 2, "decay_rate": 0.5}, {"name": "step", "step_size": 2, "gamma": 0.5}),
        ("MultiStep", {"decay_t": [2], "decay_rate": 0.5}, {"name": "multistep", "milestones": [1], "gamma": 0.5}),
    ],
)
def test_those_equivalents_give_timms_rates(timm_schedulers, kind, theirs, ours):
    optimizer, expected = optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1), []
    scheduler = getattr(timm_schedulers, f"{kind}LRScheduler")(optimizer, **theirs)
    for epoch in range(3):
        scheduler.step(epoch)
        expected.append(optimizer.param_groups[0]["lr"])
    assert rates_of(ours | {"interval": "epoch"})[::7] == pytest.approx(expected)


def test_torchs_scheduler_that_ends_at_zero_warns_and_one_that_passes_zero_does_not():
    with pytest.warns(UserWarning, match="has run out"):
        rates_of({"name": "PolynomialLR", "interval": "step", "total_iters": 5})
    assert 0 in rates_of({"name": "CosineAnnealingLR", "interval": "step", "T_max": 5})


class Scored(lx.SupervisedMixin, L.LightningModule):
    """Notes each validation's value and the rate that follows it."""

    def __init__(self, plateau, metrics="accuracy"):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Linear(4, 3)
        self.set_optimizer({"name": "sgd", "lr": 0.3, "scheduler": {"name": "plateau", "patience": 0, **plateau}})
        self.set_loss("cross_entropy")
        self.set_metrics(metrics)
        self.monitor, self.values = plateau.get("monitor", "val_loss"), []

    def forward(self, x):
        return self.net(x)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.values.append(self.trainer.callback_metrics[self.monitor].item())


def fit_scored(model, *callbacks, trainer=make_trainer, ckpt_path=None, **options):
    batches = [(x, x[:, :3].argmax(1)) for x, _ in make_batches(12)]
    with resuming.expect_crash(callbacks):
        fitting = trainer(**{"max_epochs": 3, "num_sanity_val_steps": 1, "callbacks": list(callbacks), **options})
        fitting.fit(model, loader(batches[:6]), loader(batches[6:]), ckpt_path=ckpt_path)
    return model


def assert_steps_as_torchs(model, mode, values=None):
    optimizer = optim.SGD([nn.Parameter(torch.ones(1))], lr=0.3)
    scheduler = ReduceLROnPlateau(optimizer, mode, patience=0)
    for value in values or model.values:
        scheduler.step(value)
    saved = model.trainer.lr_scheduler_configs[-1].scheduler.state_dict()["position"]["inner"]
    assert (saved["mode"], saved["best"], saved["last_epoch"]) == (mode, scheduler.best, scheduler.last_epoch)
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("plateau", "metrics", "mode"),
    [
        ({"monitor": "val_accuracy"}, "accuracy", "max"),
        ({"monitor": "val_accuracy", "mode": "min"}, "accuracy", "min"),
        ({"monitor": "val_loss"}, "accuracy", "min"),
        ({"monitor": "val_perplexity"}, "perplexity", "min"),
        ({"monitor": "val_mine"}, {"mine": {"name": "f1_score", "average": "macro"}}, "max"),
        ({"monitor": "val_false_positives"}, {"name": "false_positives", "average": "micro"}, "min"),
        ({"monitor": "val_iou_1"}, {"name": "iou", "average": "none"}, "max"),
        ({"monitor": "val_auc"}, "auc", "max"),
        ({"monitor": "val_hamming_distance"}, "hamming_distance", "min"),
    ],
)
def test_a_plateau_follows_its_metrics_direction(plateau, metrics, mode):
    assert_steps_as_torchs(fit_scored(Scored(plateau, metrics)), mode)


EACH_VALIDATION = {"interval": "validation", "monitor": "val_accuracy"}


@pytest.mark.filterwarnings("ignore:Checkpoint directory", "ignore:You're resuming from a checkpoint")
def test_a_plateau_steps_after_each_validation_and_resumes():
    whole = fit_scored(Scored(EACH_VALIDATION), val_check_interval=2)
    assert len(whole.values) == 9
    assert whole.trainer.optimizers[0].param_groups[0]["lr"] < 0.3
    assert_steps_as_torchs(whole, "max")
    for crash in (3, 4, 5, -1):
        model = fit_scored(Scored(EACH_VALIDATION), lx.AutoResume("run", 1), resuming.At(crash), val_check_interval=2)
    assert_steps_as_torchs(model, "max", whole.values)

    stock = ModelCheckpoint("stock", save_top_k=-1)
    fit_scored(Scored(EACH_VALIDATION), stock, val_check_interval=2, enable_checkpointing=True)
    model = fit_scored(Scored(EACH_VALIDATION), val_check_interval=2, ckpt_path="stock/epoch=0-step=6.ckpt")
    assert_steps_as_torchs(model, "max", whole.values)


def test_a_validation_that_only_precedes_a_stop_is_no_step():
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    model = fit_scored(Scored(EACH_VALIDATION), Stop(), val_check_interval=2)
    assert len(model.values) == 2
    assert_steps_as_torchs(model, "max", model.values[:1])


@pytest.mark.two_ranks
def test_each_rank_steps_its_plateau_alike():
    assert_steps_as_torchs(fit_scored(Scored(EACH_VALIDATION), trainer=ranks.ddp, val_check_interval=2), "max")


def test_a_plateau_that_no_validation_could_step_is_refused():
    with pytest.raises(ValueError, match="this run has none"):
        fit_scored(Scored(EACH_VALIDATION), limit_val_batches=0)
    with pytest.raises(ValueError, match=r"monitor: 'val_acc' is not logged\. Did you mean 'val_accuracy'"):
        fit_scored(Scored(EACH_VALIDATION | {"monitor": "val_acc"}), num_sanity_val_steps=0)
    with pytest.raises(ValueError, match="In a plain loop, write `interval: epoch`"):
        lx.MultiOptim.from_config(nn.Linear(1, 1), {"name": "sgd", "scheduler": {"name": "plateau", **EACH_VALIDATION}})
