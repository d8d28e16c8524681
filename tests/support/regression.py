"""A small problem, and the plain torch loop that Lightning's runs are compared with."""

import contextlib
from functools import partial

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

import lightning_extras as lx
from tests.support import Observer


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


class Recording(Observer, L.LightningModule):
    """Notes the rates of every update."""

    notes = ("rates",)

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


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


CLIP = partial(nn.utils.clip_grad_norm_, max_norm=0.3)
CONFIG = {
    "body": {
        "name": "sgd",
        "lr": 0.1,
        "momentum": 0.9,
        "params": "net.0.*",
        "scheduler": {"name": "exponential", "interval": "step", "gamma": 0.9},
    },
    "head": {"name": "adamw", "lr": 0.01, "scheduler": {"name": "step", "interval": "epoch", "step_size": 1}},
}


def two(net, fused=True):
    body = optim.SGD(net[0].parameters(), lr=0.1, momentum=0.9)
    head = optim.AdamW(net[2].parameters(), lr=0.01, fused=fused)
    return [(body, schedulers.ExponentialLR(body, 0.9), False), (head, schedulers.StepLR(head, 1), True)]


def scaler_plugin(scale=2.0**19, **options):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale, **options))


def sparse_net():
    torch.manual_seed(1)
    return nn.Sequential(nn.EmbeddingBag(10, 4, sparse=True), nn.Linear(4, 2))


def sparse_pairs(net):
    table, rest = optim.SparseAdam(net[0].parameters()), optim.Adam(net[1].parameters(), fused=True)
    return [(table, None, False), (rest, None, False)]


def sparse_case(by_hand):
    config = {"table": {"name": "sparse_adam", "params": "net.0.*"}, "rest": "adam"}
    model = ByHand(sparse_pairs, sparse_net()) if by_hand else Configured(config, sparse_net())
    return model, [((x.abs() * 3).long().clamp(max=9), y) for x, y in make_batches()]


def supervised(base):
    """Build the problem with `SupervisedMixin`, on either package's `LightningModule`."""

    class Net(lx.SupervisedMixin, base):
        def __init__(self):
            super().__init__()
            self.net = self.initialize(make_net(), "he_normal")
            self.set_optimizer(CONFIG)
            self.set_loss("mse")
            self.set_metrics("mae")

        def forward(self, x):
            return self.net(x)

    return Net()
