"""Digests of the whole content of files, worked out in threads while the caller does something else."""

import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from xxhash import xxh3_128, xxh3_128_hexdigest

from shmps.cache.entries import Entry
from shmps.data.files import Source, Text
from shmps.linux import usable_cpus

_SECTION_BYTES = 32 << 20  # part of what a digest means, and runs store digests
_READ_BYTES = 2 << 20
_QUICK_BYTES = 16 << 20  # up to here, hashing costs too little to avoid
_SETTLED_SECONDS = 5  # file systems keep times to within two seconds at worst
_MOST_THREADS = 8


class Contents:
    """A large file's digest is remembered by its stamp, unless the file is so new that an edit might keep the stamp."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources, self._started, self._buffers = sources, time.time(), threading.local()
        self._pool = ThreadPoolExecutor(min(usable_cpus(), _MOST_THREADS))
        self._quoted: set[str] = set()
        self._digests = [_recall(source) for source in sources]
        unknown = [number for number, digest in enumerate(self._digests) if not digest]
        self._sections = {number: self._start(sources[number]) for number in unknown}
        self._unknown_bytes = sum(sources[number].size for number in unknown)
        self._searched = {sources[number].path for number in unknown}
        self._lock = threading.Lock()

    @property
    def at_hand(self) -> bool:
        """Whether `digests` will hardly wait."""
        return not self._sections or self._unknown_bytes <= _QUICK_BYTES

    def digests(self) -> list[str]:
        with self._lock:
            for number, sections in self._sections.items():
                self._digests[number] = xxh3_128_hexdigest(b"".join(section.result() for section in sections))
                self._remember(self._sources[number], self._digests[number])
            self._sections = {}
        return self._digests

    def rules_out_quotes(self, text: Text) -> bool:
        """Hashing looks for quotes on the way, which spares a second reading of a large file."""
        self.digests()
        return text.path in self._searched and text.path not in self._quoted

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, source: Source) -> list[Future[bytes]]:
        return [self._pool.submit(self._hash, source, start) for start in range(0, source.size, _SECTION_BYTES)]

    def _hash(self, source: Source, start: int) -> bytes:
        stop, digest, text = min(start + _SECTION_BYTES, source.size), xxh3_128(), source.as_text()
        if not hasattr(self._buffers, "own"):
            self._buffers.own = memoryview(bytearray(_READ_BYTES))
        for offset in range(start, stop, _READ_BYTES):
            chunk = self._buffers.own[: stop - offset]
            text.read_into(chunk, offset)
            digest.update(chunk)
            if chunk.obj.find(b'"', 0, len(chunk)) >= 0:
                self._quoted.add(source.path)
        return digest.digest()

    def _remember(self, source: Source, digest: str) -> None:
        with suppress(OSError):
            settled = os.stat(source.path).st_ctime < self._started - _SETTLED_SECONDS
            if source.size > _QUICK_BYTES and settled and source.is_unchanged():
                with _entry(source) as entry:
                    entry.write("digest", digest.encode())


def _entry(source: Source) -> Entry:
    return Entry("digest", {"stamp": source.stamp, "section": _SECTION_BYTES})


def _recall(source: Source) -> str:
    if source.size <= _QUICK_BYTES:
        return ""
    with _entry(source) as entry:
        return str(entry.read("digest") or b"", "ascii")
