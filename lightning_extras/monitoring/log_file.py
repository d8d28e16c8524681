"""A run's `log.txt`, and the description of the machine that it begins with."""

import logging
import os
import platform
import sys
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_only

from lightning_extras._utils.messages import redact, redacting_errors
from lightning_extras._utils.ranks import has_peers
from lightning_extras.checkpoints import storage
from lightning_extras.config import values
from lightning_extras.config.errors import shown

FILE_NAME = "log.txt"
_TIME = "%Y-%m-%d %H:%M:%S"


def with_time(line: str) -> str:
    """Return a line of the file."""
    return f"{time.strftime(_TIME)} {redact(line)}\n"


@redacting_errors()
def append_lines(dirpath: str | os.PathLike[str], lines: Iterable[str]) -> None:
    """Add lines from `with_time` to the file in a folder or at an fsspec URL."""
    storage.append_bytes(storage.join(dirpath, FILE_NAME), "".join(lines).encode(errors="backslashreplace"))


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        rank = getattr(rank_zero_only, "rank", 0)
        mark = f"[rank {rank}] " if rank > 0 or has_peers() else ""
        text = redact(super().format(record))
        return f"{self.formatTime(record, _TIME)} {mark}{record.levelname} {record.name}: {text}"


class _LogFile(logging.FileHandler):
    """The file handler that `setup_logging` adds, and replaces when it is called again."""


def setup_logging(dirpath: str | os.PathLike[str]) -> None:
    """Send Python's logging, from INFO up, to the console and to `log.txt` in a local folder.

    A second call switches to the new folder, and no line is logged twice. Other handlers stay.

    Args:
        dirpath: The folder. It is created if need be.

    Example:
        >>> import lightning_extras as lx
        >>> import logging
        >>> lx.setup_logging("runs/first")
        >>> logging.getLogger("data").info("read 1,797 images")
    """
    if dirpath != "" and "://" in values.folder(dirpath, "setup_logging: dirpath"):
        raise ValueError(
            f"setup_logging: dirpath {shown(dirpath)} is a URL, and logging needs a file. Use a local folder."
        )
    folder = Path(dirpath).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    file = _with_format(_LogFile(folder / FILE_NAME, encoding="utf-8", errors="backslashreplace"))
    root = logging.getLogger()
    # Lightning's loggers print for themselves, and pass nothing on, unless logging was set up before the import.
    lightning = map(logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"))
    for logger in (root, *lightning):
        for handler in [item for item in logger.handlers if isinstance(item, _LogFile)]:
            logger.removeHandler(handler)
            handler.close()
        if logger is root or not logger.propagate:
            logger.addHandler(file)
    if not any(getattr(handler, "stream", None) in (sys.stderr, sys.stdout) for handler in root.handlers):
        root.addHandler(_with_format(logging.StreamHandler()))
    root.setLevel(min(root.level, logging.INFO))


def _with_format(handler: logging.Handler) -> logging.Handler:
    handler.setLevel(logging.INFO)
    handler.setFormatter(_Formatter())
    return handler


def system_info() -> dict[str, Any]:
    """Return the host, platform, processor, cores, memory, accelerators and versions, without any network look-up.

    Example:
        >>> import lightning_extras as lx
        >>> list(lx.system_info()["versions"])
        ['python', 'torch', 'lightning', 'torchmetrics', 'lightning_extras']
    """
    import psutil

    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "processor": _processor(),
        "logical_cores": psutil.cpu_count(logical=True),
        "physical_cores": psutil.cpu_count(logical=False),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "accelerators": _accelerators(),
        "versions": {
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("torch", "lightning", "torchmetrics", "lightning_extras")},
        },
    }


def _processor() -> str:
    """Return the processor's model. On Linux, `platform.processor` gives only the architecture, or nothing."""
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, None) or platform.processor() or platform.machine()


def _accelerators() -> list[str]:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return []
    name = getattr(torch.get_device_module(device), "get_device_name", lambda index: f"{device.type}:{index}")
    return [name(index) for index in range(torch.accelerator.device_count())]
