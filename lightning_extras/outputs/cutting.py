"""Cut a batch into parts of fewer samples, and join the outputs of such parts."""

import copy
import itertools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from numbers import Number
from operator import itemgetter
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_extras._utils.nests import copy_nest, is_sequence, tensors_in
from lightning_extras.outputs.counting import SOURCE, count_samples, size_of_batch
from lightning_extras.outputs.structure import fields_of

_Cut = Callable[[slice], Any]
_CANNOT_CUT = (
    "Batching: micro_batch can't cut this batch, since {}. Give each tensor and list in it one entry for each sample, "
    "along its first axis. Or use smaller batches, with samples_per_update."
)


class _Misfit(ValueError):
    """Something in a nest has no entry for each sample."""


class _Doubt(ValueError):
    """A list may hold the samples, or tensors of all samples."""


class Cuttable(NamedTuple):
    """A batch's number of samples, and a function that gives the same nest with a slice of them."""

    samples: int
    part: _Cut


class Cutter:
    """Cuts one loader's batches. It remembers which of their lists hold samples, since one batch may leave a doubt.

    >>> batch = Cutter().read({"x": torch.arange(3), "ids": ["a", "b", "c"], "task": "parity"})
    >>> batch.samples, batch.part(slice(1, 3))
    (3, {'x': tensor([1, 2]), 'ids': ['b', 'c'], 'task': 'parity'})
    """

    def __init__(self) -> None:
        self._holds_samples: dict[str, bool] = {}  # by a list's place in the batch
        self._is_first = True
        self._shapes: list[Any] | None = None  # of the latest batch that was nothing but tensors of all samples

    def read(self, batch: Any) -> Cuttable:
        """Find the samples in a batch, or raise. The parts are views, in containers of their own."""
        is_flat = type(batch) in (tuple, list) and all(type(one) is Tensor and not one.is_nested for one in batch)
        shapes = [one.shape for one in batch] if is_flat else None
        if not shapes or shapes != self._shapes:
            cuttable = self._read_batch(batch)
            are_fields = not self._holds_samples.get("batch", True) and cuttable.samples > 1
            if not (shapes and are_fields and all(shape[:1] == (cuttable.samples,) for shape in shapes)):
                return cuttable
            self._shapes = shapes
        samples = shapes[0][0]
        whole = slice(0, samples)
        return Cuttable(samples, lambda rows: type(batch)(batch if rows == whole else (one[rows] for one in batch)))

    def _read_batch(self, batch: Any) -> Cuttable:
        source, samples = SOURCE.get(), count_samples(batch)
        if samples is None:
            raise ValueError(_CANNOT_CUT.format("its samples can't be counted"))
        if samples == 1:
            return Cuttable(1, lambda _: batch)
        loaders, stacks = source.loaders, source.stacks
        size, cut = getattr(loaders[0], "batch_size", None) if len(loaders) == 1 else None, None
        try:
            if not stacks:
                self._check_first_axis(batch, samples, size)
            cut = self._read(batch, samples, "batch", stacks=stacks)
        except (_Misfit, _Doubt) as error:
            if isinstance(error, _Misfit) or size in (None, samples):  # a resume may begin with a short batch
                raise ValueError(_CANNOT_CUT.format(error)) from None
        return Cuttable(1, lambda _: batch) if cut is None else Cuttable(samples, cut)

    def _check_first_axis(self, batch: Any, samples: int, size: int | None) -> None:
        """Refuse tensors that agree on a first axis of something else, such as time steps or all tokens."""
        is_first, self._is_first = self._is_first, False
        loaders, batch_idx, _ = SOURCE.get()
        if size is None or samples in (size, size_of_batch(loaders[0], batch_idx)):
            return
        if samples > size or (is_first and {tensor.shape[1:2] for tensor in tensors_in(batch)} == {(size,)}):
            raise _Misfit(f"its first axis has {samples} entries, and its loader's batch_size is {size}")

    def _read(self, nest: Any, samples: int, place: str, *, stacks: bool) -> _Cut | None:
        """Return what cuts `nest`, or None if it is the same for all samples."""
        if nest is None or isinstance(nest, Number | str | bytes | PurePath | np.generic):
            return None
        is_dense = isinstance(nest, Tensor) and nest.layout is torch.strided and not nest.is_nested
        if is_dense or isinstance(nest, np.ndarray):
            if nest.ndim and len(nest) not in (samples, 1):
                raise _Misfit(f"{place} has shape {tuple(nest.shape)}, in a batch of {samples} samples")
            return nest.__getitem__ if nest.ndim and len(nest) == samples else None
        if isinstance(nest, PackedSequence) or hasattr(nest, "num_graphs") or (items := _items_of(nest)) is None:
            kind = "sparse or nested tensor" if isinstance(nest, Tensor) else type(nest).__name__
            raise _Misfit(f"{place} is a {kind}")
        is_list = is_sequence(nest) and fields_of(nest) is None
        may_be_samples = is_list and len(nest) == samples
        if may_be_samples and self._holds_samples.get(place):
            return partial(_some_samples, nest)
        known = dict(self._holds_samples) if may_be_samples else self._holds_samples
        try:
            cuts = {key: self._read(item, samples, f"{place}[{key!r}]", stacks=stacks) for key, item in items.items()}
        except _Misfit:
            kinds = {(type(one), getattr(one, "ndim", None)) for one in items.values() if one is not None}
            if not may_be_samples or len(kinds) > 1:
                raise
            cuts = {}
        has_fields = any(cuts.values())
        if may_be_samples and (not cuts or place not in known):
            if not has_fields or (not stacks and _looks_like_samples(nest, place)):
                self._holds_samples = known | {place: True}
                return partial(_some_samples, nest)
        elif is_list:
            self._holds_samples[place] = False
        if not has_fields:
            return None
        return lambda rows: _rebuilt(nest, {key: cut(rows) if cut else items[key] for key, cut in cuts.items()})


