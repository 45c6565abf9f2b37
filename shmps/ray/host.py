"""The Ray actor on each node. It is the launcher of that host's job, and owns a shard of the shared copy."""

import os
import queue
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import msgspec
import ray

from shmps.errors import JobStoppedError
from shmps.kernels import Kernel
from shmps.linux import reuse_freed_memory
from shmps.memory import Arena, require_room
from shmps.ray import geo
from shmps.ray.exchange import Answer, Exchange, Offer
from shmps.ray.worker_main import note_ids
from shmps.runtime.child import Failure
from shmps.runtime.events import Pause
from shmps.runtime.launcher import Launcher
from shmps.runtime.payload import Payload
from shmps.runtime.processes import Crew
from shmps.runtime.result import Result
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Cut
from shmps.tables.image import Image
from shmps.tables.specs import TableSpec

_TICK = 0.1


class Order(NamedTuple):
    """The job, as every host gets it."""

    payload: Callable[[ExitStack], Payload]
    specs: Mapping[str, TableSpec]
    settings: JobSettings
    kernels: list[Kernel[Any, Any]]
    path: list[str]  # the driver's, for the modules that the user's function needs
    environment: Mapping[str, str]


class Saved(NamedTuple):
    """From the first host, whose tables have the same weights as all the others'."""

    pauses: list[Pause]
    tables: Any  # the arena's bytes


class Done(NamedTuple):
    result: Result
    rounds: int
    bytes: int


class _HostLauncher(Launcher):
    """It starts from the driver's tables. Its job parks for a checkpoint every so many steps, and takes none."""

    def __init__(
        self, order: Order, payload: Payload, host: int, tables: Any, cut: Cut, tell: Callable[[Any], None]
    ) -> None:
        given, workers = order.settings, order.settings.workers or 1
        every = given.exchange_every * (1 if given.mode == "sync" else workers)
        own = {"out": None, "resume": False, "start_from": None, "snapshot_every": None, "checkpoint_every": every}
        settings = msgspec.structs.replace(given, restarts=1, **own)
        super().__init__(
            payload, order.specs, settings, [*order.kernels, *geo.KERNELS, note_ids], None, tell, False, None
        )
        self._watch._on_event = tell  # the driver keeps the log
        self._ranks, self._given = (host * workers, (given.hosts or 1) * workers), tables
        clocks, records = cut.clocks[host * workers :][:workers], cut.records[host * workers :][:workers]
        self._first_cut = Cut(cut.number, (max if given.mode == "sync" else sum)(clocks), None, clocks, records)

    def _find_origin(self) -> None:
        require_room(len(self._given) + self._payload.size)

    def _hire(self, crew: Crew | None = None) -> None:
        self._crew = Crew(self._settings, mains=("ray.worker", "ray.scheduler"))

    def _create_tables(self) -> Cut:
        self._tables = Arena.create(self.segments.path("tables"))
        self._tables.copy_from(Arena.of_bytes(vars(self).pop("_given")), self._cpus)
        return self._first_cut

    def _release(self) -> None:
        """Not until the exchange has copied the tables."""

    def release(self) -> None:
        super()._release()

    def _recover(self, death: Exception) -> None:
        """That is for the driver, since all hosts must go back together."""
        raise death


class Host:
    """Ray calls its methods in several threads."""

    def __init__(self) -> None:
        reuse_freed_memory()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._exchange: Future[Exchange] = Future()
        self._aborted, self._threads = threading.Event(), ThreadPoolExecutor(2)
        self._launcher: _HostLauncher | None = None
        self._running: Future[None] | None = None

    def begin(self, number: int, peers: list[Any], order: Order, tables: Any, cut: Cut) -> None:
        self._number, self._peers = number, peers
        self._running = self._threads.submit(self._run, order, tables, cut)

    def _run(self, order: Order, tables: Any, cut: Cut) -> None:
        sys.path += [folder for folder in order.path if folder not in sys.path]
        os.environ.update(order.environment)
        try:
            with ExitStack() as stack:
                launcher = _HostLauncher(order, order.payload(stack), self._number, tables, cut, self._events.put)
                launcher._watch.abort_asked, launcher._watch.on_pause = self._aborted, self._meet
                launcher.begin(None)
                stack.enter_context(launcher._stack)
                self._launcher, requests = launcher, Arena.open(launcher.segments.path("requests"))
                exchange = Exchange(
                    Image.open(launcher._tables), requests, order.specs, order.settings, self._number, self._send
                )
                self._exchange.set_result(exchange)
                launcher.release()
                self._events.put({f"host {self._number} {name}": pid for name, pid in launcher.pids().items()})
                self._events.put(Done(launcher.see_through(), exchange.rounds, exchange.bytes))
        except BaseException as error:
            self._events.put(Failure.of(error))

    def _meet(self, pause: Pause) -> Any:
        return self._exchange.result().meet(pause, self._save)

    def _save(self, pauses: list[Pause]) -> None:
        if self._number == 0 and self._launcher:
            self._events.put(Saved(pauses, self._launcher._tables.to_bytes()))

    def _send(self, number: int, offers: list[Offer]) -> Callable[[], list[Answer]]:
        futures = [
            self._threads.submit(self.take_offer, number, self._number, offer)
            if owner == self._number
            else self._peers[owner].take_offer.remote(number, self._number, offer).future()
            for owner, offer in enumerate(offers)
        ]
        return lambda: list(map(self._await, futures))

    def _await(self, future: Future[Any]) -> Any:
        while not self._aborted.is_set():
            try:
                return future.result(_TICK)
            except TimeoutError:
                continue
            except ray.exceptions.RayActorError:  # the driver finds that loss too, and names it
                self._aborted.wait()
        raise JobStoppedError("the job was stopped")

    def take_offer(self, number: int, host: int, offer: Offer) -> Answer:
        return self._exchange.result().owner.take_offer(number, host, offer)

    def events(self) -> list[Any]:
        """Waits for at least one."""
        found = [self._events.get()]
        while not self._events.empty():
            found.append(self._events.get())
        return found

    def stop(self) -> None:
        """From now on each step ends in a pause, until one of them has given a checkpoint."""
        self._exchange.result().stopping = True
        assert self._launcher
        self._launcher._control.board.cut_wanted = 1

    def end(self) -> None:
        """Returns once this host's processes and shared memory are gone."""
        self._aborted.set()
        if self._running:
            self._running.result()
