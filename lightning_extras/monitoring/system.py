"""A description of the machine."""

import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch


def system_info() -> dict[str, Any]:
    """Return the host, platform, processor, cores, memory, accelerators and versions, without any network look-up.

    Example:
        >>> import lightning_extras as lx
        >>> list(lx.system_info()["versions"])
        ['python', 'torch', 'lightning', 'torchmetrics', 'lightning_extras']
    """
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
