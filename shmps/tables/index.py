"""From ids to rows. A keyed table's shard has an open-addressed index; its rows never move."""

from typing import Any

import numpy as np

from shmps.kernels import I64, U64, address, helper, kernel, mul_high, pointer, prefetch
from shmps.kernels.primitives import atomic_add, call, copy_bytes, field, local, shift_right
from shmps.tables.records import (
    AGE_BITS,
    AGE_MASK,
    ENTRY_BYTES,
    FIRST_PLACE,
    FIXED,
    MOST_SIGHTINGS,
    Header,
    Shard,
    Table,
)

FIND, TRAIN, FORCE = 0, 1, 2  # create no rows; those that admission and the cap allow; all
GROW_INDEX, GROW_ROWS = 0, 1
BLOCK_BITS = 4  # a fixed table deals its rows to the shards in blocks, as ids are often sorted by frequency
_AHEAD, _BLOCK = 80, 16  # ids
_FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15 - 2**64, 0xD6E8FEB86659FD93 - 2**64


@helper
def spread(key: int) -> Any:
    """The top bits choose the shard, the next ones the entry."""
    key = (key ^ shift_right(key, 32)) * _FIRST_FACTOR
    return (key ^ shift_right(key, 29)) * _SECOND_FACTOR


@helper
def quick_slot(key: int, slots: int) -> Any:
    """Good enough for a table that lasts one request, and half the work."""
    return mul_high(key * _FIRST_FACTOR, slots)


@helper
def shard_of(table: Table, key: int) -> Any:
    if table.kind == FIXED:
        return (key >> BLOCK_BITS) & (table.shard_count - 1)
    return mul_high(spread(key), table.shard_count)


@helper
def _shard(table: Table, key: int) -> Shard:
    return Shard.nth(table.data, mul_high(spread(key), table.shard_count))


@helper
def _home(table: Table, key: int) -> Any:
    shard = _shard(table, key)
    return table.base + shard.index + ENTRY_BYTES * mul_high(spread(key) * table.shard_count, shard.capacity)


@helper
def _prefetch_entry(table: Table, key: int) -> Any:
    home = _home(table, key)
    prefetch(home)
    prefetch(home + 2 * ENTRY_BYTES)  # where a search that runs on ends, mostly
    return home


@helper
def _probe(table: Table, key: int) -> Any:
    """The id's entry, or the empty one where it belongs."""
    shard, at = _shard(table, key), _home(table, key)
    first = table.base + shard.index
    while (pointer(at, np.int64)[0] != key) & (pointer(at, np.int64)[1] != 0):
        at += ENTRY_BYTES
        if at == first + ENTRY_BYTES * shard.capacity:
            at = first
    return pointer(at, np.int64)


@helper
def row_of(table: Table, word: int) -> Any:
    """The address of an entry's row, or 0."""
    place = shift_right(word, AGE_BITS)
    return table.base + 4 * (place - FIRST_PLACE) if place >= FIRST_PLACE else 0


@helper
def first_values(table: Table, key: int, target: int, size: int) -> None:
    copy_bytes(target, table.template, size)
    if table.draw:
        call(table.draw_rows, table.draw, key, 1, table.dim, 0, target)


@helper
def _new_row(table: Table, shard: Shard, key: int) -> Any:
    if shard.free_count:
        shard.free_count -= 1
        offset = pointer(table.base + shard.free, np.int64)[shard.free_count]
    else:
        if shard.next_row == shard.end_row:
            call(table.grow, shard_of(table, key), GROW_ROWS)
        offset = shard.next_row
        shard.next_row += table.stride
    shard.rows += 1
    first_values(table, key, table.base + offset, table.stride)
    return FIRST_PLACE + (offset >> 2)


@helper
def _under_cap(table: Table, mode: int) -> bool:
    held = field(Header.at(table.header), "held")
    if table.cap and atomic_add(held, 1) >= table.cap and mode != FORCE:
        atomic_add(held, -1)
        return False
    return True


