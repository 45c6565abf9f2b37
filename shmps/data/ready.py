"""Encoded rows and ready batches, as parts of a cache entry.

A part is a run of flat arrays. Each has a header of 64 bytes, with its type and length, and is padded to a multiple of
64. A batch is its seven arrays, each in the narrowest type that holds it exactly.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.cache.entries import Entry
from shmps.data.batch import Batch
from shmps.data.files import Source
from shmps.memory import round_up

Array = NDArray[Any]
Makers = Sequence[Callable[[], Batch]]  # a batch lasts until the next is made

_HEADER = struct.Struct("<3s5xq48x")
_ARRAYS = len(Batch._fields)


class Shelf:
    """Gives what the entry has, and otherwise has it made. With `fill`, what is made is stored."""

    def __init__(self, entry: Entry | None, sources: Sequence[Source], fill: bool) -> None:
        self.entry, self._sources, self._fill = entry, sources, fill
        self._packed = np.empty(0, np.uint8)
        self._index = np.empty(0, np.uint32)
        self._pattern, self._fields = b"", np.empty(0, np.uint16)

    def arrays(self, part: str, make: Callable[[], Sequence[Array]]) -> Sequence[Array]:
        """Flat, and not to be written to."""
        if self.entry and (stored := self.entry.read(part)) is not None:
            return _unpack(stored)
        arrays = make()
        if self._filling:
            self._store(part, arrays)
        return arrays

    def batches(self, part: str, make: Callable[[], Makers]) -> Makers:
        stored = self.entry.read(part) if self.entry else None
        if stored is None:
            if not self._filling:
                return make()
            stored = self._store(part, (array for maker in make() for array in _narrow(maker())))
        arrays = _unpack(stored)
        return [partial(self._widen, *arrays[first : first + _ARRAYS]) for first in range(0, len(arrays), _ARRAYS)]

    @property
    def _filling(self) -> bool:
        return self._fill and self.entry is not None and self.entry.writable

    def _store(self, part: str, arrays: Iterable[Array]) -> memoryview:
        packed = self._pack(arrays)
        # Rows of a file that was edited during the job must not be stored under the digest of its earlier content.
        self._fill = all(source.is_unchanged() for source in self._sources)
        if self._fill and self.entry:
            self.entry.write_manifest()
            self.entry.write(part, packed)
        return packed

    def _pack(self, arrays: Iterable[Array]) -> memoryview:
        used = 0
        for array in arrays:
            start = used + _HEADER.size
            stop = start + round_up(array.nbytes, _HEADER.size)
            if stop > len(self._packed):
                earlier, self._packed = self._packed, np.empty(2 * stop, np.uint8)
                self._packed[:used] = earlier[:used]
            _HEADER.pack_into(self._packed.data, used, array.dtype.str.encode(), len(array))
            self._packed[start : start + array.nbytes] = array.view(np.uint8)
            self._packed[start + array.nbytes : stop] = 0
            used = stop
        return self._packed.data[:used]

    def _widen(self, *arrays: Array) -> Batch:
        ids, offsets, index, values, fields, labels, weights = arrays
        features = len(index)
        if index.dtype != np.uint32:
            if features > len(self._index):
                self._index = np.empty(features + features // 4, np.uint32)
            self._index[:features] = index
            index = self._index[:features]
        if len(fields) < features:
            if fields.tobytes() != self._pattern or features > len(self._fields):
                self._pattern, self._fields = fields.tobytes(), np.tile(fields, 2 * (len(offsets) - 1))
            fields = self._fields[:features]
        return Batch(ids, offsets, index, values, fields, labels.astype(np.float64, copy=False), weights)


def _narrow(batch: Batch) -> list[Array]:
    """Where every row has the same fields, only the first row's are kept."""
    index = batch.index.astype(np.uint16) if len(batch.ids) <= 1 << 16 else batch.index
    fields, width = batch.fields, int(batch.offsets[min(batch.rows, 1)])
    if width and len(fields) == width * batch.rows and np.array_equal(fields[width:], fields[:-width]):
        fields = fields[:width]
    with np.errstate(invalid="ignore"):
        classes = batch.labels.astype(np.uint8)
    labels = classes if classes.astype(np.float64).tobytes() == batch.labels.tobytes() else batch.labels
    return [batch.ids, batch.offsets, index, batch.values, fields, labels, batch.weights]


def _unpack(stored: memoryview) -> list[Array]:
    arrays, at = [], 0
    while at < len(stored):
        kind, length = _HEADER.unpack_from(stored, at)
        arrays.append(np.frombuffer(stored, kind.decode(), length, at + _HEADER.size))
        at += _HEADER.size + round_up(arrays[-1].nbytes, _HEADER.size)
    return arrays
