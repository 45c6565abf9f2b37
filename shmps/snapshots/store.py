"""The model store: a ring of the newest numbered snapshots of the weights, each in a segment of its own.

A reader holds a shared lock on its snapshot's segment. The writer reuses the oldest segment only if nobody does, and
otherwise just unlinks it, so the memory goes when the last reader lets go or dies.
"""

import fcntl
import os
from contextlib import suppress

from shmps.errors import InputError
from shmps.memory import FIRST_OFFSET, Arena
from shmps.segments import Segments
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.image import Image


def held(segments: Segments) -> dict[int, int]:
    """The bytes of each iteration in the store."""
    sizes = {}
    for iteration in segments.numbers("snapshot"):
        with suppress(FileNotFoundError):
            sizes[iteration] = segments.path(f"snapshot-{iteration}").stat().st_blocks * 512
    return sizes


def read(segments: Segments, iteration: int) -> Snapshot:
    with suppress(FileNotFoundError, BlockingIOError), open(segments.path(f"snapshot-{iteration}"), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        # The segment may have been refilled between opening and locking it.
        if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):
            return Snapshot(Image.open(Arena.read_only(os.dup(file.fileno()))))
    numbers = ", ".join(map(str, segments.numbers("snapshot"))) or "none"
    raise InputError(f"the store has no iteration {iteration}; it holds {numbers}")


def read_newest(segments: Segments) -> Snapshot | None:
    while numbers := segments.numbers("snapshot"):
        with suppress(InputError):
            return read(segments, numbers[-1])
    return None


class Store:
    """The writer's side. There is one writer at a time."""

    def __init__(self, segments: Segments, tables: Image, keep: int) -> None:
        self._segments, self._tables, self._keep = segments, tables, keep
        self._arenas: dict[int, Arena] = {}
        self._filling: Arena | None = None

    def prepare(self) -> Arena:
        """Finds memory for the next snapshot, so that the tables need stand still only for the copy."""
        numbers = self._segments.numbers("snapshot")
        if self._filling is None:
            self._segments.remove("filling")
            if len(numbers) >= self._keep > 1:  # the newest always stays readable
                self._filling = self._reclaim(numbers[0])
        self._filling = self._filling or Arena.create(self._segments.path("filling"))
        self._filling.clear()
        self._filling.extend(FIRST_OFFSET + self._tables.bytes_of_weights())
        return self._filling

    def _reclaim(self, iteration: int) -> Arena | None:
        path = self._segments.path(f"snapshot-{iteration}")
        arena = self._arenas.pop(iteration, None) or Arena.open(path)
        assert arena.descriptor is not None
        try:
            fcntl.flock(arena.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            path.unlink()
            return None
        path.rename(self._segments.path("filling"))
        fcntl.flock(arena.descriptor, fcntl.LOCK_UN)
        return arena

    def put(self, step: int) -> int:
        """Copies the tables, which must stand still, as the next iteration. Gives its number."""
        arena, numbers = self.prepare(), self._segments.numbers("snapshot")
        iteration = numbers[-1] + 1 if numbers else 0 if step == 0 else 1
        self._tables.copy_weights({"step": step, "iteration": iteration}, arena)
        self._segments.path("filling").rename(self._segments.path(f"snapshot-{iteration}"))
        self._arenas[iteration], self._filling = arena, None
        for older in self._segments.numbers("snapshot")[: -self._keep]:
            self._segments.remove(f"snapshot-{older}")
            self._arenas.pop(older, None)
        return iteration
