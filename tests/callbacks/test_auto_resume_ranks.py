"""AutoResume on two ranks, under DDP."""

import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import lightning_extras as lx
from tests.support.children import on_ranks
from tests.support.ranks import rank
from tests.support.resuming import (
    Alternating,
    At,
    Augmented,
    assert_same,
    caught,
    fit,
    noise,
    outcome,
    shuffled,
)

DDP = {"strategy": "ddp", "devices": 2, "train": lambda: shuffled(46)}


def assert_ends_as(expected, *parts):
    """Other ranks' norm statistics are overwritten by rank 0's at each step, and only rank 0 logs."""
    if rank() == 0:
        assert_same(outcome(*parts), outcome(expected))
    assert_same(list(parts[-1].lightning_module.parameters()), list(expected.lightning_module.parameters()))


RUNS = {
    "plain": {"val_check_interval": 3},
    "accumulation": {"accumulate_grad_batches": 2, "resume": {"every": "0.000001 s"}},
    "weighted": {"train": lambda: DataLoader(Augmented(), 4, sampler=WeightedRandomSampler([1] * 22, 48))},
    "alternating": {"model": Alternating},
}


@pytest.mark.two_ranks
@pytest.mark.parametrize("name", RUNS)
def test_a_resume_is_exact(name):
    options = DDP | RUNS[name]
    straight = fit("straight", **options)
    assert_ends_as(straight, *(fit("resumed", crash=crash, **options) for crash in (4, 3, 5, None)))


@pytest.mark.two_ranks
def test_ranks_share_the_samples_but_not_the_augmentation():
    seen = []

    class Noise(Augmented):
        def __getitem__(self, index):
            seen.append((index, noise()))
            return super().__getitem__(index)

    fit("shares", **{**DDP, "train": lambda: DataLoader(Noise(46), 4, shuffle=True)}, max_epochs=1)
    torch.distributed.all_gather_object(both := [None, None], seen)
    indices, draws = zip(*both[0], *both[1], strict=True)
    assert sorted(indices) == list(range(46)) and len(set(draws)) == 46


@pytest.mark.two_ranks
def test_sigterm_to_one_rank_saves_and_ends_both():
    options = {**DDP, "resume": {"every": 1000}}
    for target in (1, 0):
        start = lx.find_latest_step("one")
        terminate = At(4, lambda target=target: rank() == target and signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit) as exit_:
            fit("one", callbacks=lambda terminate=terminate: [terminate], **options)
        assert exit_.value.code == 143 and lx.find_latest_step("one") - start in (4, 5)  # the other may be ahead
    expected, resumed = fit("one_straight", **options), fit("one", **options)
    assert_same(list(resumed.lightning_module.parameters()), list(expected.lightning_module.parameters()))


@pytest.mark.two_ranks
def test_damage_raises_on_every_rank():
    Path("damaged").mkdir(exist_ok=True)
    Path("damaged/step_1_epoch_0.pt").touch()
    with pytest.raises(RuntimeError, match="No checkpoint in"):
        fit("damaged", **DDP)


def resume_from_one_rank():
    with caught() as warnings:
        trainer = fit("run", **DDP)
    assert trainer.global_step == 8 + 2 + 6 + 6
    assert sum("the world size was 1 and is 2" in warning for warning in warnings) == (rank() == 0)


@pytest.mark.slow
def test_a_run_of_one_rank_resumes_on_two():
    fit("run", crash=9, train=DDP["train"])
    on_ranks(resume_from_one_rank)


def crash_on_two_ranks():
    fit("run", crash=5, **DDP)


@pytest.mark.slow
def test_a_run_of_two_ranks_resumes_on_one():
    on_ranks(crash_on_two_ranks)
    with caught() as warnings:
        assert fit("run", train=DDP["train"]).global_step == 4 + 4 + 12 + 12
    assert len(warnings) == 1 and "the world size was 2 and is 1" in warnings[0]
