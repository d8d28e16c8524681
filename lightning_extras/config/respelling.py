"""Rewrite as specs those configs of other tools that mean the same here.

Lightning's `class_path`, Hydra's `_target_` and torchtune's `_component_` name the same classes as we do. The mappings
that `configure_optimizers` returns have the same parts as a spec.
"""

from typing import Any

from lightning_extras.config.errors import normalize, shown
from lightning_extras.config.other_tools import advice_on_torchtune, as_spec

_PATH_KEYS = ("_target_", "_component_", "class_path")
_HYDRA_ONLY = ("_partial_", "_convert_", "_recursive_")
# It only adds `monitor`, which is a field here.
_SAME_CLASS = {f"{package}.cli.ReduceLROnPlateau": "plateau" for package in ("lightning.pytorch", "pytorch_lightning")}
_SCHEDULER_MAPPING = {"scheduler", "interval", "frequency", "monitor", "strict", "name", "reduce_on_plateau"}
_NO_EFFECT = (("frequency", 1), ("strict", True))


def respell(kind: str, config: Any, config_path: str) -> Any:
    """Return a nest of specs with each of those in this package's spelling. Nothing is imported.

    >>> respell("optimizer", {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.1, "amsgrad": True}}, "opt")
    {'name': 'torch.optim.Adam', 'lr': 0.1, 'options': {'amsgrad': True}}
    """
    if type(config) in (list, tuple):
        return type(config)(respell(kind, item, f"{config_path}[{index}]") for index, item in enumerate(config))
    if not isinstance(config, dict):
        return config
    if kind == "optimizer" and config.keys() == {"optimizer", "lr_scheduler"}:
        config = _from_configure_optimizers(config, config_path)
    elif kind == "scheduler" and "scheduler" in config and config.keys() <= _SCHEDULER_MAPPING:
        config = _from_scheduler_mapping(config, config_path)
    if "name" not in config:
        key = next((key for key in _PATH_KEYS if isinstance(config.get(key), str)), None)
        if key is None:
            return {label: respell(kind, item, f"{config_path}.{label}") for label, item in config.items()}
        config = _from_path(kind, config, key, config_path)
    if kind == "optimizer" and "scheduler" in config:
        return config | {"scheduler": respell("scheduler", config["scheduler"], f"{config_path}.scheduler")}
    if isinstance(config["name"], str) and normalize(config["name"]) == "sum" and "terms" in config:
        return config | {"terms": respell("loss", config["terms"], f"{config_path}.terms")}
    return config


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
    if advice := advice_on_torchtune(config[key], arguments):
        raise ValueError(f"{config_path}: {advice}")
    return as_spec(kind, _SAME_CLASS.get(config[key], config[key]), arguments, options=groups["options"])


def _from_configure_optimizers(config: dict[str, Any], config_path: str) -> dict[str, Any]:
    """Return the spec for Lightning's `{optimizer, lr_scheduler}`."""
    spec, scheduler = _as_mapping("optimizer", config["optimizer"], config_path), config["lr_scheduler"]
    if "scheduler" in spec:
        raise ValueError(f"{config_path}: it has an lr_scheduler, and its optimizer a scheduler. Keep one of them.")
    is_wrapped = isinstance(scheduler, dict) and "scheduler" in scheduler
    return spec | {"scheduler": scheduler if is_wrapped or scheduler is None else {"scheduler": scheduler}}


def _from_scheduler_mapping(config: dict[str, Any], config_path: str) -> dict[str, Any]:
    """Return the spec for Lightning's `{scheduler, interval, monitor, ...}`, whose default interval is the epoch."""
    spec = _as_mapping("scheduler", config["scheduler"], config_path)
    given = {key: value for key, value in config.items() if key not in ("scheduler", "reduce_on_plateau")}
    given = {key: value for key, value in given.items() if value is not None and (key, value) not in _NO_EFFECT}
    lacking = {key: given.pop(key) for key in ("frequency", "strict", "name") if key in given}
    if twice := [key for key in given if key in spec]:
        raise ValueError(f"{config_path}: {shown(twice[0])} is given twice, once under scheduler. Keep one of them.")
    spec |= {"interval": spec.get("interval", "epoch")} | given
    if lacking:
        raise ValueError(
            f"{config_path}: Lightning's {', '.join(f'{key}={shown(value)}' for key, value in lacking.items())} has no "
            f"counterpart here, where a schedule steps once in each interval. Write {shown(spec, 400)}."
        )
    return spec


def _as_mapping(kind: str, config: Any, config_path: str) -> dict[str, Any]:
    spec = respell(kind, config, f"{config_path}.{kind}")
    return spec if isinstance(spec, dict) else {"name": spec}
