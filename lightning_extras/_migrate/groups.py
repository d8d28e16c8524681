"""Keep the parameter groups of a run that began under format 1 or 2, since its moments and rates are stored by group.

Those releases decayed only the longest run of blocks, placed all else by the order of its registration, and spared no
norm of a higher rank and no marked parameter under `no_decay: auto`.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_extras._utils.messages import warn_on_rank_zero
from lightning_extras.checkpoints.reading import GROUPS_KEY
from lightning_extras.config.patterns import Names, parameter_names
from lightning_extras.optim.groups import assign_parameters, plan_groups
from lightning_extras.optim.layer_decay import LayerDecay, Run, best_runs, runs_in
from lightning_extras.optim.selection import listed_by_modules, says_auto
from lightning_extras.optim.setups import OptimizerSetup

EARLIER = 2


def format_of_groups(checkpoint: Mapping[str, Any]) -> int:
    """Return the format by whose rules the checkpoint's optimizers were grouped."""
    return int(checkpoint.get(GROUPS_KEY, EARLIER))


class _ByRegistration(LayerDecay):
    def find_layers(self, model: nn.Module, trained: set[Tensor], config_path: str) -> list[nn.Module]:
        def rank(run: Run) -> tuple[bool, bool, int]:
            return len(run.blocks) > 1 and run.has_inner_layers, run.is_among(trained), len(run.blocks)

        if len(outermost := best_runs(runs_in(model), rank)[1]) != 1:
            raise ValueError(f"{config_path}: has no longest run of blocks.")
        return outermost[0].blocks

    def sides(self, model: nn.Module, layers: list[nn.Module]) -> dict[Tensor, bool]:
        return {}


def earlier_setups(setups: dict[str, OptimizerSetup], model: nn.Module) -> dict[str, OptimizerSetup] | None:
    """Return setups that give the earlier groups, or None if today's setups do."""
    names, changed = parameter_names(model), {}
    for label, params in assign_parameters(setups, names).items():
        setup = setups[label]
        earlier = _earlier(setup, {param: names[param] for param in params}, model)
        if earlier is not setup and _plan(earlier, params, model) not in (None, _plan(setup, params, model)):
            changed[label] = earlier
            warn_on_rank_zero(
                f"{setup.spec.config_path}: this run keeps the groups that it began with under an earlier release. "
                "A new run gets others from `layer_decay` or `no_decay: auto`, which optimizer_plan() shows."
            )
    return (setups | changed) if changed else None


def _earlier(setup: OptimizerSetup, own: Names, model: nn.Module) -> OptimizerSetup:
    if setup.layer_decay:
        setup = replace(setup, layer_decay=_ByRegistration(setup.layer_decay.factor, setup.layer_decay.layers))
    if isinstance(setup.no_decay, list) and says_auto(setup.no_decay, own):
        spared = listed_by_modules(model)
        listed = [aliases[0] for param, aliases in own.items() if param in spared]
        setup = replace(setup, no_decay=[True, *listed, *(item for item in setup.no_decay if item != "auto")])
    return setup


def _plan(setup: OptimizerSetup, params: list[nn.Parameter], model: nn.Module) -> list[Any] | None:
    with contextlib.suppress(ValueError):  # its release would have asked for `layers`
        groups = plan_groups("", setup, params, parameter_names(model), model)
        return [(group.name, group.settings, list(map(id, group.params))) for group in groups]
    return None
