"""Apply an initializer to a tensor, or to the layers of a module."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_extras._compat.patching import is_instance_of
from lightning_extras._compat.torch_internals import replace_reset_parameters
from lightning_extras._utils.devices import device_with_float64
from lightning_extras._utils.messages import warn
from lightning_extras._utils.ranks import full_tensor, is_sharded
from lightning_extras.config.errors import list_some
from lightning_extras.config.other_tools import explaining_spellings
from lightning_extras.config.patterns import Names, parameter_names, read_patterns, select
from lightning_extras.config.specs import ResolvedSpec, check_options, describe, is_labelled, read_config, read_spec
from lightning_extras.config.types import InitializerSpec
from lightning_extras.config.values import flag, integer, number, read_numbers
from lightning_extras.layers.initializers import uses_keras_fans

Target = TypeVar("Target", bound=nn.Module | Tensor)

_Owners = dict[Tensor, list[tuple[nn.Module, str]]]  # the layers that have each parameter, and their names for it
_GATE_FIELDS = ("per_gate", "forget_bias")
_FIELDS = ("params", "bias", "seed", *_GATE_FIELDS)


class _Default(str):
    """A default value that can be told from the same value passed by the caller, which overrides the spec's."""


_DEFAULT_BIAS = _Default("zeros")


@dataclass(frozen=True)
class _Job:
    """How to fill one tensor. It is drawn in `parts` separate blocks of rows, and its `padding` rows are kept.

    An LSTM's bias gets the value `forget` at its forget gate, and may have no `spec` for the other gates.
    """

    spec: ResolvedSpec | None
    label: str
    seed: int | None
    parts: int = 1
    transposed: bool = False
    padding: tuple[int, ...] = ()
    forget: float | None = None


def initialize(
    module_or_tensor: Target,
    spec: str | InitializerSpec | Mapping[str, Any] | Callable[..., Any] | None,
    *,
    params: str | list[str] | None = None,
    bias: str | float | Mapping[str, Any] | Callable[..., Any] | None = _DEFAULT_BIAS,
    seed: int | None = None,
    per_gate: bool | None = None,
    forget_bias: float | None = None,
    **options: Any,
) -> Target:
    """Initialize a tensor, or a module's linear, convolution, embedding, attention and recurrent layers, in place.

    Args:
        module_or_tensor: What to initialize. It is returned.
        spec: An initializer spec, a mapping of labels to specs, which run in order, or None to change nothing.
        params: Patterns that narrow the choice. One that matches no weight of such a layer sets whatever it matches.
            Frozen parameters are left as they are, unless a pattern matches them.
        bias: The initializer or the value of those layers' biases; None or "keep" leaves them.
        seed: Repeats the draw, on any device, and leaves the global generator untouched.
        per_gate: Draws each gate of an LSTM or a GRU as a matrix of its own, with that matrix's fans.
        forget_bias: The bias of an LSTM's forget gate, such as 1.
        **options: Options of the initializer.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> net = lx.initialize(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), "he_normal")
        >>> lx.initialize(torch.empty(2), "constant", value=0.5)
        tensor([0.5000, 0.5000])
    """
    if not isinstance(module_or_tensor, nn.Module | Tensor):
        raise ValueError(f"initialize: got a {type(module_or_tensor).__name__}. Pass a module or a tensor.")
    config = read_config("initializer", spec, "initializer")
    if config is None:
        return module_or_tensor
    configs = {"initializer": config}
    if is_labelled(config) and config and not set(config) & {*_FIELDS, "options"}:
        configs = {f"initializer.{label}": item for label, item in config.items()}
    overrides: dict[str, Any] = {**options, "params": params, "seed": seed}
    overrides |= {"per_gate": per_gate, "forget_bias": forget_bias}
    if bias is not _DEFAULT_BIAS:
        overrides["bias"] = "keep" if bias is None else bias
    with explaining_spellings("initializer", config, "initializer"):
        specs = [_read(item, config_path, overrides) for config_path, item in configs.items()]
    if isinstance(module_or_tensor, nn.Module):
        _initialize_module(module_or_tensor, specs)
        return module_or_tensor
    for checked in specs:
        if "params" in checked.fields:
            raise ValueError(f"{checked.config_path}.params: a tensor has no parameters to match. Pass its module.")
        if of_layers := checked.fields.keys() & _GATE_FIELDS:
            raise ValueError(f"{checked.config_path}.{min(of_layers)}: a tensor has no gates. Pass its layer.")
        if module_or_tensor.is_meta:
            raise checked.error("a tensor on the meta device has no values. Pass its module.")
        _fill(module_or_tensor, _Job(checked, "the tensor", checked.fields.get("seed")))
    return module_or_tensor


