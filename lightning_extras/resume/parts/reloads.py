"""Build each loader again as it was last built, which may have been epochs ago."""

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from lightning_extras._compat import loop
from lightning_extras._compat.loop import Point
from lightning_extras._utils import random_state
from lightning_extras._utils.nests import is_same
from lightning_extras.resume.attributes.roots import Roots
from lightning_extras.resume.attributes.slots import SHAPE
from lightning_extras.resume.attributes.tracker import Tracker
from lightning_extras.resume.data.layout import reloads_loaders
from lightning_extras.resume.parts.base import SavePoint, StatePart
from lightning_extras.resume.run import Run

_MAX_FLOATS = 1 << 16  # a larger tensor outside of the data module is no setting of a loader, and is not kept twice


class LoaderBuilds(StatePart):
    """What `train_dataloader` and `val_dataloader` found when they were last called.

    That is the epoch, the changed attributes and, if they drew any, the random numbers. Train loaders that are never
    reloaded need none of it, since a rerun builds them in the same way, and compares their rows.
    """

    key = "loader_builds"
    per_rank = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._roots = Roots(self.trainer)
        self._builds: dict[str, dict[str, Any]] = {}  # by stage
        self._to_repeat: dict[str, dict[str, Any]] = {}
        self._until_built = run.patches.enter_context(contextlib.ExitStack())
        for stage, point in (("train", Point.SETUP_DATA), ("val", Point.SETUP_VAL_DATA)):
            run.patches.enter_context(loop.around(self.trainer, point, partial(self._build, stage)))

    def state_dict(self, save: SavePoint) -> dict[str, dict[str, Any]]:
        return dict(self._builds)

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        if not self.run.is_over:
            self._builds, self._to_repeat = dict(state), dict(state)
            for stage in state:
                loop.forget_loaders(self.trainer, stage)

    def on_train_start(self) -> None:
        if "val" in self._to_repeat:
            loop.build_val_loaders(self.trainer)
        self._until_built.close()  # only now that the train loaders have been measured

    def _build(self, stage: str, build: Callable[[], None]) -> None:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        if stage in self._to_repeat:
            self._repeat(self._to_repeat.pop(stage), build)
            return
        is_due = not loop.built_loaders(trainer, stage) or loop.is_reload_due(trainer, stage)
        if not is_due or (stage == "train" and not reloads_loaders(trainer)):
            build()
            return
        before, values = random_state.capture(device), {}
        if reloads_loaders(trainer) and self.run.changed_attributes is not None:
            values = copy.deepcopy(self.run.changed_attributes(_may_shape_a_loader)["values"])
        build()
        has_drawn = not is_same(before, random_state.capture(device))
        if has_drawn or reloads_loaders(trainer):
            epoch = trainer.current_epoch
            self._builds[stage] = {"epoch": epoch, "attributes": values, "random": before if has_drawn else None}

    def _repeat(self, found: dict[str, Any], build: Callable[[], None]) -> None:
        trainer, device = self.trainer, self.trainer.strategy.root_device
        self._until_built.close()
        if found["attributes"]:
            self._until_built.enter_context(Tracker(self._roots).restored(found["attributes"], device))
        outer = random_state.capture(device)
        if found["random"] is not None and self.run.has_own_rank:
            random_state.restore(found["random"], device)
        with loop.in_epoch(trainer, found["epoch"]):
            build()
        random_state.restore(outer, device)


def _may_shape_a_loader(path: tuple[Any, ...], slot: Any, value: Any) -> bool:
    is_large = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > _MAX_FLOATS
    return path[0] == "datamodule" or (path[0] != "objectives" and slot != SHAPE and not is_large)
