"""A host's scheduler. Whenever its workers stand still, it lets the launcher meet the other hosts."""

from typing import Any

from shmps.runtime.child import Link
from shmps.runtime.events import Pause
from shmps.runtime.plan import Plan
from shmps.runtime.scheduler_main import Scheduler
from shmps.snapshots.recovery import Cut


class _HostScheduler(Scheduler):
    def __init__(self, plan: Plan, launcher: Link, server: Link, workers: list[Link]) -> None:
        super().__init__(plan, launcher, server, workers)
        self._news: list[Any] = []

    def _hear(self, link: Link, message: tuple[Any, ...]) -> None:
        if message[0] == "news":
            self._news += message[1]
        else:
            super()._hear(link, message)

    def _pause(self, kind: str) -> Any:
        said = [self._waiting.get(rank, (None, None)) for rank in range(len(self._workers))]
        finished = {} if kind == "gather" else self._finished
        items = [finished.get(rank, message[1]) for rank, message in enumerate(said)]
        scores = [message[2] for message in said if kind == "asked" and message[0] and message[2] is not None]
        news, self._news = self._news, []
        return self._launcher.ask(Pause(kind, [seat.clock for seat in self._control.seats], items, scores, news))

    def _gather(self) -> Any:
        return self._pause("gather")

    def _take_what_is_due(self, asked: bool) -> None:
        self._pause("asked" if asked else "parked")
        self._set_marks(self._control.steps)

    def _end(self, cut: Cut, saved: bool, stopped: bool = False) -> None:
        self._pause("finished")
        super()._end(cut, saved, stopped)


def run(plan: Plan, rank: int, launcher: Link, server: Link, *workers: Link) -> None:
    _HostScheduler(plan, launcher, server, list(workers)).run()
