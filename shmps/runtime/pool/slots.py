"""The task slots in shared memory. No lock guards them, so a worker may die at any instruction.

A slot's `state` says whose turn it is to write it: the coordinator's (IDLE, DONE), nobody's (a negative ticket, while
it is queued), or that of the worker whose pid it holds. Claiming and owning are thus one atomic swap.
"""

import os
from time import CLOCK_MONOTONIC
from typing import Any, NamedTuple

import numpy as np

from shmps.kernels import I64, Struct, helper, kernel, pointer
from shmps.kernels.primitives import atomic_add, atomic_load, atomic_swap, call, compare_and_swap, field
from shmps.linux import FUTEX_CALL, FUTEX_WAIT, FUTEX_WAKE
from shmps.locks import EVERYONE, ring, wait_while
from shmps.memory import LINE, Arena, round_up
from shmps.segments import Segments, open_private
from shmps.structs import address_of

IDLE, DONE = 0, 1
DOOMED = 1 << 40  # beside a pid: the worker is about to be killed, and may not finish
RETURNED, RAISED = 0, 1
_NOTE_ROOM = 512
_TICK = 20_000_000  # nanoseconds


class Task(Struct, align=LINE):
    state: int
    key: int
    version: int  # of the model, in the store
    noted: int  # the bytes of a note that goes with it: first to the worker, and then back
    started: int
    ended: int
    outcome: int
    value: float


class Layout(NamedTuple):
    """Offsets in the pool's arena."""

    bell: int  # rung for each change of `posted` or `closed`
    posted: int
    closed: int
    cursor: int  # no task before this one is still queued
    finished: int  # a count that only serves to wake the coordinator, once it reaches `wanted`
    wanted: int
    queue: int  # the slot of each posted task, as a ring
    tasks: int
    notes: int
    buffers: int  # one for each slot, for what a task gives back
    common: int  # for whatever the coordinator has for all workers
    slots: int
    buffer_bytes: int


class _Context(Struct):
    """The same places as addresses, private to a process."""

    bell: int
    posted: int
    closed: int
    cursor: int
    finished: int
    wanted: int
    queue: int
    tasks: int
    count: int
    pid: int
    seconds: int  # with the next, a timespec
    nanoseconds: int


def lay_out(arena: Arena, count: int, buffer_bytes: int, common_bytes: int) -> Layout:
    buffer_bytes = round_up(buffer_bytes, LINE)
    sizes = [*[LINE] * 6, 8 * count, Task.SIZE * count, _NOTE_ROOM * count, buffer_bytes * count, common_bytes]
    return Layout._make([*map(arena.allocate, sizes), count, buffer_bytes])


