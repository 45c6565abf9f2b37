"""A worker's or server's private view of the whole job, as the runtime's kernels take it."""

import pickle
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from shmps.cache import folder as cache
from shmps.kernels import helper, loader, pointer
from shmps.kernels.primitives import atomic_load, atomic_swap, field
from shmps.locks import wait_while
from shmps.runtime.control import Seat, words_per_worker
from shmps.runtime.plan import Plan, lane_count
from shmps.structs import Struct, address_of
from shmps.tables.handles import Handles
from shmps.tables.image import Image
from shmps.tables.records import Lock, Table
from shmps.tables.specs import TableSpec

SYNC, ASYNC, BOUNDED = 0, 1, 2
TASK_BITS = 16  # a task is a table's number, then this many bits for one of its shards
_SPINS_ON_OWN_CPU, _SPINS_ON_SHARED_CPU = 20_000, 10
_LOCK_SPINS_ON_SHARED_CPU = 1000  # a lock's holder is usually running, and done soon
_STREAMING_BYTES = 16 << 20  # that one CPU copies for a table in a step
_CROSSING_BYTES = 3 << 20  # of a table's sync gradients. Beyond this, memory serves them faster than a distant cache


class Context(Struct):
    rank: int
    workers: int
    servers: int
    mode: int
    staleness: int
    spins: int
    lock_spins: int
    crowded: int  # more processes are at work than there are CPUs
    vain_spins: int  # how many in a row ended in sleep
    waits_without_spin: int  # before the next try
    no_yield_until: int
    seconds: int  # with the next, a timespec
    nanoseconds: int
    is_server: int
    servers_only: int
    spare_cpus: int
    table_count: int
    tables: int  # the address of each Table
    requests: int  # the base of their arena
    row_words: int  # between two workers' reservoirs, or queues
    tails: int  # for each table, the address of this worker's last pending request
    scratch: int
    tasks: int  # every shard of every table, by lane
    task_count: int
    lanes: int
    lane: int  # where this process begins
    lane_bounds: int
    # Entries of kernels:
    pour: int
    serve: int
    # The addresses of control.Places:
    board: int
    gate: int
    arrivals: int
    meeting: int
    tasks_done: int
    clocks_moved: int
    server_bell: int
    cursors: int
    seats: int
    reservoirs: int
    queues: int
    pours: int
    locks: int


@helper
def table_at(context: Context, number: int) -> Table:
    return Table.at(pointer(context.tables, np.int64)[number])


@helper
def reservoir_of(context: Context, rank: int) -> Any:
    return pointer(context.reservoirs + 8 * context.row_words * rank, np.int64)


@helper
def enter_gate(context: Context) -> None:
    """Comes before any change to the tables, and waits out a snapshot."""
    busy = field(Seat.nth(context.seats, context.rank), "busy")
    atomic_swap(busy, 1)
    while atomic_load(context.gate):
        atomic_swap(busy, 0)
        wait_while(context.gate, 1, 0)
        atomic_swap(busy, 1)


@helper
def leave_gate(context: Context) -> None:
    atomic_swap(field(Seat.nth(context.seats, context.rank), "busy"), 0)


class Session:
    def __init__(self, plan: Plan, rank: int, is_server: bool, fail: Callable[[BaseException], NoReturn]) -> None:
        self.plan, self.control = plan, plan.open_control()
        self.payload, self.requests = plan.open("payload"), plan.open("requests")
        self.specs: dict[str, TableSpec] = take_contents(plan)
        self.image = Image.open(plan.open("tables"))
        self._handles = Handles(self.image, self.specs, plan.settings.seed, fail)
        self._scratch, self._tails = self._handles.new_scratch(), np.zeros(len(self.specs), np.int64)
        self.context = self._describe(rank, is_server)
        self.address = address_of(self.context)
        locks = self.context.locks
        others = plan.workers - 1 if plan.settings.mode == "sync" else 0
        for table in (storage.table for storage in self.image.tables.values()):
            table.locks, locks = locks, locks + Lock.SIZE * table.shard_count
            table.streams = table.size * -(-plan.workers // plan.cpus) >= _STREAMING_BYTES
            table.streams_pushes = table.streams or table.size * others >= _CROSSING_BYTES

    def has_pending_requests(self) -> bool:
        offset = self.plan.places.reservoirs + 8 * self.context.row_words * self.context.rank
        return any(self.control.arena.read(offset, 8 * len(self.specs)))

    def _describe(self, rank: int, is_server: bool) -> Context:
        plan, settings = self.plan, self.plan.settings
        servers = settings.servers or 1
        lanes = lane_count(plan.workers, servers, plan.cpus)
        self._tasks, self._lane_bounds = _deal_tasks(
            [own.table.shard_count for own in self.image.tables.values()], lanes
        )
        awake = plan.workers + servers * (settings.servers_only or is_server)
        return Context.new(
            rank=rank,
            workers=plan.workers,
            servers=servers,
            mode=("sync", "async", "bounded").index(settings.mode),
            staleness=settings.staleness,
            spins=_SPINS_ON_OWN_CPU if awake <= plan.cpus else _SPINS_ON_SHARED_CPU,
            lock_spins=_SPINS_ON_OWN_CPU if awake <= plan.cpus else _LOCK_SPINS_ON_SHARED_CPU,
            crowded=awake > plan.cpus,
            is_server=is_server,
            servers_only=settings.servers_only,
            spare_cpus=spare_cpus(plan),
            table_count=len(self.specs),
            tables=self._handles.addresses.ctypes.data,
            requests=self.requests.base,
            row_words=words_per_worker(len(self.specs)),
            tails=self._tails.ctypes.data,
            scratch=address_of(self._scratch),
            tasks=self._tasks.ctypes.data,
            task_count=len(self._tasks),
            lanes=lanes,
            lane=(rank + plan.workers * is_server) % lanes,
            lane_bounds=self._lane_bounds.ctypes.data,
            **{name: self.control.arena.base + offset for name, offset in plan.places._asdict().items()},
        )


def spare_cpus(plan: Plan) -> int:
    """During a pour the workers' BLAS threads are idle, so servers can use those CPUs."""
    return max(0, plan.cpus - plan.workers)


def take_contents(plan: Plan) -> Any:
    """Takes the kernels' object code from the payload, and gives the tables' specs."""
    object_code, specs = pickle.loads(plan.open("payload").read(*plan.contents))
    loader.object_code.update(object_code)
    if plan.settings.no_cache:
        cache.turn_off()
    return specs


def _deal_tasks(shard_counts: list[int], lanes: int) -> tuple[Any, Any]:
    """A process meets the same shards in every step, and finds them in its own cache."""
    dealt: list[list[int]] = [[] for _ in range(lanes)]
    for table, shards in enumerate(shard_counts):
        for shard in range(shards):
            lane = (shard * lanes // shards + table * lanes // len(shard_counts)) % lanes
            dealt[lane].append(table << TASK_BITS | shard)
    return np.array([task for lane in dealt for task in lane], np.int64), np.cumsum([0, *map(len, dealt)])
