"""Specs as other tools spell them.

Lightning's `class_path` and Hydra's `_target_` name torch's own classes, so they are rewritten. Keras' `class_name` and
the `type` of mmengine and DeepSpeed name those tools' classes, whose defaults differ, so they only get advice.
Any of the four may also be a label, or the name of an output. All functions take configs of dicts and lists.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_extras.config import registry
from lightning_extras.config.errors import normalize, shown
from lightning_extras.config.types import SPEC_CLASSES
from lightning_extras.config.values import read_numbers

_HYDRA_ONLY = ("_partial_", "_convert_", "_recursive_")
_SAME_CLASS = {"lightning.pytorch.cli.ReduceLROnPlateau": "plateau"}  # it only adds `monitor`, which is a field here
TYPE_KEYS = {"class_name": "Keras'", "type": "mmengine's and DeepSpeed's"}
_RENAMED = {"learning_rate": "lr", "epsilon": "eps", "global_clipnorm": "clip_norm", "loss_weight": "scale"}
_KERAS_ONLY = ("name", "dtype", "jit_compile", "is_legacy_optimizer")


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
    return _as_spec(kind, _SAME_CLASS.get(config[key], config[key]), arguments)


def _as_spec(kind: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the spec as YAML needs it, with whatever is no field under `options`."""
    fields = {field.name for field in dataclasses.fields(SPEC_CLASSES[kind])} - {"name", "options"}
    spec = {"name": name} | {key: value for key, value in arguments.items() if key in fields}
    if options := {key: value for key, value in arguments.items() if key not in fields}:
        return spec | {"options": options}
    return spec


def advice_on_spelling(kind: str, config: dict[str, Any]) -> str | None:
    """Return how to write a mapping that names its class by `class_name` or `type`, or None if it has neither.

    >>> advice_on_spelling("optimizer", {"type": "SGD", "lr": 0.1})
    "`type` is mmengine's and DeepSpeed's spelling. Here, write {'name': 'SGD', 'lr': 0.1}."
    """
    key = next((key for key in TYPE_KEYS if isinstance(config.get(key), str)), None)
    if key is None:
        return None
    name, given = _from_keras(config) if key == "class_name" else _from_type(config)
    arguments = {_RENAMED.get(option, option): value for option, value in given.items() if value is not None}
    return f"`{key}` is {TYPE_KEYS[key]} spelling. Here, write {shown(_as_spec(kind, name, arguments), 400)}."


def _from_keras(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    name, given = config["class_name"], config.get("config")
    arguments = (
        {key: value for key, value in given.items() if key not in _KERAS_ONLY} if isinstance(given, dict) else {}
    )
    if "beta_1" in arguments or "beta_2" in arguments:
        arguments["betas"] = [arguments.pop("beta_1", 0.9), arguments.pop("beta_2", 0.999)]
    if "rho" in arguments and normalize(name) == "rmsprop":
        arguments["alpha"] = arguments.pop("rho")
    if not arguments.get("use_ema"):
        arguments |= {"use_ema": None, "ema_momentum": None}
    if arguments.get("reduction") in ("sum_over_batch_size", "auto"):
        del arguments["reduction"]
    return name, arguments


def _from_type(config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    arguments = dict(config)
    name = arguments.pop("type")
    if name.endswith("OptimWrapper") and isinstance(arguments.get("optimizer"), dict):  # mmengine's
        arguments = arguments.pop("optimizer") | arguments
        name = arguments.pop("type", name)
    elif isinstance(arguments.get("params"), dict):  # DeepSpeed's, whose Adam decays the weights as AdamW does
        arguments = arguments.pop("params") | arguments
        if normalize(name) == "adam" and arguments.pop("adam_w_mode", True) and arguments.get("weight_decay"):
            name = "AdamW"
    return name, arguments


@contextmanager
def explaining_spellings(kind: str, config: Any, config_path: str) -> Iterator[None]:
    """Add that advice to an error in this block, which has taken `class_name` or `type` for a label."""
    try:
        yield
    except ValueError as error:
        for path, mapping in _labelled_mappings(config, config_path):
            advice = advice_on_spelling(kind, mapping)
            if advice and advice not in str(error) and str(error).startswith(path):
                message = f"{error}\nIf these are no labels: {advice}"
                raise ValueError(message if _may_be_labels(mapping) else f"{path}: {advice}") from None
        raise


def find_other_spelling(kind: str, config: Any, config_path: str) -> str | None:
    """Return the message for the first mapping in a nest that surely has such a spelling, or None."""
    for path, mapping in _labelled_mappings(config, config_path):
        if not _may_be_labels(mapping) and (advice := advice_on_spelling(kind, mapping)):
            return f"{path}: {advice}"
    return None


def _labelled_mappings(config: Any, config_path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(config, list | tuple):
        for index, item in enumerate(config):
            yield from _labelled_mappings(item, f"{config_path}[{index}]")
    elif isinstance(config, dict) and "name" not in config:
        yield config_path, config
        for label, item in config.items():
            yield from _labelled_mappings(item, f"{config_path}.{label}")


def _may_be_labels(config: Any) -> bool:
    if isinstance(config, list | tuple):
        return all(map(_may_be_labels, config))
    if isinstance(config, dict) and "name" not in config:
        is_from_keras = "class_name" in config and isinstance(config.get("config"), dict)
        return not is_from_keras and _may_be_labels(list(config.values()))
    return not isinstance(read_numbers(config), int | float)