def _read(config: Any, config_path: str, overrides: dict[str, Any] | None = None) -> ResolvedSpec:
    spec = read_spec("initializer", config, config_path, fields=_FIELDS, overrides=overrides)
    check_options(spec, skip=1, also=_FIELDS)
    flag(spec.fields.get("per_gate", False), f"{config_path}.per_gate")
    if "forget_bias" in spec.fields:
        spec.fields["forget_bias"] = number(spec.fields["forget_bias"], f"{config_path}.forget_bias")
    if "seed" in spec.fields:
        spec.fields["seed"] = integer(spec.fields["seed"], f"{config_path}.seed", minimum=0)
    return spec


def _bias_spec(spec: ResolvedSpec) -> ResolvedSpec | None:
    bias = read_numbers(spec.fields.get("bias", "zeros"))
    if isinstance(bias, int | float) and not isinstance(bias, bool):
        bias = {"name": "constant", "value": bias}
    return None if bias == "keep" else _read(bias, f"{spec.config_path}.bias")


def _initialize_module(module: nn.Module, specs: list[ResolvedSpec]) -> None:
    names = parameter_names(module)
    owners: _Owners = {param: [] for param in names}
    for layer in module.modules():
        for attribute, param in layer.named_parameters(recurse=False):
            owners[param].append((layer, attribute))
    passed_over: dict[nn.Parameter, None] = {}
    filled: set[Tensor] = set()
    for spec in specs:
        chosen, others = _choose(module, spec, names, owners)
        jobs = {param: _job(spec, chosen[param], param, names, owners) for param in chosen}
        if "forget_bias" in spec.fields:
            _add_forget_bias(jobs, spec, names, owners)
        for param, job in jobs.items():
            if not param.is_meta:
                _fill(param, job)
                continue
            for layer, attribute in owners[param]:
                replace_reset_parameters(layer, _reset, layer, attribute, job)
        filled |= jobs.keys()
        passed_over |= dict.fromkeys(others)
    if left := [names[p][0] for p in passed_over if p not in filled and is_matrix_of_weights(owners[p][0][0], p)]:
        warn(
            f"initializer: passed over {list_some(list(map(repr, left)), 10)}, of no layer that it knows. To set such "
            f"a matrix, name it, as in params={left[0]!r}; to keep it without this warning, name the layers to set."
        )


def _job(spec: ResolvedSpec, chosen: ResolvedSpec, param: nn.Parameter, names: Names, owners: _Owners) -> _Job:
    """Return how `spec` has the initializer `chosen`, which is itself or that of its biases, fill a parameter."""
    label, (layer, attribute) = names[param][0], owners[param][0]
    if nn.parameter.is_lazy(param):
        raise spec.error(f"{label!r} has no shape yet. Run one batch first, then initialize.")
    tables = [owner for owner, _ in owners[param] if isinstance(owner, EMBEDDINGS)]
    seed = spec.fields.get("seed")
    return _Job(
        spec=chosen,
        label=repr(label),
        # A seed for each tensor, so that the order of materialization doesn't matter.
        seed=None if seed is None else random.Random(f"{seed}/{label}").getrandbits(32),
        parts=blocks_of(layer, attribute, per_gate=spec.fields.get("per_gate", False)),
        transposed=is_transposed(layer, attribute, keras_fans=uses_keras_fans(chosen.target)),
        padding=tuple(table.padding_idx for table in tables if table.padding_idx is not None),
    )


