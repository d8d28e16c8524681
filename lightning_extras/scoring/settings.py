"""The losses and metrics that a module has for each of its stages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from lightning_extras._utils.nests import is_sequence
from lightning_extras.config.values import checked_copy, choice
from lightning_extras.losses.plan import LossSettings
from lightning_extras.metrics.settings import MetricSettings

STAGES = ("train", "val", "test")
NO_LOSSES, NO_METRICS = LossSettings(), MetricSettings.read(None, None, None)
Settings = TypeVar("Settings", LossSettings, MetricSettings)


class ScoredModule:
    """A module with losses or metrics. They are not submodules, so they add nothing to the `state_dict`."""

    _lx_losses, _lx_metrics = NO_LOSSES, NO_METRICS  # for training, and for each stage that has none of its own
    _lx_stage_losses: Mapping[str, LossSettings] = {}
    _lx_stage_metrics: Mapping[str, MetricSettings] = {}
    _lx_normalize: str | None = None  # None in a module without losses


def losses_of(module: ScoredModule, stage: str) -> LossSettings:
    """Return what `set_loss` was last given for a stage."""
    return module._lx_stage_losses.get(stage, module._lx_losses)


def metrics_of(module: ScoredModule, stage: str) -> MetricSettings:
    """Return what `set_metrics` was last given for a stage."""
    return module._lx_stage_metrics.get(stage, module._lx_metrics)


def normalization_of(module: object) -> str | None:
    """Return the `normalize` of a module's `set_loss`, or None if it computes no loss."""
    return module._lx_normalize if isinstance(module, ScoredModule) else None


def replace_stages(
    settings_of: Callable[[Any, str], Settings], module: ScoredModule, stages: list[str], new: Settings
) -> tuple[Settings, dict[str, Settings]]:
    """Return the module's settings with `new` in `stages`: those for training, and those of the stages that differ."""
    by_stage = {stage: new if stage in stages else settings_of(module, stage) for stage in STAGES}
    training = by_stage["train"]
    return training, {stage: settings for stage, settings in by_stage.items() if settings is not training}


def read_stages(stages: str | Sequence[str] | None, config_path: str) -> list[str]:
    """Return the user's `stages` as a list.

    >>> read_stages("val", "stages"), read_stages(None, "stages")
    (['val'], ['train', 'val', 'test'])
    """
    if stages is None:
        return list(STAGES)
    listed = checked_copy(stages, config_path) if is_sequence(stages) else [stages]
    if not listed:
        raise ValueError(f"{config_path}: the list is empty. Name some of {list(STAGES)}, or leave it out for all.")
    return [choice(stage, config_path, STAGES) for stage in listed]


def running_stage(module: Any) -> str:
    """Return the stage that the module's Trainer is in. Outside of one, a module in eval mode counts as validating."""
    try:
        trainer = module.trainer
    except (RuntimeError, AttributeError):  # it has no Trainer
        trainer = None
    if getattr(trainer, "testing", False):
        return "test"
    if getattr(trainer, "validating", False) or getattr(trainer, "sanity_checking", False):
        return "val"
    return "train" if getattr(trainer, "training", False) or module.training else "val"
