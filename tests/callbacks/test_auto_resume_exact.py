"""An interrupted run ends bit-equal to an uninterrupted one."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor
from lightning.pytorch.utilities import CombinedLoader
from torch.optim import lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler, WeightedRandomSampler
from torchmetrics import MeanMetric

from tests.support.resuming import (
    Augmented,
    Plain,
    Stream,
    assert_exact,
    assert_same,
    caught,
    fit,
    noise,
    outcome,
    sample,
    shuffled,
    validation,
    weights,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks"),
]


def differ(one, other):
    return not torch.equal(weights(one)["net.0.weight"], weights(other)["net.0.weight"])


def test_a_crash_after_any_batch_changes_nothing():
    assert_exact(crashes=[2] * 17)


@pytest.mark.parametrize("every", ["1 epoch", "0.5 epochs", "20%", 5, "0.000001 s"])
def test_every_kind_of_interval(every):
    assert_exact(crashes=(8, 7), resume={"every": every})


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2},
        {"val_check_interval": 0.5, "num_sanity_val_steps": 2},
        {"val_check_interval": 4, "check_val_every_n_epoch": None},
        {"check_val_every_n_epoch": 2},
        {"max_steps": 16},
        {"max_steps": 18, "val_check_interval": 3},
        {"limit_train_batches": 5, "max_epochs": 4},
        {"limit_val_batches": 0},
        {"log_every_n_steps": 4},
        {"precision": "bf16-mixed", "gradient_clip_val": 0.1},
        {"resume": {"background": False}},
    ],
    ids=str,
)
def test_trainer_settings(options):
    assert_exact(**options)


@pytest.mark.parametrize("options", [{}, {"val_check_interval": 3}, {"max_steps": 7}], ids=str)
@pytest.mark.parametrize("batches", [2, 4])
def test_accumulation(batches, options):
    assert_exact(crashes=(5, 4, 5), accumulate_grad_batches=batches, **options)


def test_an_accumulation_schedule():
    assert_exact(crashes=(4, 7, 5), callbacks=lambda: [GradientAccumulationScheduler({0: 1, 1: 3, 2: 2})])


def scheduled(make, interval, monitor=None):
    def configure(module):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        config = {"scheduler": make(optimizer), "interval": interval, "monitor": monitor}
        return {"optimizer": optimizer, "lr_scheduler": config}

    return lambda: Plain(configure)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=0, factor=0.5, threshold=0.5)


SCHEDULERS = {
    "step": scheduled(lambda one: lr_scheduler.StepLR(one, 4, 0.5), "step"),
    "epoch": scheduled(lambda one: lr_scheduler.ExponentialLR(one, 0.5), "epoch"),
    "one cycle": scheduled(lambda one: lr_scheduler.OneCycleLR(one, 0.1, total_steps=20), "step"),
    "lambda": scheduled(lambda one: lr_scheduler.LambdaLR(one, lambda step: 1 / (1 + step)), "step"),
    "plateau": scheduled(plateau, "epoch", "val_loss"),
    "plateau on the training mean": scheduled(plateau, "epoch", "train_loss_epoch"),
    "plateau per step": scheduled(plateau, "step", "train_loss_step"),
}


@pytest.mark.parametrize(
    ("name", "limit"),
    [*((name, {}) for name in SCHEDULERS), *((name, {"max_steps": 17}) for name in ("step", "epoch", "plateau"))],
    ids=str,
)
def test_schedulers(name, limit):
    straight = assert_exact(model=SCHEDULERS[name], callbacks=lambda: [LearningRateMonitor()], **limit)
    assert straight.optimizers[0].param_groups[0]["lr"] != 0.1


class Manual(Plain):
    """Two optimizers, one of which accumulates across the ends of epochs."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))
        first, last = self.optimizers()
        for optimizer in [first, last] if self.trainer.fit_loop.total_batch_idx % 4 == 3 else [first]:
            optimizer.step()
            optimizer.zero_grad()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.net[:2].parameters(), lr=0.05)
        return [first, torch.optim.SGD(self.net[2:].parameters(), lr=0.1)], [lr_scheduler.StepLR(first, 1)]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_manual_optimization_keeps_its_pending_gradients():
    assert_exact(model=Manual)


