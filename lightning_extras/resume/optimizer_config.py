"""Noticing a changed optimizer config, which loading the optimizer's state would silently undo."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

# A composite optimizer has no defaults of its own, so these are read from every group.
_COMMON = ("lr", "weight_decay", "momentum", "betas", "eps")
# These choose a kernel, often by the device, and not what is computed.
_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")
# Checkpoints call this class by its first name.
_STORED_NAMES = {"CombinedOptimizer": "MultiOptimizer"}


def _stored_name(instance: object) -> str:
    return _STORED_NAMES.get(type(instance).__name__, type(instance).__name__)


def _builtin(value: Any) -> Any:
    """Return `value` as builtins. Any other object counts by its class, since its text may hold an address."""
    if isinstance(value, Mapping):
        return {str(key): _builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_builtin(item) for item in value]
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def from_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Describe the config that a module declares.

    >>> from_config({"rest": {"name": "sgd", "betas": (0.9, 0.99)}})
    {'source': 'config', 'settings': {'rest.name': 'sgd', 'rest.betas': [0.9, 0.99]}}
    """
    return {"source": "config", "settings": dict(_flatten(_builtin(config)))}


def from_objects(optimizers: Sequence[Optimizer], schedulers: Sequence[LRSchedulerConfig]) -> dict[str, Any]:
    """Describe optimizers that have not stepped or loaded a state yet."""
    settings: dict[str, Any] = {
        "optimizers": [_stored_name(optimizer) for optimizer in optimizers],
        "groups": [len(optimizer.param_groups) for optimizer in optimizers],
        "schedulers": [f"{_stored_name(config.scheduler)} per {config.interval}" for config in schedulers],
    }
    for i, optimizer in enumerate(optimizers):
        for j, group in enumerate(optimizer.param_groups):
            unscheduled = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            for key in (*_COMMON, *optimizer.defaults):
                if key in group and key not in _KERNEL_CHOICES:
                    settings[f"optimizer{i}.group{j}.{key}"] = _builtin(unscheduled[key])
    return {"source": "objects", "settings": settings}


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """List what differs between two descriptions. Rates don't count where either is marked as `tuned`.

    >>> differences(from_config({"a": {"lr": 0.1}}), from_config({"a": {"lr": 0.2, "eps": 0.5}}))
    ['a.lr was 0.1 and is 0.2', 'a.eps was None and is 0.5']
    """
    if saved["source"] != now["source"]:
        return []
    old, new = saved["settings"], now["settings"]
    # Another release of torch may give an optimizer other keys; a key that a config gains or loses is a change.
    keys = [key for key in {**old, **new} if now["source"] == "config" or (key in old and key in new)]
    if saved.get("tuned") or now.get("tuned"):
        keys = [key for key in keys if not key.endswith(".lr")]
    return [f"{key} was {old.get(key)!r} and is {new.get(key)!r}" for key in keys if old.get(key) != new.get(key)]
