"""Describe a run's losses, metrics and hyperparameters, so that a resume notices a change."""

from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torchmetrics import Metric

from lightning_extras.config import descriptions, registry
from lightning_extras.config.descriptions import Changes, describe_all
from lightning_extras.config.specs import is_labelled, merge_options
from lightning_extras.config.values import read_numbers

Recipe = dict[str, Any]

_TUNED = ("hparams.lr", "hparams.learning_rate", "data.lr", "data.learning_rate")


def objectives_of(trainer: Trainer) -> list[Any]:
    """Return the settings that the modules hold now. Each call of `set_loss` or `set_metrics` makes new ones."""
    modules = trainer.lightning_module.modules()
    return [vars(module)[key] for module in modules for key in ("_lx_losses", "_lx_metrics") if key in vars(module)]


def describe_objectives(trainer: Trainer) -> Recipe:
    """Describe what `set_loss` and `set_metrics` were last given."""
    settings: dict[str, Any] = {}
    for path, module in trainer.lightning_module.named_modules():
        prefix = f"{path}." if path else ""
        if (losses := vars(module).get("_lx_losses")) is not None:
            settings[f"{prefix}loss"] = _in_one_spelling(losses.config)
            settings[f"{prefix}loss weights"] = read_numbers(losses.weights)
        if (metrics := vars(module).get("_lx_metrics")) is not None:
            settings |= {f"{prefix}{key}": _in_one_spelling(one) for key, one in metrics.configs.items()}
            settings |= {f"{prefix}metrics' {key}": value for key, value in metrics.format_options.items()}
    return _without_none(describe_all(settings))


def describe_recipe(trainer: Trainer) -> Recipe:
    """Describe the objectives, the losses and metrics among the module's layers, and the saved hyperparameters."""
    module, data = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    settings: dict[str, Any] = {path: layer for path, layer in module.named_modules() if _is_objective(layer)}
    for label, owner in (("hparams", module), ("data", data)):
        hparams = getattr(owner, "hparams", {})
        settings[label] = {key: value for key, value in hparams.items() if not str(key).startswith("_")}
    return describe_objectives(trainer) | _without_none(describe_all(settings))


def differences(old: Recipe, now: Recipe, *, tuned: bool = False) -> Changes:
    """Return what differs between two recipes. An alias is no change, nor is a rate that `lr_find` has `tuned`."""
    return {
        key: (before, after)
        for key, (before, after) in descriptions.differences(old, now).items()
        if not (tuned and key in _TUNED) and not (key.endswith(".name") and _are_aliases(before, after))
    }


def _are_aliases(one: Any, other: Any) -> bool:
    return any(registry.are_aliases(kind, str(one), str(other)) for kind in ("loss", "metric"))


def _is_objective(layer: nn.Module) -> bool:
    return isinstance(layer, Metric) or type(layer).__module__ == nn.MSELoss.__module__


def _without_none(settings: Recipe) -> Recipe:
    return {key: value for key, value in settings.items() if value is not None}


def _in_one_spelling(config: Any) -> Any:
    """Return a nest of specs in which each is a mapping with flat options."""
    if config is None:
        return None
    if isinstance(config, list | tuple):
        listed = [_in_one_spelling(item) for item in config]
        return listed[0] if len(listed) == 1 else dict(enumerate(listed))
    if is_labelled(config):
        return {label: _in_one_spelling(item) for label, item in config.items()}
    spec = read_numbers(merge_options(config, "spec")) if isinstance(config, dict) else {"name": config}
    if is_labelled(spec.get("terms")):
        spec["terms"] = _in_one_spelling(spec["terms"])
    return spec
