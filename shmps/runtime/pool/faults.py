"""Why tasks failed, told once for each cause."""

import traceback
from collections.abc import Callable
from typing import NamedTuple

from shmps.errors import JobFailedError

_MOST_TRACEBACKS, _MOST_LINES = 10, 200


class Fault(NamedTuple):
    reason: str
    traceback: str = ""
    place: str = ""  # where it was raised: the same mistake often comes with other numbers in its message

    @classmethod
    def of(cls, error: BaseException) -> "Fault":
        """Leaves out the frame of the pool's own loop."""
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        where = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(frames)[-1:]]
        return cls(f"it raised {type(error).__name__}: {error}", text, f"{type(error).__name__} {where}")


class FaultLog:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._told = say, (set[str](), set[str]())
        self.last: tuple[str, Fault] | None = None

    def add(self, subject: str, outcome: str, fault: Fault) -> None:
        self.last = subject, fault
        told = self._told[bool(fault.traceback)]
        room = (_MOST_TRACEBACKS if fault.traceback else _MOST_LINES) - len(told)
        if room and (cause := fault.place or fault.reason) not in told:
            told.add(cause)
            rest = "\nfurther ones are only counted" * (room == 1)
            self._say(f"{subject} {outcome}: {fault.reason}\n{fault.traceback}".rstrip() + rest)

    def error(self, verdict: str) -> JobFailedError:
        """With the last fault, and its traceback as a note."""
        if self.last is None:
            return JobFailedError(verdict)
        subject, fault = self.last
        error = JobFailedError(f"{verdict}; the last was {subject}: {fault.reason}")
        if fault.traceback:
            error.add_note(fault.traceback.rstrip())
        return error
