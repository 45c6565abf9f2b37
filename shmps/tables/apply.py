"""The routines that serve requests on one shard. Servers run them, and so do workers that would otherwise wait.

The caller has the shard to itself. Every `apply` takes the Parts to sum, and `squares`: 0 to update the shard, or
else the address of a float64 to which it only adds the gradient's squared norm.
"""

import math
from typing import Any

import numpy as np

from shmps.kernels import helper, kernel, pointer
from shmps.kernels.primitives import (
    address,
    atomic_load,
    call,
    clear_bytes,
    copy_bytes,
    fence,
    field,
    local,
    prefetch_far,
)
from shmps.kernels.vectors import load, stream, zeros
from shmps.optimizers.rules import LANES, RUN_AHEAD, Hyper, Item
from shmps.tables.index import BLOCK_BITS, FIND, TRAIN, first_values, row_of
from shmps.tables.records import FIXED, PULL, Header, Part, Request, Shard, Table
from shmps.tables.rows import find_slot, scratch, slots_for

_BATCH = 256  # items to a call of `update`, where there could be any number


@helper
def boundary(items: int, shards: int, index: int) -> int:
    """Where shard `index` begins, of so many items over so many shards."""
    return index * (items // shards) + min(index, items % shards)


@helper
def advance(table: Table, t: int, scale: float, squares: float) -> None:
    """Sets the optimizer's numbers for update t, whose summed gradient times `scale` is the gradient."""
    h, header = Hyper.at(table.hyper), Header.at(table.header)
    if h.t != t:
        h.t, h.first_correction = t, 1 / (1 - math.pow(h.beta1, float(t)))
        h.second_correction = 1 / math.sqrt(1 - math.pow(h.beta2, float(t)))
    if h.schedule and h.scheduled_for != t - header.origin:
        h.scheduled_for = t - header.origin
        call(h.schedule, h.scheduled_for)
    h.lr = header.lr if header.lr >= 0 else h.base_lr
    norm = math.sqrt(squares) * scale
    h.scale = scale * h.clip_norm / norm if norm > h.clip_norm > 0 else scale


@helper
def _run(table: Table, items: int, count: int, dim: int, squares: int) -> None:
    entry, context = (table.measure, squares) if squares else (table.update, table.hyper)
    call(entry, items, count, dim, table.gap, table.stride, context)


@helper
def _set(item: Item, gradient: int, share: float) -> None:
    item.gradient, item.share, item.next, item.last = gradient, share, 0, address(item)


@helper
def _append(item: Item, more: Item) -> None:
    Item.at(item.last).next = address(more)
    item.last = address(more)


@kernel
def apply_dense(table_at: int, shard: int, parts: int, count: int, t: int, squares: int) -> None:
    table = Table.at(table_at)
    first, end = boundary(table.rows, table.shard_count, shard), boundary(table.rows, table.shard_count, shard + 1)
    item, run = Item.at(scratch(table, Item.SIZE * count)), 1 if table.rowwise else max(end - first, 1)
    for row in range(first, end, run):
        for index in range(count):
            part, more = Part.nth(parts, index), Item.nth(address(item), index)
            _set(more, part.request + Request.at(part.request).rows + row * table.stride, part.share)
            if index:
                _append(item, more)
        item.weights = table.data + row * table.stride
        item.state = table.data + table.state + row * (4 if table.rowwise else table.stride)
        _run(table, address(item), 1, run * table.dim, squares)


@helper
def read_dense(table: Table, shard: int, target: int) -> None:
    first = boundary(table.rows, table.shard_count, shard) * table.stride
    end = min(boundary(table.rows, table.shard_count, shard + 1) * table.stride, table.size)
    if table.streams and end - first > 128:
        aligned = first + (-(target + first) & 63)
        copy_bytes(target + first, table.data + first, aligned - first)
        first = aligned
        while first + 64 <= end:
            prefetch_far(table.data + first + RUN_AHEAD)
            stream(target + first, load(table.data + first, zeros(LANES)))
            first += 64
        fence()
    copy_bytes(target + first, table.data + first, end - first)


@helper
def _ids_of_shard(request_at: int, shard: int) -> Any:
    bounds = pointer(request_at + Request.at(request_at).bounds, np.int64)
    return bounds[shard], bounds[shard + 1]


@kernel
def apply_sparse(table_at: int, shard: int, parts: int, count: int, t: int, squares: int) -> None:
    table, total, pushed = local(Table.at(table_at)), 0, 0
    for index in range(count):
        first, end = _ids_of_shard(Part.nth(parts, index).request, shard)
        total += end - first
        pushed |= Part.nth(parts, index).pushes
    every_row = table.every_row and pushed and not squares
    if not total and not every_row:
        return
    mask = slots_for(total) - 1 if count > 1 or every_row else 0
    items = scratch(table, Item.SIZE * (total + _BATCH) + 8 * (3 * total + 1) + 4 * (mask + 1))
    distinct = pointer(address(Item.nth(items, total + _BATCH)), np.int64)
    pushes, places = address(distinct) + 8 * (total + 1), address(distinct) + 8 * (2 * total + 1)
    slots = pointer(places + 8 * total, np.int32)
    clear_bytes(address(slots), 4 * (mask + 1))
    clear_bytes(pushes, 8 * total)
    rows = _merge(table, shard, parts, count, items, total, distinct, pointer(pushes, np.int64), slots, mask)
    if not squares:
        call(table.locate, table_at, address(distinct) + 8, rows, places, TRAIN, pushes, t)
        for index in range(rows):
            item, row = Item.nth(items, index), pointer(places, np.int64)[index]
            item.weights, item.state = row if item.gradient else 0, row + table.state
    _run(table, items, rows, table.dim, squares)
    if every_row:
        _move_the_rest(table, shard, address(Item.nth(items, total)), distinct, pointer(pushes, np.int64), slots, mask)


@helper
def _merge(
    table: Table,
    shard: int,
    parts: int,
    count: int,
    items: int,
    spare: int,
    distinct: Any,
    pushes: Any,
    slots: Any,
    mask: int,
) -> int:
    """Makes an item for each distinct id, from the front. Its later gradients hang on it, and come from the back."""
    rows = 0
    for index in range(count):
        part = local(Part.nth(parts, index))
        first, end = _ids_of_shard(part.request, shard)
        ids = pointer(part.request + Request.at(part.request).ids, np.int64)
        gradients = part.request + Request.at(part.request).rows
        for at in range(first, end):
            slot = find_slot(slots, mask, distinct, ids[at]) if mask else 0
            row, gradient = slots[slot] - 1, (gradients + 4 * table.dim * at) * part.pushes
            if row < 0:
                row, rows = rows, rows + 1
                distinct[rows], slots[slot] = ids[at], rows if mask else 0
            if not pushes[row]:
                _set(Item.nth(items, row), gradient, part.share)
            elif gradient:
                spare -= 1
                _set(Item.nth(items, spare), gradient, part.share)
                _append(Item.nth(items, row), Item.nth(items, spare))
            pushes[row] += part.pushes
    return rows


@helper
def _move_the_rest(table: Table, shard: int, items: int, distinct: Any, pushes: Any, slots: Any, mask: int) -> None:
    """Updates, with no gradient, each row of the shard that got none."""
    keyed, waiting = Shard.nth(table.data, shard), 0
    steps = table.rows // table.shard_count + (1 << BLOCK_BITS) if table.kind == FIXED else keyed.capacity
    for step in range(steps):
        if table.kind == FIXED:
            key = (((step >> BLOCK_BITS) * table.shard_count + shard) << BLOCK_BITS) + (step & ((1 << BLOCK_BITS) - 1))
            row = table.data + key * table.stride if key < table.rows else 0
        else:
            entry = pointer(table.base + keyed.index, np.int64)
            key, row = entry[2 * step], row_of(table, entry[2 * step + 1])
        if row:
            position = slots[find_slot(slots, mask, distinct, key)]
            if not position or not pushes[position - 1]:
                item = Item.nth(items, waiting)
                item.weights, item.state, item.gradient = row, row + table.state, 0
                waiting += 1
        if waiting == _BATCH or step == steps - 1:
            _run(table, items, waiting, table.dim, 0)
            waiting = 0


@kernel
def read_sparse(table_at: int, request_at: int, first: int, end: int, may_create: int, must_copy: int) -> None:
    """Answers a pull for a range of its ids. Unless `must_copy`, its places point into the table itself.

    Where it may not create a row that the pull is due, it gives that row's first values and counts it as missing.
    """
    table, request = local(Table.at(table_at)), Request.at(request_at)
    ids, places = request_at + request.ids + 8 * first, pointer(request_at + request.places + 8 * first, np.int64)
    size, header, training = 4 * table.dim, Header.at(table.header), request.kind == PULL
    reply, mode = request_at + request.rows + size * first, TRAIN if training and may_create else FIND
    call(table.locate, table_at, ids, end - first, address(places), mode, 0, atomic_load(field(header, "updates")))
    due = training and not may_create and not table.admit and not (table.cap and header.held >= table.cap)
    for index in range(end - first):
        if not places[index]:
            places[index] = reply + size * index if due else table.template + table.stride
            if due:
                first_values(table, pointer(ids, np.int64)[index], places[index], size)
                request.missing += 1
    if must_copy:
        call(table.gather, 0, address(places), 0, end - first, table.dim, reply)
    for index in range(end - first):
        places[index] = (reply + size * index if must_copy else places[index]) - request_at
