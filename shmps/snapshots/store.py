"""The model store: a ring of the newest numbered snapshots of the weights, each in a segment of its own.

A reader holds a shared lock on its snapshot's segment. The writer reuses the oldest segment only if nobody does, and
otherwise just unlinks it, so the memory goes when the last reader lets go or dies.
"""

import fcntl
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shmps.errors import InputError
from shmps.memory import FIRST_OFFSET, Arena, require_room
from shmps.segments import Segments
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.image import Image
from shmps.tables.specs import as_float32
from shmps.tables.storage import run_chores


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
        if self._filling is None:
            # However many snapshots readers hold, keyed tables keep the room to double.
            keyed = [storage for storage in self._tables.tables.values() if storage.form.kind == "keyed"]
            require_room(self._tables.bytes_of_weights() + sum(storage.size().bytes for storage in keyed))
            self._filling = Arena.create(self._segments.path("filling"), movable=True)
        self._filling.clear()
        self._filling.extend(FIRST_OFFSET + self._tables.bytes_of_weights())
        return self._filling

    def _reclaim(self, iteration: int) -> Arena | None:
        path = self._segments.path(f"snapshot-{iteration}")
        arena = self._arenas.pop(iteration, None) or Arena.open(path, movable=True)
        assert arena.descriptor is not None
        try:
            fcntl.flock(arena.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            path.unlink()
            return None
        path.rename(self._segments.path("filling"))
        fcntl.flock(arena.descriptor, fcntl.LOCK_UN)
        return arena

    def next_iteration(self) -> int:
        """Iteration 0 is for the initial weights."""
        return max(self._segments.numbers("snapshot"), default=0) + 1

    def put(self, iteration: int, step: int, weights: Mapping[str, Any] | None = None) -> None:
        """Stores an array for each table, or else copies the tables, which must then stand still."""
        newest = max(self._segments.numbers("snapshot"), default=-1)
        if iteration <= newest:
            raise InputError(f"the next iteration must be at least {newest + 1}, not {iteration}")
        arrays = None if weights is None else self._checked(weights)
        arena, facts = self.prepare(), {"step": step, "iteration": iteration}
        if arrays is None:
            self._tables.copy_weights(facts, arena)
        else:
            forms = {name: storage.form.weights_only() for name, storage in self._tables.tables.items()}
            copies = Image.create(arena, forms, 1, self._tables.facts | facts).tables
            run_chores(chore for name, array in arrays.items() for chore in copies[name].load({"weights": array}))
        self._segments.path("filling").rename(self._segments.path(f"snapshot-{iteration}"))
        self._arenas[iteration], self._filling = arena, None
        for older in self._segments.numbers("snapshot")[: -self._keep]:
            self._segments.remove(f"snapshot-{older}")
            self._arenas.pop(older, None)

    def _checked(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        tables, arrays = self._tables.tables, {}
        if not weights:
            raise InputError("the model is empty")
        for name in (*weights, *tables):
            if name not in tables or name not in weights:
                raise InputError(f"the model {'lacks the' if name in tables else 'has an unknown'} tensor {name!r}")
        for name, storage in tables.items():
            if storage.form.kind == "keyed":
                raise InputError(f"table {name!r} is keyed, so an array cannot stand for it")
            try:
                arrays[name] = as_float32(weights[name])
            except (TypeError, ValueError):
                raise InputError(f"tensor {name!r} must be an array of real numbers") from None
            if arrays[name].shape != storage.form.shape:
                raise InputError(f"tensor {name!r} must have shape {storage.form.shape}, not {arrays[name].shape}")
        return arrays
