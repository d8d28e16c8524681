"""Run a function at the interpreter's exit, while thread pools still take work."""

import concurrent.futures.thread  # noqa: F401  # it registers the pools' shutdown, and the last to register runs first
import threading
from collections.abc import Callable


def before_thread_pools_close(function: Callable[[], None]) -> None:
    """Have `function` called at the exit. `atexit` is too late. If Python drops this name, nothing is called."""
    if hasattr(threading, "_register_atexit"):
        threading._register_atexit(function)
