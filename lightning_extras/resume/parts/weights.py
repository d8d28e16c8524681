"""What Lightning's weights and optimizer states need beside them: frozen weights, gradients, and types."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras._compat.torch_internals import is_made_of_others
from lightning_extras._utils.arrays import checksum
from lightning_extras._utils.ranks import is_sharded, run_on_rank_zero
from lightning_extras.checkpoints.nonfinite import WEIGHTS, FiniteCheck, NonFinite
from lightning_extras.config.descriptions import tensor_digest
from lightning_extras.config.errors import list_some
from lightning_extras.resume.parts.base import Phase, SavePoint, StatePart
from lightning_extras.resume.run import Run

Digests = dict[str, tuple[str, str]]  # the type and the SHA-256 of each weight that is left out


def _frozen_params(module: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters that are plain tensors, by their keys in the `state_dict`."""
    params = {name: one for name, one in module.state_dict(keep_vars=True).items() if isinstance(one, nn.Parameter)}
    return {name: param for name, param in params.items() if not param.requires_grad and _is_plain(param)}


def _is_plain(param: Tensor) -> bool:
    return param.layout == torch.strided and not is_made_of_others(param) and not nn.parameter.is_lazy(param)


def _is_itself(saved: Tensor, param: Tensor) -> bool:
    """Return whether a checkpoint holds the parameter itself, and not what a hook has put in its place."""
    return saved.device == param.device and saved.is_set_to(param)


class FrozenWeights(StatePart):
    """With `save_frozen=False`, leaves the frozen weights out of checkpoints, and saves their digests instead.

    A weight is saved after all once it is trainable, or has changed in another way, as a momentum teacher's does.
    """

    key = "frozen"
    phase = Phase.FIRST_EPOCH

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._as_built: set[str] | None = None  # the weights that the checkpoint leaves as the program builds them
        self._digests: Digests = {}
        self._checksums: dict[str, bytes] = {}  # of those that are still left out

    def on_checkpoint_read(self, checkpoint: dict[str, Any]) -> None:
        fill_in(checkpoint, self.saved or {}, self.module)
        if not self.run.settings.save_frozen:
            self._as_built = _unchanged_by(checkpoint, self.module)

    def load_state_dict(self, state: Digests) -> None:
        if state:
            run_on_rank_zero(self.trainer.strategy, lambda: verify(state, self.module, self.run.path))

    def on_first_epoch(self) -> None:
        if self.run.settings.save_frozen or not self.trainer.is_global_zero:
            return
        known, only = self.saved or {}, self._as_built
        params = {name: param for name, param in _frozen_params(self.module).items() if only is None or name in only}
        self._digests = {name: known.get(name) or (str(one.dtype), tensor_digest(one)) for name, one in params.items()}
        self._checksums = {name: checksum(param) for name, param in params.items()}

    def state_dict(self, save: SavePoint) -> Digests:
        if not self._checksums:
            return {}
        params = {name: param for name, param in _frozen_params(self.module).items() if name in self._checksums}
        self._checksums = {name: old for name, old in self._checksums.items() if name in params}
        self._checksums = {name: old for name, old in self._checksums.items() if checksum(params[name]) == old}
        for weights in (save.checkpoint[key] for key in WEIGHTS if key in save.checkpoint):
            for name in self._checksums:
                if name in weights and _is_itself(weights[name], params[name]):
                    del weights[name]
        return {name: self._digests[name] for name in self._checksums}


def fill_in(checkpoint: dict[str, Any], digests: Digests, module: nn.Module) -> None:
    """Give a checkpoint the module's own weights for those that it lacks."""
    own = module.state_dict() if digests else {}
    for name in digests.keys() & own.keys():
        # An average is loaded into the module first, and would overwrite the weight that follows it.
        weight = own[name].clone() if name in checkpoint[WEIGHTS[0]] else own[name]
        for key in WEIGHTS:
            if key in checkpoint:
                checkpoint[key].setdefault(name, weight)


def _unchanged_by(checkpoint: dict[str, Any], module: nn.Module) -> set[str]:
    """Return the names of the module's weights that loading this checkpoint leaves as they are."""
    saved = checkpoint.get(WEIGHTS[1], checkpoint[WEIGHTS[0]])
    own = {name: param for name, param in module.named_parameters(remove_duplicate=False) if name in saved}
    return {name for name, param in own.items() if _is_plain(param) and param.to(saved[name]).equal(saved[name])}


def verify(digests: Digests, module: nn.Module, path: str | None) -> None:
    """Raise unless the module has the frozen weights that a checkpoint was saved without."""
    own = module.state_dict() if digests else {}
    wrong = [
        name
        for name, (dtype, saved) in digests.items()
        if name not in own or tensor_digest(own[name].to(getattr(torch, dtype.removeprefix("torch.")))) != saved
    ]
    if wrong:
        raise ValueError(
            f"AutoResume: {path!r} was saved with save_frozen=False, and the module has other frozen weights than its "
            f"run had: {list_some(wrong)}.\nBuild it from the same pretrained weights or seed, in the same precision."
        )


class ExpectedNonFinite(StatePart):
    """The NaN and infinities that weights have held from the start, and that are no sign of divergence."""

    key = "nonfinite"

    def on_first_epoch(self) -> None:
        if self.run.settings.check_finite:
            self.run.finite = FiniteCheck(self.trainer, self.saved or {})

    def state_dict(self, save: SavePoint) -> NonFinite:
        return self.run.finite.expected if self.run.finite else {}


class Gradients(StatePart):
    """The gradients that a later step may add to. Under manual optimization that can be any of them."""

    key = "gradients"

    def state_dict(self, save: SavePoint) -> dict[str, Tensor]:
        is_window_done = self.module.automatic_optimization and save.batch % self.trainer.accumulate_grad_batches == 0
        if is_window_done and not self.run.in_closing_epoch:  # that epoch ends with a step on those that were left
            return {}
        gradients = {name: param.grad for name, param in self.module.named_parameters() if param.grad is not None}
        return {name: grad for name, grad in gradients.items() if not is_sharded(grad)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, param in self.module.named_parameters():
            if name in state:
                param.grad = state[name].to(param)
