"""Mixins and callbacks for PyTorch Lightning."""

import importlib
from typing import Any

_WHERE = {
    "config.registry": "names register",
    "config.annotations": "OptimizerConfig LossConfig MetricsConfig InitializerConfig",
    "config.types": "OptimizerSpec SchedulerSpec GroupSpec LossSpec MetricSpec InitializerSpec",
    "helpers": "one_hot split_indices predict_one",
    "layers.activations": "build_activation",
    "layers.initialize": "initialize",
    "optim.optimizers": "build_optimizer",
    "optim.multi": "MultiOptim OptimSched",
    "optim.decay": "step_decay",
    "objectives.losses": "build_loss",
    "objectives.metrics": "build_metric",
    "objectives.losses_container": "LossesContainer",
    "objectives.metrics_container": "MetricsContainer",
    "checkpoints.discovery": "find_latest_step find_latest_epoch find_latest_epoch_and_step latest_checkpoint",
    "checkpoints.checkpoint_io": "SafeCheckpointIO",
    "monitoring.histograms": "write_histograms",
    "monitoring.system": "system_info",
    "monitoring.log_file": "setup_logging",
    "mixins.optimizer": "OptimizerMixin",
    "mixins.initializer": "InitializerMixin",
    "mixins.loss": "LossMixin",
    "mixins.metrics": "MetricsMixin",
    "mixins.supervised": "SupervisedMixin",
    "mixins.alternating": "AlternatingMixin",
    "callbacks.step_decay": "StepDecay",
    "callbacks.histograms": "Histograms",
    "callbacks.health_monitor": "HealthMonitor",
    "callbacks.auto_resume": "AutoResume",
    "callbacks.run_log": "RunLog",
}


def __getattr__(name: str) -> Any:
    for module, members in _WHERE.items():
        if name in members.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(name)
