"""Random numbers for each task, which depend on the task and not on the worker that runs it."""

from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from xxhash import xxh3_128_intdigest

_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F  # PCG64's own


class Streams(ISpawnableSeedSequence):
    """One generator, which each task restarts: making a new one takes longer than a small task runs.

    It is its generator's seed sequence too, so that `rng.spawn` follows the task as well.
    """

    def __init__(self, seed: int, purpose: bytes) -> None:
        self._seed, self._purpose, self._state = seed, purpose, {"state": 0, "inc": _INCREMENT}
        self._whole: Any = {"bit_generator": "PCG64", "state": self._state, "has_uint32": 0, "uinteger": 0}
        self._parent: np.random.SeedSequence | None = None
        self._bits = np.random.PCG64(self)  # type: ignore[arg-type]
        self._generator = np.random.Generator(self._bits)

    def start(self, first: int, second: int = 0) -> np.random.Generator:
        self._state["state"] = xxh3_128_intdigest(b"%b %d %d" % (self._purpose, first, second), self._seed)
        self._bits.state, self._parent = self._whole, None
        return self._generator

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.random.SeedSequence(self._state["state"]).generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        self._parent = self._parent or np.random.SeedSequence(self._state["state"])
        return self._parent.spawn(n_children)
