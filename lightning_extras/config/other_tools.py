"""Advice on configs in other tools' words.

For those in this file there is only advice, since the nearest spelling would train otherwise: `warmup_ratio: 0.1` is no
`warmup: 0.1`, and Keras' `class_name` and mmengine's `type` name classes with other defaults. Those two words may also
be labels, so their advice comes only once a config has failed as labels.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning_extras.config.errors import clipped, normalize, shown
from lightning_extras.config.types import SPEC_CLASSES
from lightning_extras.config.values import read_numbers


def _by_word(table: dict[str, str]) -> dict[str, str]:
    return {normalize(word): advice for words, advice in table.items() for word in words.split()}


# `{value}` is what the user gave, and `{percent}` the same as a percentage.
_SETTINGS = _by_word(
    {
        "learning_rate": "Write `lr: {value}` in the optimizer.",
        "epsilon adam_epsilon": "Write `eps: {value}` in the optimizer.",
        "beta1 beta2 adam_beta1 adam_beta2": "Write both in the optimizer, as in `betas: [0.9, 0.999]`.",
        "max_grad_norm global_clipnorm clip_grad": "Write `clip_norm: {value}` in the optimizer.",
        "lr_mult lr_multiplier": "Write `lr_scale: {value}` in a group.",
        "layer_decay_rate layerwise_decay llrd": "Write `layer_decay: {value}` in the optimizer.",
        "lr_scheduler lr_scheduler_type": "Write `scheduler: {{name: {value}}}` in the optimizer.",
        "warmup_ratio warmup_proportion warmup_frac": "Write `warmup: {percent}` in the scheduler.",
        "warmup_steps num_warmup_steps warmup_iters": "Write `warmup: {steps}` in the scheduler.",
        "warmup_epochs": "Write `warmup: {value} epochs` in the scheduler.",
        "num_training_steps max_steps t_max t_initial decay_steps": (
            "A schedule takes the run's length by itself. For another, write `total: {value}` in the scheduler."
        ),
        "min_lr lr_min eta_min lr_end end_lr": (
            "To end at that rate, write `options: {{min_lr: {value}}}` in the scheduler cosine, linear, polynomial, "
            "wsd or plateau."
        ),
        "min_lr_rate min_lr_ratio": (
            "To end at that share of the rate, write `options: {{final: {value}}}` in the scheduler cosine, linear, "
            "polynomial or wsd."
        ),
    }
)
_NAMES = {
    "optimizer": _by_word(
        {
            "adamw_torch adamw_torch_fused adamw_hf": (
                "Hugging Face's Trainer has other defaults than torch. Its optimizer is "
                "{name: adamw, lr: 5e-5, weight_decay: 0, no_decay: true, clip_norm: 1, scheduler: linear}."
            ),
        }
    ),
    "scheduler": _by_word(
        {
            "constant_with_warmup": "Write {name: constant, warmup: 5%}, with your warm-up.",
            "linear_with_warmup warmup_linear": "Write {name: linear, warmup: 5%}, with your warm-up.",
            "cosine_with_warmup warmup_cosine cosine_decay": "Write {name: cosine, warmup: 5%}, with your warm-up.",
            "cosine_with_min_lr": "Write {name: cosine, options: {min_lr: 1e-6}}, with your rate.",
            "warmup_stable_decay": "Write {name: wsd, warmup: 5%, options: {decay: 10%, shape: cosine}}.",
            "cosine_with_restarts": (
                "Write {name: transformers.get_cosine_with_hard_restarts_schedule_with_warmup, "
                "options: {num_cycles: 2}}, with your cycles."
            ),
        }
    ),
    "loss": _by_word(
        {
            "focal_loss sigmoid_focal_loss": "Write `focal`, which takes logits.",
            "psnr ssim": "That is a metric, and better when higher: list it in set_metrics. `mse` trains for psnr.",
        }
    ),
}
_COSINE = "{name: cosine, interval: epoch, total: <t_initial>, options: {min_lr: <lr_min>}}"
_TIMM_SCHEDULERS = {
    "CosineLRScheduler": _COSINE,
    "TanhLRScheduler": _COSINE,
    "PolyLRScheduler": "{name: polynomial, interval: epoch, total: <t_initial>, options: {power: <power>}}",
    "StepLRScheduler": "{name: step, interval: epoch, options: {step_size: <decay_t>, gamma: <decay_rate>}}",
    "MultiStepLRScheduler": (
        "{name: multistep, interval: epoch, options: {milestones: <each of decay_t, less 1>, gamma: <decay_rate>}}"
    ),
    "PlateauLRScheduler": "{name: plateau, monitor: val_loss, options: {factor: <decay_rate>, patience: <patience_t>}}",
    "WSDLRScheduler": "{name: wsd, options: {decay: 10%, min_lr: <lr_min>}}",
}


def advice_on_setting(key: object, value: object) -> str | None:
    """Return how to write another tool's setting of an optimizer or a schedule, or None if `key` is none.

    >>> advice_on_setting("warmup_ratio", 0.06)
    'Write `warmup: 6%` in the scheduler.'
    """
    if (advice := _SETTINGS.get(normalize(str(key)))) is None:
        return None
    value = read_numbers(value)
    text = clipped(value, 40) if isinstance(value, str) else shown(value, 40)
    if not isinstance(value, int | float) or abs(value) > sys.float_info.max:
        return advice.format(value=text, percent=text, steps=text)
    percent = f"{100 * value:.12g}%"
    return advice.format(value=text, percent=percent, steps=percent if 0 < value < 1 else text)


def advice_on_name(kind: str, name: str) -> str | None:
    """Return what to write for another tool's name of that kind, or None if `name` is none."""
    if kind == "scheduler" and name.startswith("timm."):
        return advice_on_timm_scheduler(name.rpartition(".")[2])
    return _NAMES.get(kind, {}).get(normalize(name))


