"""Build, step and describe the schedulers that have a state: torch's classes and the user's own."""

import copy
import functools
import inspect
import math
import warnings
import zlib
from collections import Counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from lightning_extras._compat.torch_internals import SCHEDULER_PROGRESS
from lightning_extras.schedules.group_values import rates, set_values
from lightning_extras.schedules.setups import MILESTONE, ScheduleSetup, refuse_timm_scheduler

Metric = float | Tensor | None

_NOT_OPTIONS = {"last_epoch", "base_lrs", *SCHEDULER_PROGRESS}


def build_scheduler(setup: ScheduleSetup, optimizer: Optimizer, lengths: dict[str, int]) -> Any:
    """Build the scheduler that a spec names, starting from the optimizer's present rates."""
    for group in optimizer.param_groups:
        group.pop("initial_lr", None)  # torch would start from this one
    options: dict[str, Any] = setup.spec.options | {
        key: lengths[key] for key in lengths if not key.startswith(MILESTONE)
    }
    if any(key.startswith(MILESTONE) for key in lengths):
        given = enumerate(setup.spec.options["milestones"])
        options["milestones"] = [lengths.get(f"{MILESTONE}{index}", value) for index, value in given]
    if setup.spec.target is OneCycleLR:
        options.setdefault("max_lr", rates(optimizer.param_groups))
    scheduler = setup.spec.target(optimizer, **options)
    refuse_timm_scheduler(scheduler)
    if isinstance(scheduler, ReduceLROnPlateau) and setup.monitor is None:
        raise ValueError("a plateau schedule watches a logged value. Add `monitor: val_loss`.")
    return scheduler


def advance(scheduler: Any, steps: int, *metric: Metric) -> None:
    """Step a scheduler inside `ScheduledGroups.edit`. It holds its last rate, and may begin before any update."""
    for _ in range(steps):
        if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch + 1 >= scheduler.total_steps:
            return  # past its end it would rise again, and then raise
        if getattr(scheduler, "last_epoch", 0) > 0:
            scheduler.step(*metric)
            continue
        with warnings.catch_warnings():  # a scaler may have skipped the first update, or it came before a resume
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            scheduler.step(*metric)


def step_plateau(scheduler: ReduceLROnPlateau, metric: Metric) -> None:
    """Take one step. Under a negative best value, torch's relative threshold would let a worse one pass as better."""
    threshold = scheduler.threshold
    if scheduler.threshold_mode == "rel" and -math.inf < scheduler.best < 0:
        scheduler.threshold = -threshold
    try:
        advance(scheduler, 1, metric)
    finally:
        scheduler.threshold = threshold


def options_of(scheduler: Any) -> dict[str, Any]:
    """Return the options of a scheduler that has not stepped."""
    return dict(options_in(scheduler.state_dict())) | functions_of(scheduler)


def options_in(state: Any) -> Any:
    """Return a scheduler's state without its counters and its copies of the rates."""
    if isinstance(state, Counter):  # `MultiStepLR`'s milestones
        return sorted(state.elements())
    if isinstance(state, dict):
        return {key: options_in(value) for key, value in state.items() if key not in _NOT_OPTIONS}
    return [options_in(item) for item in state] if isinstance(state, list) else state  # SequentialLR has a list


def functions_of(scheduler: Any) -> dict[str, Any]:
    """Return a digest of the functions of a `LambdaLR`, which its state leaves out. They are not called."""
    parts = [_ingredients(function) for function in getattr(scheduler, "lr_lambdas", ())]
    return {"function": f"#{zlib.crc32(repr(parts).encode()):08x}"} if any(parts) else {}


def _ingredients(function: Any) -> list[Any]:
    """Return a function's code, and the numbers that it can reach without running any."""
    values = []
    if isinstance(function, functools.partial):
        function, values = function.func, [*function.args, *function.keywords.values()]
    if not hasattr(function, "__code__"):  # an object's attributes are in the scheduler's state
        return [value for value in values if isinstance(value, int | float)]
    code, reached = function.__code__, inspect.getclosurevars(function)
    values += [*code.co_consts, *(function.__defaults__ or ()), *reached.nonlocals.values(), *reached.globals.values()]
    for owner in (*values, getattr(function, "__self__", None)):
        values += [getattr(owner, "__dict__", {}).get(name) for name in code.co_names]
    return [code.co_code, code.co_names, *(value for value in values if isinstance(value, int | float))]


def set_plateau_mode(scheduler: Any, mode: str) -> None:
    """Change the mode of torch's plateau scheduler. What was best in the other mode is forgotten."""
    if scheduler.mode != mode:
        worst = -math.inf if mode == "max" else math.inf
        scheduler.load_state_dict(scheduler.state_dict() | {"mode": mode, "best": worst, "num_bad_epochs": 0})


def continue_plateau(scheduler: Any, old_state: dict[str, Any], old_base_rates: list[float]) -> None:
    """Give a new plateau scheduler the history of an old one, and cut the rates by as much as that one has."""
    old = copy.copy(scheduler)
    old.load_state_dict(old_state)
    for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch"):
        setattr(scheduler, key, getattr(old, key))
    old_rates = zip(old.get_last_lr(), old_base_rates, scheduler.min_lrs, strict=False)
    for group, (old_rate, old_base, floor) in zip(scheduler.optimizer.param_groups, old_rates, strict=False):
        base, cut = float(group["lr"]), float(old_rate) / old_base if old_base else 1.0
        set_values([group], "lr", [max(base * cut, min(base, floor))])
