"""Notice a changed optimizer config, which loading the optimizer's state would undo in silence, and apply it."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, TypedDict

from lightning.pytorch import Trainer
from torch import nn
from torch.optim import RMSprop

from lightning_extras._compat import loop
from lightning_extras._utils.nests import map_leaves, to_builtins
from lightning_extras.config import descriptions
from lightning_extras.config.descriptions import Changes, describe_all
from lightning_extras.config.specs import arguments_of
from lightning_extras.optim.combined import CombinedOptimizer
from lightning_extras.optim.inspection import children_of
from lightning_extras.optim.to_lightning import drivers_of, schedulers_of
from lightning_extras.resume.offered import offered_settings
from lightning_extras.schedules.curves import CURVES
from lightning_extras.schedules.driver import ScheduleDriver, SchedulerProgress, needs_metric
from lightning_extras.schedules.group_values import stored_key
from lightning_extras.schedules.rates import Schedule
from lightning_extras.schedules.torch_schedulers import options_in, options_of
from lightning_extras.timing.run_length import RunLength, UpdateBudget

# These choose a kernel, often by the device, and don't change what is computed.
_KERNEL_CHOICES = ("fused", "foreach", "capturable", "differentiable")
_SCHEDULES = ("own scheduler", "schedule")
_GROUP_VALUES = ("weight_decay", "momentum", "betas", "eps")


class OptimizerRecord(TypedDict):
    """A run's optimizer settings, by dotted key.

    `settings` has the config of `set_optimizer` if that is the `source`, and `built` describes the objects themselves.
    `tuned` says that `lr_find` may have changed the rates.
    """

    source: Literal["config", "objects"]
    settings: dict[str, Any]
    built: dict[str, Any]
    tuned: bool


def describe_config(module: nn.Module) -> dict[str, Any]:
    """Describe the config that `set_optimizer` was given. The result is empty if it was not called."""
    return dict(_dotted(offered_settings(module, "optimizer")))


def _dotted(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _dotted(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def describe_built(trainer: Trainer) -> dict[str, Any]:
    """Describe the Trainer's optimizers and schedulers, before they have stepped or loaded a state."""
    schedulers = trainer.lr_scheduler_configs
    built: dict[str, Any] = {
        "optimizers": [
            (CombinedOptimizer if isinstance(one, CombinedOptimizer) else type(one)).__name__
            for one in trainer.optimizers
        ],
        "classes": [type(child).__name__ for child in children_of(*trainer.optimizers)],
        "groups": [len(optimizer.param_groups) for optimizer in trainer.optimizers],
        "schedulers": [f"{type(config.scheduler).__name__} per {config.interval}" for config in schedulers],
    }
    group_keys = set(_KERNEL_CHOICES)
    for i, optimizer in enumerate(trainer.optimizers):
        options = {key for child in children_of(optimizer) for key in child.defaults} - set(_KERNEL_CHOICES)
        options |= {"lr", *_GROUP_VALUES}
        group_keys |= options
        for j, group in enumerate(optimizer.param_groups):
            unscheduled = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            for key in [key for key in group if key in options]:
                # A function or a class is described by its type.
                value = map_leaves(lambda leaf: type(leaf) if callable(leaf) else leaf, unscheduled[key])
                built[f"optimizer{i}.group{j}.{key}"] = to_builtins(value)
            for key in group.keys() & {"max_lr", "min_lr"}:  # a torch scheduler may have put its own rates there
                built[f"optimizer{i}.group{j}.{key}"] = to_builtins(group[key])
    for i, (_, scheduler) in enumerate(schedulers_of(trainer)):
        if not isinstance(scheduler, Schedule):
            built |= describe_all({f"scheduler{i}": options_of(scheduler)})
        elif scheduler.setup.spec.name not in CURVES:  # a curve's options are plain, and all in the config
            built |= describe_all({f"schedule{i}": arguments_of(scheduler.setup.spec)})
    for label, given in offered_settings(trainer.lightning_module, "optimizer_arguments").items():
        arguments = {key: value for key, value in given.items() if key not in group_keys or callable(value)}
        built |= describe_all({label or "optimizer": arguments})
    return built


def differences(saved: OptimizerRecord, now: OptimizerRecord) -> Changes:
    """Return what differs between two records. Rates don't count if either run was tuned."""
    # Another release of torch may give an optimizer other keys, but a key that a config gains or loses is a change.
    changes = descriptions.differences(saved["built"], now["built"], shared_keys_only=True)
    if saved["source"] == now["source"] == "config":
        changes = descriptions.differences(saved["settings"], now["settings"]) | changes
    if saved["tuned"] or now["tuned"]:
        of_rates = [key for key in changes if f".{key}".endswith((".lr", "_lr"))]
        of_rates += [
            key for key, (old, _) in changes.items() if kind_of(key) == "own scheduler" and type(old) is not int
        ]
        return {key: pair for key, pair in changes.items() if key not in of_rates}
    return changes


