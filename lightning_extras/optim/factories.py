"""Checking an optimizer's options, and calling its class: torch's, another package's, or a wrapper around one."""

import inspect
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_extras.config import registry, specs
from lightning_extras.config.errors import clipped, shown
from lightning_extras.config.other_tools import advice_on_setting
from lightning_extras.config.specs import ResolvedSpec, describe, named_arguments, unwrapped
from lightning_extras.config.values import number

TORCH_CLASSES = {
    name.lower(): member
    for name in torch.optim.__all__
    if isinstance(member := getattr(torch.optim, name), type) and issubclass(member, Optimizer) and name != "Optimizer"
}
registry.define("optimizer", Optimizer, TORCH_CLASSES)

_CLASS_PATH = re.compile(r"([a-zA-Z_]\w*\.)+[A-Z]\w*")


def is_built(spec: ResolvedSpec) -> bool:
    """Return whether the user gave an optimizer instance."""
    return isinstance(spec.target, Optimizer)


def checked(spec: ResolvedSpec, fields: Collection[str]) -> ResolvedSpec:
    """Check the options. torch's own classes are tried on one parameter, since torch checks nothing in a group.

    `fields` are the other words that may stand beside the options.
    """
    if is_built(spec):
        return spec
    spec = _with_classes(spec)
    if (inner := _wrapped(spec)) is not None:
        return replace(spec, options=spec.options | checked(inner, [*fields, *named_arguments(spec.target)]).options)
    specs.check_options(spec, skip=1, also=fields, advise=advice_on_setting)
    for key in ("lr", "weight_decay", "momentum"):
        if key in spec.options and not isinstance(spec.options[key], torch.Tensor):
            number(spec.options[key], f"{spec.config_path}.{key}", minimum=0)
    if isinstance(betas := spec.options.get("betas"), list | tuple):
        betas = tuple(float(beta) if isinstance(beta, int) else beta for beta in betas)  # torch refuses (0, 0.9)
        spec = replace(spec, options=spec.options | {"betas": betas})
    if spec.target in TORCH_CLASSES.values():
        if betas is not None and (not isinstance(betas, tuple) or len(betas) != 2):
            raise ValueError(
                f"{spec.config_path}.betas: {shown(betas)} is not two numbers. Write them like [0.9, 0.999]."
            )
        dummy_optimizer(spec)
    return spec


def _with_classes(spec: ResolvedSpec) -> ResolvedSpec:
    """Replace each option that names an optimizer class by that class."""
    texts = {key: value for key, value in spec.options.items() if isinstance(value, str)}
    arguments = named_arguments(spec.target) if texts else {}
    classes = {
        key: registry.lookup("optimizer", text, f"{spec.config_path}.{key}")[1]
        for key, text in texts.items()
        if key in arguments and _names_a_class(text, arguments[key], spec.target)
    }
    return replace(spec, options=spec.options | classes)


def _names_a_class(text: str, argument: inspect.Parameter, factory: Any) -> bool:
    hint = "" if argument.annotation is argument.empty else str(argument.annotation)
    if isinstance(argument.default, str) or re.search(r"\bstr\b", hint):
        return False  # the factory asks for text
    is_for_optimizer = "optim" in f"{argument.name} {hint}".lower()
    if _CLASS_PATH.fullmatch(text):
        return is_for_optimizer or bool(hint) or isinstance(unwrapped(factory), type)
    return is_for_optimizer and argument.default is argument.empty and isinstance(unwrapped(factory), type)


def _wrapped(spec: ResolvedSpec) -> ResolvedSpec | None:
    """Return the spec of the optimizer inside a wrapper such as Lookahead, whose first argument is among the options.

    The inner one gets the options that the wrapper doesn't name.
    """
    if not any(isinstance(value, type) for value in spec.options.values()):
        return None
    arguments = list(named_arguments(spec.target))
    if not arguments or not isinstance(inner := spec.options.get(arguments[0]), type):
        return None
    options = {key: value for key, value in spec.options.items() if key not in arguments}
    return ResolvedSpec(spec.config_path, None, inner, {}, options)


def construct(spec: ResolvedSpec, groups: list[Any]) -> Optimizer:
    """Call the spec's factory, and name the setting if it refuses."""
    first: Any = groups
    options = spec.options
    if (inner := _wrapped(spec)) is not None:
        first = construct(inner, groups)
        options = {key: options[key] for key in list(named_arguments(spec.target))[1:] if key in options}
    try:
        optimizer = spec.target(first, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise spec.error(
            f"{describe(spec)} refuses {shown(options, 300) if options else 'this'}: {clipped(error)}"
        ) from error
    if not isinstance(optimizer, Optimizer):
        raise spec.error(f"{describe(spec)} returned {shown(optimizer)}. It must return an Optimizer.")
    return optimizer


def dummy_optimizer(spec: ResolvedSpec) -> Optimizer:
    """Build the optimizer for one small matrix."""
    return construct(spec, [torch.zeros(2, 2, device="cpu", requires_grad=True)])
