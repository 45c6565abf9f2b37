"""What a launcher tells its children. It is small: bulky things lie in the payload arena."""

from typing import TYPE_CHECKING, Any, NamedTuple

from shmps.memory import Arena, Span
from shmps.runtime.control import NEVER, Control, Places
from shmps.segments import Segments
from shmps.snapshots.recovery import Best

if TYPE_CHECKING:
    from shmps.settings import JobSettings


class PoolPlan(NamedTuple):
    workers: int
    cpus: int
    function: Any  # as in `Plan`
    places: tuple[int, ...]  # a `slots.Layout`, which the server need not import


class Plan(NamedTuple):
    job: str
    settings: "JobSettings"  # resolved. Sent as a plain namespace, to spare children the import
    cpus: int
    places: Places
    contents: Span  # in the payload arena: the tables' specs and the kernels' object code
    function: Any  # where in the payload arena the function and its arguments lie
    records: list[Span | None]  # in the payload arena: where each worker is to resume
    identity: dict[str, Any]  # what a checkpoint says about the job
    first_step: int
    next_cut: int  # its number
    best: Best | None
    pool: PoolPlan | None
    ranks: tuple[int, int]  # the first on this host, and how many all hosts have

    @property
    def segments(self) -> Segments:
        return Segments(self.job)

    @property
    def workers(self) -> int:
        return len(self.records)

    @property
    def resumable(self) -> bool:
        return bool(self.settings.out or self.settings.restarts)

    def open(self, part: str) -> Arena:
        return Arena.open(self.segments.path(part), movable=part not in ("tables", "requests"))

    def open_control(self) -> Control:
        return Control(self.open("control"), self.places, self.workers, self.settings.mode == "sync")


def lane_count(workers: int, servers: int, cpus: int) -> int:
    """How many processes can pour at once."""
    return min(cpus, workers + servers)


def marks(settings: "JobSettings", steps: int) -> list[int]:
    """The next steps at which a checkpoint and a snapshot are due."""
    intervals = (settings.checkpoint_every if settings.out or settings.restarts else None, settings.snapshot_every)
    return [(steps // every + 1) * every if every else NEVER for every in intervals]
