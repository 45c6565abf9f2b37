"""The scheduler process: who is still at work, when to take snapshots and checkpoints, and who is holding things up.

It stays off the path of an ordinary step. For a cut it sets a flag; each worker then parks at the end of a step and
sends its record, the server copies the tables, and all go on while the server saves the copy.
"""

import time
from collections import deque
from multiprocessing.connection import wait
from typing import Any, cast

from shmps.errors import InputError
from shmps.runtime.child import Link, wait_for_the_end
from shmps.runtime.control import BARRIER, LEAVE, LEFT, NEVER, Control
from shmps.runtime.events import Ending, Lost, Notice
from shmps.runtime.plan import Plan, marks
from shmps.snapshots.desk import Desk
from shmps.snapshots.recovery import Best, Cut

_TICK = 0.02
_STALL_SECONDS = 10.0
_PATIENCE = 2.0  # how long parked async workers first wait for the rest
_STOP_PATIENCE = 10.0
_CHECKPOINT_REST = 30  # times the last one's cost, before another is taken unasked
_MOST_STRETCH = 30  # of checkpoint_seconds
_LIKELY_BYTES_A_SECOND = 250e6  # for the cost of the first one


def run(plan: Plan, rank: int, launcher: Link, server: Link, *workers: Link) -> None:
    Scheduler(plan, launcher, server, list(workers)).run()


