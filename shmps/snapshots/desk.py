"""Where readers ask a running job for a fresh snapshot. Asking takes no lock, so a reader that dies holds nothing."""

import time

from shmps.memory import FIRST_OFFSET, Arena
from shmps.segments import Segments
from shmps.structs import Struct


class _Tickets(Struct):
    """A ticket is the time of asking, in nanoseconds."""

    asked: int  # by readers
    answered: int  # by the scheduler
    pause: float  # by the server: how long the last snapshot held up the workers


class Desk:
    def __init__(self, segments: Segments) -> None:
        self._segments, self._arena = segments, Arena.open(segments.path("desk"))
        self._tickets = _Tickets.at(self._arena.base + FIRST_OFFSET)

    @property
    def pause(self) -> float:
        return self._tickets.pause

    @pause.setter
    def pause(self, seconds: float) -> None:
        self._tickets.pause = seconds

    def waiting_ticket(self) -> int:
        asked = self._tickets.asked
        return asked if asked > self._tickets.answered else 0

    def answer(self, ticket: int) -> None:
        self._tickets.answered = ticket

    def ask(self) -> bool:
        """Waits for a snapshot that is no older than this call. Gives False if the job ends first."""
        ticket = time.time_ns()
        while self._tickets.answered < ticket:
            self._tickets.asked = max(ticket, self._tickets.asked)
            if not self._segments.is_alive():
                return False
            time.sleep(0.002)
        return True
