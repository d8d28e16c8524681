"""A private name that another library renames stops only the feature that needs it, at set-up."""

import ast
import re
from importlib import metadata

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from packaging.requirements import Requirement
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

import lightning_extras as lx
from lightning_extras._compat import callbacks, logged_values, loop, processes, torch_internals
from tests.support import ROOT, make_trainer
from tests.support.regression import Configured, loader, scaler_plugin
from tests.support.resuming import Plain, Supervised, assert_exact, fit, shuffled, validation
from tests.support.upstream import renamed

NAMES = [
    *[("lightning", make_trainer, path) for path in (*loop.TRAINER_NAMES, *loop.EXACT_NAMES)],
    *[("torchmetrics", SumMetric, path) for path in loop.METRIC_NAMES],
    *[("torch", lambda: DataLoader([]), path) for path in processes.LOADER_NAMES],
]


def message(package, path):
    return re.escape(f"{path!r}, which {package} {metadata.version(package)} lacks")


@pytest.mark.parametrize(("package", "make_root", "path"), NAMES, ids=[path for _, _, path in NAMES])
def test_auto_resume_stops_at_set_up_and_the_rest_works(package, make_root, path):
    with renamed(make_root(), path.replace(".__class__", "")):
        trainer = make_trainer(max_steps=1, callbacks=[lx.AutoResume("run")])
        with pytest.raises(RuntimeError, match=f"AutoResume.*{message(package, path)}"):
            trainer.fit(Plain(), shuffled(), validation())
        assert trainer.global_step == 0 and not trainer.optimizers

        callbacks = [lx.HealthMonitor(), lx.Histograms(), lx.RunLog(), lx.StepDecay()]
        trainer = make_trainer(max_steps=1, callbacks=callbacks, logger=TensorBoardLogger("logs"))
        trainer.fit(Supervised("adamw"), shuffled())
        assert trainer.callback_metrics["train_loss"] > 0


@pytest.mark.parametrize("path", loop.EXACT_NAMES)
@pytest.mark.slow
def test_without_exact_auto_resume_needs_fewer_names(path):
    with renamed(make_trainer(), path):
        fit("run", max_epochs=1, resume={"exact": False})
        assert fit("run", max_epochs=2, resume={"exact": False}).ckpt_path.endswith("step_6_epoch_1.pt")


def test_auto_resume_works_without_the_sigterm_broadcast():
    with renamed(make_trainer(), "fit_loop.epoch_loop._broadcast_sigterm_tensor"):
        assert_exact(crashes=(3,), max_epochs=1)


def test_auto_resume_refuses_a_tuner_that_it_can_not_tell_from_a_fit():
    with renamed(LearningRateFinder(), "_early_exit"):
        with pytest.raises(RuntimeError, match=message("lightning", "_early_exit")):
            fit("run", callbacks=lambda: [LearningRateFinder()])
        assert fit("run", max_steps=1).global_step == 1


@pytest.mark.parametrize("kind", [lx.HealthMonitor, lx.Histograms])
def test_the_monitors_need_their_name_only_under_a_scaler(kind):
    name = "_step_supports_amp_scaling"
    options = {"max_steps": 1, "logger": TensorBoardLogger("logs")}
    with renamed(torch.optim.SGD([torch.ones(1)]), name):
        with pytest.raises(RuntimeError, match=f"{kind.__name__}.*{message('torch', name)}"):
            make_trainer(callbacks=[kind()], plugins=scaler_plugin(), **options).fit(Configured("adam"), loader())
        (trainer := make_trainer(callbacks=[kind()], **options)).fit(Configured("adam"), loader())
    assert trainer.global_step == 1


@pytest.mark.parametrize("path", loop.EMA_NAMES)
def test_the_average_stops_at_set_up(path):
    with renamed(make_trainer(), path), pytest.raises(RuntimeError, match=f"EMA.*{message('lightning', path)}"):
        fit(None, callbacks=lambda: [lx.EMA()])


def test_skipping_and_the_results_of_a_test_stop_at_set_up():
    with renamed(make_trainer(), loop.Point.CLIP.value):
        trainer = make_trainer(max_steps=1, callbacks=[lx.HealthMonitor(on_nonfinite="skip")])
        with pytest.raises(RuntimeError, match=message("lightning", loop.Point.CLIP.value)):
            trainer.fit(Plain(), shuffled(), validation())
    with renamed(make_trainer(), "test_loop._print_results"), pytest.raises(RuntimeError, match="_print_results"):
        make_trainer().test(Supervised("adamw"), validation())


@pytest.mark.parametrize("path", loop.BATCHING_NAMES)
def test_the_size_of_an_update_stops_at_set_up(path):
    with renamed(make_trainer(), path), pytest.raises(RuntimeError, match=f"Batching.*{message('lightning', path)}"):
        fit(None, callbacks=lambda: [lx.Batching(8)])


@pytest.mark.parametrize("name", torch_internals.GRADIENT_HOOKS)
def test_micro_batches_stop_at_set_up(name, monkeypatch):
    """The names are those of a C type, which can't lose them here."""
    assert hasattr(torch.ones(1), name)
    monkeypatch.setattr(torch_internals, "GRADIENT_HOOKS", [f"{name}_renamed"])
    with pytest.raises(RuntimeError, match=f"Batching.*{message('torch', f'{name}_renamed')}"):
        fit(None, model=Supervised, callbacks=lambda: [lx.Batching(micro_batch=2)])


def test_every_private_name_of_the_loops_is_checked():
    nodes = ast.walk(ast.parse((ROOT / "lightning_extras/_compat/loop.py").read_bytes()))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {part for point in loop.Point for part in point.value.split(".")}
    paths = [*(path for _, _, path in NAMES), *loop.SKIP_NAMES, *(point.value for point in logged_values.RESULT_POINTS)]
    checked = {part for path in (*paths, *loop.EMA_NAMES) for part in path.split(".")}
    unchecked = {name for name in used - checked if re.match("_(?!lx)[a-z]", name)}
    assert unchecked == {"_broadcast_sigterm_tensor"}  # which has a test of its own above


def test_no_minor_version_of_lightning_or_torch_is_ruled_out():
    declared = re.findall(r'"((?:torch|lightning)>=[^"]*)"', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    assert [Requirement(text).specifier.contains("2.99") for text in declared] == [True, True]


@pytest.mark.parametrize("path", callbacks.MODEL_CHECKPOINT_NAMES)
def test_only_beside_model_checkpoint_does_auto_resume_need_its_names(path):
    with renamed(ModelCheckpoint(), path):
        with pytest.raises(RuntimeError, match=f"beside ModelCheckpoint.*{message('lightning', path)}"):
            fit("run", enable_checkpointing=True, crash=1)
        assert fit("run", max_steps=1).global_step == 1
