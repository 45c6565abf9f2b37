"""What a running job tells its launcher."""

from typing import NamedTuple


class Logged(NamedTuple):
    """One call of `worker.log`."""

    rank: int
    step: int
    values: dict[str, float]


class Notice(NamedTuple):
    """Something that a person should know, such as a restart or a stall."""

    text: str
