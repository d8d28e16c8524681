"""Tensors of many distributions, and the check that a histogram is true to one."""

import numpy as np
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import lightning_extras as lx
from tests.support.event_files import assert_statistics, drawn_bars, histograms


class Holder(nn.Module):
    def __init__(self, tensor):
        super().__init__()
        self.value = nn.Parameter(tensor, requires_grad=False)


def written(tensor, **options):
    with SummaryWriter("run") as writer:
        lx.write_histograms(writer, Holder(tensor), 3, **options)
    return histograms("run").get("Holder/value", {}).get(3)


def with_outlier(tensor):
    tensor.view(-1)[12345] = 1e4
    return tensor


TENSORS = {
    "normal": lambda: torch.randn(700, 500) * 0.02,
    "uniform": lambda: torch.rand(700, 500) - 0.5,
    "near one": lambda: 1 + torch.randn(4096) * 1e-4,
    "tiny": lambda: torch.randn(700, 500) * 1e-9,
    "tinier": lambda: torch.randn(700, 500) * 1e-30,
    "huge": lambda: torch.randn(700, 500) * 1e30,
    "whole rows, tiny": lambda: torch.randn(600, 512) * 1e-25,
    "whole rows, huge": lambda: torch.randn(600, 512) * 1e25,
    "whole rows near one": lambda: 1 + torch.randn(600, 512) * 1e-4,
    "heavy tails": lambda: torch.distributions.StudentT(1.5).sample((700, 500)),
    "skewed": lambda: torch.randn(700, 500).mul(2).exp(),
    "outlier": lambda: with_outlier(torch.randn(700, 500) * 0.02),
    "columns": lambda: torch.randn(1024, 1024) + torch.arange(1024) % 16,
    "odd columns": lambda: torch.randn(4352, 255) * (1 + torch.arange(255) % 17),
    "rows": lambda: torch.randn(1024, 1024) + torch.arange(1024)[:, None] / 100,
    "mostly zero": lambda: (torch.randn(700, 500) - 0.6).relu(),
    "bf16": lambda: torch.randn(700, 500).bfloat16(),
    "fp16": lambda: torch.randn(700, 500).half(),
    "fp64": lambda: torch.randn(700, 500).double(),
    "channels last": lambda: torch.randn(64, 64, 5, 5).to(memory_format=torch.channels_last),
    "sparse": lambda: (torch.randn(700, 500) * (torch.rand(700, 1) < 0.45)).to_sparse(1),
}


def check_statistics_and_quantiles(tensor, max_samples):
    assert_statistics(written(tensor, max_samples=max_samples), tensor)
    left, right, counts = drawn_bars("run", "Holder/value").T
    assert (right > left).all()
    assert len(counts) < 80
    values, levels = tensor.to_dense().double().cpu().numpy().ravel(), np.linspace(0.1, 0.9, 81)
    drawn = np.interp(levels, np.append(0, counts.cumsum()) / counts.sum(), np.append(left[0], right))
    bulk = np.clip(values, *np.quantile(values, [0.001, 0.999]))  # stricter than the whole tensor's deviation
    assert abs(drawn - np.quantile(values, levels)).max() < 0.05 * bulk.std()
