"""The launcher: it owns a job's memory and processes, and watches for deaths.

It never takes a lock that a child can hold. There is one way to recover: stop everyone, make every lock and queue
anew, and restore the last cut.
"""

import copy
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from types import SimpleNamespace
from typing import Any, cast

import cloudpickle
import msgspec

from shmps.checkpoints.checkpoint import Checkpoint
from shmps.checkpoints.folder import RunFolder
from shmps.errors import JobStoppedError, ProcessDiedError, ShmpsError
from shmps.initializers import Initializer
from shmps.kernels import Kernel, build, loader
from shmps.linux import usable_cpus
from shmps.memory import Arena, require_room
from shmps.runtime import meetings, origin, queues, staging
from shmps.runtime.child import Failure
from shmps.runtime.control import Control, lay_out
from shmps.runtime.events import Logged, Notice
from shmps.runtime.payload import Payload
from shmps.runtime.plan import Plan, lane_count, marks
from shmps.runtime.processes import Child, Crew
from shmps.runtime.result import Metrics, Result, Served, Staleness
from shmps.segments import OwnedSegments
from shmps.settings import JobSettings
from shmps.snapshots.recovery import Cut, Cuts
from shmps.snapshots.snapshot import Snapshot
from shmps.snapshots.store import Store
from shmps.tables.handles import kernels_for
from shmps.tables.image import Image
from shmps.tables.specs import Dense, TableSpec

