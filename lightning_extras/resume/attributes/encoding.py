"""Turn a slot's value into tensors and builtins, and back. `docs/checkpoint-format.md` lists the forms."""

import collections
import copy
import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_extras._compat.packages import both
from lightning_extras._migrate.pickles import Pickled
from lightning_extras._utils.arrays import pack, unpack
from lightning_extras._utils.messages import is_credential
from lightning_extras._utils.random_state import generator_state, new_generator
from lightning_extras._utils.ranks import is_sharded, local_shard
from lightning_extras.resume.attributes import names, slots
from lightning_extras.resume.attributes.kinds import COMPOUNDS, Kind, compound_name, holds_resource, kind_of
from lightning_extras.resume.attributes.scan import Path, Scan
from lightning_extras.resume.attributes.slots import DELETED, HOOKS, Builtins, Copy, Verbatim

_MAX_LISTED = 32  # values. A tensor of its own costs a file some 200 bytes, and a save as long as 1,000 numbers do.


class Unstorable(Exception):
    """A value can't be stored, or what was stored can't be made again."""


class Encoder:
    """Encodes the values of one save. An original object becomes its path. A new one is stored where it is met.

    `weights` has the name of each of the module's tensors that Lightning won't load, by its id.
    """

    def __init__(self, scan: Scan, weights: Mapping[int, str], module: nn.Module) -> None:
        self._scan, self._weights, self._module = scan, weights, module
        self._labels: dict[int, tuple[str, Any]] = {}  # the new objects so far, by their ids
        self._slot = "", 0  # the name of the slot under way, and how many came before it
        self._secrets: list[str] | None = None

    def encode(self, value: Any, name: str) -> Any:
        """Return the stored form of the slot called `name`, or raise `Unstorable`."""
        self._slot = name, (count := len(self._labels))
        try:
            return self._encode(value, name)
        except (Unstorable, RecursionError) as error:
            while len(self._labels) > count:
                self._labels.popitem()
            raise Unstorable from error

    def is_secret(self, name: str, value: Any) -> bool:
        """Return whether a value is a credential: by its name, or since it holds one from the environment."""
        text = value.decode("latin-1") if isinstance(value, bytes) else value
        if not isinstance(text, str):
            return False
        if self._secrets is None:
            known = [*os.environ.items(), *(item for one in self._scan.slots.values() for item in one.items())]
            long = [(str(key), one) for key, one in known if type(one) is str and len(one) >= 12]
            self._secrets = [one for key, one in long if is_credential(key, one) and not os.path.isdir(one)]
        return is_credential(name, text) or any(secret in text for secret in self._secrets)

    def _encode(self, value: Any, name: str) -> Any:
        kind = type(value)
        if value is DELETED:
            return ("deleted",)
        if kind is Verbatim:
            return "builtins", value.value
        if kind is Copy:
            is_array = kind_of(type(value.value)) is Kind.ARRAY
            return self._array(value.value) if is_array else self._encode(value.value, name)
        if kind is tuple and (whole := slots.as_builtins(value)):
            value, kind = whole, Builtins
        if kind is Builtins:
            self._refuse_secrets(value.value, name)
            return "builtins", pickle.loads(pickle.dumps(value.value))  # the fastest deep copy
        sort = kind_of(kind)
        if sort in (Kind.SCALAR, Kind.COMPOUND):
            if self.is_secret(name, value):
                raise Unstorable
            if (compound := compound_name(kind)) is None:
                return value
            if compound == "tuple" and len(value) == 2 and type(value[0]) is str:  # as an item of a dict is
                return compound, self._encode(kind, name), value[0], self._encode(value[1], f"{name}.{value[0]}")
            return compound, *(self._encode(part, name) for part in COMPOUNDS[compound][1](value))
        if sort is Kind.OPAQUE and (found := names.name_of(value)):
            return "code", *found
        if id(value) not in self._weights and (path := self._scan.path_of(value)) is not None:
            return "original", path
        if id(value) in self._labels:
            return "again", self._labels[id(value)][0]
        label = f"{self._slot[0]} {len(self._labels) - self._slot[1]}"  # alike on all ranks
        self._labels[id(value)] = label, value
        return "new", label, self._new(value, sort, name)

    def _refuse_secrets(self, value: Any, name: str) -> None:
        if type(value) not in (list, tuple, set, dict):
            if self.is_secret(name, value):
                raise Unstorable
        elif not set(map(type, value.values() if type(value) is dict else value)) <= {int, float, bool}:
            for key, item in value.items() if type(value) is dict else (("", one) for one in value):
                self._refuse_secrets(item, f"{name}.{key}" if key else name)

    def _new(self, value: Any, kind: Kind, name: str) -> Any:
        if kind is Kind.GENERATOR:
            return "generator", generator_state(value)
        if kind is Kind.ARRAY:
            stored = self._array(value)
            if isinstance(value, np.ndarray):
                return stored
            if is_sharded(value):
                stored = "shard", self._sharded_like(value), stored
            is_param = isinstance(value, nn.Parameter)
            return "tensor", stored, is_param, value.requires_grad and value.is_leaf, self._weights.get(id(value))
        found = names.name_of(type(value)) if kind is Kind.HOLDER else None
        if found is None or (not isinstance(value, list | dict) and holds_resource(value)):
            raise Unstorable
        own = slots.read(value)
        if own.pop(HOOKS, None):
            raise Unstorable
        return "object", found, {slot: self._encode(item, _inside(name, slot)) for slot, item in own.items()}

    def _array(self, array: Any) -> Any:
        if type(array) is Tensor and array.layout != torch.strided:
            return "values", array.detach(), array.is_cpu
        if not slots.has_values(array):
            raise Unstorable
        if isinstance(array, np.ndarray):
            return "array", pack(array)
        tensor = local_shard(array.detach())
        if tensor.numel() <= _MAX_LISTED and not tensor.is_complex():
            return "listed", tensor.reshape(-1).tolist(), list(tensor.shape), str(tensor.dtype), tensor.is_cpu
        # The whole storage would be saved. Otherwise the tensor stays itself, and is saved once if others hold it too.
        is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
        return "values", tensor.clone() if is_part else tensor, tensor.is_cpu

    def _sharded_like(self, shard: Any) -> str:
        for name, param in self._module.named_parameters():
            if is_sharded(param) and _layout(param) == _layout(shard):
                return name
        raise Unstorable


