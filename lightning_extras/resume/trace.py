"""Note what a run does at each batch, and find the first place where two runs differ."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras.config.descriptions import describe_all, digest
from lightning_extras.config.nests import map_leaves
from lightning_extras.resume.flags import layer_flags

Values = dict[str, Any]  # by the words that a message calls them, in the order in which one causes the next


class _Digest(str):
    """Stands for values that are too many to show."""


def _digest(tensor: Tensor) -> _Digest:
    local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return _Digest(f"{local.dtype} {digest(local.to_dense())[:16]}")


def _describe_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _digest(leaf)
    if dataclasses.is_dataclass(leaf):
        return [map_leaves(_describe_leaf, getattr(leaf, field.name)) for field in dataclasses.fields(leaf)]
    return map_leaves(_describe_leaf, list(leaf)) if isinstance(leaf, tuple) else describe_all({"": leaf})


def _digest_batch(batch: Any) -> _Digest:
    return _Digest(hash(repr(map_leaves(_describe_leaf, batch))))


def _group_values(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for index, group in enumerate(groups):
        for key in ("lr", "weight_decay", "momentum", "betas"):
            for value in describe_all({key: group.get(key)}).values():
                yield f"the {'rate (lr)' if key == 'lr' else key} of group {group.get('name', index)!r}", value


def _tensors(trainer: Trainer) -> Values:
    module = trainer.lightning_module
    # DDP overwrites the other ranks' buffers with rank 0's, which alone are saved.
    buffers = module.named_buffers() if trainer.is_global_zero else ()
    values = {f"the buffer {name!r}": _digest(buffer) for name, buffer in buffers}
    return values | {f"the weight {name!r}": _digest(param) for name, param in module.named_parameters()}


class Trace:
    """The values of a run at each batch, and at its end.

    Attributes:
        batches: The steps done before each batch, by its epoch and its index.
        steps: The steps of the whole run.
        values: The values before and after each batch, with the words for its place in the run.
        final: The values at the run's end.
    """

    def __init__(self) -> None:
        self.batches: dict[tuple[int, int], int] = {}
        self.steps = 0
        self.values: list[tuple[str, Values]] = []
        self.final: Values = {}
        self._place = ""

    def before_batch(self, trainer: Trainer, batch: Any, index: int) -> None:
        """Note what goes into a step."""
        epoch, step = trainer.current_epoch, trainer.global_step
        self.batches[epoch, index] = step
        values: Values = {"the position (epoch, batch)": (epoch, index), "the batch": _digest_batch(batch)}
        values |= dict(_group_values(trainer))
        for (path, name), value in layer_flags(trainer.lightning_module).items():
            values[f"the flag {f'{path}.{name}'.lstrip('.')!r}"] = value
        self._place = f"at step {step + 1} (epoch {epoch}, batch {index})"
        self.values.append((self._place, values | _tensors(trainer)))

    def after_batch(self, trainer: Trainer) -> None:
        """Note what has come out of the step."""
        self.values.append((self._place, _tensors(trainer)))

    def after_fit(self, trainer: Trainer) -> None:
        """Note the final state. That of a rerun replaces that of the finished run."""
        self.steps = trainer.global_step
        self.final = {"the number of steps": self.steps} | _tensors(trainer)

    def first_difference(self, expected: "Trace") -> tuple[int, str] | None:
        """Return the first difference from another run: its index in `values`, and in words."""
        pairs = [
            (place, mine, theirs) for (_, mine), (place, theirs) in zip(self.values, expected.values, strict=False)
        ]
        pairs.append(("at its end", self.final, expected.final))
        for count, (place, actual, wanted) in enumerate(pairs):
            for name in wanted | actual:
                if (value := actual.get(name)) != (other := wanted.get(name)):
                    is_digest = isinstance(value, _Digest) and isinstance(other, _Digest)
                    return count, f"{place}: {name} " + (
                        "has other values" if is_digest else f"is {value}, not {other}"
                    )
        return None
