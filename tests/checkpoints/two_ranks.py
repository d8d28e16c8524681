"""A script that Lightning's own launcher runs on two ranks. `python two_ranks.py first`, and then `second`."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.checkpoints import runs
from tests.checkpoints.runs import At, Plain, assert_same, caught, fit, names, outcome

DDP = {"strategy": "ddp", "devices": 2, "train": lambda: runs.shuffled(46)}
WORKERS = {
    **DDP,
    "train": lambda: runs.shuffled(46, num_workers=1),
    "val": lambda: runs.validation(num_workers=1, persistent_workers=True),
    "resume": {"every": 1000},
}


def rank():
    return torch.distributed.get_rank()


def assert_ends_as(expected, *parts):
    """Other ranks' norm statistics are overwritten by rank 0's at each step, and only rank 0 logs."""
    if rank() == 0:
        assert_same(outcome(*parts), outcome(expected))
    assert_same(list(parts[-1].lightning_module.parameters()), list(expected.lightning_module.parameters()))


def check_exact(name, crashes=(4, 3, 5), **options):
    options = {**DDP, **options}
    straight = fit(f"{name}/straight", **options)
    assert_ends_as(straight, *(fit(f"{name}/resumed", crash=crash, **options) for crash in (*crashes, None)))


def plain():
    check_exact("plain", val_check_interval=3)


def accumulation():
    check_exact("accumulation", accumulate_grad_batches=2, resume={"every": "0.000001 s"})


def weighted():
    check_exact("weighted", train=lambda: DataLoader(runs.Augmented(), 4, sampler=WeightedRandomSampler([1] * 22, 48)))


def mixins():
    check_exact("mixins", model=runs.Supervised)


def alternating():
    check_exact("alternating", model=runs.Alternating)


def ranks_share_the_samples_but_not_the_augmentation():
    seen = []

    class Noise(runs.Augmented):
        def __getitem__(self, index):
            seen.append((index, runs.noise()))
            return super().__getitem__(index)

    fit("shares", **{**DDP, "train": lambda: DataLoader(Noise(46), 4, shuffle=True)}, max_epochs=1)
    torch.distributed.all_gather_object(both := [None, None], seen)
    indices, draws = zip(*both[0], *both[1], strict=True)
    assert sorted(indices) == list(range(46)) and len(set(draws)) == 46


def sigterm_to_one_rank():
    options = {**DDP, "resume": {"every": 1000}}
    for target, step in ((1, 4), (0, 8)):
        terminate = At(4, lambda target=target: rank() == target and signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit) as exit_:
            fit("one", callbacks=lambda terminate=terminate: [terminate], **options)
        assert exit_.value.code == 143 and f"step_{step}_epoch_{step // 6}.pt" in names("one")
    expected, resumed = fit("one_straight", **options), fit("one", **options)
    assert_same(list(resumed.lightning_module.parameters()), list(expected.lightning_module.parameters()))


def damage_raises_on_every_rank():
    Path("damaged").mkdir(exist_ok=True)
    Path("damaged/step_1_epoch_0.pt").touch()
    with pytest.raises(RuntimeError, match="No checkpoint in"):
        fit("damaged", **DDP)


def another_world_size():
    with caught() as warnings:
        trainer = fit("from_one", **DDP)
    assert trainer.global_step == 8 + 2 + 6 + 6
    assert sum("the world size was 1 and is 2" in warning for warning in warnings) == (rank() == 0)
    fit("to_one", crash=5, **DDP)


class Sharded(Plain):
    def __init__(self):
        super().__init__()
        self.net[1] = nn.Identity()

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded(folder, shards=True, **options):
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=shards)
    return fit(folder, model=Sharded, resume={"every": 4, "keep": 2}, **{**DDP, "strategy": strategy}, **options)


def shards_of(trainer):
    moments = [value for state in trainer.optimizers[0].state.values() for _, value in sorted(state.items())]
    return [one.to_local() if hasattr(one, "to_local") else one for one in (*trainer.model.parameters(), *moments)]


def fsdp2():
    straight = fit_sharded("fsdp_straight")
    fit_sharded("fsdp", crash=10)
    if rank() == 0:
        assert names("fsdp") == ["step_4_epoch_0.pt", "step_8_epoch_1.pt"]
        # What a kill in the middle of a save leaves, and what an interrupted copy of a folder does.
        Path("fsdp/.step_12_epoch_2.pt.0123456789ab.partial").mkdir()
        Path("fsdp/step_8_epoch_1.pt/meta.pt").unlink()
    resumed = fit_sharded("fsdp")
    assert resumed.ckpt_path.endswith("step_4_epoch_0.pt")
    assert_same(shards_of(resumed), shards_of(straight))
    assert names("fsdp") == ["step_16_epoch_2.pt", "step_18_epoch_3.pt"]
    assert Path("fsdp/step_18_epoch_3.pt/.metadata").exists()


def fsdp2_in_one_file():
    straight = fit_sharded("whole_straight", shards=False)
    fit_sharded("whole", shards=False, crash=10)
    assert Path("whole/step_8_epoch_1.pt").read_bytes()[-88:].startswith(b"lightning_extras")
    assert_same(shards_of(fit_sharded("whole", shards=False)), shards_of(straight))


def sigterm_to_the_group():
    terminate = At(8, lambda: rank() == 0 and os.killpg(0, signal.SIGTERM))
    try:
        fit("group", callbacks=lambda: [terminate], **WORKERS)
    finally:
        # Outlast the five seconds in which the launcher looks for ranks that have exited, to kill the rest.
        if rank() == 0:
            time.sleep(7)


def after_sigterm_to_the_group():
    resumed, straight = fit("group", **WORKERS), fit("group_straight", **WORKERS)
    assert resumed.ckpt_path.endswith("step_8_epoch_1.pt")
    assert_same(list(resumed.lightning_module.parameters()), list(straight.lightning_module.parameters()))


LAUNCHES = {
    "first": [sigterm_to_the_group],
    "second": [
        after_sigterm_to_the_group,
        plain,
        accumulation,
        weighted,
        mixins,
        alternating,
        ranks_share_the_samples_but_not_the_augmentation,
        sigterm_to_one_rank,
        damage_raises_on_every_rank,
        another_world_size,
        fsdp2,
        fsdp2_in_one_file,
    ],
}

if __name__ == "__main__":
    for case in LAUNCHES[sys.argv[1]]:
        case()
        Path(f"passed_{case.__name__}_{rank()}").touch()
        torch.distributed.barrier()
