"""The hidden callback that calls `train()` and `eval()` of the optimizers that have them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer

from lightning_extras._compat.names import is_instance_of
from lightning_extras._compat.patching import intercept
from lightning_extras.mixins._hooks import HiddenCallback


class AverageCallback(HiddenCallback):
    """Puts the optimizers' average into the model for validation, for `save_checkpoint`, and when training ends.

    After a validation it stays there until the next batch, so that a best file holds the very weights that were scored.
    """

    def __init__(self) -> None:
        self._optimizers: list[Any] = []
        self._is_training = False  # if False, they may be in either mode
        self._patches = ExitStack()

    def __reduce__(self) -> tuple[Any, ...]:
        return AverageCallback, ()

    def attach(self, optimizers: list[Any]) -> None:
        """Note this fit's optimizers that have the two modes."""
        self._optimizers, self._is_training = optimizers, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_training = False
        # No hook of a callback runs when only the weights are saved.
        self._patches.enter_context(intercept(trainer, "save_checkpoint", partial(self._save, pl_module)))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._switch(pl_module, training=True)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(pl_module, training=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._switch(pl_module, training=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()
        self._optimizers = []

    def _save(self, module: LightningModule, save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        was_training = self._is_training
        self._switch(module, training=False)
        try:
            save(*arguments, **keywords)
        finally:
            if was_training:  # the save may come in the middle of a step
                self._switch(module, training=True)

    def _switch(self, module: LightningModule, *, training: bool) -> None:
        if not self._optimizers or (training and self._is_training):
            return
        self._is_training = training
        for part in module.modules():
            if is_instance_of(part, "FSDPModule"):  # after a forward pass alone, it would go on with its gathered copy
                cast(Any, part).reshard()
        for optimizer in self._optimizers:
            if training:
                optimizer.train()
            else:
                optimizer.eval()
