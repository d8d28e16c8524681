"""Tell a spike of the loss or of the gradient's norm from ordinary noise, by the updates that came before it.

OLMo-core and Levanter use the same rule.
"""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import norms_of, unscales_in_step
from lightning_extras._utils.ranks import is_sharded, local_shard
from lightning_extras.monitoring.gradients import loss_scale
from lightning_extras.optim.inspection import parameters_of
from lightning_extras.outputs.sums import as_number

_ROUNDING = 1e-5  # of the mean: the least deviation, so that the last digits of a steady value are no spike
_NEGLIGIBLE = 1e-3  # of the usual norm of all gradients: a parameter's that stays below this has not grown


class Reading(NamedTuple):
    """One update, over all ranks. `loss` is None if no backward pass has run since the update before it.

    `samples` is 0 if they were not counted.
    """

    loss: float | None
    norms: dict[str, float]  # of the gradients, by parameter
    samples: float

    @property
    def norm(self) -> float:
        """The norm of all gradients together."""
        return math.hypot(*self.norms.values())

    @property
    def is_finite(self) -> bool:
        return math.isfinite((self.loss or 0.0) + self.norm)

    def without_overflows(self) -> "Reading":
        """Return the same with NaN in place of infinity, which is above no limit."""
        norms = {name: norm if math.isfinite(norm) else math.nan for name, norm in self.norms.items()}
        return Reading(math.nan if self.loss == math.inf else self.loss, norms, self.samples)


@torch.no_grad()
def read_update(
    trainer: Trainer, optimizer: Optimizer, names: Mapping[Tensor, str], losses: Sequence[Tensor], samples: int
) -> Reading:
    """Measure the coming update, with one collective and one wait for the device. All ranks get the very same numbers.

    `losses` are those of its backward passes, which Lightning has divided for the accumulation, and a scaler scaled.
    """
    device, ranks, scale = trainer.strategy.root_device, trainer.world_size, loss_scale(trainer) or 1.0
    params = [param for param in dict.fromkeys(parameters_of(optimizer)) if ranks > 1 or param.grad is not None]
    number = functools.partial(torch.full, (), dtype=torch.float32, device=device)
    squares = _squares([number(0) if param.grad is None else local_shard(param.grad) for param in params])
    passes, loss = len(losses), sum(losses[1:], losses[0]) if losses else number(0)
    if ranks == 1 and device.type == "cpu":
        total, *found = map(as_number, (loss, *squares))
    else:
        row = torch.stack([one.to(device) for one in (loss, number(passes), number(samples), *squares)])
        if ranks > 1:
            torch.distributed.all_reduce(row)
        total, passes, samples, *found = row.tolist()
        found = [square / _copies(param, ranks) for param, square in zip(params, found, strict=True)]
    divisor = scale if unscales_in_step(optimizer) else 1.0
    norms = {
        names.get(param) or f"parameter {index}": math.sqrt(square) / divisor
        for index, (param, square) in enumerate(zip(params, found, strict=True))
    }
    return Reading(total / passes * trainer.accumulate_grad_batches / scale if passes else None, norms, samples)


def _squares(gradients: list[Tensor]) -> Sequence[Tensor]:
    """Return the square of each one's norm. On the CPU, a product is the fastest way there."""
    if all(one.is_cpu and one.dtype is torch.float32 and not one.is_sparse for one in gradients):
        return [flat.dot(flat) for flat in map(Tensor.ravel, gradients)]
    dtype = torch.float64 if any(one.dtype is torch.float64 for one in gradients) else torch.float32
    return torch.stack([norm.to(gradients[0].device) for norm in norms_of(gradients, dtype)]).square().unbind()


def _copies(param: Any, ranks: int) -> int:
    """Return how many ranks hold each value of a parameter's gradient."""
    places = enumerate(param.placements) if is_sharded(param) else ()
    return ranks // math.prod(param.device_mesh.size(axis) for axis, place in places if not place.is_replicate())