def advice_on_timm_scheduler(class_name: str) -> str:
    """Return why one of timm's schedulers can't be used, and the nearest schedule here."""
    return (
        f"timm's {clipped(class_name, 80)} must be told the epoch at each step, unlike torch's schedulers. Write "
        f"{_TIMM_SCHEDULERS.get(class_name, _COSINE)}, with `warmup: <warmup_t> epochs` if it has a warm-up."
    )


def advice_on_torchtune(path: str, arguments: dict[str, Any]) -> str | None:
    """Return the spec for torchtune's own schedule or one of its cross-entropies, or None if `path` is neither."""
    name = path.rpartition(".")[2] if path.startswith("torchtune.") else ""
    if name == "get_cosine_schedule_with_warmup":
        spec = {"name": "cosine", "warmup": arguments.get("num_warmup_steps", 0)}
    elif name in ("CEWithChunkedOutputLoss", "LinearCrossEntropyLoss"):
        spec = {
            "name": "cross_entropy",
            "options": {"class_dim": -1, "ignore_index": arguments.get("ignore_index", -100)},
        }
    else:
        return None
    return f"torchtune's {name} is made for its own training loop. Write {shown(spec, 400)}."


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
    """If this block fails after taking `class_name` or `type` for a label, add `advice_on_spelling` to its error."""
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


def as_spec(kind: str, name: str, arguments: dict[str, Any], *, options: Iterable[str] = ()) -> dict[str, Any]:
    """Return the spec as YAML needs it. The `options`, and whatever else is no field, go under that key."""
    fields = {field.name for field in dataclasses.fields(SPEC_CLASSES[kind])} - {"name", "options", *options}
    spec = {"name": name} | {key: value for key, value in arguments.items() if key in fields}
    if rest := {key: value for key, value in arguments.items() if key not in fields}:
        return spec | {"options": rest}
    return spec
