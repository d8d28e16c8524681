"""What a resume would refuse to load is reported at the first save."""

import pickle
import warnings
from argparse import Namespace
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.ranks import ddp
from tests.support.regression import Configured, loader
from tests.support.resuming import At, Crash


class Saving(Configured):
    def __init__(self, setting, width=3):
        super().__init__("sgd")
        self.save_hyperparameters()


class SavingWhole(Configured):
    def __init__(self, config):
        super().__init__("sgd")
        self.save_hyperparameters(config)


class Data(L.LightningDataModule):
    def __init__(self, folder):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return loader()


class Stateful(L.Callback):
    def state_dict(self):
        return {"best": np.float32(1)}


def fit(model, *callbacks, data=None, **options):
    trainer = make_trainer(max_epochs=2, callbacks=[lx.AutoResume("run", 2), *callbacks])
    trainer.fit(model, data or loader(), **options)
    return model


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: [Saving(OmegaConf.create({"lr": 1}))], "the hyperparameter 'setting' holds a DictConfig"),
        (lambda: [Saving({"betas": OmegaConf.create([1, 2])})], "the hyperparameter 'setting' holds a ListConfig"),
        (lambda: [Saving([Namespace(a=1)])], "the hyperparameter 'setting' holds a Namespace"),
        (lambda: [Saving(torch.optim.SGD)], "the hyperparameter 'setting' holds a SGD"),
        (lambda: [SavingWhole(OmegaConf.create({"lr": 1}))], "the hyperparameters' mapping holds a DictConfig"),
        (lambda: [Saving(1), Stateful()], "the checkpoint's 'callbacks' holds a"),
    ],
)
def test_the_warning_comes_once_and_is_true(run, words):
    with pytest.warns(UserWarning, match=f"(?s){words}.*weights_only=False") as caught, pytest.raises(Crash):
        fit(*run(), At(5))
    assert sum("a resume would fail" in str(warning.message) for warning in caught) == 1
    with pytest.raises(pickle.UnpicklingError):
        fit(*run())
    assert len(fit(*run(), weights_only=False).rates) == 14 - 4


def test_a_data_modules_count_too():
    with pytest.warns(UserWarning, match=r"the data module's hyperparameter 'folder' holds a \w*Path"):
        fit(Saving(1), data=Data(Path("data")))


@pytest.mark.parametrize(
    "setting", [{"a": [1, (2.5, None)], "b": {3}}, torch.ones(2), lx.OptimizerSpec("sgd"), torch.half]
)
def test_what_loads_draws_no_warning(setting):
    with pytest.raises(Crash):
        fit(Saving(setting), At(5))
    assert len(fit(Saving(setting)).rates) == 14 - 4


def test_a_class_that_the_program_has_allowed_draws_none():
    with torch.serialization.safe_globals([Namespace]):
        fit(Saving([Namespace(a=1)]))
        assert fit(Saving([Namespace(a=1)])).rates == []


@pytest.mark.two_ranks
def test_on_two_ranks_the_first_warns():
    trainer = ddp(callbacks=[lx.AutoResume("run")])
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "AutoResume")
        trainer.fit(Saving(Path("data")), loader())
    assert ["a resume would fail" in str(warning.message) for warning in caught] == [True] * trainer.is_global_zero