def _layout(shard: Any) -> tuple[Any, ...]:
    return shard.shape, shard.placements, shard.device_mesh


def _inside(name: str, slot: Any) -> str:
    key = str(slot[0] if isinstance(slot, tuple) else slot)
    return name if key.startswith("[") else f"{name}.{key}"


class Decoder:
    """Decodes the values of one save, in their order. `objects` has this process's originals, by their paths."""

    def __init__(self, objects: Mapping[Path, Any], module: nn.Module, device: torch.device) -> None:
        self._objects, self._module, self._device = objects, module, device
        self._params = dict(module.named_parameters(remove_duplicate=False))
        self._new: dict[str, Any] = {}

    def decode(self, stored: Any) -> Any:
        """Return the value, or raise `Unstorable` if this program lacks what it needs."""
        if not isinstance(stored, tuple):
            return stored
        form, *parts = stored
        if form in COMPOUNDS:
            values = [self.decode(part) for part in parts]
            if form == "enum" and not (isinstance(values[0], type) and compound_name(values[0]) == form):
                raise Unstorable
            return COMPOUNDS[form][2](*values)
        decode: Callable[..., Any] = getattr(self, f"_from_{form}")
        return decode(*parts)

    def _from_deleted(self) -> Any:
        return DELETED

    def _from_builtins(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def _from_code(self, module: str, name: str) -> Any:
        if (found := names.find(module, name)) is None:
            raise Unstorable
        return found

    def _from_original(self, path: Path) -> Any:
        if path not in self._objects:
            raise Unstorable
        return self._objects[path]

    def _from_again(self, label: str) -> Any:
        if label not in self._new:
            raise Unstorable
        return self._new[label]

    def _from_new(self, label: str, stored: Any) -> Any:
        if stored[0] != "object":
            self._new[label] = self.decode(stored)
            return self._new[label]
        kind, own = self._from_code(*stored[1]), stored[2]
        if not isinstance(kind, type) or kind_of(kind) is not Kind.HOLDER:
            raise Unstorable
        value = self._new[label] = _empty(kind, own)
        slots.write(value, {slot: self.decode(item) for slot, item in own.items()})
        if isinstance(value, Metric | Pickled):  # torchmetrics wraps two methods there, and we upgrade old fields
            (Pickled if isinstance(value, Pickled) else Metric).__setstate__(value, dict(vars(value)))  # type: ignore[arg-type]
        return value

    def _from_generator(self, state: Any) -> Any:
        return new_generator(state, self._device)

    def _from_array(self, packed: Any) -> Any:
        return np.asarray(unpack(packed))

    def _from_listed(self, values: list[Any], shape: list[int], dtype: str, is_cpu: bool) -> Tensor:
        tensor = torch.tensor(values, dtype=COMPOUNDS["dtype"][2](dtype), device="cpu").view(shape)
        return tensor if is_cpu else tensor.to(self._device)

    def _from_values(self, tensor: Tensor, is_cpu: bool) -> Tensor:
        return tensor.to("cpu" if is_cpu else self._device, copy=True)

    def _from_shard(self, like: str, stored: Any) -> Any:
        local, param = self.decode(stored), self._params.get(like)
        if param is None or local_shard(param).shape != local.shape:
            raise Unstorable
        shard = torch.empty_like(param, dtype=local.dtype, requires_grad=False)
        local_shard(shard).copy_(local)
        return shard

    def _from_tensor(self, stored: Any, is_param: bool, requires_grad: bool, name: str | None) -> Tensor:
        tensor: Tensor = self.decode(stored)
        if not is_param:
            return tensor.requires_grad_(requires_grad)
        if (param := self._params.get(name or "")) is None:
            return nn.Parameter(tensor, requires_grad)
        if param.shape == tensor.shape:  # an optimizer may hold it
            param.detach().copy_(tensor)
        else:
            param.data = tensor
        return param.requires_grad_(requires_grad)


def _empty(kind: type, stored: Mapping[Any, Any]) -> Any:
    """Return an instance without running any code of the user's."""
    base: Any = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections", "types"))
    try:
        value = base.__new__(kind)
    except TypeError as error:  # it has a base that is written in C
        raise Unstorable from error
    if issubclass(kind, collections.deque):
        collections.deque.__init__(value, (), stored["maxlen"])
    elif issubclass(kind, nn.Module):
        twin = LightningModule() if issubclass(kind, both(LightningModule)) else nn.Module()
        vars(value).update(vars(twin))
    return value
