"""Leave frozen weights out of a checkpoint, and take them from the module when it is loaded."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_extras.config.descriptions import digest
from lightning_extras.config.errors import list_some

Digests = dict[str, tuple[str, str]]  # the type and the SHA-256 of each weight that is left out

# Where a checkpoint has the module's weights. The second is `WeightAveraging`'s, whose `state_dict` is the average.
WEIGHTS = ("state_dict", "current_model_state")


def _frozen_params(module: nn.Module) -> dict[str, Tensor]:
    """Return the frozen parameters that are plain tensors, by their keys in the `state_dict`."""
    params = {name: one for name, one in module.state_dict(keep_vars=True).items() if isinstance(one, nn.Parameter)}
    return {name: param for name, param in params.items() if not param.requires_grad and _is_plain(param)}


def _is_plain(param: Tensor) -> bool:
    is_made_of_others = hasattr(param, "__tensor_flatten__")  # as torchao's quantized weights are
    return param.layout == torch.strided and not is_made_of_others and not nn.parameter.is_lazy(param)


def _is_itself(saved: Tensor, param: Tensor) -> bool:
    """Return whether a checkpoint holds the parameter itself, and not what a hook has put in its place."""
    return saved.device == param.device and saved.is_set_to(param)


def _checksums(params: list[Tensor]) -> list[int]:
    """Return the sum of each tensor's bits. That shows a change at the speed of one read, on the tensor's device."""
    sums = []
    for param in params:
        data = param.detach().contiguous().reshape(-1).view(torch.uint8)
        is_aligned = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
        sums.append((data.view(torch.int64) if is_aligned else data).sum())
    return [int(one) for one in sums]


class FrozenWeights:
    """The frozen weights that are still as the program builds them.

    A weight is saved after all once it is trainable, or has changed in another way, as a momentum teacher's does.
    """

    def __init__(self, module: nn.Module, known: Digests, only: set[str] | None) -> None:
        """`known` has digests that are verified already. `only` narrows the choice to those names."""
        self._module = module
        params = {name: param for name, param in _frozen_params(module).items() if only is None or name in only}
        self._digests = {name: known.get(name) or (str(param.dtype), digest(param)) for name, param in params.items()}
        self._checksums = dict(zip(params, _checksums(list(params.values())), strict=True))

    def leave_out(self, checkpoint: dict[str, Any]) -> Digests:
        """Remove those weights from a checkpoint, and return their digests."""
        params = {name: param for name, param in _frozen_params(self._module).items() if name in self._checksums}
        now = zip(params, _checksums(list(params.values())), strict=True)
        self._checksums = {name: checksum for name, checksum in now if checksum == self._checksums[name]}
        for weights in (checkpoint[key] for key in WEIGHTS if key in checkpoint):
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


def unchanged_by(checkpoint: dict[str, Any], module: nn.Module) -> set[str]:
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
        if name not in own or digest(own[name].to(getattr(torch, dtype.removeprefix("torch.")))) != saved
    ]
    if wrong:
        raise ValueError(
            f"AutoResume: {path!r} was saved with save_frozen=False, and the module has other frozen weights than its "
            f"run had: {list_some(wrong)}.\nBuild it from the same pretrained weights or seed, in the same precision."
        )