class Scheduler:
    def __init__(self, plan: Plan, launcher: Link, server: Link, workers: list[Link]) -> None:
        self._plan, self._settings, self._control = plan, plan.settings, plan.open_control()
        self._launcher, self._server, self._workers = launcher, server, workers
        self._desk, self._stalls = Desk(plan.segments), _StallWatch()
        self._waiting: dict[int, tuple[Any, ...]] = {}  # the message of each worker that awaits an answer
        self._finished: dict[int, bytes | None] = {}  # their last records
        self._orders: deque[int] = deque()  # that the server has yet to finish, with the reader's ticket if any
        self.lost: deque[Lost] = deque()  # for a pool's coordinator
        self._number, self._best = plan.next_cut, plan.best
        self._parked_since = self._stop_by = 0.0
        self._late: dict[int, int] = {}  # the clocks of the async workers for whom a cut was put off
        self._patience = _PATIENCE
        self._saving = False  # the last cut was not just a best one, which must not put checkpoints off
        self._next_checkpoint, self._preparing = time.monotonic() + self._settings.checkpoint_seconds, 0.0
        self._rest_after(plan.open("tables").size / _LIKELY_BYTES_A_SECOND)
        self._checkpoint_step, self._snapshot_step = marks(plan.settings, plan.first_step)

    def run(self) -> None:
        while len(self._finished) < len(self._workers):
            active = [worker for rank, worker in enumerate(self._workers) if rank not in self._finished]
            for link in cast(list[Link], wait([self._launcher, self._server, *active], _TICK)):  # type: ignore[list-item]
                self._hear(link, link.receive())
            self._answer_workers()
            self._keep_time()
        self._end(self._make_cut(self._finished), saved=False)

    def _hear(self, link: Link, message: tuple[Any, ...]) -> None:
        if isinstance(message, Lost):
            self.lost.append(message)
        elif link is self._launcher:
            self._control.board.stop_asked = 1
        elif link is self._server:
            self._hear_server(*message)
        elif message[0] == "finished":
            self._finished[self._workers.index(link)] = message[1]
        else:
            self._late = {} if message[0] == "asked" else self._late  # then all of them come
            self._parked_since = self._parked_since if self._waiting else time.monotonic()
            self._waiting[self._workers.index(link)] = message

    def _hear_server(self, _: str, order: str, seconds: float) -> None:
        ticket = self._orders.popleft()
        if order == "prepare":
            self._control.board.cut_wanted, self._preparing = 1, seconds
        elif order == "cut" and self._saving:
            self._rest_after(self._preparing + seconds)
            self._preparing = 0.0
        elif ticket:
            self._desk.answer(ticket)

    def _rest_after(self, cost: float) -> None:
        rest = min(_CHECKPOINT_REST * cost, _MOST_STRETCH * self._settings.checkpoint_seconds)
        self._next_checkpoint = max(self._next_checkpoint, time.monotonic() + rest)

    def _order(self, *order: Any, ticket: int = 0) -> None:
        self._orders.append(ticket)
        self._server.send(order)

    def _await_server(self, until: str = "done") -> None:
        while self._orders:
            if (message := self._server.receive())[0] != "done":
                if until == message[0]:
                    return
            else:
                self._hear_server(*message)

    def _keep_time(self) -> None:
        board, now = self._control.board, time.monotonic()
        if board.stop_asked:
            self._stop_by = self._stop_by or now + _STOP_PATIENCE
            board.cut_wanted = 1
            if not self._settings.out or now > self._stop_by:
                self._order("freeze")
                self._await_server()  # or the weights could be of a later step than the cut says
                self._end(self._make_cut({}), saved=False, stopped=True)
        elif not self._orders:
            if self._by_time and now >= self._next_checkpoint and not (board.cut_wanted or self._late):
                self._order("prepare")
            elif (ticket := self._desk.waiting_ticket()) and not self._plan.pool:
                self._order("snapshot", ticket=ticket)
            elif ticket and self._plan.segments.numbers("snapshot"):  # a coordinator stores every version
                self._desk.answer(ticket)
        if self._late:
            self._retry_once_the_late_move()
        if text := self._stalls.check(self._control, now, excused=bool(self._orders)):
            self._launcher.send(Notice(text))

    @property
    def _by_time(self) -> bool:
        return self._plan.resumable and not self._settings.checkpoint_every

    def _answer_workers(self) -> None:
        kinds = {message[0] for message in self._waiting.values()}
        if not kinds:
            return
        if len(self._waiting) + len(self._finished) < len(self._workers):
            if kinds == {"parked"} and self._settings.mode != "sync":
                self._mind_the_parked()
            return
        if len(kinds) > 1:
            raise InputError("all workers must call gather() and checkpoint() at the same points")
        answer = None
        if kinds == {"gather"}:
            answer = self._gather()
        else:
            self._take_what_is_due(asked=kinds == {"asked"})
        self._release(answer)

    def _gather(self) -> Any:
        return [self._waiting.get(rank, (None, None))[1] for rank in range(len(self._workers))]

    def _release(self, answer: Any = None) -> None:
        for rank in self._waiting:
            self._workers[rank].send(answer)
        self._waiting.clear()

    def _mind_the_parked(self) -> None:
        """An async worker may be at a barrier, in a long step, or one that never steps and waits for the others."""
        board, now = self._control.board, time.monotonic()
        if any(seat.intent & BARRIER for seat in self._control.seats):
            self._release()  # the cut stays due, and they park again after the barrier
        elif now - self._parked_since > self._patience and not self._stop_by:
            absent = set(range(len(self._workers))) - self._waiting.keys() - self._finished.keys()
            self._late = {rank: self._control.seats[rank].clock for rank in sorted(absent)}
            reason = f"{_listed(list(self._late))} ended no step in {self._patience:.0f} s"
            self._launcher.send(Notice(f"a checkpoint or snapshot is put off: {reason}"))
            board.cut_wanted, board.next_cut, self._patience = 0, NEVER, 2 * self._patience
            self._release()

    def _retry_once_the_late_move(self) -> None:
        seats = self._control.seats
        if all(seats[rank].clock != clock or rank in self._finished for rank, clock in self._late.items()):
            self._late, self._control.board.next_cut = {}, min(self._checkpoint_step, self._snapshot_step)

    def _set_marks(self, steps: int) -> None:
        self._checkpoint_step, self._snapshot_step = marks(self._settings, steps)
        self._control.board.next_cut = min(self._checkpoint_step, self._snapshot_step)

    def _take_what_is_due(self, asked: bool) -> None:
        steps, board, now = self._control.steps, self._control.board, time.monotonic()
        if steps >= self._snapshot_step:
            self._order("snapshot")
            self._await_server()
        scores = [message[2] for message in self._waiting.values() if asked and message[2] is not None]
        better = bool(scores) and (self._best is None or sum(scores) / len(scores) < self._best.score)
        due = steps >= self._checkpoint_step or (self._by_time and now >= self._next_checkpoint)
        save = self._plan.resumable and bool(due or board.cut_wanted or (asked and not scores))
        if better:
            self._best = Best(self._number, sum(scores) / len(scores))
        if save or better:
            cut = self._make_cut({rank: message[1] for rank, message in self._waiting.items()} | self._finished)
            self._await_server()
            self._saving = save
            self._order("cut", cut, save)
            self._await_server(until="copied")
            if self._stop_by and self._settings.out:
                self._end(cut, saved=True, stopped=True)
        if save:
            self._next_checkpoint = now + self._settings.checkpoint_seconds
        board.cut_wanted = 0
        self._set_marks(steps)

    def _make_cut(self, records: dict[int, bytes | None]) -> Cut:
        self._number += 1
        clocks = [seat.clock for seat in self._control.seats]
        return Cut(
            self._number - 1,
            self._control.steps,
            self._best,
            clocks,
            [records.get(rank) for rank in range(len(clocks))],
        )

    def _end(self, cut: Cut, saved: bool, stopped: bool = False) -> None:
        self._await_server()
        self._launcher.send(Ending(cut, saved, stopped))
        wait_for_the_end()


class _StallWatch:
    """Speaks when workers have waited a while with no progress, and again after ever longer times."""

    def __init__(self) -> None:
        self._since, self._limit, self._progress = 0.0, _STALL_SECONDS, (-1, -1)

    def check(self, control: Control, now: float, excused: bool) -> str | None:
        seats = dict(enumerate(control.seats))
        waiting = [
            rank for rank, seat in seats.items() if seat.held_back or (seat.intent and not seat.intent & (LEAVE | LEFT))
        ]
        awaited = [rank for rank, seat in seats.items() if not seat.intent and not seat.held_back]
        progress = (control.meeting.number, control.steps)
        if excused or not waiting or not awaited or progress != self._progress:
            self._since, self._progress = now, progress
        elif now - self._since > self._limit:
            self._limit *= 3
            return f"{_listed(waiting)} waited {now - self._since:.0f} s for {_listed(awaited)}"
        return None


def _listed(ranks: list[int]) -> str:
    return f"worker{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
