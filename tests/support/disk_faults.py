"""Make a save or a stored file go wrong."""

import contextlib
import sys
import threading
from pathlib import Path

import lightning as L
import pytest

from lightning_extras.checkpoints import checksum
from lightning_extras.checkpoints.background import wait_for_saves


@contextlib.contextmanager
def full_disk(after):
    """Have the kernel refuse to grow any file beyond `after` bytes, which holds for root too."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after, before[1]))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "dont_write_bytecode", True)  # Python would keep a truncated .pyc
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def held_writes():
    """Hold every write back until the block ends, or the event that it gives is set."""
    gate, dump = threading.Event(), checksum.dump
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksum, "dump", lambda *arguments: (gate.wait(), dump(*arguments)))
        try:
            yield gate
        finally:
            gate.set()


def flip_a_bit(path):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2] ^= 4
    Path(path).write_bytes(data)


class FullDisk(L.Callback):
    """Fills the disk for the saves from step `start` up to, but without, step `end`."""

    def __init__(self, start, end, after=1000):
        self.start, self.end, self.after, self.full = start, end, after, contextlib.ExitStack()

    def on_train_batch_end(self, trainer, *_):
        wait_for_saves()
        if trainer.global_step == self.start:
            self.full.enter_context(full_disk(self.after))
        if trainer.global_step == self.end:
            self.full.close()

    def on_exception(self, *_):
        self.full.close()

    def teardown(self, *_, **__):
        self.full.close()
