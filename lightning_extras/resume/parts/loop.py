"""The state of Lightning's loop: its position, the values that it has logged, and the random generators."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_extras._compat import logged_values, loop
from lightning_extras._compat.metric_states import compact_state, load_metric_state, share_of_states
from lightning_extras._utils import random_state
from lightning_extras._utils.ranks import ranks_taken_over
from lightning_extras.resume.data.layout import reloads_loaders
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.run import Run


class LoopPosition(StatePart):
    """Has the loop go on as if it had never stopped. It saves the counters that Lightning leaves out."""

    key = "loop"
    phase = Phase.FIRST_EPOCH

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._log_steps: dict[int, int] = {}  # at which validation logs next; they can be set only once it has begun
        self._until_first_batch = run.patches.enter_context(ExitStack())
        self._is_restarting = False

    def state_dict(self, save: SavePoint) -> dict[str, Any]:
        steps = self._log_steps or loop.validation_log_steps(self.trainer)
        return {"last_reload": loop.last_reload(self.trainer), "validation_log_steps": dict(steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        loop.set_last_reload(self.trainer, state["last_reload"])
        if not reloads_loaders(self.trainer):
            self._log_steps = state["validation_log_steps"]

    def on_train_start(self) -> None:
        if not self.run.saved or self.run.is_over:
            return
        if self.run.batch:
            self._is_restarting = True
            self._until_first_batch.enter_context(loop.epoch_continued(self.trainer))
        else:
            loop.forget_restart(self.trainer)

    def after_epoch_start(self) -> None:
        if self._is_restarting:
            self._is_restarting = False
            self._until_first_batch.close()
            loop.forget_restart(self.trainer)

    def on_validation_start(self) -> None:
        loop.validation_log_steps(self.trainer).update(self._log_steps)
        self._log_steps = {}


class CallbackMetrics(StatePart):
    """The latest logged values, which callbacks and plateau schedulers watch."""

    key = "callback_metrics"
    per_rank = True

    def state_dict(self, save: SavePoint) -> dict[str, Tensor]:
        return dict(self.trainer.callback_metrics)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.trainer.callback_metrics.update(move_data_to_device(state, self.trainer.strategy.root_device))


class LoggedSums(StatePart):
    """The sums behind `self.log(..., on_epoch=True)` in an unfinished epoch, and the arguments of those calls."""

    key = "logged"
    per_rank = True

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._resumed: dict[str, Any] | None = None  # until that epoch ends
        self._in_resumed_epoch = run.patches.enter_context(ExitStack())

    def state_dict(self, save: SavePoint) -> dict[str, Any] | None:
        if not save.batch:
            return None
        return {"sums": logged_values.logged_sums(self.trainer), "calls": logged_values.logged_calls(self.trainer)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.run.batch and not self.run.is_over:
            ranks = self.saved_by_ranks
            own = [ranks[rank]["sums"] for rank in ranks_taken_over(self.trainer, len(ranks))]
            sums = logged_values.merged_sums(state, own)
            self._resumed = {**state, "sums": sums}
            self._in_resumed_epoch.enter_context(logged_values.logged_sums_continued(self.trainer, dict(sums)))

    def on_epoch_end(self) -> None:
        """Also log the values that no batch has logged since the resume."""
        state, self._resumed = self._resumed, None
        if state is not None:
            self._in_resumed_epoch.enter_context(
                logged_values.logged_again(self.trainer, state["calls"], state["sums"])
            )

    def on_epoch_start(self) -> None:
        if self._resumed is None:
            self._in_resumed_epoch.close()


class ModuleMetrics(StatePart):
    """The states of the torchmetrics objects in the module."""

    key = "metrics"
    per_rank = True

    def state_dict(self, save: SavePoint) -> dict[str, dict[str, Any]]:
        return {name: compact_state(metric) for name, metric in self._metrics().items() if metric.update_called}

    def load_state_dict(self, state: dict[str, dict[str, Any]]) -> None:
        ranks = self.saved_by_ranks
        own = ranks_taken_over(self.trainer, len(ranks))
        for name, metric in self._metrics().items():
            saved = [rank.get(name, {}) for rank in ranks]
            if any(saved) and (len(ranks) != self.trainer.world_size or name in state):
                try:
                    load_metric_state(metric, move_data_to_device(share_of_states(metric, saved, own), metric.device))
                except NotImplementedError:
                    self.run.inexact.append(f"the states of the metric {name!r} can't be merged for other ranks")

    def _metrics(self) -> dict[str, Metric]:
        return {name: module for name, module in self.module.named_modules() if isinstance(module, Metric)}


class RandomState(StatePart):
    """The global generators of Python, NumPy, torch and the accelerator."""

    key = "random"
    per_rank = True
    phase = Phase.SAVE_POINT
    _reseeds_cudnn = False

    def on_first_epoch(self) -> None:
        layers = [layer for layer in self.module.modules() if isinstance(layer, nn.RNNBase)]
        has_dropout = any(layer.dropout and layer.num_layers > 1 for layer in layers)
        is_on_cpu = self.trainer.strategy.root_device.type == "cpu"
        self._reseeds_cudnn = has_dropout and self.run.settings.exact and not is_on_cpu

    def on_batch_start(self) -> None:
        """cuDNN keeps a dropout state for recurrent layers, which it draws anew whenever the generator has been set."""
        if self._reseeds_cudnn and loop.batches_done(self.trainer) % self.trainer.accumulate_grad_batches == 0:
            device = self.trainer.strategy.root_device
            random_state.restore(random_state.capture(device, torch_only=True), device)

    def state_dict(self, save: SavePoint) -> dict[str, Any]:
        return random_state.capture(self.trainer.strategy.root_device)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.run.has_own_rank:
            random_state.restore(state, self.trainer.strategy.root_device)
