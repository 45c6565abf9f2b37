"""Where the cache is, how large it may grow, and whether this process may use it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from shmps.errors import InputError

FORMAT = "shmps-1"  # the only folder that shmps makes or looks at under SHMPS_CACHE_DIR
DEFAULT_SIZE = "10G"

Limit = Literal["off", "look"]
_limits: list[Limit] = []
_troubles: dict[str, str] = {}  # the first for each folder
_told: set[str] = set()


def path() -> str:
    if not (parent := os.environ.get("SHMPS_CACHE_DIR")):
        import platformdirs

        parent = platformdirs.user_cache_dir("shmps")
    return os.path.abspath(os.path.join(os.path.expanduser(parent), FORMAT))


def size_cap() -> int:
    given = os.environ.get("SHMPS_CACHE_SIZE") or DEFAULT_SIZE
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?)B?", given.strip().upper())):
        raise InputError(f"SHMPS_CACHE_SIZE cannot be {given!r}: give a size such as 500M or 20G")
    return int(float(match[1]) * 1000 ** " KMGT".index(match[2] or " "))


def is_on() -> bool:
    return "off" not in _limits and os.environ.get("SHMPS_NO_CACHE", "").lower() in ("", "0", "false", "no")


def may_change() -> bool:
    return is_on() and not _limits


@contextmanager
def limited(limit: Limit | None) -> Iterator[None]:
    """For the whole process. That can slow a job that runs beside this one, but never changes its result."""
    if limit:
        _limits.append(limit)
    try:
        yield
    finally:
        if limit:
            _limits.remove(limit)


def turn_off() -> None:
    """For the rest of this process."""
    _limits.append("off")


def open_private(name: str, flags: int, folder: int | None = None) -> int:
    """The cache holds code that will run, so nothing is opened that another user could have written."""
    descriptor = os.open(name, flags | os.O_NONBLOCK | (0 if folder is None else os.O_NOFOLLOW), 0o600, dir_fd=folder)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        os.close(descriptor)
        raise PermissionError(0, "other users can write to it")
    return descriptor


@contextmanager
def opened(name: str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = open_private(name, flags, folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def root(create: bool = False) -> Iterator[int]:
    if create:
        os.makedirs(path(), 0o700, exist_ok=True)
    with opened(path(), os.O_DIRECTORY) as descriptor:
        yield descriptor


def note_trouble(reason: str) -> None:
    _troubles.setdefault(path(), reason)


def trouble() -> str | None:
    """Why this process could not store something."""
    return _troubles.get(path())


def tell_trouble(say: Callable[[str], None]) -> None:
    """Once for each folder, however many jobs this process launches."""
    if (reason := trouble()) and path() not in _told:
        _told.add(path())
        say(f"cannot add to the cache in {path()}: {reason}; the job runs all the same")
