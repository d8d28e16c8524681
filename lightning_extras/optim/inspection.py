"""Questions about an optimizer: what it holds, how it steps, and whether a saved state fits it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_extras.config.patterns import parameter_names

GroupNames = list[list[list[str | None]]]


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """Return the parameters in the optimizers' groups."""
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]


def named_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return each parameter by its first name, as it is without wrappers."""
    return {names[0]: param for param, names in parameter_names(module).items()}


def group_names(trainer: Trainer, known: Mapping[str, Tensor]) -> GroupNames:
    """Return the names of the parameters in each group of each optimizer. One outside of the module has None.

    The `known` ones keep those names, whatever pruning or another hook has made of them.
    """
    names = {param: name for name, param in (*named_parameters(trainer.lightning_module).items(), *known.items())}
    return [[list(map(names.get, group["params"])) for group in one.param_groups] for one in trainer.optimizers]


def children_of(*optimizers: Optimizer) -> list[Optimizer]:
    """Return the optimizers inside each combined one, and any other optimizer itself."""
    return [child for optimizer in optimizers for child in getattr(optimizer, "children", [optimizer])]


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that a wrapper, such as Lookahead, SAM or ZeRO, holds."""
    return [member for member in vars(optimizer).values() if isinstance(member, Optimizer) and member is not optimizer]


def listed_params(group: Mapping[str, Any]) -> list[Any]:
    """Return the `params` of a group that the user wrote, which may be one tensor or any iterable."""
    return [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer evaluates the loss itself, as LBFGS and SAM do."""
    closure = _closure_argument(type(optimizer).step)
    return closure is not None and (closure.default is closure.empty or starts_from_a_gradient(optimizer))


def starts_from_a_gradient(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is of SAM's kind: its step needs a gradient, and gets a second from the closure."""
    return hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step")


def may_read_the_loss(optimizer: Optimizer) -> bool:
    """Return whether the optimizer is another package's whose step takes a closure. It may read the loss from that."""
    return not type(optimizer).__module__.startswith("torch.") and bool(_closure_argument(type(optimizer).step))


@functools.cache  # it is asked at each step
def _closure_argument(step: Callable[..., Any]) -> inspect.Parameter | None:
    return inspect.signature(step).parameters.get("closure")


def has_own_state_dict(optimizer: Optimizer) -> bool:
    """Return whether the optimizer may save more than its groups and its parameters' states, as a wrapper does."""
    is_overridden = type(optimizer).state_dict is not Optimizer.state_dict
    return is_overridden or not all(isinstance(key, Tensor) for key in optimizer.state)


def scaler_of(trainer: Trainer) -> GradScaler | None:
    """Return the run's gradient scaler, or None if it has none in use."""
    scaler: GradScaler | None = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def averaging_optimizers(optimizers: Iterable[Optimizer]) -> list[Any]:
    """Return those among the optimizers, and inside wrappers, that have `train()` and `eval()`.

    Schedule-free optimizers train at one point and keep an average of their weights, which `eval()` puts into the
    model. `train()` leads back, but only to within rounding.
    """
    found: list[Any] = []
    for optimizer in children_of(*optimizers):
        if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
            found.append(optimizer)
        else:
            found += averaging_optimizers(wrapped_by(optimizer))
    return found


@contextlib.contextmanager
def training_point_kept(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Leave the optimizers in training, at the very weights that they would have gone on from without this block."""
    averaging = averaging_optimizers(optimizers)
    for optimizer in averaging:
        optimizer.train()
    weights = {param: param.detach().clone() for param in parameters_of(*averaging)}
    yield
    for optimizer in averaging:
        optimizer.train()
    with torch.no_grad():
        for param, weight in weights.items():
            param.copy_(weight)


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
