"""Open objects that were pickled whole, such as a built loss among a module's saved hyperparameters.

A pickle names each class by its module, and each attribute by its name. A `Pickled` class goes through `new_object`
instead, so it can move freely. Releases 0.1.0 and 0.2.0 named the modules, and the tables below lead from their names
to today's. `tests/stored/` holds samples.
"""

import copy
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, SupportsIndex

# Today's module for each one that has moved or lost a name. A `Pickled` class is found wherever it is.
_MODULES = {
    # Release 0.1.0
    "config.durations": "timing.durations",
    "config.ranks": "_utils.ranks",
    "config.specs": "config.specs",
    "objectives.class_losses": "losses.classification",
    "objectives.confusion": "metrics.confusion",
    "objectives.distance_losses": "losses.distance",
    "objectives.foreign_losses": "losses.function",
    "objectives.foreign_metrics": "metrics.torchmetrics.adapter",
    "objectives.loss_base": "losses.base",
    "objectives.loss_tracker": "losses.plan",
    "objectives.losses": "losses.build",
    "objectives.losses_container": "losses.container",
    "objectives.mean_metrics": "metrics.means",
    "objectives.metric_base": "metrics.base",
    "objectives.metric_tracker": "metrics.tracker",
    "objectives.metrics": "metrics.build",
    "objectives.metrics_container": "metrics.container",
    "objectives.outputs": "outputs.structure",
    "objectives.r2": "metrics.torchmetrics.subclasses",
    "objectives.reading": "outputs.format",
    "objectives.structured_losses": "losses.structured",
    "objectives.sums": "outputs.sums",
    "optim.schedule": "schedules.setups",
    # Release 0.2.0
    "distributed": "_utils.ranks",
    "losses.adapters": "losses.function",
    "losses.settings": "losses.plan",
    "losses.sums": "losses.epoch",
    "metrics.adapters": "metrics.torchmetrics.adapter",
    **dict.fromkeys(("metrics.counts", "metrics.images", "metrics.r2"), "metrics.torchmetrics.subclasses"),
    "metrics.held": "metrics.tracker",
    "metrics.perplexity": "metrics.means",
    "monitoring.norms": "monitoring.gradients",
    "optim.clipping": "optim.steps",
    "optim.curves": "schedules.curves",
    "optim.phases": "optim.combined",
    "optim.schedule_setup": "schedules.setups",
    "optim.value_schedules": "schedules.values",
}
_NAMES = {"Reading": "OutputFormat", "Foreign": "TorchmetricsAdapter", "Outputs": "OutputStructure"}
_NAMES |= {"Spec": "ResolvedSpec", "_Term": "Term", "_Entry": "Entry"}
_ATTRIBUTES = {"setting": "config_path", "reading": "format"}
_ATTRIBUTES |= {"found": "inferred", "takes": "keywords", "_may_warn": "_may_need_shape"}
# The attributes that a class has gained, with the values that keep an old object as it was.
_ADDED: dict[str, dict[str, Any]] = {
    "AutoResume": {
        **dict.fromkeys(("keep_every", "_keep_every")),
        **dict.fromkeys(("save_frozen", "check_finite"), True),
        "on_change": "raise",
    },
    "CategoricalCrossentropy": {"z_loss": 0.0},
    "CTC": {"zero_infinity": False, "blank": 0},
    "Function": {"own_ignore_index": None, "_may_need_shape": True},
    "KLDivergence": {"teacher_logits": False, "temperature": 1.0},
    "Loss": {"_copies": {}},
    "LossTracker": {"_extra_names": set(), "_output_keys": set()},
    "ScheduleSetup": {"length_option": "total_steps", "on_validation": False},
    "Tversky": {"smooth": 0.0, "include_background": True, "weight": None},
}
EMPTY_LOSS_SUMS: dict[str, Any] = {"factors": {}, "earlier": {}, "earlier_samples": {}}

_classes: dict[str, type] = {}


