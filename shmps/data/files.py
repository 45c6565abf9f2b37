"""Input files as text that can be read at any offset.

Gzip and Parquet can only be read in order, which rules out a good shuffle and a quick restart. So they are unpacked
once into a temporary file that has no name, and therefore vanishes with the process however that ends.
"""

import glob
import os
import shutil
import stat
import tempfile
import threading
from contextlib import ExitStack
from typing import IO, NamedTuple

from shmps.data.settings import DataSettings
from shmps.errors import InputError

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"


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


class Spool:
    """Owns the temporary files: one for each thread that unpacks, however many inputs there are."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        self._stack = ExitStack()
        # /tmp is often held in memory.
        self.folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp")

    def open(self, name: str, settings: DataSettings) -> Text:
        try:
            status = os.stat(name)
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"{name} is not a regular file")
            with open(name, "rb") as file:
                magic = file.read(4)
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        text = Text(name, os.path.realpath(name), 0, status.st_size)
        try:
            if magic.startswith(_GZIP):
                text = self._gunzip(text)
            if settings.format == "parquet" or (settings.format is None and _is_parquet(text)):
                text = self._unpack_parquet(text)
        except OSError as error:
            raise InputError(f"cannot unpack {name} into {self.folder} (set TMPDIR to move it): {error}") from None
        return text

    def close(self) -> None:
        self._stack.close()

    def _gunzip(self, text: Text) -> Text:
        from isal import igzip, isal_zlib

        target = self._target()
        base = target.tell()
        try:
            with igzip.open(text.path) as source:  # type: ignore[no-untyped-call]
                shutil.copyfileobj(source, target, 1 << 18)
        except (EOFError, igzip.BadGzipFile, isal_zlib.error) as error:  # type: ignore[misc]
            raise InputError(f"{text.name} is a damaged gzip file: {error}") from None
        return _written(text, target, base)

    def _unpack_parquet(self, text: Text) -> Text:
        from shmps.data.parquet import write_as_text

        target = self._target()
        base = target.tell()
        columns, left_out = write_as_text(text, target)
        return _written(text, target, base)._replace(columns=columns, left_out=left_out)

    def _target(self) -> IO[bytes]:
        thread = threading.get_ident()
        if thread not in self._files:
            self._files[thread] = self._stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
        return self._files[thread]


def expand(path: str | os.PathLike[str]) -> list[str]:
    """The files that a name, pattern or folder stands for. A folder's hidden files and `_SUCCESS` marks are no data."""
    name = os.path.expanduser(path)
    if os.path.isdir(name):
        found = glob.glob(os.path.join("**", "[!_]*"), root_dir=name, recursive=True)
        if files := sorted(filter(os.path.isfile, (os.path.join(name, file) for file in found))):
            return files
        raise InputError(f"the folder {name} has no files")
    return [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)) or [name]


def _is_parquet(text: Text) -> bool:
    named = text.name.lower().endswith((".parquet", ".pq"))
    return named or (text.read(0, 4) == _PARQUET and text.read(text.size - 4, 4) == _PARQUET)


def _written(text: Text, target: IO[bytes], base: int) -> Text:
    target.flush()
    return Text(text.name, f"/proc/{os.getpid()}/fd/{target.fileno()}", base, target.tell() - base)
