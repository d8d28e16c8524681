"""`pytorch_lightning` is served as `lightning` is. `tests/support/mirror.py` runs other tests under that name."""

import ast
import os
import signal
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.cli import LightningCLI as UnifiedCLI
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch.utils.data import DataLoader, TensorDataset

import lightning_extras as lx
from tests.support import ROOT, make_trainer, run_python
from tests.support.batching import OUT_OF_MEMORY
from tests.support.event_files import histograms
from tests.support.resuming import TWO, Crash, assert_same, layers, shuffled, validation

PUBLIC_CALLBACKS = [name for name in lx.__all__ if isinstance(kind := getattr(lx, name), type)]
PUBLIC_CALLBACKS = [name for name in PUBLIC_CALLBACKS if issubclass(getattr(lx, name), L.Callback)]


class Steps:
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"width": 8})
        self.net = layers()
        self.set_optimizer(TWO)
        self.set_loss("cross_entropy")

    def forward(self, x):
        return self.net(x)


class Unified(Steps, lx.SupervisedMixin, L.LightningModule):
    pass


class Standalone(Steps, lx.SupervisedMixin, pl.LightningModule):
    pass


def fit(package, folder, at_step_8=None, **options):
    package.seed_everything(0, verbose=False)
    stock = (L.pytorch if package is L else pl).callbacks
    act = stock.LambdaCallback(on_train_batch_end=lambda run, *_: run.global_step == 8 and at_step_8 and at_step_8())
    callbacks = [act, stock.GradientAccumulationScheduler({2: 2}), lx.EMA(0.8), lx.AutoResume(folder, every=1)]
    trainer = make_trainer(package, max_epochs=3, callbacks=callbacks, **options)
    trainer.fit((Unified if package is L else Standalone)(), shuffled(), validation())
    return trainer


def crash():
    raise Crash


@pytest.mark.parametrize(("first", "then"), [(pl, pl), (pl, L), (L, pl)], ids=lambda package: package.__name__)
def test_a_run_resumes_exactly_under_either_name(first, then):
    whole = fit(L, "whole")
    with pytest.raises(Crash):
        fit(first, "run", crash)
    resumed = fit(then, "run")
    assert "step_7" in resumed.ckpt_path
    assert_same(resumed.lightning_module.state_dict(), whole.lightning_module.state_dict())


