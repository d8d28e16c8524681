"""The spec classes: typed forms of the mappings, which also tell `LightningCLI` their fields."""

import copy
from collections import OrderedDict
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NewType

# In a union with `str` itself, jsonargparse would turn any value that fits nothing else into the whole argument's text.
if TYPE_CHECKING:
    Name = str
else:
    Name = NewType("Name", str)


@dataclass
class SpecBase:
    """The base of the spec classes. A spec means the same as the mapping of its set fields, and is pickled as that."""

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def __reduce__(self) -> tuple[Any, ...]:
        # `torch.load(weights_only=True)` opens an OrderedDict, with or without this package.
        return OrderedDict, (), None, None, iter(self.as_dict().items())

    def __copy__(self) -> "SpecBase":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "SpecBase":
        return replace(self, **copy.deepcopy(self.as_dict(), memo))


@dataclass
class SchedulerSpec(SpecBase):
    """A learning-rate schedule.

    Args:
        name: One of `lx.names("scheduler")`.
        interval: `step` or `epoch`.
        warmup: Updates over which the rate rises: 500, "2 epochs" or "5%".
        total: The schedule's length, warm-up included. The default is the run's.
        monitor: The logged value that `plateau` watches.
        options: Any other argument of the schedule.
    """

    name: str
    interval: str | None = None
    warmup: int | float | Name | None = None
    total: int | float | Name | None = None
    monitor: str | None = None
    options: dict[str, Any] | None = None


@dataclass
class GroupSpec(SpecBase):
    """Settings for some of an optimizer's parameters.

    Args:
        params: Patterns for the group's parameters.
        lr: The learning rate.
        weight_decay: The weight decay.
        momentum: The momentum.
        betas: The decay rates of the moments.
        eps: The term that keeps divisions finite.
        options: Any other setting of a parameter group.
    """

    params: list[str] | Name
    lr: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    betas: list[float] | None = None
    eps: float | None = None
    options: dict[str, Any] | None = None


@dataclass
class OptimizerSpec(SpecBase):
    """An optimizer, with its parameters and schedule.

    Args:
        name: One of `lx.names("optimizer")`.
        lr: The learning rate.
        weight_decay: The weight decay.
        momentum: The momentum.
        betas: The decay rates of the moments.
        eps: The term that keeps divisions finite.
        params: Patterns for what it trains. Without them it takes what no other optimizer does.
        no_decay: True spares parameters under rank 2 from weight decay; or patterns.
        groups: Labelled settings for some of the parameters.
        scheduler: The learning-rate schedule.
        options: Any other argument of the optimizer.
    """

    name: str
    lr: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    betas: list[float] | None = None
    eps: float | None = None
    params: list[str] | Name | None = None
    no_decay: bool | list[str] | Name | None = None
    groups: dict[str, GroupSpec] | None = None
    scheduler: Name | SchedulerSpec | None = None
    options: dict[str, Any] | None = None


@dataclass
class TermSpec(SpecBase):
    """One term of a `sum` loss.

    Args:
        name: One of `lx.names("loss")`.
        scale: A factor on the term.
        options: Any other argument of the loss.
    """

    name: str
    scale: float | None = None
    options: dict[str, Any] | None = None


@dataclass
class LossSpec(SpecBase):
    """A loss.

    Args:
        name: One of `lx.names("loss")`.
        scale: A factor on the loss.
        terms: For `sum`, the labelled losses to add.
        options: Any other argument of the loss.
    """

    name: str
    scale: float | None = None
    terms: dict[str, Name | TermSpec] | None = None
    options: dict[str, Any] | None = None


@dataclass
class MetricSpec(SpecBase):
    """A metric.

    Args:
        name: One of `lx.names("metric")`.
        options: Any argument of the metric.
    """

    name: str
    options: dict[str, Any] | None = None


@dataclass
class InitializerSpec(SpecBase):
    """An initializer.

    Args:
        name: One of `lx.names("initializer")`.
        params: Patterns for the parameters to set.
        bias: The initializer of biases, or `keep`.
        seed: Repeats the draw.
        options: Any other argument of the initializer.
    """

    name: str
    params: list[str] | Name | None = None
    bias: str | None = None
    seed: int | None = None
    options: dict[str, Any] | None = None
