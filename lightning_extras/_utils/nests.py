"""Walk a nest: any value inside mappings, lists and tuples."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

from torch import Tensor

from lightning_extras._utils.ranks import is_sharded

Edit = tuple[Any, ...]  # a path of keys and the value to set there, or a path alone to delete


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    """Return whether `value` is a list, a tuple or another sequence of items, such as OmegaConf's. Text is none."""
    if isinstance(value, list | tuple):
        return True
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def tensors_in(nest: Any) -> Iterator[Tensor]:
    """Yield each tensor in a nest.

    >>> import torch
    >>> list(tensors_in({"a": [1, torch.ones(())], "b": "text"}))
    [tensor(1.)]
    """
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, Mapping):
        yield from tensors_in(list(nest.values()))
    elif isinstance(nest, list | tuple):
        for item in nest:
            yield from tensors_in(item)


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """Return the nest with `function` applied to each leaf. Any mapping becomes a dict, and a named tuple is a leaf.

    >>> map_leaves(str, {"a": [1, (2,)]})
    {'a': ['1', ('2',)]}
    """
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    if type(nest) in (list, tuple):
        return type(nest)(map_leaves(function, item) for item in nest)
    return function(nest)


def copy_nest(copy_leaf: Callable[[Any], Any], nest: Any) -> Any:
    """Return a nest with `copy_leaf` applied to each leaf. Unlike `map_leaves`, it keeps each dict's class."""
    if type(nest) in (list, tuple):
        return type(nest)(copy_nest(copy_leaf, item) for item in nest)
    if not isinstance(nest, dict):
        return copy_leaf(nest)
    copied = copy.copy(nest)  # a `state_dict` has attributes too
    for key, item in nest.items():
        copied[key] = copy_nest(copy_leaf, item)
    return copied


def to_builtins(nest: Any) -> Any:
    """Return a nest as plain values that can be stored and compared. Any other object is replaced by its name.

    >>> to_builtins({1: (Tensor([0.5]), abs, object())})
    {'1': [[0.5], 'abs', 'object']}
    """
    if isinstance(nest, Mapping):
        return {str(key): to_builtins(item) for key, item in nest.items()}
    if is_sequence(nest):
        return [to_builtins(item) for item in nest]
    if hasattr(nest, "tolist"):
        return nest.tolist()
    if nest is None or type(nest) in (bool, int, float, str):
        return nest
    return getattr(nest, "__name__", type(nest).__name__)


def is_same(one: Any, other: Any) -> bool:
    """Return whether two nests hold equal values. Tensors must have one type and shape, and may be on any devices.

    >>> is_same({"a": [Tensor([1.0])]}, {"a": [Tensor([1.0])]}), is_same([1], [1, 2])
    (True, False)
    """
    if one is other:
        return True
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        if is_sharded(one) or one.is_meta:  # comparing shards would wait for the other ranks
            return True
        return one.dtype == other.dtype and one.to_dense().equal(other.to_dense().to(one.device))
    return type(one) is type(other) and (one == other) is True


def diff(source: Any, target: Any, path: tuple[Any, ...] = ()) -> Iterator[Edit]:
    """Yield the edits that turn one nest into another.

    >>> list(diff({"a": [1, 2], "b": 0}, {"a": [1, 3], "c": 0}))
    [(('b',),), (('a', 1), 3), (('c',), 0)]
    """
    if source is target:
        return
    if isinstance(source, dict) and isinstance(target, dict):
        yield from (((*path, key),) for key in source if key not in target)
        for key, value in target.items():
            if key in source:
                yield from diff(source[key], value, (*path, key))
            else:
                yield (*path, key), value
    elif type(source) is list and type(target) is list and len(source) == len(target):
        for index, value in enumerate(target):
            yield from diff(source[index], value, (*path, index))
    elif not is_same(source, target):
        yield path, target


def apply_diff(nest: dict[str, Any], edits: list[Edit]) -> dict[str, Any]:
    """Return the nest after the edits. Whatever they pass through is copied, so the nest stays as it is."""
    root = copy.copy(nest)
    copies: dict[tuple[Any, ...], Any] = {(): root}
    for path, *value in edits:
        for depth in range(1, len(path)):
            if path[:depth] not in copies:
                parent = copies[path[: depth - 1]]
                parent[path[depth - 1]] = copies[path[:depth]] = copy.copy(parent[path[depth - 1]])
        if value:
            copies[path[:-1]][path[-1]] = value[0]
        else:
            del copies[path[:-1]][path[-1]]
    return root
