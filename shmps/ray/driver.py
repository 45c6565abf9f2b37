"""The launcher of a job on several hosts. It holds the last checkpoint, writes the run folder, and restarts."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shmps.cache import folder as cache
from shmps.checkpoints import plain
from shmps.checkpoints.folder import RunFolder
from shmps.errors import InputError, JobStoppedError, ProcessDiedError
from shmps.kernels import Kernel
from shmps.memory import Arena
from shmps.ray.cluster import connected, live_nodes
from shmps.ray.host import Done, Host, Order, Saved
from shmps.runtime import rehearsal
from shmps.runtime.budget import needs, table_bytes
from shmps.runtime.child import Failure
from shmps.runtime.events import Logged, Noted, Notice
from shmps.runtime.gauges import sizes_of
from shmps.runtime.journal import Journal
from shmps.runtime.launcher import without_bulk
from shmps.runtime.origin import Origin, identify
from shmps.runtime.payload import Payload
from shmps.runtime.result import Metrics, Result, Served, Staleness, Traffic
from shmps.runtime.watch import revive
from shmps.segments import OwnedSegments, sweep
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Best, Cut
from shmps.snapshots.snapshot import Snapshot
from shmps.tables.image import Image
from shmps.tables.specs import TableSpec

_TICK, _STOP_PATIENCE, _START_SECONDS, _END_SECONDS = 0.05, 20.0, 120.0, 10.0


class Driver:
    """To a `Job` it is what a `Launcher` is."""

    def __init__(
        self,
        payload: Payload,
        open_payload: Callable[[ExitStack], Payload] | None,
        specs: Mapping[str, TableSpec],
        settings: JobSettings,
        kernels: Iterable[Kernel[Any, Any]],
        about: Any,
        on_event: Callable[[Logged | Notice], None],
    ) -> None:
        """With `open_payload`, each host makes its own payload, from its own view of the files."""
        if settings.snapshot_every:
            raise InputError("a job on several hosts has checkpoints, but no numbered snapshots")
        self._specs, self._settings, self._hosts = specs, settings, settings.hosts or 1
        self._journal, self._arguments, self._steps = Journal(on_event), payload.size, 0
        as_one = msgspec.structs.replace(settings, workers=settings.all_workers)
        self._identity = identify(specs, as_one, about, payload.digests() if settings.out else {})
        self._origin = Origin(specs, as_one, self._identity, self._journal.say)
        light = {name: without_bulk(spec) for name, spec in specs.items()}
        self._order = Order(
            open_payload or payload.again, light, settings, list(kernels), list(map(os.path.abspath, sys.path)), {}
        )
        self._folder = RunFolder(settings.out) if settings.out else None
        self.stop_asked, self.abort_asked = threading.Event(), threading.Event()
        self._metrics, self._restarts, self._pids = Metrics(), 0, dict[str, int]()
        self._actors: list[Any] = []
        self._lost: set[str] = set()  # nodes, which Ray may not yet know to be dead

    def pids(self) -> dict[str, int]:
        return dict(self._pids)

    def _sample(self) -> dict[str, Any]:
        """The tables are as of the last checkpoint. `shmps status` on a node shows that host's own figures."""
        return sizes_of(Image.open(self._tables)) | {"steps": max(self._steps, self._cut.step)}

    def begin(self) -> None:
        if rehearsal.is_on():
            self._origin.rehearse(self._folder)
            parts = needs(self._origin.forms, self._origin.rows(), self._arguments, 0, self._settings) | {"recovery": 0}
            raise rehearsal.Rehearsed(self._settings, self._identity["about"], self._specs, parts)
        with ExitStack() as stack:
            self.segments, settings = OwnedSegments(), self._settings
            stack.callback(sweep)  # a lost node may have been on this machine
            stack.callback(self.segments.close)
            if self._folder:
                stack.enter_context(self._folder.claimed(self.segments.job, settings.resume, settings.overwrite))
            self._origin.find(self._folder if settings.resume else None)
            if stack.enter_context(connected(settings.ray_address, self._journal.say)):
                own = {"HOME": os.path.expanduser("~"), "SHMPS_CACHE_DIR": cache.path()}
                self._order = self._order._replace(environment=own)
            elif (count := len(live_nodes())) < self._hosts:
                raise InputError(f"the job needs {self._hosts} nodes, and the Ray cluster has {count}")
            self._from_origin()
            self._best: tuple[Cut, Arena] | None = None
            if self._cut.number:
                self._journal.say(f"resuming from step {self._cut.step:,}")
            self._journal.begin(self.segments, self._folder, settings, self._identity["about"], self._cut.step)
            self._stack = stack.pop_all()

    def _from_origin(self) -> None:
        least = table_bytes(self._origin.forms, self._settings.all_workers, self._origin.rows())
        self._tables = Arena.private(max(least + (64 << 20), psutil.virtual_memory().total // 2))  # only addresses
        self._origin.create_tables(self._tables)
        self._cut = self._origin.cut()

    def see_through(self) -> Result:
        with self._stack, self._journal.ending(self._sample, self.stop_asked.is_set):
            while True:
                try:
                    return self._conclude(self._attempt())
                except ProcessDiedError as death:
                    if self._restarts == self._settings.restarts or self.stop_asked.is_set():
                        raise
                    self._recover(death)
                finally:
                    self._dismiss()

    def _recover(self, death: ProcessDiedError) -> None:
        self._restarts += 1
        records = [plain.loads(record) for record in self._cut.records if record]
        if not any(record["state"] or record["batches"]["calls"] for record in records):
            self._from_origin()  # such a function may know nothing of resuming
            self._best = None
        self._journal.restart(death, self._cut, self._settings.restarts)

    def _hire(self) -> list[str]:
        nodes = [node for node in live_nodes() if node not in self._lost] or live_nodes()
        if len(nodes) < self._hosts and self._restarts:
            self._journal.say(f"{self._hosts} hosts now share {len(nodes)} node{'s' * (len(nodes) > 1)}")
        kind: Any = ray.remote(Host)
        options = {"num_cpus": 0, "max_concurrency": 2 * self._hosts + 4}
        chosen = [nodes[number % len(nodes)] for number in range(self._hosts)]
        self._actors = [
            kind.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False), **options).remote()
            for node in chosen
        ]
        return chosen

    def _attempt(self) -> list[Done] | None:
        """Gives None if it was stopped."""
        nodes, shared = self._hire(), [ray.put(self._order), ray.put(self._tables.to_bytes()), self._cut]
        begun = {actor.begin.remote(number, self._actors, *shared): number for number, actor in enumerate(self._actors)}
        polls = begun | {actor.events.remote(): number for number, actor in enumerate(self._actors)}
        done, started, stop_by, saved_before = dict[int, Done](), time.monotonic(), 0.0, 0
        while len(done) < self._hosts:
            self._journal.keep_time(self._sample, self.pids, time.monotonic())
            if self.abort_asked.is_set():
                raise JobStoppedError("the job was stopped at once, with no new checkpoint")
            if self.stop_asked.is_set() and not stop_by:
                stop_by, saved_before = time.monotonic() + _STOP_PATIENCE, self._cut.number
                for actor in self._actors:
                    actor.stop.remote()
            if stop_by and (self._cut.number > saved_before or time.monotonic() > stop_by):
                return None
            if polls.keys() & begun and time.monotonic() > started + _START_SECONDS:
                raise InputError(f"Ray did not start all hosts in {_START_SECONDS:.0f} s")
            for ready in ray.wait(list(polls), timeout=_TICK)[0]:
                number = polls.pop(ready)
                for event in self._receive(ready, number, nodes[number]) or ():
                    if isinstance(event, Done):
                        done[number] = event
                    else:
                        self._hear(number, event)
                if ready not in begun and number not in done:
                    polls[self._actors[number].events.remote()] = number
        return [done[number] for number in range(self._hosts)]

    def _receive(self, ready: Any, number: int, node: str) -> Any:
        try:
            return ray.get(ready)
        except ray.exceptions.RayError as error:
            reason = str(error).strip().splitlines()[-1]
            if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                raise InputError(
                    f"host {number} cannot run the job; does its node have this shmps? {reason}"
                ) from error
            self._lost.add(node)
            raise ProcessDiedError(f"host {number} was lost") from None

    def _hear(self, number: int, event: Any) -> None:
        if isinstance(event, Failure):
            error = revive(event, f"host {number}")
            if isinstance(error, ProcessDiedError | InputError):
                error.args = (f"host {number}: {error}",)
            raise error
        if isinstance(event, Saved):
            self._keep(event)
        elif isinstance(event, dict):
            self._pids |= event
        elif isinstance(event, Logged):
            self._metrics.add(event)
            self._journal(event)
            self._steps = event.step
        elif isinstance(event, Noted):
            self._journal(event)
        else:
            self._journal.say(f"host {number}: {event.text}")

    def _keep(self, saved: Saved) -> None:
        clocks = [clock for pause in saved.pauses for clock in pause.clocks]
        records = [record for pause in saved.pauses for record in pause.items]
        scores, best = [score for pause in saved.pauses for score in pause.scores], self._cut.best
        number = max(self._cut.number + 1, self._folder.next_number() if self._folder else 1)
        if scores and (best is None or sum(scores) / len(scores) < best.score):
            best = Best(number, sum(scores) / len(scores))
        self._cut = Cut(number, (max if self._settings.mode == "sync" else sum)(clocks), best, clocks, records)
        self._tables = Arena.of_bytes(saved.tables)
        if self._folder:
            self._folder.save(self._cut, self._tables, None, self._identity, self._settings.keep)
        elif best and best.number == number:
            self._best = self._cut, self._tables

    def _dismiss(self) -> None:
        actors, self._actors = self._actors, []
        with suppress(ray.exceptions.RayError):
            ray.wait([actor.end.remote() for actor in actors], num_returns=len(actors), timeout=_END_SECONDS)
        for actor in actors:
            ray.kill(actor)

    def _conclude(self, done: list[Done] | None) -> Result:
        if done is None and self._folder:
            saved = f"{self._folder.path} has step {self._cut.step:,}, and --resume continues it"
            self._journal.say(f"stopped; {saved}" if self._cut.number else "stopped before the first checkpoint")
        if self._cut.best and self._folder:
            snapshot = self._folder.open(self._cut.best.number).snapshot()
        else:
            cut, tables = self._best or (self._cut, self._tables)
            snapshot = Snapshot(Image.open(tables).copy_weights({"step": cut.step}))
        results = [each.result for each in done or ()]
        return Result(
            snapshot=snapshot,
            returns=[each for result in results for each in result.returns] or [None] * self._settings.all_workers,
            metrics=self._metrics.means(),
            steps=self._cut.step,
            staleness=max((result.staleness for result in results), default=Staleness(0, 0)),
            served=Served(sum(each.served.pulls for each in results), sum(each.served.pushes for each in results)),
            restarts=self._restarts,
            stopped=done is None,
            traffic=Traffic(done[0].rounds, sum(each.bytes for each in done)) if done else None,
        )
