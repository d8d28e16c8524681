"""`MultiOptim`: several optimizers with their schedulers, for a plain loop or for Lightning."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from lightning_extras.config.values import integer
from lightning_extras.optim.closures import ClosureSteps
from lightning_extras.optim.inspection import parameters_of
from lightning_extras.optim.optimizers import build_pairs
from lightning_extras.optim.pair import OptimSched, after_update, needs_metric, step_scheduler
from lightning_extras.optim.scheduler import Schedule
from lightning_extras.optim.setups import AnyOptimizerConfig, read_optimizers
from lightning_extras.optim.states import check_optimizer_state, check_scheduler_state
from lightning_extras.optim.to_lightning import as_one_optimizer, for_automatic_optimization
from lightning_extras.optim.torch_schedulers import Metric
from lightning_extras.timing.run_length import RunLength, UpdateBudget


class MultiOptim:
    """Several optimizers, each with its scheduler, that train disjoint parameters from one loss.

    Args:
        pairs: The optimizers, each in an `OptimSched`.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> import lightning_extras as lx
        >>> model = nn.Linear(2, 1)
        >>> multi = lx.MultiOptim.from_config(model, {"matrix": {"name": "sgd", "params": "weight"}, "rest": "adam"})
        >>> model(torch.ones(2)).backward()
        >>> multi.step()
        >>> multi.zero_grad()
    """

    def __init__(self, pairs: Iterable[OptimSched] = ()) -> None:
        self._pairs: list[OptimSched] = []
        for pair in pairs:
            self.append(pair)

    @classmethod
    def from_config(
        cls,
        model: nn.Module,
        config: AnyOptimizerConfig,
        *,
        total_steps: int | None = None,
        steps_per_epoch: int | None = None,
        trainable_only: bool = True,
    ) -> MultiOptim:
        """Build the optimizers and schedules of a config, as `set_optimizer` takes it.

        Args:
            model: The module to train.
            config: An optimizer spec, or a mapping of labels to them.
            total_steps: The run's length, for schedules that depend on it.
            steps_per_epoch: The length of an epoch, for durations in epochs.
            trainable_only: Leave out frozen parameters.
        """
        steps, batches = _count(total_steps, "total_steps"), _count(steps_per_epoch, "steps_per_epoch")
        budget = UpdateBudget(RunLength(batches=batches, max_steps=steps))
        multi = cls(build_pairs(model, read_optimizers(config), trainable_only).values())
        for pair in multi:
            if isinstance(pair.sched, Schedule):
                if pair.sched.setup.on_validation:
                    raise pair.sched.setup.spec.error(
                        "`interval: validation` needs lx.OptimizerMixin. In a plain loop, write `interval: epoch`, "
                        "and call epoch(metric=...) after each validation."
                    )
                pair.sched.start(budget)
            if pair.value_schedules is not None:
                pair.value_schedules.start(budget)
        return multi

    def append(self, optim_sched: OptimSched) -> None:
        """Add a pair. A parameter that another optimizer trains already raises."""
        if not isinstance(optim_sched, OptimSched):
            raise ValueError(f"MultiOptim: got a {type(optim_sched).__name__}. Wrap it: lx.OptimSched(optimizer).")
        for index, pair in enumerate(self):
            if shared := set(parameters_of(pair.optim)) & set(parameters_of(optim_sched.optim)):
                raise ValueError(
                    f"MultiOptim: optimizers {index} and {len(self)} share {len(shared)} parameters, which each step "
                    "would update twice. Give each parameter to one optimizer."
                )
        self._pairs.append(optim_sched)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> OptimSched:
        return self._pairs[index]

    def __iter__(self) -> Iterator[OptimSched]:
        return iter(self._pairs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear all gradients."""
        for pair in self:
            pair.optim.zero_grad(set_to_none=set_to_none)

    def step(self, closure: Callable[[], Any] | None = None, *, metric: Metric = None) -> None:
        """Step each optimizer, and then its per-step scheduler.

        Args:
            closure: It is evaluated before the first optimizer's step, and by optimizers that need it, such as LBFGS.
            metric: The value that a per-step plateau scheduler watches.
        """
        self._require_metric(metric, on_epoch=False)
        steps = ClosureSteps(closure)
        for pair in self:
            steps.step(pair.optim)
            after_update(pair, metric)

    def epoch(self, epoch: int | None = None, *, metric: Metric = None) -> None:
        """Step the per-epoch schedulers.

        Args:
            epoch: Step them until they stand at this epoch. The default is one step.
            metric: The value that a plateau scheduler watches.
        """
        self._require_metric(metric, on_epoch=True)
        due = [
            (pair, 1 if epoch is None or needs_metric(pair.sched) else epoch - pair.sched.last_epoch)
            for pair in self
            if pair.sched is not None and pair.sched_on_epoch
        ]
        if any(steps < 0 for _, steps in due):
            raise ValueError(f"MultiOptim.epoch: the schedulers are past epoch {epoch}. To go back, load a state.")
        for pair, steps in due:
            for _ in range(steps):
                step_scheduler(pair, metric)

    def _require_metric(self, metric: Metric, *, on_epoch: bool) -> None:
        if metric is None and any(pair.sched_on_epoch == on_epoch and needs_metric(pair.sched) for pair in self):
            method = "epoch" if on_epoch else "step"
            raise ValueError(f"MultiOptim.{method}: a plateau scheduler needs the value that it watches. Pass metric=.")

    def get_lr(self, optim_index: int, param_index: int) -> float:
        """Return the rate of one group of one optimizer."""
        optimizer = self[optim_index].optim
        if (rate := optimizer.param_groups[param_index].get("lr")) is None:
            raise ValueError(f"MultiOptim.get_lr: optimizer {optim_index}, {type(optimizer).__name__}, has no rate.")
        return float(rate)

    def state_dict(self) -> dict[str, Any]:
        """Return `optim_states` and `sched_states`, with None where there is no scheduler."""
        return {
            "optim_states": [pair.optim.state_dict() for pair in self],
            "sched_states": [None if pair.sched is None else pair.sched.state_dict() for pair in self],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` gave. A mismatch raises before anything changes."""
        for key in ("optim_states", "sched_states"):
            if (count := len(state_dict.get(key, ()))) != len(self):
                raise ValueError(
                    f"MultiOptim: it holds {len(self)} optimizers, but {key!r} has {count}. Build the same."
                )
        states = list(zip(self, state_dict["optim_states"], state_dict["sched_states"], strict=True))
        for index, (pair, optim_state, sched_state) in enumerate(states):
            check_optimizer_state(pair.optim, optim_state, f"MultiOptim[{index}]")
            check_scheduler_state(pair.sched, sched_state, f"MultiOptim[{index}]")
        for pair, optim_state, sched_state in states:
            pair.optim.load_state_dict(optim_state)
            if pair.sched is not None:
                pair.sched.load_state_dict(sched_state)

    def to_lightning(self) -> Any:
        """Return this from `configure_optimizers` to train all the optimizers under automatic optimization."""
        if not self._pairs:
            raise ValueError("MultiOptim: it holds no optimizer. Append an OptimSched first.")
        return for_automatic_optimization(as_one_optimizer(self._pairs), self._pairs)


def _count(value: int | None, name: str) -> float:
    return math.inf if value in (None, math.inf) else integer(value, f"MultiOptim.from_config: {name}", minimum=1)
