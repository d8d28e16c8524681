"""What checkpoints cost: a save's stall and memory, late saves, exact mode, the scan and more. It needs Linux.

    python benchmarks/checkpoints.py [saves] [growth] [steps] [validations] [attributes] [curves] [discovery]
        [--rounds 3] [--device cuda]

The contenders take turns within each round, on one thread, and each figure is the median over the rounds. Files go to
the temporary folder, so set TMPDIR to choose the disk. `--device` holds the state that `saves` saves. All of it takes
many minutes; `--quick` ends within two, with one round, one state of a quarter the size, and three savers.
"""

import argparse
import itertools
import logging
import multiprocessing
import platform
import resource
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import lightning as L
import psutil
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lockstep import added, side_by_side
from torch.utils.data import DataLoader, TensorDataset
from training_step import BATCH, Epoch, WithMixins, make_batches

import lightning_extras as lx
from lightning_extras.resume.parts.attributes import Attributes
from lightning_extras.resume.save import SaveAttempts, Saver

SAVES = 4
# The tensors' sizes in MB. They matter to AsyncCheckpointIO: the allocator hands it small blocks again, but new pages
# for large ones.
STATES = {
    "shaped like GPT-2": [152] + [7, 3, 10, 10] * 12,
    "of 64 MB tensors": [64] * 8,
    "of 4 MB tensors": [4] * 128,
}
QUICK_STATES = {"shaped like a small GPT-2": [38] + [7, 3, 10, 10] * 3}
QUIET = {"devices": 1, "enable_progress_bar": False, "enable_model_summary": False}


def take_turns(contenders, rounds):
    """Return each contender's results, round by round."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr, flush=True)
            results[name].append(contenders[name]())
    return results


class Heavy(L.LightningModule):
    """A large state and a tiny step, which lasts until the save before it has been written."""

    def __init__(self, sizes, is_written):
        super().__init__()
        self.weight, self.is_written = torch.nn.Parameter(torch.ones(())), is_written
        for index, size in enumerate(sizes):
            self.register_buffer(f"block{index}", torch.ones(size * 2**18))
        self.gaps, self.pauses, self.left = [], [], None

    def training_step(self, batch):
        if self.left is not None:
            self.gaps.append(time.perf_counter() - self.left)
            longest = 0.0
            while not self.is_written(self.global_step):
                before = time.perf_counter()
                time.sleep(0.001)  # oversleeps for as long as the writer holds the interpreter's lock
                longest = max(longest, time.perf_counter() - before - 0.001)
            self.pauses.append(longest)
        self.left = time.perf_counter()
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def every_step(folder, plugin=None):
    callback = ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1)
    return {"callbacks": [callback], "plugins": plugin and [plugin]}


def auto_resume(folder, **options):
    return {"callbacks": [lx.AutoResume(folder, every=1, keep=None, **options)], "enable_checkpointing": False}


SAVERS = {
    "Lightning": every_step,
    "AsyncCheckpointIO": lambda folder: every_step(folder, AsyncCheckpointIO()),
    "SafeCheckpointIO": lambda folder: every_step(folder, lx.SafeCheckpointIO()),
    "SafeCheckpointIO, background": lambda folder: every_step(folder, lx.SafeCheckpointIO(background=True)),
    "AutoResume, foreground": lambda folder: auto_resume(folder, background=False),
    "AutoResume": auto_resume,
}


def measure_saves(name, sizes, device):
    """Return the first stall, the median later one, the longest pause during a write, and the peak extra memory."""
    with tempfile.TemporaryDirectory() as folder:

        def is_written(count):
            return sum(not path.name.startswith(".") for path in Path(folder).iterdir()) >= count

        def fit(model, batches):
            trainer = L.Trainer(**QUIET, accelerator=device, max_epochs=1, logger=False, **SAVERS[name](folder))
            trainer.fit(model, DataLoader(range(batches)))

        fit(Heavy([], is_written), 1)  # pays for lazy imports
        for path in Path(folder).iterdir():
            path.unlink()
        model = Heavy(sizes, is_written)
        before = psutil.Process().memory_info().rss
        fit(model, SAVES + 1)
        extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return model.gaps[0], statistics.median(model.gaps[1:]), max(model.pauses), extra / (sum(sizes) * 2**20)


def in_child(function, *arguments):
    """Call a function in a process of its own, so that it has its own peak of memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def saves(rounds, device, quick):
    for title, sizes in (QUICK_STATES if quick else STATES).items():
        savers = list(SAVERS) if title == "shaped like GPT-2" else ["Lightning", "AsyncCheckpointIO", "AutoResume"]
        contenders = {name: partial(in_child, measure_saves, name, sizes, device) for name in savers}
        print_saves(f"{sum(sizes)} MB {title}", take_turns(contenders, rounds))


