"""The state that Lightning doesn't save, in parts with one owner each. `docs/checkpoint-format.md` has the keys."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_extras._utils.ranks import gather_from
from lightning_extras.resume.parts.attributes import Attributes
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.parts.callbacks import (
    AveragedWeights,
    MicroBatchSizes,
    ModelCheckpointProgress,
    SpikeWindows,
    StockCallbacks,
)
from lightning_extras.resume.parts.data import TrainData, ValidationGenerators
from lightning_extras.resume.parts.loop import CallbackMetrics, LoggedSums, LoopPosition, ModuleMetrics, RandomState
from lightning_extras.resume.parts.optimizers import OptimizerStates
from lightning_extras.resume.parts.pruning import Pruning
from lightning_extras.resume.parts.reloads import LoaderBuilds
from lightning_extras.resume.parts.weights import ExpectedNonFinite, FrozenWeights, Gradients
from lightning_extras.resume.run import Run

# They load, and get their hooks, in this order.
PARTS: list[type[StatePart]] = [
    TrainData,  # first, since it builds the loaders
    LoaderBuilds,
    LoopPosition,
    CallbackMetrics,
    LoggedSums,
    ModuleMetrics,
    Gradients,
    ModelCheckpointProgress,
    SpikeWindows,
    MicroBatchSizes,
    AveragedWeights,
    StockCallbacks,
    Pruning,
    Attributes,  # after those, whose changes to samplers and layers are no hook's
    ValidationGenerators,
    FrozenWeights,
    OptimizerStates,  # after the attributes, which may add parameters
    ExpectedNonFinite,
    RandomState,
]


class StateParts(list[StatePart]):
    """The parts of one fit."""

    def create(self, run: Run) -> None:
        """Make the parts, once the module's `setup` and `configure_model` have built its submodules."""
        self[:] = [kind(run) for kind in PARTS]

    def state_dict(self, trainer: Trainer, save: SavePoint) -> dict[str, Any]:
        """Return each part's state under its key, and those of each rank under "ranks". Every rank must call it."""
        shared: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for part in self:
            part.on_save_checkpoint(save.checkpoint)
            if part.key:
                (own if part.per_rank else shared)[part.key] = part.state_dict(save)
        own = move_data_to_device(own, "cpu") if trainer.world_size > 1 else own
        return shared | {"ranks": gather_from(trainer, own)}

    def load(self, phase: Phase) -> None:
        """Give each part of this phase its saved state."""
        for part in self:
            if part.phase is phase and (state := part.saved) is not None:
                part.load_state_dict(state)
