"""The private names of torch's `DataLoader` and of `multiprocessing` that `AutoResume` needs."""

import contextlib
import copy
import functools
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_extras._compat.names import has_name, require_names
from lightning_extras._compat.patching import intercept

LOADER_NAMES = ("_get_iterator", "_iterator")


def check_names() -> None:
    """Raise if this release of torch lacks a name that is used below."""
    require_names("AutoResume", "torch", DataLoader([]), LOADER_NAMES)  # type: ignore[arg-type]


def copy_loader(loader: DataLoader[Any], **fields: Any) -> DataLoader[Any]:
    """Return a copy of a loader, without its workers, and with `fields` that torch doesn't allow to be set."""
    twin = copy.copy(loader)
    vars(twin).pop("_get_iterator", None)
    vars(twin).update(fields, _iterator=None)
    return twin


def around_process_dataloader(trainer: Trainer, around: Callable[..., Any]) -> AbstractContextManager[None]:
    """Intercept the last step in which Lightning prepares any loader."""
    return intercept(trainer.strategy, "process_dataloader", around)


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
    if has_name(forkserver, "_forkserver._preload_modules"):  # without it, workers only start more slowly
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


def make_terminate_kill(process: Any) -> None:
    """Have the process's `terminate()`, which its loader calls if it doesn't stop, send SIGKILL."""
    process.terminate = functools.partial(type(process).kill, weakref.proxy(process))


def current_fetch() -> FrameType | None:
    """Return the frame in which the main thread is asking a `DataLoader` for a batch, if it is."""
    for frame, _ in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]):
        if frame.f_code.co_name == "__next__" and frame.f_globals["__name__"] == DataLoader.__module__:
            return frame
    return None


def sampler_inside(sampler: Any) -> Any:
    """Return the user's sampler that Lightning's `DistributedSamplerWrapper` shares out, or None for anything else.

    Without this name, a resume on other ranks warns that it can't keep the epoch's order.
    """
    is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper" and has_name(sampler, "dataset._sampler")
    return sampler.dataset._sampler if is_wrapper else None
