"""The user's files, and text that can be read at any offset."""

import os
import stat
from typing import NamedTuple

from shmps.errors import InputError


class Text(NamedTuple):
    """`size` bytes of delimited text at offset `base` of `path`, which stand for the user's file `name`."""

    name: str
    path: str
    base: int
    size: int
    columns: tuple[str, ...] | None = None  # set for Parquet, whose text has no header
    left_out: tuple[str, ...] = ()  # Parquet columns that have no text form

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                count = os.preadv(descriptor, [buffer], self.base + offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        if count < len(buffer):
            raise InputError(f"{self.name} became shorter while it was being read")

    def read(self, offset: int, count: int) -> bytearray:
        """Up to `count` bytes; fewer at the end of the text."""
        buffer = bytearray(max(min(count, self.size - offset), 0))
        self.read_into(memoryview(buffer), offset)
        return buffer

    def locate(self, offset: int, newline: str) -> str:
        """The file and line of a byte, for a message. Lines are only counted once something has gone wrong."""
        step = 1 << 20
        breaks = sum(self.read(at, min(step, offset - at)).count(ord(newline)) for at in range(0, offset, step))
        return f"{self.name}, {'line' if self.columns is None else 'row'} {breaks + 1}"


class Source(NamedTuple):
    """One of the user's files, as it was when the job opened it."""

    name: str
    path: str
    size: int
    stamp: tuple[int, ...]

    @staticmethod
    def find(name: str) -> "Source":
        try:
            status = os.stat(name)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{name} is not a regular file")
        return Source(name, os.path.realpath(name), status.st_size, _stamp(status))

    @staticmethod
    def of_copy(name: str, path: str) -> "Source":
        status = os.stat(path)
        return Source(name, path, status.st_size, _stamp(status))

    def as_text(self) -> Text:
        return Text(self.name, self.path, 0, self.size)

    def is_unchanged(self) -> bool:
        try:
            return _stamp(os.stat(self.path)) == self.stamp
        except OSError:
            return False


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """A program can restore the modification time, but not the ctime."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_stream(name: str) -> bool:
    """Whether this is `-`, for standard input, or a pipe."""
    try:
        return name == "-" or stat.S_ISFIFO(os.stat(name).st_mode)
    except OSError:
        return False


def expand(path: str | os.PathLike[str]) -> list[str]:
    """The files that a name, pattern or folder stands for. A folder's hidden files and `_SUCCESS` marks are no data."""
    import glob

    name = os.path.expanduser(path)
    if name == "-":
        return [name]
    if os.path.isdir(name):
        found = glob.glob(os.path.join("**", "[!_]*"), root_dir=name, recursive=True)
        if files := sorted(filter(os.path.isfile, (os.path.join(name, file) for file in found))):
            return files
        raise InputError(f"the folder {name} has no files")
    return [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)) or [name]
