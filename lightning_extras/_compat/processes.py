"""The private names behind a loader's workers, the launcher of `ddp_spawn` and `ddp_fork`, and Python's exit."""

import concurrent.futures.thread  # noqa: F401  # it registers the pools' shutdown, and the last to register runs first
import contextlib
import copy
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.multiprocessing.spawn import ProcessExitedException
from torch.utils.data import DataLoader

from lightning_extras._compat.packages import modules_named
from lightning_extras._compat.patching import has_name, intercept, is_instance_of, require_names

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


def with_workers(loader: DataLoader[Any], count: int) -> DataLoader[Any]:
    """Return a copy of a loader with another number of workers."""
    if count:
        return copy_loader(loader, num_workers=count, prefetch_factor=loader.prefetch_factor or 2)
    return copy_loader(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)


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


_LAUNCHER = "_MultiProcessingLauncher"
_CODE = 128 + signal.SIGTERM


@functools.cache
def forward_sigterm(callback_class: type) -> None:
    """Have the launcher of a fit with such a callback wait for its ranks after a SIGTERM. Others stay as they are."""
    for launchers in modules_named("strategies.launchers"):
        if (launcher_class := getattr(launchers, _LAUNCHER, None)) is not None:
            launcher_class.launch = _forwarding_sigterm(launcher_class.launch, callback_class)


def _forwarding_sigterm(original: Callable[..., Any], callback_class: type) -> Callable[..., Any]:
    @functools.wraps(original)
    def launch(launcher: Any, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer = options.get("trainer")
        callbacks: list[Any] = [one for one in getattr(trainer, "callbacks", ()) if isinstance(one, callback_class)]
        for callback in callbacks if not launcher.is_interactive_compatible else ():
            callback._before_loggers_open(trainer)  # a `WandbLogger` opens as it is pickled
        if not callbacks or threading.current_thread() is not threading.main_thread():
            return original(launcher, function, *arguments, **options)
        earlier = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, functools.partial(_forward, launcher, earlier))
        if launcher.is_interactive_compatible:  # it forks, so the ranks inherit the handler
            function = functools.partial(_with_handler, earlier, function)
        try:
            return original(launcher, function, *arguments, **options)
        except ProcessExitedException as error:
            if error.exit_code in (_CODE, -signal.SIGTERM):
                raise SystemExit(_CODE) from None
            raise
        finally:
            signal.signal(signal.SIGTERM, earlier)

    return launch


def _forward(launcher: Any, earlier: Any, number: int, frame: Any) -> None:
    if not launcher.procs:  # the ranks are still being started
        raise SystemExit(_CODE)
    launcher.kill(number)
    if callable(earlier):
        earlier(number, frame)


def _with_handler(handler: Any, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    signal.signal(signal.SIGTERM, handler)
    return function(*arguments, **options)


def terminate_with_launcher(trainer: Trainer) -> None:
    """On Linux, have this rank get SIGTERM if its launcher dies, in place of the SIGINT that would end it unsaved."""
    if is_instance_of(trainer.strategy.launcher, _LAUNCHER):
        getattr(torch.multiprocessing, "_prctl_pr_set_pdeathsig", lambda _: None)(signal.SIGTERM)


def before_thread_pools_close(function: Callable[[], None]) -> None:
    """Have `function` called at the exit. `atexit` is too late. If Python drops this name, nothing is called."""
    if hasattr(threading, "_register_atexit"):
        threading._register_atexit(function)
