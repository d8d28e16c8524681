"""Show `AutoResume` what `set_loss` and `set_metrics` were last given, so that a hook's call survives a resume."""

from typing import Any

from lightning_extras._utils.nests import map_leaves
from lightning_extras.resume.attributes.slots import Copy, Slots
from lightning_extras.scoring.settings import STAGES, losses_of, metrics_of, normalization_of


class Objectives:
    """A module's arguments of each of those methods for each stage, as slots. Setting one calls the method."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def slots(self) -> Slots:
        """Return the arguments, with items such as `("set_loss val",)`."""
        module, calls = self._module, {}
        for stage in STAGES:
            losses, metrics = losses_of(module, stage), metrics_of(module, stage)
            calls[f"set_loss {stage}"] = {
                "config": losses.config,
                "weights": losses.weights,
                "output_names": losses.output_names,
                "normalize": normalization_of(module) if stage == "train" else "update",
            }
            calls[f"set_metrics {stage}"] = {
                "config": metrics.configs["metrics"],
                "weighted": metrics.configs["weighted_metrics"],
                "output_names": metrics.output_names,
                "class_names": metrics.class_names,
                "on_step": metrics.on_step and stage == "train",
                **metrics.format_options,
            }
        return {(name,): Copy(map_leaves(lambda leaf: leaf, arguments)) for name, arguments in calls.items()}

    def __setitem__(self, name: str, arguments: dict[str, Any]) -> None:
        method, stage = name.split()
        if method in ("set_loss", "set_metrics"):
            getattr(self._module, method)(**arguments, stages=stage)
