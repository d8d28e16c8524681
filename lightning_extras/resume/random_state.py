"""The global random generators of Python, NumPy and torch: saved, restored, seeded and lent."""

from __future__ import annotations

import hashlib
import random
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator


def derive(*key: object) -> int:
    """Return a 128-bit seed that depends on nothing but the numbers and words in `key`.

    >>> derive(7, "order", 0) == derive(7, "order", 0) != derive(7, "order", 1)
    True
    """
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest(), "little")


def seed_all(seed: int) -> None:
    """Seed the three CPU generators from different bits of a derived seed, since they share one algorithm."""
    random.seed(seed >> 64)
    np.random.seed((seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)  # `torch.manual_seed` would also seed every GPU


class IsolatedRNG:
    """A reusable context in which the CPU generators may be seeded and drawn from, and after which they are as before.

    It is entered for every batch. Copying NumPy's state takes a hundred times as long as swapping its generator.
    """

    def __init__(self) -> None:
        self._stand_in = np.random.MT19937(0)

    def __enter__(self) -> None:
        self._owners = random.getstate(), get_bit_generator(), torch.default_generator.get_state()
        set_bit_generator(self._stand_in)

    def __exit__(self, *_: object) -> None:
        python, numpy, cpu = self._owners
        random.setstate(python)
        set_bit_generator(numpy)
        torch.default_generator.set_state(cpu)


def capture(device: torch.device) -> dict[str, Any]:
    """Return the state of the CPU generators and of `device`'s, as tensors and builtins."""
    version, words, gauss = random.getstate()
    state = {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": _with_lists(np.random.get_state(legacy=False)),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Put back what `capture` returned."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
