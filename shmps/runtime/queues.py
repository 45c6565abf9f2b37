"""Requests on their way from a worker to the shards.

Each worker has a queue in shared memory that only it writes. It puts a request's parts there, one for each table,
and waits until they are served. Since it would only wait, by default it serves them itself. A sync push goes into the
worker's reservoir instead, until the pour.
"""

import numpy as np

from shmps.kernels import helper, kernel, pointer
from shmps.kernels.primitives import address, atomic_add, atomic_load, atomic_swap, call, field
from shmps.locks import EVERYONE, acquire, release, ring, wait_while
from shmps.optimizers.rules import Hyper
from shmps.runtime.control import Board, Seat
from shmps.runtime.session import SYNC, Context, enter_gate, leave_gate, reservoir_of, table_at
from shmps.tables.apply import advance, read_dense
from shmps.tables.records import DENSE, FIXED, PULL, PUSH, TOUCH, Header, Lock, Part, Request, Table
from shmps.tables.rows import scratch


@helper
def _add_to_reservoir(context: Context, request: Request, kind: int) -> None:
    reservoir, tails = reservoir_of(context, context.rank), pointer(context.tails, np.int64)
    offset, dense = address(request) - context.requests, table_at(context, request.table).kind == DENSE
    if not reservoir[request.table]:
        reservoir[request.table], tails[request.table] = offset, address(request)
    elif not dense and not request.linked:  # a dense table's later pushes were added to the first
        Request.at(tails[request.table]).next, tails[request.table] = offset, address(request)
    if not dense:
        request.kind = request.linked = kind


@kernel
def submit(context_at: int, requests_at: int, count: int, kind: int) -> None:
    """Sends the requests at these addresses, and returns when they are served or in the reservoir."""
    context, requests = Context.at(context_at), pointer(requests_at, np.int64)
    if context.mode == SYNC and kind == PUSH:
        for index in range(count):
            _add_to_reservoir(context, Request.at(requests[index]), PUSH)
        return
    seat, queue = Seat.nth(context.seats, context.rank), context.queues + 8 * context.row_words * context.rank
    for index in range(count):
        request = Request.at(requests[index])
        request.kind, request.missing = kind, 0
        pointer(queue, np.int64)[index] = requests[index] - context.requests
    if context.mode != SYNC:
        enter_gate(context)
    if context.servers_only:
        served = atomic_load(field(seat, "served"))
        atomic_swap(field(seat, "queued"), count)
        ring(context.server_bell, 1, EVERYONE)
        wait_while(field(seat, "served"), served, context.spins)
    else:
        call(context.serve, context_at, context.rank, count)
    if context.mode != SYNC:
        leave_gate(context)
    for index in range(count):
        request = Request.at(requests[index])
        if request.missing or request.linked:
            _add_to_reservoir(context, request, TOUCH)


@kernel
def serve(context_at: int, rank: int, count: int) -> None:
    """Serves what a worker's queue holds. In sync mode that is only reads, and between pours they need no lock."""
    context = Context.at(context_at)
    queue, part = pointer(context.queues + 8 * context.row_words * rank, np.int64), Part.at(scratch(context, Part.SIZE))
    part.share, part.pushes, joint = 1, 1, 0.0
    for index in range(count):
        part.request = context.requests + queue[index]
        table = table_at(context, Request.at(part.request).table)
        if Request.at(part.request).kind == PUSH and Hyper.at(table.hyper).joint:
            joint += _squared_norm(table, part)
    for index in range(count):
        request = Request.at(context.requests + queue[index])
        table, squares = table_at(context, request.table), joint
        part.request = address(request)
        if not Hyper.at(table.hyper).joint:
            squares = _squared_norm(table, part) if request.kind == PUSH else 0.0
        if table.kind == DENSE:
            _serve_dense(context, table, request, part, squares)
        elif context.mode == SYNC:
            call(table.read, address(table), address(request), 0, request.count, 0, context.is_server)
        else:
            _serve_sparse(context, table, request, part, squares, rank)


