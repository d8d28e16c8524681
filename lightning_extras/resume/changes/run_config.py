"""Describe a program's seed, layers, losses, metrics and hyperparameters, so that no run is taken for another."""

import inspect
import json
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import nn
from torchmetrics import Metric, MetricCollection

from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import WRAPPER_ATTRIBUTES
from lightning_extras.config import descriptions, registry
from lightning_extras.config.descriptions import (
    SCALARS,
    Changes,
    RunConfig,
    Section,
    can_be_shown,
    describe_all,
    describe_hyperparameters,
    describe_leaf,
    digest,
    is_incidental,
)
from lightning_extras.config.errors import list_some, shown
from lightning_extras.config.values import read_numbers
from lightning_extras.resume.offered import offered_settings


def describe_program(trainer: Trainer) -> RunConfig:
    """Describe the seed, the module and the data module's hyperparameters as they are now."""
    module, seed = trainer.lightning_module, os.environ.get("PL_GLOBAL_SEED")
    config = describe_hyperparameters(module.hparams, getattr(trainer.datamodule, "hparams", {}))  # type: ignore[attr-defined]
    losses, metrics = describe_mixins(module, "losses"), describe_mixins(module, "metrics")
    layers = {}
    for path, layer in _layers(module):
        if isinstance(layer, Metric):
            metrics[path] = describe_leaf(layer)
        elif type(layer).__module__ == nn.MSELoss.__module__:
            losses[path] = describe_leaf(layer)
        else:
            layers[path] = _describe_layer(layer)
    config |= {"seed": {"the seed": read_numbers(seed)}, "layers": layers, "losses": losses, "metrics": metrics}
    return dict(json.loads(json.dumps(config)))  # as it will be read from a checkpoint


def _layers(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Module]]:
    """Return the layers below a module, without containers and the wrappers of a strategy or a compiler."""
    found = []
    for name, layer in module.named_children():
        path = prefix if name in WRAPPER_ATTRIBUTES else f"{prefix}{name}."
        is_container = isinstance(layer, nn.Sequential | nn.ModuleList | nn.ModuleDict | MetricCollection)
        if path and not is_container and WRAPPER_ATTRIBUTES.isdisjoint(dict(layer.named_children())):
            found.append((path[:-1], layer))
        if not isinstance(layer, Metric):
            found += _layers(layer, path)
    return found


def _describe_layer(layer: nn.Module) -> Section:
    """Describe a layer by its class, and by its public attributes that are plain values or functions."""
    kind = type(layer).__bases__[-1] if is_instance_of(layer, "FSDPModule") else type(layer)
    described: Section = {"class": kind.__name__}
    for name, value in vars(layer).items():
        if name.startswith("_") or name in ("training", "forward"):
            continue
        items = value if isinstance(value, list | tuple) else [value]
        is_plain = all(type(item) in SCALARS for item in items) or inspect.isroutine(value)
        if is_plain and not is_incidental(name, value):
            described[name] = setting if can_be_shown(setting := describe_leaf(value)) else f"#{digest(setting)}"
    return described


def describe_mixins(root: nn.Module, section: str) -> Section:
    """Describe the "losses" or the "metrics" that the mixins of a module and its submodules were last given."""
    settings: Section = {}
    for path, module in root.named_modules():
        settings |= {f"{path}.{key}" if path else key: one for key, one in offered_settings(module, section).items()}
    return {key: value for key, value in describe_all(settings).items() if value is not None}


def differences(old: Section, now: Section) -> Changes:
    """Return what differs in a section. An alias of a loss or a metric is no change."""
    changes = descriptions.differences(old, now)
    return {key: pair for key, pair in changes.items() if not (key.endswith(".name") and _are_aliases(*pair))}


def _are_aliases(one: Any, other: Any) -> bool:
    return any(registry.are_aliases(kind, str(one), str(other)) for kind in ("loss", "metric"))


_TUNED = ("hparams.lr", "hparams.learning_rate", "data.lr", "data.learning_rate")
# How each module was at the start and the end of its last fit. What a fit has changed is no change of the program.
_last_fits: weakref.WeakKeyDictionary[nn.Module, tuple[RunConfig, RunConfig]] = weakref.WeakKeyDictionary()


