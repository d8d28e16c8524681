"""Advice on Keras' `class_name`, and on the `type` of mmengine and DeepSpeed.

They name those tools' own classes, whose defaults differ from torch's, so such a config is never run as it is. Either
word may also be a label, or the name of an output. So the advice comes only once a config has failed as labels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_extras.config.class_paths import as_spec
from lightning_extras.config.errors import normalize, shown
from lightning_extras.config.values import read_numbers

TYPE_KEYS = {"class_name": "Keras'", "type": "mmengine's and DeepSpeed's"}
_RENAMED = {"learning_rate": "lr", "epsilon": "eps", "global_clipnorm": "clip_norm", "loss_weight": "scale"}
_KERAS_ONLY = ("name", "dtype", "jit_compile", "is_legacy_optimizer")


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
    return f"`{key}` is {TYPE_KEYS[key]} spelling. Here, write {shown(as_spec(kind, name, arguments), 400)}."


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
