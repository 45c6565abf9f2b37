"""Where workers wait for each other: steps, barriers and leaving, and in sync mode the pour.

The last to arrive leads. It looks into the reservoirs and opens a list of tasks, one for each shard, which it, the
waiting workers and the servers claim one by one. A task sums the shard's gradients in rank order, so the result does
not depend on who claims it.
"""

from time import CLOCK_MONOTONIC
from typing import Any

import numpy as np

from shmps.kernels import helper, kernel, pointer
from shmps.kernels.primitives import address, atomic_add, atomic_load, atomic_swap, call, field
from shmps.locks import EVERYONE, ring, spin_while, wait_while
from shmps.optimizers.rules import Hyper
from shmps.runtime.control import BARRIER, CHORES, LEAVE, LEFT, NEVER, STEP, Board, Meeting, Pour, Seat
from shmps.runtime.session import BOUNDED, TASK_BITS, Context, enter_gate, leave_gate, reservoir_of, table_at
from shmps.tables.apply import advance
from shmps.tables.records import DENSE, PUSH, Header, Lock, Part, Request
from shmps.tables.rows import scratch

# How a meeting ends. From YOUR_CHORES on: that plus a rank, whose chores come first.
STEPPED, ALL_MET, PARK, YOUR_CHORES = 0, 1, 2, 3
_WORTH_SHARING, _WORTH_WAKING = 4096, 200_000  # floats to update
_MOST_YIELDS, _SLOW_YIELD, _REST_AFTER_SLOW_YIELD = 32, 1_000_000, 20  # times, nanoseconds, a factor
_CLOCKS_A_STEP = 8
_MOST_VAIN_SPINS = 7  # in a row; each doubles the number of waits before the next
_FLOATS_PER_ID = 100  # what finding a row costs


@kernel
def pour(context_at: int) -> None:
    """Claims and runs tasks until none is left. Harmless at any other time."""
    context, done = Context.at(context_at), 0
    for turn in range(context.lanes):
        lane = (context.lane + turn) % context.lanes
        cursor, end = context.cursors + 64 * lane, pointer(context.lane_bounds, np.int64)[lane + 1]
        while atomic_load(cursor) < end:
            claimed = atomic_add(cursor, 1)
            if claimed >= end:
                break
            task = pointer(context.tasks, np.int64)[claimed]
            if Pour.nth(context.pours, task >> TASK_BITS).requests:
                _pour_shard(context, task >> TASK_BITS, task & ((1 << TASK_BITS) - 1))
            done += 1
    if done:
        ring(context.tasks_done, done, 1)


@helper
def _pour_shard(context: Context, number: int, shard: int) -> None:
    table, plan, meeting = table_at(context, number), Pour.nth(context.pours, number), Meeting.at(context.meeting)
    clips = plan.pushed and Hyper.at(table.hyper).clip_norm > 0
    if not clips if meeting.measuring else plan.serial and shard:
        return
    parts, count = scratch(context, Part.SIZE * plan.requests), 0
    for rank in range(context.workers):
        seat = Seat.nth(context.seats, rank)
        link = reservoir_of(context, rank)[number] if seat.intent & STEP else 0
        while link:
            part, request = Part.nth(parts, count), Request.at(context.requests + link)
            part.request, part.share = context.requests + link, seat.weight if table.averages else 1
            part.pushes = plan.pushed and request.kind == PUSH
            count, link = count + 1, request.next
    if meeting.measuring:
        lock = Lock.nth(table.locks, shard)
        lock.squares = 0
        call(table.apply, address(table), shard, parts, count, plan.t, field(lock, "squares"))
        return
    if plan.pushed:
        squares = 0.0
        for each in range(table.shard_count if clips else 0):
            squares += Lock.nth(table.locks, each).squares
        advance(table, plan.t, 1 / meeting.weight if table.averages else 1.0, squares)
        if context.is_server:
            atomic_add(field(Board.at(context.board), "served_pushes"), 1)
    for each in range(shard, table.shard_count if plan.serial else shard + 1):
        call(table.apply, address(table), each, parts, count, plan.t, 0)


