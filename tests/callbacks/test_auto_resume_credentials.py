"""No message, log or file of ours holds a credential that Lightning's own would not."""

import contextlib
import logging
import re
import traceback
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.loggers import CSVLogger

import lightning_extras as lx
from lightning_extras._utils.messages import is_credential, redact
from tests.support.resuming import At, Plain, caught, contents, fit

SECRET = "DUMMY/p@ss1"
OLD = "DUMMY-old"


class Vault(MemoryFileSystem):
    """A store in memory whose URLs hold a user and a password, as those of FTP, SFTP and SMB do."""

    protocol, store, pseudo_dirs = "vault", {}, [""]

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(re.sub(r"^vault://.*@store", "", path))


@pytest.fixture
def url():
    fsspec.register_implementation("vault", Vault, clobber=True)
    yield f"vault://me:{SECRET}@store/run"
    Vault.store.clear()


@pytest.fixture
def said(caplog, monkeypatch):
    """Give a context that collects the logs, the warnings and the error of a block, and checks them."""
    for name in ("", "lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        monkeypatch.setattr(logger := logging.getLogger(name), "handlers", [caplog.handler])
        monkeypatch.setattr(logger, "level", logger.level)
    lx.setup_logging("logs")
    file = logging.getLogger().handlers[1]

    @contextlib.contextmanager
    def listening(words):
        error = ""
        with caught() as warnings:
            try:
                yield
            except (OSError, RuntimeError, ValueError) as raised:
                error = "".join(traceback.format_exception(raised))
        files = [path.read_text() for path in Path("logs").iterdir()]
        text = "\n".join([*warnings, error, caplog.text, *files])
        assert words in text and "DUMMY" not in text
        assert not [name for name, file in Vault.store.items() if b"DUMMY" in file.getvalue()]

    yield listening
    file.close()


def test_a_urls_password_is_shown_and_stored_nowhere(url, said):
    options = {"max_epochs": 1, "callbacks": lambda: [lx.RunLog("logs"), lx.RunLog(url)]}
    with said("in use by"):
        fit(url, callbacks=lambda: [At(3, lambda: fit(url))])
    with said("Restoring states from the checkpoint path at vault://me:***@store/run/step_2"):
        fit(url, **options)
    with said("the run finished at step 6, in 'vault://me:***@store/run/"):
        fit(url.replace("p@ss1", "rotated"), **options)
    with said("lr was 0.05 and is 0.1"):
        fit(url, model=lambda: Plain(lr=0.1), **options)
    Vault().pipe_file("/run/step_9_epoch_1.pt", b"cut short")
    with said("Damaged in 'vault://me:***@store/run'"):
        lx.latest_checkpoint(url)
    with said("step_9_epoch_1.pt' is damaged"):
        lx.SafeCheckpointIO().load_checkpoint(f"{url}/step_9_epoch_1.pt")
    with said("is a file"):
        lx.find_latest_step(f"{url}/step_9_epoch_1.pt")
    with said("is a URL"):
        lx.setup_logging(url)


def test_a_back_ends_error_loses_the_password_too(url, said, monkeypatch):
    def refuse(self, path, *_, **__):
        raise PermissionError(13, f"can't log in to {url}", url)

    stop = At(2, lambda: monkeypatch.setattr(Vault, "mv", refuse))
    with said("can't log in to vault://me:***@store"):
        fit(url, callbacks=lambda: [stop, lx.RunLog("logs")], max_epochs=1, resume={"every": 2})


class WithSettings(Plain):
    """Keeps its settings out of the checkpoint."""

    def __init__(self, **settings):
        super().__init__()
        self.save_hyperparameters(settings, logger=False)

    def on_train_epoch_start(self):
        self.access_token = self.hparams.get("api_key")

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["hyper_parameters"]


@pytest.mark.parametrize(("name", "words"), [("api_key", "Restoring"), ("login", "hparams.login has changed")])
def test_a_secret_hyperparameter_is_neither_stored_nor_printed(name, words, said):
    options = {"max_epochs": 1, "logger": CSVLogger("csv")}
    fit("run", model=lambda: WithSettings(**{name: OLD, "pin": 918273645}), crash=3, **options)
    with said(words):
        fit("run", model=lambda: WithSettings(**{name: SECRET, "pin": 918273645}), **options)
    pin = (918273645).to_bytes(4, "little")
    assert not [path for path, data in contents(".").items() if b"DUMMY" in data or pin in data or b"918273645" in data]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ftp://me:a@b/c@host/x", "ftp://me:***@host/x"),
        ("https://token@host/x", "https://***@host/x"),
        ("'https://host/x?X-Amz-Signature=a1&part=2'", "'https://host/x?X-Amz-Signature=***&part=2'"),
        ("abfs://container@account/x and s3://bucket/a:b", None),
        ("http://localhost:9000/x to me@host", None),
    ],
)
def test_only_credentials_are_taken_out_of_a_url(text, expected):
    assert redact(text) == (expected or text)


def test_which_names_are_credentials():
    secret = ["apiKey", "aws_secret_access_key", "db.password", "credentials.user", "wandb_key", "token", "auth_token"]
    plain = ["eos_token", "tokenizer", "input_key", "keyword", "author", "monkey"]
    assert [name for name in secret + plain if is_credential(name, "text")] == secret
