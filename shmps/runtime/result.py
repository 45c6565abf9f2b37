"""What a job gives back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from shmps.runtime.events import Logged
from shmps.snapshots.snapshot import Snapshot

MOST_LOGGED_STEPS = 100_000


class Staleness(NamedTuple):
    """How many steps a worker was ahead of the slowest as it went on from a step. 0 in sync mode."""

    most: int
    mean: float


class Served(NamedTuple):
    """What the servers did in the workers' place: queued pulls, and queued pushes or shards of a pour."""

    pulls: int
    pushes: int


class Traffic(NamedTuple):
    """Between hosts, since the last restart: the exchanges, and the bytes of ids and weights that all of them sent."""

    exchanges: int
    bytes: int


@dataclass(frozen=True)
class Result:
    snapshot: Snapshot
    """The final weights, or the best if the workers scored any checkpoint."""
    returns: list[Any]
    """What the function returned, by rank."""
    metrics: list[dict[str, float]]
    """For each step with a `worker.log`: `step`, and each value's mean over the workers."""
    steps: int
    staleness: Staleness
    served: Served
    restarts: int
    stopped: bool
    """Whether `stop` or a signal ended the job before all its workers had returned."""
    traffic: Traffic | None = None

    def __repr__(self) -> str:
        return f"<Result after {self.steps} steps: {self.snapshot}>"


class Metrics:
    """Keeps the latest MOST_LOGGED_STEPS, so that a long run does not fill the launcher."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[str, dict[int, float]]] = {}

    def add(self, logged: Logged) -> None:
        """What a worker logs again after a restart replaces what it logged before."""
        for name, value in logged.values.items():
            self._steps.setdefault(logged.step, {}).setdefault(name, {})[logged.rank] = value
        if len(self._steps) > 1.1 * MOST_LOGGED_STEPS:
            self._steps = dict(sorted(self._steps.items())[-MOST_LOGGED_STEPS:])

    def means(self) -> list[dict[str, float]]:
        return [
            {"step": step}
            | {name: sum(map(ranks.__getitem__, sorted(ranks))) / len(ranks) for name, ranks in values.items()}
            for step, values in sorted(self._steps.items())[-MOST_LOGGED_STEPS:]
        ]
