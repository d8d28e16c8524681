"""What `OptimizerMixin` does inside a fit: the checks before it, and the hidden callback during it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_extras.config.patterns import parameter_names
from lightning_extras.mixins._hooks import HiddenCallback
from lightning_extras.optim import combined
from lightning_extras.optim.group_values import Group, rates, set_rate
from lightning_extras.optim.groups import name_some
from lightning_extras.optim.inspection import scaler_of
from lightning_extras.optim.optimizers import needs_closure
from lightning_extras.optim.pair import OptimSched
from lightning_extras.optim.phases import Phases
from lightning_extras.optim.schedule import Schedule
from lightning_extras.timing.run_length import RunLength, UpdateBudget


def _overrides(module: LightningModule, hook: str) -> bool:
    return bool(getattr(type(module), hook).__qualname__ != f"LightningModule.{hook}")


def check_trainer_settings(module: LightningModule, pairs: Mapping[str, OptimSched]) -> None:
    """Refuse, with the reason, what would crash in the first step or go wrong without a word."""
    trainer = module.trainer
    if len(pairs) > 1 and trainer.strategy.handles_gradient_accumulation:
        raise ValueError(
            f"strategy: {type(trainer.strategy).__name__} wraps one optimizer in its own engine, and there are "
            f"{len(pairs)}. Use one optimizer with `groups`, or DDP or FSDP2."
        )
    for optimizer in filter(needs_closure, (pair.optim for pair in pairs.values())):
        if scaler_of(trainer) is not None:
            raise ValueError(combined.CLOSURE_WITH_SCALER.format(type(optimizer).__name__))
        if max(RunLength.of(trainer).accumulation.values()) > 1:
            raise ValueError(combined.CLOSURE_WITH_ACCUMULATION.format(type(optimizer).__name__))
    if trainer.gradient_clip_val and not _overrides(module, "configure_gradient_clipping"):
        embeddings = [item for item in module.modules() if isinstance(item, nn.Embedding | nn.EmbeddingBag)]
        if any(item.sparse and item.weight.requires_grad for item in embeddings):
            _try_sparse_clipping(by_value=trainer.gradient_clip_algorithm == "value")


def _try_sparse_clipping(*, by_value: bool) -> None:
    """Only newer releases of torch can, and only by norm."""
    probe = torch.zeros(2, 2, device="cpu", requires_grad=True)
    probe.grad = torch.ones_like(probe).to_sparse(1)
    try:
        (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)([probe], 1.0)
    except NotImplementedError as error:
        raise ValueError(combined.SPARSE_CLIPPING) from error


class OptimizerCallback(HiddenCallback):
    """Starts the schedules once the run's length is known, and watches for parameters that no optimizer trains."""

    def __init__(self) -> None:
        self._pairs: Mapping[str, OptimSched] = {}
        self._phases: Phases | None = None
        self._outside: list[nn.Parameter] = []
        self._planned_rates: list[float] = []
        self._finder: Any = None

    def watch(self, module: LightningModule, pairs: Mapping[str, OptimSched], phases: Phases | None) -> None:
        """Take charge of a fit's optimizers."""
        self._pairs, self._phases = pairs, phases
        self._outside = self._without_optimizer(list(module.parameters()))
        self._planned_rates = rates(self._groups())
        callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
        self._finder = next((callback for callback in callbacks if hasattr(callback, "optimal_lr")), None)
        if self._finder is not None:
            self._prepare_sweep(module)

    def _groups(self) -> list[Group]:
        return [group for pair in self._pairs.values() for group in pair.optim.param_groups]

    def _without_optimizer(self, params: list[nn.Parameter]) -> list[nn.Parameter]:
        held = {param for group in self._groups() for param in group["params"]}
        return [param for param in params if param not in held]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._take_found_rate(pl_module)
        # A resumed `BaseFinetuning` puts the groups that it had added back, but leaves them frozen.
        outside = self._without_optimizer(self._outside)
        for param in set(self._outside) - set(outside) if trainer.global_step else ():
            param.requires_grad_(True)
        self._outside = outside
        self.on_before_optimizer_step = self._check_outside if outside else None

        run = RunLength.of(trainer)
        if not pl_module.automatic_optimization and len(self._pairs) > 1 and math.isfinite(run.max_steps):
            run = replace(run, max_steps=math.inf, max_epochs=math.inf)  # `max_steps` counts all optimizers together
        start = (trainer.global_step, trainer.current_epoch)
        for label, pair in self._pairs.items():
            if isinstance(pair.sched, Schedule):
                turns = self._phases.turns(label) if self._phases else (1,)
                pair.sched.start(UpdateBudget(run, turns, start), trial=bool(getattr(trainer, "fast_dev_run", False)))

    def _check_outside(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not any(param.requires_grad for param in self._outside):
            return
        self._outside = self._without_optimizer(self._outside)
        if untrained := [param for param in self._outside if param.requires_grad]:
            raise ValueError(
                f"optimizer: {name_some(untrained, parameter_names(pl_module))} became trainable, but no optimizer "
                "has them. Use set_optimizer(config, trainable_only=False), or add them with add_param_group."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._take_found_rate(pl_module)
        self._pairs, self._outside = {}, []

    def _prepare_sweep(self, module: LightningModule) -> None:
        """Let `lr_find` sweep the first group's rate with the others in proportion; it would give all the same."""
        if not any(hasattr(module, name) or name in module.hparams for name in ("lr", "learning_rate")):
            module.lr = self._planned_rates[0]  # type: ignore[assignment]  # it refuses to run without one
        for pair in self._pairs.values():
            shares = [rate / (self._planned_rates[0] or 1) for rate in rates(pair.optim.param_groups)]
            swept: list[float] = []
            pair.optim.register_step_pre_hook(partial(self._spread, module, shares, swept))
            pair.optim.register_step_post_hook(partial(self._unspread, swept))

    def _spread(self, module: Any, shares: list[float], swept: list[float], optimizer: Optimizer, *_: Any) -> None:
        if self not in module.trainer.callbacks:  # the sweep has put its own in their place
            swept[:] = rates(optimizer.param_groups)
            for group, share in zip(optimizer.param_groups, shares, strict=False):
                set_rate(group, float(group["lr"]) * share)

    def _unspread(self, swept: list[float], optimizer: Optimizer, *_: Any) -> None:
        for group, rate in zip(optimizer.param_groups, swept, strict=False):
            set_rate(group, rate)
        swept.clear()

    def _take_found_rate(self, module: Any) -> None:
        """Keep the rate that `lr_find` has written into the groups, for this fit and the module's later ones."""
        finder, self._finder = self._finder, None
        if finder is None or finder.optimal_lr is None or rates(self._groups()) == self._planned_rates:
            return
        found = finder.optimal_lr.suggestion()
        if set(rates(self._groups())) == {found} and self._planned_rates[0]:
            factor = found / self._planned_rates[0]
            module._lx_rate_factor *= factor  # noqa: SLF001
            for group, rate in zip(self._groups(), self._planned_rates, strict=False):
                set_rate(group, rate * factor)