_TICK = 0.02
_EXIT_GRACE = 5.0
_WORTH_STATING = 256 << 20  # bytes


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in another process."""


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
    ) -> None:
        self._payload, self._specs, self._settings, self._about = payload, specs, settings, about
        self._kernels, self._on_event = [*kernels, *job_kernels(specs, settings)], on_event
        self._workers, self._cpus = settings.workers or 1, usable_cpus()
        self._folder = RunFolder(settings.out) if settings.out else None
        self._identity = origin.identify(specs, settings, about, payload.digest() if settings.out else "")
        self._returns: list[bytes | None] = [None] * self._workers
        self._metrics, self._restarts, self._stack = Metrics(), 0, ExitStack()
        self.stop_asked, self.abort_asked = threading.Event(), threading.Event()
        self.pids: dict[str, int] = {}

    def _say(self, text: str) -> None:
        self._on_event(Notice(text))

    def begin(self) -> None:
        with ExitStack() as stack:
            self.segments = OwnedSegments()
            stack.callback(self.segments.close)
            stack.callback(self._let_go)
            Arena.create(self.segments.path("desk"))
            self._cuts, settings = Cuts(self.segments, self._cpus), self._settings
            self._base = RunFolder(settings.start_from).model() if settings.start_from else None
            if self._folder:
                stack.enter_context(self._folder.claimed(self.segments.job, settings.resume, settings.overwrite))
            saved = self._checkpoint_to_resume() if settings.resume else None
            if self._base and not saved:
                origin.check_reusable(self._base, self._specs, self._say)
            self._state_memory()
            self._hire()
            stack.callback(lambda: self._crew.end())
            build(self._kernels, self._say)
            self._store_payload()
            self._send_plan(self._create_tables(saved))
            self._stack = stack.pop_all()

    def _let_go(self) -> None:
        """Unlinked memory is freed only once it is unmapped too, and a job's handle may be kept for long."""
        for name in ("_tables", "_control", "_payload_arena", "_payload"):
            vars(self).pop(name, None)

    def _checkpoint_to_resume(self) -> Checkpoint | None:
        assert self._folder
        saved = self._folder.newest_sound(self._say)
        if saved is None:
            self._say(f"{self._folder.path} has no checkpoint yet, so the run starts from the beginning")
        else:
            origin.check_resumable(saved, self._identity)
            self._say(f"resuming from step {saved.manifest['step']:,}")
        return saved

    def _state_memory(self) -> None:
        tables, gradients = origin.bytes_needed(self._specs, self._workers)
        require_room(tables + gradients + self._payload.size)
        cuts = 2 * tables * bool(self._settings.out or self._settings.restarts)
        if cuts > _WORTH_STATING:
            parts = {
                "tables": tables,
                "gradients": gradients,
                "arguments": self._payload.size,
                "recovery snapshots": cuts,
            }
            listed = ", ".join(f"{name} {size / 1e9:.2f} GB" for name, size in parts.items() if size > 5e6)
            self._say(f"shared memory: {listed}; each snapshot for readers is one more copy of the weights")

    def _hire(self) -> None:
        self._crew = Crew(self._workers, self._settings.servers or 1, self._settings.threads or 1)
        self.pids = {child.name: cast(int, child.pid) for child in self._crew.children}

    def _store_payload(self) -> None:
        self._payload_arena = Arena.create(self.segments.path("payload"))
        specs = {name: _without_bulk(spec) for name, spec in self._specs.items()}
        self._contents = self._payload_arena.add(cloudpickle.dumps((dict(loader.object_code), specs)))
        self._function = self._payload.store(self._payload_arena)
        del self._payload

    def _create_tables(self, saved: Checkpoint | None) -> Cut:
        self.segments.remove("tables")
        vars(self).pop("_tables", None)
        self._tables = Arena.create(self.segments.path("tables"))
        about = self._identity["about"]
        image = origin.create_tables(self._tables, self._specs, self._settings, about, saved or self._base, bool(saved))
        cut = saved.cut() if saved else Cut(0, 0, None, [0] * self._workers, [None] * self._workers)
        if self._settings.snapshot_every and not self.segments.numbers("snapshot"):
            Store(self.segments, image, self._settings.keep_snapshots).put(cut.step)
        return cut

    def _send_plan(self, cut: Cut) -> None:
        settings = self._settings
        self.segments.remove("control", "requests")
        Arena.create(self.segments.path("requests"))
        arena = Arena.create(self.segments.path("control"))
        shards = sum(storage.header.shard_count for storage in Image.open(self._tables).tables.values())
        lanes = lane_count(self._workers, settings.servers or 1, self._cpus)
        places = lay_out(arena, cut.clocks, len(self._specs), shards, lanes, cut.step)
        self._control = Control(arena, places, self._workers, settings.mode == "sync")
        self._control.board.next_cut, self._first_step = min(marks(settings, cut.step)), cut.step
        plan = Plan(
            job=self.segments.job,
            settings=cast(JobSettings, SimpleNamespace(**msgspec.structs.asdict(settings))),
            cpus=self._cpus,
            places=places,
            contents=self._contents,
            function=tuple(self._function),
            records=[self._payload_arena.add(record) if record else None for record in cut.records],
            identity=self._identity,
            first_step=cut.step,
            next_cut=max(cut.number + 1, self._folder.next_number() if self._folder else 1),
            best=cut.best,
        )
        for child in self._crew.children:
            with suppress(OSError):  # it is dead, which the watch will find
                child.link.send(plan)

    def see_through(self) -> Result:
        with self._stack:
            while True:
                try:
                    return self._conclude(*self._watch())
                except ProcessDiedError as death:
                    self._crew.end()
                    if self._restarts == self._settings.restarts or self.stop_asked.is_set():
                        spent = (
                            f", after {self._restarts} restart{'s' * (self._restarts > 1)}" if self._restarts else ""
                        )
                        raise ProcessDiedError(f"{death}{spent}") from None
                    self._recover(death)

    def _recover(self, death: ProcessDiedError) -> None:
        self._restarts += 1
        self._hire()
        numbers, on_disk = self._cuts.numbers(), self._folder.numbers() if self._folder else []
        if numbers and numbers[-1] >= max(on_disk, default=0):
            cut = self._cuts.read(numbers[-1])
            self._tables.restore(self._cuts.open(cut.number), self._cpus)
        else:
            cut = self._create_tables(self._folder.newest_sound(self._say) if self._folder else None)
        where = f"step {cut.step:,}" if cut.number else "the beginning"
        self._say(f"{death}; restart {self._restarts} of {self._settings.restarts}, from {where}")
        self._send_plan(cut)

    def _watch(self) -> tuple[Cut, bool, bool]:
        """Passes on the children's messages until the scheduler's last one."""
        links: dict[Any, Child] = {child.link: child for child in self._crew.children}
        ending, told, gone = None, False, set()
        while (ready := wait(list(links), 0 if ending else _TICK)) or not ending:
            if self.abort_asked.is_set():
                raise JobStoppedError("the job was stopped at once, with no new checkpoint")
            if self.stop_asked.is_set() and not told:
                with suppress(OSError):
                    self._crew.scheduler.link.send("stop")
                told = True
            for link in ready:
                try:
                    message = links[link].link.recv()
                except (EOFError, OSError):
                    child = links.pop(link)
                    if not ending and link not in gone:
                        raise ProcessDiedError(child.cause_of_death()) from None
                else:
                    if message == ("gone",):
                        gone.add(link)
                    else:
                        ending = self._hear(links[link], message) or ending
        return cast(tuple[Cut, bool, bool], ending)

    def _hear(self, child: Child, message: Any) -> Any:
        if isinstance(message, Failure):
            raise _revive(message, child.name)
        if isinstance(message, Logged):
            self._metrics.add(message)
        if isinstance(message, Logged | Notice):
            self._on_event(message)
        elif message[0] == "returned":
            self._returns[child.rank] = message[1]
        else:
            return message[1:]
        return None

    def _conclude(self, cut: Cut, saved: bool, stopped: bool) -> Result:
        if stopped:
            self._crew.end()
        if self._folder and not stopped:
            self._folder.save(cut, self._tables, self._cuts, self._identity, self._settings.keep)
        elif self._folder and saved:
            self._say(f"stopped at step {cut.step:,}, and saved in {self._folder.path}: --resume continues it")
        elif self._folder:
            self._say("stopped with no new checkpoint, since the workers did not all reach the end of a step")
        snapshot, seats, board = self._model(cut), self._control.seats, self._control.board
        self._crew.end(_EXIT_GRACE)
        stale = sum(seat.total_staleness for seat in seats) / max(cut.step - self._first_step, 1)
        return Result(
            snapshot=snapshot,
            returns=[returned and pickle.loads(returned) for returned in self._returns],
            metrics=self._metrics.means(),
            steps=cut.step,
            staleness=Staleness(max(seat.most_staleness for seat in seats), stale),
            served=Served(board.served_pulls, board.served_pushes),
            restarts=self._restarts,
            stopped=stopped,
        )

    def _model(self, cut: Cut) -> Snapshot:
        if cut.best is None:
            return Snapshot(Image.open(self._tables).copy_weights({"step": cut.step}))
        if (number := cut.best.number) in self._cuts.numbers():
            return Snapshot(Image.open(self._cuts.open(number)).copy_weights({"step": self._cuts.read(number).step}))
        assert self._folder
        return self._folder.open(number).snapshot()


def _without_bulk(spec: TableSpec) -> TableSpec:
    """Children need first values only for the rows that they create."""
    if spec.form.kind == "keyed" or isinstance(spec.init, Initializer):
        return spec
    light = copy.copy(spec)
    object.__setattr__(light, "init", 0.0)
    return light


def _revive(failure: Failure, name: str) -> BaseException:
    try:
        error = pickle.loads(failure.pickled)
    except Exception:
        error = RuntimeError(failure.summary)
    if not isinstance(error, Exception):  # such as SystemExit, which would end the host
        error = ShmpsError(f"{name} raised {failure.summary}")
    error.__cause__ = RemoteTraceback(f"in {name}:\n{failure.traceback}")
    return cast(BaseException, error)
