"""Optimization and monitoring on two processes. `test_two_ranks.py` runs this once, since a launch is slow."""

import re
import warnings
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from sklearn.metrics import r2_score
from torch import distributed
from torch.distributed.fsdp import fully_shard

import lightning_extras as lx
from tests.callbacks.test_health_monitor import marked, plant
from tests.mixins.test_alternating import CLIP, Darts, Gan, plain_turns
from tests.monitoring.reader import assert_statistics, histograms, scalars
from tests.optim.plain import (
    ByHand,
    Configured,
    assert_same,
    average_over_ranks,
    loader,
    make_batches,
    make_net,
    plain_loop,
)
from tests.optim.test_multi_optim import CONFIG, two
from tests.optim.test_schedules import cosine, model_with
from tests.support import make_trainer
from tests.test_package import supervised

ddp = partial(make_trainer, strategy="ddp", devices=2, max_epochs=2, use_distributed_sampler=False)


def own_batches():
    return make_batches(seed=distributed.get_rank())


def schedule_length():
    """This comes first, and starts the second process."""
    model = model_with({"name": "cosine", "warmup": "25%"})
    ddp(use_distributed_sampler=True).fit(model, torch.utils.data.DataLoader(make_batches(8)))
    assert model.first_rates == cosine(8, 2)


def several_optimizers():
    for model in (ByHand(two), Configured(CONFIG)):
        ddp(accumulate_grad_batches=3, gradient_clip_val=0.3).fit(model, loader(own_batches()))
        net = make_net()
        plain_loop(net, two(net), own_batches(), accumulate=3, clip=CLIP, reduce=average_over_ranks)
        assert_same(model.net, net)


def alternating():
    for problem in (Gan, Darts):
        for same_batch in (False, True):
            for accumulate in (1, 3):
                trainer = ddp(accumulate_grad_batches=accumulate, gradient_clip_val=0.3)
                trainer.fit(model := problem(same_batch), loader(own_batches()))
                plain = problem(same_batch)
                plain_turns(
                    plain, own_batches(), same_batch, accumulate=accumulate, clip=CLIP, reduce=average_over_ranks
                )
                assert_same(model, plain)


def monitors():
    callbacks = [lx.Histograms(), lx.HealthMonitor(every=7), lx.RunLog("ddp")]
    ddp(callbacks=callbacks, logger=TensorBoardLogger(".", "ddp", "")).fit(
        model := Configured(CONFIG), loader(own_batches())
    )
    distributed.barrier()
    assert len(list(Path("ddp").glob("events*"))) == 1
    assert_statistics(histograms("ddp")["Configured/net/0/weight/grad"][14], model.net[0].weight.grad)
    marks = re.findall(r"\[rank (\d)\] (host|epoch)", Path("ddp/log.txt").read_text(encoding="utf-8"))
    assert marks == [("0", "host"), ("1", "host"), ("0", "epoch"), ("0", "epoch")]


def a_fault_on_one_rank():
    batches = marked(*[3] * distributed.get_rank())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = plant(Configured("adam"), "backward")
        ddp(callbacks=lx.HealthMonitor(on_nonfinite="skip"), max_epochs=1).fit(model, loader(batches))
    ddp(max_epochs=1).fit(clean := plant(Configured("adam"), "backward"), loader(batches[:3] + batches[4:]))
    assert_same(model, clean)
    messages = [str(item.message) for item in caught if "HealthMonitor" in str(item.message)]
    assert [("'net.2' (Fault)" in text, "on rank 1" in text) for text in messages] == [
        (True, True)
    ] * model.trainer.is_global_zero


class Sharded(Configured):
    def __init__(self, config):
        with torch.device("meta"):
            net = lx.initialize(make_net(), "orthogonal", seed=1)
        super().__init__(config, net)

    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fsdp(sharded_files=True, **options):
    strategy = ModelParallelStrategy(
        data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=sharded_files
    )
    return ddp(strategy=strategy, **options)


def full(model):
    return [param.full_tensor() for param in model.parameters()]


def fsdp2():
    config = CONFIG | {"head": {"name": "adamw", "scheduler": {"name": "one_cycle", "total": 14, "warmup": 2}}}
    callbacks = [lx.StepDecay(every=1, first=0), lx.Histograms(), lx.HealthMonitor(every=7)]
    fsdp(callbacks=callbacks, logger=TensorBoardLogger(".", "fsdp", "")).fit(
        whole := Sharded(config), loader(own_batches())
    )
    plain = Configured(config, lx.initialize(make_net(), "orthogonal", seed=1))
    ddp(callbacks=callbacks[::2], logger=TensorBoardLogger(".", "peer", "")).fit(plain, loader(own_batches()))
    torch.testing.assert_close(full(whole), list(plain.parameters()))
    distributed.barrier()
    assert_statistics(histograms("fsdp")["Sharded/net/0/weight"][14], full(whole)[0])
    assert histograms("fsdp")["Sharded/net/0/weight/grad"][14].num == 32
    assert scalars("fsdp")["health/grad_norm"] == pytest.approx(scalars("peer")["health/grad_norm"], rel=1e-4)

    for sharded_files in (True, False):
        trainer = fsdp(sharded_files, max_epochs=1, callbacks=lx.StepDecay(every=1, first=0))
        trainer.fit(Sharded(config), loader(own_batches()))
        trainer.save_checkpoint(path := f"half-{sharded_files}.ckpt")
        trainer = fsdp(sharded_files, callbacks=lx.StepDecay(every=1, first=0))
        trainer.fit(resumed := Sharded(config), loader(own_batches()), ckpt_path=path)
        assert resumed.rates == whole.rates[7:]
        torch.testing.assert_close(full(resumed), full(whole), rtol=0, atol=0)


def a_fault_under_fsdp2():
    model = plant(Sharded("adam"), "backward")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fsdp(callbacks=lx.HealthMonitor(on_nonfinite="skip")).fit(model, loader(marked(*[3] * distributed.get_rank())))
    assert all(param.isfinite().all() for param in full(model))
    assert sum("'net.2' (Fault)" in str(item.message) for item in caught) == 2 * model.trainer.is_global_zero


def one_rank_tests_alone():
    """The process group outlives a fit, but a Trainer on one device must not wait for it."""
    if distributed.get_rank() == 0:
        model = supervised(L.LightningModule)
        model.set_metrics(["mae", "r2_score"])
        (result,) = make_trainer(devices=1).test(model, loader(), verbose=False)
        x, y = map(torch.cat, zip(*make_batches(), strict=True))
        assert result["test_r2_score"] == pytest.approx(r2_score(y, model(x).detach()), rel=1e-5)
    distributed.barrier()


CASES = [
    schedule_length,
    several_optimizers,
    alternating,
    monitors,
    a_fault_on_one_rank,
    fsdp2,
    a_fault_under_fsdp2,
    one_rank_tests_alone,
]

if __name__ == "__main__":
    for case in CASES:
        case()
        print(f"passed {case.__name__} on rank {distributed.get_rank()}", flush=True)
