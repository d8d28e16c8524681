"""The private names and patches that `HealthMonitor` and `Histograms` need."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from lightning_extras._compat.names import require_names
from lightning_extras._compat.patching import intercept

_UNSCALES = "_step_supports_amp_scaling"


def check_names(feature: str) -> None:
    """Raise if this release of torch marks the optimizers that unscale in their step differently."""
    require_names(feature, "torch", torch.optim.SGD([torch.zeros(1, device="cpu")], fused=True), [_UNSCALES])


def unscales_in_step(optimizer: object) -> bool:
    """Return whether a gradient scaler leaves the unscaling to this optimizer, as it does after `fused=True`."""
    return getattr(optimizer, _UNSCALES, False)


@contextlib.contextmanager
def without_callbacks_and_logging(trainer: Any) -> Iterator[None]:
    """Take the callbacks off the Trainer and turn `self.log` off, so that a step can run again unnoticed."""
    callbacks, trainer.callbacks = trainer.callbacks, []
    try:
        with intercept(trainer.lightning_module, "log", lambda *_, **__: None):
            yield
    finally:
        trainer.callbacks = callbacks