@helper
def _survey(context: Context, number: int, weight: float) -> Any:
    """Decides a table's part in this step. Gives roughly how much work it is, and whether it clips by norm."""
    table, plan = table_at(context, number), Pour.nth(context.pours, number)
    requests, ids, pushed = 0, 0, False
    for rank in range(context.workers):
        link = reservoir_of(context, rank)[number] if Seat.nth(context.seats, rank).intent & STEP else 0
        while link:
            request = Request.at(context.requests + link)
            requests, ids, link = requests + 1, ids + request.count, request.next
            pushed |= request.kind == PUSH and weight > 0
        if requests and table.kind == DENSE:  # the others can only have the same, so the leader need not look
            requests = context.workers
            break
    plan.requests = requests if pushed or table.kind != DENSE else 0
    if not plan.requests:
        return 0, False
    header = Header.at(table.header)
    header.updates += pushed
    plan.t, plan.pushed, plan.serial = header.updates, pushed, 0 < table.cap - header.held < ids
    work = table.size // 4 + ids * (table.dim + _FLOATS_PER_ID)
    if table.every_row and table.kind != DENSE:
        work += _WORTH_WAKING
    return work + 1, pushed and Hyper.at(table.hyper).clip_norm > 0


@helper
def _share_out(context: Context, work: int) -> None:
    """Opens the tasks, and returns when all are done."""
    atomic_swap(context.tasks_done, 0)
    for lane in range(context.lanes):
        atomic_swap(context.cursors + 64 * lane, pointer(context.lane_bounds, np.int64)[lane])
    if context.servers_only or (context.spare_cpus and work >= _WORTH_WAKING):
        ring(context.server_bell, 1, EVERYONE if context.servers_only else context.spare_cpus)
    if not context.servers_only:
        if work >= _WORTH_SHARING:
            ring(context.meeting, 1, context.lanes - 1 if work >= _WORTH_WAKING else 0)
        call(context.pour, address(context))
    done = atomic_load(context.tasks_done)
    while done < context.task_count:
        wait_while(context.tasks_done, done, context.lock_spins)
        done = atomic_load(context.tasks_done)


@helper
def _join_norms(context: Context, weight: float) -> None:
    """Leaves the norm of all joint tables in each of them, as if it were that of its own summed gradient."""
    total = 0.0
    for writing in range(2):
        for number in range(context.table_count):
            table, plan = table_at(context, number), Pour.nth(context.pours, number)
            scale = weight * weight if table.averages else 1.0
            for shard in range(
                table.shard_count if plan.requests and plan.pushed and Hyper.at(table.hyper).joint else 0
            ):
                lock = Lock.nth(table.locks, shard)
                if writing:
                    lock.squares = 0.0 if shard else total * scale
                else:
                    total += lock.squares / scale


@helper
def _lead_step(context: Context, meeting: Meeting, weight: float) -> None:
    enter_gate(context)
    seat, work, clips = Seat.nth(context.seats, context.rank), 0, False
    for number in range(context.table_count):
        more, this_clips = _survey(context, number, weight)
        work, clips = work + more, clips | this_clips
    meeting.weight = weight
    for measuring in range(np.int64(clips) if work else -1, -1, -1):
        meeting.measuring = measuring
        seat.leading += _nanoseconds(context)
        _share_out(context, work)
        seat.leading -= _nanoseconds(context)
        if measuring:
            _join_norms(context, weight)
    meeting.steps += 1
    leave_gate(context)


@helper
def _lead(context: Context, meeting: Meeting) -> int:
    intents, staying, weight = 0, 0, 0.0
    for rank in range(context.workers):
        seat = Seat.nth(context.seats, rank)
        if seat.intent & CHORES:
            return YOUR_CHORES + rank
        intents, staying = intents | seat.intent, staying + (seat.intent == STEP)
        weight += seat.weight if seat.intent & STEP else 0.0
    if intents & STEP:
        _lead_step(context, meeting, weight)
    for rank in range(context.workers if intents & (LEAVE | BARRIER) else 0):
        seat = Seat.nth(context.seats, rank)
        if seat.intent & LEAVE:
            seat.intent = LEFT
            meeting.live -= 1
        elif seat.intent == BARRIER and not intents & STEP:
            seat.intent = 0  # before anyone goes on: a worker that is slow to wake still bounds the others' staleness
    board = Board.at(context.board)
    # A worker at a barrier is not at the end of a step, so the cut waits.
    if staying and not intents & BARRIER and (board.cut_wanted or meeting.steps >= board.next_cut):
        return PARK
    return STEPPED if intents & STEP else ALL_MET


@helper
def _nanoseconds(context: Context) -> Any:
    call("clock_gettime", CLOCK_MONOTONIC, field(context, "seconds"))
    return context.seconds * 1_000_000_000 + context.nanoseconds


