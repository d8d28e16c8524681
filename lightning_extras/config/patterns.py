"""Shell globs on the names of parameters and modules."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from torch import nn

from lightning_extras._compat.torch_internals import WRAPPER_ATTRIBUTES
from lightning_extras.config.errors import shown, suggest
from lightning_extras.config.values import checked_copy

T = TypeVar("T")
Names = Mapping[nn.Parameter, list[str]]


def clean_name(name: str) -> str:
    """Return a parameter's or module's name without the parts that `torch.compile` and other wrappers add.

    >>> clean_name("net._orig_mod.0.weight")
    'net.0.weight'
    """
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


def unwrap(model: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`, DDP and other wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    for name, child in model.named_children():
        if name in WRAPPER_ATTRIBUTES:
            return unwrap(child)
    return model


def clean_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that is no wrapper, after the clean prefix of its members' names, such as "net.0."."""
    prefixes: dict[str, str] = {}  # for each module's path, the clean prefix of its children
    wrappers: set[str] = set()
    for path, module in model.named_modules(remove_duplicate=False):
        parent, _, own = path.rpartition(".")
        prefix = prefixes.get(parent, "")
        prefixes[path] = f"{prefix}{own}." if path and parent not in wrappers else prefix
        if unwrap(module) is not module:
            wrappers.add(path)
        else:
            yield prefixes[path], module


def parameter_names(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    """Return every parameter once, in the model's order, with all of its clean names (a tied weight has several)."""
    names: dict[nn.Parameter, list[str]] = {}
    for prefix, module in clean_modules(model):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            names.setdefault(parameter, []).append(prefix + name)
    return names


def read_patterns(value: object, config_path: str) -> list[str]:
    """Return one pattern, or several, as a list."""
    patterns = [value] if isinstance(value, str) else checked_copy(value, config_path)
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(item, str) for item in patterns):
        raise ValueError(
            f"{config_path}: {shown(value)} is not a pattern or a list of them. Write quoted globs, like 'head.*'."
        )
    return list(patterns)


def module_names(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Return every module below `model` once, with all of its clean names."""
    names: dict[nn.Module, list[str]] = {}
    for prefix, module in clean_modules(model):
        if prefix:
            names.setdefault(module, []).append(prefix[:-1])
    return names


def select(names: Mapping[T, Iterable[str]], patterns: object, config_path: str, kind: str = "parameter") -> list[T]:
    """Return the parameters or modules with a name that any of the patterns matches, in the order of `names`."""
    owners = {name: item for item, aliases in names.items() for name in aliases}
    chosen: set[T] = set()
    for pattern in read_patterns(patterns, config_path):
        if pattern in owners:  # so that a long list of plain names costs one look-up each
            chosen.add(owners[pattern])
            continue
        matched = list(filter(re.compile(fnmatch.translate(clean_name(pattern))).match, owners))
        if not matched:
            is_module = any(name.startswith(f"{pattern}.") for name in owners)
            hint = f"Did you mean '{pattern}.*'?" if is_module else suggest(pattern, owners)
            raise ValueError(f"{config_path}: pattern {shown(pattern)} matches no {kind}. {hint}")
        chosen.update(owners[name] for name in matched)
    return [item for item in names if item in chosen]
