"""Read a spec (a name, a mapping with `name`, or a class, callable or instance), and say what it is called."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import yaml

from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.messages import warn
from lightning_extras.config import registry
from lightning_extras.config.errors import clipped, nearest, shown, suggest
from lightning_extras.config.other_tools import advice_on_spelling
from lightning_extras.config.respelling import respell
from lightning_extras.config.values import checked_copy, read_numbers


@dataclass(frozen=True)
class ResolvedSpec(Pickled):
    """A spec whose name has been looked up.

    `name` is the registry's spelling, or None where the user gave the class, callable or instance in `target`.
    `fields` has the keys that this package reads itself, as written. `options` has the arguments for `target`.
    """

    config_path: str
    name: str | None
    target: Any
    fields: dict[str, Any]
    options: dict[str, Any]

    def error(self, message: str) -> ValueError:
        """Return an error that starts with the spec's config path."""
        return ValueError(f"{self.config_path}: {message}")

    @contextmanager
    def reporting(self, *kinds: type[Exception], prefix: str = "") -> Iterator[None]:
        """Turn an error of these kinds into the spec's own, with `prefix` before its message."""
        try:
            yield
        except kinds as error:
            raise self.error(f"{prefix}{clipped(error)}") from error


def plain(config: Any, config_path: str) -> Any:
    """Return a checked copy of `config` in dicts and lists. It may be given as the text of a mapping or a list."""
    if isinstance(config, str) and config.lstrip().startswith(("{", "[")):
        config = _inline(config, config_path)
    return checked_copy(config, config_path)


def read_config(kind: str, config: Any, config_path: str) -> Any:
    """Return a spec, or a nest of specs, as `plain` does and in this package's spelling."""
    return respell(kind, plain(config, config_path), config_path)


def _inline(text: str, config_path: str) -> Any:
    """Read a mapping or list from the command line, which jsonargparse hands on as text if a part doesn't fit."""
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(
            f"{config_path}: {shown(text)} is not readable YAML. Check its brackets and quotes."
        ) from error


def is_labelled(config: Any) -> bool:
    """Return whether `config` maps labels to specs. A mapping with `name` is one spec instead."""
    return isinstance(config, Mapping) and "name" not in config


