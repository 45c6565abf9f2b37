"""The launcher's part in a pool: it kills the workers that the coordinator gives up, and replaces the dead."""

from collections import Counter
from contextlib import suppress

from shmps.errors import ProcessDiedError
from shmps.runtime.child import Failure
from shmps.runtime.events import Dismissal, Lost
from shmps.runtime.plan import Plan
from shmps.runtime.processes import Child, Crew

_MOST_FALSE_STARTS = 3


class Relief:
    """For one attempt at a job."""

    def __init__(self, crew: Crew, plan: Plan) -> None:
        self._crew, self._plan, self._closed = crew, plan, False
        self._ready: set[int | None] = set()  # pids
        self._proven: set[int] = set()  # ranks that have been ready
        self._false_starts = Counter[int]()  # in a row, by rank

    def hears(self, child: Child, message: object) -> bool:
        """Whether the message was for it."""
        if isinstance(message, Dismissal):
            self._dismiss(message)
        elif message == ("ready",):
            self._ready.add(child.pid)
            self._proven.add(child.rank)
        elif isinstance(message, Failure) and self._forgives(child):
            child.kill_group()
        else:
            return False
        return True

    def _forgives(self, child: Child) -> bool:
        """An error in a replacement's setup may pass, as when its predecessor's port is not yet free."""
        if child.role != "worker" or child.pid in self._ready or child.rank not in self._proven:
            return False
        return self._false_starts[child.rank] + 1 < _MOST_FALSE_STARTS

    def _dismiss(self, dismissal: Dismissal) -> None:
        self._closed |= dismissal.pid is None
        for child in self._crew.children:
            if child.role == "worker" and (
                child.pid == dismissal.pid or (self._closed and child.pid not in self._ready)
            ):
                child.kill_group()

    def replace(self, dead: Child) -> Child | None:
        if self._closed:
            return None
        self._false_starts[dead.rank] = 0 if dead.pid in self._ready else self._false_starts[dead.rank] + 1
        if self._false_starts[dead.rank] == _MOST_FALSE_STARTS:
            raise ProcessDiedError(
                f"{dead.cause_of_death()} before its first task, {_MOST_FALSE_STARTS} times in a row"
            )
        self._ready.discard(dead.pid)
        lost = Lost(dead.pid or 0, dead.manner_of_death())
        new = self._crew.replace(dead)
        with suppress(OSError):  # the watch will find that death too
            self._crew.scheduler.link.send(lost)
            new.link.send(self._plan)
        return new
