"""Epoch values for the mixins: steps only add to running sums, and one hidden callback logs and checkpoints them."""

from __future__ import annotations

import contextlib
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from lightning_extras._compat.step_logging import is_logging_step, log_now
from lightning_extras.distributed import alone, gather
from lightning_extras.mixins._books import Book, template
from lightning_extras.mixins._hooks import HiddenCallback, ensure_callback
from lightning_extras.mixins._padding import repeat_at
from lightning_extras.outputs.structure import batch_size_of as batch_size_of

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

CHECKPOINT_KEY = "lightning_extras_epoch_log"
FORMAT = 1
F = TypeVar("F", bound=Callable[..., Any])


def compiler_disabled(method: F) -> F:
    """Keep `torch.compile` out of bookkeeping, whose changing Python state would make it compile again and again."""
    return cast(F, torch.compiler.disable(method))


def active_log(module: Any) -> EpochLog | None:
    """Return the callback, if the module's trainer is in an epoch that is logged."""
    try:
        callbacks = module.trainer.callbacks
    except (RuntimeError, AttributeError):  # no trainer, or Fabric's stand-in for one
        return None
    for callback in callbacks:
        if isinstance(callback, EpochLog):
            return callback if callback.book is not None else None
    return None  # the Tuner swaps the callbacks out for its trial runs


class EpochLogging:
    """The base of the mixins that log. It puts `EpochLog` among the callbacks of any trainer that takes the module."""

    if not TYPE_CHECKING:
        # The setter runs before the checkpoint is read and, unlike a hook, is nothing that a user would override.
        @property
        def trainer(self):
            return super().trainer

        @trainer.setter
        def trainer(self, trainer):
            super(EpochLogging, type(self)).trainer.fset(self, trainer)
            if isinstance(getattr(trainer, "callbacks", None), list):
                ensure_callback(trainer, EpochLog)

    @compiler_disabled
    def _log_mean(self, name: str, value: Tensor, batch_size: int) -> None:
        """Add a batch's mean to `<stage>_<name>`, the epoch's mean over all samples and ranks."""
        if (log := active_log(self)) is not None:
            value = value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32))
            log.tracker(self, "means").add(name, value * batch_size, batch_size)
            log.show(name, value)


