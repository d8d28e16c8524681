"""What `set_loss` or a `LossesContainer` was given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lightning_extras._migrate.pickles import Pickled
from lightning_extras.config.other_tools import explaining_spellings
from lightning_extras.config.specs import plain, read_config, read_spec
from lightning_extras.config.values import number
from lightning_extras.losses.base import Loss
from lightning_extras.losses.build import make_loss
from lightning_extras.losses.function import Function
from lightning_extras.outputs.structure import check_names, map_specs, specs_in


@dataclass(frozen=True)
class LossSettings(Pickled):
    """The checked losses and weights. They hold no running sums, so all stages share them."""

    config: Any = None
    weights: Any = None
    output_names: list[str] | None = None
    weights_path: str = "weights"  # the argument's name in error messages
    built: Any = None  # `config` with a `Loss` in place of each spec
    is_empty: bool = True

    @classmethod
    def read(cls, losses: Any, weights: Any, output_names: Sequence[str] | None, weights_path: str) -> LossSettings:
        """Check the user's arguments and build the losses."""
        config, weights = read_config("loss", losses, "loss"), plain(weights, weights_path)
        with explaining_spellings("loss", config, "loss"):
            built = map_specs(config, "loss", _build)
        map_specs(weights, weights_path, number)
        return cls(config, weights, check_names(output_names), weights_path, built, not specs_in(built, "loss"))


def _build(spec: Any, config_path: str) -> Loss:
    with torch.inference_mode(False):  # its class weights must be usable in a later fit
        loss = make_loss(read_spec("loss", spec, config_path))
    if isinstance(loss, Function) and loss.format.ignore_index is None:
        loss.format.ignore_index = loss.own_ignore_index  # for the output's metrics
    if any(term.reduction == "none" for _, _, term in loss.terms()):
        raise ValueError(f"{config_path}: its reduction is 'none', but training needs one number. Use 'mean' or 'sum'.")
    return loss
