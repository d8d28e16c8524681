"""AutoResume on two ranks, under DDP and FSDP2."""

import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, WeightedRandomSampler

import lightning_extras as lx
from tests.support.children import on_ranks
from tests.support.ranks import rank
from tests.support.resuming import (
    Alternating,
    At,
    Augmented,
    Plain,
    Supervised,
    assert_same,
    caught,
    fit,
    names,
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
    "mixins": {"model": Supervised},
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


class ShardedPlain(Plain):
    def __init__(self):
        super().__init__()
        self.net[1] = nn.Identity()

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded(folder, shards=True, **options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=shards)
    return fit(folder, model=ShardedPlain, resume={"every": 4, "keep": 2}, **{**DDP, "strategy": strategy}, **options)


def shards_of(trainer):
    moments = [value for state in trainer.optimizers[0].state.values() for _, value in sorted(state.items())]
    return [one.to_local() if hasattr(one, "to_local") else one for one in (*trainer.model.parameters(), *moments)]


@pytest.mark.two_ranks
def test_fsdp2_passes_over_incomplete_folders():
    straight = fit_sharded("fsdp_straight")
    fit_sharded("fsdp", crash=10)
    if rank() == 0:
        assert names("fsdp") == ["step_4_epoch_0.pt", "step_8_epoch_1.pt"]
        # What a kill in the middle of a save leaves, and what an interrupted copy of a folder does.
        Path("fsdp/.step_12_epoch_2.pt.0123456789ab.partial").mkdir()
        Path("fsdp/step_8_epoch_1.pt/meta.pt").unlink()
    with caught() as warnings:
        resumed = fit_sharded("fsdp")
    assert ["unfinished folder" in warning for warning in warnings] == ([True] if rank() == 0 else [])
    assert resumed.ckpt_path.endswith("step_4_epoch_0.pt")
    assert_same(shards_of(resumed), shards_of(straight))
    assert names("fsdp") == ["step_16_epoch_2.pt", "step_18_epoch_3.pt"]
    assert Path("fsdp/step_18_epoch_3.pt/.metadata").exists()


@pytest.mark.two_ranks
def test_fsdp2_in_one_file():
    straight = fit_sharded("whole_straight", shards=False)
    fit_sharded("whole", shards=False, crash=10)
    assert Path("whole/step_8_epoch_1.pt").read_bytes()[-88:].startswith(b"lightning_extras")
    assert_same(shards_of(fit_sharded("whole", shards=False)), shards_of(straight))
