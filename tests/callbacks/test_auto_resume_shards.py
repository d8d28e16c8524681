"""AutoResume under FSDP2, whose checkpoints are folders of shards."""

import hashlib
import shutil
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

import lightning_extras as lx
from lightning_extras.checkpoints.background import wait_for_saves
from tests.support.children import on_ranks
from tests.support.disk_faults import FullDisk, flip_a_bit, held_writes
from tests.support.ranks import rank
from tests.support.resuming import At, Plain, assert_same, caught, fit, names, shuffled, steps


class ShardedPlain(Plain):
    def __init__(self):
        super().__init__()
        self.net[1] = nn.Identity()

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded(folder, shards=True, ranks=2, resume={}, **options):
    strategy = ModelParallelStrategy(ranks, 1, save_distributed_checkpoint=shards)
    options = {"strategy": strategy, "devices": ranks, "train": lambda: shuffled(46), "max_epochs": 2, **options}
    return fit(folder, model=ShardedPlain, resume={"every": 4, "keep": 2, **resume}, **options)


def state_of(trainer):
    """Return the whole weights and moments."""
    moments = [value for state in trainer.optimizers[0].state.values() for _, value in sorted(state.items())]
    tensors = (*trainer.model.parameters(), *moments)
    return [(one.full_tensor() if hasattr(one, "full_tensor") else one).detach().clone() for one in tensors]


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def drop_the_checksums(folder):
    """Leave what the first release, or Lightning, writes."""
    for path in Path(folder).glob("*/SHA256SUMS"):
        path.unlink()
        torch.save(torch.load(path.with_name("meta.pt")), path.with_name("meta.pt"))


def crash_and_damage():
    straight = state_of(fit_sharded("straight"))
    fit_sharded("crashed", crash=10)
    if rank() == 0:
        Path("crashed/.step_12_epoch_2.pt.0123456789ab.partial").mkdir()  # what a kill in a save leaves
        for name in ("flipped", "released"):
            shutil.copytree("crashed", name)
        flip_a_bit("flipped/step_8_epoch_1.pt/__1_0.distcp")
        drop_the_checksums("released")
    with caught() as warnings:
        resumed = fit_sharded("flipped")
    assert ["checksum of __1_0.distcp" in warning for warning in warnings] == ([True] if rank() == 0 else [])
    assert resumed.ckpt_path.endswith("step_4_epoch_0.pt") and steps("flipped") == [8, 12]
    assert_same(state_of(resumed), straight)
    resumed = fit_sharded("released")
    assert resumed.ckpt_path.endswith("step_8_epoch_1.pt") and steps("released") == [8, 12]
    assert_same(state_of(resumed), straight)


@pytest.mark.slow
def test_damage_to_any_file_is_passed_over_and_folders_without_checksums_load():
    on_ranks(crash_and_damage)
    newest = Path("crashed/step_8_epoch_1.pt")
    files = [".metadata", "__0_0.distcp", "__1_0.distcp", "meta.pt"]
    listed = [f"{hashlib.sha256((newest / name).read_bytes()).hexdigest()}  {name}" for name in files]
    assert (newest / "SHA256SUMS").read_text().splitlines() == listed

    def assert_passed_over(name, damage):
        intact = (newest / name).read_bytes()
        damage(newest / name)
        with pytest.warns(UserWarning, match="Damaged in 'crashed': .*step_8_epoch_1.pt"):
            assert lx.latest_checkpoint("crashed").endswith("step_4_epoch_0.pt")
        (newest / name).write_bytes(intact)

    for name in files:
        for damage in (Path.unlink, cut_short, flip_a_bit):
            assert_passed_over(name, damage)
    assert_passed_over("SHA256SUMS", flip_a_bit)
    drop_the_checksums("crashed")
    for name in files[1:]:
        for damage in (Path.unlink, cut_short):
            assert_passed_over(name, damage)


@pytest.mark.two_ranks
def test_training_goes_on_while_shards_are_written_and_they_hold_the_state_of_the_moment():
    def release():
        assert not Path("held/step_4_epoch_0.pt").exists()
        gate.set()

    with held_writes() as gate:
        fit_sharded("held", callbacks=lambda: [At(6, release)], crash=7)
    assert_same(state_of(fit_sharded("held")), state_of(fit_sharded("straight", resume={"background": False})))


@pytest.mark.two_ranks
@pytest.mark.parametrize("background", [False, True])
def test_one_ranks_full_disk_costs_a_save_and_its_divergence_the_run(background):
    class Spoil(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            wait_for_saves()
            if trainer.global_step == 10 and rank() == 1:
                trainer.optimizers[0].state[module.net[0].weight]["exp_avg_sq"].to_local().fill_(torch.inf)

    callbacks = [Spoil(), FullDisk(3, 5)] if rank() == 1 else [Spoil()]
    options = {"every": 2, "keep": None, "background": background}
    with caught() as warnings, pytest.raises((FloatingPointError, RuntimeError), match="diverged by step 10"):
        fit_sharded("run", callbacks=lambda: callbacks, resume=options)
    if rank() == 0:
        assert len(warnings) == 1 and "rank 1 could not write its shard" in warnings[0]
        assert steps("run") == [2, 6, 8]


@pytest.mark.two_ranks
def test_a_resume_goes_back_past_diverged_shards():
    def spoil(trainer, module, *_):
        if trainer.global_step == 8 and rank() == 1:
            module.net[0].weight.data.to_local().fill_(torch.nan)

    spoiling = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=spoil)
    fit_sharded("run", callbacks=lambda: [spoiling], resume={"check_finite": False}, crash=9)
    with caught() as warnings:
        resumed = fit_sharded("run")
    assert ["passing over" in warning for warning in warnings] == ([True] if rank() == 0 else [])
    assert_same(state_of(resumed), state_of(fit_sharded("straight")))


def stop_on_two_ranks():
    return state_of(fit_sharded("run", max_epochs=1))


def go_on_with_three():
    at_start = []
    look = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda trainer, _: at_start.extend(state_of(trainer)))
    with caught() as warnings:
        assert fit_sharded("run", ranks=3, callbacks=lambda: [look]).global_step == 6 + 4
    assert sum("the world size was 2 and is 3" in warning for warning in warnings) == (rank() == 0)
    return at_start


@pytest.mark.slow
def test_shards_of_two_ranks_resume_on_three():
    saved = on_ranks(stop_on_two_ranks)[0]
    assert_same(on_ranks(go_on_with_three, ranks=3), [saved] * 3)
    assert "__2_0.distcp" in names(lx.latest_checkpoint("run"))


@pytest.mark.two_ranks
def test_fsdp2_in_one_file():
    straight = fit_sharded("straight", shards=False)
    fit_sharded("whole", shards=False, crash=10)
    assert Path("whole/step_8_epoch_1.pt").read_bytes()[-88:].startswith(b"lightning_extras")
    assert_same(state_of(fit_sharded("whole", shards=False)), state_of(straight))


def resume_on_a_gpu(background):
    options = {"ranks": 1, "accelerator": "cuda", "resume": {"background": background}, "max_epochs": 1}
    straight = state_of(fit_sharded("straight", **options))
    fit_sharded("run", crash=10, **options)
    flip_a_bit("run/step_8_epoch_0.pt/__0_0.distcp")
    with pytest.warns(UserWarning, match="checksum of __0_0.distcp"):
        assert_same(state_of(fit_sharded("run", **options)), straight)


@pytest.mark.gpu
@pytest.mark.parametrize("background", [False, True])
def test_shards_from_a_gpu(background):
    on_ranks(resume_on_a_gpu, background, ranks=1)
