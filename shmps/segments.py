"""The names of a job's shared memory, and the rule that none of it outlives the job for long.

A job's launcher holds a lock on the segment `owner` for its whole life. Segments with no locked owner belong to a dead
job, and the next launch removes them.
"""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path

from shmps.errors import InputError
from shmps.linux import SHARED_MEMORY


def _prefix() -> str:
    return f"shmps-{os.getuid()}-"


class Segments:
    def __init__(self, job: str) -> None:
        self.job, self.watcher = job, f"shmps launcher {job}"  # the name of the thread that sees the job through

    def refuse_to_wait_in_watcher(self) -> None:
        if threading.current_thread().name == self.watcher:
            raise InputError(
                "on_event cannot wait for its own job, stop it or ask it for a snapshot, since the job waits for "
                "on_event: pass the event to another thread"
            )

    def path(self, part: str) -> Path:
        return SHARED_MEMORY / f"{_prefix()}{self.job}.{part}"

    def parts(self) -> list[str]:
        stem = self.path("").name
        return [name.removeprefix(stem) for name in os.listdir(SHARED_MEMORY) if name.startswith(stem)]

    def numbers(self, series: str) -> list[int]:
        """The N of each part named SERIES-N, in order."""
        return sorted(int(part.rpartition("-")[2]) for part in self.parts() if part.rpartition("-")[0] == series)

    def remove(self, *parts: str) -> None:
        for part in parts:
            self.path(part).unlink(missing_ok=True)

    def is_alive(self) -> bool:
        try:
            with open(self.path("owner"), "rb") as owner:
                fcntl.flock(owner, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


class OwnedSegments(Segments):
    """A new job's segments, in its launcher."""

    def __init__(self) -> None:
        sweep()
        while True:
            super().__init__(f"{os.getpid()}-{os.urandom(4).hex()}")
            self._owner = hold(os.open(self.path("unlocked"), os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            fcntl.flock(self._owner, fcntl.LOCK_EX)
            try:
                os.rename(self.path("unlocked"), self.path("owner"))
                return
            except FileNotFoundError:  # another launch swept it before it was locked
                release(self._owner)

    def close(self) -> None:
        self.remove(*self.parts())
        release(self._owner)


def all_jobs() -> list[Segments]:
    """This user's, alive or dead."""
    names = [name.removeprefix(_prefix()) for name in os.listdir(SHARED_MEMORY) if name.startswith(_prefix())]
    return list(map(Segments, sorted({name.partition(".")[0] for name in names})))


def sweep() -> dict[str, int]:
    """Removes what this user's dead jobs left, and gives the bytes of each."""
    freed = {}
    for segments in all_jobs():
        with suppress(PermissionError, FileNotFoundError):  # another sweep has got there first
            parts = segments.parts()  # listed first: a job that starts in between is then left whole
            if parts and not segments.is_alive():
                freed[segments.job] = sum(segments.path(part).lstat().st_blocks * 512 for part in parts)
                segments.remove(*parts)
    return freed


def open_private(path: str, flags: int) -> int:
    """An opener for segments that are plain files."""
    return os.open(path, flags, 0o600)


_held: set[int] = set()


def hold(descriptor: int) -> int:
    """Keeps a descriptor out of forked children, where it would make this process seem alive after its death."""
    _held.add(descriptor)
    return descriptor


def release(descriptor: int) -> None:
    _held.discard(descriptor)
    os.close(descriptor)


def _drop_held() -> None:
    if _held:
        with open(os.devnull, "rb") as nothing:
            while _held:
                os.dup2(nothing.fileno(), _held.pop(), inheritable=False)


os.register_at_fork(after_in_child=_drop_held)
