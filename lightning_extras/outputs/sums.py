"""Running sums, kept on the device in its widest float type and added up over ranks at the end."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.devices import widest_float
from lightning_extras._utils.ranks import gather

Count = Tensor | float
Sums = tuple[Tensor, Count]  # a batch's numerator and denominator
Pair = tuple[Tensor, Tensor]  # a running numerator and denominator


def accumulate(pair: Pair | None, total: Tensor, count: Count) -> Pair:
    """Return `pair` plus `(total, count)`. It isn't changed in place, since it may have been made in inference mode."""
    if pair is None or pair[0].dtype is not torch.float64 or pair[0].device != total.device:
        dtype = widest_float(total.device)
        pair = pair or (total.new_zeros(()), total.new_zeros(()))
        pair = pair[0].to(total.device, dtype), pair[1].to(total.device, dtype)
    return pair[0] + total, pair[1] + count


def as_number(value: Count) -> float:
    """Return a number, or the one in a tensor on the CPU. `tolist` reads it directly; `item` calls an operator."""
    return cast(float, value.tolist()) if isinstance(value, Tensor) else value


def on_host_if_there(number: Count) -> Count:
    """Return a number in a tensor on the CPU as Python's, which computes far faster. One on a device stays there."""
    return as_number(number) if isinstance(number, Tensor) and number.is_cpu else number


def merge_sums(ranks: Iterable[Mapping[Any, Pair]]) -> dict[Any, Pair]:
    """Add up sums by name. A rank may lack a name."""
    merged: dict[Any, Pair] = {}
    for pairs in ranks:
        for name, pair in pairs.items():
            merged[name] = accumulate(merged.get(name), *pair)
    return merged


def to_result_dtype(value: Tensor) -> Tensor:
    """Return a result in torch's default float type, or in float32 if that is narrower."""
    return value.to(torch.promote_types(torch.get_default_dtype(), torch.float32))


class Means(Pickled):
    """Running means by name, each kept as a numerator and a denominator."""

    def __init__(self, state: Mapping[Any, Pair] | None = None) -> None:
        self._pairs = dict(state or {})
        self._numbers: dict[Any, tuple[float, float]] = {}  # sums on the CPU, which Python adds alike and far faster

    @property
    def pairs(self) -> dict[Any, Pair]:
        """The sums as tensors."""
        for name, numbers in self._numbers.items():
            total, count = (torch.tensor(number, dtype=torch.float64, device="cpu") for number in numbers)
            self._pairs[name] = total, count
        self._numbers = {}
        return self._pairs

    def add(self, name: Hashable, total: Tensor, count: Count) -> None:
        if name not in self._pairs or not total.is_cpu or total.ndim:
            self.pairs[name] = accumulate(self.pairs.get(name), total.detach(), count)
            return
        old_total, old_count = self._numbers.get(name) or map(as_number, self._pairs[name])
        self._numbers[name] = old_total + as_number(total), old_count + as_number(count)

    def add_mean(self, name: Hashable, mean: Tensor, count: Count) -> None:
        """Add `mean * count`."""
        if name not in self._numbers or not mean.is_cpu:
            self.add(name, mean.detach().to(widest_float(mean.device)) * count, count)
            return
        (old_total, old_count), count = self._numbers[name], as_number(count)
        self._numbers[name] = old_total + as_number(mean) * count, old_count + count

    def mark(self) -> Callable[[], None]:
        """Return a function that takes back all that is added from now on."""
        pairs, numbers = dict(self._pairs), dict(self._numbers)

        def undo() -> None:
            self._pairs, self._numbers = dict(pairs), dict(numbers)

        return undo

    def compute(self) -> dict[str, Tensor]:
        """Return the means over all ranks. One whose key is `(name, part)` is added to that of `name`."""
        pairs = merge_sums(gather(self.state_dict()))
        means = {name: total / count for name, (total, count) in pairs.items() if isinstance(name, str)}
        for key, (total, count) in pairs.items():
            if isinstance(key, tuple) and count != 0:
                means[key[0]] = means[key[0]] + total / count
        return {name: to_result_dtype(mean) for name, mean in means.items()}

    def state_dict(self) -> dict[Any, Pair]:
        """Return the sums on the CPU, in the form that the constructor takes."""
        return {name: (total.cpu(), count.cpu()) for name, (total, count) in self.pairs.items()}
