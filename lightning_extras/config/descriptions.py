"""Describe settings as builtins that can be stored, and show what differs between two descriptions."""

import dataclasses
import enum
import functools
import hashlib
import json
import os
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_extras._utils.messages import is_credential, words_of
from lightning_extras._utils.nests import is_sequence
from lightning_extras.config.errors import list_some, shown

Changes = dict[str, tuple[Any, Any]]  # the old and the new value, by dotted key

SCALARS = (bool, int, float, str, type(None))
_MAX_LISTED = 16
_MAX_DEPTH = 8

Section = dict[str, Any]  # builtins, by dotted key
RunConfig = dict[str, Section]  # `docs/checkpoint-format.md` lists the sections

# Settings that leave a run the same run: limits, ranks, batch sizes, workers, and what a cluster hands out.
_INCIDENTAL = re.compile(
    r"(max|min)_(epochs|steps|iters|time)|(\w+_)?(?<!warmup_)(total|training)_steps|((n|num|total|num_train)_)?epochs"
    r"|limit_\w+_batches|((n|num)_)?(devices?|gpus|nodes)|accelerator|world_size|(local|global|node)_rank"
    r"|(\w+_)?(batch_?size|workers|job_id)|accumulate_grad_batches|gradient_accumulation_steps"
    r"|hostname|master_(addr|port)|run_(id|name)|resume|inplace|gradient_checkpointing"
)
_INCIDENTAL_GROUPS = {"metrics", "paths", "trainer", "logger"}
_PATH_NAME = re.compile(r"(path|dir|directory|folder|filename|(^|_)(root|file|url|uri|scratch|ckpt|checkpoint))s?$")
_PATH = re.compile(r"[/~\\]|\.\.?/|[A-Za-z]:[/\\]|[\w:+]+://")
_WORD = re.compile(r"[A-Za-z_]{0,24}")


def tensor_digest(tensor: Tensor) -> str:
    """Return the SHA-256 of a dense tensor's values."""
    values = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    return hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest()


