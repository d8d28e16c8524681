"""What to write here for the words of Hugging Face's Trainer, timm, Keras and others.

The nearest spelling would often give a valid config that trains otherwise: `warmup_ratio: 0.1` is no `warmup: 0.1`.
"""

import sys

from lightning_extras.config.errors import clipped, normalize, shown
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
