"""See any object that can change as a mapping from slots to values, which can be read and written.

An attribute's slot is its name, and that of a dict's item is `(key,)`. The others are named in brackets, below.
"""

import collections
import hashlib
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_extras._compat import torch_internals
from lightning_extras._compat.callbacks import frameworks_attributes
from lightning_extras._compat.metric_states import without_condition
from lightning_extras._compat.patching import is_interceptor
from lightning_extras._utils.arrays import fingerprint
from lightning_extras._utils.random_state import generator_state, set_generator_state
from lightning_extras._utils.ranks import local_shard
from lightning_extras.resume.attributes.kinds import (
    CONTAINERS,
    Kind,
    is_users,
    is_wrapper_of_shards,
    kind_of,
    package_of,
)
from lightning_extras.resume.data.kinds import has_plain_state

ITEMS = "[items]"  # all of a list, a set or a long dict; the values of an array; the state of a generator
ORDER = "[order]"  # of a dict's keys
SHAPE = "[shape]"  # of a tensor, with its type
BUFFERS = "[buffers]"  # the names of a layer's buffers, and whether each is in its `state_dict`
HOOKS = "[hooks]"  # of a layer. They can't be written.
STATE = "[state_dict]"
REQUIRES_GRAD = ".requires_grad"  # after the name of a layer's parameter
LONG = 64  # items

Slots = dict[Any, Any]
DELETED: Any = object()


class Copy(NamedTuple):
    """A slot's value that is made anew each time it is read, so that only its content counts."""

    value: Any


class Builtins(NamedTuple):
    """A container that holds nothing but builtins. It is compared and stored whole, at the speed of `pickle`."""

    value: Any
    digest: bytes


class Verbatim(NamedTuple):
    """A value that is stored as it is, and a mark that changes with it."""

    value: Any
    digest: Any


class _Digester(pickle.Pickler):
    def __init__(self) -> None:
        self.digest = hashlib.sha1(usedforsecurity=False)
        self.write = self.digest.update
        super().__init__(self, protocol=2)
        self.fast = True  # so that equal values give equal bytes

    def reducer_override(self, value: Any) -> Any:
        if value is set:
            return NotImplemented
        raise pickle.PicklingError


def as_builtins(value: Any) -> Builtins | None:
    """Return a list, a tuple or a dict as `Builtins`, if it is one and is long."""
    if len(value) <= LONG:
        return None
    digester = _Digester()
    try:
        digester.dump(value)
    except (pickle.PicklingError, ValueError, RecursionError):  # the last two, if it holds itself
        return None
    return Builtins(value, digester.digest.digest())


def has_values(array: Any) -> bool:
    """Return whether a tensor or an array is dense, and has values that can be read."""
    if isinstance(array, np.ndarray):
        return array.dtype.kind not in "OVT"
    if nn.parameter.is_lazy(array) or torch_internals.is_made_of_others(array := local_shard(array)):
        return False
    if array.is_meta or array.is_quantized or array.is_nested or array.layout != torch.strided:
        return False
    return not array.numel() or bool(array.untyped_storage().nbytes())  # FSDP frees what it has gathered


def read(value: Any) -> Slots:
    """Return the slots of an array, a generator or any object with attributes."""
    kind = kind_of(type(value))
    if kind is Kind.GENERATOR:
        state = generator_state(value)
        return {ITEMS: Verbatim(state, fingerprint(state))}
    if kind is Kind.ARRAY:
        if not has_values(value):
            return {}
        return {SHAPE: (tuple(value.shape), value.dtype), ITEMS: Copy(value)}
    slots = {} if type(value) in CONTAINERS else fields_of(value)
    if isinstance(value, nn.Module):
        return slots | _members_of(value)
    if isinstance(value, CONTAINERS):
        return slots | _items_of(value)
    if has_plain_state(value) and package_of(type(value)) != "torch" and not frameworks_attributes(value.__class__):
        slots[STATE] = Copy(value.state_dict())  # which may reach what no attribute shows
    return slots


def fields_of(value: Any) -> Slots:
    """Return an object's attributes, without Lightning's, torch's, and those that its `__getstate__` leaves out."""
    kind: Any = type(value)
    fields = dict(getattr(value, "__dict__", {}))
    if hasattr(kind, "__slots__"):
        members = (one for base in kind.__mro__ for one in vars(base).values() if type(one) is type(slice.start))
        fields |= {one.__name__: getattr(value, one.__name__) for one in members if hasattr(value, one.__name__)}
    get_state = getattr(kind, "__getstate__", None)
    if isinstance(value, Metric) or (get_state is not None and is_users(get_state)):
        kept = get_state(value)  # type: ignore[misc]
        if isinstance(kept, dict):
            fields = {name: one for name, one in fields.items() if kept.get(name) is not None or one is None}
    if isinstance(value, Metric):
        fields = without_condition(fields)
    foreign = frameworks_attributes(kind)
    if "forward" in fields and getattr(fields["forward"], "__func__", None) is getattr(kind, "forward", False):
        del fields["forward"]  # Lightning leaves it there when DDP has called a step
    own = {name: one for name, one in fields.items() if name not in foreign and not name.startswith("_lx_")}
    return {name: one for name, one in own.items() if not is_interceptor(one)}