def _add_forget_bias(jobs: dict[nn.Parameter, _Job], spec: ResolvedSpec, names: Names, owners: _Owners) -> None:
    """Set the forget gate in each LSTM that `jobs` reach. torch adds two biases, so one of them gets 0."""
    layers = {owners[param][0][0] for param in jobs}
    biases = [(p, attribute) for p in names for layer, attribute in owners[p][:1] if layer in layers and is_lstm(layer)]
    biases = [(param, attribute) for param, attribute in biases if attribute.startswith("bias_")]
    if not biases:
        raise ValueError(f"{spec.config_path}.forget_bias: it reaches no LSTM with biases. Remove it.")
    for param, attribute in biases:
        value = spec.fields["forget_bias"] if attribute.startswith("bias_ih") else 0.0
        jobs[param] = replace(jobs.get(param, _Job(None, repr(names[param][0]), None)), forget=value)


def _choose(
    module: nn.Module, spec: ResolvedSpec, names: Names, owners: _Owners
) -> tuple[dict[nn.Parameter, ResolvedSpec], list[nn.Parameter]]:
    """Return the parameters to set, each with its initializer, and those that match but belong to no known layer."""
    bias = _bias_spec(spec)
    roles = {param: role_of(*owners[param][0]) for param in names}
    # Under a parametrization, the stored tensors belong to a list inside the layer.
    for layer in module.modules():
        if is_known_layer(layer) and nn.utils.parametrize.is_parametrized(layer):
            roles.update(dict.fromkeys(layer.get_submodule("parametrizations").parameters(), "derived"))
    chosen: dict[nn.Parameter, ResolvedSpec] = {}
    others: list[nn.Parameter] = []
    config_path = f"{spec.config_path}.params"
    patterns = read_patterns(spec.fields["params"], config_path) if "params" in spec.fields else [None]
    for pattern in patterns:
        matched = _not_frozen(spec, names, roles) if pattern is None else select(names, pattern, config_path)
        if derived := [param for param in matched if roles[param] == "derived"]:
            raise spec.error(
                f"the layer of {names[derived[0]][0]!r} computes its weight from other tensors. "
                "Initialize it before weight_norm, spectral_norm or another parametrization."
            )
        others += [param for param in matched if roles[param] is None]
        if any(roles[param] == "weight" for param in matched):
            chosen |= {param: spec for param in matched if roles[param] == "weight"}
            chosen |= {param: bias for param in matched if roles[param] == "bias" and bias and param not in chosen}
        elif pattern is not None:
            chosen |= dict.fromkeys(matched, spec)
        elif names and not type(module).__module__.startswith("torch.nn.modules."):
            raise spec.error(
                f"{type(module).__name__} has no linear, convolution, embedding, attention or "
                f"recurrent layer. Name what to set, like params={next(iter(names.values()))[0]!r}."
            )
    return chosen, others


def _not_frozen(spec: ResolvedSpec, names: Names, roles: Mapping[nn.Parameter, str | None]) -> list[nn.Parameter]:
    """Leave out frozen parameters, which are pretrained as a rule. One on the meta device has no values to keep."""
    params = [param for param in names if param.requires_grad or param.is_meta]
    if "weight" in roles.values() and all(roles[param] != "weight" for param in params):
        raise spec.error("all the weights are frozen, so it would change none. To draw them anew, pass params='*'.")
    return params


def _reset(original: Callable[[], None] | None, layer: nn.Module, attribute: str, job: _Job) -> None:
    """Run the layer's own `reset_parameters`, which materializing it from the meta device calls, and then fill."""
    if original is not None:
        original()
    _fill(getattr(layer, attribute), job)


