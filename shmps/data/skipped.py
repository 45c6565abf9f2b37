"""Rows that cannot be read."""

from collections.abc import Callable

from shmps.errors import InputError


class Skipped:
    """Counts bad rows. Finding a row's line means reading the file up to it, so messages are made only when needed."""

    def __init__(self) -> None:
        self.count = 0
        self.first: Callable[[], str] = str

    def add(self, message: Callable[[], str], allowed: bool, count: int = 1) -> None:
        """Count the rows, or stop at them. `message` must not depend on buffers that are reused."""
        if not allowed:
            raise InputError(message())
        if not self.count:
            self.first = message
        self.count += count
