"""Real processes: two ranks under Lightning's launcher, signals, and a short fault campaign."""

import json
import sys

import pytest

from tests.checkpoints import two_ranks
from tests.checkpoints.runs import caught, fit, names, shuffled
from tests.support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shields workers from a group's SIGTERM")


def test_two_ranks(tmp_path):
    """One test for all the cases of `two_ranks.py`, since each launch takes seconds."""
    alone = {"train": lambda: shuffled(46)}
    fit("from_one", crash=9, **alone)

    run_python(two_ranks.__file__, "first", code=143)
    assert names("group") == ["step_8_epoch_1.pt"]
    run_python(two_ranks.__file__, "second")
    for case in two_ranks.LAUNCHES["second"]:
        assert {f"passed_{case.__name__}_{rank}" for rank in (0, 1)} <= set(names(tmp_path))

    with caught() as warnings:
        assert fit("to_one", **alone).global_step == 4 + 4 + 12 + 12
    assert len(warnings) == 1 and "the world size was 2 and is 1" in warnings[0]


def test_a_short_fault_campaign():
    output = run_python(ROOT / "benchmarks/faults.py", "--kills=8", "--terms=3", "--flips=60", "--json")
    kills, terms, flips = json.loads(output.splitlines()[-1]).values()
    assert (kills["signals"], terms["signals"], terms["exits with 143"], flips["fell back"]) == (8, 3, 3, 60)
    assert [part["wrong weights"] + part["lost runs"] for part in (kills, terms, flips)] == [0, 0, 0]
