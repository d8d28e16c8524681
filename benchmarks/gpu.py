"""Run the tests marked `gpu` and the benchmarks on CUDA, within ten minutes and into one report.

    python benchmarks/gpu.py [--report gpu-report.txt] [--seconds 570] [--device cuda]

It installs nothing, and skips the tests that need a missing package. Each part gets its share of the time that is left,
and runs whatever became of the others. The exit code is 1 if any failed or ran out of time.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]


def parts(device):
    """Return each part's share of the time, and its arguments for Python."""
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if b"mark.gpu" in path.read_bytes()]
    tests = [str(path.relative_to(ROOT)) for path in files]
    benchmarks = [
        ["training_step.py", "--rounds=11"],
        ["large_outputs.py"],
        ["language_model.py", "--precision=bf16-mixed"],
        ["histograms.py"],
        ["batching.py", "memory"],
        ["checkpoints.py", "saves", "--rounds=1"],
    ]
    return [
        (4, ["-m", "pytest", "-v", "-rs", "--tb=short", "-m", "gpu", "--skip-missing", *tests]),
        (3, ["benchmarks/lazy_logits.py", "bf16-mixed", "--rows=16384", f"--device={device}"]),
        *((1, [f"benchmarks/{script}", *options, f"--device={device}"]) for script, *options in benchmarks),
    ]


def run_part(arguments, seconds, report):
    """Run one part with its output in the report, and return what became of it."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))}
    options = {"cwd": ROOT, "env": environment, "stdout": report, "stderr": report, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-u", *arguments], **options) as process:
        try:
            return f"failed with code {process.returncode}" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_all(waiting, seconds, path):
    """Run the parts in turn, and return whether all have passed."""
    deadline, outcomes = time.monotonic() + seconds, []
    Path(path).write_text("")
    with open(path, "a", buffering=1) as report:
        for index, (share, arguments) in enumerate(waiting):
            start = time.monotonic()
            allowed = (deadline - start) * share / sum(later for later, _ in waiting[index:])
            print(f"\n## python {' '.join(arguments)}", file=report)
            outcomes.append(run_part(arguments, allowed, report))
            line = f"{' '.join(arguments[:2])}: {outcomes[-1]} after {time.monotonic() - start:.0f} s"
            print(f"\n{line}", file=report)
            print(line, flush=True)
    return set(outcomes) == {"passed"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--report", default="gpu-report.txt")
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together")
    parser.add_argument("--device", default="cuda", help="cuda, or cpu to try this script")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch finds no CUDA device in {sys.executable}. Choose another Python: make gpu PYTHON=...")
    has_passed = run_all(parts(arguments.device), arguments.seconds, arguments.report)
    print(f"The report is in {arguments.report}.")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
