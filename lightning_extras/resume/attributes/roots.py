"""List the objects of a fit that a scan begins with, and those at which it stops."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_extras._compat import loop
from lightning_extras._compat.torch_internals import members_of
from lightning_extras.optim.inspection import children_of, wrapped_by
from lightning_extras.optim.to_lightning import drivers_of, schedulers_of
from lightning_extras.resume.attributes import slots
from lightning_extras.resume.attributes.kinds import package_of
from lightning_extras.resume.attributes.scan import Named, Path, Role
from lightning_extras.resume.data.holders import holders_in
from lightning_extras.resume.data.kinds import torch_generators
from lightning_extras.resume.offered import offered_objects

Weights = dict[str, tuple[list[str], Any]]  # for each key of a `state_dict`: all names of that tensor, and its shape


def weights_of(module: nn.Module) -> Iterator[tuple[Tensor, list[str], Any]]:
    """Yield each tensor of the module's `state_dict` once, with its names and its shape. A lazy one has None."""
    found: dict[int, tuple[Tensor, list[str]]] = {}
    for path, layer in module.named_modules(remove_duplicate=False):
        params, buffers, _, persistent = members_of(layer)
        for (name, tensor), is_saved in zip((params | buffers).items(), [True] * len(params) + persistent, strict=True):
            if is_saved and tensor is not None:
                found.setdefault(id(tensor), (tensor, []))[1].append(f"{path}.{name}" if path else name)
    for tensor, names in found.values():
        yield tensor, names, None if nn.parameter.is_lazy(tensor) else tensor.shape


class Roots:
    """Lists a fit's named objects as they are at each call. Create it before any checkpoint is loaded.

    Attributes:
        data_slots: The attributes of datasets, samplers and transforms that count, by the path of their holder.
        unloadable: From the latest call: the name of each weight that the module was not built with, by its id.
        misfits: From the latest call: the keys in which the `state_dict` differs from the one that it was built with.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.module: nn.Module = trainer.lightning_module
        self._is_sharded = trainer.strategy.restore_checkpoint_after_setup
        self._built: Weights = {name: (names, shape) for _, names, shape in weights_of(self.module) for name in names}
        self.data_slots: dict[Path, set[str]] = {}
        self.unloadable: dict[int, str] = {}
        self.misfits: list[str] = []

    def __call__(self) -> list[Named]:
        return [*self._users(), *self._weights(), *self._lightnings(), *self.data()]

    def _users(self) -> Iterator[Named]:
        """Yield the module, its layers, the data module, and each callback with a class of the user's."""
        trainer, read = self._trainer, slots.read_layer_beside_shards if self._is_sharded else slots.read
        yield Named(("module",), self.module, read)
        in_metrics: set[nn.Module] = set()  # which `ModuleMetrics` saves
        for path, layer in self.module.named_modules():
            if isinstance(layer, Metric):
                in_metrics.update(layer.modules())
            if path:
                yield Named(("module", *path.split(".")), layer, None if layer in in_metrics else read, Role.FIRST_PATH)
            yield from offered_objects(layer, path)
        if (datamodule := trainer.datamodule) is not None:  # type: ignore[attr-defined]
            yield Named(("datamodule",), datamodule, slots.fields_of)
        twins: collections.Counter[str] = collections.Counter()
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            name, is_stock = type(callback).__name__, package_of(type(callback)) in ("lightning", "lightning_extras")
            yield Named((f"<{name} {twins[name]}>",), callback, None if is_stock else slots.fields_of)
            twins[name] += 1

    def _weights(self) -> Iterator[Named]:
        """Yield the weights that Lightning loads: those with the names and the shape that the program builds."""
        self.unloadable, misfits = {}, set(self._built)
        for tensor, names, shape in weights_of(self.module):
            if self._is_sharded or self._built.get(names[0]) in ((names, shape), (names, None)):
                misfits.difference_update(names)
                yield Named(("weight", names[0]), tensor)
            else:
                misfits.update(names)
                known = [name for name in names if name in self._built]
                self.unloadable[id(tensor)] = min(known, key=lambda name: len(self._built[name][0]), default=names[0])
        self.misfits = [] if self._is_sharded else sorted(misfits)

    def _lightnings(self) -> Iterator[Named]:
        """Yield the objects whose state Lightning or another part saves."""
        trainer = self._trainer
        optimizers = [*trainer.optimizers, *children_of(*trainer.optimizers)]
        optimizers += [inner for optimizer in optimizers for inner in wrapped_by(optimizer)]
        loaders = loop.built_loaders(trainer, "train")
        kinds: dict[str, Any] = {
            "trainer": [trainer],
            "logger": trainer.loggers,
            "optimizer": optimizers,
            "Lightning's optimizer": loop.lightning_optimizers(trainer),
            "group": [group for optimizer in trainer.optimizers for group in optimizer.param_groups],
            "driver": drivers_of(trainer),
            "scheduler": [scheduler for _, scheduler in schedulers_of(trainer)],
            "scaler": [getattr(trainer.precision_plugin, "scaler", None)],
            "generator": [generator for loader in loaders for generator in torch_generators(loader)],
            "samples": [data for one in loaders if type(data := getattr(one, "dataset", one)) in (list, dict)],
        }
        for kind, values in kinds.items():
            yield from (Named((f"<{kind} {index}>",), value) for index, value in enumerate(values) if value is not None)

    def data(self) -> Iterator[Named]:
        """Yield the loaders, and the datasets, samplers and transforms in them."""
        for stage, title in (("train", "loader"), ("val", "val loader")):
            for index, loader in enumerate(loop.built_loaders(self._trainer, stage)):
                yield Named((f"<{title} {index}>",), loader, None, Role.VIEW)
                for name, holder in holders_in(loader).items():
                    path = (f"<{name} of {title} {index}>",)
                    yield Named(path, holder, functools.partial(self._read_data, path), Role.VIEW)

    def _read_data(self, path: Path, holder: Any) -> slots.Slots:
        return {name: vars(holder)[name] for name in sorted(self.data_slots.get(path, ())) if name in vars(holder)}
