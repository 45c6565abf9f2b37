"""What a worker has done since the last exchange. It passes through the scheduler, so this imports little."""

from typing import Any, NamedTuple


class Touched(NamedTuple):
    table: str
    ids: tuple[int, int]  # a span of the requests' arena, for the launcher to free. Some come twice


class Set(NamedTuple):
    table: str
    ids: Any
    values: Any
    time: int


class Shrink(NamedTuple):
    table: str
    cutoff: int  # the table's update count, up to which a row's last push is too old