@kernel
def locate(table_at: int, ids: int, count: int, places: int, mode: int, pushes: int, t: int) -> None:
    """Writes each id's row address to `places`, or 0 if it has none. `pushes`, unless 0, counts each id's sightings."""
    table, keys, found = local(Table.at(table_at)), pointer(ids, np.int64), pointer(places, np.int64)
    if table.kind == FIXED:
        for index in range(count):
            found[index] = table.data + keys[index] * table.stride
        return
    if pushes:  # an async push may have been overtaken, and its own number would make busy rows look idle
        t = max(t, Header.at(table.header).updates)
    index = ready = 0  # up to `ready`, `found` holds where each id's search begins
    while index < count:
        while ready < min(index + _AHEAD, count):
            found[ready] = _prefetch_entry(table, keys[ready])
            ready += 1
        for _ in range(min(_BLOCK, count - index)):
            key, entry = keys[index], pointer(found[index], np.int64)
            seen = pointer(pushes, np.int64)[index] if pushes else 0
            if entry[0] != key or not entry[1]:
                entry = _probe(table, key)
            word = entry[1]
            if shift_right(word, AGE_BITS) >= FIRST_PLACE:
                if seen:
                    entry[1] = (word & ~AGE_MASK) | (t & AGE_MASK)
            elif mode != FIND and (seen or mode == FORCE or not table.admit):
                if not word and not _shard(table, key).room:
                    call(table.grow, shard_of(table, key), GROW_INDEX)
                    ready = index  # the entries have moved
                    break
                if word or _under_cap(table, mode):
                    word = _sight(table, entry, key, seen, mode, t)
            found[index] = row_of(table, word)
            index += 1


@helper
def _sight(table: Table, entry: Any, key: int, seen: int, mode: int, t: int) -> Any:
    """Counts sightings of an id that has no row, and gives it one if that admits it. Gives the entry's new word."""
    shard, place = _shard(table, key), min(shift_right(entry[1], AGE_BITS) + seen, MOST_SIGHTINGS)
    if not entry[1]:
        shard.room -= 1
        shard.ids += 1
    if place >= table.admit or mode == FORCE:
        place = _new_row(table, shard, key)
    entry[0], entry[1] = key, (place << AGE_BITS) | (t & AGE_MASK)
    return entry[1]


@kernel
def read_words(table_at: int, ids: U64, words: I64) -> None:
    """The word of each id's entry."""
    table, keys = local(Table.at(table_at)), pointer(address(ids), np.int64)
    for index in range(len(ids)):
        _prefetch_entry(table, keys[min(index + _AHEAD, len(ids) - 1)])
        words[index] = _probe(table, keys[index])[1]


@kernel
def insert(table_at: int, entries: int, count: int) -> None:
    """Enters whole entries, skipping empty ones. The indexes must have room."""
    table, words = local(Table.at(table_at)), pointer(entries, np.int64)
    for index in range(count):
        if words[2 * index + 1]:
            shard, entry = _shard(table, words[2 * index]), _probe(table, words[2 * index])
            entry[0], entry[1] = words[2 * index], words[2 * index + 1]
            shard.room -= 1
            shard.ids += 1
            shard.rows += shift_right(entry[1], AGE_BITS) >= FIRST_PLACE


@kernel
def renumber(table_at: int, source: int, count: int, target: int, offset: int, places: int) -> int:
    """Copies index entries for a table of weights alone, whose rows are to lie in entry order from `offset`.

    Writes the old rows' addresses to `places`, and gives their number.
    """
    table, old, new = local(Table.at(table_at)), pointer(source, np.int64), pointer(target, np.int64)
    rows = 0
    for index in range(count):
        word = old[2 * index + 1]
        row = pointer(places, np.int64)[rows] = row_of(table, word)
        moved = ((FIRST_PLACE + (offset >> 2) + rows * table.dim) << AGE_BITS) | (word & AGE_MASK)
        new[2 * index], new[2 * index + 1] = old[2 * index], moved if row else word
        rows += row != 0
    return rows
