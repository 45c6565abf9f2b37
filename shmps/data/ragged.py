"""Encoded rows that differ in their number of features, and how a choice of them becomes a batch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.batch import Batch
from shmps.data.merge import merge_ragged, slot_count
from shmps.data.skipped import Skipped


class Room(NamedTuple):
    """Arrays for an encoder to fill from their beginnings."""

    ids: NDArray[np.uint64]  # (features,) well mixed, since the low bits choose a slot
    values: NDArray[np.float32]  # (features,)
    fields: NDArray[np.uint16]  # (features,)
    ends: NDArray[np.int64]  # (rows,) how many of these features are in use after each row
    labels: NDArray[np.float64]  # (rows,)
    weights: NDArray[np.float32]  # (rows,) all 1 to begin with


class RaggedRows:
    """A growing pool of rows."""

    all: Room

    def __init__(self) -> None:
        self.count = self.features = 0
        self.skipped = Skipped()
        kinds = (np.uint64, np.float32, np.uint16, np.int64, np.float64, np.float32)
        self.adopt(*(np.empty(0, kind) for kind in kinds))

    def clear(self, expected: int = 0) -> None:
        self.count = self.features = 0
        self.skipped = Skipped()

    def reserve(self, rows: int, features: int) -> Room:
        """Room for this much more, of which `commit` then keeps some rows."""
        used, wanted = self._used(), [features] * 3 + [rows] * 3
        arrays = list(map(_grown, self._arrays(), used, wanted))
        self.all = Room(*arrays)
        room = Room(*(array[at : at + more] for array, at, more in zip(arrays, used, wanted, strict=True)))
        room.weights[:] = 1
        return room

    def commit(self, rows: int) -> None:
        if rows:
            self.all.ends[self.count : self.count + rows] += self.features
            self.count += rows
            self.features = int(self.all.ends[self.count - 1])

    def flat(self) -> list[NDArray[Any]]:
        return [array[:used] for array, used in zip(self._arrays(), self._used(), strict=True)]

    def adopt(self, *arrays: NDArray[Any]) -> None:
        """The inverse of `flat`, without a copy."""
        self.all = Room(*arrays)
        self.count, self.features = len(self.all.ends), len(self.all.ids)

    def _arrays(self) -> tuple[NDArray[Any], ...]:
        return self.all

    def _used(self) -> list[int]:
        return [self.features] * 3 + [self.count] * 3


class RaggedBatcher:
    """Makes batches in buffers of its own, so each lasts until the next is made."""

    def __init__(self, labels: bool) -> None:
        self._has_labels = labels
        self._allocate(0)

    def gather(self, rows: RaggedRows, chosen: NDArray[np.int64]) -> Batch:
        pool = rows.all
        starts = pool.ends[chosen - 1] * (chosen > 0)
        offsets = np.zeros(len(chosen) + 1, np.uint32)
        offsets[1:] = np.cumsum(pool.ends[chosen] - starts)
        features = int(offsets[-1])
        if features > len(self._index):
            self._allocate(features + features // 8)
        index, values, fields = self._index[:features], self._values[:features], self._fields[:features]
        slots = self._slots[: slot_count(features)]
        distinct = merge_ragged(*pool[:3], starts, offsets, slots, self._ids, index, values, fields)
        chosen = chosen[: len(chosen) * self._has_labels]
        labels, weights = pool.labels[chosen], _unless_ones(pool.weights[chosen])
        return Batch(self._ids[1 : distinct + 1], offsets, index, _unless_ones(values), fields, labels, weights)

    def _allocate(self, features: int) -> None:
        self._slots = np.empty(slot_count(features), np.uint32)
        self._ids = np.empty(features + 2, np.uint64)
        self._index = np.empty(features, np.uint32)
        self._values = np.empty(features, np.float32)
        self._fields = np.empty(features, np.uint16)


def _grown(array: NDArray[Any], used: int, more: int) -> NDArray[Any]:
    if used + more <= len(array):
        return array
    larger = np.empty(2 * used + more, array.dtype)
    larger[:used] = array[:used]
    return larger


def _unless_ones(array: NDArray[np.float32]) -> NDArray[np.float32]:
    return array if (array[:256] != 1).any() or (array != 1).any() else array[:0]
