"""Compare a run's settings with those of its checkpoint, and refuse, apply or report what has changed."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from lightning_extras._migrate.checkpoints import upgrade_optimizers
from lightning_extras.checkpoints.reading import CONFIG_KEY, VERSION
from lightning_extras.config import descriptions
from lightning_extras.config.descriptions import Changes, RunConfig
from lightning_extras.optim.inspection import group_names, named_parameters
from lightning_extras.resume.changes import optimizers
from lightning_extras.resume.changes.optimizers import OptimizerRecord, Reconfiguration
from lightning_extras.resume.changes.run_config import Identity, joined
from lightning_extras.resume.data.layout import DATASET_LENGTH, describe_rows, reloads_loaders
from lightning_extras.resume.run import Run
from lightning_extras.timing.run_length import pace_of


class ChangeCheck:
    """Describes a run before a checkpoint is loaded into it. The controller calls the methods in their order here.

    Attributes:
        identity: The description of the program.
        is_other_run: Whether the fit goes on from the checkpoint of another program, since the user has asked for it.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._trainer, self._settings = run, run.trainer, run.settings
        self.identity = Identity(run.trainer)
        self.is_other_run = False
        self._reconfiguration: Reconfiguration | None = None
        self._optimizers = self._describe_optimizers()
        self._old: RunConfig = {}
        self._is_branch = False
        self._program = ""  # the identity's config, as it is stored

    def _describe_optimizers(self) -> OptimizerRecord:
        settings = optimizers.describe_config(self._trainer.lightning_module)
        return OptimizerRecord(
            source="config" if settings else "objects",
            settings=settings,
            built=self._run.built,
            tuned=self._settings.rate_was_tuned,
        )

    def describe_program(self) -> str:
        """Describe the module's config, once its `setup` and `configure_model` have run. Return a digest of it."""
        self._optimizers = self._describe_optimizers()
        self.identity.describe()
        return descriptions.digest([self.identity.digest(), self._optimizers["settings"]])

    def set_up_optimizers(self, set_up: Callable[..., None], *arguments: Any) -> None:
        """Call Lightning's `set_up`, and describe what it has built. A tuner's later calls don't count."""
        set_up(*arguments)
        if not self._run.built:
            self._run.built = optimizers.describe_built(self._trainer)
            self._run.built_params = named_parameters(self._trainer.lightning_module)
            self._run.built_groups = group_names(self._trainer, {})
            self._optimizers = self._describe_optimizers()
            self._reconfiguration = Reconfiguration(self._trainer)

    def refuse_early(self, checkpoint: dict[str, Any], *, is_branch: bool) -> None:
        """Raise for the changes that show before any weight is loaded, which may not fit.

        A branch, from a `ckpt_path` elsewhere, may differ in all but its optimizer config.
        """
        self._is_branch = is_branch
        self._old = json.loads(checkpoint[CONFIG_KEY]["program"]) if CONFIG_KEY in checkpoint else {}
        old = self._saved_optimizers(checkpoint)
        changes = optimizers.differences(old, {**self._optimizers, "built": {}}) if old else {}
        if old and changes and not self._settings.applies_changes:
            raise self._refusal(changes, old)
        if other := self.identity.differences(self._old, "seed", "layers", "losses"):
            other += self.identity.other_hyperparameters(self._old, checkpoint, tuned=True)[0]
            self._require_consent(other)

    def compare(self, checkpoint: dict[str, Any]) -> None:
        """Compare the rest, once the optimizers exist and before Lightning loads their states."""
        now = self._optimizers
        old = self._saved_optimizers(checkpoint) or optimizers.infer(checkpoint, self._trainer, now)
        now["tuned"] |= old["tuned"]
        changes = optimizers.differences(old, now)
        if not self._settings.applies_changes and any(optimizers.kind_of(key) != "own scheduler" for key in changes):
            raise self._refusal(changes, old)
        other, harmless = self.identity.other_hyperparameters(
            self._old, checkpoint, tuned=now["tuned"], explained=changes.values()
        )
        other = self.identity.differences(self._old, "seed", "layers", "losses") + other
        self._require_consent(other)
        if phrases := other + self.identity.differences(self._old, "metrics") + harmless:
            self._run.notes.append(f"It was trained with other settings: {joined(phrases)}.")
        if not changes or self._reconfiguration is None:
            self._reconfiguration = None
            return
        owns_rates = not now["tuned"] and self._run.owns_rates
        if refused := self._reconfiguration.prepare(changes, old["built"], checkpoint, owns_rates=owns_rates):
            actor = "on_change='apply' can't" if self._settings.applies_changes else "can't"
            raise ValueError(
                f"AutoResume: {actor} apply this change since {self._run.path!r}: "
                f"{optimizers.show(refused, now, old)}.\nUndo it, or use another dirpath to start afresh."
            )
        shown = optimizers.show(changes, now, old)
        self._run.notes.append(f"The new optimizer config applies from step {checkpoint['global_step']} on: {shown}.")

    def compare_rows(self) -> None:
        """Describe the training rows and compare them, once the loaders exist. Reloaded ones may change by design."""
        trainer, config = self._trainer, self.identity.config
        if not reloads_loaders(trainer):
            config["rows"], may_differ = trainer.strategy.broadcast((describe_rows(trainer), self._run.rows_may_differ))
            changes = descriptions.differences(self._old.get("rows", {}), config["rows"], shared_keys_only=True)
            if changes and not may_differ:
                self._require_consent([f"the {descriptions.show({key: pair})}" for key, pair in changes.items()])
                if DATASET_LENGTH not in changes:  # that one is reported with the layout
                    self._run.notes.append("It was trained on other rows.")
        self._program = json.dumps(config, separators=(",", ":"))  # one text, which a background save needn't copy

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint records of the program."""
        return {"version": VERSION, "optimizers": self._optimizers, "program": self._program}

    def _saved_optimizers(self, checkpoint: dict[str, Any]) -> OptimizerRecord | None:
        if CONFIG_KEY not in checkpoint:
            return None
        describe = partial(optimizers.describe_built, self._trainer)
        saved = checkpoint[CONFIG_KEY]["optimizers"]
        return cast(OptimizerRecord, upgrade_optimizers(saved, self._optimizers, describe))

    def _require_consent(self, differences: list[str]) -> None:
        if differences and not self._is_branch and not self._settings.applies_changes:
            raise ValueError(
                f"AutoResume: {self._run.path!r} is from another run: {joined(differences)}.\n"
                "Give this run a dirpath of its own, or pass on_change='apply' to go on from that checkpoint."
            )
        self.is_other_run |= bool(differences)

    def _refusal(self, changes: Changes, old: OptimizerRecord) -> ValueError:
        return ValueError(
            f"AutoResume: the optimizer config has changed since {self._run.path!r}: "
            f"{optimizers.show(changes, self._optimizers, old)}.\nResuming would bring the old values back. "
            "Undo the change, pass on_change='apply', or start afresh in another dirpath."
        )

    def apply(self) -> None:
        """Set the changed optimizer values, if there are any to apply."""
        if self._reconfiguration is not None:
            saved = self._run.saved
            self._reconfiguration.apply(pace_of(saved["ranks"][0]["data"]["layout"]) if saved else None)
            self._reconfiguration = None
