"""Timing Trainers in short turns. Whole runs, one after the other, differ by more than the few percent in question.

It needs Linux.
"""

import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import lightning as L
from lightning.pytorch.loggers import TensorBoardLogger


class Turns(L.Callback):
    """Times some steps with their fetches, then lets the next Trainer's thread have the machine."""

    def __init__(self, length):
        self.length, self.go, self.following, self.seconds = length, threading.Semaphore(0), None, []
        self.batches = 0

    def on_train_start(self, *_):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # this thread; a move to another core costs its cache
        self.wait()

    def wait(self):
        self.go.acquire()
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer, *_):
        self.batches += 1
        if self.batches % self.length == 0:
            self.seconds.append((time.perf_counter() - self.start) / self.length)
            self.following.go.release()
            self.wait()


def for_each(runs, setting):
    return setting if isinstance(setting, list) else [setting] * len(runs)


def in_turns(builders, length):
    """Run fits in turns of `length` batches. Return their results, and their seconds a step in each turn.

    Each builder takes a callback for its Trainer, and returns the function that fits. `length` may be a list.
    """
    turns = list(map(Turns, for_each(builders, length)))
    for turn, following in zip(turns, [*turns[1:], turns[0]], strict=True):
        turn.following = following

    def run(fit, turn):
        try:
            return fit()
        finally:
            turn.following.go.release(1_000_000)  # so that none waits for one that has ended

    fits = [build(turn) for build, turn in zip(builders, turns, strict=True)]
    with ThreadPoolExecutor(len(fits)) as pool:
        results = pool.map(run, fits, turns)
        turns[0].go.release()
        return list(results), [turn.seconds for turn in turns]


def side_by_side(runs, steps, turn=10, **trainer_options):
    """Train each (module, loader, callbacks) for about `steps` batches, and return its seconds a step in each turn."""

    def build(folder, module, loader, callbacks, steps, own_turn):
        trainer = L.Trainer(
            accelerator="cpu",
            max_epochs=max(1, steps // len(loader)),
            limit_val_batches=0,
            logger=TensorBoardLogger(folder),
            callbacks=[*callbacks, own_turn],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **trainer_options,
        )
        return partial(trainer.fit, module, loader)

    with tempfile.TemporaryDirectory() as folder:
        pairs = enumerate(zip(runs, for_each(runs, steps), strict=True))
        return in_turns([partial(build, f"{folder}/{index}", *run, own) for index, (run, own) in pairs], turn)[1]


def added(own, peer):
    """Describe the share that `own` adds to `peer`, turn by turn."""
    low, middle, high = statistics.quantiles(ours / theirs - 1 for ours, theirs in zip(own, peer, strict=True))
    return f"{middle:.0%} (quartiles {low:.0%}, {high:.0%})"
