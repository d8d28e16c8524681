"""What surrounds an optimizer's step: closures, hooks between the backward pass and the update, and clipping."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_extras._compat.torch_internals import multiply_all, norms_of
from lightning_extras._utils.devices import is_readable, widest_float
from lightning_extras.config.values import number
from lightning_extras.optim.inspection import may_read_the_loss, needs_closure, parameters_of, starts_from_a_gradient

Action = Callable[[Optimizer], None]
_LARGEST_TO_SQUARE = 2.0**40  # in float32, even for billions of values


def before_each_update(optimizer: Optimizer, action: Action) -> None:
    """Call `action(optimizer)` at the start of each step or, if the step has a closure, after each call of that."""
    optimizer.register_step_pre_hook(partial(_before_step, action))


def evaluate_before_each_step(optimizer: Optimizer) -> None:
    """Call each step's closure once before the step, for an optimizer such as SAM, which starts from a gradient."""
    optimizer.register_step_pre_hook(_evaluate)


def _closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("closure")


def _before_step(action: Action, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (closure := _closure_of(args, kwargs)) is None:
        action(optimizer)
        return None
    return args[:1], kwargs | {"closure": partial(_after_closure, closure, action, optimizer)}


def _after_closure(closure: Callable[[], Any], action: Action, optimizer: Optimizer) -> Any:
    loss = closure()
    action(optimizer)
    return loss


def _evaluate(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (closure := _closure_of(args, kwargs)) is not None:
        closure()


CLOSURE_WITH_SCALER = (
    "precision: {} evaluates the loss several times in a step, which a gradient scaler doesn't allow. "
    "Use '32-true' or 'bf16-mixed'."
)
CLOSURE_WITH_ACCUMULATION = (
    "accumulate_grad_batches: {} evaluates the loss several times in a step, and would see only the last batch. "
    "Use 1, with larger batches."
)


class ClosureSteps:
    """The steps of one update. The closure is evaluated before the first, and again only where an optimizer asks.

    `after_repeat` is called with an optimizer after each evaluation that it has asked for.
    """

    def __init__(
        self, closure: Callable[[], Any] | None, after_repeat: Callable[[Optimizer], None] = lambda optimizer: None
    ) -> None:
        self._closure, self._after_repeat = closure, after_repeat
        self._losses: list[Any] = []

    @property
    def loss(self) -> Any:
        """The result of the first evaluation, or None."""
        return self._losses[0] if self._losses else None

    def step(self, optimizer: Optimizer) -> None:
        """Step one optimizer."""
        if self._closure is None:
            optimizer.step()
            return
        evaluates_first = needs_closure(optimizer) and not starts_from_a_gradient(optimizer)
        if not self._losses and not evaluates_first:
            self._losses.append(self._closure())
        if needs_closure(optimizer):
            optimizer.step(partial(self._repeat, self._closure, optimizer))
        elif may_read_the_loss(optimizer):
            optimizer.step(closure=self._first_call_free(self._closure, optimizer))
        else:
            optimizer.step()

    def _repeat(self, closure: Callable[[], Any], optimizer: Optimizer) -> Any:
        self._losses.append(closure())
        self._after_repeat(optimizer)
        return self._losses[-1]

    def _first_call_free(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        """Return a closure whose first call gives the last loss, unless the optimizer has cleared those gradients."""
        is_unused = True
        some_param = next((param for param in parameters_of(optimizer) if param.grad is not None), None)

        def call() -> Any:
            nonlocal is_unused
            is_known, is_unused = is_unused and (some_param is None or some_param.grad is not None), False
            return self._losses[-1] if is_known else self._repeat(closure, optimizer)

        return call


@dataclass(frozen=True)
class Clipping:
    """The `field` "clip_norm" or "clip_value" of the optimizer at `config_path`, with its `limit`."""

    config_path: str
    field: str
    limit: float

    @classmethod
    def read(cls, fields: Mapping[str, Any], config_path: str) -> "Clipping | None":
        """Check a spec's `clip_norm` and `clip_value`, and return None if it has neither."""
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
            (_clip_norm if self.field == "clip_norm" else nn.utils.clip_grad_value_)(params, self.limit)
        except NotImplementedError as error:
            if not any(param.grad is not None and param.grad.is_sparse for param in params):
                raise
            raise self.error(
                "can't apply to sparse gradients in this torch. Give those their own optimizer."
            ) from error


def _clip_norm(params: list[Tensor], limit: float) -> None:
    """Do what torch's `clip_grad_norm_` does. Its norm overflows in the gradients' own type, which erases them all."""
    grads = [param.grad for param in params if param.grad is not None]
    total = nn.utils.get_total_norm(grads) if is_readable(grads[0]) else None
    if total is None or total.isinf():
        device = grads[0].device
        if widest_float(device) is torch.float32:  # a gradient this large is clipped anyway
            largest = nn.utils.get_total_norm(grads, math.inf).float()
            multiply_all(grads, (_LARGEST_TO_SQUARE / largest).clamp(max=1))
        norms = torch.stack([norm.to(device) for norm in norms_of(grads, widest_float(device))])
        total = torch.linalg.vector_norm(norms)
        if total.dtype is not grads[0].dtype:
            total = total.clamp(max=torch.finfo(torch.float32).max).float()
    nn.utils.clip_grads_with_norm_(params, limit, total)
