"""What the mixins, `MultiOptim` and `HealthMonitor` add to a step, how groups scale, and what the import costs."""

import argparse
import itertools
import logging
import statistics
import subprocess
import sys
import time
import warnings

import torch
from lockstep import added, side_by_side
from torch import nn
from torch.nn import functional as F
from training_step import Epoch, Silent, Tuned, WithMixins, make_batches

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


def time_mixins(width, data, steps, accumulate):
    """Print what the mixins add to a batch. Each turn has one step at which they log."""
    runs = [(module, data, []) for module in (Silent(width), Tuned(width), WithMixins(width))]
    silent, tuned, own = side_by_side(runs, steps, turn=50, accumulate_grad_batches=accumulate)
    title = f"W={width}, accumulating {accumulate}: the mixins add"
    print(f"{title} {added(own, silent)} to a Trainer that logs nothing, and {added(own, tuned)} to the tuned module")


class TwoTerms(WithMixins):
    """Has a second term, over all samples or over those that a mask keeps."""

    def __init__(self, normalize, is_masked):
        super().__init__(1024)
        self.is_masked = is_masked
        self.set_loss("cross_entropy", normalize=normalize)

    def extra_losses(self, outputs, batch):
        kept = batch[1] > (4 if self.is_masked else -1)
        return {"size": (outputs[:, 0].square().where(kept, 0).sum() / kept.sum(), kept.sum())}


def time_terms(data, steps):
    """Print what the exact weights of two accumulated terms add to a mean over batches."""
    for is_masked, counts in ((False, "equal"), (True, "different")):
        runs = [(TwoTerms(normalize, is_masked), data, []) for normalize in ("batch", "update")]
        peer, own = side_by_side(runs, steps, turn=20, accumulate_grad_batches=4)
        print(f"W=1024, accumulating 4: two terms with {counts} counts add {added(own, peer)} to normalize='batch'")


def time_groups(count):
    model = nn.ModuleDict({part: nn.Sequential(*(nn.Linear(1, 1) for _ in range(count // 4))) for part in "ab"})
    groups = {"odd": {"params": "a.*[13579].*", "lr": 0.1}}
    config = {"a": {"name": "adamw", "params": "a.*", "no_decay": True, "groups": groups}, "b": "sgd"}
    start = time.perf_counter()
    lx.MultiOptim.from_config(model, config)
    return time.perf_counter() - start


def time_import(package):
    """Return the package's import time as a share of Lightning's, in a fresh interpreter."""
    code = f"from time import perf_counter as t; a = t(); import {package}; b = t(); import lightning_extras; "
    return float(subprocess.check_output([sys.executable, "-c", code + "print((t() - b) / (b - a))"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--mixins", action="store_true", help="time only what the mixins add")
    arguments = parser.parse_args()
    steps = arguments.steps
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    data = Epoch(make_batches(300))
    for width, accumulate in itertools.product((128, 1024), (1, 4)):
        time_mixins(width, data, 2 * steps if width == 128 else steps // 2, accumulate)
    time_terms(data, steps // 2)
    if arguments.mixins:
        return
    for width in (128, 1024):
        peer, own = side_by_side([(Manual(width), data, []), (Joined(width), data, [])], steps)
        print(f"MultiOptim adds to manual optimization, W={width}: {added(own, peer)}")
    monitors = {"none": [], **{mode: [lx.HealthMonitor(on_nonfinite=mode)] for mode in ("raise", "skip")}}
    # Turns of 50 steps, so that each has one of the monitor's logging steps.
    peer, *others = side_by_side([(WithMixins(1024), data, item) for item in monitors.values()], steps, turn=50)
    for mode, own in zip(list(monitors)[1:], others, strict=True):
        print(f"HealthMonitor ({mode}) adds, W=1024: {added(own, peer)}")
    ratio = statistics.median(time_groups(10_000) / time_groups(1000) for _ in range(9))
    print(f"Groups for 10,000 parameters take {ratio:.1f}x the time of 1,000")
    for package in ("lightning", "pytorch_lightning"):
        print(f"The import adds {statistics.median(time_import(package) for _ in range(5)):.1%} to that of {package}")


if __name__ == "__main__":
    main()
