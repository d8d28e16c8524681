import importlib.util
import math
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.core.saving import save_hparams_to_yaml
from torch import nn

import lightning_extras as lx
from lightning_extras.config import registry
from lightning_extras.config.patterns import parameter_names, select
from lightning_extras.timing.durations import TIMED, Duration, parse_duration
from lightning_extras.timing.run_length import RunLength
from tests.support import make_trainer
from tests.support.regression import Configured, loader, make_net


def test_a_registered_name_works_in_any_spelling(scratch_registry):
    lx.register("activation", "my_act", nn.Tanh)
    lx.register("activation", "my_act", nn.Tanh)
    assert type(lx.build_activation("My-Act")) is nn.Tanh
    assert "my_act" in lx.names("activation")
    with pytest.raises(ValueError, match="'ReLU' is taken by 'relu'"):
        lx.register("activation", "ReLU", nn.Tanh)
    with pytest.raises(ValueError, match="Did you mean 'optimizer'"):
        lx.names("optimisers")


def test_a_registered_schedule_is_told_the_length(scratch_registry):
    lx.register(
        "scheduler",
        "down",
        lambda optimizer, total_steps: torch.optim.lr_scheduler.PolynomialLR(optimizer, total_steps),
    )
    model = Configured({"name": "sgd", "lr": 1, "scheduler": {"name": "down", "interval": "step"}})
    make_trainer(max_steps=4).fit(model, loader())
    assert model.first_rates == pytest.approx([1, 0.75, 0.5, 0.25])


def test_another_package_adds_a_name_through_an_entry_point(scratch_registry, tmp_path, monkeypatch):
    (tmp_path / "wavy.py").write_text(
        "import torch\nclass Wave(torch.nn.Module):\n    forward = staticmethod(torch.sin)\n"
    )
    (info := tmp_path / "wavy-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: wavy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[lightning_extras.activation]\nsine_wave = wavy:Wave\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "sine_wave" in lx.names("activation")
    assert "wavy" not in sys.modules
    assert lx.build_activation("SineWave")(torch.tensor(math.pi / 2)) == 1
    del sys.modules["wavy"]


def test_a_dotted_path_never_imports_and_must_be_of_the_kind(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="has not imported. Add `import stranger`"):
        lx.build_optimizer(make_net(), "stranger.Optimizer")
    with pytest.raises(ValueError, match="'torch.nn.Linear' is not a loaded Optimizer class"):
        lx.build_optimizer(make_net(), "torch.nn.Linear")
    with pytest.raises(ValueError, match="initializers are not classes"):
        lx.initialize(make_net(), "torch.nn.init.eye_")


@pytest.mark.parametrize(
    ("value", "amount", "unit"),
    [
        (500, 500, "steps"),
        ("1e3", 1000, "steps"),
        (" 500 Steps", 500, "steps"),
        ("1 epoch", 1, "epochs"),
        ("0.5epochs", 0.5, "epochs"),
        ("5 %", 5, "percent"),
        ("10 min", 600, "seconds"),
        ("1.5h", 5400, "seconds"),
    ],
)
def test_durations(value, amount, unit):
    assert parse_duration(value, "every", units=TIMED) == Duration(amount, unit)


@pytest.mark.parametrize("value", [0, -1, "10min", "10m", "1,000", 1.5, "150%", True, None, "1e999", float("nan"), ""])
def test_a_bad_duration_names_the_setting(value):
    with pytest.raises(ValueError, match=r"^warmup: "):
        parse_duration(value, "warmup")


@pytest.mark.parametrize("options", [{"max_epochs": 3}, {"max_steps": 8}, {"max_epochs": 2, "max_steps": 30}])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_run_length_is_what_the_trainer_then_runs(options, accumulate):
    trainer = make_trainer(accumulate_grad_batches=accumulate, **options)
    trainer.fit(Configured("sgd"), loader())
    assert (RunLength.of(trainer).steps, RunLength.of(trainer).epochs) == (trainer.global_step, trainer.current_epoch)


@pytest.mark.parametrize("wrap", [lambda net: torch.compile(net, backend="eager"), nn.DataParallel])
@pytest.mark.slow
def test_wrappers_change_no_name(wrap):
    net = make_net()
    assert parameter_names(wrap(net)) == {param: [name] for name, param in net.named_parameters()}


def test_a_module_that_is_shared_matches_under_both_names():
    layer = nn.Linear(1, 1)
    names = parameter_names(nn.ModuleDict({"module": layer, "again": layer}))
    assert select(names, "module.w*", "params") == select(names, "again.weight", "params") == [layer.weight]


class Saved(lx.OptimizerMixin, lx.InitializerMixin, L.LightningModule):
    def __init__(self, optimizer, init):
        super().__init__()
        self.save_hyperparameters()
        self.net = self.initialize(make_net(), init)
        self.set_optimizer(optimizer)

    def training_step(self, batch):
        return self.net(batch[0]).square().mean()


def test_spec_classes_reload_under_weights_only_and_loaded_weights_stay():
    groups = {"head": lx.GroupSpec("net.2.*", lr=0.5)}
    spec = lx.OptimizerSpec("sgd", groups=groups, scheduler=lx.SchedulerSpec("cosine", warmup="5%"))
    trainer = make_trainer(max_epochs=1, logger=L.pytorch.loggers.CSVLogger("."))
    trainer.fit(model := Saved({"all": spec}, lx.InitializerSpec("he_normal")), loader())
    trainer.save_checkpoint("model.ckpt")
    loaded = Saved.load_from_checkpoint("model.ckpt", weights_only=True)
    assert loaded.optimizer_plan() == model.optimizer_plan()
    assert torch.equal(loaded.net[0].weight, model.net[0].weight)


@pytest.mark.parametrize(
    "spec",
    [
        lx.OptimizerSpec("sgd", params=["net.*"]),
        lx.GroupSpec("net.*", lr=0.5),
        lx.SchedulerSpec("cosine", warmup="5%"),
        lx.LossSpec("sum", terms={"a": "mse"}),
        lx.MetricSpec("mae"),
        lx.InitializerSpec("zeros", params="*.bias"),
    ],
    ids=lambda spec: type(spec).__name__,
)
def test_a_logger_writes_each_spec_class_although_omegaconf_is_installed(spec):
    assert importlib.util.find_spec("omegaconf")
    save_hparams_to_yaml("hparams.yaml", {"nested": {"spec": spec}, "width": 3})
    assert "width: 3" in Path("hparams.yaml").read_text(encoding="utf-8")


def test_an_entry_point_with_a_built_in_name_is_not_passed_over(tmp_path, monkeypatch):
    (info := tmp_path / "other-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[lightning_extras.loss]\nfocal = torch.nn:L1Loss\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_offered_names", registry._offered_names.__wrapped__)
    with pytest.raises(ValueError, match="'focal' is taken"):
        lx.build_loss("focal")
