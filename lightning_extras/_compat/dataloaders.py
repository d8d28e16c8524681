"""The private names with which `AutoResume` protects loader workers."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from lightning_extras._compat.patching import intercept


def around_worker_start(loader: DataLoader[Any], around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Intercept the call in which a loader draws its base seed and starts its workers."""
    return intercept(loader, "_get_iterator", around)


@contextlib.contextmanager
def own_helper_processes(start_method: str) -> Iterator[None]:
    """Prepare `multiprocessing` so that the processes started in this block inherit the caller's signal mask.

    Starting the resource tracker resets the mask, so that comes first. A fork server passes on its own mask, so these
    processes get a server of their own, and those of the program keep theirs.
    """
    from multiprocessing import forkserver, resource_tracker

    if start_method != "fork":
        resource_tracker.ensure_running()
    if start_method != "forkserver":
        yield
        return
    server = _own_fork_server(os.getpid())
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    with intercept(forkserver, "connect_to_new_process", lambda _, fds: server.connect_to_new_process(fds)):
        yield


@functools.cache
def _own_fork_server(pid: int) -> Any:
    from multiprocessing import forkserver

    return forkserver.ForkServer()


def call_before_children_are_joined(call: Callable[[], None]) -> None:
    """Have `call` run when this process exits. `atexit` would not run it in a process of `multiprocessing`."""
    multiprocessing.util.Finalize(None, call, exitpriority=0)


def main_thread_frame() -> FrameType:
    """Return the frame that the main thread is running."""
    return sys._current_frames()[threading.main_thread().ident or 0]
