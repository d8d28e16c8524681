"""The names under which losses and metrics are listed and logged."""

import functools
import inspect
import re
from typing import Any

from lightning_extras.config.specs import ResolvedSpec


def snake_case(name: str) -> str:
    """Return a class's name in the spelling of the registry.

    >>> [snake_case(name) for name in ("SmoothL1Loss", "BCEWithLogitsLoss", "R2Score", "AUROC")]
    ['smooth_l1_loss', 'bce_with_logits_loss', 'r2_score', 'auroc']
    """
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().lstrip("_")


def unwrapped(target: Any) -> Any:
    """Return the class or function inside any `functools.partial`."""
    return unwrapped(target.func) if isinstance(target, functools.partial) else target


def name_of(spec: ResolvedSpec) -> str:
    """Return the registry's name; or the object's `name`, its `__name__`, or its class's name in snake case."""
    target = unwrapped(spec.target)
    if isinstance(target, type) and spec.name in (None, target.__name__):
        return snake_case(target.__name__)
    names = [spec.name, getattr(target, "name", None), getattr(target, "__name__", None)]
    return next((name.strip("<>") for name in names if isinstance(name, str)), snake_case(type(target).__name__))


def is_factory(spec: ResolvedSpec) -> bool:
    """Return whether the spec's target builds a loss or metric, rather than being called with outputs and targets."""
    if isinstance(unwrapped(spec.target), type):
        return True
    if spec.name is None or not inspect.isroutine(unwrapped(spec.target)):
        return False
    try:
        parameters = inspect.signature(spec.target).parameters.values()
    except ValueError:  # written in C, like many of torch's functions
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return len([p for p in positional if p.default is p.empty and p.name not in spec.options]) < 2
