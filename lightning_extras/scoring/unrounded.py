"""Give targets and sample weights back the digits that `bf16-true` and `16-true` take from the whole batch."""

import copy
from typing import Any

import torch
from torch import Tensor

from lightning_extras._utils.nests import copy_nest
from lightning_extras.outputs.structure import OutputBatch, fields_of, flatten

_NARROW = (torch.float16, torch.bfloat16)


class Unrounded:
    """Pairs the tensors of a step's batch with those that the loader gave."""

    def __init__(self, loaded: Any, batch: Any) -> None:
        before: list[Any] = []
        after: list[Any] = []
        is_same_form = flatten(loaded, before) == flatten(batch, after)  # a hook may have rebuilt it
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for index, rounded in enumerate(after):
            if _is_dense(rounded) and rounded.dtype in _NARROW:
                sources = [one for one in (before[index : index + 1] if is_same_form else before) if _is_dense(one)]
                sources = [one for one in sources if one.is_floating_point() and one.shape == rounded.shape]
                if len(sources) == 1 and sources[0].dtype not in _NARROW:
                    self._pairs.append((rounded, sources[0]))
        self._restored: dict[int, tuple[Tensor, Tensor]] = {}  # so that the losses and the metrics get one object

    def restore_targets(self, batch: OutputBatch) -> OutputBatch:
        """Return the batch with full precision for its targets and sample weights."""
        return batch._replace(targets=self.restore(batch.targets), weight=self.restore(batch.weight))

    def restore(self, nest: Any) -> Any:
        """Return the nest with full precision for each tensor of the batch, and for each view of one."""
        if not isinstance(nest, Tensor | dict) and (fields := fields_of(nest)) is not None:
            restored = {name: self.restore(item) for name, item in fields.items()}
            if isinstance(nest, tuple):
                return type(nest)(**restored)
            nest = copy.copy(nest)
            for name, item in restored.items():
                object.__setattr__(nest, name, item)  # the dataclass may be frozen
            return nest
        if not isinstance(nest, Tensor):
            return copy_nest(self.restore, nest) if type(nest) in (list, tuple) or isinstance(nest, dict) else nest
        if nest.dtype not in _NARROW or nest.requires_grad or not _is_dense(nest):
            return nest
        if id(nest) not in self._restored:
            self._restored[id(nest)] = nest, self._restore(nest)
        return self._restored[id(nest)][1]

    def _restore(self, tensor: Tensor) -> Tensor:
        for rounded, source in self._pairs:
            if rounded is tensor or _is_view_of(rounded, tensor):
                exact = torch.empty_like(rounded, dtype=torch.float32)
                exact.copy_(source.float().to(rounded.device, non_blocking=True))
                if rounded is not tensor:
                    offset = tensor.storage_offset() - rounded.storage_offset()
                    exact = exact.as_strided(tensor.shape, tensor.stride(), offset)
                return exact.where(exact.to(tensor.dtype) == tensor, tensor)  # the step may have written other values
        return tensor


def is_narrow(tensor: Tensor) -> bool:
    """Return whether a tensor has floats of 16 bits."""
    return tensor.dtype in _NARROW


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested


def _is_view_of(whole: Tensor, view: Tensor) -> bool:
    storage = whole.untyped_storage()
    return storage is view.untyped_storage() and storage.nbytes() == whole.nbytes
