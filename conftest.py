"""Keep the docstrings' examples from leaving files, names, variables or log handlers behind."""

import logging
import os
from unittest import mock

import pytest

from lightning_extras.config import registry

LOGGERS = ("", "lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning")


@pytest.fixture(autouse=True)
def isolated_example(request, monkeypatch):
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    monkeypatch.chdir(request.getfixturevalue("tmp_path"))
    for table in registry._TABLES.values():
        monkeypatch.setattr(table, "entries", dict(table.entries))
    for logger in map(logging.getLogger, LOGGERS):
        monkeypatch.setattr(logger, "handlers", list(logger.handlers))
        monkeypatch.setattr(logger, "level", logger.level)
    with mock.patch.dict(os.environ):
        yield
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler) and handler.baseFilename.endswith("log.txt"):
            handler.close()
