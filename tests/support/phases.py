"""A GAN and an architecture search, whose optimizers take turns."""

import lightning as L
import torch
from torch import nn

import lightning_extras as lx


class Problem(lx.AlternatingMixin, L.LightningModule):
    def __init__(self, same_batch, scheduler=None):
        super().__init__()
        torch.manual_seed(1)
        self.build()
        scheduler = scheduler or {"name": "exponential", "interval": "step", "gamma": 0.9}
        spec = {"name": "adamw", "lr": 0.01, "scheduler": scheduler}
        self.set_optimizer({label: spec | {"params": f"{label}.*"} for label in self.order})
        self.set_phases(self.order, same_batch=same_batch)


class Gan(Problem):
    order = ["critic"] * 2 + ["generator"]

    def build(self):
        self.critic = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    def phase_loss(self, phase, batch):
        noise, real = batch
        fake = self.generator(noise)
        if phase == "generator":
            return -self.critic(fake).float().mean()
        between = ((real + fake.detach()) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        gap = self.critic(fake.detach()).float().mean() - self.critic(real).float().mean()
        return gap + 10 * (slope.norm(dim=1) - 1).square().mean()


class Darts(Problem):
    order = ["architecture", "weights"]

    def build(self):
        self.architecture = nn.ParameterList([torch.zeros(3)])
        self.weights = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def phase_loss(self, phase, batch):
        x, y = (tensor.chunk(2)[phase == "weights"] for tensor in batch)
        mixed = sum(
            share * layer(x) for share, layer in zip(self.architecture[0].softmax(0), self.weights, strict=True)
        )
        return (mixed.float() - y).square().mean()
