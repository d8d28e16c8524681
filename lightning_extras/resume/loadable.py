"""Notice at the first save what a resume would refuse to load, which it would otherwise do only after the kill."""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

import torch

from lightning_extras.config.errors import list_some, shown
from lightning_extras.config.nests import copy_nest

_HYPERPARAMETERS = {
    "hyper_parameters": "the hyperparameter",
    "datamodule_hyper_parameters": "the data module's hyperparameter",
}
_PARTS = {"optimizer_states": "the optimizer's state", "lr_schedulers": "a scheduler's state"}


def describe_unloadable(checkpoint: dict[str, Any]) -> str | None:
    """Return a warning if torch's safe loader would refuse any part of the checkpoint, or else None."""
    found = [(key, title, name) for key, title, part in _parts(checkpoint) if (name := _refused_class(part))]
    if not found:
        return None
    faults = list_some([f"{title} holds a {name}" for _, title, name in found])
    fix = "If you trust the folder, call trainer.fit(..., weights_only=False)."
    if any(key in _HYPERPARAMETERS for key, _, _ in found):
        fix = (
            "Give save_hyperparameters only dicts, lists, text and numbers (as from OmegaConf.to_container), or have "
            f"it `ignore` the rest. {fix}"
        )
    return f"AutoResume: a resume would fail, since {faults}, which torch doesn't load by default.\n{fix}"


def _parts(checkpoint: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yield the key, a title and the value of each hyperparameter, and of each other entry."""
    for key, part in checkpoint.items():
        if key not in _HYPERPARAMETERS:
            yield key, _PARTS.get(key, f"the checkpoint's {shown(key)}"), part
        elif type(part) is dict:
            yield from ((key, f"{_HYPERPARAMETERS[key]} {shown(name)}", value) for name, value in part.items())
        else:
            yield key, f"{_HYPERPARAMETERS[key]}s' mapping", part


def _refused_class(part: Any) -> str | None:
    """Return the name of a class in `part` that would fail its load, or None."""
    try:
        save_and_load(copy_nest(lambda leaf: None if isinstance(leaf, torch.Tensor) else leaf, part))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (?:\S+\.)?(\w+)", str(error))
        return named[1] if named else type(part).__name__
    except (pickle.PicklingError, AttributeError, TypeError):  # the save itself will say so
        return None
    return None


def save_and_load(value: Any, *, weights_only: bool | None = None) -> None:
    """Take a value through torch's format in memory, and raise what a checkpoint that holds it would."""
    file = io.BytesIO()
    torch.save(value, file)
    torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=weights_only)
