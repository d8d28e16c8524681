"""Check that a private name exists before a feature relies on it, and patch a method for the length of a block."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from typing import Any, TypeGuard


def has_name(owner: object, path: str) -> bool:
    """Return whether `owner` has the attribute at a dotted `path`."""
    try:
        operator.attrgetter(path)(owner)
    except AttributeError:
        return False
    return True


def is_instance_of(instance: object, *class_names: str) -> bool:
    """Test for a class by its name, so that its module need not be imported."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)


def require_names(feature: str, package: str, owner: object, paths: Iterable[str]) -> None:
    """Raise if this release of `package` lacks any of the attributes of `owner` that `feature` needs."""
    for path in paths:
        if not has_name(owner, path):
            raise RuntimeError(
                f"{feature} relies on the private name {path!r}, which {package} {metadata.version(package)} lacks.\n"
                f"Upgrade lightning-extras, install an earlier {package}, or go without {feature}."
            )


class _Interceptor:
    """Calls `around(original, ...)`. It is pickled as the original, since a spawned worker may be sent the Trainer."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._original, self.earlier = getattr(owner, name), vars(owner).get(name)
        self._call, self.is_open = functools.partial(around, self._original), True

    def close(self) -> None:
        """Only pass calls on from now on, since a later interceptor may hold this one."""
        self._call, self.is_open = self._original, False

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_call_original, self._owner, self._name)


def is_interceptor(value: object) -> TypeGuard[_Interceptor]:
    """Return whether `intercept` has set this attribute."""
    return type(value) is _Interceptor


def _call_original(owner: object, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(type(owner), name)(owner, *arguments, **keywords)


@contextlib.contextmanager
def intercept(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Have `owner.name(...)` call `around(original, ...)`. Blocks for one name may end in any order."""
    interceptor = vars(owner)[name] = _Interceptor(owner, name, around)
    try:
        yield
    finally:
        interceptor.close()
        while is_interceptor(top := vars(owner).get(name)) and not top.is_open:
            del vars(owner)[name]
            if top.earlier is not None:
                vars(owner)[name] = top.earlier
