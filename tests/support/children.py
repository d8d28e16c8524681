"""Run a function in new processes: alone, or as the ranks of a job.

The processes come from a fork server that has imported torch and Lightning, so one starts in a tenth of a second and
inherits none of the test run's threads.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch

PRELOADED = ["lightning_extras", "pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.utils.tensorboard"]
PRELOADED += ["tests.support", "tests.support.preloaded"]


def in_child(work, *arguments, timeout=120):
    """Return `work(*arguments)` from a new process. `work` must be importable."""
    return _run(work, arguments, [{}], timeout)[0]


def on_ranks(work, *arguments, ranks=2, timeout=120):
    """Return each rank's `work(*arguments)`. A Trainer with `devices=ranks` joins them as it would under torchrun."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "NODE_RANK": "0", "WORLD_SIZE": str(ranks)}
    return _run(work, arguments, [job | {"LOCAL_RANK": str(rank)} for rank in range(ranks)], timeout)


def _run(work, arguments, environments, timeout):
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs a fork server")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(len(environments))]
        children = [
            context.Process(target=_main, args=(work, arguments, {**os.environ, **own}, warnings.filters, file))
            for own, file in zip(environments, files, strict=True)
        ]
        try:
            for child in children:
                child.start()
            _wait(children, timeout)
            codes = [child.exitcode for child in children]
            if any(code != 0 for code in codes):
                _signal_groups(children, signal.SIGABRT)  # each rank and worker that still runs prints its stacks
                time.sleep(0.3)
                outputs = [file.with_suffix(".log").read_text(errors="replace")[-15_000:] for file in files]
                pytest.fail(f"Exit codes {codes} (None: still running)\n" + "\n-----\n".join(outputs), pytrace=False)
        finally:
            _signal_groups(children, signal.SIGKILL)
        return [pickle.loads(file.read_bytes()) for file in files]


def _wait(children, timeout):
    """Return when all have ended, one has failed, or the time is up."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [child.exitcode for child in children]
        if any(codes) or None not in codes:
            return
        time.sleep(0.01)


def _signal_groups(children, number):
    for child in children:
        if child.pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, number)


def _main(work, arguments, environment, filters, file):
    os.setsid()
    gc.freeze()  # a collection would copy every page that the server's imports have filled
    with file.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    os.environ.clear()
    os.environ.update(environment)
    warnings.resetwarnings()
    warnings.filters.extend(filters)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        file.write_bytes(pickle.dumps(work(*arguments)))
    except BaseException:  # noqa: BLE001  # pytest's own failures are no `Exception`
        traceback.print_exc()
        os._exit(1)
