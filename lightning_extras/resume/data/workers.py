"""Keep loader workers alive through a SIGTERM to the whole process group, so that the run can reach its save.

A worker starts with SIGTERM blocked, which it inherits from the thread that starts it. Whatever would have ended it
with SIGTERM, such as its loader or the interpreter's exit, sends SIGKILL instead. That ends a stuck worker too.
"""

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_extras._compat import loop, processes
from lightning_extras._compat.loop import Point
from lightning_extras.checkpoints import background

_log = logging.getLogger(__name__)
_protected: weakref.WeakSet[BaseProcess] = weakref.WeakSet()


@contextlib.contextmanager
def protected_from_sigterm(loader: DataLoader[Any]) -> Iterator[None]:
    """Protect the workers that `loader` starts inside this block. Windows has no signal to a group, and needs none."""
    if not loader.num_workers or sys.platform == "win32":
        yield
        return
    start_method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    earlier = set(multiprocessing.active_children())
    with processes.own_helper_processes(start_method):
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            for worker in set(multiprocessing.active_children()) - earlier:
                _protected.add(worker)
                processes.make_terminate_kill(worker)
            _kill_workers_at_exit(os.getpid())


@contextlib.contextmanager
def protecting_workers(trainer: Trainer, *, exact: bool) -> Iterator[None]:
    """Protect the workers of each loader that Lightning prepares inside this block."""
    patches = {True: contextlib.ExitStack(), False: contextlib.ExitStack()}  # by whether the loader is for training
    epochs: dict[bool, int] = {}
    patched: set[DataLoader[Any]] = set()

    def start_workers(loader: DataLoader[Any], isolate: bool, start: Callable[[], Any]) -> Any:
        # Persistent workers draw a seed once in each process, which would shift a resumed run's random numbers.
        with protected_from_sigterm(loader), torch.random.fork_rng(devices=[], enabled=isolate):
            return start()

    def prepare(process_dataloader: Callable[[Any], Any], given: Any) -> Any:
        loader, own_patches = process_dataloader(given), patches[trainer.training]
        if epochs.get(trainer.training) != trainer.current_epoch:  # let go of the loaders that a reload replaces
            epochs[trainer.training] = trainer.current_epoch
            own_patches.close()
        if isinstance(loader, DataLoader) and loader.num_workers and loader not in patched:
            patched.add(loader)
            own_patches.callback(patched.remove, loader)
            isolate = exact and loader.persistent_workers and not trainer.training
            around = functools.partial(start_workers, loader, isolate)
            own_patches.enter_context(processes.around_worker_start(loader, around))
        return loader

    with patches[True], patches[False], loop.around(trainer, Point.PROCESS_LOADER, prepare):
        yield


def _living_workers() -> list[BaseProcess]:
    return [child for child in multiprocessing.active_children() if child in _protected]


@functools.cache
def _kill_workers_at_exit(pid: int) -> None:
    """Register the clean-up once in each process."""

    def kill() -> None:
        for worker in _living_workers():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would report the kill as a crash
            worker.kill()

    processes.call_before_children_are_joined(kill)


def kill_workers_when_stuck(seconds: float, until: threading.Event) -> None:
    """Start a thread that kills the workers if the main thread waits so long for a batch. The loader then raises."""

    def watch() -> None:
        fetch, since = None, 0.0
        while not until.wait(seconds / 60):
            if (current := processes.current_fetch()) is None or current is not fetch:
                fetch, since = current, time.monotonic()
            elif time.monotonic() - since > seconds and _living_workers():
                with background.forks_held_back():
                    _log.error("AutoResume: no batch for %g s after SIGTERM. Exiting without a save.", seconds)
                    for worker in _living_workers():
                        worker.kill()
                return

    background.watch_forks()
    threading.Thread(target=watch, name="stuck worker watchdog", daemon=True).start()
