import json
import logging
import socket
from pathlib import Path

import fsspec
import pytest

import lightning_extras as lx
from tests.support import make_trainer
from tests.support.regression import Configured, loader


class Late(Configured):
    def on_train_epoch_end(self):
        self.log("größe_λ", self.current_epoch + 0.5)


@pytest.mark.parametrize("dirpath", [None, "logs/new", "memory://run-log"])
def test_it_appends_one_line_an_epoch_across_a_resume(dirpath):
    fsspec.filesystem("memory").touch("/run-log/log.txt")  # older releases of this one can't append to a missing file
    root = logging.getLogger()
    before = (root.level, list(root.handlers))
    trainer = make_trainer(max_epochs=2, callbacks=lx.RunLog(dirpath))
    trainer.fit(Late("sgd"), loader())
    trainer.save_checkpoint("half.ckpt")
    make_trainer(max_epochs=3, callbacks=lx.RunLog(dirpath)).fit(Late("sgd"), loader(), ckpt_path="half.ckpt")
    with fsspec.open(f"{dirpath or '.'}/log.txt", encoding="utf-8", mode="rt") as file:
        lines = [line[20:].rstrip() for line in file]
    epochs = [line for line in lines if line.startswith("epoch")]
    assert [(line.split(", ")[:2], line.split(", ")[-1]) for line in epochs] == [
        ([f"epoch {epoch}", f"step {7 * epoch + 7}"], f"größe_λ {epoch}.5") for epoch in range(3)
    ]
    assert sum(line.startswith(f"host: {lx.system_info()['host']}") for line in lines) == 2
    assert "training Late from epoch 2, step 14" in lines
    assert (root.level, root.handlers) == before


def test_a_crash_is_noted():
    with pytest.raises(TypeError):
        make_trainer(max_epochs=1, callbacks=lx.RunLog()).fit(Late("sgd"), loader([("a", "b")]))
    assert "stopped at step 0: TypeError" in Path("log.txt").read_text(encoding="utf-8")


@pytest.fixture
def bare_logging(monkeypatch):
    """Logging as a script finds it after importing Lightning."""
    loggers = [
        logging.getLogger(name)
        for name in ("", "lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning")
    ]
    for logger in loggers:
        monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(loggers[2], "propagate", False)
    yield
    for handler in loggers[0].handlers:
        handler.close()
    loggers[0].setLevel(logging.WARNING)


def test_setup_logging_twice_doubles_nothing(bare_logging, capsys):
    for folder in ("first", "second", "second"):
        lx.setup_logging(folder)
    logging.getLogger("mine").info("naïve λ")
    logging.getLogger("mine").debug("hidden")
    logging.getLogger("lightning.pytorch.trainer").warning("from Lightning")
    lines = Path("second/log.txt").read_text(encoding="utf-8").splitlines()
    assert [line[20:] for line in lines] == ["INFO mine: naïve λ", "WARNING lightning.pytorch.trainer: from Lightning"]
    assert capsys.readouterr().err.count("naïve λ") == 1
    assert not Path("first/log.txt").read_text()


def test_system_info_is_plain_data_and_looks_nothing_up(monkeypatch):
    for name in ("getaddrinfo", "gethostbyname", "gethostbyaddr", "getfqdn"):
        monkeypatch.delattr(socket, name)
    info = lx.system_info()
    assert json.loads(json.dumps(info)) == info
    assert info["host"] == socket.gethostname()
    assert info["logical_cores"] >= info["physical_cores"] >= 1
    assert info["processor"]
