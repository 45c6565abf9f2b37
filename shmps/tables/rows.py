"""A worker's side of a sparse request: merging its ids, and moving rows between its arrays and the request.

`inverse` holds, for each id given, twice its position among the distinct ids, plus 1 where it first occurs.
`offsets`, unless 0, divides the ids into bags that are pooled.
"""

from typing import Any

import numpy as np

from shmps.kernels import F32, I64, address, helper, kernel, pointer, prefetch
from shmps.kernels.primitives import call, clear_bytes, copy_bytes, local
from shmps.kernels.vectors import Vector, load, peak, store, widest, zeros
from shmps.optimizers.rules import GRADIENT_LIMIT, LANES, prefetch_run, rows_ahead
from shmps.tables.index import quick_slot, shard_of
from shmps.tables.records import FIXED, Request, Scratch, Table

TAIL = 0  # the row's width modulo LANES, for `specialize`
_AHEAD = 24


@helper
def scratch(owner: Any, size: int) -> Any:
    """Private memory of any record with a `scratch` field. It lasts until the next call."""
    room = Scratch.at(owner.scratch)
    if room.size < size:
        call("free", room.start)
        room.size = (size + (size >> 2) + 63) & -64
        room.start = call("aligned_alloc", 64, room.size)
        if not room.start:
            call(room.refused, room.size)
    return room.start


@helper
def slots_for(count: int) -> int:
    slots = 16
    while slots < 3 * count:
        slots *= 2
    return slots


@helper
def find_slot(slots: Any, mask: int, distinct: Any, key: int) -> Any:
    """The slot of a small hash table that holds the key's position in `distinct`, counted from 1, or else 0."""
    distinct[0] = key  # so an empty slot ends the search too, and new ids cost no mispredicted branch
    at = quick_slot(key, mask + 1)
    while distinct[slots[at]] != key:
        at = (at + 1) & mask
    return at


@kernel
def start_of(array: F32) -> int:
    """Ten times faster than `array.ctypes.data`."""
    return int(address(array))


@kernel
def same_ids(ids: I64, earlier: int) -> bool:
    return bool(call("memcmp", address(ids), earlier, 8 * len(ids)) & 0xFFFFFFFF == 0)


@kernel
def merge_ids(table_at: int, request_at: int, given: I64, copy: int, inverse_at: int) -> int:
    """Puts the distinct ids in the request, by shard. Gives -1, or the position of an id outside a fixed table."""
    table, request, size = local(Table.at(table_at)), Request.at(request_at), len(given)
    ids, inverse, most = pointer(address(given), np.int64), pointer(inverse_at, np.uint32), slots_for(size)
    for index in range(size if table.kind == FIXED else 0):
        if np.uint64(ids[index]) >= np.uint64(table.rows):
            return index
    start = scratch(table, 4 * most + 8 * (size + 1))
    slots, distinct = pointer(start, np.uint32), pointer(start + 4 * most, np.int64)
    # Sized for as many distinct ids as last time, the hash table is likelier to stay in the cache.
    mask, count = min(most, slots_for(max(request.count, 1024))) - 1, -1
    while count < 0:
        count, mask = _number_ids(ids, size, slots, mask, distinct, inverse), most - 1
    request.count = count
    _order_by_shard(table, request_at, distinct, count, slots)
    for index in range(size):
        inverse[index] = slots[inverse[index] >> 1] | (inverse[index] & 1)
    copy_bytes(copy, address(given), 8 * size)
    return -1


@helper
def _number_ids(ids: Any, size: int, slots: Any, mask: int, distinct: Any, inverse: Any) -> Any:
    """In the order in which they first occur, from 1. Gives how many are distinct, or -1 if too many for `slots`."""
    count: Any = 0
    clear_bytes(address(slots), 4 * (mask + 1))
    for index in range(size):
        prefetch(address(slots) + 4 * quick_slot(ids[min(index + _AHEAD, size - 1)], mask + 1))
        key = ids[index]
        at = find_slot(slots, mask, distinct, key)
        new = np.int64(slots[at] == 0)
        count += new
        position = slots[at] = slots[at] | (count & -new)
        distinct[position], inverse[index] = key, 2 * position + new
        if 2 * count > mask:
            return -1
    return count


