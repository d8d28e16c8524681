"""The `Batching` callback."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, StochasticWeightAveraging
from torch import Tensor

from lightning_extras._compat import loop
from lightning_extras._compat.callbacks import STEP_HOOKS, callbacks_of, without_idle_hooks
from lightning_extras._compat.loop import Point
from lightning_extras._compat.packages import Callback
from lightning_extras._compat.patching import is_instance_of, require_names
from lightning_extras._compat.torch_internals import allowing_repeated_backward, check_gradient_hook_names
from lightning_extras.callbacks.scoring import ScoringCallback
from lightning_extras.config.errors import shown
from lightning_extras.config.values import integer
from lightning_extras.optim.inspection import children_of, needs_closure
from lightning_extras.outputs.counting import Source, coming_from, count_samples, flat_loaders
from lightning_extras.resume.data.shared_order import BatchingBase, weight_in_last_update
from lightning_extras.scoring.micro_batches import Findings, MicroBatches
from lightning_extras.scoring.settings import normalization_of
from lightning_extras.timing.accumulation import batches_per_update

_STEPS = {
    "fit": ("training_step", "validation_step"),
    "validate": ("validation_step",),
    "test": ("test_step",),
    "predict": ("predict_step",),
}


class Batching(Callback, BatchingBase):
    """Make the same updates on any hardware: fix the samples in an update, and take batches in parts that fit.

    Args:
        samples_per_update: The samples in an update, over all ranks. It sets the Trainer's accumulation.
        micro_batch: The most samples that `SupervisedMixin`'s steps take at once. With "auto" they take the whole
            batch, and halve that whenever memory runs out.

    Example:
        >>> import lightning as L
        >>> import lightning_extras as lx
        >>> trainer = L.Trainer(callbacks=[lx.Batching(samples_per_update=512, micro_batch="auto")])
    """

    _patches: ExitStack | None = None
    _parts: MicroBatches | None = None  # from a run's first step on
    _accumulation: int | None = None  # from when the train loader is built
    _last_set: int | None = None  # the same, which a second fit finds on the Trainer
    _weight = 1.0  # of the running batch

    def __init__(self, samples_per_update: int | None = None, micro_batch: int | str | None = None) -> None:
        if samples_per_update is not None:
            samples_per_update = integer(samples_per_update, "Batching: samples_per_update", minimum=1)
        self.samples_per_update, self.micro_batch = samples_per_update, _read_micro_batch(micro_batch)
        self._findings = Findings()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._findings == Findings() else asdict(self._findings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self._findings).update(asdict(Findings(**state_dict)))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        with ExitStack() as patches:
            patches.enter_context(without_idle_hooks(self))
            if self.samples_per_update is not None and stage == "fit":
                self._take_over_accumulation(trainer, patches)
            if self.micro_batch is not None:
                self._take_over_steps(trainer, stage, patches)
            self._patches = patches.pop_all()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._close()

    def _close(self) -> None:
        if self._patches is not None:
            self._patches.close()
        self._patches = self._parts = self._accumulation = None
        self._weight = 1.0

    def __getstate__(self) -> dict[str, Any]:
        of_one_run = ("_patches", "_parts", "_accumulation", *STEP_HOOKS)
        return {name: value for name, value in vars(self).items() if name not in of_one_run}

    # The samples in an update

    def _take_over_accumulation(self, trainer: Trainer, patches: ExitStack) -> None:
        """Set it whenever Lightning has built the loader. Building that here would come before a resume's position."""
        require_names("Batching's samples_per_update", "lightning", trainer, loop.BATCHING_NAMES)
        for other in callbacks_of(trainer, GradientAccumulationScheduler):
            raise self._error(f"{type(other).__name__} sets the accumulation too. Remove one of them.")
        if trainer.strategy.handles_gradient_accumulation:
            raise self._error(f"{type(trainer.strategy).__name__} accumulates by itself. Set that in its config.")
        given = 1 if trainer.accumulate_grad_batches == self._last_set else trainer.accumulate_grad_batches

        def set_up_data(original: Callable[[], None]) -> None:
            original()
            if loaders := loop.built_loaders(trainer, "train"):
                self._set_accumulation(trainer, loaders, given)

        patches.enter_context(loop.around(trainer, Point.SETUP_DATA, set_up_data))

    def _set_accumulation(self, trainer: Trainer, loaders: list[Any], given: int) -> None:
        assert self.samples_per_update is not None
        self._check_accumulation(trainer)
        batches = batches_per_update(trainer, loaders, self.samples_per_update)
        needs = f"that takes {batches} accumulated batches"
        if given not in (1, batches):
            raise self._error(f"{needs}, and the Trainer has accumulate_grad_batches={given}. Remove the latter.")
        if batches > 1 and not trainer.lightning_module.automatic_optimization:
            raise self._error(f"{needs}, and manual optimization accumulates none. Use larger batches.")
        trainer.accumulate_grad_batches = self._accumulation = self._last_set = batches

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in filter(needs_closure, children_of(*trainer.optimizers)):
            if (self._accumulation or 1) > 1:
                name = type(optimizer).__name__
                raise self._error(f"{name} would see only an update's last batch. Use larger ones, with micro_batch.")

    def _check_accumulation(self, trainer: Trainer) -> None:
        if self._accumulation not in (None, found := trainer.accumulate_grad_batches):
            averages = callbacks_of(trainer, StochasticWeightAveraging)
            if not any(trainer.current_epoch > swa.swa_end for swa in averages):  # its last epoch makes no update
                raise self._error(f"a callback or a hook has set accumulate_grad_batches to {found}. Remove that.")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._accumulation is None:
            return
        self._check_accumulation(trainer)
        self._weight = 1.0
        if batch_idx + self._accumulation < trainer.num_training_batches or not pl_module.automatic_optimization:
            return
        weight = weight_in_last_update(trainer.train_dataloader, batch_idx, self._accumulation)
        if weight == 0 and count_samples(batch) in (1, None):
            for scoring in callbacks_of(trainer, ScoringCallback):
                scoring.leave_out_batch()
            self._weight = 0.0
        elif weight not in (0, 1) and not any(map(normalization_of, pl_module.modules())):  # they weigh their own
            self._weight = weight

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._weight != 1 and loss.requires_grad:
            loss.register_hook(partial(torch.mul, other=self._weight))

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"Batching: samples_per_update is {self.samples_per_update}, but {problem}")

    # The parts of a batch

    def _take_over_steps(self, trainer: Trainer, stage: str, patches: ExitStack) -> None:
        module = trainer.lightning_module
        own = [name for name in _STEPS[stage] if not _is_the_mixins(module, name)]
        if stage == "predict":  # which can't be wrong if it stays whole
            if not own:
                patches.enter_context(loop.around(trainer, Point.PREDICT_STEP, partial(self._predict, trainer)))
            return
        own = [name for name in own if name != "validation_step" or stage != "fit" or trainer.enable_validation]
        own += [] if _is_the_mixins(module, "compute_loss") else ["compute_loss"]
        if own or not module.automatic_optimization:
            raise ValueError(
                f"Batching: micro_batch is {self.micro_batch!r}, but only SupervisedMixin's own steps can be taken in "
                f"parts, and {type(module).__name__} has {f'its own {own[0]}' if own else 'manual optimization'}. "
                "Override unpack_batch, forward_batch or extra_losses instead, or use samples_per_update alone."
            )
        if stage == "fit":
            check_gradient_hook_names("Batching's micro_batch")
            if trainer.strategy.handles_gradient_accumulation:
                name = type(trainer.strategy).__name__
                raise ValueError(f"Batching: {name} runs the backward pass by itself. Remove micro_batch.")
            patches.enter_context(allowing_repeated_backward())
            if is_instance_of(trainer.strategy, "FSDPStrategy"):  # it would accumulate whole gradients, and no shards
                patches.enter_context(loop.around(trainer, Point.NO_SYNC, lambda _: nullcontext()))
        for scoring in callbacks_of(trainer, ScoringCallback):
            scoring.run_steps_with(lambda *arguments: self._micro_batches(trainer).run_step(*arguments))

    def _micro_batches(self, trainer: Trainer) -> MicroBatches:
        if self._parts is None:  # only now has the strategy wrapped the model
            size = self.micro_batch if isinstance(self.micro_batch, int) else None
            self._parts = MicroBatches(trainer, size, self._findings)
        return self._parts

    def _predict(self, trainer: Trainer, step: Callable[..., Any], batch: Any, batch_idx: int, *index: int) -> Any:
        with coming_from(Source(flat_loaders(trainer.predict_dataloaders)[sum(index) :][:1], batch_idx)):
            return self._micro_batches(trainer).predict(step, batch, batch_idx, *index)


def parts_of(trainer: Trainer, batch: Any) -> list[Any]:
    """Return the parts in which the Trainer's steps take a training batch. Every rank must call it."""
    for callback in callbacks_of(trainer, Batching):
        if callback.micro_batch is not None:
            with coming_from(Source(flat_loaders(trainer.train_dataloader), trainer.fit_loop.batch_idx)):
                return callback._micro_batches(trainer).parts_of(batch)  # noqa: SLF001
    return [batch]


def _read_micro_batch(value: Any) -> int | str | None:
    if isinstance(value, str) and not value.strip()[-1:].isdigit():
        if value.strip().lower() != "auto":
            raise ValueError(
                f"Batching: micro_batch: unknown value {shown(value)}. Use a number of samples, or 'auto'."
            )
        return "auto"
    return None if value is None else integer(value, "Batching: micro_batch", minimum=1)


def _is_the_mixins(module: LightningModule, method: str) -> bool:
    owner = next((base for base in type(module).__mro__ if method in vars(base)), object)
    return owner.__module__ in ("lightning_extras.mixins.supervised", "lightning_extras.mixins.loss")
