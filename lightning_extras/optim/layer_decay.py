"""Layer-wise decay of the rate, as in BEiT and MAE: each layer trains more slowly than the one after it."""

import fnmatch
import itertools
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_extras._utils.messages import words_of
from lightning_extras.config.errors import list_some, shown, suggest
from lightning_extras.config.patterns import clean_modules, clean_name, parameter_names, read_patterns, unwrap
from lightning_extras.config.values import number

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_INPUT_WORDS = {"embed", "embedding", "embeddings", "emb", "stem", "wte", "wpe", "pos", "token", "tokens"}
_HEAD_WORDS = {"head", "heads", "classifier", "regressor", "pooler", "logits", "score"}


class Depth(NamedTuple):
    """A parameter's place: how many layers it lies below the head, and the name of its part of the model."""

    steps: int = 0
    name: str = ""


class Run(NamedTuple):
    """Neighbouring blocks of one class in the container whose members' names start with `prefix`."""

    prefix: str
    blocks: list[nn.Module]

    @property
    def has_inner_layers(self) -> bool:
        return bool(_blocks_in(self.blocks[0]))

    def is_among(self, params: set[Tensor]) -> bool:
        return any(param in params for block in self.blocks for param in block.parameters())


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
            trained = {param for param in own if param.requires_grad}
            layers = self.find_layers(model, trained, f"{config_path}.layer_decay")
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
        last = max(place for place, param in enumerate(params) if param in inside)
        sides = self.sides(model, layers)
        for param in (param for param in (*params[:first], *params[last + 1 :]) if param in sides):
            depths[param] = Depth(len(layers) + 1, "before_layers") if sides[param] else Depth()
        return depths

    def find_layers(self, model: nn.Module, trained: set[Tensor], config_path: str) -> list[nn.Module]:
        """Return the model's one stack of layers. Blocks go before an MLP's plain layers, and trained before frozen."""
        runs, fix = runs_in(model, _holds_towers), "Name their container, or list them in order, in `layers`."
        if not runs:
            raise ValueError(f"{config_path}: {type(model).__name__} has no ModuleList or Sequential of layers. {fix}")
        stages: dict[tuple[str, str], list[nn.Module]] = {}  # `layer1` and `layer2` are stages of one stack
        for prefix, blocks in runs:
            stages.setdefault((_stack_of(prefix), type(blocks[0]).__name__), []).extend(blocks)

        def rank(run: Run) -> tuple[bool, bool, int]:
            is_repeated = len(stages[_stack_of(run.prefix), type(run.blocks[0]).__name__]) > 1
            has_blocks = is_repeated and run.has_inner_layers
            return has_blocks, run.is_among(trained), 0 if has_blocks else len(run.blocks)

        best, outermost = best_runs(runs, rank)
        if len({_stack_of(run.prefix) if rank(run)[0] else run.prefix for run in outermost}) > 1:
            found = [f"{run.prefix[:-1]!r} ({len(run.blocks)} {type(run.blocks[0]).__name__})" for run in outermost]
            raise ValueError(
                f"{config_path}: there are several stacks of layers, {list_some(found)}, and their order is unclear. "
                f"{fix} Give towers that run side by side an optimizer each."
            )
        known = {block for run in best for block in run.blocks}
        return [layer for run in outermost for block in run.blocks for layer in _layers_of_stage(block, known)]

    def sides(self, model: nn.Module, layers: list[nn.Module]) -> dict[Tensor, bool]:
        """Return whether a parameter outside of the layers feeds them, wherever a name or a shape shows that.

        The order in which a model has registered its parts needn't be that of its forward pass.
        """
        inside = {module for layer in layers for module in layer.modules()}
        around = {module for module in model.modules() if not inside.isdisjoint(module.modules())}
        matrices = [param.shape[:2] for param in layers[0].parameters() if param.ndim > 1]
        width, read_by_heads = next(iter(matrices), ()), {size for p in layers[-1].parameters() for size in p.shape[:2]}
        sides: dict[Tensor, bool] = {}
        for parent in (module for module in model.modules() if module in around and module not in inside):
            for name, param in parent.named_parameters(recurse=False):
                if _INPUT_WORDS.intersection(words_of(name)):
                    sides[param] = True
            for name, part in parent.named_children():
                words, linear = words_of(name), [one for one in part.modules() if isinstance(one, nn.Linear)]
                if part in around or name.isdigit():  # a Sequential has its parts in their order
                    continue
                gives_other_width = bool(linear) and linear[-1].out_features not in width
                if _INPUT_WORDS.intersection(words[-1:]) or isinstance(part, nn.Embedding):
                    sides |= dict.fromkeys(part.parameters(), True)
                elif _HEAD_WORDS.intersection(words) or (gives_other_width and linear[0].in_features in read_by_heads):
                    sides = dict.fromkeys(part.parameters(), False) | sides  # a tied head goes with its embedding
                    read_by_heads |= {one.out_features for one in linear}
        return sides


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


def runs_in(model: nn.Module, is_passed_over: Callable[[nn.Module], bool] = lambda _: False) -> list[Run]:
    """Return the runs of blocks in all containers."""
    return [
        Run(prefix, list(blocks))
        for prefix, module in clean_modules(model)
        if isinstance(module, _CONTAINERS) and not is_passed_over(module)
        for _, blocks in itertools.groupby(_blocks_in(module), key=lambda block: type(block).__name__)
    ]


def best_runs(runs: list[Run], rank: Callable[[Run], tuple[int, ...]]) -> tuple[list[Run], list[Run]]:
    """Return the runs of the highest rank, and those among them that lie in no other's block."""
    highest = max(map(rank, runs))
    best = list({tuple(run.blocks): run for run in runs if rank(run) == highest}.values())
    nested = {module for run in best for block in run.blocks for module in block.modules() if module is not block}
    return best, [run for run in best if run.blocks[0] not in nested]


def _holds_towers(container: nn.Module) -> bool:
    """Return whether this is a `ModuleDict` of parts that have no numbers, and stacks of their own."""
    if not isinstance(container, nn.ModuleDict) or any(re.search(r"\d", key) for key in container):
        return False
    stacks = (
        _blocks_in(one) for part in container.children() for one in part.modules() if isinstance(one, _CONTAINERS)
    )
    return any(len(blocks) > 1 and _blocks_in(blocks[0]) for blocks in stacks)


def _stack_of(prefix: str) -> str:
    """Return a container's name without the number of its stage. `tower1` and `tower2` stay apart."""
    return re.sub(r"(^|\.|layers?|stages?|blocks?|conv|res)_?\d+", r"\1", prefix)


def _layers_of_stage(stage: nn.Module, blocks: set[nn.Module]) -> list[nn.Module]:
    """Return the blocks of a stage such as Swin's, or a block itself."""
    container = stage if isinstance(stage, _CONTAINERS) else getattr(stage, "blocks", getattr(stage, "layers", None))
    inner = [block for block in _blocks_in(container) if block in blocks] if isinstance(container, _CONTAINERS) else []
    return inner or [stage]
