"""A worker on one of several hosts: it notes which rows it touches, and its barriers span all hosts."""

import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from shmps.kernels import I64, kernel, pointer
from shmps.ray.news import Set, Shrink, Touched
from shmps.runtime.child import Link
from shmps.runtime.plan import Plan
from shmps.runtime.ports import SparsePort
from shmps.runtime.session import Session
from shmps.runtime.worker import Worker
from shmps.runtime.worker_main import work
from shmps.tables.index import quick_slot
from shmps.tables.specs import as_float32
from shmps.tables.storage import as_ids

_REMEMBERED = 1 << 17


@kernel
def note_ids(log: I64, count: int, remembered: I64, ids_at: int, more: int) -> int:
    """Appends the ids that it does not remember, and gives the new count. There must be room for all."""
    for index in range(more):
        key = pointer(ids_at, np.int64)[index]
        slot = quick_slot(key, len(remembered))
        log[count] = key
        count += (remembered[slot] != key) | (key == 0)
        remembered[slot] = key
    return count


class _Log:
    def __init__(self) -> None:
        self.ids, self.count, self._remembered = np.empty(0, np.int64), 0, np.zeros(_REMEMBERED, np.int64)

    def note(self, port: SparsePort) -> None:
        request = port.parcel.request
        if self.count + request.count >= len(self.ids):
            self.ids = np.resize(self.ids, 2 * (self.count + request.count) + 1)
        self.count = note_ids(self.ids, self.count, self._remembered, port.parcel.address + request.ids, request.count)

    def clear(self) -> None:
        self.count = 0
        self._remembered.fill(0)


class _Reporting(Link):
    """The worker's news go ahead of whatever else it tells the scheduler."""

    def __init__(self, link: Link, worker: "HostWorker") -> None:
        super().__init__(link.connection)
        self._worker = worker

    def send(self, message: Any) -> None:
        if news := self._worker.take_news():
            super().send(("news", news))
        super().send(message)


class HostWorker(Worker):
    def __init__(self, session: Session, launcher: Link, scheduler: Link, record: dict[str, Any]) -> None:
        super().__init__(session, launcher, _Reporting(scheduler, self), record)
        self._logs = {name: (port, _Log()) for name, port in self._ports.items() if isinstance(port, SparsePort)}
        self._news: list[Any] = []

    def push(self, name: Any, grad: Any = None, ids: Any = None, *, offsets: Any = None, pool: Any = None) -> None:
        super().push(name, grad, ids, offsets=offsets, pool=pool)
        for table in () if ids is None else [name] if isinstance(name, str) else name:
            if found := self._logs.get(table):
                found[1].note(found[0])

    def set(self, name: str, values: ArrayLike, ids: Any = None) -> None:
        super().set(name, values, ids)
        change = Set(name, None if ids is None else as_ids(ids).flatten(), as_float32(values).copy(), 0)
        self._change(self._ports[name], lambda: self._note_set(change))

    def _note_set(self, change: Set) -> None:
        """As it takes effect, since the workers' news arrive in any order."""
        if change.ids is None:
            self._news = [each for each in self._news if not (isinstance(each, Set) and each.table == change.table)]
        self._news.append(change._replace(time=time.monotonic_ns()))

    def _shrink(self, port: Any, idle: int) -> None:
        """A row that is idle here may be busy elsewhere, so the hosts first settle."""
        self._news.append(Shrink(port.name, port.storage.header.updates - idle))

    def barrier(self) -> None:
        self.gather(None)

    def take_news(self) -> list[Any]:
        news, self._news = self._news, []
        for name, (_, log) in self._logs.items():
            if log.count:
                news.append(Touched(name, self._session.requests.add(log.ids[: log.count].data.cast("B"))))
                if not (self._sync and self._pushed):  # else its last pushes are yet to change their rows
                    log.clear()
        return news


def run(plan: Plan, rank: int, launcher: Link, scheduler: Link) -> None:
    work(plan, rank, launcher, scheduler, HostWorker)
    launcher.send(("gone",))