def describe_all(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return each value in a nest of settings under a dotted key, but no credential. Long ones become a digest.

    >>> describe_all({"loss": functools.partial(round, ndigits=2), "betas": (0.9, 0.99)})
    {'loss': 'round', 'loss.ndigits': 2, 'betas': [0.9, 0.99]}
    """
    return {key: describe_leaf(value) for key, value in flatten(settings) if not is_credential(key, value)}


def flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each value in a nest of settings, with its dotted key."""
    for key, value in settings.items():
        yield from _flatten(value, str(key), 0)


def _flatten(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield from _flatten(value.func, path, depth)
        value = dict(enumerate(value.args)) | value.keywords
    elif isinstance(value, Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif is_sequence(value) and not all(type(item) in SCALARS for item in value):
        value = dict(enumerate(value)) if len(value) <= _MAX_LISTED else f"{len(value)} items"
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        for key, item in value.items():
            yield from _flatten(item, f"{path}.{key}", depth + 1)
    else:
        yield path, value


def describe_leaf(value: Any) -> Any:
    """Describe one value as builtins."""
    if type(value) in SCALARS:
        return value if value == value else "nan"
    if isinstance(value, enum.Enum | os.PathLike | torch.dtype | range):
        return str(value)
    if isinstance(value, nn.Parameter):
        return "a parameter"  # its values are trained, and no setting
    if type(value) is Tensor and value.layout == torch.strided and not value.is_meta:
        is_short = value.numel() <= _MAX_LISTED and not value.is_complex()
        return value.tolist() if is_short else f"{value.numel()} values ({tensor_digest(value)[:12]})"
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return describe_leaf(torch.tensor(np.array(value)))
    if is_sequence(value):
        listed = [describe_leaf(item) for item in value]
        if len(listed) <= _MAX_LISTED:
            return listed
        return f"{len(listed)} values ({hashlib.sha256(repr(listed).encode()).hexdigest()[:12]})"
    if isinstance(value, nn.Module):
        return _describe_module(value)
    return getattr(value, "__name__", type(value).__name__)


def _describe_module(module: nn.Module) -> dict[str, Any]:
    """Describe a loss or a metric by its class, its plain attributes and its class weights."""
    states = getattr(module, "metric_state", {})
    described: dict[str, Any] = {"class": type(module).__name__}
    for name, value in vars(module).items():
        if type(value) in SCALARS and not name.startswith("_") and name != "training" and name not in states:
            described[name] = None if is_credential(name, value) else describe_leaf(value)
    for name in ("weight", "pos_weight"):
        if hasattr(module, name):
            described[name] = describe_leaf(getattr(module, name))
    return described


def differences(old: Mapping[str, Any], new: Mapping[str, Any], *, shared_keys_only: bool = False) -> Changes:
    """Return what differs between two descriptions. A missing key counts as None, unless `shared_keys_only`.

    That is for keys that another release of a library may add or drop, and always holds for an object's attributes.

    >>> differences({"lr": 0.1, "loss": {"class": "A", "k": 1}}, {"eps": 2, "loss": {"class": "A", "k": 2, "j": 3}})
    {'lr': (0.1, None), 'loss.k': (1, 2), 'eps': (None, 2)}
    """
    changes: Changes = {}
    for key in {**old, **new}:
        before, now = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(now, dict):
            changes |= {f"{key}.{name}": pair for name, pair in differences(before, now, shared_keys_only=True).items()}
        elif before != now and (not shared_keys_only or (key in old and key in new)):
            changes[key] = before, now
    return changes


def show(changes: Changes) -> str:
    """Return the first few changes as text.

    >>> show({"lr": (0.1, 0.2)})
    'lr was 0.1 and is 0.2'
    """
    listed = [f"{key} was {shown(old, 200)} and is {shown(new, 200)}" for key, (old, new) in changes.items()]
    return "; ".join(listed) if len(listed) <= 10 else list_some(listed, 10)


def digest(described: Any) -> str:
    """Return a short digest of a description. It is all that a comparison needs, and gives no value away."""
    is_whole = isinstance(described, float) and described.is_integer()
    return hashlib.sha256(json.dumps(int(described) if is_whole else described).encode()).hexdigest()[:12]


def is_incidental(name: str, value: Any) -> bool:
    """Return whether a setting may change within a run, as a limit, a batch size, a path or a credential may.

    >>> is_incidental("max_epochs", 9), is_incidental("data", "/scratch/7"), is_incidental("drop_path", 0.1)
    (True, True, False)
    """
    *groups, last = ("_".join(words_of(part)) for part in name.split(".") if not part.isdigit() or part == name)
    if _INCIDENTAL.fullmatch(last) or _INCIDENTAL_GROUPS.intersection([*groups, last]):
        return True
    if isinstance(value, list | tuple):
        return bool(value) and all(is_incidental(name, item) for item in value)
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    is_path = _PATH_NAME.search(last) or _PATH.match(value) or ("/" in value and os.path.exists(value))
    return bool(is_path) or is_credential(name, value)


def can_be_shown(described: Any) -> bool:
    """Return whether a value is free of text that could be a secret. A single word is."""
    if isinstance(described, list | dict):
        return all(map(can_be_shown, described.values() if isinstance(described, dict) else described))
    return not isinstance(described, str) or _WORD.fullmatch(described) is not None


def hyperparameters_in(own: Mapping[Any, Any], of_data: Mapping[Any, Any]) -> dict[str, Any]:
    """Return each value among the module's and the data module's saved hyperparameters, by its dotted key."""
    found: dict[str, Any] = {}
    for label, hparams in (("hparams", own), ("data", of_data)):
        public = {key: value for key, value in hparams.items() if not str(key).startswith("_")}
        found |= {key: value for key, value in flatten({label: public}) if value is not None}
    return found


def describe_hyperparameters(own: Mapping[Any, Any], of_data: Mapping[Any, Any]) -> RunConfig:
    """Return the digests of the module's and the data module's hyperparameters."""
    config: RunConfig = {"hparams": {}, "incidental": {}}
    for key, value in hyperparameters_in(own, of_data).items():
        add_hyperparameter(config, key, value, describe_leaf(value))
    return config


def add_hyperparameter(config: RunConfig, key: str, value: Any, described: Any) -> None:
    """Put the digest of a hyperparameter's description into its section. A credential gets none."""
    section = "incidental" if key.startswith("data.") or is_incidental(key, value) else "hparams"
    config[section][key] = None if is_credential(key, value) else digest(described)
