"""Encoded rows, and how a choice of them becomes a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.data.batch import Batch
from shmps.data.merge import GROUP, merge_ids, slot_count
from shmps.data.schema import Schema
from shmps.data.skipped import Skipped


class Rows:
    """A growing pool of rows. Each has `width` feature ids and then its label's key, and values unless all are 1."""

    def __init__(self, schema: Schema) -> None:
        self.count = 0
        width = len(schema.slot_fields())
        self.keys = np.empty((0, width + 1), np.uint64)
        self.values = np.empty((0, width if _has_values(schema) else 0), np.float32)
        self.labels = np.empty(0, np.float64)
        self.weights = np.empty(0, np.float32)
        self.skipped = Skipped()

    def clear(self, expected: int = 0) -> None:
        self.count, self.skipped = 0, Skipped()
        self._reserve(expected)

    def extend(self, count: int) -> list[NDArray[Any]]:
        """The keys, values, labels and weights of `count` more rows, for the caller to fill."""
        start, stop = self.count, self.count + count
        self._reserve(stop)
        self.count = stop
        return [array[start:stop] for array in self._arrays()]

    def keep_of_last(self, kept: NDArray[np.bool_]) -> None:
        """Of the last rows, drop those that are not `kept`."""
        start, stop = self.count - len(kept), self.count
        self.count = start + int(kept.sum())
        for array in self._arrays():
            array[start : self.count] = array[start:stop][kept]

    def flat(self) -> list[NDArray[Any]]:
        return [array[: self.count].reshape(-1) for array in self._arrays()]

    def adopt(self, *arrays: NDArray[Any]) -> None:
        """The inverse of `flat`, without a copy."""
        keys, values, self.labels, self.weights = arrays
        self.count = len(self.labels)
        self.keys = keys.reshape(self.count, self.keys.shape[1])
        self.values = values.reshape(self.count, self.values.shape[1])

    def _arrays(self) -> list[NDArray[Any]]:
        return [self.keys, self.values, self.labels, self.weights]

    def _reserve(self, count: int) -> None:
        if count <= len(self.labels):
            return
        old = self._arrays()
        room = count + count // 2
        self.keys = np.empty((room, self.keys.shape[1]), np.uint64)
        self.values = np.ones((room, self.values.shape[1]), np.float32)  # only numbers ever write here
        self.labels = np.empty(room, np.float64)
        self.weights = np.ones(room, np.float32)
        for array, earlier in zip(self._arrays(), old, strict=True):
            array[: self.count] = earlier[: self.count]


class Batcher:
    """Makes batches in buffers of its own, so each lasts until the next is made."""

    def __init__(self, schema: Schema, labels: bool) -> None:
        self._row_fields = schema.slot_fields()
        self._width, self._has_values, self._has_labels = schema.width, _has_values(schema), labels
        self._has_weights = labels and bool(schema.weight)
        self._allocate(0)

    def gather(self, rows: Rows, chosen: NDArray[np.int64]) -> Batch:
        count, features = len(chosen), len(chosen) * self._width
        if count > len(self._labels):
            self._allocate(count + count // 8)
        slots = self._slots[: slot_count(count * min(self._width, GROUP))]
        distinct = merge_ids(rows.keys, chosen, slots, self._ids, self._index)
        values = self._values[: count * self._has_values]
        labels = self._labels[: count * self._has_labels]
        if self._has_values:
            rows.values.take(chosen, axis=0, out=values, mode="clip")
        if self._has_labels:
            rows.labels.take(chosen, out=labels, mode="clip")
        ids, index = self._ids[1 : distinct + 1], self._index[:features]
        offsets, fields = self._offsets[: count + 1], self._fields[:features]
        weights = rows.weights[chosen] if self._has_weights else rows.weights[:0]
        return Batch(ids, offsets, index, values.reshape(-1), fields, labels, weights)

    def _allocate(self, rows: int) -> None:
        features = rows * self._width
        self._slots = np.empty(slot_count(rows * min(self._width, GROUP)), np.uint32)
        self._ids = np.empty(features + 2, np.uint64)
        self._offsets = np.arange(0, features + 1, self._width, dtype=np.uint32)
        self._index = np.empty(features, np.uint32)
        self._values = np.empty((rows * self._has_values, self._width), np.float32)
        self._fields = np.tile(self._row_fields, rows)
        self._labels = np.empty(rows, np.float64)


def _has_values(schema: Schema) -> bool:
    return any(column.kind in ("curve", "scaled") for column in schema.columns)