@pytest.mark.in_child
def test_a_sigterm_ends_with_that_packages_exception():
    with pytest.raises(SIGTERMException) as stop:
        fit(pl, "run", lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert (stop.value.code, lx.find_latest_step("run")) == (143, 8)


def test_last_is_the_runs_newest_checkpoint():
    trained = fit(pl, "run").lightning_module
    trainer, model = make_trainer(pl, callbacks=lx.AutoResume("run")), Standalone()
    trainer.validate(model, validation(), ckpt_path="last", verbose=False)
    assert_same(model.state_dict(), trained.state_dict())


def test_the_plugin_writes_its_checksum():
    trainer = fit(pl, "run", plugins=lx.SafeCheckpointIO())
    trainer.save_checkpoint("own.pt")
    assert b"lightning_extras sha256" in Path("own.pt").read_bytes()[-200:]


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning")
def test_its_cli_takes_each_callback_and_the_plugin(no_arguments):
    arguments = ["--trainer.accelerator=cpu", "--trainer.plugins=lightning_extras.SafeCheckpointIO"]
    for name in PUBLIC_CALLBACKS:
        arguments += [f"--trainer.callbacks+=lightning_extras.{name}"]
        arguments += ["--trainer.callbacks.dirpath=run"] * (name == "AutoResume")
    trainer = LightningCLI(Standalone, args=arguments, run=False, seed_everything_default=0).trainer
    assert {type(callback).__name__ for callback in trainer.callbacks} >= {*PUBLIC_CALLBACKS, "EMA", "AutoResume"}
    assert isinstance(trainer.strategy.checkpoint_io, lx.SafeCheckpointIO)


BATCHING = """
trainer:
  accelerator: cpu
  max_epochs: 2
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_extras.Batching
      init_args: {samples_per_update: 12, micro_batch: SIZE}
    - class_path: lightning_extras.HealthMonitor
      init_args: {on_spike: skip, spike_sigma: 7.5, spike_window: 4}
    - class_path: lightning_extras.Histograms
      init_args: {activations: [net.*]}
    - class_path: lightning_extras.AutoResume
      init_args: {dirpath: run}
"""


@pytest.mark.filterwarnings("ignore::jsonargparse._deprecated.JsonargparseDeprecationWarning", OUT_OF_MEMORY)
@pytest.mark.parametrize("size", ["auto", "2"])
@pytest.mark.parametrize(("package", "cli"), [(L, UnifiedCLI), (pl, LightningCLI)], ids=["lightning", "standalone"])
def test_parts_update_sizes_spikes_and_outputs_from_a_yaml(no_arguments, package, cli, size):
    x = torch.ones(48, 2).index_fill(0, torch.tensor(30), 1000)

    class Line(lx.SupervisedMixin, package.LightningModule):
        def __init__(self, room: int = 2):
            super().__init__()
            self.room, self.net = room, torch.nn.Sequential(torch.nn.Linear(2, 1))
            self.initialize(self.net, "zeros")
            self.set_optimizer({"name": "sgd", "lr": 0.01})
            self.set_loss("mse")

        def forward(self, x):
            if len(x) > self.room:
                raise torch.OutOfMemoryError
            return self.net(x)

        def train_dataloader(self):
            return DataLoader(TensorDataset(x, x[:, :1]), 4)

    Path("config.yaml").write_text(BATCHING.replace("SIZE", size))
    with pytest.warns(UserWarning) as said:
        run = cli(Line, args=["fit", "--config=config.yaml"], seed_everything_default=0)
    assert sum("a spike at step" in str(one.message) for one in said) == 2
    make_trainer(package, max_steps=6).fit(clean := Line(12), DataLoader(TensorDataset(x[:12], x[:12, :1]), 12))
    torch.testing.assert_close(run.model.state_dict(), clean.state_dict())
    assert histograms(run.trainer.log_dir)["Line/net/0/output"][4].num == 12


def test_no_class_of_lightnings_is_tested_for_with_isinstance():
    """That would miss its twin."""
    found = []
    for path in (ROOT / "lightning_extras").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning.")]
        names = {alias.name for node in imports for alias in node.names}
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            if getattr(call.func, "id", "") in ("isinstance", "issubclass") and "both(" not in ast.unparse(call):
                used = {node.id for node in ast.walk(call.args[1]) if isinstance(node, ast.Name)}
                found += [(path.name, name) for name in used & names]
    assert found == []


NOTICES = """
import importlib, logging, os
import lightning_utilities.core.rank_zero as rank_zero
import torch._dynamo, torchmetrics  # before the forks, since they take most of the time

for number, (order, own) in enumerate([
    (["lightning", "lightning_extras"], "lightning.pytorch"),
    (["pytorch_lightning", "lightning_extras"], "pytorch_lightning"),
    (["lightning_extras", "lightning"], "lightning.pytorch"),
    (["lightning_extras", "pytorch_lightning"], "pytorch_lightning"),
]):
    if os.fork():
        os.wait()
        continue
    for name in order:
        importlib.import_module(name)
    rank_zero.rank_zero_info(f"loud {number}")
    logging.getLogger(own).setLevel(logging.ERROR)
    rank_zero.rank_zero_info(f"silenced {number}")
    os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_import_leaves_lightnings_notices_to_the_programs_own_logger():
    lines = run_python("-W", "ignore", "-c", NOTICES).splitlines()
    assert [line for line in lines if line.startswith(("loud", "silenced"))] == [f"loud {n}" for n in range(4)]
