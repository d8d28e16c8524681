"""The matrix products of a linear head, for a chunk of rows at a time. Use them without autocast or a gradient."""

import torch
from torch import Tensor

from lightning_extras._compat.torch_internals import cpu_multiplies_bfloat16

# In weights. A slice of the head that is converted to another type stays in a CPU's cache.
_TILE = {"cpu": 1 << 18, "other": 1 << 26}


class LinearHead:
    """Multiplies in `dtype`, as autocast would, and adds up gradients in float32 at least.

    A CPU converts the weights a slice of the classes at a time, which spares a copy of them. Without instructions for
    16 bits, torch's products are up to 100 times as slow, so the same rounded values are multiplied in float32.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, most_rows: int) -> None:
        self._weight, self._bias = weight if weight.is_cpu else weight.to(dtype), bias
        self._buffer = weight.new_empty(most_rows, len(weight), dtype=dtype)
        is_native = dtype.itemsize > 2 or not weight.is_cpu or (dtype is torch.bfloat16 and cpu_multiplies_bfloat16())
        self._product_dtype = dtype if is_native else torch.float32
        self._converts = not is_native or self._weight.dtype is not dtype
        size = max(1, _TILE["cpu" if weight.is_cpu else "other"] // weight.shape[1])
        self._tiles = [slice(start, start + size) for start in range(0, len(weight), size)]

    def _operand(self, values: Tensor) -> Tensor:
        return values.to(self._buffer.dtype).to(self._product_dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits, in a buffer that the next call writes over."""
        hidden, out = self._operand(hidden), self._buffer[: len(hidden)]
        if self._converts:
            for tile in self._tiles:
                bias = None if self._bias is None else self._operand(self._bias[tile])
                out[:, tile] = torch.nn.functional.linear(hidden, self._operand(self._weight[tile]), bias)
            return out
        if self._bias is None:
            return torch.mm(hidden, self._weight.T, out=out)
        return torch.addmm(self._operand(self._bias), hidden, self._weight.T, out=out)

    def hidden_gradient(self, gradient: Tensor) -> Tensor:
        """Return the gradient of the hidden values, given that of their logits."""
        if not self._converts:
            return gradient @ self._weight
        total = gradient.new_zeros(len(gradient), self._weight.shape[1], dtype=torch.float32)
        for tile in self._tiles:
            total.add_(self._operand(gradient[:, tile]) @ self._operand(self._weight[tile]))
        return total

    def add_weight_gradient(self, total: Tensor, gradient: Tensor, hidden: Tensor) -> None:
        """Add to `total`. A product in 16 bits is added in slices, so that it needs no second matrix of that size."""
        hidden = self._operand(hidden)
        if total.dtype is gradient.dtype:
            total.addmm_(gradient.T, hidden)
            return
        for tile in self._tiles:
            total[tile].add_(self._operand(gradient[:, tile]).T @ hidden)
