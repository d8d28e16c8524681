"""Notice at the first save what a resume would refuse to load, which it would otherwise do only after the kill."""

from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn

from lightning_extras.config.nests import map_leaves

_PLAIN = (type(None), bool, int, float, complex, str, bytes, set, torch.dtype, torch.device, torch.Size)


def warn_of_unloadable_state(checkpoint: dict[str, Any]) -> None:
    """Warn if an optimizer's state holds an object that torch's safe loader doesn't know."""
    allowed = [item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals()]
    unknown: set[str] = set()

    def note(leaf: Any) -> None:
        if not isinstance(leaf, torch.Tensor) and type(leaf) not in (*_PLAIN, *allowed):
            unknown.add(type(leaf).__name__)

    map_leaves(note, checkpoint.get("optimizer_states"))
    if unknown:
        rank_zero_warn(
            f"AutoResume: the optimizer's state holds a {min(unknown)}, which torch doesn't load by default, so a "
            "resume would fail. If you trust the folder, call trainer.fit(..., weights_only=False)."
        )
