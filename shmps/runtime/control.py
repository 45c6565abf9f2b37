"""The shared words that coordinate one attempt at a job. After a death they are all made anew."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shmps import linux
from shmps.memory import LINE, Arena, round_up
from shmps.structs import Struct, address_of

# What a worker has come to a meeting for.
STEP, BARRIER, LEAVE, CHORES, LEFT = 1, 2, 4, 8, 16
NEVER = 2**62


class Bell(Struct, align=LINE):
    """See `locks.wait_while`."""

    value: int
    sleepers: int


class Board(Struct, align=LINE):
    cut_wanted: int  # by the scheduler: workers are to park at the end of their next step
    next_cut: int  # by the scheduler: or once the job has made this many steps
    stop_asked: int  # by any child that got SIGTERM
    served_pulls: int  # by servers, atomically
    served_pushes: int


class Meeting(Struct, align=LINE):
    """Begins with a bell. The rest is written by the leader, the last worker to arrive."""

    value: int
    sleepers: int
    number: int  # of meetings that have ended
    outcome: int
    live: int
    steps: int
    measuring: int  # this round of the pour only finds gradient norms
    weight: float  # of the step


class Seat(Struct, align=LINE):
    """Written by its worker, but for `intent`, which the leader resets as a meeting ends, and `served`."""

    intent: int  # 0 while it is not at a meeting
    weight: float
    busy: int  # it is changing tables, and a snapshot must wait
    clock: int  # its steps
    held_back: int  # it is waiting for the slowest worker
    most_staleness: int
    total_staleness: int
    queued: int  # how many requests its queue holds
    served: int  # a bell, rung by its server
    served_sleepers: int
    started: int  # its function has begun
    parked: int
    leading: int  # nanoseconds for which it alone was at work, as the leader of meetings


class Pour(Struct):
    """What the leader found in one table's reservoir."""

    requests: int
    t: int
    pushed: int
    serial: int  # the cap may be reached in this step, so one process takes the shards in order


class Places(NamedTuple):
    """Offsets in the control arena."""

    board: int
    gate: int  # a bell: 1 while a snapshot is being copied
    arrivals: int
    meeting: int
    tasks_done: int  # a bell
    clocks_moved: int  # a bell
    server_bell: int
    cursors: int  # a line for each lane: its next task
    seats: int
    reservoirs: int  # for each worker and table, the offset of the first pending request
    queues: int  # for each worker, the offsets of the requests that it wants served
    pours: int
    locks: int


def words_per_worker(tables: int) -> int:
    return round_up(tables + 1, LINE // 8)


def lay_out(arena: Arena, clocks: list[int], tables: int, shards: int, lanes: int, steps: int) -> Places:
    by_worker = len(clocks) * 8 * words_per_worker(tables)
    sizes = [
        *[LINE] * 7,
        lanes * LINE,
        len(clocks) * Seat.SIZE,
        by_worker,
        by_worker,
        tables * Pour.SIZE,
        shards * LINE,
    ]
    places = Places(*map(arena.allocate, sizes))
    control = Control(arena, places, len(clocks), sync=True)
    control.board.next_cut, control.meeting.live, control.meeting.steps = NEVER, len(clocks), steps
    for seat, clock in zip(control.seats, clocks, strict=True):
        seat.clock = clock
    for lane in range(lanes):
        Bell.nth(arena.base + places.cursors, lane).value = NEVER
    return places


class Control:
    """The same words, seen from Python."""

    def __init__(self, arena: Arena, places: Places, workers: int, sync: bool) -> None:
        self.arena, self.places, self.is_sync = arena, places, sync
        self.board, self.meeting = Board.at(arena.base + places.board), Meeting.at(arena.base + places.meeting)
        self.seats = [Seat.nth(arena.base + places.seats, rank) for rank in range(workers)]
        self._gate = Bell.at(arena.base + places.gate)

    @property
    def steps(self) -> int:
        """The job's steps: the common ones in sync mode, else those of all workers together."""
        return self.meeting.steps if self.is_sync else sum(seat.clock for seat in self.seats)

    def close_gate(self) -> None:
        """Returns once every push is wholly in the tables or wholly out, and keeps it so."""
        self._gate.value = 1
        linux.wake_all(address_of(self._gate))  # a full memory barrier, which Python has no other way to ask for
        while any(seat.busy for seat in self.seats):
            time.sleep(2e-5)

    @contextmanager
    def standing_still(self) -> Iterator[None]:
        self.close_gate()
        try:
            yield
        finally:
            self._gate.value = 0
            linux.wake_all(address_of(self._gate))
