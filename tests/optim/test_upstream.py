"""What the optimizer code expects of Lightning and torch beyond their documented API."""

import contextlib

import pytest
import pytorch_lightning as pl
import torch
from lightning import pytorch as unified
from lightning.pytorch.callbacks import LearningRateFinder
from torch.optim.lr_scheduler import StepLR

from lightning_extras._compat import callbacks, torch_internals
from tests.support import make_trainer
from tests.support.regression import CONFIG, Configured, Recording, loader, make_net
from tests.support.upstream import renamed


class Stock(Recording):
    lr = 0.1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


@pytest.mark.parametrize("package", [unified, pl])
def test_the_finder_of_either_package_is_found(package):
    finder = type("Own", (package.callbacks.LearningRateFinder,), {})()
    assert callbacks.lr_finder_of(make_trainer(package, callbacks=[finder])) is finder
    assert callbacks.lr_finder_of(make_trainer(package)) is None


def test_a_sweep_takes_the_callbacks_away_and_then_gives_each_group_its_suggestion():
    class Noting(Stock):
        def on_train_batch_start(self, *_):
            sweeping.append(callbacks.is_sweeping(self.trainer, finder))

    sweeping, finder = [], LearningRateFinder(1e-4, 1, 25, early_stop_threshold=None)
    assert callbacks.suggested_rate(finder) is None
    make_trainer(max_epochs=4, callbacks=[finder]).fit(model := Noting(), loader())
    assert sweeping == [True] * 25 + [False] * 28
    assert model.rates[-1] == [callbacks.suggested_rate(finder)] != [0.1]


def test_without_optimal_lr_only_lr_find_stops():
    with renamed(finder := LearningRateFinder(), "optimal_lr"):
        make_trainer(max_steps=1).fit(Configured(CONFIG), loader())
        with pytest.raises(RuntimeError, match=rf"lr_find .*'optimal_lr', which lightning {unified.__version__} lacks"):
            make_trainer(max_steps=1, callbacks=[finder]).fit(model := Configured(CONFIG), loader())
    assert not model.rates


def test_an_added_group_is_split_in_that_optimizer_alone():
    net = make_net()
    patched, other = (torch.optim.SGD(net[0].parameters()) for _ in range(2))
    torch_internals.split_added_groups(patched, lambda group: [{"params": [param]} for param in group["params"]])
    for optimizer in (patched, other):
        optimizer.add_param_group({"params": list(net[2].parameters())})
    assert (len(patched.param_groups), len(other.param_groups)) == (3, 2)


def test_a_scheduler_patch_surrounds_the_step_and_leaves_no_trace():
    @contextlib.contextmanager
    def noting(optimizer):
        seen.append(optimizer.param_groups[0]["lr"])
        yield
        seen.append(optimizer.param_groups[0]["lr"])

    seen, optimizer = [], torch.optim.SGD(make_net().parameters(), lr=1.0)
    scheduler = StepLR(optimizer, 1, 0.5)
    attributes, keys = set(vars(scheduler)), set(scheduler.state_dict())
    assert not torch_internals.SchedulerPatch.is_on(scheduler)
    patch = torch_internals.SchedulerPatch(scheduler, noting)
    optimizer.step()
    scheduler.step()
    assert torch_internals.SchedulerPatch.is_on(scheduler) and set(scheduler.state_dict()) == keys
    patch.remove()
    scheduler.step()
    assert seen == [1.0, 0.5] and set(vars(scheduler)) == attributes
