"""The model store: a ring of the newest numbered snapshots of the weights, each in a segment of its own.

A reader holds a shared lock on its snapshot's segment. The writer reuses the oldest segment only if nobody does, and
otherwise just unlinks it, so the memory goes when the last reader lets go or dies.
"""

import fcntl
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shmps.errors import InputError
from shmps.memory import FIRST_OFFSET, Arena, require_room
from shmps.segments import Segments
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.image import Image
from shmps.tables.specs import as_float32
from shmps.tables.storage import copy_arrays


def held(segments: Segments) -> dict[int, int]:
    """The bytes of each iteration in the store."""
    sizes = {}
    for iteration in segments.numbers("snapshot"):
        with suppress(FileNotFoundError):
            sizes[iteration] = segments.path(f"snapshot-{iteration}").stat().st_blocks * 512
    return sizes


def _hold(descriptor: int, path: Path) -> None:
    """The segment may have been refilled between opening and locking it."""
    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    if not os.path.samestat(os.fstat(descriptor), os.stat(path)):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        raise FileNotFoundError(path)


def read(segments: Segments, iteration: int) -> Snapshot:
    path = segments.path(f"snapshot-{iteration}")
    with suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as file:
        _hold(file.fileno(), path)
        return Snapshot(Image.open(Arena.read_only(os.dup(file.fileno()))))
    numbers = ", ".join(map(str, segments.numbers("snapshot"))) or "none"
    raise InputError(f"the store has no iteration {iteration}; it holds {numbers}")


def read_newest(segments: Segments) -> Snapshot | None:
    while numbers := segments.numbers("snapshot"):
        with suppress(InputError):
            return read(segments, numbers[-1])
    return None


class Reader:
    """Holds one iteration of dense tables at a time. The ring's segments stay mapped, as a refill moves no table."""

    def __init__(self, segments: Segments) -> None:
        self._segments, self._iteration = segments, -1
        self._mapped: dict[int, tuple[int, dict[str, Any]]] = {}  # by inode: the descriptor, and the weights
        self._held: tuple[int, dict[str, Any]] | None = None

    def weights(self, iteration: int) -> dict[str, Any] | None:
        """Read-only, and good until the next call. None if the iteration has left the store."""
        if iteration != self._iteration:
            if self._held:
                fcntl.flock(self._held[0], fcntl.LOCK_UN)
            self._iteration, self._held, path = iteration, None, self._segments.path(f"snapshot-{iteration}")
            with suppress(FileNotFoundError, BlockingIOError):
                found = self._mapped.get(os.stat(path).st_ino) or self._map(path)
                _hold(found[0], path)
                self._held = found
        return self._held[1] if self._held else None

    def _map(self, path: Path) -> tuple[int, dict[str, Any]]:
        self._mapped = {inode: each for inode, each in self._mapped.items() if os.fstat(each[0]).st_nlink}
        arena = Arena.read_only(descriptor := os.open(path, os.O_RDONLY))
        _hold(descriptor, path)
        found = self._mapped[os.fstat(descriptor).st_ino] = descriptor, dict(Snapshot(Image.open(arena)))
        return found


class _Slot:
    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.image: Image | None = None  # if a refill can keep its layout
        self.weights: dict[str, Any] = {}


class Store:
    """The writer's side. There is one writer at a time."""

    def __init__(self, segments: Segments, tables: Image, keep: int) -> None:
        self._segments, self._tables, self._keep = segments, tables, keep
        self._keyed = [storage for storage in tables.tables.values() if storage.form.kind == "keyed"]
        self._live = {} if self._keyed else dict(Snapshot(tables))
        self._slots: dict[int, _Slot | None] = dict.fromkeys(segments.numbers("snapshot"))  # oldest first
        self._filling: _Slot | None = None
        segments.remove("filling")

    def prepare(self) -> _Slot:
        """Finds memory for the next snapshot, so that the tables need stand still only for the copy."""
        if self._filling is None and len(self._slots) >= self._keep > 1:  # the newest always stays readable
            self._filling = self._reclaim(next(iter(self._slots)))
        if self._filling is None:
            # However many snapshots readers hold, keyed tables keep the room to double.
            require_room(self._tables.bytes_of_weights() + sum(storage.size().bytes for storage in self._keyed))
            self._segments.remove("filling")
            self._filling = _Slot(Arena.create(self._segments.path("filling"), movable=True))
        if self._filling.image is None:
            self._filling.arena.clear()
            self._filling.arena.extend(FIRST_OFFSET + self._tables.bytes_of_weights())
        return self._filling

    def _reclaim(self, iteration: int) -> _Slot | None:
        path = self._segments.path(f"snapshot-{iteration}")
        slot = self._slots.pop(iteration) or _Slot(Arena.open(path, movable=True))
        assert slot.arena.descriptor is not None
        try:
            fcntl.flock(slot.arena.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.unlink(path)
            return None
        os.rename(path, self._segments.path("filling"))
        fcntl.flock(slot.arena.descriptor, fcntl.LOCK_UN)
        return slot

    def next_iteration(self) -> int:
        """Iteration 0 is for the initial weights."""
        return max(self._slots, default=0) + 1

    def put(self, iteration: int, step: int, weights: Mapping[str, Any] | None = None) -> None:
        """Stores an array for each table, or else copies the tables, which must then stand still."""
        if iteration <= (newest := max(self._slots, default=-1)):
            raise InputError(f"the next iteration must be at least {newest + 1}, not {iteration}")
        arrays = self._live if weights is None else self._checked(weights)
        slot, facts = self.prepare(), {"step": step, "iteration": iteration}
        if self._keyed:
            self._tables.copy_weights(facts, slot.arena)
        else:
            self._fill(slot, self._tables.facts | facts, arrays)
        os.rename(self._segments.path("filling"), self._segments.path(f"snapshot-{iteration}"))
        self._slots[iteration], self._filling = slot, None
        for older in list(self._slots)[: -self._keep]:
            self._segments.remove(f"snapshot-{older}")
            del self._slots[older]

    def _fill(self, slot: _Slot, facts: dict[str, Any], arrays: Mapping[str, Any]) -> None:
        if slot.image is None:
            forms = {name: storage.form.weights_only() for name, storage in self._tables.tables.items()}
            slot.image = Image.create(slot.arena, forms, 1, facts)
            slot.weights = dict(Snapshot(slot.image))
        else:
            slot.image.write_facts(facts)
        copy_arrays(slot.weights, arrays)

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
