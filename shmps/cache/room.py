"""What the cache holds, and making room in it. Only files with the cache's own names are counted or deleted."""

import errno
import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shmps.cache import folder

_ENTRY = r"[a-z]+-[0-9a-f]{32}"
_PART = r"[a-z0-9-]+\.shmps(-[0-9a-f]{16})?"  # the longer form is still being written, or its writer was killed
_MOST_LEFT_FREE = 4 * 10**9  # checkpoints may share the disk, and matter more
_SMALL_BYTES = 1 << 20


class Stored(NamedTuple):
    last_used: float
    name: str
    size: int
    in_use: bool


def _parts(entry: int) -> list[str]:
    return [name for name in os.listdir(entry) if re.fullmatch(_PART, name)]


def _size(part: str, entry: int) -> int:
    with suppress(FileNotFoundError):  # just renamed
        return os.stat(part, dir_fd=entry, follow_symlinks=False).st_size
    return 0


def _seize(entry: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def survey(root: int) -> list[Stored]:
    """The least recently used first."""
    found = []
    for name in os.listdir(root):
        if re.fullmatch(_ENTRY, name):
            with suppress(OSError), folder.opened(name, os.O_DIRECTORY, root) as entry:
                size = sum(_size(part, entry) for part in _parts(entry))
                found.append(Stored(os.fstat(entry).st_mtime, name, size, not _seize(entry)))
    return sorted(found)


def evict(root: int, name: str) -> bool:
    """Unless a job is using the entry."""
    with suppress(FileNotFoundError), folder.opened(name, os.O_DIRECTORY, root) as entry:
        if not _seize(entry):
            return False
        for part in _parts(entry):
            os.unlink(part, dir_fd=entry)
        if not os.listdir(entry):
            os.rmdir(name, dir_fd=root)
    return True


@contextmanager
def reserved(size: int) -> Iterator[None]:
    """Makes room, or raises OSError. Give the new file its size inside the block, where no survey can miss it.

    The tally spares most writes a survey. It never falls short of the truth, and a survey corrects it.
    """
    with folder.root() as root, folder.opened("tally", os.O_RDWR | os.O_CREAT, root) as tally:
        fcntl.flock(tally, fcntl.LOCK_EX)
        disk, counted = os.fstatvfs(root), os.pread(tally, 20, 0)
        left_free = min(disk.f_blocks * disk.f_frsize // 10, _MOST_LEFT_FREE)
        if size > _SMALL_BYTES and disk.f_bavail * disk.f_frsize - size < left_free:
            raise OSError(errno.ENOSPC, "its disk is nearly full")
        allowed = folder.size_cap() - size
        used = int(counted) if counted.isdigit() and int(counted) <= allowed else _shrink(root, allowed)
        os.pwrite(tally, b"%020d" % (used + size), 0)
        yield


def _shrink(root: int, allowed: int) -> int:
    entries = survey(root)
    used = sum(entry.size for entry in entries)
    if sum(entry.size for entry in entries if entry.in_use) <= allowed:  # or else evicting would be for nothing
        for entry in entries:
            if used > allowed and evict(root, entry.name):
                used -= entry.size
    if used > allowed:
        raise OSError(errno.ENOSPC, "it is full, and SHMPS_CACHE_SIZE sets its size")
    return used
