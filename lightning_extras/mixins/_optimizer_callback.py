"""What `OptimizerMixin` does in a fit: it checks the Trainer's settings, and adds a callback."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_extras._compat.names import is_instance_of
from lightning_extras.config.patterns import parameter_names
from lightning_extras.mixins._hooks import HiddenCallback
from lightning_extras.optim import closures, combined
from lightning_extras.optim.inspection import has_own_state_dict, needs_closure, parameters_of, scaler_of
from lightning_extras.optim.pair import OptimSched
from lightning_extras.optim.phases import Phases
from lightning_extras.optim.scheduler import Schedule
from lightning_extras.optim.selection import name_some
from lightning_extras.optim.setups import OptimizerSetup
from lightning_extras.optim.value_schedules import ValueSchedules
from lightning_extras.timing.run_length import RunLength, UpdateBudget


def check_trainer_settings(
    module: LightningModule, setups: Iterable[OptimizerSetup], optimizers: list[Optimizer]
) -> None:
    """Refuse Trainer settings with which these optimizers would crash in the first step, or silently train wrongly."""
    trainer = module.trainer
    if len(optimizers) > 1 and trainer.strategy.handles_gradient_accumulation:
        raise ValueError(
            f"strategy: {type(trainer.strategy).__name__} wraps one optimizer in its own engine, and there are "
            f"{len(optimizers)}. Use one optimizer with `groups`, or DDP or FSDP2."
        )
    for optimizer in filter(needs_closure, optimizers):
        if scaler_of(trainer) is not None:
            raise ValueError(closures.CLOSURE_WITH_SCALER.format(type(optimizer).__name__))
        if max(RunLength.of(trainer).accumulation.values()) > 1:
            raise ValueError(closures.CLOSURE_WITH_ACCUMULATION.format(type(optimizer).__name__))
    if is_instance_of(trainer.strategy, "ModelParallelStrategy", "FSDPStrategy"):
        for optimizer in filter(has_own_state_dict, optimizers):
            if hasattr(optimizer, "consolidate_state_dict") or "param_groups" not in optimizer.state_dict():
                raise ValueError(
                    f"strategy: {type(trainer.strategy).__name__} can't save the state of {type(optimizer).__name__}, "
                    "which has a form of its own. Use DDP, or an optimizer that is no wrapper."
                )
    for setup in setups:
        if setup.clipping and trainer.gradient_clip_val:
            raise setup.clipping.error(
                f"and the Trainer's gradient_clip_val={trainer.gradient_clip_val} would both clip. Keep one of them."
            )
        if setup.clipping and is_instance_of(trainer.strategy, "FSDPStrategy", "DeepSpeedStrategy"):
            raise setup.clipping.error(f"can't see all gradients under {type(trainer.strategy).__name__}. Use FSDP2.")
    overrides_clipping = sum("configure_gradient_clipping" in vars(base) for base in type(module).__mro__) > 1
    if trainer.gradient_clip_val and not overrides_clipping:
        embeddings = [item for item in module.modules() if isinstance(item, nn.Embedding | nn.EmbeddingBag)]
        if any(item.sparse and item.weight.requires_grad for item in embeddings):
            _try_sparse_clipping(by_value=trainer.gradient_clip_algorithm == "value")


def _try_sparse_clipping(*, by_value: bool) -> None:
    """Raise unless torch can clip sparse gradients. Only newer releases can, and only by norm."""
    probe = torch.zeros(2, 2, device="cpu", requires_grad=True)
    probe.grad = torch.ones_like(probe).to_sparse(1)
    try:
        (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)([probe], 1.0)
    except NotImplementedError as error:
        raise ValueError(combined.SPARSE_CLIPPING) from error


class OptimizerCallback(HiddenCallback):
    """Starts the schedules once the run's length is known, and refuses trainable parameters without an optimizer."""

    def __init__(self) -> None:
        self._pairs: Mapping[str, OptimSched] = {}
        self._phases: Phases | None = None
        self._left_out: list[nn.Parameter] = []  # the parameters that no optimizer has

    def attach(self, module: LightningModule, pairs: Mapping[str, OptimSched], phases: Phases | None) -> None:
        """Note the optimizers that were built for this fit."""
        self._pairs, self._phases = pairs, phases
        self._left_out = self._without_optimizer(list(module.parameters()))

    def _without_optimizer(self, params: list[nn.Parameter]) -> list[nn.Parameter]:
        optimized = set(parameters_of(*(pair.optim for pair in self._pairs.values())))
        return [param for param in params if param not in optimized]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        left_out = self._without_optimizer(self._left_out)
        if trainer.global_step:  # a resumed `BaseFinetuning` puts its groups back, but leaves them frozen
            for param in set(self._left_out) - set(left_out):
                param.requires_grad_(True)
        self._left_out = left_out
        self.on_before_optimizer_step = self._check_left_out if left_out else None

        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        averages = any(is_instance_of(item, "StochasticWeightAveraging") for item in callbacks)
        if averages and not trainer.lr_scheduler_configs:
            return  # a resumed SWA has taken the schedule away, and sets the rates itself

        run = RunLength.of(trainer)
        if not pl_module.automatic_optimization and len(self._pairs) > 1 and math.isfinite(run.max_steps):
            run = replace(run, max_steps=math.inf, max_epochs=math.inf)  # `max_steps` counts all optimizers together
        for label, pair in self._pairs.items():
            updates_per_step = self._phases.updates_per_step(label) if self._phases else (1,)
            for schedule in (pair.sched, pair.value_schedules):
                if not isinstance(schedule, Schedule | ValueSchedules):
                    continue
                if trainer.fast_dev_run:  # type: ignore[attr-defined]
                    schedule.start_dry_run()
                else:
                    schedule.start(UpdateBudget(run, updates_per_step, (trainer.global_step, trainer.current_epoch)))

    def _check_left_out(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if not any(param.requires_grad for param in self._left_out):
            return
        self._left_out = self._without_optimizer(self._left_out)
        if untrained := [param for param in self._left_out if param.requires_grad]:
            raise ValueError(
                f"optimizer: {name_some(untrained, parameter_names(pl_module))} became trainable, but no optimizer "
                "has them. Use set_optimizer(config, trainable_only=False), or add them with add_param_group."
            )

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._pairs, self._left_out = {}, []