class Identity:
    """The description of this fit's program. It is rank 0's, so that all ranks decide alike."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.config: RunConfig = {}
        # Sharding rewrites the settings of layers, such as their number of heads, by the number of ranks.
        is_sharded = trainer.strategy.restore_checkpoint_after_setup
        self._unsharded = describe_program(trainer)["layers"] if is_sharded else {}

    def describe(self) -> None:
        """Describe the program, once the module's `setup` and `configure_model` have run."""
        config = describe_program(self._trainer)
        config["layers"] |= self._unsharded
        start, end = _last_fits.get(self._trainer.lightning_module, ({}, {}))
        for name in start.keys() & config.keys() - {"seed"}:
            untouched = {key for key in config[name] | start[name] if config[name].get(key) == end[name].get(key)}
            config[name] = {key: value for key, value in config[name].items() if key not in untouched}
            config[name] |= {key: value for key, value in start[name].items() if key in untouched}
        self.config = self._trainer.strategy.broadcast(config)

    def close(self) -> None:
        """Note what the fit has made of the module."""
        if self.config:
            _last_fits[self._trainer.lightning_module] = self.config, describe_program(self._trainer)

    def digest(self) -> str:
        """Return a digest of all that makes a run another run."""
        return descriptions.digest(json.dumps([self.config[name] for name in ("seed", "layers", "losses", "hparams")]))

    def differences(self, old: RunConfig, *sections: str) -> list[str]:
        """Return a phrase for each difference in these sections, as far as `old` records them."""
        found = [differences(old[name], self.config[name]) for name in sections if name in old]
        return [descriptions.show({key: pair}) for changes in found for key, pair in changes.items()]

    def other_hyperparameters(
        self, old: RunConfig, checkpoint: Mapping[str, Any], *, tuned: bool, explained: Iterable[tuple[Any, Any]] = ()
    ) -> tuple[list[str], list[str]]:
        """Return a phrase for each changed hyperparameter: those that make another run, and those that don't.

        `explained` are the old and new values of changes that are applied, which a hyperparameter may have set.
        """
        saved = checkpoint.get("hyper_parameters", {}), checkpoint.get("datamodule_hyper_parameters", {})
        is_recorded = "hparams" in old
        old = old if is_recorded else describe_hyperparameters(*saved)  # of which a hook may leave some out
        before, now = (config["hparams"] | config["incidental"] for config in (old, self.config))
        harmless = {*old["incidental"], *self.config["incidental"], *self._compared_by_meaning(before | now)}
        applied = [tuple(map(descriptions.digest, pair)) for pair in explained]
        module, data = self._trainer.lightning_module, self._trainer.datamodule  # type: ignore[attr-defined]
        old_values = _values(*saved)
        new_values = _values(module.hparams, getattr(data, "hparams", {}))
        phrases: dict[bool, list[str]] = {False: [], True: []}
        for key, pair in descriptions.differences(before, now, shared_keys_only=not is_recorded).items():
            is_secret = any(config["incidental"].get(key, "") is None for config in (old, self.config))
            if not is_secret and not (tuned and key in _TUNED):
                values = old_values.get(key), new_values.get(key)
                phrases[key in harmless or pair in applied].append(_phrase(key, pair, values))
        return phrases[False], phrases[True]

    def _compared_by_meaning(self, keys: Iterable[str]) -> list[str]:
        """Return the hyperparameters that went to `set_optimizer` and `set_loss`, where spelling doesn't matter."""
        has_config = {"optimizer": bool(offered_settings(self._trainer.lightning_module, "optimizer"))}
        has_config["loss"] = any(key == "loss" or key.startswith("loss.") for key in self.config["losses"])
        return [key for key in keys if has_config.get(key.split(".")[1])]


def _values(own: Mapping[Any, Any], of_data: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        key: descriptions.describe_leaf(value) for key, value in descriptions.hyperparameters_in(own, of_data).items()
    }


def _phrase(key: str, digests: tuple[Any, Any], values: tuple[Any, Any]) -> str:
    """Describe a change, with its values if those are the ones behind the digests, and can't be secrets."""
    is_known = digests == tuple(None if value is None else descriptions.digest(value) for value in values)
    if is_known and descriptions.can_be_shown(list(values)):
        return f"{key} was {shown(values[0])} and is {shown(values[1])}"
    return f"{key} has changed"


def joined(phrases: list[str]) -> str:
    """Return the first few phrases as one."""
    return "; ".join(phrases) if len(phrases) <= 5 else list_some(phrases, 5)
