"""The names of optimizers, schedulers, losses, metrics, initializers and activations."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from lightning_extras.config.errors import clipped, normalize, shown, suggest
from lightning_extras.config.other_tools import advice_on_name
from lightning_extras.config.values import choice

Factory = Callable[..., Any]
KINDS = ("optimizer", "scheduler", "loss", "metric", "initializer", "activation")
_GROUP = "lightning_extras.{}"  # of a kind's entry points


@dataclass
class _Table:
    """The names of one kind. A dotted path must name a subclass of `base`. `entries` is keyed by normalized name."""

    base: type | None = None
    entries: dict[str, tuple[str, Factory]] = field(default_factory=dict)


_TABLES = {kind: _Table() for kind in KINDS}


def define(kind: str, base: type | None, factories: Mapping[str, Factory]) -> None:
    """Fill a kind with its built-in names. The module that builds that kind calls this once."""
    _TABLES[kind].base = base
    for name, factory in factories.items():
        register(kind, name, factory)


def register(kind: str, name: str, factory: Callable[..., Any]) -> None:
    """Add a name, which then works in Python and in YAML as the built-in ones do.

    Args:
        kind: "optimizer", "scheduler", "loss", "metric", "initializer" or "activation".
        name: A word without dots. One that another factory has taken raises.
        factory: A class or function that gets the spec's options as keywords. Before them, an optimizer's gets the
            parameter groups, a scheduler's the optimizer, and an initializer's the tensor to fill.

    Example:
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> lx.register("activation", "gelu_tanh", lambda: nn.GELU(approximate="tanh"))
        >>> lx.build_activation("gelu_tanh")
        GELU(approximate='tanh')
    """
    kind = choice(kind, "register: kind", KINDS)
    if not isinstance(name, str) or not normalize(name) or "." in name:
        raise ValueError(f"register: {shown(name)} can't be a name. Use a word without dots, like 'my_{kind}'.")
    if not callable(factory):
        raise ValueError(f"register: the factory for {shown(name)} is {shown(factory)}. Pass a class or a function.")
    listed, present = _TABLES[kind].entries.setdefault(normalize(name), (name, factory))
    if present is not factory:
        raise ValueError(f"register: the {kind} name {shown(name)} is taken by {listed!r}. Choose another name.")


def names(kind: str) -> list[str]:
    """List the names of a kind, with those that other packages add through entry points.

    Args:
        kind: "optimizer", "scheduler", "loss", "metric", "initializer" or "activation".

    Example:
        >>> import lightning_extras as lx
        >>> lx.names("optimizer")[:4]
        ['adadelta', 'adafactor', 'adagrad', 'adam']
    """
    kind = choice(kind, "names: kind", KINDS)
    offered = {normalize(point.name): point.name for point in _entry_points(kind)}
    return sorted((offered | {key: name for key, (name, _) in _TABLES[kind].entries.items()}).values())


def lookup(kind: str, name: str, config_path: str) -> tuple[str, Factory]:
    """Return the listed spelling of `name`, and its factory."""
    table, key = _TABLES[kind], normalize(name)
    if "." in name:
        found = _imported(kind, name.strip(), config_path)
        return found.__name__, found
    if key not in table.entries or (kind, key) in _offered_names():  # a taken name raises, and is not passed over
        for point in _entry_points(kind):
            if normalize(point.name) == key:
                register(kind, point.name, point.load())
    if key not in table.entries:
        advice = advice_on_name(kind, name) or f'{suggest(name, names(kind))} See lx.names("{kind}").'
        raise ValueError(f"{config_path}: unknown name {shown(name)}. {advice}")
    return table.entries[key]


def are_aliases(kind: str, one: str, other: str) -> bool:
    """Return whether two names stand for the same factory.

    >>> are_aliases("loss", "ce", "CrossEntropy"), are_aliases("loss", "ce", "mse")
    (True, False)
    """
    factories = {key: factory for key, (_, factory) in _TABLES[kind].entries.items()}
    return factories.get(normalize(one), one) == factories.get(normalize(other), other)


def _entry_points(kind: str) -> metadata.EntryPoints:
    return metadata.entry_points(group=_GROUP.format(kind))


@functools.cache  # reading the metadata of all packages is slow, so one reading serves all kinds
def _offered_names() -> set[tuple[str, str]]:
    points = metadata.entry_points()
    return {(kind, normalize(one.name)) for kind in KINDS for one in points.select(group=_GROUP.format(kind))}


def _imported(kind: str, path: str, config_path: str) -> Any:
    """Return the class of that kind, or Hugging Face's schedule, that a dotted path names."""
    base = _TABLES[kind].base
    if base is None:
        raise ValueError(
            f"{config_path}: {shown(path)} is a dotted path, but {kind}s are not classes. Use lx.register for it."
        )
    if advice := advice_on_name(kind, path):
        raise ValueError(f"{config_path}: {advice}")

    def fits(item: Any) -> bool:
        if isinstance(item, type):
            return issubclass(item, base)
        return kind == "scheduler" and is_hugging_face_schedule(item)

    return _find_loaded(path, fits, f"{base.__name__} class", config_path)


def is_hugging_face_schedule(item: object) -> bool:
    """Return whether `item` is one of transformers' `get_*_schedule*` functions, which only build a scheduler."""
    if not inspect.isfunction(item) or item.__module__ != "transformers.optimization":
        return False
    return re.fullmatch(r"get_\w+_schedule\w*", item.__name__) is not None


def _find_loaded(path: str, fits: Callable[[Any], bool], description: str, config_path: str) -> Any:
    """Return the member of a loaded module that `path` names. Nothing is imported: it may come from a checkpoint."""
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
