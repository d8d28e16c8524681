"""Clipping the gradients of one optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_extras.config.values import number
from lightning_extras.optim.inspection import parameters_of
from lightning_extras.optim.step_hooks import before_each_update


@dataclass(frozen=True)
class Clipping:
    """The `field` "clip_norm" or "clip_value" of the optimizer at `config_path`, with its `limit`."""

    config_path: str
    field: str
    limit: float

    @classmethod
    def read(cls, fields: Mapping[str, Any], config_path: str) -> "Clipping | None":
        """Check these two among a spec's fields, and return None if it has neither."""
        given = [key for key in ("clip_norm", "clip_value") if key in fields]
        if not given:
            return None
        if len(given) > 1:
            raise ValueError(f"{config_path}: it has both clip_norm and clip_value. Keep one of them.")
        limit = number(fields[given[0]], f"{config_path}.{given[0]}", minimum=0)
        if limit == 0:
            raise ValueError(f"{config_path}.{given[0]}: 0 would erase the gradients. For no clipping, write null.")
        return cls(config_path, given[0], limit)

    def error(self, message: str) -> ValueError:
        """Return an error that starts with the setting and its value."""
        return ValueError(f"{self.config_path}.{self.field}: {self.limit:g} {message}")

    def install(self, optimizer: Optimizer) -> None:
        """Clip before each of the optimizer's updates. A gradient scaler has unscaled the gradients by then."""
        try:
            before_each_update(optimizer, self.clip)
        except AttributeError as error:  # a wrapper that has skipped torch's constructor
            raise self.error(
                f"needs step hooks, which {type(optimizer).__name__} lacks. Use the Trainer's gradient_clip_val."
            ) from error

    def clip(self, optimizer: Optimizer) -> None:
        """Clip the optimizer's gradients now."""
        if getattr(optimizer, "grad_scale", None) is not None:
            raise self.error("can't apply, since with `fused: true` the scaler leaves gradients scaled. Remove that.")
        params = [param for param in parameters_of(optimizer) if param.grad is not None]
        if not params:
            return
        try:
            (nn.utils.clip_grad_norm_ if self.field == "clip_norm" else nn.utils.clip_grad_value_)(params, self.limit)
        except NotImplementedError as error:
            if not any(param.grad is not None and param.grad.is_sparse for param in params):
                raise
            raise self.error(
                "can't apply to sparse gradients in this torch. Give those their own optimizer."
            ) from error
