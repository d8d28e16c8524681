import functools
import gc
import inspect
import os
import re
import sys

import pytest
import torch

from tests.support import ROOT
from tests.support.children import in_child, on_ranks

os.environ["KERAS_BACKEND"] = "torch"
os.environ["OMP_NUM_THREADS"] = "1"
# The fork server must import this checkout of the package, whichever one is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--skip-missing", action="store_true", help="skip the tests that import a missing package")
    parser.addoption("--every", type=int, default=1, help="run only one in this many of the tests")


def pytest_collection_modifyitems(config, items):
    items[:] = items[:: config.getoption("--every")]


def skipped_if_a_package_is_missing(report, config):
    if report.failed and config.getoption("--skip-missing"):
        missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'", report.longreprtext)
        if missing and missing[1] not in ("lightning_extras", "tests"):
            report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_a_package_is_missing((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_a_package_is_missing((yield), item.config)


def pytest_collection_finish():
    """Keep the garbage collector from going through all imported modules, again and again."""
    gc.freeze()


def pytest_runtest_teardown(item, nextitem):
    """Do the same for the modules that a file's tests have imported."""
    if nextitem is not None and nextitem.path != item.path:
        gc.collect()
        gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_pyfunc_call(pyfuncitem):
    """Run a test that is marked `two_ranks` or `in_child` in new processes. Its arguments are pickled."""
    for marker, run in (("two_ranks", on_ranks), ("in_child", in_child)):
        if pyfuncitem.get_closest_marker(marker):
            arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
            run(functools.partial(pyfuncitem.obj, **arguments))
            return True
    return None


@pytest.fixture
def no_arguments(monkeypatch):
    """Hide pytest's command line from `LightningCLI`."""
    monkeypatch.setattr(sys, "argv", ["train.py"])
