"""Where a train loader stands."""

import warnings
from typing import Any, TypedDict

from lightning_extras.resume.sample_order import Cut, Order

# `docs/checkpoint-format.md` describes each key.
Position = TypedDict(
    "Position",
    {
        "pass": int,
        "batch": int,
        "state": Any,
        "order": Order | None,
        "cut": Cut | None,
        "head": list[int],
        "draws": int,
        "parts": dict[str, Any],
        "parts_at_start": dict[str, Any],
        "sampler_seed": int | None,
    },
)


def new_position(batch: int = 0, state: Any = None) -> Position:
    """Return a position in an epoch's first pass, of which nothing is known but this."""
    return {
        "pass": 0,
        "batch": batch,
        "state": state,
        "order": None,
        "cut": None,
        "head": [],
        "draws": 0,
        "parts": {},
        "parts_at_start": {},
        "sampler_seed": None,
    }


def samples_done(position: Position, samples_in_a_batch: int) -> int:
    """Return the samples of a pass that are done. For a stream with a cut, they count from its old batches on."""
    cut = position["cut"]
    if cut is None:
        return position["batch"] * samples_in_a_batch
    return cut["samples"] + (position["batch"] - cut["batch"]) * samples_in_a_batch


def check_head(saved: Position, head: list[Any]) -> None:
    """Warn if a resumed pass begins with other indices than it did."""
    if any(old != new for old, new in zip(saved["head"], head, strict=False)):
        order = saved["order"]
        done = f"{saved['batch']} batches"
        if order is not None:
            done = f"{saved['batch'] * order['batch_size'] * (order['ranks'] or 1)} samples"
        if saved["cut"] is not None:
            done = f"{saved['cut']['samples']} samples"
        warnings.warn(
            f"AutoResume: the sampler's order differs from the one that this epoch began with, so up to {done} may be "
            "seen twice and as many skipped. Give the sampler a state_dict, or draw from the global generators.",
            stacklevel=1,
        )
