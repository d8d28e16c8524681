"""The generators in datasets, transforms and samplers, and what else a sampler without a state changes in itself."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, WeightedRandomSampler, default_collate

from tests.support.resuming import Augmented, Plain, assert_exact, assert_same, fit, sample, weights

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")


class Jitter:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, x):
        if self.generator is None:
            self.generator = np.random.default_rng(5)
        is_torch = isinstance(self.generator, torch.Generator)
        return x + float(torch.rand((), generator=self.generator) if is_torch else self.generator.random())


class Compose:
    def __init__(self, *transforms):
        self.transforms = list(transforms)

    def __call__(self, x):
        for transform in self.transforms:
            x = transform(x)
        return x


def jitters(*more):
    generators = (torch.Generator().manual_seed(1), np.random.RandomState(2), random.Random(3), *more)
    return Compose(*map(Jitter, generators))


class Transformed(Augmented):
    def __init__(self, transform):
        super().__init__(12)
        self.transform, self.rng = transform, np.random.default_rng(4)

    def __getitem__(self, index):
        x, y = sample(index)
        return self.transform(x) + self.rng.random(), y


class Shuffling(IterableDataset):
    def __init__(self):
        self.rng, self.transform = np.random.default_rng(4), jitters()

    def __iter__(self):
        for index in self.rng.permutation(12):
            x, y = sample(int(index))
            yield self.transform(x), y


class Bookmarked(IterableDataset):
    """Its state leaves its transform out."""

    def __init__(self):
        self.place, self.transform = 0, jitters()

    def __iter__(self):
        while self.place < 12:
            self.place += 1
            x, y = sample(self.place)
            yield self.transform(x), y
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Mixing:
    def __init__(self):
        self.jitter = jitters()

    def __call__(self, samples):
        x, y = default_collate(samples)
        return self.jitter(x), y


class Reshuffling(Sampler):
    """Each epoch's order comes from the last one's, by a generator of its own and a count."""

    def __init__(self):
        self.indices, self.rng, self._epochs = list(range(12)), random.Random(1), 0

    def __len__(self):
        return 12

    def __iter__(self):
        self._epochs += 1
        self.rng.shuffle(self.indices)
        return iter(np.roll(self.indices, self._epochs).tolist())


class WithWords(Reshuffling):
    """Its state holds an array of a type that torch can't send to another rank."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.RandomState(1)

    def state_dict(self):
        return {"rng": self.rng.get_state(), "indices": self.indices, "epochs": self._epochs}

    def load_state_dict(self, state):
        self.rng.set_state(state["rng"])
        self.indices, self._epochs = state["indices"], state["epochs"]


LOADERS = {
    "dataset": lambda: DataLoader(Transformed(jitters(None)), 4, shuffle=True, collate_fn=Mixing()),
    "workers": lambda: DataLoader(Transformed(jitters()), 4, num_workers=2, collate_fn=Mixing()),
    "persistent workers": lambda: DataLoader(Transformed(jitters()), 4, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Shuffling(), 4),
    "stream with a state": lambda: DataLoader(Bookmarked(), 4),
    "stream with persistent workers": lambda: DataLoader(Shuffling(), 4, num_workers=1, persistent_workers=True),
    "sampler": lambda: DataLoader(Augmented(12), 4, sampler=Reshuffling()),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loaders_own_randomness_resumes(name):
    assert_exact([2, 3, 2], train=LOADERS[name], max_epochs=2)


def test_without_workers_a_dataset_draws_the_numbers_that_it_would_alone():
    class Noting(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen[trainer.global_step] = batch[0]

    class Untouched(Plain):
        on_after_batch_transfer = L.LightningModule.on_after_batch_transfer

    seen, loader = {}, lambda: DataLoader(Transformed(jitters()), 4)
    for crash in (5, None):
        fit("run", model=Untouched, train=loader, callbacks=lambda: [Noting()], crash=crash)
    alone = loader()
    assert_same(list(seen.values()), [x for _ in range(3) for x, _ in alone])


def test_with_workers_each_batch_gets_other_numbers_however_many_there_are():
    def run(workers):
        loader = lambda: DataLoader(Transformed(jitters()), 4, num_workers=workers, collate_fn=Mixing())  # noqa: E731
        return weights(fit(f"run{workers}", train=loader, max_epochs=1, resume={"every": 99}))

    assert_same(run(1), run(2))


@pytest.mark.parametrize("every", [1, 2])
def test_a_validation_sets_generators_resume(every):
    val = lambda: DataLoader(Transformed(jitters()), 4)  # noqa: E731
    assert_exact(
        [8, 3], train=lambda: DataLoader(Augmented(12), 4), val=val, check_val_every_n_epoch=every, max_epochs=4
    )


def test_a_transform_that_a_hook_swaps_and_weights_that_training_updates_resume():
    class Harder(Plain):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.transform = Jitter(random.Random(self.current_epoch))

        def on_train_batch_end(self, outputs, batch, index):
            self.trainer.train_dataloader.sampler.weights[index] += 9 * outputs["loss"].item()

    def loader():
        return DataLoader(Transformed(jitters()), 4, sampler=WeightedRandomSampler([1.0] * 12, 12))

    assert_exact([2, 3, 2], model=Harder, train=loader)


@pytest.mark.two_ranks
def test_generators_resume_on_two_ranks():
    def loader():
        return DataLoader(Transformed(jitters()), 4, sampler=WithWords())

    assert_exact([2, 3], train=loader, max_epochs=2, strategy="ddp", devices=2, use_distributed_sampler=False)
