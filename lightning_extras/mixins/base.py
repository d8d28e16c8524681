"""What the mixins share."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras._compat.callbacks import ensure_callback
from lightning_extras._compat.loop import TrainerWatcher
from lightning_extras._migrate.pickles import upgrade_module
from lightning_extras.callbacks.optimization import OptimizationCallback
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.config.specs import in_one_spelling
from lightning_extras.config.values import read_numbers
from lightning_extras.mixins.objectives import Objectives
from lightning_extras.outputs.shapes import upcast
from lightning_extras.outputs.sums import Count
from lightning_extras.resume.attributes.scan import Named
from lightning_extras.resume.offered import ResumableModule
from lightning_extras.scoring.settings import ScoredModule
from lightning_extras.scoring.stage import stage_in_step

F = TypeVar("F", bound=Callable[..., Any])


def compiler_disabled(method: F) -> F:
    """Keep `torch.compile` out of a method whose changing Python state would make it compile again and again."""
    return cast(F, torch.compiler.disable(method))


class Mixin(TrainerWatcher):
    """The base of all mixins. It refuses a class in which `LightningModule`, of either package, would hide one."""

    log_name: str  # such as "{stage}/{name}". A default here would hide the one of a later base class.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        later = itertools.dropwhile(lambda base: base.__name__ != "LightningModule", cls.__mro__)
        if hidden := next((base for base in later if issubclass(base, Mixin)), None):
            raise TypeError(
                f"{cls.__name__}: LightningModule comes before the mixins in the bases, and would hide their methods. "
                f"Put it last: class {cls.__name__}(lx.{hidden.__name__}, LightningModule)."
            )

    def _lx_attach(self, trainer: Trainer) -> None:
        ensure_callback(trainer, OptimizationCallback)


class ScoringMixin(Mixin, ScoredModule, ResumableModule):
    """The base of the mixins that log. It puts their hidden callback on any Trainer that takes the module."""

    def _lx_attach(self, trainer: Trainer) -> None:
        ensure_callback(trainer, ScoringCallback)
        super()._lx_attach(trainer)

    def _lx_objects(self, path: str) -> list[Named]:
        return [*super()._lx_objects(path), Named(("objectives", path), Objectives(self), Objectives.slots)]

    def _lx_describe(self, section: str) -> dict[str, Any]:
        losses, metrics = self._lx_losses, self._lx_metrics
        if section == "losses":
            return {"loss": in_one_spelling(losses.config), "loss weights": read_numbers(losses.weights)}
        if section == "metrics":
            options = {f"metrics' {key}": value for key, value in metrics.format_options.items()}
            return {key: in_one_spelling(config) for key, config in metrics.configs.items()} | options
        return super()._lx_describe(section)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgrade_module(state))  # type: ignore[misc]

    @compiler_disabled
    def _log_mean(self, name: str, value: Tensor, count: Count) -> None:
        """Add a batch's mean to `<stage>_<name>`, the epoch's mean over all counts and ranks."""
        if (stage := stage_in_step(self)) is not None:
            value = stage.step_values[f"{name}_step"] = upcast(value.detach().reshape(()))
            stage.trackers(self).means.add(name, value * count, count)
