"""Cuts: whole copies of the tables' arena, optimizer state included, with each worker's record at a step's end.

A cut is filled as `spare` and then renamed, so a death at any moment leaves the one before it whole. Only the newest
and the best are kept, and the memory of the one that falls out is the next spare.
"""

import json
import os
from typing import NamedTuple

from shmps.memory import Arena
from shmps.segments import Segments


class Best(NamedTuple):
    number: int
    score: float


class Cut(NamedTuple):
    number: int
    step: int
    best: Best | None  # of this cut and all before it
    clocks: list[int]  # each worker's steps
    records: list[bytes | None]


class Cuts:
    def __init__(self, segments: Segments, threads: int) -> None:
        self._segments, self._threads = segments, threads
        self._arenas: dict[str, Arena] = {}  # kept mapped, since page faults would lengthen the pause

    def numbers(self) -> list[int]:
        return self._segments.numbers("cut")

    def open(self, number: int) -> Arena:
        return self._arenas.get(f"cut-{number}") or Arena.open(self._segments.path(f"cut-{number}"), movable=True)

    def prepare(self, tables: Arena) -> Arena:
        try:
            if "spare" not in self._arenas:
                self._segments.remove("spare")  # a dead server's may be in any state
                self._arenas["spare"] = Arena.create(self._segments.path("spare"), movable=True)
            self._arenas["spare"].make_room_for(tables)
        except MemoryError:
            self._arenas.pop("spare", None)
            self._segments.remove("spare")
            raise
        return self._arenas["spare"]

    def take(self, tables: Arena, cut: Cut) -> None:
        spare = self._arenas.get("spare")
        if spare is None or not spare.has_room_for(tables):
            spare = self.prepare(tables)
        spare.copy_from(tables, self._threads)
        spans = [record and spare.add(record) for record in cut.records]
        spare.note = json.dumps(json.loads(spare.note) | {"cut": [*cut[:-1], spans]}).encode()
        self._rename("spare", f"cut-{cut.number}")
        for number in self.numbers():
            if number not in (cut.number, cut.best and cut.best.number):
                self._arenas[f"cut-{number}"] = self.open(number)
                self._rename(f"cut-{number}", "spare")

    def drop(self) -> None:
        """Frees them all, for when a newer one is on disk."""
        self._arenas.clear()
        self._segments.remove("spare", *(f"cut-{number}" for number in self.numbers()))

    def _rename(self, old: str, new: str) -> None:
        os.rename(self._segments.path(old), self._segments.path(new))
        self._arenas[new] = self._arenas.pop(old)

    def read(self, number: int) -> Cut:
        arena = self.open(number)
        _, step, best, clocks, spans = json.loads(arena.note)["cut"]
        return Cut(number, step, best and Best(*best), clocks, [span and arena.read(*span) for span in spans])
