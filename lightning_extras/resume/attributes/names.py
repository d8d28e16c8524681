"""Store a class or a function by its name, and find it again among those that are loaded.

A checkpoint may come from anyone. So nothing is imported for it, and it can't name code that reaches outside the model.
"""

import collections
import sys
from collections.abc import Iterator
from typing import Any

from lightning_extras.resume.attributes.kinds import CONTAINERS, Kind, is_users, kind_of

_BUILTINS = (*CONTAINERS, tuple, int, float, bool, str, collections.OrderedDict, collections.Counter)
# Besides the program's own, these modules and packages may supply functions.
_MODULES = ("torch", "torch._C._nn", "torch.nn.functional")
_PACKAGES = ("torchmetrics.", "lightning_extras.losses.", "lightning_extras.metrics.", "lightning_extras.layers.")


def name_of(code: Any) -> tuple[str, str] | None:
    """Return the module and the name under which `find` gives this class or function, if it does."""
    if not _is_harmless(code) or not isinstance(qualified := getattr(code, "__qualname__", None), str):
        return None
    if "<locals>" in qualified:  # a class or a method, but no function that may have a closure
        is_in_class = isinstance(code, type) or "." in qualified.rpartition("<locals>.")[2]
        return (code.__module__, qualified) if is_in_class else None
    return next(
        ((code.__module__, name) for name in (qualified, code.__name__) if find(code.__module__, name) is code), None
    )


def find(module: str, name: str) -> Any:
    """Return the class or function of that name, or None.

    >>> find("torch", "tanh").__name__, find("torch.serialization", "load"), find("os", "system")
    ('tanh', None, None)
    """
    found: Any = sys.modules.get(module)
    function, is_local, rest = name.rpartition("<locals>.")
    parts = rest.split(".")
    if is_local:  # of the classes that a function has made, the latest
        local = (module, f"{function}{is_local}{parts.pop(0)}")
        same = [kind for kind in _classes(object, set()) if (vars(kind).get("__module__"), kind.__qualname__) == local]
        found = same[-1] if same else None
    for part in parts:
        is_ours = getattr(found, "__name__", "").startswith("lightning_extras.")  # whose old modules lead to the new
        found = getattr(found, part, None) if is_ours else getattr(found, "__dict__", {}).get(part)
    found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return found if _is_harmless(found) else None


def _classes(base: type, seen: set[int]) -> Iterator[type]:
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        if id(kind) not in seen:
            seen.add(id(kind))
            yield kind
            yield from _classes(kind, seen)


def _is_harmless(code: Any) -> bool:
    if isinstance(code, type):
        is_value = kind_of(code) in (Kind.HOLDER, Kind.COMPOUND) and not hasattr(code, "__del__")
        return code in _BUILTINS or is_value
    module = getattr(code, "__module__", None) or ""
    return callable(code) and (module in _MODULES or module.startswith(_PACKAGES) or is_users(code))
