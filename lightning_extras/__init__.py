"""Mixins and callbacks for PyTorch Lightning: parts by name, several optimizers, cheap monitoring, exact resume."""

import gc as _gc

# Imports make no garbage, but would set off a collection that goes through all of torch and Lightning.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from lightning_extras._compat import packages as _packages  # noqa: F401  # ahead of any other import of Lightning
    from lightning_extras._migrate import pickles as _pickles
    from lightning_extras.callbacks.auto_resume import AutoResume
    from lightning_extras.callbacks.batching import Batching
    from lightning_extras.callbacks.ema import EMA
    from lightning_extras.callbacks.health_monitor import HealthMonitor
    from lightning_extras.callbacks.histograms import Histograms
    from lightning_extras.callbacks.resume_check import check_resume
    from lightning_extras.callbacks.run_log import RunLog
    from lightning_extras.callbacks.step_decay import StepDecay
    from lightning_extras.checkpoints.checkpoint_io import SafeCheckpointIO
    from lightning_extras.checkpoints.discovery import (
        find_latest_epoch,
        find_latest_epoch_and_step,
        find_latest_step,
        latest_checkpoint,
    )
    from lightning_extras.config.annotations import InitializerConfig, LossConfig, MetricsConfig, OptimizerConfig
    from lightning_extras.config.registry import names, register
    from lightning_extras.config.types import (
        GroupSpec,
        InitializerSpec,
        LossSpec,
        MetricSpec,
        OptimizerSpec,
        SchedulerSpec,
    )
    from lightning_extras.helpers import one_hot, predict_one, split_indices
    from lightning_extras.layers.activations import build_activation
    from lightning_extras.layers.initialize import initialize
    from lightning_extras.losses.build import build_loss
    from lightning_extras.losses.container import LossesContainer
    from lightning_extras.metrics.build import build_metric
    from lightning_extras.metrics.container import MetricsContainer
    from lightning_extras.mixins.alternating import AlternatingMixin
    from lightning_extras.mixins.initializer import InitializerMixin
    from lightning_extras.mixins.loss import LossMixin
    from lightning_extras.mixins.metrics import MetricsMixin
    from lightning_extras.mixins.optimizer import OptimizerMixin
    from lightning_extras.mixins.supervised import SupervisedMixin
    from lightning_extras.monitoring.histograms import write_histograms
    from lightning_extras.monitoring.log_file import setup_logging, system_info
    from lightning_extras.optim.build import build_optimizer
    from lightning_extras.optim.multi import MultiOptim, OptimSched
    from lightning_extras.outputs.lazy import LazyLogits
    from lightning_extras.schedules.curves import step_decay
finally:
    if _was_collecting:
        _gc.enable()

__all__ = [
    "EMA",
    "AlternatingMixin",
    "AutoResume",
    "Batching",
    "GroupSpec",
    "HealthMonitor",
    "Histograms",
    "InitializerConfig",
    "InitializerMixin",
    "InitializerSpec",
    "LazyLogits",
    "LossConfig",
    "LossMixin",
    "LossSpec",
    "LossesContainer",
    "MetricSpec",
    "MetricsConfig",
    "MetricsContainer",
    "MetricsMixin",
    "MultiOptim",
    "OptimSched",
    "OptimizerConfig",
    "OptimizerMixin",
    "OptimizerSpec",
    "RunLog",
    "SafeCheckpointIO",
    "SchedulerSpec",
    "StepDecay",
    "SupervisedMixin",
    "build_activation",
    "build_loss",
    "build_metric",
    "build_optimizer",
    "check_resume",
    "find_latest_epoch",
    "find_latest_epoch_and_step",
    "find_latest_step",
    "initialize",
    "latest_checkpoint",
    "names",
    "one_hot",
    "predict_one",
    "register",
    "setup_logging",
    "split_indices",
    "step_decay",
    "system_info",
    "write_histograms",
]

_pickles.register_old_modules()
