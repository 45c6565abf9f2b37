"""Dealing rows to workers, in a way that a resumed job can take up."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.errors import InputError
from shmps.tables.apply import boundary


class Dealer:
    """A resumed function makes the same calls in the same order; what they had dealt by the cut is skipped."""

    def __init__(self, rank: int, count: int, seed: int, saved: dict[str, Any] | None) -> None:
        self._rank, self._count, self._seed, self._calls = rank, count, seed, 0
        self._calls_before: int = saved["calls"] if saved else 0
        self._dealt: dict[int, int] = dict(saved["dealt"]) if saved else {}  # by call, while it has more to deal

    def position(self) -> dict[str, Any]:
        return {"calls": max(self._calls, self._calls_before), "dealt": dict(self._dealt)}

    @property
    def is_behind(self) -> bool:
        return self._calls < self._calls_before

    def batches(self, rows: int, size: int, epochs: int, shuffle: bool) -> Iterator[NDArray[np.int64]]:
        for name, value, least in (("rows", rows, 0), ("size", size, 1), ("epochs", epochs, 0)):
            if not hasattr(value, "__index__") or operator.index(value) < least:
                raise InputError(
                    f"worker {self._rank}: batches needs {name} as a whole number from {least}, not {value!r}"
                )
        call, self._calls = self._calls, self._calls + 1
        if call >= self._calls_before:
            self._dealt[call] = 0
        return self._deal(call, int(rows), int(size), int(epochs), shuffle) if call in self._dealt else iter(())

    def _deal(self, call: int, rows: int, size: int, epochs: int, shuffle: bool) -> Iterator[NDArray[np.int64]]:
        per_epoch, order = -(-rows // size), np.arange(0)
        try:
            for dealt in range(self._dealt[call], per_epoch * epochs):
                epoch, batch = divmod(dealt, per_epoch)
                if shuffle and not (batch and len(order)):
                    order = np.random.default_rng([self._seed, call, epoch]).permutation(rows)
                start, length = batch * size, min(size, rows - batch * size)
                first, end = (start + boundary(length, self._count, self._rank + edge) for edge in (0, 1))
                self._dealt[call] = dealt + 1
                yield order[first:end] if shuffle else np.arange(first, end)
        finally:
            del self._dealt[call]
