"""A script for Lightning's own launcher: a run on two ranks that sends SIGTERM to its whole process group.

Start it with `run_python`, which gives it a group of its own.
"""

import os
import signal
import time

import torch

from tests.support.resuming import At, fit, shuffled, validation

WITH_WORKERS = {
    "strategy": "ddp",
    "devices": 2,
    "train": lambda: shuffled(46, num_workers=1),
    "val": lambda: validation(num_workers=1, persistent_workers=True),
    "resume": {"every": 1000},
}


def main():
    terminate = At(8, lambda: torch.distributed.get_rank() == 0 and os.killpg(0, signal.SIGTERM))
    try:
        fit("group", callbacks=lambda: [terminate], **WITH_WORKERS)
    finally:
        # Outlast the five seconds in which the launcher looks for ranks that have exited, to kill the rest.
        if torch.distributed.get_rank() == 0:
            time.sleep(7)


if __name__ == "__main__":
    main()
