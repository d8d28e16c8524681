"""Let Lightning's `lr_find` keep the groups' rates in proportion. By itself it gives all groups the same rate."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_extras._compat.optimizers import is_sweeping, suggested_rate
from lightning_extras.mixins._hooks import HiddenCallback
from lightning_extras.optim.group_values import rates, set_values


class LrFindCallback(HiddenCallback):
    """Applies the swept rate, and then the suggested one, to the first group, and scales the other groups with it."""

    _finder: Any = None  # the `LearningRateFinder` of this fit, until its result has been taken

    def attach(
        self, module: LightningModule, finder: Any, optimizers: list[Optimizer], on_found: Callable[[float], None]
    ) -> None:
        """Prepare a fit's optimizers for the sweep. `on_found` gets the suggested rate over the configured one."""
        self._finder, self._on_found = finder, on_found
        self._optimizers = optimizers
        self._configured = rates(self._groups())
        self._swept_rates: list[float] = []  # the sweep's own rates, while one optimizer steps with scaled ones
        if not any(hasattr(module, name) or name in module.hparams for name in ("lr", "learning_rate")):
            module.lr = self._configured[0]  # type: ignore[assignment]  # lr_find refuses to run without one
        for optimizer in optimizers:
            ratios = [rate / (self._configured[0] or 1) for rate in rates(optimizer.param_groups)]
            optimizer.register_step_pre_hook(partial(self._scale_rates, module, ratios))
            optimizer.register_step_post_hook(self._restore_rates)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _scale_rates(self, module: LightningModule, ratios: list[float], optimizer: Optimizer, *_: Any) -> None:
        if is_sweeping(module.trainer, self):
            self._swept_rates = rates(optimizer.param_groups)
            scaled = [rate * ratio for rate, ratio in zip(self._swept_rates, ratios, strict=False)]
            set_values(optimizer.param_groups, "lr", scaled)

    def _restore_rates(self, optimizer: Optimizer, *_: Any) -> None:
        set_values(optimizer.param_groups, "lr", self._swept_rates)
        self._swept_rates = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_result()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finder = None  # the next fit must not take this one's result

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._take_result()  # a Tuner's fit ends before `on_train_start`

    def _take_result(self) -> None:
        if self._finder is None:
            return
        groups, finder = self._groups(), self._finder
        self._finder, self._optimizers = None, []
        # With `update_attr=False` the finder leaves the groups alone. Otherwise it gives each its suggestion.
        if self._configured[0] and rates(groups) != self._configured and set(rates(groups)) == {suggested_rate(finder)}:
            factor = rates(groups)[0] / self._configured[0]
            set_values(groups, "lr", [rate * factor for rate in self._configured])
            self._on_found(factor)
