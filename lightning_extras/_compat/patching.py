"""Replace a method on one object for the length of a `with` block."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


class _Interceptor:
    """Calls `around(original, ...)`. It is pickled as the original, since a spawned worker may be sent the Trainer."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._call = functools.partial(around, getattr(owner, name))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_call_original, self._owner, self._name)


def _call_original(owner: object, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return getattr(type(owner), name)(owner, *arguments, **keywords)


@contextlib.contextmanager
def intercept(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Have `owner.name(...)` call `around(original, ...)`."""
    earlier = vars(owner).get(name)
    vars(owner)[name] = _Interceptor(owner, name, around)
    try:
        yield
    finally:
        del vars(owner)[name]
        if earlier is not None:
            vars(owner)[name] = earlier
