"""Restore what Lightning doesn't, so that the training loop stands exactly where the saved run stood."""

import contextlib
import math

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.utilities import move_data_to_device, rank_zero_info, rank_zero_warn

from lightning_extras._compat import fit_loop
from lightning_extras.resume import random_state, state
from lightning_extras.resume.loader import Position, why_inexact
from lightning_extras.resume.startup import Startup


class LoopRestorer:
    """Puts our saved state back into the loop. The controller calls the `before_...` methods in their order here.

    Attributes:
        seed: The seed of the train loaders, or None if the saved run was not exact.
        positions: Where each train loader goes on.
        validation_log_steps: The steps at which validation logs next, until a validation has taken them.
    """

    def __init__(self, trainer: Trainer, startup: Startup, *, exact: bool) -> None:
        assert startup.saved is not None
        self._trainer, self._saved, self._path, self._exact = trainer, startup.saved, startup.path, exact
        self._stays_stopped = self._saved["stopped"] and not startup.is_explicit
        self._in_epoch = self._saved["batch"] > 0
        ranks = self._saved["ranks"]
        # With another number of ranks, all take rank 0's loaders, but only rank 0 takes its sums and random state.
        self._own = ranks[trainer.global_rank if len(ranks) == trainer.world_size else 0]
        self._has_own_state = len(ranks) == trainer.world_size or trainer.is_global_zero
        self._reloads_loaders = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
        self._first_epoch_patches = contextlib.ExitStack()
        self._first_batch_patches = contextlib.ExitStack()
        self.seed = self._own["seed"]
        self.positions = self._own["loaders"]
        self.validation_log_steps = {} if self._reloads_loaders else self._saved["validation_log_steps"]

    def before_training(self) -> None:
        """Restore the values and the position in the epoch, and tell the user if the run is over or not exact."""
        trainer = self._trainer
        trainer.should_stop |= self._stays_stopped
        self._restore_values()
        if self._saved["finished"] and self._is_over():
            advice = "Raise max_epochs, max_steps or max_time to train on, or use another dirpath to start afresh."
            if self._stays_stopped:
                advice = "It was stopped early; pass that file as ckpt_path to train on."
            rank_zero_info(f"AutoResume: the run finished at step {trainer.global_step}, in {self._path!r}.\n{advice}")
            return
        if self._saved["finished"] and self._in_epoch:
            fit_loop.reopen_epoch(trainer)
        if reasons := self._adapt_to_new_layout() + self._other_reasons_to_be_inexact():
            rank_zero_warn(f"AutoResume: going on from {self._path!r}, but not exactly: {'; '.join(reasons)}.")
        if not self._in_epoch:
            fit_loop.forget_restart(trainer)
            return
        self._first_batch_patches.enter_context(fit_loop.epoch_continued(trainer))
        sums = dict(self._own["logged_sums"]) if self._has_own_state else {}
        self._first_epoch_patches.enter_context(fit_loop.logged_sums_continued(trainer, sums))

    def _restore_values(self) -> None:
        """Put back the logged values, the states of the module's metrics and the pending gradients."""
        trainer = self._trainer
        trainer.callback_metrics.update(
            move_data_to_device(self._own["callback_metrics"], trainer.strategy.root_device)
        )
        for name, metric in state.metrics_of(trainer).items():
            if self._has_own_state and name in self._own["metrics"]:
                fit_loop.load_metric_state(metric, move_data_to_device(self._own["metrics"][name], metric.device))
        for name, param in trainer.lightning_module.named_parameters():
            if name in self._saved["gradients"]:
                param.grad = self._saved["gradients"][name].to(param)

    def _is_over(self) -> bool:
        trainer = self._trainer
        whole_epochs = trainer.current_epoch - 1 if self._in_epoch else trainer.current_epoch
        out_of_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= whole_epochs
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0)
        may_stop &= trainer.global_step >= (trainer.min_steps or 0)
        return (trainer.should_stop and may_stop) or out_of_epochs or 0 <= trainer.max_steps <= trainer.global_step

    def _adapt_to_new_layout(self) -> list[str]:
        """Return how the data layout has changed. If it has, move to the same share of the epoch."""
        trainer = self._trainer
        old, new = self._saved["layout"], state.data_layout(trainer)
        if self._reloads_loaders and not self._in_epoch:  # the loaders may change by design
            old = {**new, "world size": old["world size"], "accumulation": old["accumulation"]}
        changes = [f"the {key} was {old[key]} and is {new[key]}" for key in old if old[key] != new[key]]
        if not changes:
            return []
        batch = self._saved["batch"]
        if self._in_epoch:
            before, now = old["batches in an epoch"], new["batches in an epoch"]
            batch = batch * now // before if math.isfinite(before + now) else min(batch, now - 1)
            batch = int(max(0, batch - batch % trainer.accumulate_grad_batches))
            fit_loop.set_batches_done(trainer, batch)
        if self.positions is not None:
            kept = self.positions if len(self.positions) == len(new["batch size"]) else []
            self.positions = [Position({"pass": 0, "batch": batch, "state": saved["state"]}) for saved in kept]
        return changes

    def _other_reasons_to_be_inexact(self) -> list[str]:
        if not self._exact:
            return ["with exact=False the epoch's loader starts again"] if self._in_epoch else []
        reasons = ["it was saved with exact=False"] if self.seed is None else []
        return reasons + sorted(set(filter(None, map(why_inexact, fit_loop.train_loaders(self._trainer)))))

    def before_first_epoch(self) -> None:
        """Restore what an `on_train_start` hook could have disturbed. The saved run had those behind it."""
        trainer = self._trainer
        fit_loop.set_last_reload(trainer, self._saved["last_reload"])
        if not self._in_epoch:
            self._restore_random_state()
            return
        # Lightning rightly skips the start of an epoch that is under way, but these two keep nothing in a checkpoint.
        for callback in state.callbacks_of(trainer, Callback):
            if isinstance(callback, GradientAccumulationScheduler | ProgressBar):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def before_first_batch(self) -> None:
        """Leave the loop as if it had never stopped."""
        self._first_batch_patches.close()
        if self._in_epoch:
            fit_loop.forget_restart(self._trainer)
            self._restore_random_state()

    def before_validation(self) -> None:
        """Restore the steps at which validation logs. Any earlier, Lightning would reset them with the loaders."""
        fit_loop.validation_log_steps(self._trainer).update(self.validation_log_steps)
        self.validation_log_steps = {}

    def _restore_random_state(self) -> None:
        if self._has_own_state:
            random_state.restore(self._own["random"], self._trainer.strategy.root_device)

    def close(self) -> None:
        """Remove the patches that last for the resumed epoch."""
        self._first_batch_patches.close()
        self._first_epoch_patches.close()