def _some_samples(samples: Sequence[Any], rows: slice) -> Any:
    """Give each attempt containers of its own, since a step may change a sample's."""
    return copy_nest(lambda leaf: leaf, samples[rows])


def _looks_like_samples(items: Sequence[Any], place: str) -> bool:
    """Decide on a list that has as many items as the batch has samples, each of which has as many entries too."""
    are_arrays = all(isinstance(item, Tensor | np.ndarray) for item in items)
    if place == "batch":  # as in `(x, y)`
        return not are_arrays and (len(items) > 2 or all(isinstance(item, Mapping) for item in items))
    # Vectors and RGB images are told from views of the batch by their axes.
    if are_arrays and (len(items) == 2 or (items[0].ndim > 1 and not len(items) == items[0].ndim == 3)):
        count = len(items)
        raise _Doubt(f"{place} may hold its {count} samples, or {count} views of them (another batch size would tell)")
    return True


def _items_of(nest: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by key, field or index. Anything else has None."""
    if isinstance(nest, Mapping):
        return dict(nest)
    fields = fields_of(nest)
    return dict(enumerate(nest)) if fields is None and is_sequence(nest) else fields


def _rebuilt(like: Any, items: Mapping[Any, Any]) -> Any:
    """Return a container of the same kind with these items."""
    if is_sequence(like):
        return type(like)(**items) if fields_of(like) is not None else type(like)(items.values())  # type: ignore[call-arg]
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return dict(items)
    twin = copy.copy(like)
    if isinstance(like, Mapping) and not isinstance(like, dict):  # the copy may share the dict that it wraps
        vars(twin).update({name: copy.copy(own) for name, own in vars(twin).items() if isinstance(own, dict)})
    for key, item in items.items():
        if isinstance(like, Mapping):
            twin[key] = item
        else:
            object.__setattr__(twin, key, item)  # the dataclass may be frozen
    return twin


def rows_of_parts(samples: int, size: int) -> list[slice]:
    """Return parts of `size` samples, and one of the rest."""
    return [slice(start, min(start + size, samples)) for start in range(0, samples, size)]


def rows_of_even_parts(samples: int, count: int) -> list[slice]:
    """Return `count` parts whose sizes differ by at most one. If the samples are too few, the last are empty.

    >>> [rows.stop - rows.start for rows in rows_of_even_parts(10, 4)]
    [3, 3, 2, 2]
    """
    sizes = (samples // count + (index < samples % count) for index in range(count))
    return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def joined(parts: Sequence[Any], sizes: Sequence[int], place: str = "outputs") -> Any:
    """Return the outputs of a batch, from those of its parts, which have had `sizes` samples.

    >>> joined([(torch.ones(2), ["a", "b"]), (torch.zeros(1), ["c"])], [2, 1])
    (tensor([1., 1., 0.]), ['a', 'b', 'c'])
    """
    first = parts[0]
    if len(parts) == 1 or all(part is None for part in parts):
        return first
    if isinstance(first, Tensor):
        if [part.shape for part in parts] == [(size, *first.shape[1:]) for size in sizes]:
            return torch.cat(list(parts))
    elif type(first) is list and list(map(len, parts)) == list(sizes) and not _are_fields(parts, sizes):
        return list(itertools.chain.from_iterable(parts))
    elif (items := _items_of(first)) is not None:
        others = [_items_of(part) or {} for part in parts]
        if all(other.keys() == items.keys() for other in others):
            columns = {key: list(map(itemgetter(key), others)) for key in items}
            return _rebuilt(first, {key: joined(columns[key], sizes, f"{place}[{key!r}]") for key in items})
    raise ValueError(
        f"Batching: micro_batch can't join the parts' predictions, since {place} has no entry of one shape for each "
        "sample. Return only such tensors and lists from forward_batch, or predict without the callback."
    )


def _are_fields(lists: Sequence[list[Any]], sizes: Sequence[int]) -> bool:
    """Return whether lists that are as long as their parts all the same hold tensors of all samples, such as heads."""
    shapes = [[item.shape[:1] if isinstance(item, Tensor) else None for item in items] for items in lists]
    return len(set(sizes)) == 1 and all(shape == (sizes[0],) for own in shapes for shape in own)
