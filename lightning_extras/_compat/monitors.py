"""The private names that `HealthMonitor` and `Histograms` need."""

from __future__ import annotations


def unscales_in_step(optimizer: object) -> bool:
    """Return whether a gradient scaler leaves the unscaling to this optimizer, as it does after `fused=True`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