class Pickled:
    """A base for classes that users may pickle. A class's name is stored, so renaming one needs an entry above."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("lightning_extras."):
            _classes[cls.__name__] = cls

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced, name = super().__reduce_ex__(2), type(self).__name__
        return (new_object, (name,), *reduced[2:]) if _classes.get(name) is type(self) else reduced

    def __setstate__(self, state: dict[str, Any]) -> None:
        name = type(self).__name__
        if _classes.get(name) is type(self):
            state = {_ATTRIBUTES.get(key, key): value for key, value in state.items()}
        for base in type(self).__mro__:
            added = _ADDED.get(base.__name__, {}) if _classes.get(base.__name__) is base else {}
            present = state.keys() | state.get("_buffers", {}).keys()
            state = state | {key: copy.copy(value) for key, value in added.items() if key not in present}
        if name in _UPGRADES:
            state = _UPGRADES[name](state)
        getattr(super(), "__setstate__", vars(self).update)(state)


def new_object(name: str) -> Any:
    """Return an empty instance of a `Pickled` class. Pickles name this function, so it must stay here."""
    return object.__new__(_classes[_NAMES.get(name, name)])


def register_old_modules() -> None:
    """Make the old modules importable. They hold nothing until a pickle asks them for a name."""
    sys.modules.setdefault("lightning_extras.objectives", ModuleType("lightning_extras.objectives"))
    for old, new in _MODULES.items():
        name = f"lightning_extras.{old}"
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = functools.partial(_find, new)


def _find(module: str, old_name: str) -> Any:
    name = _NAMES.get(old_name, old_name)
    members = vars(sys.modules[f"lightning_extras.{module}"]) | _classes
    if name.startswith("__") or name not in members:
        raise AttributeError(f"lightning_extras has no {old_name!r} in this module")
    return members[name]


def upgrade_module(state: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled module's attributes, with settings in place of the trackers that release 0.1.0 kept in it."""
    state = dict(state)
    trackers = state.pop("_lx_trackers", {})
    return state | {f"_lx_{kind}": trackers[kind].settings for kind in trackers.keys() - {"means"}}


def _loss_tracker(old: dict[str, Any]) -> dict[str, Any]:
    """Neither release had a plan. In 0.1.0, the tracker held its settings and its sums itself."""
    if "_plan" in old:
        return old
    if "settings" in old:
        settings, structure, sums = old["settings"], old["_structure"], old["sums"].state_dict()
    else:
        keys = ("config", "weights", "output_names", "_weights_setting", "built", "is_empty")
        settings, structure = _classes["LossSettings"](*(old[key] for key in keys)), old["_outputs"]
        sums = EMPTY_LOSS_SUMS | {"sums": old["_sums"].pairs, "samples": old["_samples"]}
    if structure is not None:
        sums |= {"form": structure.form, "class_dims": {one.name: one.loss.format.class_dim for one in old["_terms"]}}
    tracker = _classes["LossTracker"](settings)
    tracker.load_state_dict(sums)
    return dict(vars(tracker))


def _metric_tracker(old: dict[str, Any]) -> dict[str, Any]:
    """In release 0.1.0, the tracker held its settings itself."""
    if "settings" in old:
        return old
    settings = _classes["MetricSettings"](
        *(old[key] for key in ("configs", "output_names", "told", "_given", "is_empty"))
    )
    matched = {"entries": old["entries"], "_used": old["_used"], "_structure": old["_outputs"], "_is_matched": True}
    return dict(vars(_classes["MetricTracker"](settings))) | matched


def _optimizer_setup(old: dict[str, Any]) -> dict[str, Any]:
    """In release 0.1.0, patterns alone chose the parameters."""
    if "params" in old:
        selection, group = _classes["Selection"], _find("optim.setups", "GroupSetup")
        old["selection"] = selection(old.pop("params"))
        old["groups"] = {label: group(selection(one[0]), one[1]) for label, one in old["groups"].items()}
    return old


_UPGRADES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    "LossSettings": lambda old: {key: value for key, value in old.items() if key != "_losses"},
    "LossTracker": _loss_tracker,
    "Means": lambda old: {"_pairs": old.pop("pairs", {}), "_numbers": {}} | old,
    "MetricTracker": _metric_tracker,
    "OptimizerSetup": _optimizer_setup,
    "ScheduleSetup": lambda old: old if old.pop("sized", True) else old | {"length_option": None},
}
