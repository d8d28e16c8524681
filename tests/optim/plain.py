"""A small problem, and the plain torch loop that Lightning's runs are compared with."""

import contextlib

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

import lightning_extras as lx


def make_net():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def make_batches(count=7, seed=2):
    generator = torch.Generator().manual_seed(seed)
    return [tuple(torch.randn(6, width, generator=generator) for width in (4, 2)) for _ in range(count)]


def loader(batches=None):
    return DataLoader(make_batches() if batches is None else batches, batch_size=None)


def loss_of(net, batch):
    return (net(batch[0]).float() - batch[1]).square().mean()


class Recording(L.LightningModule):
    """Notes the rates of every update."""

    def __init__(self, net=None):
        super().__init__()
        self.net = make_net() if net is None else net
        self.rates = []

    def training_step(self, batch, batch_idx):
        self.log("flat", 1.0, on_step=True, on_epoch=True, batch_size=1, sync_dist=True)
        return loss_of(self.net, batch)

    def on_before_optimizer_step(self, optimizer):
        self.rates.append([float(group["lr"]) for group in optimizer.param_groups])

    @property
    def first_rates(self):
        return [rates[0] for rates in self.rates]


class Configured(lx.OptimizerMixin, Recording):
    def __init__(self, config, net=None, **options):
        super().__init__(net)
        self.set_optimizer(config, **options)


class ByHand(Recording):
    """`pairs(net)` gives (optimizer, scheduler, on_epoch) triples."""

    def __init__(self, pairs, net=None):
        super().__init__(net)
        self.pairs = pairs

    def configure_optimizers(self):
        return lx.MultiOptim(
            lx.OptimSched(*triple, monitor="flat_epoch" if is_plateau(triple[1]) else None)
            for triple in self.pairs(self.net)
        ).to_lightning()


def is_plateau(scheduler):
    return isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


def plain_loop(net, pairs, batches, *, epochs=2, accumulate=1, clip=None, dtype=None, scaler=None, reduce=None):
    """Train with torch alone, and return the number of updates that a scaler skipped."""
    optimizers = [optimizer for optimizer, _, _ in pairs]
    params = [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]
    skipped = 0
    for _ in range(epochs):
        for start in range(0, len(batches), accumulate):
            net.zero_grad()
            for batch in batches[start : start + accumulate]:
                with torch.autocast("cpu", dtype) if dtype else contextlib.nullcontext():
                    loss = loss_of(net, batch) / accumulate
                (scaler.scale(loss) if scaler else loss).backward()
            if reduce:
                reduce(params)
            finite = all(param.grad.to_dense().isfinite().all() for param in params)
            if scaler:
                for optimizer in optimizers:
                    scaler.unscale_(optimizer)
                scaler.update()
            if clip:
                clip(params)
            skipped += not finite
            for optimizer, scheduler, on_epoch in pairs:
                if finite:
                    optimizer.step()
                if scheduler and not on_epoch:
                    scheduler.step()
        for _, scheduler, on_epoch in pairs:
            if on_epoch:
                scheduler.step(*[1.0] * is_plateau(scheduler))
    return skipped


def average_over_ranks(params):
    for param in params:
        torch.distributed.all_reduce(param.grad.div_(torch.distributed.get_world_size()))


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
