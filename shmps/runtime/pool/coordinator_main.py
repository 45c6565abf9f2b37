"""The scheduler's process in a job with a pool. The coordinator has the main thread, and the scheduler another."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Pipe
from typing import Any

from shmps.runtime.child import Link, wait_for_the_end
from shmps.runtime.events import Logged, Lost, Notice
from shmps.runtime.plan import Plan
from shmps.runtime.pool.faults import FaultLog
from shmps.runtime.pool.pool import Pool
from shmps.runtime.pool.slots import Slots
from shmps.runtime.scheduler_main import Scheduler
from shmps.runtime.session import Session
from shmps.runtime.worker import Worker
from shmps.runtime.worker_main import work
from shmps.snapshots import store
from shmps.snapshots.snapshot import Snapshot

_LOG_SECONDS = 0.05


class Coordinator(Worker):
    """The job's only `Worker`, and the only writer of its model store."""

    def __init__(self, session: Session, launcher: Link, scheduler: Link, record: dict[str, Any], lost: deque[Lost]):
        super().__init__(session, launcher, scheduler, record)
        plan = session.plan
        assert plan.pool
        self.pool = Pool(
            Slots(plan.segments, plan.pool.places), plan.pool.workers, launcher, lost, self._attend_to_others
        )
        self.faults = FaultLog(self.say)
        self.save: Callable[[], dict[str, Any]] = lambda: self.state
        """Gives the state for a checkpoint. It must fit the tables during every step and every wait for the pool."""
        self._store = store.Store(plan.segments, session.image, plan.settings.keep_snapshots)
        self.began: float = time.monotonic() - self.state.get("seconds", 0.0)  # as if the run had never been broken
        self._logged, self._next_sending = list[Logged](), 0.0

    def publish(self, version: int, weights: Mapping[str, Any] | None = None) -> None:
        """Puts the tables, or these arrays, in the store."""
        self._store.put(version, version, weights)

    def read(self, version: int) -> Snapshot:
        return store.read(self._session.plan.segments, version)

    def writable(self, name: str) -> Any:
        """A dense table's weights. Nobody else reads them but for a cut, during a step or a wait."""
        return self._session.image.tables[name].tensors()["weights"]

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def say(self, text: str) -> None:
        self._launcher.send(Notice(text))

    def report(self, step: int, values: dict[str, float]) -> None:
        """In bundles, since waking the launcher for each quick step would take a CPU from the pool."""
        self._logged.append(Logged(self.rank, step, values))
        if time.monotonic() >= self._next_sending:
            self._send_logged()

    def _send_logged(self) -> None:
        if self._logged:
            self._launcher.send(self._logged)
            self._logged, self._next_sending = [], time.monotonic() + _LOG_SECONDS

    def _attend_to_others(self) -> None:
        """A step may be hours away."""
        self._send_logged()
        if self._session.control.board.stop_asked:
            self._park()

    def _encode(self, skip: bool = False) -> bytes | None:
        self._send_logged()
        self.state = self.save() | {"seconds": self.seconds()}
        return super()._encode(skip)

    def _finish(self) -> None:
        self.pool.close()
        super()._finish()


def run(plan: Plan, rank: int, launcher: Link, server: Link) -> None:
    to_coordinator, to_scheduler = map(Link, Pipe())
    scheduler = Scheduler(plan, launcher, server, [to_coordinator])

    def schedule() -> None:
        try:
            scheduler.run()
        except BaseException as error:
            launcher.fail(error)

    threading.Thread(target=schedule, daemon=True).start()
    work(plan, rank, launcher, to_scheduler, partial(Coordinator, lost=scheduler.lost))
    wait_for_the_end()