def read_spec(
    kind: str,
    spec: Any,
    config_path: str,
    *,
    fields: Collection[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> ResolvedSpec:
    """Look up a spec's name, and sort its keys into `fields` and options. `overrides` are a factory's keywords.

    >>> spec = read_spec("optimizer", {"name": "AdamW", "lr": "1e-3", "no_decay": True}, "opt", fields=["no_decay"])
    >>> spec.name, spec.fields, spec.options
    ('adamw', {'no_decay': True}, {'lr': 0.001})
    """
    spec = read_config(kind, spec, config_path)
    if is_labelled(spec):
        nameless = f"the mapping with keys {shown(list(spec))} has no 'name'. Add the {kind}'s name to it."
        raise ValueError(f"{config_path}: {advice_on_spelling(kind, spec) or nameless}")
    flat = spec if isinstance(spec, dict) else {"name": spec}
    target = flat.pop("name")
    keywords = _without_none(plain(overrides or {}, config_path))
    flat |= {key: keywords.pop(key) for key in fields if key in keywords}

    name = None
    if isinstance(target, str):
        name, target = registry.lookup(kind, target, config_path)
    elif target is None or isinstance(target, bool | int | float | list | tuple | dict):
        raise ValueError(
            f"{config_path}: {shown(target)} names no {kind}. Write a name from lx.names({kind!r}), or a mapping in "
            "which 'name' has one ('name' can't be a label)."
        )
    own = take_fields(flat, fields, target, config_path)
    return ResolvedSpec(config_path, name, target, own, read_numbers(merge_options(flat, config_path) | keywords))


def take_fields(spec: dict[str, Any], fields: Collection[str], target: Any, config_path: str) -> dict[str, Any]:
    """Remove the fields that stand beside the name, and return those that are set. Under `options` is no field."""
    given = _without_none({key: spec.pop(key) for key in fields if key in spec})
    arguments = list(named_arguments(target))[1:] if given else []  # the first takes the parameters, or the like
    for key in sorted((given.keys() & arguments) - {"params"}):
        if not isinstance(spec.get("options"), dict) or key not in spec["options"]:
            raise ValueError(
                f"{config_path}.{key}: {shown(given[key])} could be for this package or for the argument of that name. "
                f"Move it under `options` for the argument, or add `options: {{{key}: null}}` to keep the field."
            )
    return given


def merge_options(mapping: Mapping[str, Any], config_path: str) -> dict[str, Any]:
    """Return the keys that are set, with those under `options` among the rest."""
    given = _without_none(mapping)
    nested = given.pop("options", {})
    if not isinstance(nested, dict):
        raise ValueError(f"{config_path}.options: {shown(nested)} is not a mapping. Write it as {{option: value}}.")
    for key, value in _without_none(nested).items():
        if key in given:
            raise ValueError(
                f"{config_path}: {key!r} is {shown(given[key])}, and {shown(value)} under options. Keep one of them."
            )
        given[key] = value
    return given


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def accepted_options(factory: Callable[..., Any], *, skip: int = 0) -> dict[str, inspect.Parameter] | None:
    """Return the keywords that `factory` takes after its first `skip` arguments, or None if it takes any."""
    try:
        parameters = list(inspect.signature(factory).parameters.values())[skip:]
    except ValueError:  # written in C, without a signature
        return None
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return None
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def named_arguments(factory: Any) -> dict[str, inspect.Parameter]:
    """Return the arguments that `factory` names. A class that takes `**kwargs` may hand them to its base classes."""
    named: dict[str, inspect.Parameter] = {}
    for item in [factory, *getattr(unwrapped(factory), "__mro__", ())[1:]]:
        try:
            parameters = inspect.signature(item).parameters.values()
        except (TypeError, ValueError):  # an instance, or written in C
            break
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                named.setdefault(parameter.name, parameter)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return named


def check_options(
    spec: ResolvedSpec,
    *,
    skip: int = 0,
    also: Collection[str] = (),
    supplied: Collection[str] = (),
    advise: Callable[[str, Any], str | None] = lambda key, value: None,
) -> None:
    """Refuse an option that the spec's factory doesn't take, or the lack of one that it needs.

    `also` has further words to suggest, such as the spec's fields. `supplied` has options that the caller will add.
    `advise` may return a better hint for an unknown option than the nearest word.
    """
    accepted = accepted_options(spec.target, skip=skip)
    if accepted is None:
        _warn_of_near_misses(spec, also, advise)
        return
    for key, value in spec.options.items():
        if key not in accepted:
            raise unknown_option(spec, key, [*accepted, *also], describe(spec), advise(key, value))
        if isinstance(accepted[key].default, bool) and isinstance(value, str):
            raise ValueError(f"{spec.config_path}.{key}: {shown(value)} is text. Write true or false, without quotes.")
    for key, parameter in accepted.items():
        if parameter.default is parameter.empty and key not in spec.options and key not in supplied:
            raise spec.error(f"{describe(spec)} needs {key!r}. Add `options: {{{key}: ...}}`.")


def _warn_of_near_misses(spec: ResolvedSpec, also: Collection[str], advise: Callable[[str, Any], str | None]) -> None:
    """Warn of an option that looks misspelt, and that the factory's `**kwargs` would take without a word."""
    classes = [value for value in spec.options.values() if isinstance(value, type)]  # a wrapper hands options on
    known = [*(key for factory in (spec.target, *classes) for key in named_arguments(factory)), *also]
    for key, value in spec.options.items():
        if key in known:
            continue
        near = nearest(key, known, likeness=0.85)
        if hint := advise(key, value) or (near and suggest(key, near)):
            warn(
                f"{spec.config_path}: {describe(spec)} names no option {key!r}, but takes any keyword, and so may "
                f"ignore it. {hint}"
            )


def unknown_option(
    spec: ResolvedSpec, key: str, known: Iterable[str], name: str, advice: str | None = None
) -> ValueError:
    """Return the error for an option that the spec's factory, which is called `name`, doesn't take."""
    return spec.error(
        f"{name} has no option {key!r} (given {shown(spec.options[key])}). {advice or suggest(key, known)}"
    )


def describe(spec: ResolvedSpec) -> str:
    """Return the name by which messages and tables call the spec."""
    target = unwrapped(spec.target)
    return spec.name or getattr(target, "__name__", type(target).__name__)


def snake_case(name: str) -> str:
    """Return a class's name in the spelling of the registry.

    >>> [snake_case(name) for name in ("SmoothL1Loss", "BCEWithLogitsLoss", "R2Score", "AUROC")]
    ['smooth_l1_loss', 'bce_with_logits_loss', 'r2_score', 'auroc']
    """
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().lstrip("_")


def unwrapped(target: Any) -> Any:
    """Return the class or function inside any `functools.partial`."""
    return unwrapped(target.func) if isinstance(target, functools.partial) else target


def name_of(spec: ResolvedSpec) -> str:
    """Return the name under which a loss or metric is logged.

    That is the registry's name; or the object's `name`, its `__name__`, or its class's name in snake case.
    """
    target = unwrapped(spec.target)
    if isinstance(target, type) and spec.name in (None, target.__name__):
        return snake_case(target.__name__)
    names = [spec.name, getattr(target, "name", None), getattr(target, "__name__", None)]
    return next((name.strip("<>") for name in names if isinstance(name, str)), snake_case(type(target).__name__))


def is_factory(spec: ResolvedSpec) -> bool:
    """Return whether the spec's target builds a loss or metric, rather than being called with outputs and targets."""
    if isinstance(unwrapped(spec.target), type):
        return True
    if spec.name is None or not inspect.isroutine(unwrapped(spec.target)):
        return False
    try:
        parameters = inspect.signature(spec.target).parameters.values()
    except ValueError:  # written in C, like many of torch's functions
        return False
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return len([p for p in positional if p.default is p.empty and p.name not in spec.options]) < 2


def arguments_of(spec: ResolvedSpec) -> dict[str, Any]:
    """Return what a spec's factory is called with, including a partial's keywords and the defaults beside them."""
    if not isinstance(spec.target, functools.partial):
        return spec.options
    accepted = accepted_options(spec.target, skip=1) or {}
    defaults = {key: one.default for key, one in accepted.items() if one.default is not one.empty}
    return defaults | spec.target.keywords | spec.options


def in_one_spelling(config: Any) -> Any:
    """Return a nest of specs in which each is a mapping with flat options."""
    if config is None:
        return None
    if isinstance(config, list | tuple):
        listed = [in_one_spelling(item) for item in config]
        return listed[0] if len(listed) == 1 else dict(enumerate(listed))
    if is_labelled(config):
        return {label: in_one_spelling(item) for label, item in config.items()}
    spec = read_numbers(merge_options(config, "spec")) if isinstance(config, dict) else {"name": config}
    if is_labelled(spec.get("terms")):
        spec["terms"] = in_one_spelling(spec["terms"])
    return spec