def _members_of(layer: nn.Module) -> Slots:
    params, buffers, children, persistent = torch_internals.members_of(layer)
    slots: Slots = {BUFFERS: tuple(zip(buffers, persistent, strict=True)), **params, **buffers, **children}
    for name, param in params.items():
        if param is not None:
            slots[name + REQUIRES_GRAD] = param.requires_grad
    slots[HOOKS] = torch_internals.hooks_of(layer)
    return slots


def _items_of(container: Any) -> Slots:
    if not isinstance(container, dict):
        items = sorted(container, key=repr) if isinstance(container, set) else container
        items = items if type(items) is list else list(items)
        slots: Slots = {ITEMS: as_builtins(items) or tuple(items)}
        return slots | {"maxlen": container.maxlen} if isinstance(container, collections.deque) else slots
    items = container if type(container) is dict else dict(dict.items(container))
    if isinstance(container, collections.OrderedDict):
        items = {key: items[key] for key in container}
    slots = {"default_factory": container.default_factory} if isinstance(container, collections.defaultdict) else {}
    if whole := as_builtins(items):
        return slots | {ITEMS: whole}
    if all(type(key) in (str, int) for key in items):
        return slots | {(key,): item for key, item in items.items()} | {ORDER: Verbatim(list(items), tuple(items))}
    return slots | {ITEMS: tuple(items.items())}


def read_layer_beside_shards(layer: nn.Module) -> Slots:
    """Return a layer's slots without its weights, which FSDP swaps and frees as it likes."""
    params, buffers, children, _ = torch_internals.members_of(layer)
    slots = dict(children) if is_wrapper_of_shards(layer) else read(layer)
    return {
        name: value
        for name, value in slots.items()
        if name not in params and (name in buffers or not torch_internals.is_view_of_flat_parameter(value))
    }


def write(target: Any, slots: Mapping[Any, Any]) -> None:
    """Put values into an object's slots, or delete those whose value is `DELETED`."""
    kind = kind_of(type(target))
    if kind is Kind.GENERATOR:
        set_generator_state(target, slots[ITEMS])
    elif kind is Kind.ARRAY:
        _write_array(target, slots)
    else:
        for slot, value in sorted(slots.items(), key=lambda item: _turn(*item)):
            _write_slot(target, slot, value)


def _turn(slot: Any, value: Any) -> int:
    is_late = slot in (ORDER, STATE) or (isinstance(slot, str) and slot.endswith(REQUIRES_GRAD))
    return 0 if value is DELETED else 1 if slot == BUFFERS else 3 if is_late else 2


def _write_array(array: Any, slots: Mapping[Any, Any]) -> None:
    """Values of another shape are from a hook that has made this array for another run's length, and are left out."""
    values = slots.get(ITEMS)
    if isinstance(array, np.ndarray):
        if values is not None and np.shape(values) == array.shape and array.flags.writeable:
            np.copyto(array, values, casting="unsafe")
        return
    if SHAPE in slots:
        array.data = array.new_empty(slots[SHAPE][0], dtype=slots[SHAPE][1])
    local = local_shard(array.detach())
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(local.stride(), local.shape, strict=True))
    if values is not None and values.shape == local.shape and not is_expanded:
        with torch.inference_mode(local.is_inference()):
            local.copy_(values)


def _write_slot(target: Any, slot: Any, value: Any) -> None:
    if isinstance(slot, tuple):
        if value is not DELETED:
            target[slot[0]] = value
        elif slot[0] in target:
            del target[slot[0]]
    elif slot == ITEMS:
        target.clear()
        if value is not DELETED:
            _fill(target, value)
    elif slot == ORDER:
        if value is not DELETED and list(target) != value:
            target_items = [(key, target[key]) for key in dict.fromkeys([*value, *target]) if key in target]
            target.clear()
            _fill(target, target_items)
    elif slot == STATE:
        if value is not DELETED:
            target.load_state_dict(value)
    elif slot != "maxlen" or not isinstance(target, collections.deque):
        _write_attribute(target, slot, value)


def _fill(container: Any, items: Any) -> None:
    if isinstance(container, dict):
        for key, item in items.items() if isinstance(items, dict) else items:
            container[key] = item
    elif isinstance(container, set):
        set.update(container, items)
    else:
        (list if isinstance(container, list) else collections.deque).extend(container, items)


def _write_attribute(target: Any, name: str, value: Any) -> None:
    if not isinstance(target, nn.Module):
        if value is not DELETED:
            object.__setattr__(target, name, value)
        elif hasattr(target, name):
            object.__delattr__(target, name)
        return
    params, buffers, children, _ = torch_internals.members_of(target)
    if name == BUFFERS:
        for buffer, persistent in value:
            held = vars(target).pop(buffer, buffers.get(buffer))
            target.register_buffer(buffer, held if isinstance(held, Tensor) else None, persistent=persistent)
    elif name.endswith(REQUIRES_GRAD):
        if (param := params.get(name.removesuffix(REQUIRES_GRAD))) is not None and value is not DELETED:
            param.requires_grad_(value)
    elif value is DELETED:
        if name in vars(target) or name in params or name in buffers or name in children:
            nn.Module.__delattr__(target, name)
    elif name != HOOKS:
        nn.Module.__setattr__(target, name, value)