@dataclass
class SpikeWindow:
    """The latest updates that one optimizer has kept. Its fields are its saved state.

    >>> window = SpikeWindow()
    >>> for loss in (1.0, 1.2, 0.8, 1.0):
    ...     window.add(Reading(loss, {"weight": 2.0}, 8), length=8)
    >>> [window.judge(Reading(loss, {"weight": 2.0}, 8), sigma=6, length=8) is None for loss in (1.9, 2.0)]
    [True, False]
    """

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    usual_norms: dict[str, float] = field(default_factory=dict)  # a running mean for each parameter
    skips: int = 0  # the spikes that have followed them

    def judge(self, reading: Reading, *, sigma: float, length: int, noise: float = 1.0) -> str | None:
        """Describe the spike, or return None if the update is ordinary. It may be `noise` times as noisy as those."""
        for title, value, values in (("loss", reading.loss, self.losses), ("gradient norm", reading.norm, self.norms)):
            if value is None or 2 * len(values) < length:
                continue
            mean = math.fsum(values) / len(values)
            deviation = max(math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1), _ROUNDING * abs(mean))
            # Noise spreads a loss, but it adds to a norm.
            if value > (mean if values is self.losses else noise * mean) + noise * sigma * deviation:
                return (
                    f"the {title} is {value:.4g}, where the last {len(values)} updates had {mean:.4g} +- "
                    f"{deviation:.2g}. The gradient of {self._most_grown(reading)!r} grew most."
                )
        return None

    def _most_grown(self, reading: Reading) -> str:
        least = _NEGLIGIBLE * math.hypot(*self.usual_norms.values()) or 1.0
        growth = {name: norm / max(self.usual_norms.get(name, 0.0), least) for name, norm in reading.norms.items()}
        return max(growth, key=lambda name: math.inf if math.isnan(growth[name]) else growth[name], default="")

    def add(self, reading: Reading, *, length: int) -> None:
        """Note an update that was kept."""
        self.losses = self.losses if reading.loss is None else [*self.losses, reading.loss][-length:]
        self.norms = [*self.norms, reading.norm][-length:]
        for name, value in reading.norms.items():
            usual = self.usual_norms.get(name, value)
            self.usual_norms[name] = usual + (value - usual) / len(self.norms)


class Spike(NamedTuple):
    """A spike, and the `skips` in a row that dropping it makes. With 0 it is kept, and its level is the new normal."""

    description: str
    skips: int


class SpikeCheck:
    """Judges each update by its own optimizer's window. `saved` is an earlier `state_dict`."""

    def __init__(self, sigma: float, length: int, max_skips: int, saved: Mapping[str, Any]) -> None:
        self._sigma, self._length, self._max_skips = sigma, length, max_skips
        self._windows = {key: SpikeWindow(**copy.deepcopy(state)) for key, state in saved.get("windows", {}).items()}
        self._samples: float = saved.get("samples", 0)  # in a full update

    def state_dict(self) -> dict[str, Any]:
        """Return the windows as builtins."""
        return {"samples": self._samples, "windows": {key: asdict(window) for key, window in self._windows.items()}}

    def check(self, key: str, reading: Reading, *, ends_epoch: bool) -> Spike | None:
        """Return None for an ordinary update of the optimizer that `key` stands for."""
        window = self._windows.setdefault(key, SpikeWindow())
        # An epoch's last update may have few samples. It is noisier for that, and says little about the others.
        self._samples = max(self._samples, reading.samples)
        is_short = ends_epoch and 0 < reading.samples < self._samples
        noise = math.sqrt(self._samples / reading.samples) if is_short else 1.0
        spike = window.judge(reading, sigma=self._sigma, length=self._length, noise=noise)
        if spike is not None and (window.skips < self._max_skips or not reading.is_finite):
            window.skips += 1
            return Spike(spike, window.skips)
        window = self._windows[key] = window if spike is None else SpikeWindow()
        window.skips = 0
        if reading.is_finite and not is_short:
            window.add(reading, length=self._length)
        return None if spike is None else Spike(spike, 0)
