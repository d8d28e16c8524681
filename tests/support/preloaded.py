"""What the fork server does once, and many of its children would otherwise do each."""

import importlib

from tests.support import accelerator

for name in (
    "examples.digits",
    "lightning_extras.resume.controller",
    "sklearn.metrics",
    "tests.support.event_files",
    "torch.distributed.checkpoint",
):
    importlib.import_module(name)
accelerator.missing_on_mps()
