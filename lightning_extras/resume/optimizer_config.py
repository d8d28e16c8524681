"""Notice a changed optimizer config, which loading the optimizer's state would undo in silence."""

from collections.abc import Iterator
from typing import Any, Literal, TypedDict

from lightning.pytorch import Trainer
from torch import nn

from lightning_extras.config.nests import map_leaves, to_builtins

# A combined optimizer has no defaults of its own, so these are read from every group.
_COMMON = ("lr", "weight_decay", "momentum", "betas", "eps")
# These choose a kernel, often by the device, and don't change what is computed.
_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")


class OptimizerRecord(TypedDict):
    """A run's optimizer settings, by dotted key. `tuned` says that `lr_find` may have changed the rates."""

    source: Literal["config", "objects"]
    settings: dict[str, Any]
    tuned: bool


def from_mixin(module: nn.Module, *, tuned: bool) -> OptimizerRecord | None:
    """Describe the config that `set_optimizer` was given, or return None if it was not called."""
    config = getattr(module, "_lx_optimizer_config", None)
    return OptimizerRecord(source="config", settings=dict(_dotted(config)), tuned=tuned) if config else None


def _dotted(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _dotted(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def from_trainer(trainer: Trainer, *, tuned: bool) -> OptimizerRecord:
    """Describe the Trainer's optimizers, before they have stepped or loaded a state."""
    schedulers = trainer.lr_scheduler_configs
    settings: dict[str, Any] = {
        "optimizers": [type(optimizer).__name__ for optimizer in trainer.optimizers],
        "groups": [len(optimizer.param_groups) for optimizer in trainer.optimizers],
        "schedulers": [f"{type(config.scheduler).__name__} per {config.interval}" for config in schedulers],
    }
    for i, optimizer in enumerate(trainer.optimizers):
        for j, group in enumerate(optimizer.param_groups):
            unscheduled = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            for key in (*_COMMON, *optimizer.defaults):
                if key in group and key not in _KERNEL_CHOICES:
                    # The stored format knows a function or a class only by its type.
                    value = map_leaves(lambda leaf: type(leaf) if callable(leaf) else leaf, unscheduled[key])
                    settings[f"optimizer{i}.group{j}.{key}"] = to_builtins(value)
    return OptimizerRecord(source="objects", settings=settings, tuned=tuned)


def differences(saved: OptimizerRecord, now: OptimizerRecord) -> list[str]:
    """List what differs between two records. Rates don't count if either run was tuned.

    >>> saved = OptimizerRecord(source="config", settings={"a.lr": 0.1}, tuned=False)
    >>> differences(saved, {**saved, "settings": {"a.lr": 0.2, "a.eps": 0.5}})
    ['a.lr was 0.1 and is 0.2', 'a.eps was None and is 0.5']
    """
    if saved["source"] != now["source"]:
        return []
    old, new = saved["settings"], now["settings"]
    # Another release of torch may give an optimizer other keys, but a key that a config gains or loses is a change.
    keys = [key for key in {**old, **new} if now["source"] == "config" or (key in old and key in new)]
    if saved["tuned"] or now["tuned"]:
        keys = [key for key in keys if not key.endswith(".lr")]
    return [f"{key} was {old.get(key)!r} and is {new.get(key)!r}" for key in keys if old.get(key) != new.get(key)]
