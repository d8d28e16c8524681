"""Trainers, models and data for a test that is marked `two_ranks`."""

import os
from functools import partial

import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.regression import CONFIG, Configured, make_batches, make_net


def rank():
    """This process's rank, which is known before a Trainer has started the process group."""
    return int(os.environ["LOCAL_RANK"])


ddp = partial(make_trainer, strategy="ddp", devices=2, max_epochs=2, use_distributed_sampler=False)


def own_batches():
    return make_batches(seed=rank())


def average_over_ranks(params):
    for param in params:
        torch.distributed.all_reduce(param.grad.div_(torch.distributed.get_world_size()))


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


class FsdpOnCpu(FSDPStrategy):
    """Lightning's own takes only a GPU's index."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def full(model):
    return [param.full_tensor() for param in model.parameters()]


CONFIG_FOR_FSDP = CONFIG | {"head": {"name": "adamw", "scheduler": {"name": "one_cycle", "total": 14, "warmup": 2}}}
