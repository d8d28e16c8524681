"""Save, restore and seed the global random generators of Python, NumPy and torch."""

import hashlib
import random
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from lightning_extras._utils.nests import map_leaves, to_builtins


def derive_seed(*key: object) -> int:
    """Return a 128-bit seed that depends on nothing but the numbers and words in `key`.

    >>> derive_seed(7, "order", 0) == derive_seed(7, "order", 0) != derive_seed(7, "order", 1)
    True
    """
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest(), "little")


def seed_all(seed: int) -> None:
    """Seed the three CPU generators. Each gets other bits of a derived seed, since they share one algorithm."""
    random.seed(seed >> 64)
    np.random.seed((seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # `torch.manual_seed` would also seed every GPU


class IsolatedRNG:
    """A reusable context in which the CPU generators may be seeded and drawn from, and after which they are as before.

    It is entered for every batch. So it swaps NumPy's generator, which is a hundred times as fast as copying its state.
    """

    def __init__(self) -> None:
        self._numpy = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._outer = random.getstate(), get_bit_generator(), torch.default_generator.get_state()
        set_bit_generator(self._numpy)

    def __exit__(self, *_: object) -> None:
        python, numpy, cpu = self._outer
        random.setstate(python)
        set_bit_generator(numpy)
        torch.default_generator.set_state(cpu)


def capture(device: torch.device, *, torch_only: bool = False) -> dict[str, Any]:
    """Return the state of the CPU generators and of `device`'s, as tensors and builtins. `torch_only` is far faster."""
    state: dict[str, Any] = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    if not torch_only:
        version, words, gauss = random.getstate()
        state["python"] = (version, torch.tensor(words, device="cpu"), gauss)
        state["numpy"] = map_leaves(_storable, np.random.get_state(legacy=False))
    return state


def _storable(leaf: Any) -> Any:
    """Return the default generator's 624 words as one tensor, which is copied and loaded far faster than a list."""
    is_words = isinstance(leaf, np.ndarray) and leaf.dtype == np.uint32
    return torch.from_numpy(leaf.astype(np.int64)) if is_words else to_builtins(leaf)


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Put back what `capture` returned."""
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(to_builtins(state["numpy"]))
