"""Save and restore what a run changes in its module besides tensors. A resume doesn't repeat the hooks that did it."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._utils.messages import is_credential, warn_on_rank_zero
from lightning_extras.config.descriptions import SCALARS
from lightning_extras.config.errors import list_some
from lightning_extras.resume.data.kinds import parts_of
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.run import Run

Key = tuple[str, str]  # the path of a layer, parameter, sampler or dataset, and the name of its attribute


UNSYNCED = (
    "DDP averages only the gradients of parameters that were trainable when it wrapped the model. Each rank trains its "
    "own copy of any that are unfrozen later, and a resume gives all ranks the first one's"
)


def is_ddp(trainer: Trainer) -> bool:
    """Return whether torch's DDP averages this run's gradients over several ranks."""
    return isinstance(trainer.model, DistributedDataParallel) and trainer.world_size > 1


def layer_flags(module: nn.Module) -> dict[Key, Any]:
    """Return each parameter's `requires_grad`, and each layer's mode and settings, such as a norm's momentum."""
    flags: dict[Key, Any] = {(path, "requires_grad"): param.requires_grad for path, param in module.named_parameters()}
    for path, layer in module.named_modules():
        attributes = vars(layer)
        for name in ("training", *getattr(type(layer), "__constants__", ())):
            if name in attributes and type(attributes[name]) in SCALARS:
                flags[path, name] = attributes[name]
    return flags


class ModuleAttributes(StatePart):
    """The layers' flags, and any plain attribute that a hook at an epoch's start or end sets.

    Only those that the run has changed are saved, so that a changed config is not undone.
    """

    key = "attributes"
    per_rank = True
    phase = Phase.FIRST_EPOCH

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._first: dict[Key, Any] = {}  # the flags that every run of this program begins with
        self._before_hooks: dict[Key, Any] | None = None
        self._owners_before: dict[str, Any] = {}
        self._changed: set[Key] = set()
        self._frozen = {name: param for name, param in self.module.named_parameters() if not param.requires_grad}

    def state_dict(self, save: SavePoint) -> dict[Key, Any]:
        values = self._note_changes()
        self._changed.update(key for key, first in self._first.items() if values.get(key, first) != first)
        return {
            key: value for key, value in values.items() if key in self._changed and not is_credential(key[1], value)
        }

    def load_state_dict(self, state: dict[Key, Any]) -> None:
        self._first, self._changed = layer_flags(self.module), set(state)
        owners = self._owners() | dict(self.module.named_parameters())
        for (path, name), value in state.items():
            if path in owners:
                setattr(owners[path], name, value)

    def on_first_epoch(self) -> None:
        if self.saved is None:
            self._first = layer_flags(self.module)
            if self.run.path is not None:
                _unfreeze_added_groups(self.trainer, self.run.built.get("groups", []))

    def on_epoch_start(self) -> None:
        self._before_hooks, self._owners_before = self._note_changes(), self._owners()

    def after_epoch_start(self) -> None:
        self._note_changes()
        self._before_hooks, self._owners_before = None, {}

    on_epoch_end = on_epoch_start

    def _note_changes(self) -> dict[Key, Any]:
        """Return all values, and note those that the hooks under way have changed."""
        owners = self._owners()
        values = self._values(owners)
        if (before := self._before_hooks) is not None:
            # A reload builds other samplers and datasets, and a resume builds those again.
            replaced = {path for path, owner in owners.items() if self._owners_before.get(path) is not owner}
            for key, value in values.items():
                if key[0] not in replaced and (key not in before or before[key] != value):
                    self._changed.add(key)
        if is_ddp(self.trainer) and (unfrozen := [name for name, one in self._frozen.items() if one.requires_grad]):
            self._frozen = {}
            warn_on_rank_zero(
                f"AutoResume: {list_some(unfrozen)} became trainable, so a resume is not exact. {UNSYNCED}."
            )
        return values

    def _values(self, owners: dict[str, Any]) -> dict[Key, Any]:
        values = layer_flags(self.module)
        for path, owner in owners.items():
            for name, value in getattr(owner, "__dict__", {}).items():
                if type(value) in SCALARS and not name.startswith("_"):
                    values[path, name] = value
        return values

    def _owners(self) -> dict[str, Any]:
        owners: dict[str, Any] = dict(self.module.named_modules())
        for index, loader in enumerate(loop.train_loaders(self.trainer)):
            for part in parts_of(loader):
                owners[f"<{type(part).__name__} of loader {index}>"] = part
        return owners


def _unfreeze_added_groups(trainer: Trainer, built: list[int]) -> None:
    """Make the layers trainable that a fine-tuning callback has added to an optimizer.

    `built` is the number of groups that each optimizer had when it was built.
    """
    if not callbacks_of(trainer, BaseFinetuning):
        return
    groups = [
        group for one, count in zip(trainer.optimizers, built, strict=False) for group in one.param_groups[count:]
    ]
    added = {param for group in groups for param in group["params"]}
    for layer in trainer.lightning_module.modules():
        own = list(layer.parameters(recurse=False))
        for param in added.intersection(own):
            param.requires_grad_(True)
        if own and added.issuperset(own) and not list(layer.children()):
            BaseFinetuning.make_trainable(layer)  # which turns a norm layer's statistics on too
