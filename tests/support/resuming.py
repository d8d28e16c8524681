"""Small runs that use every source of randomness, and the means to interrupt and compare them."""

import contextlib
import os
import random
import warnings
import weakref
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import lightning_extras as lx
from tests.support import make_trainer


def noise():
    return random.random() + random.gauss(0, 1) + np.random.rand() + np.random.randn() + torch.rand(()).item()


def sample(index):
    return torch.sin(torch.arange(4.0) * (index + 1)), torch.as_tensor(index % 3)


class Augmented(Dataset):
    def __init__(self, size=22):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        x, y = sample(index)
        return x + 0.1 * noise(), y


class Stream(IterableDataset):
    def __init__(self, size=22):
        self.size = size

    def __iter__(self):
        for index in random.sample(range(self.size), self.size):
            x, y = sample(index)
            yield x + 0.1 * noise(), y


def shuffled(size=22, batch_size=4, **options):
    return DataLoader(Augmented(size), batch_size=batch_size, shuffle=True, **options)


def validation(**options):
    return DataLoader(TensorDataset(*map(torch.stack, zip(*map(sample, range(8)), strict=True))), 4, **options)


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


class Plain(L.LightningModule):
    """A module with none of our mixins. `configure(module)` replaces its optimizer."""

    def __init__(self, configure=None, lr=0.05):
        super().__init__()
        self.net, self.configure, self.lr = layers(), configure, lr

    def on_after_batch_transfer(self, batch, dataloader_idx):
        parts = [part for part in batch.values() if part is not None] if isinstance(batch, dict) else [batch]
        x, y = (torch.cat(column) for column in zip(*parts, strict=True))
        return (x + 0.01 * noise() if self.trainer.training else x), y

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), on_step=True, on_epoch=True, sync_dist=True)

    def configure_optimizers(self):
        return self.configure(self) if self.configure else torch.optim.AdamW(self.parameters(), lr=self.lr)


TWO = {
    "body": {"name": "muon", "lr": 0.02, "params": "net.0.weight", "scheduler": {"name": "cosine", "warmup": "10%"}},
    "rest": {"name": "adamw", "scheduler": {"name": "step", "interval": "epoch", "options": {"step_size": 1}}},
}


class Supervised(lx.SupervisedMixin, L.LightningModule):
    def __init__(self, optimizer=TWO):
        super().__init__()
        self.net = layers()
        self.set_optimizer(optimizer)
        self.set_loss("cross_entropy")
        self.set_metrics(["accuracy"])

    def forward(self, x):
        return self.net(x)


class Alternating(lx.AlternatingMixin, L.LightningModule):
    loss, validation_step = Plain.loss, Plain.validation_step

    def __init__(self, same_batch=False):
        super().__init__()
        self.net = layers()
        self.set_optimizer(TWO)
        self.set_phases(["rest"] * 3 + ["body"], same_batch=same_batch)

    def phase_loss(self, phase, batch):
        return self.loss(batch) * (1 + 0.1 * noise())


class Records(Logger):
    name, version = "records", 0

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.update({(step, key): value for key, value in metrics.items() if key != "epoch"})


class Crash(Exception):
    pass


_DONE = weakref.WeakKeyDictionary()  # outside of the callbacks, whose attributes a resume restores


class At(L.Callback):
    """Calls `action` (by default a crash) at the end of this process's `batches`-th batch."""

    def __init__(self, batches, action=None):
        self.batches, self.action = batches, action

    @property
    def left(self):
        return self.batches - _DONE.get(self, 0)

    def on_train_batch_end(self, *_):
        _DONE[self] = _DONE.get(self, 0) + 1
        if self.left == 0:
            if self.action is None:
                raise Crash
            self.action()


def expect_crash(is_planned):
    """Catch a planned `Crash`, and fail if it doesn't come. Give a bool, or the callbacks that may hold an `At`."""
    if not isinstance(is_planned, bool):
        is_planned = any(isinstance(one, At) and one.action is None and one.left > 0 for one in is_planned)
    return pytest.raises(Crash) if is_planned else contextlib.nullcontext()


def seed_generators(seed):
    """Give the generators another state, in a program that calls `seed_everything(0)`. Another seed is another run."""
    L.seed_everything(seed, verbose=False)
    os.environ["PL_GLOBAL_SEED"] = "0"


def fit(
    folder,
    *,
    model=Plain,
    train=shuffled,
    val=validation,
    seed=0,
    crash=None,
    resume=None,
    callbacks=list,
    ckpt_path=None,
    **options,
):
    """Do what a new process would: seed, build everything anew, and fit. With `folder=None` there is no AutoResume."""
    seed_generators(seed)
    extra = [*callbacks(), *([At(crash)] if crash else [])]
    if folder is not None:
        extra.append(lx.AutoResume(folder, **{"every": 1, **(resume or {})}))
    limits = {} if "max_steps" in options else {"max_epochs": 3}
    trainer = make_trainer(callbacks=extra, **{"logger": Records(), "log_every_n_steps": 1, **limits, **options})
    with expect_crash(bool(crash)):
        trainer.fit(model(), train(), val(), ckpt_path=ckpt_path)
    return trainer


def outcome(*trainers):
    """All that must not depend on interruptions, for the processes of one run."""
    last = trainers[-1]
    return {
        "weights": last.lightning_module.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in last.optimizers],
        "schedulers": [config.scheduler.state_dict() for config in last.lr_scheduler_configs],
        "position": (last.global_step, last.current_epoch),
        "metrics": dict(last.callback_metrics),
        "logged": {key: value for trainer in trainers for key, value in trainer.logger.rows.items()},
    }


def assert_same(actual, expected, path="value"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    else:
        assert torch.equal(actual, expected) if isinstance(expected, torch.Tensor) else actual == expected, path


def assert_exact(crashes=(3, 3, 3, 2, 6), **options):
    """Crash a run again and again, in the middle and at the ends of epochs, and compare it with an undisturbed one."""
    straight = fit("straight", **options | {"resume": options.get("resume", {}) | {"every": 1000}})
    # Other random states after the first process show that all comes from the checkpoint.
    parts = [fit("resumed", crash=crash, seed=seed, **options) for seed, crash in enumerate([*crashes, None])]
    assert all(part.ckpt_path for part in parts[1:])
    assert_same(outcome(*parts), outcome(straight))
    return straight


def names(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def contents(folder):
    """Return the bytes of each file below a folder, by its path."""
    return {path.as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps(folder):
    return sorted(int(name.split("_")[1]) for name in names(folder))


def fit_from_yaml(module, init_args, *overrides):
    """Fit through the stock CLI, with `AutoResume`'s `init_args` as YAML. It needs the fixture `no_arguments`."""
    Path("config.yaml").write_text(f"""
trainer:
  accelerator: cpu
  logger: false
  enable_checkpointing: false
  enable_progress_bar: false
  callbacks:
    - class_path: lightning_extras.AutoResume
      init_args: {init_args}
""")
    arguments = ["fit", "--config=config.yaml", *overrides]
    return LightningCLI(module, args=arguments, seed_everything_default=0, save_config_callback=None).trainer


@contextlib.contextmanager
def caught():
    """Collect the text of every warning that the suite would fail on."""
    texts = []
    with warnings.catch_warnings(record=True) as records:
        warnings.filters[:] = [("always", *rule[1:]) if rule[0] == "error" else rule for rule in warnings.filters]
        yield texts
    texts.extend(str(record.message) for record in records)


def weights(trainer):
    return trainer.lightning_module.state_dict()
