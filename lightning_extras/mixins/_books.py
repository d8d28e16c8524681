"""Where running sums live: a module has templates, and each stage and loader a book of their forks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_extras.distributed import gather
from lightning_extras.losses.tracker import LossTracker
from lightning_extras.outputs.sums import Means

_TEMPLATES = "_lx_trackers"
# What a module has before it sets anything: terms can be added, and means logged, without a loss.
_DEFAULTS: dict[str, Callable[[], Tracker]] = {
    "losses": lambda: LossTracker(None, None, None, weights_path="weights"),
    "means": Means,
}


class Tracker(Protocol):
    """Running sums for named values."""

    def clone(self) -> Tracker: ...
    def compute(self) -> dict[str, Tensor]: ...
    def reset(self) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any], device: torch.device) -> None: ...


def set_template(module: object, kind: str, tracker: Tracker) -> None:
    """Give a module the tracker that each stage and loader forks. It is no submodule, so it has no saved state."""
    vars(module)[_TEMPLATES] = {**vars(module).get(_TEMPLATES, {}), kind: tracker}


def template(module: object, kind: str) -> Any:
    """Return a module's tracker of this kind, or None."""
    found = vars(module).get(_TEMPLATES, {}).get(kind)
    if found is None and kind in _DEFAULTS:
        set_template(module, kind, found := _DEFAULTS[kind]())
    return found


class Book:
    """The trackers of one stage and loader, by `<path of the submodule>:<kind>`, each after its template."""

    def __init__(self, stage: str, loader: int | None) -> None:
        self.stage, self.loader = stage, loader
        self.trackers: dict[str, tuple[Tracker, Tracker]] = {}
        self.is_logged = False
        self.repeat: tuple[int, int] | None = None

    def tracker(self, key: str, source: Tracker) -> Tracker:
        if key not in self.trackers or self.trackers[key][0] is not source:
            self.trackers[key] = source, source.clone()
        return self.trackers[key][1]

    def find(self, key: str, root: nn.Module) -> Tracker | None:
        path, _, kind = key.rpartition(":")
        source = template(dict(root.named_modules()).get(path, root), kind)
        return None if source is None else self.tracker(key, source)

    def compute(self, root: nn.Module) -> dict[str, Tensor]:
        values: dict[str, Tensor] = {}
        for key in sorted({key for keys in gather(list(self.trackers)) for key in keys}):  # the same on every rank
            tracker = self.trackers[key][1] if key in self.trackers else self.find(key, root)
            computed = {} if tracker is None else tracker.compute()
            for name in computed.keys() & values.keys():
                raise ValueError(f"Two values would be logged as '{self.stage}_{name}'. Rename a metric or a term.")
            values |= computed
        return values

    def reset(self) -> None:
        for _, tracker in self.trackers.values():
            tracker.reset()
