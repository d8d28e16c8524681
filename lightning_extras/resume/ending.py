"""Let a finished run's checkpoint serve both a rerun and a longer run.

The end of a run may change it: `WeightAveraging` puts the average in place of the weights, for example. The file holds
the state after that, and the edits that lead back to the last state that a longer run would have passed through.
"""

import copy
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_extras._compat.callbacks import callbacks_of
from lightning_extras._utils.nests import apply_diff, copy_nest, diff
from lightning_extras._utils.ranks import is_sharded
from lightning_extras.checkpoints import reading
from lightning_extras.checkpoints.nonfinite import WEIGHTS
from lightning_extras.checkpoints.reading import STATE_KEY

_AVERAGE, _RAW = WEIGHTS
_SHARDED = (_AVERAGE, "optimizer_states")


def snapshot(checkpoint: dict[str, Any], *, has_shards: bool) -> dict[str, Any]:
    """Return a copy, on the CPU, of what the end of a run may change in a checkpoint.

    That leaves out the optimizers' moments, which are large, and shards, which a strategy loads by itself.
    """
    copied = {key: _copy(value) for key, value in checkpoint.items() if key not in _SHARDED}
    if not has_shards and _AVERAGE in checkpoint:
        copied[_AVERAGE] = _copy(checkpoint[_AVERAGE])
    if not has_shards and "optimizer_states" in checkpoint:
        copied["optimizer_states"] = [
            {key: value if key == "state" else _copy(value) for key, value in saved.items()}
            for saved in checkpoint["optimizer_states"]
        ]
    return copied


def _copy(nest: Any) -> Any:
    def copy_tensor(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or is_lazy(leaf) or leaf.is_meta or is_sharded(leaf):
            return leaf
        return leaf.detach().to("cpu", copy=True)

    return copy_nest(copy_tensor, nest)


def store_pre_end_diff(final: dict[str, Any], earlier: dict[str, Any], trainer: Trainer) -> None:
    """Add to the `final` checkpoint the edits that turn it into the `earlier` snapshot."""
    earlier = {**{key: final[key] for key in _SHARDED if key in final}, **earlier}
    for callback in callbacks_of(trainer, Checkpoint):  # the files that they have written since then remain
        if callback.state_key in final.get("callbacks", ()):
            earlier["callbacks"][callback.state_key] = final["callbacks"][callback.state_key]
    earlier[reading.STAMP_KEY] = final[reading.STAMP_KEY]
    final_weights = None
    if _RAW in final and _RAW in earlier:  # stock Lightning trains on from these, so the file has the raw ones
        final_weights = list(diff(final[_AVERAGE], final[_RAW]))
        final[_RAW] = earlier[_RAW]
    final[STATE_KEY] |= {"before_end": list(diff(final, earlier)), "final_weights": final_weights}


def before_the_end(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint from which a run trains on."""
    return apply_diff(checkpoint, checkpoint[STATE_KEY]["before_end"])


def after_the_end(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the checkpoint that leaves the module as its run did."""
    edits = checkpoint[STATE_KEY]["final_weights"]
    return checkpoint if edits is None else {**checkpoint, _RAW: apply_diff(checkpoint[_AVERAGE], edits)}


def is_over(trainer: Trainer, checkpoint: dict[str, Any], *, stays_stopped: bool) -> bool:
    """Return whether the Trainer's limits leave nothing to train after a checkpoint from `before_the_end`."""
    step, epochs = checkpoint["global_step"], checkpoint["epoch"]
    if 0 <= trainer.max_steps <= step or (trainer.max_epochs is not None and 0 <= trainer.max_epochs <= epochs):
        return True
    timers = [copy.copy(timer) for timer in callbacks_of(trainer, Timer)]
    for timer in timers:
        timer.load_state_dict(checkpoint.get("callbacks", {}).get(timer.state_key, {}))
    may_stop = epochs >= (trainer.min_epochs or 0) and step >= (trainer.min_steps or 0)
    return may_stop and (stays_stopped or is_out_of_time(timers))


def is_out_of_time(timers: list[Timer]) -> bool:
    """Return whether `max_time` has passed."""
    remaining = [timer.time_remaining() for timer in timers]
    return any(seconds is not None and seconds <= 0 for seconds in remaining)
