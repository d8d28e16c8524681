"""What tests of several parts share."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import lightning as L
import pytest
from lightning.fabric.utilities import registry
from packaging.version import Version

from lightning_extras.checkpoints import storage

ROOT = Path(__file__).parents[2]

# Each Trainer would read the metadata of all installed packages, which takes longer than most of these runs.
registry.entry_points = functools.cache(registry.entry_points)
storage.FIRST_WAIT = 0.001  # here, so that it holds in child processes too


def make_trainer(module=L, **options):
    """A quiet Trainer on the CPU."""
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return module.Trainer(**{**quiet, **options})


class Observer:
    """A mixin for a module or a callback whose `notes` are those of one process, which no resume restores."""

    notes = ()

    def __getstate__(self):
        state = getattr(super(), "__getstate__", lambda: vars(self))()
        return {name: value for name, value in state.items() if name not in self.notes}

    def __reduce_ex__(self, protocol):
        """A copy, as for a spawned rank, has them all the same."""
        make, arguments, state, *rest = super().__reduce_ex__(2)
        return make, arguments, state | {name: vars(self)[name] for name in self.notes if name in vars(self)}, *rest


def require_current_keras():
    """Python 3.10 gets only Keras 3.12, which lacks some options and computes Tversky and sparsemax otherwise."""
    if Version(metadata.version("keras")) < Version("3.16"):
        pytest.skip("needs Keras 3.16")


@contextlib.contextmanager
def python_process(*arguments, env=None, **options):
    """Start Python in a process group of its own, which is ended on the way out. It can import `tests`."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1", "PYTHONFAULTHANDLER": "1"}
    environment |= env or {}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, **options}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_python(*arguments, code=0, timeout=300, **options):
    """Run Python to its end, check the exit code, and return what it printed."""
    with python_process(*arguments, **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGABRT)  # each rank and worker prints where it stands
            pytest.fail(f"No end after {timeout} s:\n{process.communicate(timeout=30)[0][-30_000:]}")
    assert process.returncode == code, output
    return output