@helper
def _give_way(context: Context, rung: int) -> None:
    """With more workers than CPUs and short steps, yielding is far cheaper than sleeping and being woken.

    It hands a whole time slice to any busy neighbour, though, so after a slow yield this worker sleeps for a while.
    """
    started = _nanoseconds(context)
    if started < context.no_yield_until:
        return
    for _ in range(_MOST_YIELDS):
        if atomic_load(context.meeting) != rung:
            return
        call("sched_yield")
        waited = _nanoseconds(context) - started
        if waited > _SLOW_YIELD:
            context.no_yield_until = started + min(_REST_AFTER_SLOW_YIELD * waited, 1_000_000_000)
            return


@helper
def _wait_for_others(context: Context, bell: int, rung: int) -> None:
    """On a busy host the awaited worker may need this very CPU, so spins that keep failing are tried ever less."""
    if atomic_load(bell) != rung:
        return
    if context.waits_without_spin:
        context.waits_without_spin -= 1
    elif spin_while(bell, rung, context.spins):
        context.vain_spins = 0
        return
    else:
        context.waits_without_spin = (1 << context.vain_spins) - 1
        context.vain_spins = min(context.vain_spins + 1, _MOST_VAIN_SPINS)
    wait_while(bell, rung, 0)


@helper
def _attend(context: Context, meeting: Meeting) -> int:
    number, live, rung = meeting.number, meeting.live, atomic_load(context.meeting)
    if atomic_add(context.arrivals, 1) + 1 == live:
        atomic_swap(context.arrivals, 0)
        seat, started = Seat.nth(context.seats, context.rank), _nanoseconds(context)
        meeting.outcome = _lead(context, meeting)
        seat.leading += _nanoseconds(context) - started
        atomic_add(field(meeting, "number"), 1)
        ring(context.meeting, 1, EVERYONE)
    while atomic_load(field(meeting, "number")) == number:
        if context.crowded:
            _give_way(context, rung)
        _wait_for_others(context, context.meeting, rung)
        rung = atomic_load(context.meeting)
        if context.pour and not context.servers_only and atomic_load(field(meeting, "number")) == number:
            call(context.pour, address(context))
    return meeting.outcome


@kernel
def meet(context_at: int, intent: int, weight: float) -> int:
    """Waits for the other live workers. One at a barrier sits out the steps of the others."""
    context = Context.at(context_at)
    seat, meeting = Seat.nth(context.seats, context.rank), Meeting.at(context.meeting)
    seat.weight, seat.intent = weight, intent
    if context.mode == BOUNDED:
        ring(context.clocks_moved, 1, EVERYONE)
    while True:
        outcome = _attend(context, meeting)
        if seat.intent == LEFT:  # later meetings go on without it, and may have changed the outcome
            return ALL_MET
        if outcome == YOUR_CHORES + context.rank:
            return YOUR_CHORES
        if outcome == ALL_MET or (outcome < YOUR_CHORES and intent & STEP):
            break
    if intent & STEP:
        seat.clock += 1
        _empty_reservoir(context)
    seat.intent = 0
    return outcome


@helper
def _empty_reservoir(context: Context) -> None:
    reservoir = reservoir_of(context, context.rank)
    for number in range(context.table_count):
        link, reservoir[number] = reservoir[number], 0
        while link and Request.at(context.requests + link).linked:
            request = Request.at(context.requests + link)
            link, request.next, request.linked = request.next, 0, 0


@kernel
def keep_pace(context_at: int, steps: int) -> int:
    """Ends so many async steps, and waits while this worker is too far ahead. Gives STEPPED or PARK."""
    context = Context.at(context_at)
    seat, board = Seat.nth(context.seats, context.rank), Board.at(context.board)
    clock = atomic_add(field(seat, "clock"), steps) + steps
    if context.mode == BOUNDED:
        ring(context.clocks_moved, 1, EVERYONE)
    # With many workers, reading all their clocks in every step would keep those cache lines on the move.
    stride = 1 if context.mode == BOUNDED or board.next_cut < NEVER else 1 + context.workers // _CLOCKS_A_STEP
    if clock % stride and not board.cut_wanted:
        return STEPPED
    while True:
        rung, slowest, total, intents = atomic_load(context.clocks_moved), clock, 0, 0
        for rank in range(context.workers):
            other = Seat.nth(context.seats, rank)
            theirs, intent = atomic_load(field(other, "clock")), atomic_load(field(other, "intent"))
            slowest, total, intents = slowest if intent else min(slowest, theirs), total + theirs, intents | intent
        if not intents & BARRIER and (board.cut_wanted or total >= board.next_cut):
            return PARK
        seat.held_back = context.mode == BOUNDED and clock - slowest > context.staleness
        if not seat.held_back:
            seat.most_staleness = max(seat.most_staleness, clock - slowest)
            seat.total_staleness += (clock - slowest) * stride
            return STEPPED
        _wait_for_others(context, context.clocks_moved, rung)
