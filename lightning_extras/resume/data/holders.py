"""Find the datasets, samplers and transforms in a loader, and the random generators that they hold."""

import collections
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_extras._utils.random_state import (
    GENERATORS,
    derive_seed,
    draw_seed,
    generator_state,
    new_generator,
    seed_generator,
    set_generator_state,
)
from lightning_extras.resume.attributes.kinds import CONTAINERS, Kind, holds_resource, kind_of
from lightning_extras.resume.data.kinds import parts_of

_MAX_ITEMS = 64  # a longer container holds data
_MAX_DEPTH = 6  # of helper objects below a dataset or a sampler


def holders_in(*roots: Any) -> dict[str, Any]:
    """Return the objects with attributes at and below some loaders or datasets, named by their classes."""
    found: dict[str, Any] = {}
    twins: collections.Counter[str] = collections.Counter()
    seen, queue = set(), collections.deque((root, 0) for root in roots)
    while queue:
        holder, depth = queue.popleft()
        if id(holder) in seen or not hasattr(holder, "__dict__") or inspect.isroutine(holder):
            continue
        seen.add(id(holder))
        queue += [(part, 0) for part in parts_of(holder)]
        if isinstance(holder, DataLoader):
            queue.append((holder.collate_fn, 1))
            continue
        name = type(holder).__name__
        found[f"{name} {twins[name]}" if twins[name] else name] = holder
        twins[name] += 1
        if depth < _MAX_DEPTH:
            queue += [(value, depth + 1) for _, value in _values_in(holder) if _is_helper(value)]
    return found


def _is_helper(value: Any) -> bool:
    """A `LightningModule` or a data module in a dataset is no part of the data."""
    kind = type(value)
    is_helper = kind_of(kind) is Kind.HOLDER and not issubclass(kind, CONTAINERS) and not hasattr(kind, "prepare_data")
    return issubclass(kind, Dataset | Sampler) or (is_helper and not holds_resource(value))


def _values_in(holder: Any) -> Iterator[tuple[str, Any]]:
    """Yield each attribute, and each item of the short containers among them, with its dotted name."""
    queue = collections.deque(vars(holder).items())
    while queue:
        name, value = queue.popleft()
        if not isinstance(value, list | tuple | dict):
            yield name, value
        elif len(value) <= _MAX_ITEMS and name.count(".") < 2:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            queue += [(f"{name}.{key}", item) for key, item in items]


class Generators:
    """The random generators at and below some loaders or datasets, but for the `others`."""

    def __init__(self, *roots: Any, others: Any = ()) -> None:
        self._holders = holders_in(*roots)
        self._found = {
            f"{title}.{name}": value
            for title, holder in self._holders.items()
            for name, value in _values_in(holder)
            if type(value) in GENERATORS and not any(value is other for other in others)
        }

    def __bool__(self) -> bool:
        return bool(self._found)

    def state_dict(self) -> dict[str, Any]:
        """Return each one's state, by its holder and its name."""
        return {name: generator_state(generator) for name, generator in self._found.items()}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """Put the states back. A generator that its holder makes at its first use is made now."""
        for name, state in states.items():
            title, _, attribute = name.partition(".")
            if name in self._found:
                set_generator_state(self._found[name], state)
            elif title in self._holders and attribute.isidentifier() and state.get("is_cpu", True):
                made = self._found[name] = new_generator(state, torch.device("cpu"))
                vars(self._holders[title])[attribute] = made

    def draw(self) -> dict[str, float]:
        """Return a number from each, by its name."""
        return {name: draw_seed(generator) for name, generator in self._found.items()}

    def seed(self, seed: int, draws: dict[str, float] | None = None) -> None:
        """Give each a state that depends only on `seed` and its name, or else on its number among the `draws`."""
        for name, generator in self._found.items():
            seed_generator(generator, derive_seed(seed, name if draws is None else draws[name]))