@helper
def _order_by_shard(table: Table, request_at: int, distinct: Any, count: int, moved_to: Any) -> None:
    request = Request.at(request_at)
    ordered, bounds = pointer(request_at + request.ids, np.int64), pointer(request_at + request.bounds, np.int64)
    clear_bytes(address(bounds), 8 * (table.shard_count + 2))
    for position in range(1, count + 1):
        shard = moved_to[position] = shard_of(table, distinct[position])
        bounds[shard + 2] += 1
    for shard in range(table.shard_count):
        bounds[shard + 2] += bounds[shard + 1]
    for position in range(1, count + 1):
        target = bounds[moved_to[position] + 1]
        bounds[moved_to[position] + 1] = target + 1
        ordered[target], moved_to[position] = distinct[position], 2 * target


@helper
def _position(inverse: int, index: int) -> Any:
    return np.int64(pointer(inverse, np.uint32)[index] >> 1) if inverse else index


@helper
def _bag(offsets: int, bag: int, mean: int) -> Any:
    if not offsets:
        return bag, bag + 1, np.float32(1)
    first, end = pointer(offsets, np.int64)[bag], pointer(offsets, np.int64)[bag + 1]
    return first, end, np.float32(1 / max(end - first, 1) if mean else 1)


@helper
def _pool(origin: int, places: Any, inverse: int, first: int, end: int, at: int, like: Vector) -> Vector:
    pooled = like
    for index in range(first, end):
        pooled = pooled + load(origin + places[_position(inverse, index)] + at, like)
    return pooled


@kernel
def gather(origin: int, places_at: int, inverse: int, count: int, dim: int, out: int) -> None:
    """Copies the row at `origin` + its place, for each of `count` ids. `inverse` may be 0."""
    places, whole = pointer(places_at, np.int64), 4 * (dim - TAIL)
    lead = rows_ahead(4 * dim)
    for index in range(min(count, lead)):
        prefetch_run(origin + places[_position(inverse, index)], 4 * dim)
    for index in range(count):
        prefetch_run(origin + places[_position(inverse, min(index + lead, count - 1))], 4 * dim)
        row, at = origin + places[_position(inverse, index)], 0
        while at < whole:
            store(out + at, load(row + at, zeros(LANES)))
            at += 4 * LANES
        if TAIL:
            store(out + whole, load(row + whole, zeros(TAIL)))
        out += 4 * dim


@kernel
def gather_bags(
    origin: int, places_at: int, inverse: int, offsets: int, bags: int, mean: int, dim: int, out: int
) -> None:
    places, whole, count = pointer(places_at, np.int64), 4 * (dim - TAIL), pointer(offsets, np.int64)[bags]
    fetched = 0
    for bag in range(bags):
        first, end, scale = _bag(offsets, bag, mean)
        while fetched < min(end + _AHEAD, count):
            prefetch_run(origin + places[_position(inverse, fetched)], 4 * dim)
            fetched += 1
        for at in range(0, whole, 4 * LANES):
            store(out + at, _pool(origin, places, inverse, first, end, at, zeros(LANES)) * scale)
        if TAIL:
            store(out + whole, _pool(origin, places, inverse, first, end, whole, zeros(TAIL)) * scale)
        out += 4 * dim


@helper
def _add_lanes(target: int, earlier: int, source: int, scale: float, largest: Vector) -> Vector:
    summed = load(earlier, largest) + load(source, largest) * scale
    store(target, summed)
    return widest(largest, summed)


@kernel
def scatter(table_at: int, rows: int, inverse_at: int, offsets: int, bags: int, mean: int, gradient: F32) -> bool:
    """Sums the gradients of equal ids into `rows`. Gives whether all are finite, and their squares too."""
    table, inverse = local(Table.at(table_at)), pointer(inverse_at, np.uint32)
    size, whole, nothing = 4 * table.dim, 4 * (table.dim - TAIL), table.template + table.stride
    last = (pointer(offsets, np.int64)[bags] if offsets else bags) - 1
    largest, largest_tail, source = zeros(LANES), zeros(TAIL), address(gradient)
    for bag in range(bags):
        first, end, scale = _bag(offsets, bag, mean)
        for index in range(first, end):
            if size > 16:
                prefetch_run(rows + size * _position(inverse_at, min(index + _AHEAD, last)), size, True)
            row, at = rows + size * _position(inverse_at, index), 0
            earlier = row ^ ((row ^ nothing) & -np.int64(inverse[index] & 1))  # no branch: it would mispredict
            while at < whole:
                largest = _add_lanes(row + at, earlier + at, source + at, scale, largest)
                at += 4 * LANES
            if TAIL:
                largest_tail = _add_lanes(row + whole, earlier + whole, source + whole, scale, largest_tail)
        source += size
    return bool(peak(largest) <= GRADIENT_LIMIT and peak(largest_tail) <= GRADIENT_LIMIT)
