"""Rewrite Lightning's `class_path` and Hydra's `_target_` as specs. Either word may also be a label."""

import dataclasses
from typing import Any

from lightning_extras.config import registry
from lightning_extras.config.errors import normalize, shown
from lightning_extras.config.types import SPEC_CLASSES

_HYDRA_ONLY = ("_partial_", "_convert_", "_recursive_")
_SAME_CLASS = {"lightning.pytorch.cli.ReduceLROnPlateau": "plateau"}  # it only adds `monitor`, which is a field here


def respell(kind: str, config: Any, config_path: str) -> Any:
    """Return a nest of specs with each `class_path` and `_target_` in this package's spelling. Nothing is imported.

    >>> respell("optimizer", {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.1, "amsgrad": True}}, "opt")
    {'name': 'torch.optim.Adam', 'lr': 0.1, 'options': {'amsgrad': True}}
    """
    if type(config) in (list, tuple):
        return type(config)(respell(kind, item, f"{config_path}[{index}]") for index, item in enumerate(config))
    if not isinstance(config, dict):
        return config
    if "name" not in config:
        key = next((key for key in ("_target_", "class_path") if _is_path(kind, config, key)), None)
        if key is None:
            return {label: respell(kind, item, f"{config_path}.{label}") for label, item in config.items()}
        config = _from_path(kind, config, key, config_path)
    if kind == "optimizer" and "scheduler" in config:
        return config | {"scheduler": respell("scheduler", config["scheduler"], f"{config_path}.scheduler")}
    if isinstance(config["name"], str) and normalize(config["name"]) == "sum" and "terms" in config:
        return config | {"terms": respell("loss", config["terms"], f"{config_path}.terms")}
    return config


def _is_path(kind: str, config: dict[str, Any], key: str) -> bool:
    """Return whether `key` holds the path of a class. It is a label if the mapping's other values are specs too."""
    path, others = config.get(key), [value for other, value in config.items() if other != key]
    if not isinstance(path, str) or ("." not in path and "init_args" not in config):
        return False
    return not _holds_specs(kind, others)


def _holds_specs(kind: str, value: Any) -> bool:
    if isinstance(value, dict):
        return _holds_specs(kind, value["name"] if "name" in value else list(value.values()))
    if isinstance(value, list | tuple):
        given = [item for item in value if item is not None]
        return bool(given) and all(_holds_specs(kind, item) for item in given)
    if isinstance(value, str):  # a bare "sum" has no terms, and so is a `reduction`
        return value != "sum" and (registry.knows(kind, value) or (kind == "metric" and registry.knows("loss", value)))
    return callable(value)


def _from_path(kind: str, config: dict[str, Any], key: str, config_path: str) -> dict[str, Any]:
    if config.get("_args_"):
        raise ValueError(f"{config_path}._args_: {shown(config['_args_'])} have no names. Give them as keywords.")
    groups = {group: config.get(group) or {} for group in ("init_args", "dict_kwargs", "options")}
    arguments = {name: value for name, value in config.items() if name not in (key, "_args_", *_HYDRA_ONLY, *groups)}
    for group, given in groups.items():
        if not isinstance(given, dict):
            raise ValueError(f"{config_path}.{group}: {shown(given)} is not a mapping. Write it as {{option: value}}.")
        if twice := [name for name in given if name in arguments]:
            raise ValueError(f"{config_path}: {shown(twice[0])} is given twice, once under {group}. Keep one of them.")
        arguments |= given
    return as_spec(kind, _SAME_CLASS.get(config[key], config[key]), arguments)


def as_spec(kind: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the spec as YAML needs it, with whatever is no field under `options`."""
    fields = {field.name for field in dataclasses.fields(SPEC_CLASSES[kind])} - {"name", "options"}
    spec = {"name": name} | {key: value for key, value in arguments.items() if key in fields}
    if options := {key: value for key, value in arguments.items() if key not in fields}:
        return spec | {"options": options}
    return spec
