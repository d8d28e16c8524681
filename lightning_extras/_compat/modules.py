"""The private names and the patch that parameter patterns and initializers need of torch's modules."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

# The attributes under which `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
# If one is renamed, it shows in parameter names, and a pattern that then matches nothing raises.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def replace_reset_parameters(layer: nn.Module, reset: Callable[..., None], *arguments: Any) -> None:
    """Have the layer's `reset_parameters()` call `reset(original, *arguments)`. `original` may be None."""
    vars(layer)["reset_parameters"] = functools.partial(reset, getattr(layer, "reset_parameters", None), *arguments)
