"""Gzip, Parquet and pipes as plain text.

They can only be read in order, which rules out a good shuffle and a quick restart. So they are unpacked once into a
temporary file that has no name, and therefore vanishes with the process however that ends.
"""

import os
import shutil
import tempfile
import threading
from contextlib import ExitStack
from typing import IO

from shmps.data.files import Source, Text
from shmps.data.settings import DataSettings
from shmps.errors import InputError
from shmps.linux import path_for_others

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"


class Spool:
    """Owns the temporary files: one for each thread that unpacks, however many inputs there are."""

    def __init__(self) -> None:
        self._files: dict[int, IO[bytes]] = {}
        self._stack = ExitStack()
        # /tmp is often held in memory.
        self.folder = os.environ.get("TMPDIR") or ("/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp")

    def open(self, source: Source, settings: DataSettings) -> Text:
        text, name = source.as_text(), source.name
        try:
            if text.read(0, 2) == _GZIP:
                text = self._gunzip(text)
            if _is_parquet(text, settings):
                text = self._unpack_parquet(text)
        except OSError as error:
            raise InputError(f"cannot unpack {name} into {self.folder} (set TMPDIR to move it): {error}") from None
        return text

    def drain(self, pipe: str) -> Source:
        """Copy standard input, which is `-`, or a named pipe to its end."""
        name = "standard input" if pipe == "-" else pipe
        try:
            copy = self._stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
            with open(0 if pipe == "-" else pipe, "rb", closefd=pipe != "-") as stream:
                shutil.copyfileobj(stream, copy, 1 << 20)
            return Source.of_copy(name, _written(Text(name, "", 0, 0), copy, 0).path)
        except OSError as error:
            raise InputError(f"cannot copy {name} into {self.folder} (set TMPDIR to move it): {error}") from None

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


def is_packed(source: Source, settings: DataSettings) -> bool:
    text = source.as_text()
    return text.read(0, 2) == _GZIP or _is_parquet(text, settings)


def _is_parquet(text: Text, settings: DataSettings) -> bool:
    if settings.format:
        return settings.format == "parquet"
    named = text.name.lower().endswith((".parquet", ".pq"))
    return named or (text.read(0, 4) == _PARQUET and text.read(text.size - 4, 4) == _PARQUET)


def _written(text: Text, target: IO[bytes], base: int) -> Text:
    target.flush()
    return Text(text.name, path_for_others(target.fileno()), base, target.tell() - base)
