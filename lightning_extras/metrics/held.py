"""Hold small batches back, and count many at once. For a few hundred scores, a call costs far more than its work."""

import torch
from torch import Tensor

from lightning_extras.outputs.structure import OutputBatch

_MAX_SCORES = 1 << 13  # in one batch
_MAX_BATCHES = 64


class HeldBatches:
    """Copies of batches that have one form, and neither a mask nor weights."""

    def __init__(self) -> None:
        self._form: tuple[object, ...] | None = None  # of the latest batch, whether it was held or not
        self._outputs: list[Tensor] = []
        self._targets: list[Tensor] = []

    def hold(self, batch: OutputBatch) -> bool:
        """Keep the batch if it is small and like the one before, which has had its checks. Else the caller adds it."""
        outputs, targets, _, mask = batch
        form = outputs.shape, targets.shape, outputs.dtype, targets.dtype, outputs.device
        is_like_last, self._form = form == self._form, form
        if not is_like_last or mask is not None or len(self._outputs) == _MAX_BATCHES:
            return False
        if outputs.numel() > _MAX_SCORES or not outputs.ndim or outputs.shape[:1] != targets.shape[:1]:
            return False
        self._outputs.append(outputs.detach().clone())
        self._targets.append(targets.clone())
        return True

    def take(self) -> OutputBatch | None:
        """Return the held batches as one, and forget them."""
        if not self._outputs:
            return None
        batch = OutputBatch(torch.cat(self._outputs), torch.cat(self._targets), None, None)
        self._outputs, self._targets = [], []
        return batch
