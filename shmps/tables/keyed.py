"""How a keyed table lies in an arena, grows and shrinks."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.initializers import Draw, draw_rows
from shmps.memory import LINE, Arena
from shmps.optimizers.rules import LANES
from shmps.structs import address_of
from shmps.tables import index
from shmps.tables.records import AGE_BITS, AGE_MASK, ENTRY_BYTES, FIRST_PLACE, KEYED, Shard
from shmps.tables.rows import gather
from shmps.tables.specs import Form
from shmps.tables.storage import Chore, FixedStorage, Size, Storage, Tensors, bundled, copy_rows, run_chores

_LEAST_CAPACITY = 64
_ROOMY_CAPACITY = 1 << 19  # a smaller index is at most half full, for speed; a larger one 70%, for memory
_MOST_BLOCK_BYTES = 8 << 20
_PIECE = 1 << 15


class Rows(NamedTuple):
    """A keyed table's rows, by ascending id."""

    ids: NDArray[np.uint64]
    weights: NDArray[np.float32]


def _most_entries(capacity: int) -> int:
    return capacity // 2 if capacity < _ROOMY_CAPACITY else capacity * 7 // 10


def _capacity_for(entries: int) -> int:
    capacity = _LEAST_CAPACITY
    while _most_entries(capacity) <= entries:
        capacity += capacity if capacity < _ROOMY_CAPACITY else capacity // 2
    return capacity


def _places(words: NDArray[Any]) -> NDArray[np.int64]:
    """Each entry's row, in floats from the arena's start. Negative where it has none."""
    return (words.view(np.uint64) >> np.uint64(AGE_BITS)).view(np.int64) - FIRST_PLACE


