"""Let a mixin take part in a run through a hidden callback. A hook of its own would be overridden by the user's."""

from typing import Any, TypeVar

from lightning.pytorch import Callback, Trainer

CallbackT = TypeVar("CallbackT", bound=Callback)


def check_order(cls: type, mixin: type) -> None:
    """Refuse a class in which `LightningModule`, of either Lightning package, hides the mixin's methods."""
    if any(base.__name__ == "LightningModule" for base in cls.__mro__[: cls.__mro__.index(mixin)]):
        raise TypeError(
            f"{cls.__name__}: LightningModule comes before the mixins in the bases, and would hide their methods. "
            f"Put it last: class {cls.__name__}(lx.{mixin.__name__}, LightningModule)."
        )


class HiddenCallback(Callback):
    """The base of the mixins' callbacks, with the hooks of a step turned off until a subclass defines one."""

    # Lightning skips a hook that isn't callable, but wraps even an empty one in its profiler at every step.
    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None
    on_train_batch_start: Any = None
    on_train_batch_end: Any = None


def ensure_callback(trainer: Trainer, kind: type[CallbackT]) -> CallbackT:
    """Return the trainer's callback of this class, after putting one ahead of the user's if it has none."""
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    found = next((callback for callback in callbacks if isinstance(callback, kind)), None)
    if found is None:
        found = kind()
        trainer.callbacks = [found, *callbacks]  # type: ignore[attr-defined]
    return found
