"""`StatePart`: the owner of one piece of a run's state."""

import enum
from typing import Any, ClassVar, NamedTuple

from lightning_extras.resume.run import PendingValidation, Run


class Phase(enum.Enum):
    """When a part loads its state. Lightning has restored the weights, the optimizers and the callbacks by then."""

    TRAIN_START = enum.auto()  # before the `on_train_start` hooks
    FIRST_EPOCH = enum.auto()  # after them, so that they can't undo it
    SAVE_POINT = enum.auto()  # just where the state was saved: before an epoch's hooks, or before a batch's fetch


class SavePoint(NamedTuple):
    """Lightning's checkpoint, the batches done in this epoch (0 between two), and any validation that comes next."""

    checkpoint: dict[str, Any]
    batch: int
    validation: PendingValidation | None


class StatePart:
    """Saves and restores one piece of state, as tensors and builtins. Each rank makes its own, and the same calls.

    A subclass sets `key` and implements the two methods for the state. The hooks below them are optional.
    """

    key: ClassVar[str] = ""  # in the checkpoint; a part without one only has hooks
    per_rank: ClassVar[bool] = False  # if False, rank 0's state is saved
    phase: ClassVar[Phase] = Phase.TRAIN_START

    def __init__(self, run: Run) -> None:
        self.run, self.trainer, self.module = run, run.trainer, run.trainer.lightning_module

    def state_dict(self, save: SavePoint) -> Any:
        """Return the state, or None if there is none."""

    def load_state_dict(self, state: Any) -> None:
        """Put back what `state_dict` returned. It is not called if the checkpoint has no state for this part."""

    @property
    def saved(self) -> Any:
        """This part's state in the checkpoint, or None."""
        saved = self.run.saved
        if saved and self.per_rank:
            saved = saved["ranks"][self.trainer.global_rank if self.run.has_own_rank else 0]
        return saved.get(self.key)

    @property
    def saved_by_ranks(self) -> list[Any]:
        """Each saved rank's state of this part."""
        return [rank.get(self.key) for rank in self.run.saved["ranks"]]

    def on_checkpoint_read(self, checkpoint: dict[str, Any]) -> None:
        """Called before Lightning loads anything, also from a checkpoint without our state."""

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Called with each checkpoint that `AutoResume` builds."""

    def on_train_start(self) -> None:
        """Called after the loads of `Phase.TRAIN_START`, in a new run too."""

    def on_first_epoch(self) -> None:
        """Called after the loads of `Phase.FIRST_EPOCH`, unless no epoch is left to train."""

    def on_epoch_start(self) -> None:
        """Called before an epoch's hooks, and before the save between two epochs."""

    def after_epoch_start(self) -> None:
        """Called after the `on_train_epoch_start` hooks, which a resumed epoch skips."""

    def on_batch_start(self) -> None:
        """Called before a batch is fetched, and after any save there."""

    def on_validation_start(self) -> None:
        """Called with Lightning's hook of that name, but not in the sanity check."""

    def on_epoch_end(self) -> None:
        """Called before the `on_train_epoch_end` hooks."""
