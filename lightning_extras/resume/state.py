"""What `AutoResume` adds to Lightning's checkpoint. `docs/checkpoint-format.md` describes each key."""

from typing import Any, TypedDict

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer
from torch import Tensor
from torchmetrics import Metric

from lightning_extras.resume.finite import NonFinite
from lightning_extras.resume.flags import Key
from lightning_extras.resume.frozen import Digests
from lightning_extras.resume.layout import Layout
from lightning_extras.resume.optimizer_config import OptimizerRecord
from lightning_extras.resume.position import Position, new_position
from lightning_extras.resume.recipe import Recipe
from lightning_extras.resume.records import EventSizes

KEY = "lightning_extras"
VERSION = 2


class RankState(TypedDict):
    """The state of one rank. `flags` is None in a state from format 1."""

    random: dict[str, Any]
    seed: int | None
    loaders: list[Position] | None
    flags: dict[Key, Any] | None
    callback_metrics: dict[str, Tensor]
    logged_sums: dict[str, dict[str, Tensor]]
    metrics: dict[str, dict[str, Any]]
    spike_windows: list[dict[str, Any]]


class RunState(TypedDict):
    """The state of a run. It holds only tensors and builtins, and every later release must read it."""

    version: int
    folder: str | None
    batch: int
    finished: bool
    stopped: bool
    optimizers: OptimizerRecord
    recipe: Recipe | None
    objectives: Recipe | None
    layout: Layout
    frozen: Digests
    nonfinite: NonFinite
    events: EventSizes
    last_reload: float
    validation_log_steps: dict[int, int]
    gradients: dict[str, Tensor]
    ranks: list[RankState]
    before_end: list[tuple[Any, ...]]
    final_weights: list[tuple[Any, ...]] | None


def read(checkpoint: dict[str, Any], path: str | None) -> RunState | None:
    """Bring our part of a checkpoint up to this release's format and return it, or None if something else wrote it."""
    state: RunState | None = checkpoint.get(KEY)
    if state is not None and state["version"] > VERSION:
        raise RuntimeError(
            f"AutoResume: {path!r} has format version {state['version']}, and this release reads up to {VERSION}. "
            "Upgrade lightning-extras."
        )
    if state is not None and state["version"] == 1:
        _migrate_from_1(checkpoint[KEY])
    if state is not None:
        state.setdefault("nonfinite", {})
    return state


def _migrate_from_1(state: dict[str, Any]) -> None:
    """Add format 2's keys, with values that claim nothing, so that nothing is taken for a change."""
    state.update(version=2, folder=None, recipe=None, objectives=None, frozen={}, events={})
    state.update(before_end=[], final_weights=None)
    optimizers = state["optimizers"]
    optimizers.update(built={}, limits=None)
    if optimizers["source"] == "objects":
        optimizers.update(built=optimizers["settings"], settings={})
    for rank in state["ranks"]:
        rank.update(flags=None, spike_windows=[])
        if rank["loaders"] is not None:
            rank["loaders"] = [{**new_position(), **position} for position in rank["loaders"]]


def metrics_of(trainer: Trainer) -> dict[str, Metric]:
    """Return the torchmetrics objects in the module, by their paths."""
    return {name: module for name, module in trainer.lightning_module.named_modules() if isinstance(module, Metric)}


def is_out_of_time(timers: list[Timer]) -> bool:
    """Return whether `max_time` has passed."""
    remaining = [timer.time_remaining() for timer in timers]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)
