"""Save and restore the samplers and datasets of a train loader that have a `state_dict`."""

import copy
import itertools
import pickle
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset

from lightning_extras._utils.messages import warn_on_rank_zero
from lightning_extras._utils.nests import copy_nest, is_same
from lightning_extras.resume.data.kinds import has_plain_state, is_stateful, length_of, parts_of
from lightning_extras.resume.loadable import save_and_load

_NUMPY = "lx_numpy"
_MAX_TRIAL = 10**7  # indices; an endless sampler may claim any length


def pack(state: Any) -> Any:
    """Return a copy of a state with tensors in place of NumPy's numbers, which torch's safe loader refuses."""

    def pack_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biuf":
            return {_NUMPY: torch.tensor(np.array(leaf))}
        return copy.deepcopy(leaf)

    return copy_nest(pack_leaf, state)


def unpack(state: Any) -> Any:
    """Return a copy of the state that `pack` was given.

    >>> unpack(pack({"order": np.arange(2), "done": [1]}))
    {'order': array([0, 1]), 'done': [1]}
    """
    if isinstance(state, dict):
        if _NUMPY in state:
            return state[_NUMPY].numpy().copy()[()]
        copied = copy.copy(state)
        for key, item in state.items():
            copied[key] = unpack(item)
        return copied
    return type(state)(map(unpack, state)) if type(state) in (list, tuple) else copy.deepcopy(state)


def can_be_stored(part: Any) -> bool:
    """Return whether a checkpoint with this object's state would open safely, and warn if not."""
    try:
        save_and_load(pack(part.state_dict()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError, NotImplementedError):
        warn_on_rank_zero(
            f"AutoResume: the state of {type(part).__name__} is not saved, so a resume may not be exact. Its "
            "state_dict failed, or holds what torch's safe loader refuses. Return tensors, arrays and builtins."
        )
        return False
    return True


class SamplerStates:
    """The outermost samplers and datasets with a state in one loader, by the names of their classes.

    A stream is among them only if workers read it. Its state then says where an epoch begins, and not where it stands.
    """

    def __init__(self, loader: Any) -> None:
        self._parts: dict[str, Any] = {}
        seen, queue = set(), [] if is_stateful(loader) else parts_of(loader)
        while queue:
            part = queue.pop(0)
            if id(part) in seen or (isinstance(part, IterableDataset) and not getattr(loader, "num_workers", 0)):
                continue
            seen.add(id(part))
            if not has_plain_state(part):
                queue += parts_of(part)
            elif can_be_stored(part):
                twins = sum(type(other) is type(part) for other in self._parts.values())
                self._parts[f"{type(part).__name__} {twins}"] = part

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of each part's state."""
        return {name: pack(part.state_dict()) for name, part in self._parts.items()}

    def load_before_pass(self, states: dict[str, Any]) -> None:
        """Load states that were taken between two passes."""
        for name in self._differing(states):
            part = self._parts[name]
            part.load_state_dict(unpack(states[name]))
            if (length := length_of(part)) is not None and hasattr(part, "__iter__") and not isinstance(part, Dataset):
                # After a load, some samplers finish the earlier pass, as torchdata's do. That is then used up here.
                length = min(length, _MAX_TRIAL)
                if 0 < length == sum(1 for _ in itertools.islice(part, length)):
                    part.load_state_dict(unpack(states[name]))

    def load_in_pass(self, states: dict[str, Any]) -> None:
        """Load what the replay of a pass has not brought back, such as sample weights that training has updated."""
        for name in self._differing(states):
            self._parts[name].load_state_dict(unpack(states[name]))

    def _differing(self, states: dict[str, Any]) -> list[str]:
        now = self.state_dict()
        return [name for name in now if name in states and not is_same(now[name], states[name])]
