"""The launcher: it owns a job's memory and processes, and watches for deaths.

It never takes a lock that a child can hold. There is one way to recover: stop everyone, make every lock and queue
anew, and restore the last cut.
"""

import copy
import pickle
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import cloudpickle
import msgspec

from shmps.cache import folder as cache
from shmps.checkpoints.folder import RunFolder
from shmps.errors import JobStoppedError, ProcessDiedError, RunFolderError
from shmps.initializers import Initializer
from shmps.kernels import Kernel, loader
from shmps.linux import usable_cpus
from shmps.memory import Arena
from shmps.runtime import budget, meetings, queues, rehearsal, staging
from shmps.runtime.built import built
from shmps.runtime.control import Control, lay_out
from shmps.runtime.events import Logged, Notice
from shmps.runtime.gauges import Gauges
from shmps.runtime.journal import Journal
from shmps.runtime.origin import Origin, identify
from shmps.runtime.payload import Payload
from shmps.runtime.plan import Plan, PoolPlan, lane_count, marks
from shmps.runtime.pool import slots
from shmps.runtime.pool.relief import Relief
from shmps.runtime.processes import PLAIN, POOLED, Crew
from shmps.runtime.result import Result, Served, Staleness
from shmps.runtime.watch import Watch
from shmps.segments import OwnedSegments
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Cut, Cuts
from shmps.snapshots.snapshot import Snapshot
from shmps.snapshots.store import Store
from shmps.tables.handles import kernels_for
from shmps.tables.image import Image
from shmps.tables.specs import Dense, TableSpec

_EXIT_GRACE = 5.0


class PoolOrder(NamedTuple):
    """What the workers of a pool run, and the shared memory that its tasks need."""

    payload: Payload
    slots: int
    buffer_bytes: int
    common_bytes: int = 0


def job_kernels(specs: Mapping[str, TableSpec], settings: JobSettings) -> list[Kernel[Any, Any]]:
    """What every job with such tables and settings runs, the slowest to compile first."""
    kernels: list[Kernel[Any, Any]] = [meetings.meet, queues.serve, queues.submit, queues.hold_table]
    kernels += [meetings.pour if settings.mode == "sync" else meetings.keep_pace]
    kernels += [queues.attend_queues] if settings.servers_only or usable_cpus() > (settings.workers or 1) else []
    kernels += (
        [staging.stage_pushes, staging.aim_pulls] if any(isinstance(spec, Dense) for spec in specs.values()) else []
    )
    return [*(kernel for spec in specs.values() for kernel in kernels_for(spec)), *kernels]


