"""Give warnings, and keep passwords and keys out of messages, logs and checkpoints."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator

from lightning.pytorch.utilities import rank_zero

_IN_URLS = (
    re.compile(r"(://[^\s/:@]*:)\S*(?=@)"),  # a password
    re.compile(r"(https?://)[^\s/:@]+(?=@)"),  # a token in place of the user
    re.compile(r"([?&][\w-]*(?:sig|signature|token|key|secret|password|credential)=)[^\s&'\"]*", re.IGNORECASE),
)
_SECRET_WORDS = {"auth", "authorization", "cookie", "credential", "credentials", "dsn", "passphrase", "passwd"}
_SECRET_WORDS |= {"password", "pwd", "secret", "secrets"}
_SECRET_ENDING = re.compile(
    r"(api|access|private|account|licen[cs]e|wandb|sas|^)_?key(_id)?$|connection_string$"
    r"|(?<!pad_)(?<!eos_)(?<!bos_)(?<!unk_)(?<!sep_)(?<!cls_)(?<!mask_)token$"
)


def words_of(name: str) -> list[str]:
    """Return the words in a setting's name.

    >>> words_of("hub.accessKey_2")
    ['hub', 'access', 'key', '2']
    """
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def is_credential(name: str, value: object) -> bool:
    """Return whether a setting is a password or a key, by its dotted name, or is a URL that holds one.

    >>> [is_credential(name, "text") for name in ("hub.api_key", "HF_TOKEN", "pad_token", "input_key")]
    [True, True, False, False]
    """
    if not isinstance(value, str):
        return False
    last = "_".join(words_of(name.rpartition(".")[2]))
    return bool(_SECRET_WORDS.intersection(words_of(name)) or _SECRET_ENDING.search(last)) or redact(value) != value


def redact(text: str) -> str:
    """Return a text without the credentials in its URLs.

    >>> redact("sftp://me:p@ss@host/runs and https://host/a?sig=abc&part=1")
    'sftp://me:***@host/runs and https://host/a?sig=***&part=1'
    """
    for pattern in _IN_URLS if "://" in text else ():
        text = pattern.sub(r"\1***", text)
    return text


def warn(message: str) -> None:
    """Give a warning, without any credential that a URL in it holds."""
    warnings.warn(redact(message), stacklevel=2)


def warn_on_rank_zero(message: str) -> None:
    """Give a warning that all ranks would give alike, once."""
    if rank_zero.rank_zero_only.rank == 0:  # type: ignore[attr-defined]
        warnings.warn(redact(message), stacklevel=2)


def redact_error(error: BaseException | None) -> None:
    """Take the credentials out of an exception's message, and out of those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(redact(part) if isinstance(part, str) else part for part in error.args)
        for name in ("strerror", "filename", "filename2") if isinstance(error, OSError) else ():
            if isinstance(part := getattr(error, name), str):
                setattr(error, name, redact(part))
        error = error.__cause__ or error.__context__


@contextlib.contextmanager
def redacting_errors() -> Iterator[None]:
    """Take the credentials out of any exception that leaves this block or function."""
    try:
        yield
    except Exception as error:
        redact_error(error)
        raise


@contextlib.contextmanager
def redacting_log() -> Iterator[None]:
    """Take the credentials out of what Lightning says in this block, such as the path that it restores from."""

    def rewrite(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact(record.getMessage()), None
        return True

    logger = rank_zero.rank_zero_module.log  # type: ignore[attr-defined]  # of the Lightning package imported last
    logger.addFilter(rewrite)
    try:
        yield
    finally:
        logger.removeFilter(rewrite)
