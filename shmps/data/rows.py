"""Encoded rows, and how a choice of them becomes a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.data.batch import Batch
from shmps.data.merge import GROUP, merge_ids
from shmps.data.schema import Schema


class Rows:
    """A growing pool of rows. Each has `width` feature ids and then its label's key, and values unless all are 1."""

    def __init__(self, schema: Schema) -> None:
        self.count = 0
        self.keys = np.empty((0, schema.width + 1), np.uint64)
        self.values = np.empty((0, schema.width if _has_values(schema) else 0), np.float32)
        self.labels = np.empty(0, np.float64)

    def clear(self, expected: int = 0) -> None:
        self.count = 0
        self._reserve(expected)

    def extend(self, count: int) -> tuple[NDArray[np.uint64], NDArray[np.float32], NDArray[np.float64]]:
        """The keys, values and labels of `count` more rows, for the caller to fill."""
        start, stop = self.count, self.count + count
        self._reserve(stop)
        self.count = stop
        return self.keys[start:stop], self.values[start:stop], self.labels[start:stop]

    def flat(self) -> list[NDArray[Any]]:
        return [array[: self.count].reshape(-1) for array in (self.keys, self.values, self.labels)]

    def adopt(self, keys: NDArray[np.uint64], values: NDArray[np.float32], labels: NDArray[np.float64]) -> None:
        """The inverse of `flat`, without a copy."""
        self.count, self.labels = len(labels), labels
        self.keys = keys.reshape(self.count, self.keys.shape[1])
        self.values = values.reshape(self.count, self.values.shape[1])

    def _reserve(self, count: int) -> None:
        if count <= len(self.labels):
            return
        old = self.keys[: self.count], self.values[: self.count], self.labels[: self.count]
        room = count + count // 2
        self.keys = np.empty((room, self.keys.shape[1]), np.uint64)
        self.values = np.ones((room, self.values.shape[1]), np.float32)  # only curves ever write here
        self.labels = np.empty(room, np.float64)
        self.keys[: self.count], self.values[: self.count], self.labels[: self.count] = old


class Batcher:
    """Makes batches in buffers of its own, so each lasts until the next is made."""

    def __init__(self, schema: Schema, labels: bool) -> None:
        widths = [column.width for column in schema.columns]
        self._row_fields = np.repeat(np.arange(len(widths), dtype=np.uint16), widths)
        self._width, self._has_values, self._has_labels = schema.width, _has_values(schema), labels
        self._allocate(0)

    def gather(self, rows: Rows, chosen: NDArray[np.int64]) -> Batch:
        count, features = len(chosen), len(chosen) * self._width
        if count > len(self._labels):
            self._allocate(count + count // 8)
        slots = self._slots[: _slot_count(count * min(self._width, GROUP))]
        distinct = merge_ids(rows.keys, chosen, slots, self._ids, self._index)
        values = self._values[: count * self._has_values]
        labels = self._labels[: count * self._has_labels]
        if self._has_values:
            rows.values.take(chosen, axis=0, out=values, mode="clip")
        if self._has_labels:
            rows.labels.take(chosen, out=labels, mode="clip")
        ids, index = self._ids[1 : distinct + 1], self._index[:features]
        return Batch(ids, self._offsets[: count + 1], index, values.reshape(-1), self._fields[:features], labels)

    def _allocate(self, rows: int) -> None:
        features = rows * self._width
        self._slots = np.empty(_slot_count(rows * min(self._width, GROUP)), np.uint32)
        self._ids = np.empty(features + 2, np.uint64)
        self._offsets = np.arange(0, features + 1, self._width, dtype=np.uint32)
        self._index = np.empty(features, np.uint32)
        self._values = np.empty((rows * self._has_values, self._width), np.float32)
        self._fields = np.tile(self._row_fields, rows)
        self._labels = np.empty(rows, np.float64)


def _has_values(schema: Schema) -> bool:
    return any(column.kind == "curve" for column in schema.columns)


def _slot_count(features: int) -> int:
    return 1 << (features * 3 // 2 + 1).bit_length()