def kind_of(key: str) -> Literal["own scheduler", "schedule", "curve", "rate", "value"]:
    """Return what a key of an `OptimizerRecord` is a setting of.

    >>> [kind_of(key) for key in ("scheduler0.gamma", "head.scheduler.warmup", "schedules.beta1.end", "lr", "eps")]
    ['own scheduler', 'schedule', 'curve', 'rate', 'value']
    """
    *owners, name = key.split(".")
    numbered = owners[0].rstrip("0123456789") if owners and owners[0][-1:].isdigit() else None
    if numbered == "scheduler":
        return "own scheduler"
    if key == "schedulers" or numbered == "schedule" or "scheduler" in owners:
        return "schedule"
    if owners[-2:-1] == ["schedules"]:
        return "curve"
    return "rate" if name in ("lr", "max_lr", "min_lr", "lr_scale", "layer_decay") else "value"


def show(changes: Changes, now: OptimizerRecord, saved: OptimizerRecord) -> str:
    """Return the changes as text, in the config's words where it has them."""
    in_config = {key: pair for key, pair in changes.items() if key in now["settings"] or key in saved["settings"]}
    others = {key: pair for key, pair in changes.items() if key != "classes" or "optimizers" not in changes}
    return descriptions.show(in_config or others)


def infer(checkpoint: dict[str, Any], trainer: Trainer, now: OptimizerRecord) -> OptimizerRecord:
    """Return a record for a checkpoint that has none, from its states. What those don't tell counts as unchanged."""
    found: dict[str, Any] = {}
    states = [state for state in checkpoint.get("lr_schedulers", []) if state]
    for i, state in enumerate(checkpoint.get("optimizer_states", [])):
        for j, group in enumerate(state.get("param_groups", [])):
            is_cycled = "max_momentum" in group or "lx_position" in group
            values = {key: group[key] for key in _GROUP_VALUES if key in group and not is_cycled}
            if "max_lr" not in group and "lx_decay" not in group and ("initial_lr" in group or not states):
                values["lr"] = group.get("initial_lr", group.get("lr"))
            found |= {f"optimizer{i}.group{j}.{key}": to_builtins(value) for key, value in values.items()}
    for i, ((_, scheduler), state) in enumerate(zip(schedulers_of(trainer), states, strict=False)):
        names = inspect.signature(type(scheduler)).parameters.keys() & state.keys()
        found |= describe_all({f"scheduler{i}": options_in({name: state[name] for name in names})})
    return {**now, "built": {key: found.get(key, value) for key, value in now["built"].items()}}


