"""Schedules, and the rates that their formulas or torch's classes give."""

import math

import torch
from torch.optim import lr_scheduler as schedulers

from tests.support.regression import Configured, make_net


def model_with(scheduler):
    return Configured({"name": "sgd", "lr": 0.1, "scheduler": scheduler})


def torch_rates(make, count):
    optimizer = torch.optim.SGD(make_net().parameters(), lr=0.1)
    scheduler, rates = make(optimizer), []
    for _ in range(count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


FORMULAS = [
    ({"name": "constant"}, lambda t, n: 1),
    ({"name": "linear"}, lambda t, n: 1 - t / n),
    ({"name": "linear", "final": 0.2}, lambda t, n: 1 - 0.8 * t / n),
    ({"name": "cosine", "options": {"final": "1e-1"}}, lambda t, n: 0.1 + 0.9 * (1 + math.cos(math.pi * t / n)) / 2),
    ({"name": "polynomial", "power": 2}, lambda t, n: (1 - t / n) ** 2),
    ({"name": "wsd"}, lambda t, n: min(1, (n - t) / 2)),
    ({"name": "wsd", "decay": "1 epoch", "shape": "sqrt"}, lambda t, n: 1 - math.sqrt(max(0, t - n + 7) / 7)),
    ({"name": "inverse_sqrt", "timescale": 3}, lambda t, n: math.sqrt(3 / (t + 3))),
    ({"name": "inverse_sqrt"}, lambda t, n: math.sqrt((scale := 21 - n or 10_000) / (t + scale))),
]
CLASSES = [
    ({"name": "one_cycle"}, lambda optimizer, n: schedulers.OneCycleLR(optimizer, 0.1, n)),
    ({"name": "step", "step_size": 4}, lambda optimizer, n: schedulers.StepLR(optimizer, 4)),
    ({"name": "multistep", "milestones": [2, 9]}, lambda optimizer, n: schedulers.MultiStepLR(optimizer, [2, 9])),
    ({"name": "exponential", "gamma": 0.9}, lambda optimizer, n: schedulers.ExponentialLR(optimizer, 0.9)),
    ({"name": "linear_lr"}, lambda optimizer, n: schedulers.LinearLR(optimizer)),
    (
        {"name": "CosineAnnealingWarmRestarts", "T_0": 5},
        lambda optimizer, n: schedulers.CosineAnnealingWarmRestarts(optimizer, 5),
    ),
    (
        {"name": schedulers.CyclicLR, "base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3},
        lambda optimizer, n: schedulers.CyclicLR(optimizer, 0.01, 0.2, 3),
    ),
]
