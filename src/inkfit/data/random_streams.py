"""Seeded states for Python's and NumPy's global generators, which users' transforms draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np


class RandomStreams:
    """Starts as `random.seed(seed)` and `numpy.random.seed(seed)` do, and advances while active."""

    def __init__(self, seed: int) -> None:
        self._python_state = random.Random(seed).getstate()
        self._numpy_state: Any = np.random.RandomState(seed % 2**32).get_state()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Replace the global generators' states, and then restore the caller's."""
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def to_list(self) -> list[Any]:
        """The states, as values that JSON can store."""
        name, keys, *position = self._numpy_state
        return [self._python_state, (name, keys.tolist(), *position)]

    def load_list(self, states: list[Any]) -> None:
        (version, words, gaussian), (name, keys, *position) = states
        self._python_state = version, tuple(words), gaussian
        self._numpy_state = name, np.array(keys, np.uint32), *position

    def _swap_states(self) -> None:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        self._python_state, self._numpy_state = python_state, numpy_state
