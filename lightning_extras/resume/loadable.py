"""Let ordinary values through torch's safe loader, and notice what a resume would refuse before there is one."""

import argparse
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import pickle
import re
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_extras._compat import loop
from lightning_extras._migrate.pickles import new_object
from lightning_extras._utils.nests import copy_nest
from lightning_extras.config.descriptions import flatten
from lightning_extras.config.errors import list_some, shown

_HYPERPARAMETERS = {
    "hyper_parameters": "the hyperparameter",
    "datamodule_hyper_parameters": "the data module's hyperparameter",
}
_PARTS = {"optimizer_states": "the optimizer's state", "lr_schedulers": "a scheduler's state"}
_TRUST = "If you trust the folder, call trainer.fit(..., weights_only=False)."

# Building these runs no code that a file could choose, and touches nothing outside of the new object.
_PATHS = (pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_ORDINARY: list[Any] = [
    *((kind, f"{module}.{kind.__name__}") for kind in _PATHS for module in ("pathlib", "pathlib._local")),
    *(argparse.Namespace, types.SimpleNamespace, range, slice, frozenset),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction),
    *(np.ndarray, np.dtype, np.zeros(0).__reduce__()[0], np.float32(0).__reduce__()[0]),
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"},
]


def _saved_hyperparameters(trainer: Trainer) -> dict[str, Any]:
    owners = trainer.lightning_module, trainer.datamodule  # type: ignore[attr-defined]
    return {key: getattr(owner, "hparams", {}) for key, owner in zip(_HYPERPARAMETERS, owners, strict=True)}


def allowing_ordinary_values(trainer: Trainer) -> AbstractContextManager[None]:
    """Have the safe loader open paths, namespaces, times, NumPy's numbers and the hyperparameters' enums in a block."""
    enums = {type(value) for _, value in flatten(_saved_hyperparameters(trainer)) if isinstance(value, enum.Enum)}
    allowed = torch.serialization.get_safe_globals()  # the block's end would take these from the program too
    return torch.serialization.safe_globals([one for one in (*_ORDINARY, *enums) if one not in allowed])


def require_loadable_hyperparameters(trainer: Trainer) -> None:
    """Raise if a resume would refuse a hyperparameter that checkpoints hold. Every rank must call it."""
    own = {key: dict(one) if isinstance(one, dict) else one for key, one in _saved_hyperparameters(trainer).items()}
    if not trainer.strategy.broadcast(_faults(trainer, own)):
        return
    checkpoint = loop.dump_checkpoint(trainer)  # a hook may leave it out
    saved = {key: checkpoint[key] for key in _HYPERPARAMETERS if key in checkpoint}
    if faults := trainer.strategy.broadcast(_faults(trainer, saved)):
        raise ValueError(
            f"AutoResume: this run could not resume, since {faults}, which torch doesn't load by default.\n"
            "Give save_hyperparameters plain values (as from OmegaConf.to_container or dataclasses.asdict), or have it "
            f"`ignore` the rest. {'' if trainer.strategy.restore_checkpoint_after_setup else _TRUST}"
        )


def describe_unloadable(trainer: Trainer, checkpoint: dict[str, Any]) -> str | None:
    """Return a warning if torch's safe loader would refuse any part of the checkpoint, or else None."""
    faults = _faults(trainer, checkpoint)
    return faults and f"AutoResume: a resume would fail, since {faults}, which torch doesn't load by default.\n{_TRUST}"


def _faults(trainer: Trainer, checkpoint: dict[str, Any]) -> str:
    with allowing_ordinary_values(trainer):
        found = [(title, _refused_class(part)) for title, part in _parts(checkpoint)]
    return list_some([f"{title} holds a {name}" for title, name in found if name])


def _parts(checkpoint: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield a title and the value of each hyperparameter, and of each other entry."""
    for key, part in checkpoint.items():
        if key not in _HYPERPARAMETERS:
            yield _PARTS.get(key, f"the checkpoint's {shown(key)}"), part
        elif type(part) is dict:
            yield from ((f"{_HYPERPARAMETERS[key]} {shown(name)}", value) for name, value in part.items())
        else:
            yield f"{_HYPERPARAMETERS[key]}s' mapping", part


def _refused_class(part: Any) -> str | None:
    """Return the name of a class in `part` that would fail its load, or None."""
    try:
        save_and_load(copy_nest(lambda leaf: None if isinstance(leaf, torch.Tensor) else leaf, part))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (?:\S+\.)?(\w+)", str(error))
        return named[1] if named and named[1] != new_object.__name__ else type(part).__name__
    except (pickle.PicklingError, AttributeError, TypeError):  # the save itself will say so
        return None
    return None


def save_and_load(value: Any, *, weights_only: bool | None = None) -> None:
    """Take a value through torch's format in memory, and raise what a checkpoint that holds it would."""
    file = io.BytesIO()
    torch.save(value, file)
    torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=weights_only)