class Slots:
    """One process's view of them."""

    def __init__(self, segments: Segments, places: tuple[int, ...]) -> None:
        self._segments, self._layout = segments, (layout := Layout(*places))
        self._arena = arena = Arena.open(segments.path("pool"), movable=True)
        addresses = {name: arena.base + getattr(layout, name) for name in Layout._fields[:8]}
        self._context = _Context.new(count=layout.slots, pid=os.getpid(), **addresses)
        self.address = address_of(self._context)
        self.tasks = [Task.nth(arena.base + layout.tasks, slot) for slot in range(layout.slots)]
        self._notes = arena.array(layout.notes, np.uint8, (layout.slots * _NOTE_ROOM,)).data
        self.records = arena.array(layout.tasks, np.int64, (layout.slots, Task.SIZE // 8))

    def buffers(self, dtype: Any, length: int) -> Any:
        """A row for each slot."""
        layout = self._layout
        strides = (layout.buffer_bytes, np.dtype(dtype).itemsize)
        return self._arena.array(layout.buffers, dtype, (layout.slots, length), strides)

    def common(self, dtype: Any, length: int) -> Any:
        return self._arena.array(self._layout.common, dtype, (length,))

    def write_note(self, slot: int, note: bytes) -> None:
        """A long one is a segment of its own: a worker that died while it grew an arena would leave that broken."""
        if len(note) <= _NOTE_ROOM:
            self._notes[slot * _NOTE_ROOM :][: len(note)] = note
        else:
            path = self._segments.path(f"note-{slot}")
            with open(path, "wb", opener=lambda name, flags: open_private(name, flags & ~os.O_TRUNC)) as file:
                file.write(note)
        self.tasks[slot].noted = len(note)

    def take_note(self, slot: int) -> bytes:
        size, self.tasks[slot].noted = self.tasks[slot].noted, 0
        if size <= _NOTE_ROOM:
            return bytes(self._notes[slot * _NOTE_ROOM :][:size])
        with open(self._segments.path(f"note-{slot}"), "rb") as file:
            return file.read(size)


@helper
def _now(context: _Context) -> Any:
    call("clock_gettime", CLOCK_MONOTONIC, field(context, "seconds"))
    return context.seconds * 1_000_000_000 + context.nanoseconds


@kernel
def post(context_at: int, slots: I64, keys: I64, versions: I64) -> None:
    context = _Context.at(context_at)
    first = atomic_load(context.posted)
    for index in range(len(slots)):
        task = Task.nth(context.tasks, slots[index])
        task.key, task.version, task.started, task.state = keys[index], versions[index], 0, -1 - first - index
        pointer(context.queue, np.int64)[(first + index) % context.count] = slots[index]
    atomic_add(context.posted, len(slots))
    ring(context.bell, 1, len(slots))


@kernel
def claim(context_at: int, patience: int) -> int:
    """Waits for a task, and gives its slot; or -1 once the pool is closed.

    For `patience` nanoseconds it only yields. Workers that all sleep are often woken onto one CPU.
    """
    context, until = _Context.at(context_at), 0
    while True:
        rung, number = atomic_load(context.bell), atomic_load(context.cursor)
        if atomic_load(context.closed):
            return -1
        if number >= atomic_load(context.posted):
            until = until or _now(context) + patience
            if _now(context) < until:
                call("sched_yield")
            else:
                wait_while(context.bell, rung, 0)
            continue
        slot: int = pointer(context.queue, np.int64)[number % context.count]
        task = Task.nth(context.tasks, slot)
        won = compare_and_swap(field(task, "state"), -1 - number, context.pid)
        compare_and_swap(context.cursor, number, number + 1)  # by the losers too, as the winner may die first
        if won:
            task.started = _now(context)
            return slot


@kernel
def finish(context_at: int, slot: int, outcome: int, value: float) -> int:
    """Gives 0 if the task was taken away meanwhile."""
    context = _Context.at(context_at)
    task = Task.nth(context.tasks, slot)
    task.outcome, task.value, task.ended = outcome, value, _now(context)
    if not compare_and_swap(field(task, "state"), context.pid, DONE):
        return 0
    if atomic_add(context.finished, 1) + 1 >= atomic_load(context.wanted):
        call("syscall", FUTEX_CALL, context.finished, FUTEX_WAKE, 1, 0)
    return 1


@kernel
def collect(context_at: int, found: I64, wanted: int) -> int:
    """Lists the slots that are done, as soon as there are `wanted` of them or else after a tick."""
    context, count = _Context.at(context_at), 0
    deadline = _now(context) + _TICK
    while True:
        finished = atomic_load(context.finished)
        for slot in range(context.count):
            state = field(Task.nth(context.tasks, slot), "state")
            if atomic_load(state) == DONE:
                atomic_swap(state, IDLE)
                found[count] = slot
                count += 1
        left = deadline - _now(context)
        if count >= wanted or left <= 0:
            return count
        atomic_swap(context.wanted, finished + wanted - count)
        context.seconds, context.nanoseconds = 0, left
        call("syscall", FUTEX_CALL, context.finished, FUTEX_WAIT, finished, field(context, "seconds"))


@kernel
def withdraw(context_at: int, slot: int) -> int:
    """Gives IDLE if the task was still queued, the pid of a worker that must now be killed, or else DONE."""
    context = _Context.at(context_at)
    state = field(Task.nth(context.tasks, slot), "state")
    while True:
        seen = atomic_load(state)
        if 0 <= seen <= DONE or seen >= DOOMED:
            return DONE
        if compare_and_swap(state, seen, IDLE if seen < 0 else seen | DOOMED):
            return int(max(seen, IDLE))


@kernel
def close(context_at: int) -> None:
    context = _Context.at(context_at)
    atomic_swap(context.closed, 1)
    ring(context.bell, 1, EVERYONE)


KERNELS = (post, claim, finish, collect, withdraw, close)
