"""Let Lightning's `lr_find` keep the groups' rates in proportion. By itself it gives all groups the same rate."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from lightning_extras._compat.callbacks import suggested_rate
from lightning_extras.schedules.group_values import Group, rates, set_values


class RateSweep:
    """Applies the swept rate, and then the suggested one, to the first group, and scales the other groups with it."""

    def __init__(
        self, module: LightningModule, finder: Any, optimizers: list[Optimizer], is_running: Callable[[], bool]
    ) -> None:
        self._finder, self._optimizers, self._is_running = finder, optimizers, is_running
        self._configured = rates(self._groups())
        self._swept_rates: list[float] = []  # the sweep's own rates, while one optimizer steps with scaled ones
        if not any(hasattr(module, name) or name in module.hparams for name in ("lr", "learning_rate")):
            module.lr = self._configured[0]  # type: ignore[assignment]  # lr_find refuses to run without one
        for optimizer in optimizers:
            ratios = [rate / (self._configured[0] or 1) for rate in rates(optimizer.param_groups)]
            optimizer.register_step_pre_hook(partial(self._scale_rates, ratios))
            optimizer.register_step_post_hook(self._restore_rates)

    def _groups(self) -> list[Group]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _scale_rates(self, ratios: list[float], optimizer: Optimizer, *_: Any) -> None:
        if self._is_running():
            self._swept_rates = rates(optimizer.param_groups)
            scaled = [rate * ratio for rate, ratio in zip(self._swept_rates, ratios, strict=False)]
            set_values(optimizer.param_groups, "lr", scaled)

    def _restore_rates(self, optimizer: Optimizer, *_: Any) -> None:
        set_values(optimizer.param_groups, "lr", self._swept_rates)
        self._swept_rates = []

    def apply_suggestion(self) -> float:
        """Scale the groups by the suggested rate over the configured one, and return that factor."""
        groups, suggested = self._groups(), suggested_rate(self._finder)
        # With `update_attr=False` the finder leaves the groups alone. Otherwise it gives each its suggestion.
        if not self._configured[0] or rates(groups) == self._configured or set(rates(groups)) != {suggested}:
            return 1.0
        factor = rates(groups)[0] / self._configured[0]
        set_values(groups, "lr", [rate * factor for rate in self._configured])
        return factor
