from tests.support import run_python
from tests.two_ranks import CASES


def test_optimization_and_monitoring_under_ddp_and_fsdp2():
    output = run_python("-m", "tests.two_ranks")
    assert [output.count(f"passed {case.__name__} on rank") for case in CASES] == [2] * len(CASES)
