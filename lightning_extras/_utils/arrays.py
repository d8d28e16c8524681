"""Store NumPy's values as tensors, and notice a change in a tensor or an array without keeping a copy."""

import copy
import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_extras._utils.nests import copy_nest, map_leaves

_NUMPY = "lx_numpy"
_ROW = 4093  # words. It is odd, so that flipping the top bit of every word changes each row's sum.
_CACHED_ROWS = 16


def pack(state: Any) -> Any:
    """Return a copy of a nest with tensors in place of NumPy's values, which torch's safe loader refuses."""

    def pack_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind in "OVT":
            return copy.deepcopy(leaf)
        # As bytes, since torch lacks some of NumPy's types, and can't send others to another rank.
        return {_NUMPY: torch.tensor(_bytes_of(leaf), device="cpu"), "dtype": leaf.dtype.str, "shape": leaf.shape}

    return copy_nest(pack_leaf, state)


def unpack(state: Any) -> Any:
    """Return a copy of the nest that `pack` was given.

    >>> unpack(pack({"order": np.arange(2, dtype=np.uint32), "done": [1]}))
    {'order': array([0, 1], dtype=uint32), 'done': [1]}
    """
    if isinstance(state, dict):
        if _NUMPY in state:
            array = state[_NUMPY].cpu().numpy().copy()
            return array.view(state.get("dtype", array.dtype)).reshape(state.get("shape", array.shape))[()]
        copied = copy.copy(state)
        for key, item in state.items():
            copied[key] = unpack(item)
        return copied
    return type(state)(map(unpack, state)) if type(state) in (list, tuple) else copy.deepcopy(state)


def _bytes_of(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def checksum(values: Any) -> bytes:
    """Return a digest of a dense tensor's or an array's values, at the speed of reading them where they are.

    It adds them up as rows and as columns, so it also shows values that have only changed places.

    >>> checksum(np.arange(10**4)) == checksum(torch.arange(10**4)) != checksum(torch.arange(10**4).roll(1))
    True
    """
    data: Any
    if isinstance(values, Tensor):
        data = values.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        data = data.as_strided(data.shape, (1,)).view(torch.uint8)  # one element may have any stride
        data = data.numpy() if data.is_cpu else data.clone() if data.storage_offset() % 8 else data
    else:
        data = _bytes_of(values)
    end = len(data) - len(data) % (8 * _ROW)
    parts = [data[end:]]
    if end:
        rows = data[:end].view(torch.int64 if isinstance(data, Tensor) else np.int64).reshape(-1, _ROW)
        step = len(rows) if isinstance(rows, Tensor) else _CACHED_ROWS  # the second sum then reads from the cache
        columns = 0
        for start in range(0, len(rows), step):
            columns = columns + rows[start : start + step].sum(0)
            parts.append(rows[start : start + step].sum(1))
        parts.append(columns)
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update((part.cpu().numpy() if isinstance(part, Tensor) else part).data)
    return digest.digest()


def fingerprint(nest: Any) -> bytes:
    """Return a digest of a nest of tensors and builtins."""

    def mark(leaf: Any) -> Any:
        return (leaf.shape, leaf.dtype, checksum(leaf.to_dense())) if isinstance(leaf, Tensor) else leaf

    return hashlib.sha256(repr(map_leaves(mark, nest)).encode()).digest()