class KeyedStorage(FixedStorage):
    """Rows as in a fixed table, in blocks that each shard takes from the arena as it needs them."""

    def __init__(self, arena: Arena, form: Form, header_offset: int) -> None:
        super().__init__(arena, form, header_offset)
        self._template = np.zeros(form.row_bytes // 4 + form.dim, np.float32)
        self.table.template = self._template.ctypes.data
        self._gather = gather.specialize(TAIL=form.dim % LANES)

    @classmethod
    def bytes_needed(cls, form: Form, shards: int) -> int:
        return shards * Shard.SIZE

    @classmethod
    def bytes_to_load(cls, form: Form, shards: int, ids: int) -> int:
        return shards * (Shard.SIZE + ENTRY_BYTES * cls._loading_capacity(ids, shards)) + ids * form.row_bytes + LINE

    @staticmethod
    def _loading_capacity(ids: int, shards: int) -> int:
        return _capacity_for(ids // shards + 8 * int((ids / shards) ** 0.5) + 24)

    def allocate(self, shards: int) -> None:
        super().allocate(shards)
        self.arena.array(self.header.data, np.uint8, (shards * Shard.SIZE,)).fill(0)

    def bind(self) -> None:
        super().bind()
        self.table.kind = KEYED
        self.shards = [Shard.nth(self.table.data, number) for number in range(self.table.shard_count)]

    def set_first_values(self, init: NDArray[np.float32] | Draw, state: Mapping[str, float]) -> None:
        """For the rows that this process creates."""
        columns = self._columns(self._template[None, : self.form.row_bytes // 4])
        for name, value in state.items():
            columns[name][:] = value
        if isinstance(init, Draw):
            self._draw, self.table.draw, self.table.draw_rows = init, address_of(init), draw_rows.entry
        else:
            columns["weights"][:] = init

    def initialize(self, init: NDArray[np.float32] | float | Draw, state: Mapping[str, float]) -> Iterator[Chore]:
        self._first_state = state
        for shard in self.shards:
            self._reindex(shard, _LEAST_CAPACITY)
        return iter(())

    def grow(self, number: int, what: int) -> None:
        shard, stride = self.shards[number], self.table.stride
        if what == index.GROW_INDEX:
            self._reindex(shard, _capacity_for(shard.ids))
        else:
            rows = max(1, min(max(shard.rows // 8, 2048 // stride), _MOST_BLOCK_BYTES // stride))
            shard.next_row = self.arena.allocate(rows * stride)
            shard.end_row = shard.next_row + rows * stride

    def _reindex(self, shard: Shard, capacity: int) -> None:
        old, old_capacity = shard.index, shard.capacity
        shard.index, shard.capacity = self.arena.allocate(ENTRY_BYTES * capacity), capacity
        shard.room, shard.ids, shard.rows = _most_entries(capacity), 0, 0
        if old_capacity:
            index.insert(self.address, self.arena.base + old, old_capacity)
            self.arena.free(old, ENTRY_BYTES * old_capacity)

    def _entries(self, shard: Shard) -> NDArray[np.uint64]:
        return self.arena.array(shard.index, np.uint64, (shard.capacity, 2))

    def _idle(self, words: NDArray[Any]) -> NDArray[np.int64]:
        return (self.header.updates - words.view(np.int64)) & AGE_MASK

    def shrink(self, idle: int) -> None:
        """Drops the ids that had no push in the last `idle` updates, and keeps their rows for new ids."""
        self._drop(lambda entries: self._idle(entries[:, 1]) >= idle)

    def idle_ids(self, idle: int) -> NDArray[np.int64]:
        """Those that `shrink` would drop."""
        found = (
            each[(each[:, 1] != 0) & (self._idle(each[:, 1]) >= idle), 0] for each in map(self._entries, self.shards)
        )
        return np.concatenate(list(found)).view(np.int64)

    def drop(self, ids: NDArray[np.int64]) -> None:
        ids = np.sort(ids)

        def listed(entries: NDArray[np.uint64]) -> Any:
            keys = entries[:, 0].view(np.int64)
            return ids.take(ids.searchsorted(keys), mode="clip") == keys

        if len(ids):
            self._drop(listed)

    def _drop(self, chosen: Callable[[NDArray[np.uint64]], Any]) -> None:
        for shard in self.shards:
            entries = self._entries(shard)
            dropped = np.flatnonzero((entries[:, 1] != 0) & chosen(entries))
            if len(dropped):
                places = _places(entries[dropped, 1])
                earlier = self.arena.array(shard.free, np.int64, (shard.free_count,))
                free = np.concatenate([earlier, np.sort(4 * places[places >= 0])[::-1]])
                self.arena.free(shard.free, shard.free_bytes)
                (shard.free, shard.free_bytes), shard.free_count = self.arena.add(free.data.cast("B")), len(free)
                entries[dropped] = 0
                self._reindex(shard, _capacity_for(shard.ids - len(dropped)))
        self.header.held = sum(shard.ids for shard in self.shards)

    def size(self) -> Size:
        stride, total = self.table.stride, 0
        for shard in self.shards:
            total += (shard.rows + shard.free_count) * stride + shard.end_row - shard.next_row
            total += ENTRY_BYTES * shard.capacity + shard.free_bytes
        return Size(sum(shard.rows for shard in self.shards), total)

    def tensors(self) -> dict[str, NDArray[Any]]:
        """Also `ids` and `idle` for the rows, and for the ids that are not yet admitted their own and their counts."""
        ids = self._sorted_ids(admitted=True)
        tensors: dict[str, NDArray[Any]] = {"ids": ids, "idle": np.empty(len(ids), np.uint32)}
        widths = {"weights": self.form.dim} | dict.fromkeys(self.form.state, self.form.state_dim)
        tensors |= {name: np.empty((len(ids), width), np.float32) for name, width in widths.items()}

        def fill(piece: slice) -> None:
            words = self._words(ids[piece])
            tensors["idle"][piece], places, start = self._idle(words), 4 * _places(words), self.arena.base
            for name, width in widths.items():
                target = tensors[name][piece].ctypes.data
                gather.specialize(TAIL=width % LANES)(start, places.ctypes.data, 0, len(places), width, target)
                start += 4 * width

        run_chores(partial(fill, slice(first, first + _PIECE)) for first in range(0, len(ids), _PIECE))
        if any(shard.ids > shard.rows for shard in self.shards):
            words = self._words(waiting := self._sorted_ids(admitted=False))
            idle, counts = self._idle(words).astype(np.uint32), (_places(words) + FIRST_PLACE).astype(np.uint32)
            tensors |= {"waiting_ids": waiting, "waiting_idle": idle, "waiting_counts": counts}
        return tensors

    def _sorted_ids(self, admitted: bool) -> NDArray[np.uint64]:
        """Sorting ids and then looking them up is several times faster than sorting whole entries."""
        ends = np.cumsum([shard.rows if admitted else shard.ids - shard.rows for shard in self.shards])
        ids, first_row = np.empty(ends[-1], np.uint64), FIRST_PLACE << AGE_BITS

        def collect(shard: Shard, target: NDArray[np.uint64]) -> None:
            entries = self._entries(shard)
            for first in range(0, len(entries), _PIECE):
                keys, words = entries[first : first + _PIECE].T
                found = keys.compress(words >= first_row if admitted else (words > 0) & (words < first_row))
                target[: len(found)], target = found, target[len(found) :]

        chores = (partial(collect, *pair) for pair in zip(self.shards, np.split(ids, ends[:-1]), strict=True))
        run_chores(bundled(chores, sum(shard.capacity for shard in self.shards)))
        ids.sort()
        return ids

    def _words(self, ids: NDArray[np.uint64]) -> NDArray[np.int64]:
        words = np.empty(len(ids), np.int64)
        index.read_words(self.address, ids, words)
        return words

    def load(self, tensors: Tensors) -> Iterator[Chore]:
        return bundled(self._loading(tensors), sum(tensor.size for tensor in tensors.values()))

    def _loading(self, tensors: Tensors) -> Iterator[Chore]:
        count, stride = len(tensors["ids"]), self.table.stride
        start = self.arena.allocate(count * stride)
        idle = tensors.get("idle", np.zeros(count, np.uint32))
        groups = [(tensors["ids"], FIRST_PLACE + start // 4 + np.arange(count) * (stride // 4), idle)]
        if "waiting_ids" in tensors:
            groups.append((tensors["waiting_ids"], tensors["waiting_counts"], tensors["waiting_idle"]))
        self.header.held = sum(len(ids) for ids, *_ in groups)
        for shard in self.shards:
            self._reindex(shard, self._loading_capacity(self.header.held, len(self.shards)))
        yield partial(self._enter, groups)
        columns = self._columns(self.arena.array(start, np.float32, (count, stride // 4)))
        for name, column in columns.items():
            yield (
                partial(copy_rows, column, tensors[name])
                if name in tensors
                else partial(column.fill, self._first_state[name])
            )

    def _enter(self, groups: list[Any]) -> None:
        for ids, places, idle in groups:
            words = (places.astype(np.int64) << AGE_BITS) | ((self.header.updates - idle.astype(np.int64)) & AGE_MASK)
            entries = np.stack([ids.view(np.int64), words], axis=1)
            index.insert(self.address, entries.ctypes.data, len(entries))
        for shard in self.shards:
            shard.room = max(shard.room, 0)

    def bytes_of_weights(self) -> int:
        """What `copy_weights` from this table will allocate."""
        sizes = (ENTRY_BYTES * shard.capacity + 4 * self.form.dim * shard.rows for shard in self.shards)
        return sum(size + Shard.SIZE + 2 * LINE for size in sizes)

    def copy_weights(self, source: Storage) -> Iterator[Chore]:
        assert isinstance(source, KeyedStorage)
        return bundled(self._copying(source), source.bytes_of_weights() // 4)

    def _copying(self, source: "KeyedStorage") -> Iterator[Chore]:
        for own, theirs in zip(self.shards, source.shards, strict=True):
            own.capacity, own.ids, own.rows = theirs.capacity, theirs.ids, theirs.rows
            own.index = self.arena.allocate(ENTRY_BYTES * own.capacity)
            yield partial(self._copy_shard, source, theirs, own, self.arena.allocate(own.rows * self.table.stride))

    def _copy_shard(self, source: "KeyedStorage", theirs: Shard, own: Shard, offset: int) -> None:
        buffer = np.empty(_PIECE + 1, np.int64)
        old, new, places = source.arena.base + theirs.index, self.arena.base + own.index, buffer.ctypes.data
        for first in range(0, own.capacity, _PIECE):
            skip, count = ENTRY_BYTES * first, min(_PIECE, own.capacity - first)
            rows = index.renumber(source.address, old + skip, count, new + skip, offset, places)
            self._gather(0, places, 0, rows, self.form.dim, self.arena.base + offset)
            offset += rows * self.table.stride

    def check_ids(self, ids: NDArray[np.int64]) -> None:
        pass

    def all_ids(self) -> NDArray[np.int64]:
        return self._sorted_ids(admitted=True).view(np.int64)

    def addresses(self, ids: NDArray[np.int64], create: bool, touch: bool = False) -> NDArray[np.int64]:
        flat, places, pushes = ids.ravel(), np.empty(ids.size, np.int64), np.ones(ids.size * touch, np.int64)
        mode, seen = index.FORCE if create else index.FIND, pushes.ctypes.data * touch
        index.locate(self.address, flat.ctypes.data, ids.size, places.ctypes.data, mode, seen, self.header.updates)
        return places

    def lookup(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        places, out = self.addresses(ids, create=False), np.empty((*ids.shape, self.form.dim), np.float32)
        np.putmask(places, places == 0, self.table.template + self.table.stride)
        self._gather(0, places.ctypes.data, 0, ids.size, self.form.dim, out.ctypes.data)
        return out

    def assign(self, values: NDArray[np.float32], ids: NDArray[np.int64] | None) -> None:
        assert ids is not None
        # Item i is a row's worth of floats, from the arena's i-th float on.
        window = self.arena.array(0, (np.void, 4 * self.form.dim), (self.arena.reach // 4 - self.form.dim,), (4,))
        window[(self.addresses(ids, create=True) - self.arena.base) // 4] = values.reshape(-1).view(window.dtype)
