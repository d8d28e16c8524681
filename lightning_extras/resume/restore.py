"""Taking a restored Trainer the last part of the way, to exactly where the saved run was."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lightning_extras._compat import fit_loop
from lightning_extras.resume import random_state, state
from lightning_extras.resume.loader import find_inexact


class Resumption:
    """The steps from our stored state back into the loop, in the order of the methods."""

    def __init__(self, trainer: Trainer, saved: dict[str, Any], *, exact: bool, named: bool) -> None:
        self._trainer, self._saved, self._exact, self._named = trainer, saved, exact, named
        self._batch: int = saved["batch"]
        self._same_ranks = len(saved["ranks"]) == trainer.world_size
        self._mine = saved["ranks"][trainer.global_rank if self._same_ranks else 0]
        if not self._same_ranks and not trainer.is_global_zero:  # else rank 0's samples would count on every rank
            self._mine = {**self._mine, "logged_sums": {}, "metrics": {}}
        self._first_epoch = contextlib.ExitStack()
        self._until_first_batch = contextlib.ExitStack()
        self.seed: int | None = self._mine["seed"]
        self.places: list[dict[str, Any]] | None = self._mine["loaders"]

    def before_training(self, path: str) -> None:
        """Restore what Lightning doesn't, and say where the run stands."""
        trainer = self._trainer
        trainer.should_stop |= self._saved["stopped"] and not self._named
        state.restore_values(trainer, self._saved, self._mine)
        if self._saved["finished"]:
            if self._is_over():
                rank_zero_info(
                    f"AutoResume: the run finished at step {trainer.global_step}, in {path!r}.\n{self._way_on()}"
                )
                return
            if self._batch:
                fit_loop.reopen_epoch(trainer)
        reasons = self._adapt()
        if reasons:
            rank_zero_warn(f"AutoResume: going on from {path!r}, but not exactly: {'; '.join(reasons)}.")
        if not self._batch:
            fit_loop.forget_restart(trainer)
            return
        self._until_first_batch.enter_context(fit_loop.epoch_continued(trainer))
        self._first_epoch.enter_context(fit_loop.logged_sums_continued(trainer, dict(self._mine["logged_sums"])))

    def _is_over(self) -> bool:
        trainer = self._trainer
        whole_epochs = trainer.current_epoch - bool(self._batch)
        out_of_epochs = trainer.max_epochs is not None and 0 <= trainer.max_epochs <= whole_epochs
        may_stop = trainer.current_epoch >= (trainer.min_epochs or 0)
        may_stop &= trainer.global_step >= (trainer.min_steps or 0)
        return (trainer.should_stop and may_stop) or out_of_epochs or 0 <= trainer.max_steps <= trainer.global_step

    def _way_on(self) -> str:
        if self._saved["stopped"] and not self._named:
            return "It was stopped early; pass that file as ckpt_path to train on."
        return "Raise max_epochs, max_steps or max_time to train on, or use another dirpath to start afresh."

    def _adapt(self) -> list[str]:
        """Move to the same share of an epoch whose length has changed. Return why the resume can't be exact."""
        trainer = self._trainer
        old, new = self._saved["layout"], state.layout(trainer)
        if state.reloads_loaders(trainer) and not self._batch:  # the loaders may change by design
            old = {**new, "world size": old["world size"], "accumulation": old["accumulation"]}
        reasons = [f"the {key} was {old[key]} and is {new[key]}" for key in old if old[key] != new[key]]
        if reasons and self._batch:
            before, now = old["batches in an epoch"], new["batches in an epoch"]
            batch = self._batch * now // before if math.isfinite(before + now) else min(self._batch, now - 1)
            batch = int(max(0, batch - batch % trainer.accumulate_grad_batches))
            fit_loop.set_batches_done(trainer, batch)
        if reasons and self.places is not None:
            kept = self.places if len(self.places) == len(new["batch size"]) else []
            done = fit_loop.batches_done(trainer) if self._batch else 0
            self.places = [{**place, "pass": 0, "batch": done} for place in kept]
        if not self._exact:
            return [*reasons, "with exact=False the epoch's loader starts again"] if self._batch else reasons
        if self.seed is None:
            reasons.append("it was saved with exact=False")
        return reasons + sorted(set(filter(None, map(find_inexact, fit_loop.train_loaders(trainer)))))

    def before_first_epoch(self) -> None:
        """Run after every `on_train_start`, which the saved run had behind it."""
        trainer = self._trainer
        fit_loop.set_last_reload(trainer, self._saved["last_reload"])
        if not self._batch:
            self._restore_random()
            return
        # Lightning rightly skips the start of an epoch that is under way, but these two keep nothing in a checkpoint.
        for callback in (state.accumulation_scheduler(trainer), trainer.progress_bar_callback):
            if callback is not None:
                callback.on_train_epoch_start(trainer, trainer.lightning_module)

    def before_first_batch(self) -> None:
        """Leave the loop as if it had never stopped."""
        self._until_first_batch.close()
        if self._batch:
            fit_loop.forget_restart(self._trainer)
            self._restore_random()

    def _restore_random(self) -> None:
        if self._same_ranks or self._trainer.is_global_zero:
            random_state.restore(self._mine["random"], self._trainer.strategy.root_device)

    def close(self) -> None:
        """End what lasts for the resumed epoch."""
        self._until_first_batch.close()
        self._first_epoch.close()