def print_saves(title, results):
    columns = "Stall, s | Less than Lightning | Less than Async | First stall, s | Longest pause, s | Extra memory"
    print(f"\n| {title} | {columns} |\n{'|---' * 7}|")
    for name, rounds in results.items():
        first, stall, pause, memory = map(statistics.median, zip(*rounds, strict=True))
        gains = [
            [theirs[1] / ours[1] for theirs, ours in zip(results[peer], rounds, strict=True)]
            for peer in ("Lightning", "AsyncCheckpointIO")
        ]
        shown = " | ".join(f"{statistics.median(gain):.1f}x ({min(gain):.1f}-{max(gain):.1f})" for gain in gains)
        print(f"| {name} | {stall:.3f} | {shown} | {first:.3f} | {pause:.3f} | {memory:.1%} |")


def steps(rounds):
    ready = make_batches(300)
    samples = TensorDataset(*(torch.cat(column) for column in zip(*ready, strict=True)))
    sources = {
        "ready-made batches": partial(Epoch, ready),
        "DataLoader(shuffle=True)": partial(DataLoader, samples, BATCH, shuffle=True),
    }
    print("\n| Step of the 128-wide MLP | ms without | exact=False adds | exact=True adds |\n|---|---|---|---|")
    for name, source in sources.items():
        print(f"steps: {name}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            resumes = [[lx.AutoResume(f"{folder}/{exact}", every="100%", exact=exact)] for exact in (False, True)]
            peer, *others = side_by_side([(WithMixins(128), source(), item) for item in [[], *resumes]], 600 * rounds)
        print(f"| {name} | {1000 * statistics.median(peer):.3f} | {' | '.join(added(own, peer) for own in others)} |")


class Ticking(Heavy):
    """Notes the time of each step, and waits for no save."""

    def training_step(self, batch):
        self.gaps.append(time.perf_counter())
        return self.weight**2


def measure_growth(count, keep):
    """Return the median time of a step with its saves, around the 30th and before the last."""
    with tempfile.TemporaryDirectory() as folder:
        best = ModelCheckpoint(f"{folder}/best", every_n_train_steps=1)
        callbacks = [lx.AutoResume(f"{folder}/run", every=1, background=False, **keep), best]
        loggers = [TensorBoardLogger(folder, "events"), CSVLogger(folder, "csv")]
        options = {"accelerator": "cpu", "max_epochs": 1, "logger": loggers, "callbacks": callbacks}
        L.Trainer(**QUIET, **options).fit(model := Ticking([], None), DataLoader(range(count + 1)))
    times = [1000 * (later - earlier) for earlier, later in itertools.pairwise(model.gaps)]
    return statistics.median(times[10:50]), statistics.median(times[-40:])


def growth(rounds, count):
    kinds = {"keep=3": {}, "keep=None": {"keep": None}, "milestones only": {"keep_every": 1}}
    results = take_turns({name: partial(measure_growth, count, keep) for name, keep in kinds.items()}, rounds)
    print(f"\n| A save, with ModelCheckpoint's and two loggers | 30th, ms | {count:,}th, ms | Ratio |\n{'|---' * 4}|")
    for name, own in results.items():
        early, late = map(statistics.median, zip(*own, strict=True))
        low, ratio, high = (pick([last / first for first, last in own]) for pick in (min, statistics.median, max))
        print(f"| {name} | {early:.1f} | {late:.1f} | {ratio:.2f}x ({low:.2f}-{high:.2f}) |")


class Validating(Heavy):
    """Notes the time from the end of each step to the first batch of its validation."""

    def training_step(self, batch):
        self.left = time.perf_counter()
        return self.weight**2

    def validation_step(self, batch):
        self.gaps.append(time.perf_counter() - self.left)


def measure_validations(sizes, resumes):
    with tempfile.TemporaryDirectory() as folder:
        callbacks = [lx.AutoResume(folder, every=1000)] if resumes else []
        options = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0, "val_check_interval": 1}
        trainer = L.Trainer(**QUIET, **options, accelerator="cpu", max_epochs=1, callbacks=callbacks)
        trainer.fit(model := Validating(sizes, None), DataLoader(range(9)), DataLoader([0]))
    return 1000 * statistics.median(model.gaps)


def validations(rounds):
    print("\n| From a step to its validation | Lightning, ms | AutoResume, ms |\n|---|---|---|")
    for title, sizes in {"tiny": [], "512 MB of weights": STATES["shaped like GPT-2"]}.items():
        contenders = {resumes: partial(in_child, measure_validations, sizes, resumes) for resumes in (False, True)}
        without, ours = map(statistics.median, take_turns(contenders, rounds).values())
        print(f"| {title} | {without:.1f} | {ours:.1f} |")


