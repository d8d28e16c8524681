"""What `Batching` and the skipping of spikes add to a step of the 1,024-wide MLP, and what parts save in memory."""

import argparse
import logging
import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lockstep import added, side_by_side
from memory import OPTION, peak_in_new_process, print_peak
from training_step import Epoch, WithMixins, make_batches

import lightning_extras as lx

WIDTH, PARTS = 1024, 4
# The samples whose memory is measured. A part's tensors have over 32 MB, since glibc holds on to smaller ones.
LARGE = 40_960


def joined(batches, count):
    """Return batches that are `count` times as large."""
    return [
        tuple(map(torch.cat, zip(*batches[start : start + count], strict=True)))
        for start in range(0, len(batches), count)
    ]


def time_steps(steps):
    small = make_batches(200)
    callbacks = {
        "nothing": list,
        "micro_batch='auto'": lambda: [lx.Batching(micro_batch="auto")],
        "HealthMonitor()": lambda: [lx.HealthMonitor()],
        "on_spike='skip'": lambda: [lx.HealthMonitor(on_spike="skip")],
    }
    # Where a run's weights lie in memory makes it some percent faster or slower, so each setting has three runs.
    runs = [(WithMixins(WIDTH), Epoch(small), make()) for make in [*callbacks.values()] * 3]
    found = side_by_side(runs, steps, turn=50)  # each turn has one of the monitor's logging steps
    seconds = {
        name: [*map(sum, zip(*found[index :: len(callbacks)], strict=True))] for index, name in enumerate(callbacks)
    }
    for name, peer in [*((name, "nothing") for name in list(callbacks)[1:]), ("on_spike='skip'", "HealthMonitor()")]:
        print(f"{name} adds {added(seconds[name], seconds[peer])} to {peer}")


def time_parts(steps):
    """Both make the same updates. A turn is five of them."""
    small, size = make_batches(200), 64
    runs = [
        (WithMixins(WIDTH), Epoch(small), [GradientAccumulationScheduler({0: PARTS})]),
        (WithMixins(WIDTH), Epoch(joined(small, PARTS)), [lx.Batching(micro_batch=size)]),
    ]
    by_batch, in_parts = side_by_side(runs, [PARTS * steps, steps], turn=[5 * PARTS, 5])
    accumulated = [PARTS * seconds for seconds in by_batch]
    print(f"{PARTS} parts add {added(in_parts, accumulated)} to accumulating {PARTS} batches")


def print_own_peak(samples, size, device):
    """Two updates, so that the second one's step has the optimizer's state and the last gradients beside it."""
    batch = tuple(one.to(device) for one in joined(make_batches(samples // 64), samples // 64)[0])
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    callbacks = [lx.Batching(micro_batch=size)] if size < samples else []
    trainer, module = (
        L.Trainer(accelerator=device.type, devices=1, max_steps=2, callbacks=callbacks, **quiet),
        WithMixins(WIDTH),
    )
    print_peak(lambda: trainer.fit(module, Epoch([batch] * 2)), device)


def measure_memory():
    """The activations' peak is what a large batch takes beyond a small one, which has the same weights and states."""
    rest, whole, split = (peak_in_new_process(*sizes) for sizes in ((64, 64), (LARGE, LARGE), (LARGE, LARGE // PARTS)))
    print(
        f"The activations of {LARGE:,} samples peak at {(whole - rest) / 1e6:.0f} MB, and in {PARTS} parts at ", end=""
    )
    print(f"{(split - rest) / 1e6:.0f} MB: {(split - rest) / (whole - rest):.2f} of that")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=["steps", "parts", "memory"], help="the default is all")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", default="cpu", type=torch.device, help="for the memory")
    parser.add_argument(OPTION, nargs=2, type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    if arguments.memory_of:
        print_own_peak(*arguments.memory_of, arguments.device)
        return
    if arguments.what in (None, "steps"):
        time_steps(arguments.steps)
    if arguments.what in (None, "parts"):
        time_parts(arguments.steps // 2)
    if arguments.what in (None, "memory"):
        measure_memory()


if __name__ == "__main__":
    main()