@torch.no_grad()
def _fill(tensor: Tensor, job: _Job) -> None:
    """Fill a whole, full-precision copy of the tensor, and copy it back. That suits every dtype and sharding."""
    device = device_with_float64(tensor.device) if job.seed is None else torch.device("cpu")
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    values = full_tensor(tensor).to(device, dtype, copy=True)
    kept = {row: values[row].clone() for row in job.padding}
    if job.spec is not None:
        _draw(values.T if job.transposed else values, job.spec, job)
    if job.forget is not None:
        values.chunk(4)[1].fill_(job.forget)
    for row, content in kept.items():
        values[row] = content
    if is_sharded(tensor):
        from torch.distributed.tensor import distribute_tensor  # a slow import that few need

        values = distribute_tensor(values.to(tensor.device), tensor.device_mesh, tensor.placements)  # type: ignore[attr-defined]
    tensor.copy_(values)


def _draw(values: Tensor, spec: ResolvedSpec, job: _Job) -> None:
    shape = tuple(reversed(values.shape) if job.transposed else values.shape)
    failure = f"{describe(spec)} can't fill {job.label}, of shape {shape}: "
    with torch.random.fork_rng(devices=[], enabled=job.seed is not None), values.device:
        if job.seed is not None:
            torch.default_generator.manual_seed(job.seed)
        for part in values.chunk(job.parts) if job.parts > 1 else [values]:
            with spec.reporting(TypeError, ValueError, prefix=failure):
                result = spec.target(part, **spec.options)
            if isinstance(result, Tensor) and result is not part:  # a function such as `torch.randn_like`
                part.copy_(result)


EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, *EMBEDDINGS),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def _is_conv1d_of_gpt2(layer: nn.Module) -> bool:
    """Return whether this is Hugging Face's `Conv1D`: a linear layer whose weight is `(in, out)`."""
    return is_instance_of(layer, "Conv1D") and hasattr(layer, "nf") and not isinstance(layer, _LAYERS)


def is_known_layer(layer: nn.Module) -> bool:
    """Return whether this is a linear, convolution, embedding, attention or recurrent layer."""
    return isinstance(layer, _LAYERS) or _is_conv1d_of_gpt2(layer)


def is_lstm(layer: nn.Module) -> bool:
    """Return whether the layer has an input, a forget, a cell and an output gate, in that order."""
    return isinstance(layer, nn.LSTM | nn.LSTMCell)


def role_of(layer: nn.Module, attribute: str) -> str | None:
    """Return whether a layer's parameter is a "weight", a "bias", the source of a "derived" weight, or none of them."""
    if not is_known_layer(layer) or attribute in ("bias_k", "bias_v"):  # those two are learnt positions
        return None
    if attribute.endswith(("_g", "_v")):
        return "derived"
    return next((role for role in ("weight", "bias") if role in attribute), None)


def blocks_of(layer: nn.Module, attribute: str, *, per_gate: bool) -> int:
    """Return how many matrices that are drawn apart lie one above the other in a parameter."""
    if attribute == "in_proj_weight":
        return 3
    if not per_gate or not attribute.startswith(("weight_ih", "weight_hh")):
        return 1
    if is_lstm(layer):
        return 4
    return 3 if isinstance(layer, nn.GRU | nn.GRUCell) else 1


def is_transposed(layer: nn.Module, attribute: str, *, keras_fans: bool) -> bool:
    """Return whether a parameter's rows are its inputs. For Keras' initializers, those of an embedding are."""
    if isinstance(layer, EMBEDDINGS):
        return keras_fans
    return _is_conv1d_of_gpt2(layer) and attribute == "weight"


def is_matrix_of_weights(layer: nn.Module, param: Tensor) -> bool:
    """Return whether a parameter has two axes longer than 1, and is no scale or bias of a norm layer."""
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm) or nn.parameter.is_lazy(param):
        return False
    return sum(size > 1 for size in param.shape) > 1
