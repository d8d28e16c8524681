"""Put the masks of `torch.nn.utils.prune` and `ModelPruning` back on their layers."""

from typing import Any

from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor
from torch.nn.utils import prune

from lightning_extras._compat.callbacks import callbacks_of, lottery_tickets
from lightning_extras._compat.torch_internals import pruned_names
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart


class Pruning(StatePart):
    """Which parameters are pruned, and the first weights that the lottery ticket sets them back to.

    The masks and the unmasked weights are attributes of their layers, and are saved as such.
    """

    key = "pruning"
    phase = Phase.FIRST_EPOCH

    def state_dict(self, save: SavePoint) -> dict[str, Any] | None:
        pruned = [(path, name) for path, layer in self.module.named_modules() for name in pruned_names(layer)]
        # Lightning doesn't copy a ticket that is on the parameter's device, so the two are one from then on.
        tickets = [None if param.data_ptr() == first.data_ptr() else first.detach() for param, first in self._tickets()]
        return {"pruned": pruned, "tickets": tickets} if pruned or tickets else None

    def load_state_dict(self, state: dict[str, Any]) -> None:
        layers = dict(self.module.named_modules())
        for path, name in state["pruned"]:
            if path in layers and name not in pruned_names(layers[path]):
                prune.identity(layers[path], name)
        for (param, first), saved in zip(self._tickets(), state["tickets"], strict=False):
            first.data = param.data if saved is None else saved.to(first, copy=True)

    def _tickets(self) -> list[tuple[Tensor, Tensor]]:
        return [pair for callback in callbacks_of(self.trainer, ModelPruning) for pair in lottery_tickets(callback)]
