"""Read the state of NumPy's global generator at each step. Its own `get_state` takes as long as 50 small operators."""

import ctypes
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator

_BYTES = 4 * 624 + 4  # of the C struct of an `MT19937`: its key and its position


class NumpyState:
    """Gives what `np.random.get_state(legacy=False)` does, and asks for that only if the generator has moved."""

    def __init__(self) -> None:
        self._memory: bytes | None = None
        self._state: Any = None

    def __call__(self) -> Any:
        bits = get_bit_generator()
        memory = ctypes.string_at(bits.ctypes.state_address, _BYTES) if type(bits) is np.random.MT19937 else None
        if memory is None or memory != self._memory or self._state["has_gauss"]:  # drawing that one moves nothing
            self._memory, self._state = memory, np.random.get_state(legacy=False)
        return self._state
