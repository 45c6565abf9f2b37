"""The launcher's ear: it takes the children's messages, and notices their deaths."""

import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any, cast

from shmps.cache import folder as cache
from shmps.errors import JobStoppedError, ProcessDiedError, ShmpsError
from shmps.runtime.child import Failure
from shmps.runtime.events import Ending, Logged, Noted, Notice, Pause
from shmps.runtime.pool.relief import Relief
from shmps.runtime.processes import Child, Crew
from shmps.runtime.result import Metrics

_TICK = 0.02


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process."""


class Watch:
    """What it has heard lasts through restarts."""

    def __init__(
        self, workers: int, on_event: Callable[[Logged | Notice | Noted], None], on_tick: Callable[[], None]
    ) -> None:
        self.returns: list[bytes | None] = [None] * workers
        self.metrics, self._on_event, self._on_tick = Metrics(), on_event, on_tick
        self.on_pause: Callable[[Pause], Any] | None = None
        self.stop_asked, self.abort_asked = threading.Event(), threading.Event()

    def until_the_end(self, crew: Crew, relief: Relief | None) -> Ending:
        """After the scheduler's last message the tables stand still, so a death no longer matters."""
        links: dict[Any, Child] = {child.link: child for child in crew.children}
        ending, told, gone = None, False, set()
        next_tick = time.monotonic()
        while (ready := wait(list(links), 0 if ending else next_tick - time.monotonic())) or not ending:
            if time.monotonic() >= next_tick:  # by the clock, since messages come at the same point of each step
                self._on_tick()
                next_tick = time.monotonic() + _TICK
            if self.abort_asked.is_set():
                raise JobStoppedError("the job was stopped at once, with no new checkpoint")
            if self.stop_asked.is_set() and not told:
                with suppress(OSError):
                    crew.scheduler.link.send("stop")
                told = True
            for link in ready:
                try:
                    message = links[link].link.recv()
                except (EOFError, OSError):
                    child = links.pop(link)
                    if ending or link in gone:
                        continue
                    if not (relief and child.role == "worker"):
                        raise ProcessDiedError(child.cause_of_death()) from None
                    if new := relief.replace(child):
                        links[new.link] = new
                    continue
                if isinstance(message, Ending):
                    ending = message
                elif message == ("gone",):
                    gone.add(link)
                elif not (relief and relief.hears(links[link], message)):
                    for each in message if isinstance(message, list) else [message]:
                        self._hear(links[link], each)
        return ending

    def _hear(self, child: Child, message: Any) -> None:
        if isinstance(message, Failure):
            raise revive(message, child.name)
        if isinstance(message, Logged):
            self.metrics.add(message)
        if isinstance(message, Logged | Notice | Noted):
            self._on_event(message)
        elif isinstance(message, Pause) and self.on_pause:
            answer = self.on_pause(message)
            with suppress(OSError):
                child.link.send(answer)
        elif message[0] == "cache":
            cache.note_trouble(message[1])
            cache.tell_trouble(lambda text: self._on_event(Notice(text)))
        else:
            _, self.returns[child.rank] = message


def revive(failure: Failure, name: str) -> BaseException:
    try:
        error = pickle.loads(failure.pickled)
    except Exception:
        error = RuntimeError(failure.summary)
    if not isinstance(error, Exception):  # such as SystemExit, which would end the host
        error = ShmpsError(f"{name} raised {failure.summary}")
    error.__cause__ = RemoteTraceback(f"in {name}:\n{failure.traceback}")
    return cast(BaseException, error)
