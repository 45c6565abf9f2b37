"""What a running job tells its launcher."""

from typing import Any, NamedTuple

from shmps.snapshots.recovery import Cut


class Logged(NamedTuple):
    """One call of `worker.log`."""

    rank: int
    step: int
    values: dict[str, float]


class Noted(NamedTuple):
    """A line for the metrics log alone."""

    event: str
    facts: dict[str, Any]


class Ending(NamedTuple):
    """The scheduler's last message."""

    cut: Cut
    saved: bool
    stopped: bool


class Notice(NamedTuple):
    """Something that a person should know, such as a restart or a stall."""

    text: str


class Dismissal(NamedTuple):
    """From a pool's coordinator: kill this worker. With no pid: the pool has closed, so replace no more."""

    pid: int | None


class Lost(NamedTuple):
    """The launcher's answer to any death in a pool, once the process is gone."""

    pid: int
    manner: str


class Pause(NamedTuple):
    """From the scheduler of one of several hosts: its workers stand still until the launcher answers."""

    kind: str  # "parked" at a step, "gather", "asked" for a checkpoint, or "finished"
    clocks: list[int]
    items: list[bytes | None]  # each worker's record, or its value in a gather
    scores: list[float]
    news: list[Any]  # what the workers did to the tables
