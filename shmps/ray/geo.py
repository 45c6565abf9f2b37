"""The geo rule, on rows that are given by their addresses.

A host has weights x and their base b. It sends x - b and sets b = x. The shared copy s adds the changes. On receiving
s, the host sets x += s - b and b = s, so what it learned meanwhile stays.
"""

import math
from typing import Any

import numpy as np

from shmps.kernels import F32, I64, U8, Struct, helper, kernel, mul_high, pointer, prefetch
from shmps.kernels.primitives import local
from shmps.tables.index import first_values
from shmps.tables.records import Table

_AHEAD = 16
_SCRAMBLE = 0x2545F4914F6CDD1D
SEVERAL = -1  # in place of 1 + the one host that changed a row
SHARED_STATE = ("touches", "changed")  # one float of each after a row of the shared copy


class Derivation(Struct):
    """How FTRL makes a weight from z and n, which lie so many bytes after it. A rate of 0 stands for other rules."""

    rate: float
    power: float
    l1: float
    l2: float
    n: int
    z: int


@helper
def _row(rows: I64, index: int) -> Any:
    prefetch(rows[min(index + _AHEAD, len(rows) - 1)])
    return pointer(rows[index], np.float32)


@kernel
def order_by_owner(ids: I64, keyed: bool, order: I64, ends: I64) -> None:
    """A stable counting sort. `ends` has a zero for each host, and one more."""
    hosts = len(ends) - 1
    for key in ids:
        ends[1 + (mul_high(key * _SCRAMBLE, hosts) if keyed else key % hosts)] += 1
    for owner in range(hosts):
        ends[owner + 1] += ends[owner]
    for index in range(len(ids)):
        owner = mul_high(ids[index] * _SCRAMBLE, hosts) if keyed else ids[index] % hosts
        order[ends[owner]] = index
        ends[owner] += 1


@kernel
def find_bases(table_at: int, ids: I64, own: I64, mirror: int, bases: I64) -> None:
    """A keyed row never moves, so its base lies at the same place in a mirror of the arena, with no index to search.

    The float after a base says whether it is filled in. A new row's is its first values.
    """
    table = local(Table.at(table_at))
    for index in range(len(own)):
        bases[index] = mirror + (own[index] - table.base) // table.stride * 4 * (table.dim + 1)
    for index in range(len(own)):
        base = _row(bases, index)
        if not base[table.dim]:
            first_values(table, ids[index], bases[index], 4 * table.dim)
            base[table.dim] = 1


@kernel
def take_changes(own: I64, bases: I64, dim: int, changes: F32, kept: I64) -> int:
    """Lists the rows that differ from their base, and their changes. So a row that is given twice is listed once."""
    count = 0
    for index in range(len(own)):
        x, b, moved = _row(own, index), _row(bases, index), False
        for column in range(dim):
            moved |= x[column] != b[column]
            changes[count * dim + column], b[column] = x[column] - b[column], x[column]
        kept[count] = index
        count += moved
    return count


@kernel
def receive(own: I64, bases: I64, dim: int, shared: F32, derivation_at: int) -> None:
    rule = Derivation.at(derivation_at)
    for index in range(len(own)):
        x, b = _row(own, index), _row(bases, index)
        for column in range(dim):
            s = shared[index * dim + column]
            if s != b[column]:
                x[column], b[column] = s + (x[column] - b[column]), s
                if rule.rate:
                    _restate(own[index] + 4 * column, rule)


@helper
def _restate(weight_at: int, rule: Derivation) -> None:
    """Sets z so that FTRL's next update starts from this weight, and not from its own."""
    w, n, z = (
        pointer(weight_at, np.float32)[0],
        pointer(weight_at + rule.n, np.float32),
        pointer(weight_at + rule.z, np.float32),
    )
    if w:
        z[0] = -w * (math.pow(n[0], rule.power) / rule.rate + 2 * rule.l2) - math.copysign(rule.l1, w)
    else:
        z[0] = min(max(z[0], -rule.l1), rule.l1)


@kernel
def count_touches(rows: I64, dim: int, touches: int, host: int, fresh: I64) -> int:
    """Lists the rows that had not changed since the hosts last settled, and marks them."""
    count = 0
    for index in range(len(rows)):
        row, fresh[count] = _row(rows, index), index
        count += row[dim + 1] == 0
        row[dim], row[dim + 1] = row[dim] + touches, host if row[dim + 1] == 0 or row[dim + 1] == host else SEVERAL
    return count


@kernel
def add_changes(rows: I64, dim: int, changes: F32, divisor: float) -> None:
    """A divisor of 0 stands for the hosts that touched the row."""
    for index in range(len(rows)):
        row = _row(rows, index)
        by = np.float32(divisor) if divisor else row[dim]
        for column in range(dim):
            row[column] += changes[index * dim + column] / by


@kernel
def read_news(rows: I64, dim: int, host: int, out: F32, chosen: U8) -> int:
    """Marks the rows that this host did not change alone, and lists their weights. Clears the touches of all."""
    count = 0
    for index in range(len(rows)):
        row = _row(rows, index)
        row[dim], chosen[index] = 0, row[dim + 1] != host
        if chosen[index]:
            for column in range(dim):
                out[count * dim + column] = row[column]
            count += 1
    return count


@kernel
def clear_marks(rows: I64, dim: int) -> None:
    for index in range(len(rows)):
        _row(rows, index)[dim + 1] = 0


KERNELS = (order_by_owner, find_bases, take_changes, receive, count_touches, add_changes, read_news, clear_marks)
