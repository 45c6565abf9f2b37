"""Where readers ask a running job for a fresh snapshot. Asking takes no lock, so a reader that dies holds nothing."""

import time

from shmps.memory import FIRST_OFFSET, Arena
from shmps.segments import Segments
from shmps.structs import Struct

_REST = 10  # times a snapshot's pause, during which other programs make do with that snapshot


class _Tickets(Struct):
    """A ticket is the time of asking, in nanoseconds."""

    asked: int  # by readers
    answered: int  # by the scheduler
    rest_until: float  # by the server


class Desk:
    def __init__(self, segments: Segments) -> None:
        self._segments, self._arena = segments, Arena.open(segments.path("desk"), movable=True)
        self._tickets = _Tickets.at(self._arena.base + FIRST_OFFSET)

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._tickets.rest_until

    def rest_after(self, pause: float) -> None:
        self._tickets.rest_until = time.monotonic() + _REST * pause

    def waiting_ticket(self) -> int:
        asked = self._tickets.asked
        return asked if asked > self._tickets.answered else 0

    def answer(self, ticket: int) -> None:
        self._tickets.answered = ticket

    def ask(self) -> bool:
        """Waits for a snapshot that is no older than this call. Gives False if the job ends first."""
        self._segments.refuse_to_wait_in_watcher()
        ticket = time.monotonic_ns()
        while self._tickets.answered < ticket:
            self._tickets.asked = max(ticket, self._tickets.asked)
            if not self._segments.is_alive():
                return False
            time.sleep(0.002)
        return True
