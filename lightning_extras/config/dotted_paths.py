"""Find what a dotted path names. Nothing is imported for it, since the path may come from a checkpoint."""

import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from lightning_extras.config.errors import clipped, shown, suggest


def is_hugging_face_schedule(item: object) -> bool:
    """Return whether `item` is one of transformers' `get_*_schedule*` functions, which only build a scheduler."""
    if not inspect.isfunction(item) or item.__module__ != "transformers.optimization":
        return False
    return re.fullmatch(r"get_\w+_schedule\w*", item.__name__) is not None


def find_loaded(path: str, fits: Callable[[Any], bool], description: str, config_path: str) -> Any:
    """Return the member of a loaded module that `path` names, if it `fits`."""
    module_name, _, attribute = path.rpartition(".")
    if module_name not in sys.modules:
        raise ValueError(
            f"{config_path}: {shown(path)} is in a module that the program has not imported. "
            f"Add `import {clipped(module_name, 120)}` to it."
        )
    module = sys.modules[module_name]
    members = vars(module)  # not getattr: a lazy module would import
    if attribute not in members and attribute in dir(module):
        return _find_lazy(module_name, attribute, fits, config_path)
    fitting = {key: item for key, item in members.items() if fits(item)}
    if attribute not in fitting:
        raise ValueError(f"{config_path}: {shown(path)} is not a loaded {description}. {suggest(attribute, fitting)}")
    return fitting[attribute]


def _find_lazy(package: str, attribute: str, fits: Callable[[Any], bool], config_path: str) -> Any:
    """Find a name that a package, such as transformers, only lists, in those of its modules that are loaded."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{package}.") and module]
    found = {item for module in modules if fits(item := vars(module).get(attribute))}
    if len(found) != 1:
        raise ValueError(
            f"{config_path}: '{package}.{attribute}' is not loaded, since {package} imports its parts late. "
            f"Add `from {package} import {attribute}` to the program."
        )
    return found.pop()
