"""Find the NaN and the infinities in a checkpoint's tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras._utils.ranks import gather_from
from lightning_extras.checkpoints.background import forks_allowed

# Where a checkpoint has the module's weights. The second is `WeightAveraging`'s, whose `state_dict` is the average.
WEIGHTS = ("state_dict", "current_model_state")
_CHECKED_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128}


def named_tensors(nest: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in a nest, with its dotted path."""
    if isinstance(nest, Tensor):
        yield path, nest
    elif isinstance(nest, Mapping | list | tuple):
        for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from named_tensors(item, f"{path}.{key}")


def is_built(value: Any) -> bool:
    """Return whether this is a tensor with values."""
    if hasattr(value, "local_shards"):  # FSDP's kind of shard, which can't count its values
        return True
    return isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value) and value.numel() > 0


def kinds_in(value: Any) -> set[str]:
    """Return which of "nan", "inf" and "-inf" a tensor holds. A finite one is read once, without a copy.

    >>> kinds_in(torch.tensor([0, -torch.inf])), kinds_in(torch.ones(2))
    ({'-inf'}, set())
    """
    if hasattr(value, "local_shards"):  # FSDP's kind of shard
        return {kind for shard in value.local_shards() for kind in kinds_in(shard.tensor)}
    if hasattr(value, "__tensor_flatten__"):  # made of others, as a DTensor and torchao's quantized weights are
        return {kind for name in value.__tensor_flatten__()[0] for kind in kinds_in(getattr(value, name))}
    if not is_built(value) or value.is_meta or value.is_nested or value.dtype not in _CHECKED_TYPES:
        return set()
    try:
        return _read_kinds(value.detach())
    except NotImplementedError:  # a subclass of Tensor may offer only a few operators
        return set()


def _read_kinds(tensor: Tensor) -> set[str]:
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    with forks_allowed():
        if tensor.sum().isfinite():
            return set()
    tests = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
    return {kind for kind, test in tests.items() if test(tensor).any()}  # none, if only the sum has overflowed


NonFinite = dict[str, list[str]]  # which of "nan", "inf" and "-inf" a weight holds, by its name


class FiniteCheck:
    """Compares a checkpoint with the module as it is now. Every rank must create it.

    These are expected: a kind of value that the same weight holds now, `-inf` in a buffer (a mask may be filled at the
    first batch), and infinities in a weight that is added later (a quantization observer starts with them).

    Attributes:
        expected: The non-finite values that are no sign of divergence, by the name of their weight.
    """

    def __init__(self, trainer: Trainer, expected: NonFinite) -> None:
        weights = trainer.strategy.lightning_module_state_dict()
        own: dict[str, Any] = {name: kinds for name, value in weights.items() if (kinds := kinds_in(value))}
        self._names = {name for name, value in weights.items() if is_built(value)}
        self._buffers = {name for name, _ in trainer.lightning_module.named_buffers(remove_duplicate=False)}
        self.expected: NonFinite = {}
        self.allow(expected)
        for found in gather_from(trainer, own):
            self.allow(found)

    def allow(self, found: Mapping[str, Any]) -> None:
        """Add these values to the expected ones."""
        for name, kinds in found.items():
            self.expected[name] = sorted({*self.expected.get(name, ()), *kinds})

    def faults(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """Describe each tensor of a checkpoint that has turned non-finite. Of shards, it reads this rank's."""
        found = []
        for key in WEIGHTS:
            for name, value in checkpoint.get(key, {}).items():
                if kinds := kinds_in(value) - self._allowed(name):
                    found.append(f"{name} holds {max(kinds)}")
        for path, value in named_tensors(checkpoint.get("optimizer_states", []), "optimizer_states"):
            if kinds := kinds_in(value):
                found.append(f"{path} holds {max(kinds)}")
        return found

    def _allowed(self, name: str) -> set[str]:
        allowed = set(self.expected.get(name, ()))
        if name not in self._names:
            allowed |= {"inf", "-inf"}
        if name in self._buffers:
            allowed.add("-inf")
        return allowed
