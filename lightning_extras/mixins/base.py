"""What the mixins share."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import ensure_callback
from lightning_extras._compat.loop import TrainerWatcher
from lightning_extras._migrate.pickles import upgrade_module
from lightning_extras._utils.messages import warn_on_rank_zero
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.config import descriptions
from lightning_extras.config.descriptions import Section
from lightning_extras.config.specs import in_one_spelling
from lightning_extras.config.values import read_numbers
from lightning_extras.outputs.shapes import upcast
from lightning_extras.resume.changes import run_config
from lightning_extras.resume.parts.base import ResumableModule, SavePoint, StatePart
from lightning_extras.scoring.settings import ScoredModule, losses_of, metrics_of
from lightning_extras.scoring.stage import stage_in_step

F = TypeVar("F", bound=Callable[..., Any])


def compiler_disabled(method: F) -> F:
    """Keep `torch.compile` out of a method whose changing Python state would make it compile again and again."""
    return cast(F, torch.compiler.disable(method))


class Mixin:
    """The base of all mixins. It refuses a class in which `LightningModule`, of either package, would hide one."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        later = itertools.dropwhile(lambda base: base.__name__ != "LightningModule", cls.__mro__)
        if hidden := next((base for base in later if issubclass(base, Mixin)), None):
            raise TypeError(
                f"{cls.__name__}: LightningModule comes before the mixins in the bases, and would hide their methods. "
                f"Put it last: class {cls.__name__}(lx.{hidden.__name__}, LightningModule)."
            )


class Objectives(StatePart):
    """The losses and metrics that a hook has set in place of the program's. A resume says so if they are lost."""

    key = "objectives"
    _in_force: Section | None = None  # at the time of the save, until it has been compared

    def on_train_start(self) -> None:
        self._first, self._first_settings = self._describe(), self._settings()
        self._resumed_at = loop.batches_started(self.trainer)

    def state_dict(self, save: SavePoint) -> Section | None:
        return None if (described := self._describe()) == self._first else described

    def load_state_dict(self, state: Section) -> None:
        self._in_force = state

    def on_batch_start(self) -> None:
        if self._in_force is not None and loop.batches_started(self.trainer) > self._resumed_at:
            self.on_epoch_end()

    def on_epoch_end(self) -> None:
        in_force, self._in_force = self._in_force, None
        if in_force is None or list(map(id, self._first_settings)) != list(map(id, self._settings())):
            return
        if lost := run_config.differences(in_force, self._describe()):
            warn_on_rank_zero(
                f"AutoResume: the resume is not exact, since a hook had set another loss or metric: "
                f"{descriptions.show(lost)}. Set it for the current epoch in on_train_start too."
            )

    def _describe(self) -> Section:
        return run_config.describe_mixins(self.module, "losses") | run_config.describe_mixins(self.module, "metrics")

    def _settings(self) -> list[Any]:
        """Return the settings that the modules hold now. Each call of `set_loss` or `set_metrics` makes new ones."""
        modules = [module for module in self.module.modules() if isinstance(module, ScoredModule)]
        return [settings_of(module, "train") for module in modules for settings_of in (losses_of, metrics_of)]


class ScoringMixin(Mixin, ScoredModule, ResumableModule, TrainerWatcher):
    """The base of the mixins that log. It puts their hidden callback on any Trainer that takes the module."""

    def _lx_attach(self, trainer: Trainer) -> None:
        ensure_callback(trainer, ScoringCallback)

    def _lx_state_parts(self) -> list[type[StatePart]]:
        return [*super()._lx_state_parts(), Objectives]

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
    def _log_mean(self, name: str, value: Tensor, batch_size: int) -> None:
        """Add a batch's mean to `<stage>_<name>`, the epoch's mean over all samples and ranks."""
        if (stage := stage_in_step(self)) is not None:
            value = stage.step_values[f"train_{name}_step"] = upcast(value.detach().reshape(()))
            stage.trackers(self).means.add(name, value * batch_size, batch_size)
