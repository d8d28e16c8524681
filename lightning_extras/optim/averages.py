"""A moving average of a module's weights, kept beside the module by the keys of its `state_dict`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


class MovingAverage:
    """Averages a module's trained parameters, and its saved buffers of floats, in float32 at least.

    Anything else is left as the module has it. A frozen parameter takes no memory here until it is unfrozen.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._averages: dict[str, Tensor] = {}  # tied weights are under their first key
        self._frozen: list[Tensor] = []
        # While the module holds the averages: each weight's own values, and the average that took their place.
        self._stash: dict[Tensor, tuple[Tensor, Tensor]] = {}

    def _weights(self) -> dict[str, tuple[Tensor, list[str]]]:
        """Return each weight that can be averaged, with all of its keys. A step may have replaced a buffer."""
        buffers = set(map(id, self._module.buffers()))
        found: dict[int, tuple[Tensor, list[str]]] = {}
        for key, value in self._module.state_dict(keep_vars=True).items():
            if (isinstance(value, nn.Parameter) or id(value) in buffers) and _has_floats(value):
                found.setdefault(id(value), (value, []))[1].append(key)
        return {keys[0]: (weight, keys) for weight, keys in found.values()}

    def _pairs(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each average with its weight. One that is new, or has a new shape, begins as the weight is now."""
        pairs, self._frozen = {}, []
        for key, (weight, _) in self._weights().items():
            average, dtype = self._averages.get(key), torch.promote_types(weight.dtype, torch.float32)
            if average is not None and average.shape == weight.shape:
                pairs[key] = average.to(weight.device, dtype), weight
            elif _is_frozen(weight):
                self._frozen.append(weight)
            else:
                pairs[key] = weight.detach().to(dtype, copy=True), weight
        self._averages = {key: average for key, (average, _) in pairs.items()}
        return pairs

    def add_new_weights(self) -> None:
        """Begin an average for each weight that has none."""
        self._pairs()

    def add_unfrozen(self) -> None:
        """Begin an average for each parameter that has been unfrozen. Call it before that parameter's first update."""
        if any(param.requires_grad for param in self._frozen):
            self._pairs()

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """Set each average to `decay * average + (1 - decay) * weight`."""
        averages, params = [], []
        for average, weight in self._pairs().values():
            if not isinstance(weight, nn.Parameter):  # a mask or an observer holds infinities, whose mean is NaN
                torch.where(average.lerp_(weight.to(average), 1 - decay).isnan(), weight, average, out=average)
            elif weight.dtype is not average.dtype:
                average.lerp_(weight.to(average), 1 - decay)
            else:
                averages.append(average)
                params.append(weight)
        if averages:
            get_ema_multi_avg_fn(decay)(averages, params, 0)

    def share_buffers(self, broadcast: Callable[[Any], Any]) -> None:
        """Give all ranks the averages that rank 0 has of its buffers, which are those that checkpoints hold."""
        own = {key: average for key, (average, weight) in self._pairs().items() if not isinstance(weight, nn.Parameter)}
        self._averages |= broadcast({key: average.cpu() for key, average in own.items()})

    @torch.no_grad()
    def put_in_module(self, *, for_good: bool = False) -> None:
        """Give the module the averages. Unless that is `for_good`, `take_out_of_module` brings its own values back."""
        for average, weight in self._pairs().values():
            if not for_good:
                self._stash[weight] = weight.clone(), average
            weight.copy_(average)

    @torch.no_grad()
    def take_out_of_module(self) -> None:
        """Undo `put_in_module`, if that is in force."""
        for weight in self._stash:
            weight.copy_(self._own_values(weight))
        self._stash = {}

    @torch.no_grad()
    def _own_values(self, weight: Tensor) -> Tensor:
        """Return what a weight had before `put_in_module`, with anything that a hook has written into it since."""
        own, average = self._stash[weight]
        if own.shape != weight.shape or not own.numel():
            return weight.detach()
        change = (weight - average.to(weight)).abs()
        if isinstance(weight, nn.Parameter):  # merging an adapter and taking it out again leaves rounding errors
            change -= 2 * torch.finfo(weight.dtype).eps * average.abs().max().to(change)
        return torch.where(change > 0, weight, own.to(weight))

    def averaged(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the module's `state_dict` with the averages in it."""
        return self._replaced(state, self._averages)

    def live(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Return the module's `state_dict` with the values that it trains, even while it holds the averages."""
        weights = self._weights() if self._stash else {}
        own = {key: self._own_values(weight) for key, (weight, _) in weights.items() if weight in self._stash}
        return self._replaced(state, own)

    def _replaced(self, state: Any, values: Mapping[str, Tensor]) -> dict[str, Any]:
        replaced: dict[str, Any] = state.copy()
        if hasattr(state, "__dict__"):  # the versions of the layers
            vars(replaced).update(vars(state))
        for first, (_, keys) in self._weights().items():
            replaced.update({key: values[first] for key in keys if key in state and first in values})
        return replaced

    def load(self, averaged: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        """Go on from the results of `averaged` and `live`."""
        self._averages = {}
        for key, (weight, _) in self._weights().items():
            if key in averaged and not (_is_frozen(weight) and averaged[key].equal(live[key].to(averaged[key]))):
                self._averages[key] = averaged[key].detach().clone()


def _has_floats(weight: Tensor) -> bool:
    is_dense = weight.layout is torch.strided and not nn.parameter.is_lazy(weight)
    return is_dense and (weight.is_floating_point() or weight.is_complex())


def _is_frozen(weight: Tensor) -> bool:
    return isinstance(weight, nn.Parameter) and not weight.requires_grad
