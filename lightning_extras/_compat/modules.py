"""The private names of `nn.Module` and its wrappers that parameter patterns need."""

from __future__ import annotations

from torch import nn

# The attributes under which `torch.compile`, FSDP and activation checkpointing keep the module that they wrap.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


def all_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return the children under each of their names; `named_children` gives a shared child only once."""
    return [(name, child) for name, child in module._modules.items() if child is not None]
