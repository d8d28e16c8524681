"""Layer-wise decay of the rate, as in BEiT and MAE: each layer trains more slowly than the one after it."""

import fnmatch
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_extras.config.errors import list_some, shown, suggest
from lightning_extras.config.patterns import clean_modules, clean_name, parameter_names, read_patterns, unwrap
from lightning_extras.config.values import number


class Depth(NamedTuple):
    """A parameter's place: how many layers it lies below the head, and the name of its part of the model."""

    steps: int = 0
    name: str = ""


class _Run(NamedTuple):
    """Neighbouring blocks of one class in the container whose members' names start with `prefix`."""

    prefix: str
    blocks: list[nn.Module]


@dataclass(frozen=True)
class LayerDecay:
    """The checked fields `layer_decay` and `layers`."""

    factor: float
    layers: list[str] | None

    @classmethod
    def read(cls, fields: Mapping[str, Any], config_path: str) -> "LayerDecay | None":
        """Check a spec's `layer_decay` and `layers`, and return None if it has neither."""
        layers = read_patterns(fields["layers"], f"{config_path}.layers") if "layers" in fields else None
        if "layer_decay" not in fields:
            if layers:
                raise ValueError(
                    f"{config_path}.layers: {shown(layers)} has no use without `layer_decay`. Add one, like 0.75."
                )
            return None
        factor = number(fields["layer_decay"], f"{config_path}.layer_decay", minimum=0, maximum=1)
        if factor == 0:
            raise ValueError(f"{config_path}.layer_decay: 0 would stop all layers. Use a factor such as 0.75.")
        return cls(factor, layers)

    def depths(self, model: nn.Module | None, own: Collection[Tensor], config_path: str) -> dict[Tensor, Depth]:
        """Return the depth of each of the model's parameters. One between two layers goes with the next."""
        if model is None:
            raise ValueError(f"{config_path}.layer_decay: parameters alone don't show the layers. Pass the model.")
        if self.layers:
            layers = _named_layers(model, self.layers, f"{config_path}.layers")
        else:
            layers = _longest_run(model, {param for param in own if param.requires_grad}, f"{config_path}.layer_decay")
        inside: dict[Tensor, Depth] = {}
        for index, layer in enumerate(layers):
            for param in layer.parameters():
                inside.setdefault(param, Depth(len(layers) - index, f"layer.{index}"))
        params = list(parameter_names(model))
        first = next(place for place, param in enumerate(params) if param in inside)
        depths: dict[Tensor, Depth] = dict.fromkeys(params[:first], Depth(len(layers) + 1, "before_layers"))
        depth = Depth()
        for param in reversed(params[first:]):
            depth = depths[param] = inside.get(param, depth)
        return depths


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _blocks_in(container: nn.Module) -> list[nn.Module]:
    return [unwrap(child) for child in container.children() if _has_parameters(child)]


def _named_layers(model: nn.Module, patterns: list[str], config_path: str) -> list[nn.Module]:
    """Return the outermost modules that the patterns match or, if that is a single one, its children."""
    modules = {prefix[:-1]: module for prefix, module in clean_modules(model) if prefix and _has_parameters(module)}
    found: list[str] = []
    for pattern in patterns:
        matched = [name for name in modules if fnmatch.fnmatchcase(name, clean_name(pattern))]
        if not matched:
            raise ValueError(
                f"{config_path}: {shown(pattern)} matches no module with parameters. {suggest(pattern, modules)}"
            )
        for name in matched:
            if not any(f"{name}.".startswith(f"{earlier}.") for earlier in found):
                found.append(name)
    layers = [modules[name] for name in found]
    if len(layers) == 1 and found == list(map(clean_name, patterns)):
        return _blocks_in(layers[0]) or layers
    return layers


def _longest_run(model: nn.Module, trained: set[Tensor], config_path: str) -> list[nn.Module]:
    """Return the longest run of blocks of one class in a `ModuleList`, `ModuleDict` or `Sequential`."""
    runs = [
        _Run(prefix, list(blocks))
        for prefix, module in clean_modules(model)
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        for _, blocks in itertools.groupby(_blocks_in(module), key=lambda block: type(block).__name__)
    ]
    fix = "Name their container, or list them, in `layers`."
    if not runs:
        raise ValueError(f"{config_path}: {type(model).__name__} has no ModuleList or Sequential of layers. {fix}")

    def rank(run: _Run) -> tuple[bool, bool, int]:
        """Put blocks before the plain layers of an MLP head, and what this optimizer trains before a teacher, say."""
        has_blocks = len(run.blocks) > 1 and bool(_blocks_in(run.blocks[0]))
        is_trained = any(param in trained for block in run.blocks for param in block.parameters())
        return has_blocks, is_trained, len(run.blocks)

    highest = max(map(rank, runs))
    best = [run for run in runs if rank(run) == highest]
    nested = {module for run in best for block in run.blocks for module in block.modules() if module is not block}
    outermost = list({tuple(run.blocks): run for run in best if run.blocks[0] not in nested}.values())
    if len(outermost) > 1:
        tied = list_some([f"{run.prefix[:-1]!r} ({type(run.blocks[0]).__name__})" for run in outermost])
        raise ValueError(f"{config_path}: {tied} have {highest[-1]} layers each, so which to decay is unclear. {fix}")
    return outermost[0].blocks
