"""A server process. A thread serves queues and helps pours; the first server also copies snapshots and saves them.

Heavy imports wait until there is work for them, since a short job would otherwise spend most of its CPU time there.
"""

import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING

from shmps.errors import SharedMemoryError
from shmps.memory import Arena
from shmps.runtime.child import Link, wait_for_the_end
from shmps.runtime.events import Notice
from shmps.runtime.plan import Plan
from shmps.snapshots.desk import Desk
from shmps.snapshots.recovery import Cut, Cuts

if TYPE_CHECKING:
    from shmps.snapshots.store import Store
    from shmps.tables.image import Image

_importing = threading.Lock()


def run(plan: Plan, rank: int, launcher: Link, scheduler: Link | None = None) -> None:
    if plan.settings.servers_only or (plan.settings.mode == "sync" and rank < plan.cpus - plan.workers):
        threading.Thread(target=_attend_queues, args=(plan, rank, launcher), daemon=True).start()
    if scheduler is None:
        wait_for_the_end()
    keeper = _Keeper(plan, launcher, scheduler)
    while True:
        order, *details = scheduler.receive()
        started = time.monotonic()
        getattr(keeper, order)(*details)
        scheduler.send(("done", order, time.monotonic() - started))


def _attend_queues(plan: Plan, rank: int, launcher: Link) -> None:
    try:
        with _importing:
            from shmps.runtime import meetings, queues
            from shmps.runtime.session import SYNC, Session

        session = Session(plan, rank, is_server=True, fail=launcher.fail)
        session.context.serve = queues.serve.entry
        session.context.pour = meetings.pour.entry if session.context.mode == SYNC else 0
        queues.attend_queues(session.address)
    except BaseException as error:
        launcher.fail(error)


class _Keeper:
    """Each public method is an order from the scheduler."""

    def __init__(self, plan: Plan, launcher: Link, scheduler: Link) -> None:
        self._plan, self._launcher, self._scheduler = plan, launcher, scheduler
        self._control, self._tables = plan.open_control(), plan.open("tables")
        self._cuts, self._said = Cuts(plan.segments, threads=plan.cpus), set[str]()

    @cached_property
    def _image(self) -> "Image":
        with _importing:
            from shmps.runtime.session import take_contents
            from shmps.tables.image import Image

        take_contents(self._plan)
        return Image.open(self._tables)

    @cached_property
    def _store(self) -> "Store":
        image = self._image
        from shmps.snapshots.store import Store

        return Store(self._plan.segments, image, self._plan.settings.keep_snapshots)

    def _say_once(self, topic: str, error: Exception) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._launcher.send(Notice(f"{topic}: {error}"))

    def _say_no_room(self, error: Exception) -> None:
        on_disk = "workers pause while checkpoints are written"
        outcome = on_disk if self._plan.settings.out else "a restart would go further back"
        self._say_once(f"no room for a recovery snapshot, so {outcome}", error)

    def prepare(self) -> None:
        """Takes the memory for the next cut now, so that workers pause only for the copy."""
        try:
            self._cuts.prepare(self._tables)
        except SharedMemoryError as error:
            self._say_no_room(error)

    def snapshot(self) -> None:
        try:
            self._store.prepare()
            with self._control.standing_still():
                started = time.monotonic()
                self._store.put(self._store.next_iteration(), self._control.steps)
            Desk(self._plan.segments).rest_after(time.monotonic() - started)
        except SharedMemoryError as error:
            self._say_once("no room for a snapshot", error)

    def cut(self, cut: Cut, save: bool) -> None:
        """The workers are parked, and go on once they hear that it is copied."""
        try:
            self._cuts.take(self._tables, cut)
        except SharedMemoryError as error:
            if not self._plan.settings.out and cut.best and cut.best.number == cut.number:
                raise  # nothing else could hold the best model
            self._say_no_room(error)
            self._save(cut, self._tables)
            if self._plan.settings.out:
                self._cuts.drop()
            self._scheduler.send(("copied",))
        else:
            self._scheduler.send(("copied",))
            if save:
                self._save(cut, self._cuts.open(cut.number))

    def freeze(self) -> None:
        self._control.close_gate()

    def _save(self, cut: Cut, arena: Arena) -> None:
        if self._plan.settings.out:
            with _importing:
                from shmps.checkpoints.folder import RunFolder

            RunFolder(self._plan.settings.out).save(
                cut, arena, self._cuts, self._plan.identity, self._plan.settings.keep
            )