class EpochLog(HiddenCallback):
    """Tells the mixins which stage a step belongs to, and logs their sums when it ends.

    It goes before the user's callbacks, so that those can monitor what it logs.
    """

    def __init__(self) -> None:
        self.book: Book | None = None  # where a step adds its values
        self.padded = 0  # the batch's size, if its last sample only fills up the ranks
        self._root: LightningModule | None = None
        self._paths: dict[int, str] = {}
        self._training = Book("train", None)
        self._evaluation: dict[int | None, Book] = {}
        self._epoch: int | None = None  # the unfinished epoch that the training sums belong to
        self._restored: dict[str, Any] | None = None
        self._step_values: dict[str, Tensor] = {}
        self._alone = False  # set while a checkpoint may be saved without the other ranks

    def __reduce__(self) -> tuple[Any, ...]:
        return EpochLog, ()  # a trainer is pickled only on its way to new processes, which start a run afresh

    def tracker(self, module: object, kind: str) -> Any:
        """Return the module's tracker of this kind for the current stage and loader."""
        assert self.book is not None and self._root is not None
        if module is not self._root and id(module) not in self._paths:
            self._paths = {id(module): ""} | {id(item): path for path, item in self._root.named_modules()}
        self.book.is_logged = False
        return self.book.tracker(f"{self._paths.get(id(module), '')}:{kind}", template(module, kind))

    def show(self, name: str, value: Tensor) -> None:
        """Offer a training step's value to the progress bar and, if it is the loss, to the loggers."""
        if self.book is self._training:
            self._step_values[f"train_{name}_step"] = value

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(self).update(vars(EpochLog()), _root=pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(self).update(vars(EpochLog()))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.book, self._alone = None, True

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch_requeue(trainer)
        restored, self._restored = self._restored, None
        if restored is None:
            return
        if len(restored["ranks"]) != trainer.world_size:
            if trainer.is_global_zero:
                warnings.warn(
                    f"The checkpoint lacks the running sums of {trainer.world_size} ranks, so the training values of "
                    "the resumed epoch cover only the batches that remain.",
                    stacklevel=1,
                )
            return
        self._epoch = restored["epoch"]
        for key, state in restored["ranks"][trainer.global_rank].items():
            if (tracker := self._training.find(key, pl_module)) is not None:
                tracker.load_state_dict(state, pl_module.device)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 or trainer.current_epoch != self._epoch:  # a resume may skip on_train_epoch_start
            self._training.reset()
            self._epoch = trainer.current_epoch
        self.book, self.padded = self._training, 0

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._step_values or trainer.barebones:
            return
        loss = self._step_values.get("train_loss_step")
        is_due = is_logging_step(trainer)
        if loss is not None:
            trainer.callback_metrics["train_loss_step"] = loss
            if is_due:
                log_now(trainer, {"train_loss_step": loss})
        if (is_due or batch_idx == 0) and trainer.progress_bar_callback is not None:
            trainer.progress_bar_metrics.update({name: value.item() for name, value in self._step_values.items()})
        self._step_values.pop("train_loss_step", None)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.book = None
        if self._epoch == trainer.current_epoch:
            self._log(self._training, trainer, pl_module)
        if trainer.is_last_batch:  # else max_steps cut the epoch short, and a later run may finish it
            self._training.reset()
            self._epoch = None

    # Validation and test

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.book = None  # it may come in the middle of a training epoch

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        # Lightning passes the loader's number only when there are several, which is also when it adds suffixes.
        if dataloader_idx not in self._evaluation:
            book = self._evaluation[dataloader_idx] = Book("test" if trainer.testing else "val", dataloader_idx)
            loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
            book.repeat = repeat_at(loaders, dataloader_idx or 0) if trainer.world_size > 1 else None
        self.book = book = self._evaluation[dataloader_idx]
        self.padded = book.repeat[1] if book.repeat is not None and book.repeat[0] == batch_idx else 0

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int | None = None,
    ) -> None:
        # `validate` and `test` give a value to one loader's results and column only if it is logged in its batches.
        if dataloader_idx is not None and trainer.state.fn != "fit":
            lengths = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
            if batch_idx + 1 == lengths[dataloader_idx]:
                self._log(self._evaluation[dataloader_idx], trainer, pl_module, in_batch=True)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        books, self._evaluation, self.book, self.padded = self._evaluation, {}, None, 0
        # A monitored name must exist in the sanity check too, but warnings about its few batches would mislead.
        with _quiet() if trainer.sanity_checking else contextlib.nullcontext():
            for book in books.values():
                if not book.is_logged:
                    self._log(book, trainer, pl_module)

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end
    on_test_epoch_end = on_validation_epoch_end

    def _log(self, book: Book, trainer: Trainer, module: LightningModule, *, in_batch: bool = False) -> None:
        book.is_logged = True
        if trainer.barebones:
            return
        with alone(trainer.world_size == 1):
            values = book.compute(module)
        suffix = "" if book.loader is None or in_batch else f"/dataloader_idx_{book.loader}"
        few = book.stage != "train" and len(values) <= 4
        for name, value in values.items():
            module.log(
                f"{book.stage}_{name}{suffix}",
                value.to(module.device),  # NCCL syncs no CPU tensor
                prog_bar=few or name == "loss" or ("loss" not in values and name.endswith("loss")),
                on_step=False,
                on_epoch=True,
                add_dataloader_idx=in_batch,
                batch_size=1,
                # The value is pooled already. Lightning warns unless it syncs too, and the maximum changes no bit.
                sync_dist=True,
                reduce_fx="max",
            )

    # Checkpoints

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._restored is not None:  # saved again before training went on
            checkpoint[CHECKPOINT_KEY] = self._restored
        elif self._epoch is not None:
            mine = {key: tracker.state_dict() for key, (_, tracker) in self._training.trackers.items()}
            ranks = [mine] if self._alone or trainer.world_size == 1 else gather(mine)
            checkpoint[CHECKPOINT_KEY] = {"format": FORMAT, "epoch": self._epoch, "ranks": ranks}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._restored = checkpoint.get(CHECKPOINT_KEY) if trainer.state.fn == "fit" else None
        if self._restored is not None and self._restored["format"] > FORMAT:
            raise ValueError(
                f"The checkpoint's running sums have format {self._restored['format']}, and this version reads up to "
                f"{FORMAT}. Upgrade lightning-extras."
            )

    def _watch_requeue(self, trainer: Trainer) -> None:
        """Lightning's SLURM handler saves wherever the signal finds each rank, so it must not wait for the others."""
        environment = getattr(trainer.strategy, "cluster_environment", None)
        if not getattr(environment, "auto_requeue", False) or threading.current_thread() is not threading.main_thread():
            return
        number = getattr(environment, "requeue_signal", None)
        if number is None or not callable(handler := signal.getsignal(number)):
            return

        def handle(*arguments: Any) -> None:
            self._alone = True
            try:
                handler(*arguments)
            finally:
                self._alone = False

        signal.signal(number, handle)  # Lightning puts the original handler back when the run ends


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        yield