class Reconfiguration:
    """Applies a changed config to a resumed run: new group values and schedules, with the moments as they are."""

    def __init__(self, trainer: Trainer) -> None:
        """Remember the optimizers as the program has built them."""
        self._trainer = trainer
        paths = {
            id(group): f"optimizer{i}.group{j}"
            for i, optimizer in enumerate(trainer.optimizers)
            for j, group in enumerate(optimizer.param_groups)
        }
        # The keys of each driver's groups in the `built` part of an `OptimizerRecord`.
        self._paths = {one: [paths[id(group)] for group in one.optimizer.param_groups] for one in drivers_of(trainer)}
        for driver in self._paths:
            driver.note_settings()
        self._changes: Changes = {}
        self._old: dict[str, Any] = {}
        self._pace: tuple[Any, ...] | None = None
        self._states: list[dict[str, Any] | None] | None = None  # one for each scheduler, if the rates change

    def prepare(
        self, changes: Changes, old: dict[str, Any], checkpoint: dict[str, Any], *, owns_rates: bool
    ) -> Changes:
        """Return the changes that can't be applied. `old` describes the saved run's optimizers as they were built.

        Without `owns_rates`, the rates are those of `lr_find` or of a callback, and no config says what they should be.
        """
        self._changes, self._old = changes, old
        refused = {key: pair for key, pair in changes.items() if not self._can_apply(key, pair[0])}
        if of_rates := {key: pair for key, pair in changes.items() if kind_of(key) not in ("curve", "value")}:
            self._states = self._match_states([state for state in checkpoint["lr_schedulers"] if state])
            if self._states is None or not owns_rates:
                return refused | of_rates
            checkpoint["lr_schedulers"] = []  # so that Lightning loads none
        return refused

    def _can_apply(self, key: str, old: Any) -> bool:
        kind, name = kind_of(key), key.rpartition(".")[2]
        if kind in _SCHEDULES:
            is_manual = not self._trainer.lightning_module.automatic_optimization
            # A plateau's best value means nothing for another metric, and under manual steps only their count is known.
            return name not in ("mode", "monitor", *(["interval"] if is_manual else [])) or old is None
        if kind == "curve" or name in ("clip_norm", "clip_value", "lr_scale", "layer_decay"):
            return True  # the first two aren't in the saved state, and the others show in the groups' rates
        if name == "momentum" and not old and any(isinstance(one.optimizer, RMSprop) for one in self._paths):
            return False  # it has no buffer for that
        return any(name in built for driver in self._paths for built in driver.built)

    def _match_states(self, saved: list[dict[str, Any]]) -> list[dict[str, Any] | None] | None:
        """Return the saved state, or None, for each scheduler. Return None if one lacks a state that it needs."""
        schedulers = [scheduler for _, scheduler in schedulers_of(self._trainer)]
        kinds = [(isinstance(one, Schedule), needs_metric(one)) for one in schedulers]
        if [_kind_of_state(state) for state in saved] == kinds:
            return list(saved)
        if schedulers and not self._trainer.lightning_module.automatic_optimization:
            return None
        plateaus = [state for state in saved if _kind_of_state(state)[1]]
        needed = [(isinstance(one, Schedule), True) for one in schedulers if needs_metric(one)]
        if needed and needed != [_kind_of_state(state) for state in plateaus]:
            return None
        return [plateaus.pop(0) if needs_metric(one) else None for one in schedulers]

    def apply(self, pace: tuple[Any, ...] | None) -> None:
        """Set the new values. It comes after the loading of the optimizers' states, and before schedules start.

        `pace` is that of the saved run's epochs, if it is known.
        """
        self._pace = pace
        for driver, paths in self._paths.items():
            changed = {}
            for key in self._changes:
                if kind_of(key) == "curve":  # which may have gone
                    changed[stored_key(key.split(".")[-2])] = [True] * len(paths)
                elif kind_of(key) == "value":
                    changed.setdefault(name := key.rpartition(".")[2], self._have_changed(paths, name))
            progress = None if self._states is None else self._progress(driver, self._states)
            has_new_schedule = any(kind_of(key) in _SCHEDULES for key in self._changes)
            if not (progress or has_new_schedule or any(self._have_changed(paths, "lr"))):
                progress = None
            driver.reconfigure(changed, progress, [self._old.get(f"{path}.lr") for path in paths])

    def _have_changed(self, paths: list[str], name: str) -> list[bool]:
        """Return whether each group's value is new. One that the old record lacks counts as new."""
        return [f"{path}.{name}" in self._changes or f"{path}.{name}" not in self._old for path in paths]

    def _progress(self, driver: ScheduleDriver, states: list[dict[str, Any] | None]) -> list[SchedulerProgress]:
        trainer, found = self._trainer, []
        for (config, scheduler), saved in zip(schedulers_of(trainer), states, strict=True):
            if scheduler.optimizer is not driver.optimizer:
                continue
            updates, epochs = trainer.global_step, loop.epochs_trained(trainer)
            if not trainer.lightning_module.automatic_optimization:  # the module has stepped it, by rules of its own
                assert saved is not None
                position = saved.get("position", saved)
                updates, epochs = position.get("updates", position["last_epoch"]), position["last_epoch"]
            steps = (epochs if config.interval == "epoch" else updates) // config.frequency
            if config.interval == "step" and saved and "last_epoch" in saved and "schedulers" not in self._changes:
                steps = self._follow_epochs(saved["last_epoch"] * config.frequency) // config.frequency
            found.append(SchedulerProgress(scheduler, updates, epochs, steps, saved))
        return found

    def _follow_epochs(self, updates: int) -> int:
        """Return how far the user's own scheduler is, whose length may have changed with the steps of an epoch."""
        old, by_steps, by_epochs = UpdateBudget(RunLength.of(self._trainer)).resumed(self._pace, updates)
        has_new_length = any(
            kind_of(key) == "own scheduler" and type(new) is int for key, (_, new) in self._changes.items()
        )
        return by_epochs.moved(updates, old) if has_new_length and old.updates != by_steps.updates else updates


def _kind_of_state(state: dict[str, Any]) -> tuple[bool, bool]:
    """Return whether a scheduler's state is a `Schedule`'s, and whether it is a plateau's."""
    if "lx_format" in state:
        return True, "num_bad_epochs" in (state["position"] or {}).get("inner", {})
    return False, "num_bad_epochs" in state
