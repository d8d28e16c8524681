"""Save and restore the samplers and datasets of a train loader that have a `state_dict`, and its generators."""

import copy
import itertools
import numbers
import pickle
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_extras._utils.arrays import pack, unpack
from lightning_extras._utils.messages import warn_on_rank_zero
from lightning_extras._utils.nests import is_same
from lightning_extras.resume.attributes.kinds import Kind, kind_of, package_of
from lightning_extras.resume.attributes.scan import Named
from lightning_extras.resume.attributes.slots import fields_of
from lightning_extras.resume.attributes.tracker import Tracker
from lightning_extras.resume.data.holders import Generators, holders_in
from lightning_extras.resume.data.kinds import has_plain_state, is_stateful, length_of, parts_of, torch_generators
from lightning_extras.resume.loadable import save_and_load

GENERATORS, ATTRIBUTES = "generators", "attributes"
_MAX_TRIAL = 10**7  # indices; an endless sampler may claim any length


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


class _PlainSamplers:
    """Lists a loader's samplers that have no state, for a `Tracker` of their numbers and indices."""

    def __init__(self, loader: Any) -> None:
        self.module, self._loader = nn.Module(), loader
        self.unloadable: dict[int, str] = {}

    def __call__(self) -> list[Named]:
        samplers = holders_in(getattr(self._loader, "sampler", None), getattr(self._loader, "batch_sampler", None))
        return [
            Named((name,), sampler, self._read)
            for name, sampler in samplers.items()
            if hasattr(sampler, "__iter__") and kind_of(type(sampler)) is Kind.HOLDER and not is_stateful(sampler)
        ]

    def _read(self, sampler: Any) -> dict[str, Any]:
        fields = {name: value for name, value in fields_of(sampler).items() if value is not self._loader.dataset}
        if package_of(type(sampler)) == "torch":  # whose epoch Lightning sets
            return {name: fields[name] for name in fields.keys() & {"weights"}}
        return {name: value for name, value in fields.items() if _are_numbers(value)}


def _are_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return not value or _are_numbers(next(iter(value.values() if isinstance(value, dict) else value)))
    return value is None or isinstance(value, numbers.Number) or kind_of(type(value)) is Kind.ARRAY


class SamplerStates:
    """The outermost samplers and datasets with a state in one loader, by the names of their classes.

    A stream is among them only if workers read it. Its state then says where an epoch begins, and not where it stands.
    Unless the loader is `stateful` as a whole, they also have its generators that are not seeded for each epoch, and
    the numbers and indices that have changed in a sampler without a state.
    """

    def __init__(self, loader: Any, *, stateful: bool) -> None:
        self._parts: dict[str, Any] = {}
        self._loader, self._saves_generators = loader, isinstance(loader, DataLoader) and not stateful
        self._attributes = Tracker(_PlainSamplers(loader if self._saves_generators else None))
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
        states = {name: pack(part.state_dict()) for name, part in self._parts.items()}
        own = {GENERATORS: self._generators().state_dict(), ATTRIBUTES: self._attributes.changes()["values"]}
        return states | {key: copy.deepcopy(state) for key, state in own.items() if state}

    def _load_the_rest(self, states: dict[str, Any]) -> None:
        self._attributes.restore(states.get(ATTRIBUTES, {}), torch.device("cpu"))
        self._generators().load_state_dict(states.get(GENERATORS, {}))

    def _generators(self) -> Generators:
        """They are looked for each time, since a hook may have given the dataset another transform."""
        return Generators(*[self._loader] * self._saves_generators, others=torch_generators(self._loader))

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
        self._load_the_rest(states)

    def load_in_pass(self, states: dict[str, Any]) -> None:
        """Load what the replay of a pass has not brought back, such as sample weights that training has updated."""
        for name in self._differing(states):
            self._parts[name].load_state_dict(unpack(states[name]))
        self._load_the_rest(states)

    def _differing(self, states: dict[str, Any]) -> list[str]:
        now = {name: pack(part.state_dict()) for name, part in self._parts.items()}
        return [name for name in now if name in states and not is_same(now[name], states[name])]
