"""Compare a run's settings with those of its checkpoint, and refuse, apply or report what has changed."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_extras.config import descriptions
from lightning_extras.config.descriptions import Changes
from lightning_extras.resume import optimizer_config, recipe, stock_callbacks
from lightning_extras.resume.optimizer_config import OptimizerRecord
from lightning_extras.resume.reconfigure import Reconfiguration
from lightning_extras.resume.settings import ResumeSettings
from lightning_extras.resume.state import RunState


class ChangeCheck:
    """Describes a run before a checkpoint is loaded into it.

    Attributes:
        optimizers: The optimizer settings that are in force.
        built: The description of the optimizers as the program has built them.
        recipe: The losses, metrics and hyperparameters that the program starts with.
        notes: Sentences for the user about changes that don't stop the run.
    """

    def __init__(self, trainer: Trainer, settings: ResumeSettings) -> None:
        self._trainer, self._settings = trainer, settings
        self.built: dict[str, Any] = {}
        self.recipe: recipe.Recipe = {}
        self.notes: list[str] = []
        self._limits = [trainer.max_epochs, trainer.max_steps]  # SWA adds an epoch later
        self._reconfiguration: Reconfiguration | None = None
        self.optimizers = self._describe_optimizers()

    def _describe_optimizers(self) -> OptimizerRecord:
        settings = optimizer_config.describe_config(self._trainer.lightning_module)
        return OptimizerRecord(
            source="config" if settings else "objects",
            settings=settings,
            built=self.built,
            tuned=self._settings.rate_was_tuned,
            limits=self._limits,
        )

    def describe_program(self) -> None:
        """Describe the module's config, once its `setup` and `configure_model` have run."""
        self.optimizers, self.recipe = self._describe_optimizers(), recipe.describe_recipe(self._trainer)

    def set_up_optimizers(self, set_up: Callable[..., None], *arguments: Any) -> None:
        """Call Lightning's `set_up`, and describe what it has built. A tuner's later calls don't count."""
        set_up(*arguments)
        if not self.built:
            self.built = optimizer_config.describe_built(self._trainer)
            self.optimizers = self._describe_optimizers()
            if self._settings.applies_changes:
                self._reconfiguration = Reconfiguration(self._trainer)

    def refuse_early(self, saved: RunState, path: str | None, *, is_explicit: bool) -> None:
        """Raise for a changed config of `set_optimizer` before any weight is loaded, unless it may go on."""
        old = saved["optimizers"]
        changes = optimizer_config.differences(old, {**self.optimizers, "built": {}})
        if changes and not is_explicit and not self._settings.applies_changes:
            raise self._refusal(changes, old, path)

    def compare(self, checkpoint: dict[str, Any], saved: RunState, path: str | None, *, is_explicit: bool) -> None:
        """Compare everything, once the optimizers exist and before Lightning loads their states."""
        old, now = saved["optimizers"], self.optimizers
        now["tuned"] |= old["tuned"]
        if saved["recipe"] is not None and (
            other := recipe.differences(saved["recipe"], self.recipe, tuned=now["tuned"])
        ):
            self.notes.append(f"It was trained with other settings: {descriptions.show(other)}.")
        changes = optimizer_config.differences(old, now)
        if changes and old["limits"] is None:  # format 1 described the optimizers after other callbacks had had them
            later: OptimizerRecord = {**now, "built": optimizer_config.describe_built(self._trainer)}
            changes = min(changes, optimizer_config.differences(old, later), key=len)
        if not changes:
            self._reconfiguration = None
            return
        shown = optimizer_config.show(changes, now, old)
        if self._reconfiguration is not None:
            owns_rates = not now["tuned"] and not stock_callbacks.has_swa_begun(self._trainer, checkpoint)
            if refused := self._reconfiguration.prepare(changes, old["built"], checkpoint, owns_rates=owns_rates):
                raise ValueError(
                    f"AutoResume: on_change='apply' can't apply this change since {path!r}: "
                    f"{optimizer_config.show(refused, now, old)}.\nUndo it, or use another dirpath to start afresh."
                )
            self.notes.append(f"The new optimizer config applies from step {checkpoint['global_step']} on: {shown}.")
        elif is_explicit or optimizer_config.follow_the_length(changes, old, now):
            self.optimizers = optimizer_config.in_force(old, now)
            self.notes.append(
                f"The optimizer config has changed: {shown}. Lightning loads the old values, unless you pass "
                "on_change='apply'."
            )
        else:
            raise self._refusal(changes, old, path)

    def _refusal(self, changes: Changes, old: OptimizerRecord, path: str | None) -> ValueError:
        return ValueError(
            f"AutoResume: the optimizer config has changed since {path!r}: "
            f"{optimizer_config.show(changes, self.optimizers, old)}.\nResuming would bring the old values back. "
            "Undo the change, pass on_change='apply', or use another dirpath."
        )

    def apply(self) -> None:
        """Set the changed optimizer values, if there are any to apply."""
        if self._reconfiguration is not None:
            self._reconfiguration.apply()
            self._reconfiguration = None
