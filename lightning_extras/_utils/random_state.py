"""Save, restore and seed the random generators of Python, NumPy and torch: the global ones, and the user's own."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from lightning_extras._utils.arrays import pack, unpack

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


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
        state["numpy"] = pack(np.random.get_state(legacy=False))
    return state


def restore(state: dict[str, Any], device: torch.device) -> None:
    """Put back what `capture` returned."""
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(words.tolist()), gauss))
        np.random.set_state(unpack(state["numpy"]))


@contextlib.contextmanager
def preserved(device: torch.device, *, torch_only: bool = False) -> Iterator[None]:
    """After this block, even if it raises, leave the generators that `capture` covers as they were before it."""
    before = capture(device, torch_only=torch_only)
    try:
        yield
    finally:
        restore(before, device)


def generator_state(generator: Any) -> dict[str, Any]:
    """Return the kind and the state of one of the `GENERATORS`, as tensors and builtins."""
    if isinstance(generator, torch.Generator):
        return {"kind": "torch", "state": generator.get_state(), "is_cpu": generator.device.type == "cpu"}
    if isinstance(generator, random.Random):
        return {"kind": "python", "state": generator.getstate()}
    if isinstance(generator, np.random.RandomState):
        return {"kind": "RandomState", "state": pack(generator.get_state(legacy=False))}
    return {"kind": "numpy", "state": pack(generator.bit_generator.state)}


def set_generator_state(generator: Any, saved: dict[str, Any]) -> None:
    """Put back what `generator_state` returned."""
    if isinstance(generator, torch.Generator):
        generator.set_state(saved["state"].cpu())
    elif isinstance(generator, random.Random):
        generator.setstate(saved["state"])
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(unpack(saved["state"]))
    else:
        generator.bit_generator.state = unpack(saved["state"])


def new_generator(saved: dict[str, Any], device: torch.device) -> Any:
    """Return a generator with that state. One of torch's that was not on the CPU goes on `device`.

    >>> new_generator(generator_state(random.Random(1)), torch.device("cpu")).random() == random.Random(1).random()
    True
    """
    generator: Any
    if saved["kind"] == "torch":
        generator = torch.Generator("cpu" if saved["is_cpu"] else device)
    elif saved["kind"] == "python":
        generator = random.Random()
    else:
        bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}[
            saved["state"]["bit_generator"]
        ]
        generator = (np.random.Generator if saved["kind"] == "numpy" else np.random.RandomState)(bits())
    set_generator_state(generator, saved)
    return generator


def seed_generator(generator: Any, seed: int) -> None:
    """Give one of the `GENERATORS` the state of this seed."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed % 2**63)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def draw_seed(generator: Any) -> float:
    """Return a number from one of the `GENERATORS`."""
    if isinstance(generator, torch.Generator):
        return int(torch.randint(2**62, (), generator=generator, device=generator.device))
    return float(generator.random())