@helper
def _squared_norm(table: Table, part: Part) -> float:
    squares = pointer(address(part) + Part.SIZE, np.float64)  # scratch comes in whole cache lines
    squares[0] = 0
    for shard in range(table.shard_count if Hyper.at(table.hyper).clip_norm > 0 else 0):
        call(table.apply, address(table), shard, address(part), 1, 0, address(squares))
    return float(squares[0])


@helper
def _next_update(table: Table, squares: float) -> int:
    t = atomic_add(field(Header.at(table.header), "updates"), 1) + 1
    advance(table, t, 1.0, squares)
    return int(t)


@helper
def _serve_dense(context: Context, table: Table, request: Request, part: Part, squares: float) -> None:
    """Takes each lock before it lets go of the last. Requests then follow each other through the shards without
    overtaking, so each sees the whole table at one moment, and still several are at work at once."""
    locks, pushes = context.mode != SYNC, request.kind == PUSH
    reply = request.mirror if pushes else request.rows
    if locks:
        acquire(table.locks, context.lock_spins)
    t = _next_update(table, squares) if pushes else 0
    # Where workers share CPUs, each lock on the way may cost a sleep, so one lock stands for several shards.
    span = max(1, table.shard_count // (2 * context.lanes)) if context.crowded else 1
    for first in range(0, table.shard_count, span):
        for shard in range(first, min(first + span, table.shard_count)):
            if pushes:
                call(table.apply, address(table), shard, address(part), 1, t, 0)
            if reply:
                read_dense(table, shard, address(request) + reply)
        if locks:
            if first + span < table.shard_count:
                acquire(table.locks + Lock.SIZE * (first + span), context.lock_spins)
            release(table.locks + Lock.SIZE * first)


@helper
def _serve_sparse(context: Context, table: Table, request: Request, part: Part, squares: float, rank: int) -> None:
    bounds, pushes = pointer(address(request) + request.bounds, np.int64), request.kind == PUSH
    t = _next_update(table, squares) if pushes else 0
    for turn in range(table.shard_count):
        shard = (turn + rank * table.shard_count // context.workers) & (table.shard_count - 1)
        if bounds[shard] < bounds[shard + 1] or (pushes and table.every_row):
            acquire(table.locks + Lock.SIZE * shard, context.lock_spins)
            if pushes:
                call(table.apply, address(table), shard, address(part), 1, t, 0)
            else:
                may_create = request.kind == PULL and table.kind != FIXED
                call(table.read, address(table), address(request), bounds[shard], bounds[shard + 1], may_create, 1)
            release(table.locks + Lock.SIZE * shard)


@kernel
def attend_queues(context_at: int) -> None:
    """A server's life: the queues of its workers, and its share of each pour."""
    context = Context.at(context_at)
    board = Board.at(context.board)
    while context.is_server:
        rung = atomic_load(context.server_bell)
        for rank in range(context.rank, context.workers, context.servers):
            seat = Seat.nth(context.seats, rank)
            count = atomic_load(field(seat, "queued"))
            if count:
                call(context.serve, context_at, rank, count)
                first = pointer(context.queues + 8 * context.row_words * rank, np.int64)[0]
                pushed = Request.at(context.requests + first).kind == PUSH
                atomic_add(field(board, "served_pushes") if pushed else field(board, "served_pulls"), 1)
                seat.queued = 0
                ring(field(seat, "served"), 1, 1)
        if context.pour:
            call(context.pour, context_at)
        wait_while(context.server_bell, rung, context.spins)


@kernel
def hold_table(context_at: int, number: int, hold: bool) -> None:
    """Takes or lets go of a whole table, for a change made from Python."""
    context = Context.at(context_at)
    table = table_at(context, number)
    if hold:
        enter_gate(context)
    for shard in range(table.shard_count):
        if hold:
            acquire(table.locks + Lock.SIZE * shard, 0)
        else:
            release(table.locks + Lock.SIZE * shard)
    if not hold:
        leave_gate(context)
