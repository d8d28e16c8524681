"""Notice a hyperparameter that was assigned after `set_optimizer` had been given its value."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from lightning_extras._utils.nests import to_builtins
from lightning_extras.config.errors import shown
from lightning_extras.optim.setups import OptimizerSetup

_RATES = ("lr", "learning_rate")  # where Lightning's finder puts its suggestion


def watched_values(module: Any, setups: Mapping[str, OptimizerSetup], hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters and attributes that are named like a setting of the optimizers, by their names."""
    names = {*_RATES, "optimizer", "scheduler"}
    for setup in setups.values():
        names |= {*setup.spec.options, *(setup.schedule.summary().keys() & {"warmup"} if setup.schedule else ())}
    values = {f"hparams.{name}": hparams[name] for name in sorted(names) if name in hparams}
    values |= {name: vars(module)[name] for name in _RATES if isinstance(vars(module).get(name), Real)}
    return dict(to_builtins(values))


def rate_factor(old: Mapping[str, Any], new: Mapping[str, Any], rates: set[Any]) -> float:
    """Return the factor that takes the optimizers from their `rates` to a newly assigned one. Other changes raise."""
    changed = {name: new[name] for name in new if name in old and new[name] != old[name]}
    factors = set()
    for name, value in changed.items():
        is_rate = name.removeprefix("hparams.") in _RATES and isinstance(value, Real) and len(rates) == 1
        if is_rate and old[name] and (rate := next(iter(rates))) and abs(rate / old[name] - 1) < 1e-9:
            factors.add(value / old[name])
        if not is_rate or len(factors) != 1:
            raise ValueError(
                f"{name}: was {shown(old[name])} when the optimizers were chosen, and is now {shown(value)}, which "
                "would not reach them. Call set_optimizer again, or build the module with that value."
            )
    return factors.pop() if factors else 1.0