class Launcher:
    """`begin` runs in the caller's thread, so that bad input raises there. `see_through` runs in one of its own."""

    def __init__(
        self,
        payload: Payload,
        specs: Mapping[str, TableSpec],
        settings: JobSettings,
        kernels: Iterable[Kernel[Any, Any]],
        about: Any,
        on_event: Callable[[Logged | Notice], None],
        wants_weights: bool,
        pool: PoolOrder | None,
    ) -> None:
        self._wants_weights, self._pool_payload, self._crew_settings = wants_weights, pool and pool.payload, settings
        self._pool_sizes = pool[1:] if pool else None
        settings = msgspec.structs.replace(settings, workers=1, mode="sync") if pool else settings
        self._payload, self._specs, self._settings = payload, specs, settings
        self._kernels, self._journal, self._gauges = (
            [*kernels, *job_kernels(specs, settings)],
            Journal(on_event),
            Gauges(),
        )
        self._workers, self._cpus = settings.workers or 1, usable_cpus()
        self._ranks = (0, self._workers)
        self._folder = RunFolder(settings.out) if settings.out else None
        self._identity = identify(
            specs, settings, about, (self._pool_payload or payload).digests() if settings.out else {}
        )
        self._origin = Origin(specs, settings, self._identity, self._journal.say)
        self._watch, self._restarts, self._stack = Watch(self._workers, self._journal, self._tick), 0, ExitStack()
        self.stop_asked, self.abort_asked = self._watch.stop_asked, self._watch.abort_asked

    def pids(self) -> dict[str, int]:
        return dict(self._crew.pids)

    def _tick(self) -> None:
        self._gauges.look(now := time.monotonic())
        self._journal.keep_time(self._gauges.sample, self.pids, now)

    def begin(self, crew: Crew | None) -> None:
        if rehearsal.is_on():
            self._origin.rehearse(self._folder)
            raise rehearsal.Rehearsed(self._crew_settings, self._identity["about"], self._specs, self._needs())
        with ExitStack() as stack:
            stack.enter_context(cache.limited("off" if self._settings.no_cache else None))
            self.segments = OwnedSegments()
            stack.callback(self.segments.close)
            stack.callback(self._let_go)
            Arena.create(self.segments.path("desk"), movable=True)
            self._cuts, settings = Cuts(self.segments, self._cpus), self._settings
            if self._folder:
                stack.enter_context(self._folder.claimed(self.segments.job, settings.resume, settings.overwrite))
            self._find_origin()
            self._hire(crew)
            stack.callback(lambda: self._crew.end())
            stack.enter_context(built(self._specs, self._kernels, self._journal.say))
            self._store_payload()
            self._send_plan(cut := self._create_tables())
            self._journal.begin(self.segments, self._folder, self._crew_settings, self._identity["about"], cut.step)
            self._stack = stack.pop_all()

    def _let_go(self) -> None:
        """Unlinked memory is freed only once it is unmapped too, and a job's handle may be kept for long."""
        self._gauges.detach()
        for name in ("_tables", "_control", "_payload_arena", "_payload", "_pool_payload"):
            vars(self).pop(name, None)

    def _find_origin(self) -> None:
        settings, forms = self._settings, self._origin.forms
        self._origin.find(self._folder if settings.resume else None)
        if (cut := self._origin.cut()).number:
            self._journal.say(f"resuming from step {cut.step:,}")
        elif settings.resume:
            self._journal.say(f"{settings.out} has no checkpoint yet, so the run starts from the beginning")
        budget.check_and_state(forms, self._origin.rows(), self._needs(), settings, self._journal.say)

    def _needs(self) -> dict[str, int]:
        arguments = sum(each.size for each in (self._payload, self._pool_payload) if each)
        count, each, common = self._pool_sizes or (0, 0, 0)
        return budget.needs(self._origin.forms, self._origin.rows(), arguments, count * each + common, self._settings)

    def _hire(self, crew: Crew | None = None) -> None:
        self._crew = crew or Crew(self._crew_settings, mains=POOLED if self._pool_sizes else PLAIN)

    def _store_payload(self) -> None:
        self._payload_arena = Arena.create(self.segments.path("payload"), movable=True)
        specs = {name: without_bulk(spec) for name, spec in self._specs.items()}
        self._contents = self._payload_arena.add(cloudpickle.dumps((dict(loader.object_code), specs)))
        self._function = self._payload.store(self._payload_arena)
        self._pool_function = self._pool_payload and tuple(self._pool_payload.store(self._payload_arena))
        del self._payload, self._pool_payload

    def _create_tables(self) -> Cut:
        self.segments.remove("tables")
        vars(self).pop("_tables", None)
        self._tables = Arena.create(self.segments.path("tables"))
        image, cut = self._origin.create_tables(self._tables), self._origin.cut()
        if self._settings.snapshot_every and not self.segments.numbers("snapshot"):
            Store(self.segments, image, self._settings.keep_snapshots).put(0, cut.step)
        return cut

    def _send_plan(self, cut: Cut) -> None:
        settings = self._settings
        self.segments.remove("control", "requests")
        Arena.create(self.segments.path("requests"), movable=True)
        arena = Arena.create(self.segments.path("control"), movable=True)
        image = Image.open(self._tables)
        shards = sum(storage.header.shard_count for storage in image.tables.values())
        cpus = 1 if self._pool_sizes else self._cpus  # the others are the pool's
        lanes = lane_count(self._workers, settings.servers or 1, cpus)
        places = lay_out(arena, cut.clocks, len(self._specs), shards, lanes, cut.step)
        self._control = Control(arena, places, self._workers, settings.mode == "sync")
        self._control.board.next_cut, self._first_step = min(marks(settings, cut.step)), cut.step
        out = self._folder and str(self._folder.root)
        plan = Plan(
            job=self.segments.job,
            settings=cast(JobSettings, SimpleNamespace(**msgspec.structs.asdict(settings) | {"out": out})),
            cpus=cpus,
            places=places,
            contents=self._contents,
            function=tuple(self._function),
            records=[self._payload_arena.add(record) if record else None for record in cut.records],
            identity=self._identity,
            first_step=cut.step,
            next_cut=max(cut.number + 1, self._folder.next_number() if self._folder else 1),
            best=cut.best,
            pool=self._create_pool(),
            ranks=self._ranks,
        )
        self._relief = Relief(self._crew, plan) if plan.pool else None
        self._plan, tasks = plan, plan.pool and slots.Slots(self.segments, plan.pool.places)
        self._gauges.attach(self._control, image, tasks, self._crew_settings.workers or 1)
        self._release()

    def _release(self) -> None:
        """The children begin when they get the plan."""
        for child in self._crew.children:
            with suppress(OSError):  # it is dead, which the watch will find
                child.link.send(self._plan)

    def _create_pool(self) -> PoolPlan | None:
        if not self._pool_sizes:
            return None
        self.segments.remove("pool", *(f"snapshot-{number}" for number in self.segments.numbers("snapshot")))
        layout = slots.lay_out(Arena.create(self.segments.path("pool"), movable=True), *self._pool_sizes)
        return PoolPlan(self._crew_settings.workers or 1, self._cpus, self._pool_function, tuple(layout))

    def see_through(self) -> Result:
        with self._stack, self._journal.ending(self._gauges.sample, self.stop_asked.is_set):
            while True:
                try:
                    return self._conclude(*self._watch.until_the_end(self._crew, self._relief))
                except ProcessDiedError as death:
                    self._crew.end()
                    if self._restarts == self._settings.restarts or self.stop_asked.is_set():
                        self._save_last_cut()
                        spent = f", after {self._restarts} restart{'s' * (self._restarts > 1)}" * bool(self._restarts)
                        raise ProcessDiedError(f"{death}{spent}") from None
                    self._recover(death)
                except (RunFolderError, JobStoppedError):
                    raise
                except Exception:
                    self._crew.end()
                    with suppress(RunFolderError):  # the job's own error says more
                        self._save_last_cut()
                    raise

    def _save_last_cut(self) -> None:
        """For a job that ends badly: the server may not have got it to disk."""
        if self._folder and (number := max(self._cuts.numbers(), default=0)) > max(self._folder.numbers(), default=0):
            cut, arena = self._cuts.read(number), self._cuts.open(number)
            self._folder.save(cut, arena, self._cuts, self._identity, self._settings.keep)

    def _recover(self, death: ProcessDiedError) -> None:
        self._restarts += 1
        self._gauges.detach()
        self._hire()
        numbers, on_disk = self._cuts.numbers(), self._folder.numbers() if self._folder else []
        if numbers and numbers[-1] >= max(on_disk, default=0):
            cut = self._cuts.read(numbers[-1])
            self._tables.restore(self._cuts.open(cut.number), self._cpus)
        else:
            self._origin.find(self._folder)
            cut = self._create_tables()
        self._journal.restart(death, cut, self._settings.restarts)
        self._send_plan(cut)

    def _conclude(self, cut: Cut, saved: bool, stopped: bool) -> Result:
        if stopped:
            self._crew.end()
        if self._folder and not stopped:
            self._folder.save(cut, self._tables, self._cuts, self._identity, self._settings.keep)
        elif self._folder and saved:
            self._journal.say(f"stopped at step {cut.step:,}, and saved in {self._folder.path}: --resume continues it")
        elif self._folder:
            self._save_last_cut()
            self._journal.say("stopped with no new checkpoint, since the workers did not all reach the end of a step")
        snapshot, seats, board = self._model(cut), self._control.seats, self._control.board
        self._crew.end(_EXIT_GRACE)
        stale = sum(seat.total_staleness for seat in seats) / max(cut.step - self._first_step, 1)
        return Result(
            snapshot=snapshot,
            returns=[returned and pickle.loads(returned) for returned in self._watch.returns],
            metrics=self._watch.metrics.means(),
            steps=cut.step,
            staleness=Staleness(max(seat.most_staleness for seat in seats), stale),
            served=Served(board.served_pulls, board.served_pushes),
            restarts=self._restarts,
            stopped=stopped,
        )

    def _model(self, cut: Cut) -> Snapshot:
        if not self._wants_weights:
            return Snapshot.of({}, {}, {"step": cut.step, "about": self._identity["about"]})
        if cut.best is None:
            return Snapshot(Image.open(self._tables).copy_weights({"step": cut.step}))
        if (number := cut.best.number) in self._cuts.numbers():
            return Snapshot(Image.open(self._cuts.open(number)).copy_weights({"step": self._cuts.read(number).step}))
        assert self._folder
        return self._folder.open(number).snapshot()


def without_bulk(spec: TableSpec) -> TableSpec:
    """Children need first values only for the rows that they create."""
    if spec.form.kind == "keyed" or isinstance(spec.init, Initializer):
        return spec
    light = copy.copy(spec)
    object.__setattr__(light, "init", 0.0)
    return light
