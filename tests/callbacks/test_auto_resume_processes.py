"""Real processes: a signal to two ranks under Lightning's launcher, and a short fault campaign."""

import json
import multiprocessing
import sys

import pytest

from tests.support import ROOT, run_python
from tests.support.children import on_ranks
from tests.support.resuming import assert_same, fit, names
from tests.support.sigterm_to_group import WITH_WORKERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fault campaign needs Linux")


def resume_after_sigterm():
    # Workers start as they do in a script. A rank would otherwise inherit the fork server's method.
    multiprocessing.set_start_method(None, force=True)
    resumed, straight = fit("group", **WITH_WORKERS), fit("group_straight", **WITH_WORKERS)
    assert resumed.ckpt_path
    assert_same(list(resumed.lightning_module.parameters()), list(straight.lightning_module.parameters()))


@pytest.mark.slow
def test_sigterm_to_the_group_saves_and_the_resume_is_exact():
    run_python("-m", "tests.support.sigterm_to_group", code=143)
    assert names("group") in (["step_8_epoch_1.pt"], ["step_9_epoch_1.pt"])  # the other rank may have been ahead
    on_ranks(resume_after_sigterm)


@pytest.mark.slow
def test_a_short_fault_campaign():
    counts = ["--kills=2", "--terms=1", "--rank-kills=0", "--outages=0", "--full-disks=1", "--flips=3"]
    output = run_python(ROOT / "benchmarks/faults.py", *counts, "--longest=0.1", "--width=32", "--json")
    (report,) = [line for line in output.splitlines() if line.startswith("{")]  # triton may print more at the exit
    kills, terms, _, _, full_disks, flips = parts = json.loads(report).values()
    assert full_disks["runs"] == 1
    assert (kills["signals"], terms["signals"], terms["exits with 143"], flips["fell back"]) == (2, 1, 1, 3)
    assert [part["wrong weights"] + part["lost runs"] for part in parts] == [0] * 6
