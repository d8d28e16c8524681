"""Check that a saved state fits, before any of it is loaded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_extras.optim.inspection import has_own_state_dict, parameters_of


def check_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any], config_path: str) -> None:
    """Refuse a state from another kind of optimizer, or for other parameters; torch would load most of those."""
    fix = "Build the same optimizers as the run that saved it."
    if "param_groups" not in state:
        if has_own_state_dict(optimizer):
            return  # a wrapper's, which it alone can check
        raise ValueError(
            f"{config_path}: the saved state has {sorted(state)}, and is no {type(optimizer).__name__}'s. {fix}"
        )
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in state["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(f"{config_path}: its groups have {sizes} parameters, and the saved ones {saved_sizes}. {fix}")
    # Switches are left out, since torch adds new ones from release to release.
    settings = {key for key, value in optimizer.defaults.items() if value is not None and not isinstance(value, bool)}
    settings &= optimizer.param_groups[0].keys()  # a wrapper may list its own settings among the defaults
    for saved in state["param_groups"]:
        if missing := sorted(settings - set(saved)):
            raise ValueError(f"{config_path}: the saved state lacks {type(optimizer).__name__}'s {missing}. {fix}")
    if not type(optimizer).__module__.startswith("torch.optim") or isinstance(optimizer, torch.optim.LBFGS):
        return  # its state need not have the parameters' shapes
    keys = [key for group in state["param_groups"] for key in group["params"]]
    for param, key in zip(parameters_of(optimizer), keys, strict=True):
        for name, value in state["state"].get(key, {}).items():
            if isinstance(value, torch.Tensor) and value.ndim and not _fits(name, value.shape, param.shape):
                raise ValueError(
                    f"{config_path}: a parameter has shape {tuple(param.shape)}, and its saved {name!r} "
                    f"{tuple(value.shape)}. {fix}"
                )


def _fits(name: str, saved: torch.Size, own: torch.Size) -> bool:
    return len(saved) == len(own) if name in ("row_var", "col_var") else saved == own  # Adafactor's are factored


def check_scheduler_state(scheduler: Any, state: Mapping[str, Any] | None, config_path: str) -> None:
    """Refuse a state from another kind of scheduler, or from none."""
    own, saved = _public_keys(None if scheduler is None else scheduler.state_dict()), _public_keys(state)
    if own != saved:
        raise ValueError(
            f"{config_path}: its scheduler's state has {own}, and the saved one {saved}. "
            "Build the same schedulers as the run that saved it."
        )


def _public_keys(state: Mapping[str, Any] | None) -> list[str] | None:
    return None if state is None else sorted(key for key in state if not key.startswith("_"))
