"""The spec classes: typed forms of the mappings, which also tell `LightningCLI` their fields."""

import copy
from collections import OrderedDict
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NewType

# In a union with `str` itself, jsonargparse would turn any value that fits nothing else into the whole argument's text.
# These types also keep OmegaConf away. Where that is installed, Lightning has it write hparams.yaml, and it fails at a
# union that holds a list. If the first field that it reads has a type that it doesn't know, PyYAML writes the file.
if TYPE_CHECKING:
    Name = str
    Rate = float
else:
    Name = NewType("str", str)  # `--help` shows this name
    Rate = NewType("float", float)


@dataclass
class SpecBase:
    """The base of the spec classes. A spec means the same as the mapping of its set fields, and is pickled as that."""

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {item.name: value for item in fields(self) if (value := getattr(self, item.name)) is not None}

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
        interval: `step` or `epoch`, or for `plateau` also `validation`.
        warmup: Updates over which the rate rises: 500, "2 epochs" or "5%".
        total: The schedule's length, warm-up included. The default is the run's.
        monitor: The logged value that `plateau` watches.
        options: Any other argument of the schedule.

    Example:
        >>> import lightning_extras as lx
        >>> spec = lx.OptimizerSpec("adamw", scheduler=lx.SchedulerSpec("cosine", warmup="5%"))
    """

    name: Name
    interval: str | None = None
    warmup: int | float | Name | None = None
    total: int | float | Name | None = None
    monitor: str | None = None
    options: dict[str, Any] | None = None


@dataclass
class CurveSpec(SpecBase):
    """A schedule for a number other than the rate.

    Args:
        name: `linear`, `cosine`, `polynomial` or `wsd`.
        end: The value at the end.
        start: The value at the first update. The default is each group's own.
        total: The curve's length: 300, "2 epochs" or "10%". The default is the run's.
        options: Any other argument of the curve.
    """

    name: Name
    end: float | None = None
    start: float | None = None
    total: int | float | Name | None = None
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
        ndim: Narrows `params`, or all parameters, to tensors of this rank, or of these.
        exclude: Patterns to take out.
        lr_scale: The group's rate as a multiple of the optimizer's.

    Example:
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> spec = lx.OptimizerSpec("sgd", lr=0.1, groups={"biases": lx.GroupSpec("bias", lr_scale=2)})
        >>> [group["lr"] for group in lx.build_optimizer(nn.Linear(2, 1), spec).param_groups]
        [0.1, 0.2]
    """

    params: list[str] | Name | None = field(default=None, metadata={"omegaconf_ignore": True})
    lr: Rate | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    betas: list[float] | None = None
    eps: float | None = None
    options: dict[str, Any] | None = None
    ndim: int | list[int] | None = None
    exclude: list[str] | Name | None = None
    lr_scale: float | None = None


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
        no_decay: True spares parameters under rank 2 from weight decay, `auto` also the model's choice; or patterns.
        groups: Labelled settings for some of the parameters.
        scheduler: The learning-rate schedule.
        options: Any other argument of the optimizer.
        ndim: Narrows `params`, or all parameters, to tensors of this rank, or of these.
        exclude: Patterns to take out.
        layer_decay: The factor by which the rate shrinks from each layer to the one before.
        layers: The container of those layers, or a list of them. The default is the longest run of like blocks.
        clip_norm: The largest norm of this optimizer's gradients.
        clip_value: The largest size of each number in this optimizer's gradients.
        schedules: Curves for other numbers than the rate, keyed by `weight_decay`, `momentum`, `beta1` and so on.

    Example:
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> optimizer = lx.build_optimizer(nn.Linear(2, 1), lx.OptimizerSpec("adamw", weight_decay=0.1, no_decay=True))
        >>> [group["weight_decay"] for group in optimizer.param_groups]
        [0.1, 0.0]
    """

    name: Name
    lr: float | None = None
    weight_decay: float | None = None
    momentum: float | None = None
    betas: list[float] | None = None
    eps: float | None = None
    params: list[str] | Name | None = None
    no_decay: bool | list[bool | str] | Name | None = None
    groups: dict[str, GroupSpec] | None = None
    scheduler: Name | SchedulerSpec | None = None
    options: dict[str, Any] | None = None
    ndim: int | list[int] | None = None
    exclude: list[str] | Name | None = None
    layer_decay: float | None = None
    layers: list[str] | Name | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    schedules: dict[str, CurveSpec] | None = None


OPTIMIZER_ONLY = ("scheduler", "schedules", "no_decay", "groups", "layer_decay", "layers", "clip_norm", "clip_value")


def not_in_a_group(field: str) -> str:
    """Return the advice for one of those fields, which only an optimizer has, in a group."""
    if field == "no_decay":
        return "A group has none of its own. Write `weight_decay: 0` here, or set it on the optimizer."
    return (
        "A group follows its optimizer's. Set it there or, for one of their own, give these parameters another "
        "optimizer: {head: {name: adamw, params: 'head.*', ...}, rest: ...}."
    )


@dataclass
class TermSpec(SpecBase):
    """One term of a `sum` loss.

    Args:
        name: One of `lx.names("loss")`.
        scale: A factor on the term.
        options: Any other argument of the loss.
    """

    name: Name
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

    Example:
        >>> import lightning_extras as lx
        >>> loss = lx.build_loss(lx.LossSpec("cross_entropy", options={"label_smoothing": 0.1}))
    """

    name: Name
    scale: float | None = None
    terms: dict[str, Name | TermSpec] | None = None
    options: dict[str, Any] | None = None


@dataclass
class MetricSpec(SpecBase):
    """A metric.

    Args:
        name: One of `lx.names("metric")`.
        options: Any argument of the metric.

    Example:
        >>> import lightning_extras as lx
        >>> metric = lx.build_metric(lx.MetricSpec("f1_score", options={"average": "macro"}))
    """

    name: Name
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
        per_gate: Draws each gate of an LSTM or a GRU as a matrix of its own.
        forget_bias: The bias of an LSTM's forget gate.

    Example:
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> layer = lx.initialize(nn.Linear(2, 1), lx.InitializerSpec("he_normal", bias="keep", seed=0))
    """

    name: Name
    params: list[str] | Name | None = None
    bias: str | None = None
    seed: int | None = None
    options: dict[str, Any] | None = None
    per_gate: bool | None = None
    forget_bias: float | None = None


# An activation has no class of its own, and a metric's fields.
SPEC_CLASSES: dict[str, type[SpecBase]] = {
    "optimizer": OptimizerSpec,
    "scheduler": SchedulerSpec,
    "loss": LossSpec,
    "metric": MetricSpec,
    "initializer": InitializerSpec,
    "activation": MetricSpec,
}
