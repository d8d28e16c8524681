"""With other ranks, another batch size or another accumulation, an epoch goes on at its next sample."""

import itertools
import random
import re
import time
from collections import Counter
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch.utils import data
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import Observer, make_trainer
from tests.support.children import on_ranks
from tests.support.resuming import Crash, caught, expect_crash, seed_generators, steps

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks"),
    pytest.mark.filterwarnings("ignore:Your `IterableDataset` has `__len__` defined"),
]


class Seeing(Observer, L.LightningModule):
    """Notes the samples of each epoch, and crashes before its batch number `crash` of this process."""

    notes = ("left", "seen", "ends")

    def __init__(self, crash):
        super().__init__()
        self.weight, self.left, self.seen, self.ends = torch.nn.Parameter(torch.ones(())), crash, [], 0

    def training_step(self, batch):
        self.left -= 1
        if self.left < 0:
            raise Crash
        batch = batch["long"] if isinstance(batch, dict) else batch
        self.seen += [(self.current_epoch, sample) for sample in batch.tolist()]
        return self.weight * batch.float().mean() / 100

    def validation_step(self, batch):
        self.ends += 1

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def leg(make_loader, crash=1000, folder="run", seed=0, ranks=1, on_change="raise", **options):
    """Run one process of a job. Return its samples, its warnings and the number of its validations."""
    seed_generators(seed)
    model, devices = Seeing(crash), {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer = make_trainer(
        callbacks=[lx.AutoResume(folder, every=1, on_change=on_change)], **{"max_epochs": 1, **devices, **options}
    )
    with caught() as warnings, expect_crash(crash < 1000):
        trainer.fit(model, make_loader(), [0])
    return model.seen, warnings, model.ends


class Stream(data.IterableDataset):
    """Each worker shuffles its part as it goes. The first worker's part is the shortest."""

    def __iter__(self):
        info = data.get_worker_info()
        left = list(range(41) if info is None else range(9) if info.id == 0 else range(9, 41))
        while left:
            yield left.pop(random.randrange(len(left)))


class Counted(Stream):
    def __len__(self):
        return 41


class Bookmarked(data.IterableDataset):
    """Can't be replayed, since it reads each sample once."""

    def __init__(self):
        self.done, self.read = np.int64(0), 0

    def __iter__(self):
        self.done %= 41
        while self.done < 41:
            self.done, self.read = self.done + 1, self.read + 1
            yield int(self.done) - 1

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Lazy(data.Sampler):
    def __len__(self):
        return 41

    def __iter__(self):
        left = list(range(41))
        while left:
            yield left.pop(random.randrange(len(left)))


LOADERS = {
    "in order": lambda size: DataLoader(range(41), size),
    "shuffled": lambda size: DataLoader(range(41), size, shuffle=True),
    "own generator": lambda size: DataLoader(range(41), size, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "own sampler": lambda size: DataLoader(range(41), size, sampler=Lazy()),
    "weighted": lambda size: DataLoader(range(41), size, sampler=data.WeightedRandomSampler(range(1, 42), 41)),
    "beside a cycled one": lambda size: CombinedLoader(
        {"short": DataLoader(range(7), size, shuffle=True), "long": DataLoader(range(41), size, shuffle=True)},
        "max_size_cycle",
    ),
    "stream": lambda size: DataLoader(Stream(), size),
    "stream with a length": lambda size: DataLoader(Counted(), size),
    "stream with a state": lambda size: DataLoader(Bookmarked(), size),
    "stream with workers": lambda size: DataLoader(Stream(), size, num_workers=2),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.slow
def test_the_samples_come_in_the_undisturbed_order_whatever_the_batches(name):
    expected, _, _ = leg(partial(LOADERS[name], 4), folder="straight")
    seen = []
    # The third process changes nothing, and so resumes exactly inside what the second has left of the epoch.
    for seed, (size, window, crash) in enumerate([(4, 1, 6), (3, 1, 1), (3, 1, 1), (2, 2, 1000)]):
        samples, warnings, ends = leg(partial(LOADERS[name], size), crash, seed=seed, accumulate_grad_batches=window)
        assert [one.endswith("The epoch goes on at its next sample.") for one in warnings] == [True] * (seed % 2)
        seen += samples
    assert seen == expected and len(seen) == 41 and ends == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_batch_sizes_leave_each_sample_once_in_each_epoch(seed):
    draw, seen = random.Random(seed), []
    for crash in (draw.randint(1, 4), draw.randint(1, 4), draw.randint(1, 4), 1000):
        seen += leg(partial(LOADERS["shuffled"], draw.randint(3, 20)), crash, max_epochs=4)[0]
    assert sorted(seen) == [(epoch, sample) for epoch in range(4) for sample in range(41)]


def test_another_accumulation_skips_nothing_with_any_loader():
    batches = lambda: DataLoader(torch.arange(40).view(10, 4), None)  # noqa: E731
    seen = leg(batches, 4)[0] + leg(batches, accumulate_grad_batches=3)[0]
    assert seen == [(0, sample) for sample in range(40)]


def test_the_epoch_ends_with_a_full_batch_if_the_loader_drops_short_ones():
    first, _, _ = leg(lambda: DataLoader(range(41), 4, drop_last=True), 9)
    second, _, ends = leg(lambda: DataLoader(range(41), 8, drop_last=True))
    assert [sample for _, sample in first + second] == [*range(41), 36, 37, 38] and ends == 1


def test_a_sampler_that_claims_a_huge_length_goes_on_at_once():
    class Endless(data.Sampler):
        def __len__(self):
            return 10**15

        def __iter__(self):
            return itertools.cycle(range(41))

    seen = [leg(lambda size=size: DataLoader(range(41), size, sampler=Endless()), 2)[0] for size in (4, 3)]
    assert seen[0] + seen[1] == [(0, sample) for sample in range(14)]


def job(ranks, name, size, crash=1000, seed=0):
    """Return the samples of all ranks, in the order in which they took their turns, and rank 0's warnings."""
    run = partial(leg, partial(make_loader, name, size), crash, seed=seed, ranks=ranks)
    results = on_ranks(run, ranks=ranks) if ranks > 1 else [run()]
    return [sample for turn in zip(*(seen for seen, _, _ in results), strict=True) for _, sample in turn], results[0][1]


def make_loader(name, size):
    return LOADERS[name](size)


@pytest.mark.parametrize(("name", "ranks"), [("shuffled", (1, 2, 1)), ("own sampler", (2, 1, 3))])
@pytest.mark.slow
def test_other_ranks_see_each_sample_once_apart_from_the_padding(name, ranks):
    seen = []
    for seed, (count, size, crash) in enumerate(zip(ranks, (3, 4, 2), (3, 2, 1000), strict=True)):
        samples, warnings = job(count, name, size, crash, seed)
        assert [one.endswith("The epoch goes on at its next sample.") for one in warnings] == [True] * (seed > 0)
        seen += samples
    assert sorted(seen[:41]) == list(range(41)) and len(seen) - 41 < ranks[-1]


@pytest.mark.two_ranks
def test_another_random_state_in_the_rerun_leaves_the_distributed_shuffle_as_it_was():
    run = partial(leg, partial(LOADERS["shuffled"], 8), ranks=2, max_epochs=2)
    first, (second, warnings, _) = run(2)[0], run(seed=7)
    assert first + second == run(folder="straight")[0] and warnings == []


@pytest.mark.two_ranks
def test_each_ranks_stream_goes_on_with_another_batch_size():
    run = lambda size, *rest, **more: leg(partial(LOADERS["stream"], size), *rest, ranks=2, **more)[0]  # noqa: E731
    assert run(8, 2) + run(13) == run(8, folder="straight")


@pytest.mark.parametrize("kinds", [("stream", "stream with workers"), ("stream with workers", "stream")])
def test_a_stream_finishes_its_epoch_with_the_workers_that_began_it(kinds):
    old, new = (partial(LOADERS[kind], 4) for kind in kinds)
    run = partial(leg, max_epochs=2)
    first, (second, (warning,), _), third = run(old, 3)[0], run(new, 2), run(new)[0]
    assert "The streams finish this epoch with the workers that they had." in warning
    before, after = run(old, folder="old")[0], run(new, folder="new")[0]
    assert first + second + third == before[:41] + after[41:]


def test_where_the_order_is_lost_the_warning_bounds_the_samples():
    first, _, _ = leg(partial(LOADERS["shuffled"], 4), 3)
    second, (warning,), _ = leg(lambda: DataLoader(range(45), 4, shuffle=True), on_change="apply")
    counts = Counter(sample for _, sample in first + second)
    (bound,) = re.findall(r"up to (\d+) samples may be skipped or seen twice", warning)
    assert 0 < max(len(set(range(41)) - set(counts)), sum(count > 1 for count in counts.values())) <= int(bound) == 12


class Forgetful(Observer, data.Sampler):
    """Turns its order a little further in each epoch, by a count that no checkpoint gets."""

    notes = ("_epochs",)

    def __init__(self):
        self._epochs = 0

    def __len__(self):
        return 12

    def __iter__(self):
        self._epochs += 1
        return iter(np.roll(range(12), self._epochs).tolist())


def test_a_sampler_that_gives_another_order_is_noticed():
    leg(lambda: DataLoader(range(12), 4, sampler=Forgetful()), 5, max_epochs=2)
    (warning,) = leg(lambda: DataLoader(range(12), 4, sampler=Forgetful()), max_epochs=2)[1]
    assert "the sampler's order differs" in warning and "up to 8 samples" in warning


def test_a_stream_with_a_state_is_not_replayed():
    leg(lambda: DataLoader(Bookmarked(), 4), 6)
    loader = DataLoader(Bookmarked(), 4)
    assert [sample for _, sample in leg(lambda: loader)[0]] == list(range(24, 41)) and loader.dataset.read == 17


def test_a_stream_that_may_never_end_is_saved_every_ten_minutes(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Clock(L.Callback):
        def on_train_batch_end(self, *_):
            now[0] += 130

    trainer = make_trainer(max_epochs=2, limit_val_batches=0, callbacks=[Clock(), lx.AutoResume("run", keep=None)])
    with caught() as warnings:
        trainer.fit(Seeing(1000), DataLoader(Stream(), 6))
    assert len(warnings) == 1 and "also saves every ten minutes" in warnings[0]
    assert steps("run") == [5, 7, 12, 14]
