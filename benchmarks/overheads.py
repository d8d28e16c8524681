"""What `MultiOptim` and `HealthMonitor` add to a step of the MLP benchmark, and how group building scales.

The two sides of each comparison take turns in short rounds on one thread, and the figure is the median ratio.
"""

import argparse
import logging
import statistics
import time
import warnings

import torch
from torch import nn
from torch.nn import functional as F
from training_step import Silent, WithMixins, make_batches, time_module

import lightning_extras as lx


class Joined(Silent):
    """Two optimizers, one with a per-step scheduler, through `MultiOptim`."""

    def parts(self):
        body = torch.optim.SGD(self.net[:-1].parameters(), momentum=0.9)
        head = torch.optim.AdamW(self.net[-1].parameters(), fused=True)
        return body, head, torch.optim.lr_scheduler.ExponentialLR(head, 0.9999)

    def configure_optimizers(self):
        body, head, scheduler = self.parts()
        return lx.MultiOptim([lx.OptimSched(body), lx.OptimSched(head, scheduler)]).to_lightning()


class Manual(Joined):
    """The same under manual optimization."""

    def __init__(self, width):
        super().__init__(width)
        self.automatic_optimization = False

    def configure_optimizers(self):
        body, head, scheduler = self.parts()
        return [body, head], [scheduler]

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        optimizers = self.optimizers()
        for optimizer in optimizers:
            optimizer.zero_grad()
        self.manual_backward(loss)
        for optimizer in optimizers:
            optimizer.step()
        self.lr_schedulers().step()


def compare(title, ours, peer, rounds):
    ratios = []
    for number in range(rounds):
        seconds = {run: run() for run in (ours, peer)[:: -1 if number % 2 else 1]}
        ratios.append(seconds[ours] / seconds[peer])
    low, median, high = statistics.quantiles(ratios)
    print(f"{title:52} {median:6.3f}x  (quartiles {low:.3f} to {high:.3f})")


def time_groups(count):
    model = nn.ModuleDict({part: nn.Sequential(*(nn.Linear(1, 1) for _ in range(count // 4))) for part in "ab"})
    groups = {"odd": {"params": "a.*[13579].*", "lr": 0.1}}
    config = {"a": {"name": "adamw", "params": "a.*", "no_decay": True, "groups": groups}, "b": "sgd"}
    start = time.perf_counter()
    lx.MultiOptim.from_config(model, config)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=41)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    batches = make_batches(50)

    def run(module, width, *callbacks):
        return lambda: time_module(module(width), batches, callbacks)

    for width in (128, 1024):
        compare(f"MultiOptim over manual optimization, W={width}", run(Joined, width), run(Manual, width), rounds)
    for mode in ("raise", "skip"):
        monitored = run(WithMixins, 1024, lx.HealthMonitor(on_nonfinite=mode))
        compare(f"HealthMonitor ({mode}) over none, W=1024", monitored, run(WithMixins, 1024), rounds)
    compare("Groups for 10,000 parameters over 1,000", lambda: time_groups(10_000), lambda: time_groups(1000), 9)


if __name__ == "__main__":
    main()
