"""Choosing parameters: by `params`, `ndim` and `exclude` for an optimizer or a group, and by `no_decay`."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_extras._compat.torch_internals import marked_for_no_decay, rank_of
from lightning_extras._migrate.pickles import Pickled
from lightning_extras.config.errors import list_some, normalize
from lightning_extras.config.patterns import Names, clean_modules, parameter_names, read_patterns, select
from lightning_extras.config.values import integer

NoDecay = bool | list[bool | str]
_NORM_CLASS = re.compile(r"Norm(Act)?(\d[dD])?$")


def name_some(params: Iterable[nn.Parameter], names: Names) -> str:
    """Name the first few parameters, for a message."""
    return list_some([repr(names[param][0]) if names[param] else f"shape {tuple(param.shape)}" for param in params])


@dataclass(frozen=True)
class Selection(Pickled):
    """The parameters that match `params` (all, without any), have a rank in `ndim`, and don't match `exclude`."""

    params: list[str] | None = None
    ndim: list[int] | None = None
    exclude: list[str] | None = None

    @classmethod
    def read(cls, fields: Mapping[str, Any], config_path: str) -> "Selection":
        """Check a spec's `params`, `ndim` and `exclude`."""
        given: dict[str, Any] = {}
        for key in ("params", "exclude"):
            if key in fields:
                given[key] = read_patterns(fields[key], f"{config_path}.{key}")
        if "ndim" in fields:
            ranks = fields["ndim"] if isinstance(fields["ndim"], list | tuple) and fields["ndim"] else [fields["ndim"]]
            given["ndim"] = sorted(integer(rank, f"{config_path}.ndim", minimum=0) for rank in ranks)
        return cls(**given)

    def summary(self) -> dict[str, Any]:
        """Return the fields that are set."""
        return {key: value for key, value in vars(self).items() if value is not None}

    @property
    def is_given(self) -> bool:
        """Whether any field is set."""
        return bool(self.summary())

    def choose(self, names: Names, config_path: str) -> list[nn.Parameter]:
        """Return the chosen ones among `names`, in their order."""
        chosen = select(names, self.params, f"{config_path}.params") if self.params else list(names)
        if self.exclude:
            excluded = set(select(names, self.exclude, f"{config_path}.exclude"))
            chosen = [param for param in chosen if param not in excluded]
        if self.ndim:
            _require_shapes(chosen, names, f"{config_path}.ndim")
            chosen = [param for param in chosen if rank_of(param) in self.ndim]
        if names and not chosen:
            raise ValueError(f"{config_path}: no parameter fits {self.summary()}. Widen the choice, or remove it.")
        return chosen


def read_no_decay(value: Any, config_path: str) -> NoDecay:
    """Return a flag as it is, and anything else as a list of patterns, "auto" and True."""
    if isinstance(value, bool):
        return value
    if isinstance(value, list | tuple) and any(item is True for item in value):
        patterns = [item for item in value if item is not True]
        return [True, *read_patterns(patterns, config_path)] if patterns else True
    return list(read_patterns(value, config_path))


def says_auto(no_decay: NoDecay, own: Names) -> bool:
    """Return whether `no_decay` has the word `auto`."""
    return isinstance(no_decay, list) and any(_is_auto(item, own) for item in no_decay)


def _is_auto(item: object, own: Names) -> bool:
    """Return whether this is `auto`, in any case, and no parameter's name."""
    return isinstance(item, str) and normalize(item) == "auto" and not any(item in aliases for aliases in own.values())


def without_decay(no_decay: NoDecay, own: Names, model: nn.Module | None, config_path: str) -> set[Tensor]:
    """Return those of an optimizer's `own` parameters that `no_decay` spares."""
    items = [no_decay] if isinstance(no_decay, bool) else no_decay
    patterns = [item for item in items if isinstance(item, str)]
    spared: set[Tensor] = set()
    if is_auto := says_auto(no_decay, own):
        if model is None:
            raise ValueError(f"{config_path}: 'auto' asks the modules. Pass the model, or write `no_decay: true`.")
        patterns = [pattern for pattern in patterns if not _is_auto(pattern, own)]
        spared |= _of_norms_and_marked(model) | listed_by_modules(model)
    if is_auto or True in items:
        _require_shapes(own, own, config_path)
        spared |= {param for param, aliases in own.items() if rank_of(param) in (0, 1) or any(map(_is_bias, aliases))}
    if patterns:
        spared |= set(select(own, patterns, config_path))
    return spared


def _of_norms_and_marked(model: nn.Module) -> set[Tensor]:
    spared: set[Tensor] = set()
    for _, module in clean_modules(model):
        if any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__):
            spared.update(module.parameters(recurse=False))
        spared.update(map(module.get_parameter, marked_for_no_decay(module)))
    return spared


def listed_by_modules(model: nn.Module) -> set[Tensor]:
    """Return what each module's `no_weight_decay()` names."""
    spared: set[Tensor] = set()
    for _, module in clean_modules(model):
        if not callable(listing := getattr(module, "no_weight_decay", None)):
            continue
        patterns = [pattern for name in listing() for pattern in (name, f"{name}.*")]  # timm lists some that it lacks
        for param, aliases in parameter_names(module).items():
            if any(fnmatch.fnmatchcase(alias, pattern) for alias in aliases for pattern in patterns):
                spared.add(param)
    return spared


def _require_shapes(params: Iterable[nn.Parameter], names: Names, config_path: str) -> None:
    if lazy := [param for param in params if nn.parameter.is_lazy(param)]:
        raise ValueError(
            f"{config_path}: {name_some(lazy, names)} have no shape yet. Run one batch first, or use patterns."
        )
    if any(rank_of(param) is None for param in params):
        raise ValueError(
            f"{config_path}: FSDP has joined the parameters into flat ones. Use FSDPStrategy(use_orig_params=True)."
        )


def _is_bias(name: str) -> bool:
    return name.rpartition(".")[2] in ("bias", "bias_k", "bias_v")
