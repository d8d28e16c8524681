"""Keep the threads that write checkpoints out of the way of `fork`.

A forked process gets a copy of every lock but only one thread. A loader worker therefore hangs on any lock that a
writer held at that moment: an import's, a log handler's or a file system's. So a fork waits until each writer has
reached a point where it holds none, and the writer stays there until the fork is done.
"""

import concurrent.futures.thread  # noqa: F401  # its handlers for `fork` must be registered before ours
import contextlib
import functools
import os
import threading
from collections.abc import Iterator


class _Gate:
    """Lets either writers or forks through. A waiting fork goes first."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._forks = 0
        self.writers: set[int] = set()

    def start_writing(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._forks == 0)
            self.writers.add(threading.get_ident())

    def stop_writing(self) -> None:
        with self._changed:
            self.writers.remove(threading.get_ident())
            self._changed.notify_all()

    def start_fork(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self.writers <= {threading.get_ident()})

    def end_fork(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_GATE = _Gate()


@functools.cache
def watch_forks() -> None:
    """Make forks wait for writers. Call it before the first writer starts.

    The handler that is registered last runs first. Ours must run before those of `logging` and `concurrent.futures`,
    which take locks that a writer may need on its way to a safe point.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_GATE.start_fork, after_in_parent=_GATE.end_fork, after_in_child=_GATE.reset)


@contextlib.contextmanager
def forks_held_back() -> Iterator[None]:
    """Make any other thread's fork wait, while this thread does work that may take locks."""
    _GATE.start_writing()
    try:
        yield
    finally:
        _GATE.stop_writing()


@contextlib.contextmanager
def forks_allowed() -> Iterator[None]:
    """Let forks go ahead during work that takes no lock. Outside of `forks_held_back` it does nothing."""
    if threading.get_ident() not in _GATE.writers:
        yield
        return
    _GATE.stop_writing()
    try:
        yield
    finally:
        _GATE.start_writing()
