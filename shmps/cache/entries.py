"""An entry is a folder, named by a hash of all that shapes its content, with a file for each of its parts.

Each part is checksummed and appears by a rename, so it is whole or a miss. Racing writers write the same bytes.
"""

import fcntl
import json
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

from xxhash import xxh3_128, xxh3_128_hexdigest

from shmps.cache import folder, room

HEADER_BYTES = 64  # the checksum, and padding that keeps arrays aligned
MANIFEST = "manifest"


def digest_of(inputs: Any) -> str:
    return xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


class Entry:
    """From its first read or write until it is closed, the entry cannot be evicted. Not for several threads at once.

    `inputs` is JSON, by the names that `explain` shows. A failure to write is noted, and ends the writing.
    """

    def __init__(self, kind: str, inputs: Mapping[str, Any], title: str = "") -> None:
        self.kind, self.inputs, self.title = kind, inputs, title
        self.name = f"{kind}-{digest_of(inputs)}"
        self.writable = folder.may_change()
        self._descriptor: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            self._descriptor = None
            self._release()

    def hold(self) -> bool:
        """Whether the entry exists."""
        with suppress(OSError):
            return folder.is_on() and self._open(create=False) >= 0
        return False

    def read(self, part: str) -> memoryview | None:
        """Mapped, so that processes share it. It stays valid after the entry is closed or evicted."""
        return read_part(self._open(create=False), self.name, part) if self.hold() else None

    def path(self, part: str) -> str:
        return os.path.join(folder.path(), self.name, f"{part}.shmps")

    def write(self, part: str, content: bytes | memoryview) -> None:
        self.write_stream(part, [content], len(content))

    def write_stream(self, part: str, chunks: Iterable[bytes | bytearray | memoryview], size: int) -> None:
        if not self.writable:
            return
        try:
            _write_part(self._open(create=True), self.name, part, chunks, size)
        except OSError as error:
            folder.note_trouble(error.strerror or str(error))
            self.writable = False

    def write_manifest(self, **more: Any) -> None:
        """What `list` and `explain` know of the entry."""
        if self.writable and self.read(MANIFEST) is None:
            self.write(MANIFEST, json.dumps({"title": self.title, "inputs": self.inputs, **more}).encode())

    def _open(self, create: bool) -> int:
        while self._descriptor is None:
            with folder.root(create) as root:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(self.name, 0o700, dir_fd=root)
                try:
                    descriptor = folder.open_private(self.name, os.O_DIRECTORY, root)
                except FileNotFoundError:
                    if create:
                        continue
                    raise
            self._release = weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if not os.fstat(descriptor).st_nlink:  # evicted between the opening and the lock
                self._release()
                continue
            self._descriptor = descriptor
            if self.writable:
                with suppress(OSError):
                    os.utime(descriptor)
        return self._descriptor


def read_part(entry: int, name: str, part: str) -> memoryview | None:
    with suppress(OSError, ValueError), folder.opened(f"{part}.shmps", os.O_RDONLY, entry) as file:
        stored = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_READ))
        checksum = xxh3_128(f"{name}/{part}".encode())
        checksum.update(stored[HEADER_BYTES:])
        if stored[:HEADER_BYTES] == checksum.digest().ljust(HEADER_BYTES):
            return stored[HEADER_BYTES:]
    return None


def _write_part(entry: int, name: str, part: str, chunks: Iterable[bytes | bytearray | memoryview], size: int) -> None:
    unfinished, checksum = f"{part}.shmps-{os.urandom(8).hex()}", xxh3_128(f"{name}/{part}".encode())
    try:
        with open(folder.open_private(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry), "wb") as file:
            with room.reserved(HEADER_BYTES + size):
                file.truncate(HEADER_BYTES + size)
            file.seek(HEADER_BYTES)
            for chunk in chunks:
                checksum.update(chunk)
                file.write(chunk)
            file.seek(0)
            file.write(checksum.digest().ljust(HEADER_BYTES))
        os.rename(unfinished, f"{part}.shmps", src_dir_fd=entry, dst_dir_fd=entry)
    except BaseException:
        with suppress(OSError):
            os.unlink(unfinished, dir_fd=entry)
        raise


@contextmanager
def turn() -> Iterator[None]:
    """Lets one process at a time compile, so that racing launches do the work once."""
    with ExitStack() as stack:
        if folder.may_change():
            with suppress(OSError):
                fcntl.flock(stack.enter_context(folder.root(create=True)), fcntl.LOCK_EX)
        yield
