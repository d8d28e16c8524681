"""Read the real gradients of a Trainer's step (accumulated, unscaled and unclipped), and measure their norms."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat import torch_internals
from lightning_extras._compat.patching import is_instance_of
from lightning_extras._utils.ranks import full_tensor
from lightning_extras.optim.inspection import children_of, parameters_of, scaler_of

Result = TypeVar("Result")


def check_trainer(trainer: Trainer, feature: str) -> None:
    """Raise if the real gradients can't be read: if a rank sees only unnamed slices, or if their scale is unknown."""
    if is_instance_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy"):
        raise ValueError(
            f"{feature}: under {type(trainer.strategy).__name__} a rank sees only slices of the tensors, which would "
            "give wrong numbers. Remove the callback, or use DDP or FSDP2 (ModelParallelStrategy)."
        )
    if scaler_of(trainer) is not None:
        torch_internals.check_scaler_names(feature)


def loss_scale(trainer: Trainer) -> float | None:
    """Return the factor of the run's gradient scaler, or None if it has none."""
    scaler = scaler_of(trainer)
    return None if scaler is None else scaler.get_scale()


class GradientProbe(Generic[Result]):
    """Measures each requested parameter's gradient at the next step that updates it.

    Under manual optimization the user clips before any hook of the step, so it measures after each backward pass and
    keeps the last result. `measure` gets the gradients by parameter, and the factor by which they are still scaled.
    """

    def __init__(self, measure: Callable[[Mapping[Tensor, Tensor], float], Mapping[Tensor, Result]]) -> None:
        self.requested: set[Tensor] = set()
        self._measure = measure
        self._after_backward: Mapping[Tensor, Result] | None = None
        self._is_manual = False

    def request(self, trainer: Trainer, params: Collection[Tensor]) -> None:
        """Ask for those of the parameters that an optimizer trains."""
        optimized = parameters_of(*children_of(*trainer.optimizers))  # all of them, whichever has its turn
        self.requested = {param for param in optimized if param.requires_grad and param in params}

    def state_dict(self, names: Mapping[Tensor, str]) -> dict[str, Any]:
        """Return the names of the parameters that wait for their optimizer's turn, if any do."""
        return {"requested": sorted(names[param] for param in self.requested)} if self.requested else {}

    def load_state_dict(self, state: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
        """Ask for those parameters again."""
        requested = set(state.get("requested", ()))
        self.requested = {param for param, name in names.items() if name in requested}

    def after_backward(self, trainer: Trainer) -> None:
        """Call this from `on_after_backward` under manual optimization."""
        self._is_manual, self._after_backward = True, None
        if self.requested:
            gradients = self._gradients(parameters_of(*trainer.optimizers))
            self._after_backward = self._measure(gradients, loss_scale(trainer) or 1.0)

    def before_step(self, trainer: Trainer, optimizer: Optimizer) -> dict[Tensor, Result]:
        """Call this from `on_before_optimizer_step`. It returns the results that this step completes."""
        if not self.requested or (self._is_manual and self._after_backward is None):
            return {}
        params = [param for param in parameters_of(optimizer) if param in self.requested]
        results = self._after_backward
        if results is None:
            # An optimizer that was built with `fused=True` unscales inside its step, after this hook.
            scale = loss_scale(trainer) if torch_internals.unscales_in_step(optimizer) else None
            results = self._measure(self._gradients(params), scale or 1.0)
        self.requested.difference_update(params)
        return {param: results[param] for param in params if param in results}

    def _gradients(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        return {param: param.grad for param in params if param in self.requested and param.grad is not None}


def norm(tensor: Tensor) -> Tensor:
    """Return the Euclidean norm of a dense, sparse or sharded tensor, in at least single precision."""
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_contiguous():
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()  # faster than `vector_norm`; autocast would round `@`
    return full_tensor(torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32)))


def gradient_norms(gradients: Mapping[Tensor, Tensor], scale: float) -> dict[Tensor, float]:
    """Return the norm of each parameter's gradient, divided by `scale`."""
    norms = _fetch({param: norm(grad) for param, grad in gradients.items()})
    for param in [param for param in norms if math.isinf(norms[param])]:  # the squares may have overflowed
        norms[param] = norm(gradients[param] * 2.0**-70).item() * 2.0**70
    return {param: value / scale for param, value in norms.items()}


def update_ratios(before: Mapping[Tensor, Tensor]) -> dict[Tensor, float]:
    """Return `|after - before| / |before|` for each parameter that was not all zero. It overwrites `before`."""
    sizes = _fetch({param: norm(old) for param, old in before.items()})
    moves = _fetch({param: norm(old.sub_(param.detach())) for param, old in before.items()})
    return {param: moves[param] / size for param, size in sizes.items() if size}


def _fetch(values: dict[Tensor, Tensor]) -> dict[Tensor, float]:
    """Return one-element tensors as numbers, with a single wait for the device."""
    if not values:
        return {}
    device = next(iter(values.values())).device
    return dict(zip(values, torch.stack([value.to(device) for value in values.values()]).tolist(), strict=True))
