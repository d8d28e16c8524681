"""What a module's mixins offer `AutoResume`."""

from typing import Any

from torch import nn

from lightning_extras.resume.attributes.scan import Named


class ResumableModule:
    """The base of the mixins, through which they offer `AutoResume` their settings and their own state."""

    def _lx_describe(self, section: str) -> dict[str, Any]:
        """Return the module's "losses", "metrics", "optimizer" or "optimizer_arguments", for a rerun to compare."""
        return {}

    def _lx_objects(self, path: str) -> list[Named]:
        """Return the objects whose changes are saved beside the attributes of the module at this path."""
        return []


def offered_settings(module: nn.Module, section: str) -> dict[str, Any]:
    """Return what a module's mixins were given, in one spelling."""
    return module._lx_describe(section) if isinstance(module, ResumableModule) else {}  # noqa: SLF001


def offered_objects(module: nn.Module, path: str) -> list[Named]:
    """Return the objects that hold the state of a module's mixins."""
    return module._lx_objects(path) if isinstance(module, ResumableModule) else []  # noqa: SLF001
