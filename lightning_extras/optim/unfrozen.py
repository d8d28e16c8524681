"""Average the gradients that DDP leaves alone: those of parameters that were frozen when it wrapped the model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from lightning_extras._compat import loop
from lightning_extras._compat.loop import Point
from lightning_extras._compat.patching import has_name


@contextlib.contextmanager
def averaging_unfrozen(trainer: Trainer) -> Iterator[None]:
    """Enter this before the strategy is set up. Where two callbacks do, the first one's block does the work."""
    frozen: list[Tensor] = []

    def wrap(original: Callable[[], None]) -> None:
        original()
        if isinstance(trainer.model, DistributedDataParallel):
            ignored, params = trainer.model.parameters_to_ignore, trainer.lightning_module.named_parameters()
            frozen[:] = [param for name, param in params if not param.requires_grad and name not in ignored]

    def backward(original: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        loss = original(*arguments, **options)
        model: Any = trainer.model
        if frozen and model.require_backward_grad_sync:
            _average([param for param in frozen if param.requires_grad], model.process_group)
        return loss

    with contextlib.ExitStack() as patches:
        if has_name(trainer, Point.WRAP_IN_DDP.value) and not loop.is_intercepted(trainer, Point.WRAP_IN_DDP):
            patches.enter_context(loop.around(trainer, Point.WRAP_IN_DDP, wrap))
            patches.enter_context(loop.around(trainer, Point.BACKWARD, backward))
        yield


@torch.no_grad()
def _average(params: list[Tensor], group: Any) -> None:
    """A rank may lack a gradient that another has. Only such a rank waits for the device, to find that out."""
    if not params:
        return
    own = torch.tensor([param.grad is not None for param in params], dtype=torch.int32, device="cpu")
    lacks_some, counts = not own.all(), own.to(params[0].device, non_blocking=True)
    distributed.all_reduce(counts, group=group)
    pending = []
    for param, count in zip(params, counts.tolist() if lacks_some else [1] * len(params), strict=True):
        if count:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad.div_(group.size())
            pending.append(distributed.all_reduce(param.grad, group=group, async_op=True))
    for work in pending:
        work.wait()
