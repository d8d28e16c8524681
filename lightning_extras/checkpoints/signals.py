"""Keeping a loader's workers alive through a SIGTERM to the whole process group, until the run has been saved."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

EXIT_CODE = 128 + signal.SIGTERM


@contextlib.contextmanager
def sigterm_held(loader: DataLoader[Any]) -> Iterator[None]:
    """Hold SIGTERM back in this thread. A worker started here inherits that, and so is safe until `Shield` runs.

    A fork server would inherit it too, and pass it to processes that are not ours.
    """
    context = loader.multiprocessing_context or multiprocessing
    if sys.platform == "linux" and loader.num_workers and context.get_start_method() != "forkserver":
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
    else:
        yield


@dataclass
class Shield:
    """A `worker_init_fn` after which only the parent's SIGTERM ends the worker. Only Linux tells who sent a signal.

    Ignoring the signal would hang the parent's exit, which ends workers with it.
    """

    then: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        if sys.platform == "linux":
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            signal.signal(signal.SIGTERM, lambda *_: None)  # for threads that started before the block
            threading.Thread(target=_obey_parent, daemon=True).start()
        if self.then is not None:
            self.then(worker_id)


def _obey_parent() -> None:
    parent = multiprocessing.parent_process()
    if sys.platform == "linux" and parent is not None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)  # as torch's own handler does
