"""A running job, as a program holds it."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Protocol, Self

from shmps.errors import InputError, JobStoppedError, ShmpsError
from shmps.runtime import payload
from shmps.runtime.events import Logged, Notice
from shmps.runtime.launcher import Launcher
from shmps.runtime.result import Result
from shmps.segments import OwnedSegments
from shmps.snapshots import store
from shmps.snapshots.desk import Desk
from shmps.snapshots.snapshot import Snapshot


def print_notice(event: Logged | Notice) -> None:
    if isinstance(event, Notice):
        print(f"shmps: {event.text}", file=sys.stderr, flush=True)


class Overseer(Protocol):
    """A `Launcher`, or the driver of several hosts."""

    segments: OwnedSegments
    stop_asked: threading.Event
    abort_asked: threading.Event

    def pids(self) -> dict[str, int]: ...
    def see_through(self) -> Result: ...


class Job:
    """A running job. Leaving its `with` block stops it, if it has not ended."""

    def __init__(self, launcher: Overseer) -> None:
        self._launcher, self._ended = launcher, threading.Event()
        self._outcome: Result | BaseException | None = None
        self._reported = False
        self._thread = threading.Thread(target=self._see_through, name=launcher.segments.watcher)
        self._thread.start()

    def _see_through(self) -> None:
        try:
            self._outcome = self._launcher.see_through()
        except BaseException as error:
            self._outcome = error
        self._ended.set()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @property
    def pids(self) -> dict[str, int]:
        """Of "scheduler", "server 0", "worker 0" and so on. A restart changes them."""
        return self._launcher.pids()

    def wait(self, timeout: float | None = None) -> Result:
        """The result, or the error that ended the job. Ctrl-C saves a checkpoint first; a second one does not wait."""
        self._launcher.segments.refuse_to_wait_in_watcher()
        try:
            if not self._ended.wait(timeout):
                raise TimeoutError(f"the job is still running after {timeout} s")
        except (KeyboardInterrupt, SystemExit):
            self._wind_down()
            raise
        self._thread.join()
        self._reported = True
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome

    def stop(self) -> Result:
        """Ends the job early, with a checkpoint if it has `out`, and gives the result so far."""
        self._launcher.stop_asked.set()
        return self.wait()

    def _wind_down(self) -> None:
        self._launcher.stop_asked.set()
        try:
            self._ended.wait()
        except (KeyboardInterrupt, SystemExit):
            self._launcher.abort_asked.set()
            self._ended.wait()
        self._thread.join()
        if isinstance(self._outcome, ShmpsError) and not self._reported:
            print_notice(Notice(str(self._outcome)))
        self._reported = True

    def snapshot(self, iteration: int | None = None) -> Snapshot:
        """The weights now, or those of an iteration that the store still holds. After the end, the result's."""
        segments = self._launcher.segments
        if iteration is not None:
            return store.read(segments, iteration)
        if not (self.done or isinstance(self._launcher, Launcher)):
            raise InputError("a job on several hosts has no live snapshot: shmps.load reads its last checkpoint")
        with suppress(FileNotFoundError):
            if Desk(segments).ask() and (newest := store.read_newest(segments)) is not None:
                return newest
            if segments.path("desk").exists():
                raise ShmpsError("there is no room in shared memory for a snapshot")
        return self.wait().snapshot

    def snapshots(self) -> dict[int, int]:
        """The iterations that the store holds, and the bytes of each."""
        return store.held(self._launcher.segments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._wind_down()
        elif not self._reported:
            self.stop()


def listener(on_event: Any) -> Callable[[Logged | Notice], None]:
    """The first check of any launch."""
    if payload.unpacking:
        raise InputError('a module launches a job as it is imported: put that under `if __name__ == "__main__":`')
    if not (on_event is None or callable(on_event)):
        raise InputError(f"on_event must be callable, not {type(on_event).__name__}")
    return on_event or print_notice


def run_to_the_end(start: Callable[[], Job]) -> Result:
    with _sigterm_as_exit(), start() as job:
        result = job.wait()
    if result.stopped:
        raise JobStoppedError("the job was stopped by a SIGTERM to one of its processes")
    return result


@contextmanager
def _sigterm_as_exit() -> Iterator[None]:
    """Only where it would otherwise kill the host on the spot, and only for as long as the job runs."""

    def leave(*_: object) -> NoReturn:
        raise SystemExit(128 + signal.SIGTERM)

    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
