"""Timing Trainers in short turns. Whole runs, one after the other, differ by more than the few percent in question.

It needs Linux.
"""

import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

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

    def on_train_end(self, *_):
        self.following.go.release()


def side_by_side(runs, steps, turn=10, **trainer_options):
    """Train each (module, loader, callbacks) for about `steps` batches, and return its seconds a step in each turn."""
    turns = [Turns(turn) for _ in runs]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(runs)) as pool:
        fits = []
        for index, (module, loader, callbacks) in enumerate(runs):
            turns[index - 1].following = turns[index]
            trainer = L.Trainer(
                accelerator="cpu",
                max_epochs=max(1, steps // len(loader)),
                limit_val_batches=0,
                logger=TensorBoardLogger(folder, name=str(index)),
                callbacks=[*callbacks, turns[index]],
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                **trainer_options,
            )
            fits.append(pool.submit(trainer.fit, module, loader))
        turns[0].go.release()
        for fit in fits:
            fit.result()
    return [item.seconds for item in turns]


def added(own, peer):
    """Describe the share that `own` adds to `peer`, turn by turn."""
    low, middle, high = statistics.quantiles(ours / theirs - 1 for ours, theirs in zip(own, peer, strict=True))
    return f"{middle:.0%} (quartiles {low:.0%}, {high:.0%})"
