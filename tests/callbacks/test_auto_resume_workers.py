"""Loader workers under AutoResume: forks beside a background save, SIGTERM to the group, and workers that are stuck."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections import OrderedDict
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_extras as lx
from lightning_extras.checkpoints import background
from lightning_extras.resume import signals
from tests.support.children import in_child
from tests.support.resuming import At, Augmented, Plain, fit, names, shuffled, validation

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="Windows has neither fork nor a signal to a group"),
    pytest.mark.filterwarnings("ignore:.*use of fork.. may lead to deadlocks"),
]
LOCK = threading.Lock()


class SlowToPickle:
    """Holds a lock in the writer's thread, as an import or a log handler does."""

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        with LOCK:
            time.sleep(0.5)
        return OrderedDict, ()


class Locking(Plain):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["slow"] = SlowToPickle()

    def on_train_epoch_start(self):
        while self.current_epoch and not LOCK.locked():  # until the save of the epoch before is under way
            time.sleep(0.001)


class NeedsTheLock(Augmented):
    def __getitem__(self, index):
        assert not LOCK.locked(), "the worker was forked with the lock held"
        return super().__getitem__(index)


@pytest.mark.in_child
def test_a_worker_is_never_forked_while_the_writer_holds_a_lock():
    def run(folder):
        loader = DataLoader(NeedsTheLock(8), 4, num_workers=1, multiprocessing_context="fork")
        return fit(folder, model=Locking, train=lambda: loader, resume={"every": "1 epoch"}, max_epochs=2)

    watch_forks, background.watch_forks = background.watch_forks, lambda: None
    with pytest.raises(AssertionError, match="forked with the lock held"):
        run("unguarded")
    background.watch_forks = watch_forks
    assert run("guarded").global_step == 4


@pytest.mark.in_child
def test_a_fork_does_not_wait_for_the_whole_save():
    syncing, forked, fsync = threading.Event(), threading.Event(), os.fsync
    os.fsync = lambda descriptor: (syncing.set(), forked.wait(), fsync(descriptor))
    plugin = lx.SafeCheckpointIO(background=True)
    plugin.save_checkpoint({"weights": torch.ones(3)}, "a.pt")
    syncing.wait()
    assert list(DataLoader([1], num_workers=1, multiprocessing_context="fork")) == [1] and not Path("a.pt").exists()
    forked.set()
    assert plugin.load_checkpoint("a.pt")["weights"].sum() == 3


class Patient(Plain):
    """Validates long enough for a signal to have ended a worker."""

    def on_validation_batch_start(self, batch, batch_idx):
        if batch_idx == 0:
            os.killpg(0, signal.SIGTERM)
            time.sleep(0.3)


@pytest.mark.in_child
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_sigterm_to_the_group_saves_under_each_start_method(method):
    options = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    with pytest.raises(SystemExit) as stop:
        fit("run", model=Patient, val=lambda: validation(**options), resume={"every": 1000})
    assert stop.value.code == 143 and names("run") == ["step_6_epoch_0.pt"]


@pytest.mark.in_child
def test_train_workers_outlive_sigterm_from_their_first_moment():
    loader = shuffled(num_workers=2, multiprocessing_context="fork")
    loader.worker_init_fn = lambda _: os.killpg(0, signal.SIGTERM)
    with pytest.raises(SystemExit):
        fit("run", train=lambda: loader, resume={"every": 1000})
    assert names("run") == ["step_1_epoch_0.pt"]
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


class Stuck(Augmented):
    def __getitem__(self, index):
        if index == 8:
            Path("stuck").write_text(str(os.getpid()), encoding="utf-8")
            time.sleep(0.5)  # until the batches before have been handed over
            ctypes.PyDLL(None).sleep(600)  # C code that holds the interpreter's lock
        return super().__getitem__(index)


def fit_with_a_stuck_worker(options, callbacks=list):
    loader = DataLoader(Stuck(), 4, num_workers=1, multiprocessing_context="fork", **options)
    with pytest.raises(RuntimeError, match="DataLoader") as failure:
        fit("run", train=lambda: loader, callbacks=callbacks)
    sys.kept = failure  # as the interpreter keeps an uncaught exception, and with it the loader, until it exits
    return str(failure.value)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_a_stuck_worker_does_not_keep_the_job_from_exiting(persistent):
    assert "timed out" in in_child(
        fit_with_a_stuck_worker, {"timeout": 1.5, "persistent_workers": persistent}, timeout=60
    )
    assert not psutil.pid_exists(int(Path("stuck").read_text(encoding="utf-8")))


@pytest.mark.in_child
def test_after_sigterm_the_run_does_not_wait_for_a_stuck_worker_for_ever():
    signals.PATIENCE = 0.5
    terminate = At(2, threading.Timer(0.3, os.killpg, (0, signal.SIGTERM)).start)
    assert "DataLoader worker (pid" in fit_with_a_stuck_worker({}, lambda: [terminate])
    assert lx.find_latest_step("run") == 2


@pytest.mark.in_child
def test_after_sigterm_a_long_step_is_not_taken_for_a_stuck_worker():
    signals.PATIENCE = 0.2
    terminate = At(2, lambda: (os.killpg(0, signal.SIGTERM), time.sleep(1)))
    with pytest.raises(SystemExit):
        fit("run", train=lambda: shuffled(num_workers=1, multiprocessing_context="fork"), callbacks=lambda: [terminate])
    assert lx.find_latest_step("run") == 2
