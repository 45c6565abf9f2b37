"""How a running job is doing, read from its shared memory without a lock.

Where the time goes is found by looking at the workers every few milliseconds, which costs a step nothing.
"""

from collections import Counter, defaultdict
from typing import Any

from shmps.runtime.control import LEFT, Control
from shmps.runtime.pool.slots import DONE, Slots
from shmps.tables.image import Image

_MOST_TABLES = 20  # that are named. Those that can grow come first


class Gauges:
    """The seconds last through restarts."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._sources: tuple[Control, Image, Slots | None, int] | None = None
        self._last, self._begun = 0.0, False

    def attach(self, control: Control, image: Image, slots: Slots | None, workers: int) -> None:
        self._sources, self._last, self._begun = (control, image, slots, workers), 0.0, False

    def detach(self) -> None:
        self._sources = None

    def look(self, now: float) -> None:
        for activity, workers in self._activities().items() if self._last else ():
            self._seconds[activity] += workers * (now - self._last)
        self._last = now

    def _activities(self) -> dict[str, int]:
        assert self._sources
        control, _, slots, workers = self._sources
        if slots:
            working = int((slots.records[:, 0] > DONE).sum())
            self._begun |= working > 0 or control.steps > 0
            return {"working": working, "waiting" if self._begun else "starting": workers - working}
        pouring, found = control.is_sync and any(seat.busy for seat in control.seats), Counter[str]()
        for seat in control.seats:
            if not seat.started or seat.parked:
                found["checkpoints" if seat.parked else "starting"] += 1
            elif seat.busy or (pouring and seat.intent):
                found["updating"] += 1
            elif not seat.intent & LEFT:
                found["waiting" if seat.intent or seat.held_back else "working"] += 1
        return found

    def sample(self) -> dict[str, Any]:
        if not self._sources:
            return {}
        control, image, *_ = self._sources
        clocks = [seat.clock for seat in control.seats if not seat.intent & LEFT] or [0]
        return {
            "steps": control.steps,
            "staleness": 0 if control.is_sync else max(clocks) - min(clocks),
            "worker_seconds": {activity: round(seconds, 3) for activity, seconds in self._seconds.items() if seconds},
            **sizes_of(image),
        }


def sizes_of(image: Image) -> dict[str, Any]:
    sizes = {name: table.size() for name, table in image.tables.items()}
    named = sorted(sizes, key=lambda name: (image.tables[name].form.kind != "keyed", -sizes[name].bytes))
    total = sum(size.bytes for size in sizes.values())
    return {"bytes": total, "tables": {name: sizes[name]._asdict() for name in named[:_MOST_TABLES]}}
