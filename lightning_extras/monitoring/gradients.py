"""Read the real gradients of a Trainer's step: accumulated, unscaled and unclipped."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_extras._compat import monitors
from lightning_extras._compat.names import is_instance_of
from lightning_extras.optim.inspection import parameters_of, scaler_of

Result = TypeVar("Result")


def check_trainer(trainer: Trainer, feature: str) -> None:
    """Raise if the real gradients can't be read: if a rank sees only unnamed slices, or if their scale is unknown."""
    if is_instance_of(trainer.strategy, "FSDPStrategy", "XLAFSDPStrategy", "DeepSpeedStrategy"):
        raise ValueError(
            f"{feature}: under {type(trainer.strategy).__name__} a rank sees only slices of the tensors, which would "
            "give wrong numbers. Remove the callback, or use DDP or FSDP2 (ModelParallelStrategy)."
        )
    if scaler_of(trainer) is not None:
        monitors.check_names(feature)


def is_sharded(params: Collection[Tensor]) -> bool:
    """Return whether every rank must take part in reading these parameters."""
    return any(hasattr(param, "full_tensor") for param in params)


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
        # A combined optimizer shows only one of its children while they take turns.
        optimizers = [child for item in trainer.optimizers for child in getattr(item, "children", [item])]
        self.requested = {param for param in parameters_of(*optimizers) if param.requires_grad and param in params}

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
            scale = loss_scale(trainer) if monitors.unscales_in_step(optimizer) else None
            results = self._measure(self._gradients(params), scale or 1.0)
        self.requested.difference_update(params)
        return {param: results[param] for param in params if param in results}

    def _gradients(self, params: list[Tensor]) -> dict[Tensor, Tensor]:
        return {param: param.grad for param in params if param in self.requested and param.grad is not None}
