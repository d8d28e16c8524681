"""The patches with which the mixins' callback joins a Trainer, sees its steps, and notices a SLURM requeue."""

import functools
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning_extras._compat.names import is_instance_of, require_names
from lightning_extras._compat.patching import intercept

STEPS = ("training_step", "validation_step", "test_step")


class TrainerWatcher:
    """A mixin that extends `LightningModule.trainer`, so that `_lx_attach` is called with each Trainer.

    The setter runs before the checkpoint is read and, unlike a hook, is nothing that a user would override.
    """

    if not TYPE_CHECKING:

        @property
        def trainer(self):
            return super().trainer

        @trainer.setter
        def trainer(self, trainer):
            inherited = super(TrainerWatcher, type(self))
            require_names("the mixins' logging", "lightning", inherited, ["trainer.fset"])
            inherited.trainer.fset(self, trainer)
            if isinstance(getattr(trainer, "callbacks", None), list):
                self._lx_attach(trainer)


def wrap_steps(strategy: object, around: Callable[..., Any], patches: ExitStack) -> None:
    """Run each of the strategy's steps as `around(step, ...)`, until `patches` is closed.

    No hook marks the start of a step: other callbacks and the module run their `on_*_batch_start` after ours.
    """
    require_names("the mixins' logging", "lightning", strategy, STEPS)
    for name in STEPS:
        patches.enter_context(intercept(strategy, name, around))


def wrap_requeue_handler(strategy: object, around: Callable[..., Any]) -> None:
    """Run Lightning's handler of SLURM's requeue signal as `around(handler, ...)`. Lightning removes it after a run."""
    environment: Any = getattr(strategy, "cluster_environment", None)
    if not is_instance_of(environment, "SLURMEnvironment"):
        return
    require_names("saving the running sums on SLURM", "lightning", environment, ["auto_requeue", "requeue_signal"])
    number = environment.requeue_signal if environment.auto_requeue else None
    is_main = threading.current_thread() is threading.main_thread()
    if number is not None and is_main and callable(handler := signal.getsignal(number)):
        signal.signal(number, functools.partial(around, handler))
