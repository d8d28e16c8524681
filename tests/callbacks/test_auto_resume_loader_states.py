"""Samplers and datasets with a `state_dict` are saved."""

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.support.resuming import Augmented, Plain, Stream, assert_exact, caught, fit, sample

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks")]


class OwnGenerator:
    def __init__(self):
        self.generator = np.random.RandomState(5)

    def __len__(self):
        return 22

    def state_dict(self):
        return {"generator": self.generator.get_state()}  # this holds an array

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


class Shuffling(OwnGenerator, data.Sampler):
    def __iter__(self):
        return iter(self.generator.permutation(22).tolist())


class Noisy(OwnGenerator, data.Dataset):
    def __getitem__(self, index):
        x, y = sample(index)
        return x + self.generator.rand(), y


class Rolling(data.Sampler):
    """Counts an epoch only after its last index, which workers reach ahead of the loop."""

    epochs = 0

    def __len__(self):
        return 22

    def __iter__(self):
        yield from np.roll(range(22), 5 * self.epochs).tolist()
        self.epochs += 1

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Mining(data.WeightedRandomSampler):
    def __init__(self):
        super().__init__(torch.ones(22), 22)

    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


class Miner(Plain):
    def on_train_batch_end(self, outputs, batch, index):
        self.trainer.train_dataloader.sampler.weights[self.global_step] += 9 * outputs["loss"].item()


class NeedsACount(Stream):
    def state_dict(self, num_samples):
        raise AssertionError

    def load_state_dict(self, state):
        raise AssertionError


RUNS = {
    "stream whose state needs an argument": {"train": lambda: DataLoader(NeedsACount(), 4)},
    "sampler": {"train": lambda: DataLoader(Augmented(), 4, sampler=Shuffling())},
    "dataset inside others": {"train": lambda: DataLoader(data.ConcatDataset([data.Subset(Noisy(), range(22))]), 4)},
    "sampler ahead of the loop": {"train": lambda: DataLoader(Augmented(), 4, sampler=Rolling(), num_workers=1)},
    "sampler that training updates": {"train": lambda: DataLoader(Augmented(), 4, sampler=Mining()), "model": Miner},
    "torchdata's sampler": {
        "train": lambda: DataLoader(Augmented(), 4, sampler=StatefulDistributedSampler(range(22), 1, 0)),
    },
    "torchdata's sampler in short epochs": {
        "train": lambda: DataLoader(Augmented(40), 4, sampler=StatefulDistributedSampler(range(40), 1, 0)),
        "limit_train_batches": 6,
    },
    "torchdata's loader": {"train": lambda: StatefulDataLoader(Augmented(), 4)},
}


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("name", RUNS)
def test_a_resume_is_exact(name):
    assert_exact(crashes=(7, 3, 4), **RUNS[name])  # between epochs, inside one, and before its last batch


def test_a_state_that_would_make_the_checkpoint_unsafe_is_left_out_with_a_warning():
    class Unsafe(Shuffling):
        def state_dict(self):
            return {"generator": self.generator}

    with caught() as warnings:
        fit("run", train=lambda: DataLoader(Augmented(), 4, sampler=Unsafe()), max_steps=1)
    assert len(warnings) == 1 and "the state of Unsafe is not saved" in warnings[0]
    assert torch.load("run/step_1_epoch_1.pt", weights_only=True)["global_step"] == 1
