"""Keep the tests and the docstrings' examples from leaving files, names, variables or log handlers behind."""

import logging
import os

import pytest
import torch

from lightning_extras.config import registry

LOGGERS = ("", "lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test in its own folder, from the same seed, and undo what Lightning writes to the environment."""
    monkeypatch.chdir(tmp_path)
    environment = dict(os.environ)
    os.environ.pop("PL_GLOBAL_SEED", None)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture
def scratch_registry(monkeypatch):
    """Forget the names that a test registers."""
    for table in registry._TABLES.values():
        monkeypatch.setattr(table, "entries", dict(table.entries))


@pytest.fixture(autouse=True)
def isolated_example(request, monkeypatch):
    """An example can't ask for fixtures, so each gets its own names and log handlers."""
    if not isinstance(request.node, pytest.DoctestItem):
        yield
        return
    request.getfixturevalue("scratch_registry")
    for logger in map(logging.getLogger, LOGGERS):
        monkeypatch.setattr(logger, "handlers", list(logger.handlers))
        monkeypatch.setattr(logger, "level", logger.level)
    yield
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.FileHandler) and handler.baseFilename.endswith("log.txt"):
            handler.close()