class Holding(L.LightningModule):
    """Holds something that its step doesn't change."""

    def __init__(self, held):
        super().__init__()
        self.weight, self.held = torch.nn.Parameter(torch.ones(())), held

    def training_step(self, batch):
        return self.weight**2

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], lr=0.1)


def gpt2(layers):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=layers))


def measure_attributes(make):
    """Return the medians of the scan for changed attributes, of a save's stall, and of a whole save, in ms."""
    times = {"scan": [], "stall": [], "save": []}

    def timed(name, function):
        def call(*arguments, **options):
            start = time.perf_counter()
            result = function(*arguments, **options)
            times[name].append(1000 * (time.perf_counter() - start))
            return result

        return call

    Attributes.state_dict, Saver.save = timed("scan", Attributes.state_dict), timed("stall", Saver.save)
    SaveAttempts.save = timed("save", SaveAttempts.save)
    with tempfile.TemporaryDirectory() as folder:
        options = {"accelerator": "cpu", "max_epochs": 1, "logger": False, **auto_resume(folder)}
        L.Trainer(**QUIET, **options).fit(Holding(make()), DataLoader(range(7)))
    scan, stall, write = map(statistics.median, times.values())
    return scan, stall, stall + write


def attributes(rounds, quick):
    held = {
        "GPT-2": partial(gpt2, 2 if quick else 12),
        "An unchanged tensor of 400 MB": partial(torch.ones, 10**8),
        "An unchanged dict of 50,000 words": partial(dict, [(f"word{index}", index) for index in range(50_000)]),
    }
    results = take_turns({name: partial(in_child, measure_attributes, make) for name, make in held.items()}, rounds)
    print("\n| The module holds | Scan, ms | Of the stall | Of the whole save |\n|---|---|---|---|")
    for name, own in results.items():
        scan, stall, save = map(statistics.median, zip(*own, strict=True))
        print(f"| {name} | {scan:.1f} | {scan / stall:.0%} | {scan / save:.1%} |")


class Ranking(lx.SupervisedMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 3)
        self.set_optimizer("sgd")
        self.set_loss("cross_entropy")
        self.set_metrics("auc")

    def forward(self, x):
        return self.net(x)


def measure_curves(count, every):
    data = DataLoader(TensorDataset(torch.randn(4 * count, 4), torch.arange(4 * count) % 3), 4)
    with tempfile.TemporaryDirectory() as folder:
        options = {"logger": False, "enable_checkpointing": False, "callbacks": [lx.AutoResume(folder, every)]}
        start = time.perf_counter()
        L.Trainer(**QUIET, **options, accelerator="cpu", max_epochs=1).fit(Ranking(), data)
    return time.perf_counter() - start


def curves(rounds, count):
    measure_curves(20, 10)  # pays for lazy imports
    results = take_turns({size: partial(measure_curves, size, 20) for size in (count, 10 * count)}, rounds)
    short, long = map(statistics.median, results.values())
    print(f"\nWith a training auc and a save every 20 steps, ten times the steps take {long / short:.1f}x as long.")


def discovery(rounds):
    def timed(work):
        start = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        for step in range(9_999):
            Path(folder, f"step_{step}_epoch_0.pt").touch()
        lx.SafeCheckpointIO().save_checkpoint({"weights": torch.rand(2**18)}, f"{folder}/step_9999_epoch_0.pt")
        contenders = {
            "glob and newest time": lambda: max(Path(folder).glob("*.pt"), key=lambda path: path.stat().st_mtime),
            "find_latest_step": lambda: lx.find_latest_step(folder),
            "latest_checkpoint, with 1 MB to verify": lambda: lx.latest_checkpoint(folder),
        }
        times = take_turns({name: partial(timed, work) for name, work in contenders.items()}, rounds)
    print("\n| Newest of 10,000 files | ms | Of the first row's |\n|---|---|---|")
    for name, own in times.items():
        ratio = statistics.median(own) / statistics.median(times["glob and newest time"])
        print(f"| {name} | {statistics.median(own):.0f} | {ratio:.1f}x |")


def main():
    parts = {
        "saves": lambda rounds: saves(rounds, arguments.device, arguments.quick),
        "growth": lambda rounds: growth(rounds, 300 if arguments.quick else 3000),
        "steps": steps,
        "validations": validations,
        "attributes": lambda rounds: attributes(rounds, arguments.quick),
        "curves": lambda rounds: curves(rounds, 100 if arguments.quick else 400),
        "discovery": discovery,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--quick", action="store_true", help="end within two minutes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    print(f"{platform.platform()}, torch {torch.__version__}, Lightning {L.__version__}, one thread")
    for name in arguments.parts or parts:
        parts[name](1 if arguments.quick else arguments.rounds)


if __name__ == "__main__":
    main()
