"""Arrays that a model reuses from batch to batch."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
LINE = 64


class Scratch:
    """For one thread. Asking again for a name and shape gives the same memory, so a backward pass finds its inputs."""

    def __init__(self) -> None:
        self._buffers: dict[str, Floats] = {}

    def array(self, name: str, *shape: int) -> Floats:
        """It starts at a cache line, so that no vector of 16 floats straddles two."""
        size, buffer = math.prod(shape), self._buffers.get(name)
        if buffer is None or len(buffer) < size:
            buffer = np.empty(size + size // 8 + LINE, np.float32)
            buffer = self._buffers[name] = buffer[-buffer.ctypes.data % LINE // 4 :]
        return buffer[:size].reshape(shape)

    def zeros(self, name: str, *shape: int) -> Floats:
        array = self.array(name, *shape)
        array.view(np.uint8).fill(0)  # as bytes, it is a memset
        return array
