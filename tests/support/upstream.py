"""Play a release of Lightning, torch or torchmetrics in which a private name has been renamed."""

import contextlib
import inspect
import operator
import sys

ABSENT = object()


class Renamed:
    """An attribute that works as before for its own library, and doesn't exist for lightning_extras."""

    def __init__(self, name, original):
        self.name, self.original = name, original

    def __get__(self, instance, kind=None):
        if sys._getframe(1).f_globals["__name__"].startswith("lightning_extras"):
            raise AttributeError(self.name)
        if instance is not None and self.name in vars(instance):
            return vars(instance)[self.name]
        if self.original is ABSENT:
            raise AttributeError(self.name)
        return self.original.__get__(instance, kind) if hasattr(self.original, "__get__") else self.original

    def __set__(self, instance, value):
        assert not sys._getframe(1).f_globals["__name__"].startswith("lightning_extras"), f"wrote to {self.name}"
        if hasattr(self.original, "__set__"):
            self.original.__set__(instance, value)
        else:
            vars(instance)[self.name] = value


@contextlib.contextmanager
def renamed(root, path):
    """Hide the attribute at a dotted `path` below the instance `root`, on every object of its owner's class."""
    parent, _, name = path.rpartition(".")
    kind = type(operator.attrgetter(parent)(root) if parent else root)
    own = vars(kind).get(name, ABSENT)
    setattr(kind, name, Renamed(name, inspect.getattr_static(kind, name, ABSENT)))
    try:
        yield
    finally:
        if own is ABSENT:
            delattr(kind, name)
        else:
            setattr(kind, name, own)
