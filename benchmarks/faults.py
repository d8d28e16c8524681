"""A fault campaign: `kill -9` and SIGTERM at random moments, and flipped bits. It needs Linux.

    python benchmarks/faults.py [--kills 100] [--terms 30] [--flips 2000] [--seed 0]

Each run is signalled again and again, with its loader's workers, until it ends; its weights must then equal those of
an undisturbed run. A run is lost if a process fails, or starts from before a checkpoint that was complete. Runs save
at every step, so that most signals arrive during a save. The exit code is 1 if anything was wrong or lost.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch import nn

import lightning_extras as lx

FORK = multiprocessing.get_context("fork")  # from this process, which has paid for the imports
BATCHES, EPOCHS = 12, 5


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8 * BATCHES

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + torch.rand(16)
        return torch.sin(torch.arange(16.0) * index) + 0.1 * noise, index % 4


class Net(L.LightningModule):
    def __init__(self, width, report=None):
        super().__init__()
        self.report = report
        hidden = [nn.Linear(16, width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, width), nn.ReLU()]
        self.net = nn.Sequential(*hidden, nn.Linear(width, 4))

    def on_train_start(self):
        if self.report:
            self.report.send(self.global_step)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BATCHES * EPOCHS)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(folder, seed, *, width=512, workers=0, background=True, report=None, steps=-1):
    """Run the one command of the campaign, and return the weights."""
    L.seed_everything(seed, verbose=False)
    model = Net(width, report)
    L.Trainer(
        accelerator="cpu",
        max_epochs=EPOCHS,
        max_steps=steps,
        callbacks=[lx.AutoResume(folder, every=1, keep=2, background=background)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, torch.utils.data.DataLoader(Data(), 8, shuffle=True, num_workers=workers))
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def child(folder, seed, options):
    os.setpgid(0, 0)
    torch.save(train(folder / "run", seed, **options), folder / "result")


def attempt(folder, seed, options, number, delay):
    """Start the command, and signal its process group `delay` seconds into training. Return its first step and code."""
    receiver, sender = FORK.Pipe(duplex=False)
    process = FORK.Process(target=child, args=(folder, seed, {**options, "report": sender}))
    process.start()
    sender.close()
    try:
        start = receiver.recv()
    except EOFError:  # a finished run, or a failed one
        start = None
    if start is not None and delay is not None:
        time.sleep(delay)
        os.killpg(process.pid, number)  # the process is not reaped yet, so the id is still its own
    deadline = time.monotonic() + 120
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.005)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        return start, "hung"
    return start, process.exitcode


def signal_campaign(number, count, rng):
    tally = Counter(
        {
            "signals": 0,
            "left a half-written file": 0,
            "exits with 143": 0,
            "runs": 0,
            "wrong weights": 0,
            "lost runs": 0,
        }
    )
    while tally["signals"] < count and not tally["lost runs"]:
        seed, options = (
            rng.randrange(2**31),
            {"workers": 2 * (tally["runs"] % 3 == 0), "background": tally["runs"] % 2 == 0},
        )
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            began = time.perf_counter()
            expected = train(folder / "undisturbed", seed)
            length = time.perf_counter() - began
            code = None
            while code != 0:
                saved, leftovers = lx.find_latest_step(folder / "run"), set(folder.glob("run/*.partial"))
                delay = rng.uniform(0, length / 5) if tally["signals"] < count else None
                start, code = attempt(folder, seed, options, number, delay)
                # A SIGTERM after `fit` has returned finds Python's default handler.
                late = code == -signal.SIGTERM and lx.find_latest_step(folder / "run") == BATCHES * EPOCHS
                signalled = code == (143 if number == signal.SIGTERM else -number)
                if start not in (saved, None) or not (code == 0 or signalled or late):
                    tally["lost runs"] += 1
                    break
                tally["signals"] += signalled
                tally["exits with 143"] += code == 143
                tally["left a half-written file"] += bool(set(folder.glob("run/*.partial")) - leftovers)
            else:
                tally["wrong weights"] += not torch.load(folder / "result").equal(expected)
            tally["runs"] += 1
    return tally


def flip_campaign(count, rng):
    """Flip one bit of the newest file of a run, each time another, and go on to the end."""
    tally = Counter({"flips": 0, "fell back": 0, "wrong weights": 0, "lost runs": 0})
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        expected = train(folder, 0, width=32, steps=BATCHES + 2)
        files = {path: path.read_bytes() for path in folder.iterdir()}
        newest = Path(lx.latest_checkpoint(folder))
        for _ in range(count):
            for path, data in files.items():
                path.write_bytes(data)
            data = bytearray(files[newest])
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            newest.write_bytes(data)
            tally["flips"] += 1
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    tally["wrong weights"] += not train(folder, 0, width=32, steps=BATCHES + 2).equal(expected)
                except Exception:  # noqa: BLE001  # whatever it is, the run did not go on
                    tally["lost runs"] += 1
            tally["fell back"] += any(f"{newest.name} (" in str(warning.message) for warning in warned)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("kills", 100), ("terms", 30), ("flips", 2000), ("seed", 0)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rng = random.Random(arguments.seed)
    results = {
        "kill -9": signal_campaign(signal.SIGKILL, arguments.kills, rng),
        "SIGTERM": signal_campaign(signal.SIGTERM, arguments.terms, rng),
        "bit flips": flip_campaign(arguments.flips, rng),
    }
    lines = [
        f"{name}: " + ", ".join(f"{key} {value}" for key, value in tally.items()) for name, tally in results.items()
    ]
    print(json.dumps(results) if arguments.json else "\n".join(lines))
    sys.exit(any(tally["wrong weights"] or tally["lost runs"] for tally in results.values()))


if __name__ == "__main__":
    main()
