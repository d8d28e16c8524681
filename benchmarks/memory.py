"""Measure memory as the peak of a new process, with the first call in it. It needs Linux, or CUDA.

torch's own count of CPU memory misses what the heap has freed and can't reuse, and so does a second call.
"""

import re
import subprocess
import sys
from pathlib import Path

import torch

OPTION = "--memory-of"


def _resident(kind):
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def print_peak(work, device):
    """Print the most bytes that this process gains during `work()`: resident ones, or torch's own count on CUDA."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        print(torch.cuda.max_memory_allocated() - before)
        return
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = _resident("VmRSS")
    work()
    print(_resident("VmHWM") - before)


def peak_in_new_process(*names):
    """Run this script again with `--memory-of` and these names, and return the bytes that its `print_peak` gives."""
    command = [sys.executable, *sys.argv, OPTION, *map(str, names)]
    return int(subprocess.check_output(command, text=True).splitlines()[-1])
