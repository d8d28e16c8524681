"""Bring checkpoints of format 1 (release 0.1.0) and format 2 (release 0.2.0) up to today's.

What an old format doesn't record is left out, and so counts as unchanged. `tests/stored/` holds samples.
"""

import functools
import itertools
import json
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_extras._migrate.pickles import EMPTY_LOSS_SUMS
from lightning_extras._utils.messages import is_credential
from lightning_extras._utils.nests import apply_diff
from lightning_extras.checkpoints.reading import CONFIG_KEY, STATE_KEY, SUMS_KEY, VERSION
from lightning_extras.config.descriptions import RunConfig, Section, add_hyperparameter
from lightning_extras.timing.run_length import pace_of

_FROM_FORMAT_1 = "from_format_1"  # marks a record of the optimizers for `upgrade_optimizers`
_POSITION: dict[str, Any] = {
    "order": None,
    "cut": None,
    "head": [],
    "draws": 0,
    "parts": {},
    "parts_at_start": {},
    "sampler_seed": None,
}
_POSITION_KEYS = {
    "cut": "rebatch_point",
    "head": "first_indices",
    "parts": "sampler_states",
    "parts_at_start": "sampler_states_at_start",
}


def upgrade(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Bring our parts of a checkpoint up to today's format, in place, and return it. A newer format raises."""
    for key, field in ((STATE_KEY, "version"), (CONFIG_KEY, "version"), (SUMS_KEY, "format")):
        if (version := checkpoint.get(key, {}).get(field, VERSION)) > VERSION:
            raise RuntimeError(
                f"The checkpoint has format version {version}, and this release reads up to {VERSION}. "
                "Upgrade lightning-extras."
            )
    if checkpoint.get(STATE_KEY, {}).get("version") == 1:
        _from_format_1(checkpoint)
    if checkpoint.get(STATE_KEY, {}).get("version") == 2:
        _from_format_2(checkpoint)
    if checkpoint.get(SUMS_KEY, {}).get("format") in (1, 2):
        _upgrade_sums(checkpoint[SUMS_KEY])
    return checkpoint


def upgrade_optimizers(old: Any, now: Any, describe_again: Callable[[], dict[str, Any]]) -> Any:
    """Return an old record of the optimizers in the words of the record `now`, wherever both mean the same.

    Format 1 took a lone `class_path` or `_target_` for a label, and knew a sequence such as a `range` only by its type.
    It described the optimizers after other callbacks had changed them, as `describe_again` does.
    """
    if not old.get(_FROM_FORMAT_1):
        return old
    old, name, later = dict(old), now["settings"].get("name"), describe_again()
    if old["settings"] in ({"class_path.name": name}, {"_target_.name": name}):
        old["settings"] = {"name": name}
    for section in ("settings", "built"):
        old[section] = dict(old[section])
        for key, new in now[section].items():
            is_sequence = type(old[section].get(key)) is str and type(new) is list
            if is_sequence or (key in later and key in old[section] and old[section][key] == later[key]):
                old[section][key] = new
    return old


def _from_format_1(checkpoint: dict[str, Any]) -> None:
    state = checkpoint[STATE_KEY]
    state.update(version=2, folder=None, recipe=None, before_end=[], final_weights=None)
    optimizers = state["optimizers"]
    optimizers.update({"built": {}, _FROM_FORMAT_1: True})
    if optimizers["source"] == "objects":
        optimizers.update(built=optimizers["settings"], settings={})
    for rank in state["ranks"]:
        rank["loaders"] = rank["loaders"] and [_POSITION | position for position in rank["loaders"]]
    if state["finished"] and state["batch"]:  # it counted an epoch that a limit had cut short, which a longer run needs
        path = ("loops", "fit_loop", "epoch_progress")
        progress = functools.reduce(operator.getitem, path, checkpoint)
        state["before_end"].append((("epoch",), checkpoint["epoch"] - 1))
        for span, count in itertools.product(("total", "current"), ("processed", "completed")):
            state["before_end"].append(((*path, span, count), progress[span][count] - 1))


def _from_format_2(checkpoint: dict[str, Any]) -> None:
    old = checkpoint[STATE_KEY]
    state = _state_by_parts(old)
    if old["before_end"]:  # some of these edits name the old keys
        earlier = _state_by_parts(apply_diff(checkpoint, old["before_end"])[STATE_KEY])
        state["before_end"] = [edit for edit in old["before_end"] if edit[0][0] != STATE_KEY]
        state["before_end"].append(((STATE_KEY,), earlier))
    program = {} if old["recipe"] is None else _sections_of(old["recipe"])
    if "dataset length" in old["layout"]:
        program["rows"] = {"dataset length": old["layout"]["dataset length"]}
    built = old["optimizers"]["built"]
    if "optimizers" in built:
        built["optimizers"] = [name.replace("MultiOptimizer", "CombinedOptimizer") for name in built["optimizers"]]
    checkpoint[CONFIG_KEY] = {"version": 3, "optimizers": old["optimizers"], "program": json.dumps(program)}
    checkpoint[STATE_KEY] = state
    _add_pace(checkpoint, pace_of(old["layout"]))


def _add_pace(checkpoint: dict[str, Any], pace: tuple[Any, ...] | None) -> None:
    """The schedules didn't record the steps of an epoch."""
    for schedule in checkpoint.get("lr_schedulers", []):
        if "lx_format" in schedule and schedule["position"]:
            schedule["position"]["pace"] = pace
    for optimizer in checkpoint.get("optimizer_states", []):
        for group in optimizer.get("param_groups", []):
            if "lx_position" in group:
                group["lx_pace"] = pace, ()


def _state_by_parts(old: dict[str, Any]) -> dict[str, Any]:
    kept = ("folder", "batch", "finished", "stopped", "final_weights", "frozen", "nonfinite", "gradients")
    state: dict[str, Any] = {key: old.get(key) for key in kept}
    state.update(version=3, validation=None, before_end=[], model_checkpoints={}, ranks=[])
    state["loop"] = {key: old[key] for key in ("last_reload", "validation_log_steps")}
    for rank in old["ranks"]:
        new = {key: rank.get(key) for key in ("random", "callback_metrics", "metrics", "spike_windows")}
        new["logged"] = {"sums": rank["logged_sums"], "calls": {}}
        positions = rank["loaders"] and [
            {_POSITION_KEYS.get(key, key): value for key, value in position.items()} for position in rank["loaders"]
        ]
        new["data"] = {"seed": rank["seed"], "positions": positions, "layout": old["layout"], "dataset_lengths": None}
        state["ranks"].append(new)
    if old["ranks"][0].get("flags") is not None:
        first, *others = (_slots_of(rank["flags"]) for rank in old["ranks"])
        lost = ["the loss or the metrics that a hook had set"] if old.get("objectives") else []
        state["attributes"] = {"values": first, "lost": lost, "misfits": [], "other_ranks": others}
    return state


def _slots_of(flags: dict[tuple[str, str], Any]) -> dict[tuple[str, ...], dict[str, Any]]:
    """Format 2 saved plain attributes by their name and the path of their layer, parameter, sampler or dataset."""
    values: dict[tuple[str, ...], dict[str, Any]] = {}
    for (owner, name), value in flags.items():
        if name == "requires_grad":
            owner, _, param = owner.rpartition(".")
            name = f"{param}.requires_grad"
        path = (owner,) if owner.startswith("<") else ("module", *filter(None, owner.split(".")))
        values.setdefault(path, {})[name] = value
    return values


def _sections_of(recipe: Section) -> RunConfig:
    """Sort format 2's flat `recipe`, whose hyperparameters are values and not digests, into sections."""
    sections: RunConfig = {"losses": {}, "metrics": {}, "hparams": {}, "incidental": {}}
    for key, value in recipe.items():
        if key.startswith(("hparams.", "data.")):
            add_hyperparameter(sections, key, value, described=value)
        elif not is_credential(key, value):
            is_given = re.search(r"(^|\.)loss($|\.| weights)", key) and not re.search(r"(^|[._])metrics[.']", key)
            is_loss_layer = isinstance(value, dict) and hasattr(nn, value["class"])
            sections["losses" if is_given or is_loss_layer else "metrics"][key] = value
    return sections


def _upgrade_sums(sums: dict[str, Any]) -> None:
    """Format 1 had no factors of the losses, and a confusion matrix for `iou`. Only `iou` loads the added counts."""
    sums["format"] = 3
    for key, state in (item for rank in (*sums["ranks"], *sums.get("recent", ())) for item in rank.items()):
        if key.endswith(":losses") and state:
            state.update(EMPTY_LOSS_SUMS | state)
        for metric in state.get("metrics", {}).values() if key.endswith(":metrics") else ():
            metric["multiclass"] = None
            for saved in (metric.get("states") or {}).values():
                if "confmat" in saved and saved["confmat"].ndim == 2:
                    matrix = saved["confmat"]
                    saved["counts"] = torch.stack([matrix.diagonal(), matrix.sum(0), matrix.sum(1)])
