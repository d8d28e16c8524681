"""Open objects that release 0.1.0 pickled whole, such as a built loss among a module's saved hyperparameters.

A pickle names each class by its module, and each attribute by its name. These tables map that release's names to
today's. `tests/stored/pickled_objects.pt` holds a sample.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_MODULES = {
    "objectives.loss_base": "losses.base",
    "objectives.class_losses": "losses.classification",
    "objectives.distance_losses": "losses.distance",
    "objectives.structured_losses": "losses.structured",
    "objectives.foreign_losses": "losses.adapters",
    "objectives.losses": "losses.build",
    "objectives.loss_tracker": "losses.tracker",
    "objectives.losses_container": "losses.container",
    "objectives.metric_base": "metrics.base",
    "objectives.mean_metrics": "metrics.means",
    "objectives.confusion": "metrics.confusion",
    "objectives.r2": "metrics.r2",
    "objectives.foreign_metrics": "metrics.adapters",
    "objectives.metrics": "metrics.build",
    "objectives.metric_tracker": "metrics.tracker",
    "objectives.metrics_container": "metrics.container",
    "objectives.outputs": "outputs.structure",
    "objectives.reading": "outputs.format",
    "objectives.sums": "outputs.sums",
    "config.durations": "timing.durations",
    "config.ranks": "distributed",
    "config.specs": "config.specs",
    "optim.schedule": "optim.schedule_setup",
}
_MOVED_ALONE = dict.fromkeys(("BinaryCrossentropy", "BinaryCrossentropyWithLogits", "BinaryFocal"), "losses.binary")
_CLASSES = {"Reading": "OutputFormat", "Foreign": "TorchmetricsAdapter", "Outputs": "OutputStructure"}
_CLASSES |= {"Spec": "ResolvedSpec", "_Term": "Term", "_Entry": "Entry"}
_ATTRIBUTES = {
    "setting": "config_path",
    "reading": "format",
    "strays": "saw_invalid_rows",
    "found": "inferred",
    "takes": "keywords",
}


def register_old_modules() -> None:
    """Make the old modules importable. They hold nothing until a pickle asks them for a name."""
    sys.modules.setdefault("lightning_extras.objectives", ModuleType("lightning_extras.objectives"))
    for old in _MODULES:
        name = f"lightning_extras.{old}"
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = functools.partial(_find, old)


@functools.cache
def _find(old_module: str, old_name: str) -> Any:
    """Return today's function or class. A class comes as a subclass whose instances turn into it as they load."""
    name = _CLASSES.get(old_name, old_name)
    members = vars(importlib.import_module(f"lightning_extras.{_MOVED_ALONE.get(name, _MODULES[old_module])}"))
    if name.startswith("__") or name not in members:
        raise AttributeError(f"module 'lightning_extras.{old_module}' has no attribute {old_name!r}")
    found = members[name]
    if not isinstance(found, type) or issubclass(found, tuple):
        return found

    def set_state(self: Any, state: dict[str, Any]) -> None:
        object.__setattr__(self, "__class__", found)
        state = {_ATTRIBUTES.get(key, key): value for key, value in state.items()}
        if name == "LossTracker":
            _upgrade_loss_tracker(self, state, members["LossSettings"])
        elif name == "MetricTracker":
            _upgrade_metric_tracker(self, state, members["MetricSettings"])
        else:
            getattr(self, "__setstate__", vars(self).update)(state)

    return type(old_name, (found,), {"__setstate__": set_state, "__module__": f"lightning_extras.{old_module}"})


def _upgrade_loss_tracker(tracker: Any, old: dict[str, Any], settings_class: type) -> None:
    """Split an old tracker, which held its settings itself, into settings and sums."""
    keys = ("config", "weights", "output_names", "_weights_setting", "built", "is_empty", "_losses")
    tracker.__init__(settings_class(*(old[key] for key in keys)))
    matched = {} if old["_outputs"] is None else {"form": old["_outputs"].form, "class_dims": {}}
    tracker.load_state_dict({"sums": old["_sums"].pairs, "samples": old["_samples"], **matched})


def _upgrade_metric_tracker(tracker: Any, old: dict[str, Any], settings_class: type) -> None:
    """Split an old tracker, which held its settings itself, into settings and metrics."""
    keys = ("configs", "output_names", "told", "_given", "is_empty")
    tracker.__init__(settings_class(*(old[key] for key in keys)))
    tracker.entries, tracker._used = old["entries"], old["_used"]
    tracker._structure, tracker._is_matched = old["_outputs"], True


def upgrade_module(state: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled module's attributes, with settings in place of the trackers that it used to hold."""
    state = dict(state)
    trackers = state.pop("_lx_trackers", {})
    return state | {f"_lx_{kind}": trackers[kind].settings for kind in trackers.keys() - {"means"}}
