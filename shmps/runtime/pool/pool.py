"""The coordinator's side of the task slots: handing out, collecting, time limits and lost workers."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmps.runtime.child import Link
from shmps.runtime.events import Dismissal, Lost
from shmps.runtime.pool import slots as shared
from shmps.runtime.pool.faults import Fault
from shmps.runtime.pool.slots import DONE, DOOMED, IDLE, RAISED, Slots, Task

_STATE, _STARTED = (list(Task.FIELDS).index(name) for name in ("state", "started"))


class Finished(NamedTuple):
    """Its slot, and so its buffer, is the coordinator's until it is released."""

    slot: int
    key: int
    value: float
    note: Any = None
    fault: Fault | None = None


class Pool:
    def __init__(
        self, slots: Slots, workers: int, launcher: Link, lost: deque[Lost], on_tick: Callable[[], None]
    ) -> None:
        """Another thread fills `lost`. `on_tick` is called now and then during a wait."""
        self.slots, self.workers, self._launcher, self._lost, self._on_tick = slots, workers, launcher, lost, on_tick
        self.free = list(reversed(range(len(slots.tasks))))
        self.outstanding, self.task_seconds = 0, 0.0  # those of the last task
        self.time_limit: float | None = None
        self._found, self._reasons = np.empty(len(slots.tasks), np.int64), dict[int, str]()
        self._timed = np.zeros(len(slots.tasks), bool)
        self._unreported: list[Finished] = []
        self._busy, self._began, self._next_check = 0, 0, 0.0

    def hand_out(
        self, keys: Sequence[int], versions: int | Sequence[int], notes: Iterable[Any] = (), timed: bool = True
    ) -> list[int]:
        """Gives their slots, of which enough must be free. A note that is not None goes with the key at its place."""
        chosen = self.free[: -len(keys) - 1 : -1]
        del self.free[len(self.free) - len(keys) :]
        for slot, note in zip(chosen, notes, strict=False):
            if note is not None:
                self.slots.write_note(slot, pickle.dumps(note))
        self.outstanding += len(keys)
        tasks = np.empty((3, len(keys)), np.int64)
        tasks[0], tasks[1], tasks[2] = chosen, keys, versions
        self._timed[tasks[0]] = timed
        shared.post(self.slots.address, *tasks)
        return chosen

    def release(self, slots: Iterable[int]) -> None:
        self.free.extend(slots)

    def wait(self, count: int, deadline: float | None = None) -> list[Finished]:
        """The tasks that have ended: at least `count`, but for a fault or the monotonic `deadline` coming first."""
        ended: list[Finished] = []
        count = min(count, self.outstanding)
        while True:
            wanted = 0 if self._unreported else count - len(ended)
            found = self._found[: shared.collect(self.slots.address, self._found, wanted)]
            ended += map(self._read, found.tolist())
            if (now := time.monotonic()) >= self._next_check:
                self._next_check = now + 0.01
                self._mind_the_workers()
            ended += self._unreported
            self._unreported = []
            if len(ended) >= count or now >= (deadline or now + 1) or any(each.fault for each in ended):
                self.outstanding -= len(ended)
                return ended
            self._on_tick()

    def _read(self, slot: int) -> Finished:
        task = self.slots.tasks[slot]
        self._busy += (spent := task.ended - task.started)
        self.task_seconds = spent * 1e-9
        self._began = self._began or task.started
        if not task.noted:
            return Finished(slot, task.key, task.value)
        note = pickle.loads(self.slots.take_note(slot))
        return Finished(slot, task.key, task.value, *((None, note) if task.outcome == RAISED else (note,)))

    def _mind_the_workers(self) -> None:
        states = self.slots.records[:, _STATE]
        while self._lost:
            pid, cause = self._lost.popleft()
            for slot in np.flatnonzero(states & ~DOOMED == pid).tolist():
                states[slot] = IDLE
                self._give_up(slot, self._reasons.pop(slot, f"its process {cause}"))
        if self.time_limit:
            limit = time.monotonic_ns() - int(self.time_limit * 1e9)
            started = self.slots.records[:, _STARTED]
            for slot in np.flatnonzero(self._timed & (states > DONE) & (started > 0) & (started < limit)).tolist():
                self._withdraw(slot, f"it ran past its time limit of {self.time_limit:g} s")

    def _give_up(self, slot: int, reason: str) -> None:
        task = self.slots.tasks[slot]
        task.noted = 0
        self._unreported.append(Finished(slot, task.key, np.nan, None, Fault(reason)))

    def _withdraw(self, slot: int, reason: str) -> None:
        """A running task keeps its slot until its worker is known to be dead."""
        if (state := shared.withdraw(self.slots.address, slot)) == IDLE:
            self._give_up(slot, reason)
        elif state != DONE:
            self._reasons[slot] = reason
            self._launcher.send(Dismissal(state))

    def busy_share(self) -> float:
        """Of the workers' time since the first task began, the share that they spent in tasks."""
        now, records = time.monotonic_ns(), self.slots.records
        started = records[(records[:, _STATE] > IDLE) & (records[:, _STARTED] > 0), _STARTED]
        return (self._busy + int((now - started).sum())) / (self.workers * (now - self._began)) if self._began else 0.0

    def close(self) -> None:
        """Idle workers leave by themselves, and so flush their files. The others are killed."""
        shared.close(self.slots.address)
        self._launcher.send(Dismissal(None))
        for slot in range(len(self.slots.tasks)):
            self._withdraw(slot, "the job has ended")