class Hooked(Plain):
    """Draws random numbers in its hooks, and logs a torchmetrics object."""

    def __init__(self):
        super().__init__()
        self.mean = MeanMetric()

    def on_train_start(self):
        noise()

    def on_train_epoch_start(self):
        self.net[0].bias.data += 0.01 * noise()

    def training_step(self, batch):
        self.mean(batch[0].sum())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("largest", batch[0].max(), on_step=False, on_epoch=True, reduce_fx="max")
        return super().training_step(batch)

    def on_before_backward(self, loss):
        self.log("total", loss, on_step=False, on_epoch=True, reduce_fx="sum")


class Mixup(L.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        batch[0].mul_(1 + 0.1 * noise())


def test_random_hooks_and_a_plain_modules_epoch_values():
    assert_exact(model=Hooked, callbacks=lambda: [Mixup()])


class Lazy(Sampler):
    """Draws each index only when it is asked for."""

    def __len__(self):
        return 22

    def __iter__(self):
        return (int(np.random.randint(11)) + random.randrange(11) for _ in range(22))


class Whole(Augmented):
    def __getitem__(self, indices):
        return torch.utils.data.default_collate([Augmented.__getitem__(self, index) for index in indices])


class Wrapping(DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x * (1 + 0.1 * noise()), y


class Bare:
    def __iter__(self):
        return iter(shuffled())


class Endless:
    """A stateful loader that goes on where the last epoch left it, and could not be replayed."""

    def __init__(self):
        self.position = 0

    def __iter__(self):
        for _ in range(6 - self.position % 6):
            self.position += 1
            x, y = torch.utils.data.default_collate([sample(4 * self.position + i) for i in range(4)])
            yield x + 0.1 * noise(), y

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Rewinding(Endless):
    """A stateful loader in torchdata's manner: each iteration starts afresh, except the first after a load."""

    loaded = False

    def __len__(self):
        return 6

    def __iter__(self):
        self.position, self.loaded = self.position if self.loaded else 0, False
        if self.position < 6:
            yield from super().__iter__()

    def load_state_dict(self, state):
        self.position, self.loaded = state["position"], True


def several(mode, short=lambda: shuffled(8), long=shuffled):
    return lambda: CombinedLoader({"short": short(), "long": long()}, mode)


LOADERS = {
    "weighted": lambda: DataLoader(Augmented(), 4, sampler=WeightedRandomSampler(range(1, 23), 24)),
    "batch sampler": lambda: DataLoader(Augmented(), batch_sampler=BatchSampler(RandomSampler(range(24)), 4, True)),
    "no collation": lambda: DataLoader(Whole(), None, sampler=BatchSampler(RandomSampler(range(22)), 4, False)),
    "lazy sampler": lambda: DataLoader(Augmented(), 4, sampler=Lazy()),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(3)),
    "subclass": lambda: Wrapping(Augmented(), 4, shuffle=True),
    "stream": lambda: DataLoader(Stream(), 4),
    "no DataLoader": Bare,
    "stateful": Endless,
    "stateful with a length": Rewinding,
    "cycled": several("max_size_cycle"),
    "cycled streams": several("max_size_cycle", lambda: DataLoader(Stream(8), 4), lambda: DataLoader(Stream(), 4)),
    "cycled beside a stream": several("max_size_cycle", long=lambda: DataLoader(Stream(), 4)),
    "longest": several("max_size"),
    "shortest": several("min_size", short=lambda: shuffled(40)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loaders(name):
    assert assert_exact(crashes=(3, 2, 2, 3, 2, 6), train=LOADERS[name]).global_step == 18


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_the_weights_of_no_workers(persistent):
    options = {"num_workers": 2, "persistent_workers": persistent}
    straight = assert_exact(crashes=(4, 4, 4), train=lambda: shuffled(**options))
    assert_same(weights(straight), weights(fit("alone")))


def test_a_lazy_sampler_is_read_ahead_by_workers_without_a_change():
    with_workers = fit("workers", train=lambda: DataLoader(Augmented(), 4, sampler=Lazy(), num_workers=2))
    assert_same(weights(with_workers), weights(fit("alone", train=LOADERS["lazy sampler"])))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_with_workers(persistent):
    assert_exact(crashes=(7, 4), train=lambda: DataLoader(Stream(12), 4, num_workers=2, persistent_workers=persistent))


def test_persistent_validation_workers():
    assert_exact(crashes=(9,), val=lambda: validation(num_workers=1, persistent_workers=True))


class Reloading(Plain):
    def train_dataloader(self):
        return shuffled(size=22 + 4 * (self.current_epoch // 2))


def test_reloaded_loaders():
    options = {"reload_dataloaders_every_n_epochs": 2, "max_epochs": 5, "limit_val_batches": 0}
    assert_exact(model=Reloading, train=lambda: None, **options)


def test_skipped_batches_are_not_loaded_and_none_is_missed():
    first, second = shuffled(), shuffled()
    fit("run", train=lambda: first, crash=5, max_epochs=1)
    fit("run", train=lambda: second, max_epochs=1)
    assert len(second.dataset.loaded) == 6
    assert sorted(first.dataset.loaded[:16] + second.dataset.loaded) == list(range(22))


class Seen(L.Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.rows.append(batch[0])


class Noise(Augmented):
    def __getitem__(self, index):
        return torch.tensor([random.random(), np.random.rand(), torch.rand(()), index]).float(), torch.tensor(0)


class Untouched(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch


@pytest.mark.parametrize("workers", [0, 2])
def test_no_two_samples_epochs_or_libraries_share_their_random_numbers(workers):
    seen = Seen()
    loader = DataLoader(Noise(), 4, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    trainer = fit("run", model=Untouched, train=lambda: loader, callbacks=lambda: [seen])
    rows = torch.cat(seen.rows)
    assert rows[:, :3].unique().numel() == 3 * 66
    assert len({tuple(order.tolist()) for order in rows[:, 3].view(3, 22)}) == 3
    assert trainer.train_dataloader is loader and loader.worker_init_fn is None


def test_the_shuffle_follows_the_seed():
    loaders = [shuffled() for _ in range(3)]
    runs = [fit(f"run{i}", seed=seed, train=lambda i=i: loaders[i]) for i, seed in enumerate([1, 1, 2])]
    assert loaders[0].dataset.loaded == loaders[1].dataset.loaded != loaders[2].dataset.loaded
    assert not differ(runs[0], runs[1]) and differ(runs[0], runs[2])


def test_a_loaders_own_generator_decides_its_shuffle_and_is_left_as_it_was():
    loaders = [shuffled(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
    for index, loader in enumerate(loaders):
        fit(f"run{index}", seed=index, train=lambda loader=loader: loader)
    assert loaders[0].dataset.loaded == loaders[1].dataset.loaded != loaders[2].dataset.loaded
    assert torch.equal(loaders[0].generator.get_state(), torch.Generator().manual_seed(1).get_state())


def test_how_often_it_saves_changes_nothing():
    assert_same(outcome(fit("often")), outcome(fit("seldom", resume={"every": 1000})))


def test_without_exact_the_run_is_stock_lightnings_and_resumes_exactly_between_epochs():
    straight = assert_exact(crashes=(8, 8), resume={"exact": False, "every": "1 epoch"})
    assert_same(outcome(straight), outcome(fit(None)))


@pytest.mark.parametrize("name", ["epoch", "plateau"])
def test_raising_max_epochs_continues_a_finished_run(name):
    parts = [fit("run", model=SCHEDULERS[name], max_epochs=epochs) for epochs in (1, 2, 2, 4)]
    assert_same(outcome(*parts), outcome(fit("straight", model=SCHEDULERS[name], max_epochs=4)))


def test_raising_max_steps_continues_the_epoch_that_it_cut_short():
    parts = [fit("run", model=SCHEDULERS["epoch"], max_steps=steps) for steps in (4, 4, 6, 9, 20)]
    straight = fit("straight", model=SCHEDULERS["epoch"], max_steps=20)
    for key in ("weights", "optimizers", "schedulers", "position"):
        assert_same(outcome(*parts)[key], outcome(straight)[key])


@pytest.mark.parametrize(
    ("change", "reason", "steps"),
    [
        ({"train": lambda: shuffled(batch_size=2)}, "the batch size was [4] and is [2]", 4 + 3 + 11),
        ({"train": lambda: shuffled(batch_size=11)}, "the batch size was [4] and is [11]", 4 + 1 + 2),
        ({"accumulate_grad_batches": 3}, "the accumulation was 1 and is 3", 4 + 1 + 2),
        ({"resume": {"exact": False}}, "exact=False", 12),
        ({"train": lambda: shuffled(num_workers=1, in_order=False)}, "in_order=False", 12),
    ],
)
def test_where_exactness_is_impossible_it_says_so_once_and_goes_on(change, reason, steps):
    fit("run", crash=5, max_epochs=2)
    with caught() as warnings:
        trainer = fit("run", max_epochs=2, **change)
    assert len(warnings) == 1 and "not exactly" in warnings[0] and reason in warnings[0]
    assert (trainer.global_step, trainer.current_epoch) == (steps, 2)


@pytest.mark.gpu
def test_cuda_random_state_and_background_saves():
    assert_exact(accelerator="cuda", devices=1)
