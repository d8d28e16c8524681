"""Take back what batches have left behind, for a batch that is tried again or an update that is dropped."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_extras._compat.metric_states import mark_metric
from lightning_extras._compat.numpy_state import NumpyState
from lightning_extras._utils import random_state

Undo = Callable[[], None]


class KeepsSums:
    """The base of a callback that adds up something of each step, from which a failed attempt must be taken out."""

    def _lx_mark(self) -> Undo:
        """Return a function that takes back all that is added from now on."""
        raise NotImplementedError


def mark_callbacks(callbacks: Iterable[object]) -> list[Undo]:
    """Return what takes back the sums of each such callback."""
    return [callback._lx_mark() for callback in callbacks if isinstance(callback, KeepsSums)]  # noqa: SLF001


class Rollback:
    """Knows what a module's batches change besides the gradients: its running statistics and its metric objects."""

    def __init__(self, module: LightningModule) -> None:
        self._module, self._numpy_state = module, NumpyState()
        self._metrics = [layer for layer in module.modules() if isinstance(layer, Metric)]
        self._statistics = [
            (layer, name)
            for layer in module.modules()
            for name, _ in layer.named_buffers(recurse=False)
            if name.startswith("running_") or name == "num_batches_tracked" or name.endswith(("_u", "_v"))
        ]

    def mark(self, sums: Iterable[Undo], tensors: Iterable[Tensor] = ()) -> "Mark":
        """Note how things stand. `sums` take back further sums, and `tensors` are others that a step may write into."""
        device = self._module.device
        generators = random_state.capture(device, torch_only=True), random.getstate(), self._numpy_state()
        return Mark([*sums, *map(mark_metric, self._metrics)], self._statistics, tensors, generators, device)


class Mark:
    """A point to go back to, as often as needed."""

    def __init__(
        self,
        sums: list[Undo],
        buffers: list[tuple[nn.Module, str]],
        tensors: Iterable[Tensor],
        generators: tuple[Any, ...],
        device: torch.device,
    ) -> None:
        self._sums, self._random, self._device = sums, generators, device
        self._buffers = {place: buffer for place in buffers if (buffer := getattr(*place, None)) is not None}
        kept = (tensor for tensor in (*self._buffers.values(), *tensors) if not nn.parameter.is_lazy(tensor))
        self._copies = [(tensor, tensor.detach().clone()) for tensor in kept]

    def restore(self) -> None:
        """Take back everything."""
        self.restore_sums()
        self.restore_tensors()
        self.restore_random_state()

    def restore_sums(self) -> None:
        """Take the later batches out of all that is logged for the epoch."""
        for undo in self._sums:
            undo()

    @torch.no_grad()
    def restore_tensors(self) -> None:
        """Give the norm layers' statistics and the other tensors their values back."""
        for (layer, name), buffer in self._buffers.items():
            setattr(layer, name, buffer)  # a layer may have assigned a new one
        for tensor, values in self._copies:
            if _may_have_changed(tensor, values):
                tensor.copy_(values)

    def restore_random_state(self) -> None:
        """Have the global generators draw the same numbers again."""
        of_torch, of_python, of_numpy = self._random
        random_state.restore(of_torch, self._device)
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _may_have_changed(tensor: Tensor, values: Tensor) -> bool:
    """A batch may be expanded, or lie in a file that is mapped only for reading. Neither can be written into."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return True
    if tensor.is_cpu:
        return not ((tensor == values) | ((tensor != tensor) & (values != values))).all()
    return 0 not in tensor.stride()
