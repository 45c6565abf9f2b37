"""Arenas: memory that several processes share, and that grows without ever moving.

Each process maps an arena once, far longer than its file. Growing only lengthens the file, so no other process has to
notice. What is stored in an arena refers to the rest of it by offset, so a plain copy of an arena is a working arena.

Under `ulimit -v` addresses are scarce. A `movable` arena, which no other process grows while this one has it open, then
takes only those that it needs, and is mapped anew as it grows. Its earlier mappings stay valid.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from shmps import linux
from shmps.errors import SharedMemoryError
from shmps.linux import HUGE_PAGE, SHARED_MEMORY
from shmps.structs import Struct

if TYPE_CHECKING:
    from numpy.typing import NDArray

LINE = 64
MOST_BYTES = 1 << 40
FIRST_OFFSET = 8192  # of the first allocation; the ledger and the free spans lie before it
_MOST_SPANS = 500
_SMALL_STEP = 64 << 10
_COPY_STEP = 32 << 20
_LEAST_HOLE = 48 << 20
_SHARES_OF_ADDRESSES = 6  # a server maps up to three arenas that cannot move
# By inode. A record lock belongs to the whole process, so all of its mappings of one arena need one thread lock.
_THREAD_LOCKS = weakref.WeakValueDictionary[int, threading.Lock]()

Span = tuple[int, int]


class _Ledger(Struct, align=LINE):
    """Written under the arena's lock. The free spans follow it, as pairs of offsets."""

    used: int
    committed: int
    spans: int
    note: int  # offset of the owner's description of the contents
    note_size: int


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def shown_bytes(size: int) -> str:
    if size < 1000:
        return f"{size} bytes"
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB" if size >= 2e6 else f"{size / 1e3:,.0f} kB"


def too_little(needed: int, held: int = 0) -> SharedMemoryError:
    room = os.statvfs(SHARED_MEMORY)
    return SharedMemoryError(
        f"too little shared memory: {needed:,} {'more ' * (held > 0)}bytes are needed, and {SHARED_MEMORY} has "
        f"{room.f_bavail * room.f_frsize:,} free of {room.f_blocks * room.f_frsize:,}; in Docker, raise --shm-size"
    )


def require_room(needed: int, held: int = 0) -> None:
    room = os.statvfs(SHARED_MEMORY)
    if room.f_blocks and needed > room.f_bavail * room.f_frsize:
        raise too_little(needed, held)


def _address_limit() -> int:
    """0 if there is none."""
    return max(resource.getrlimit(resource.RLIMIT_AS)[0], 0)


def _too_few_addresses(needed: int) -> SharedMemoryError:
    limit = f"a process may have {_address_limit():,} in all" if _address_limit() else "the system refuses them"
    return SharedMemoryError(f"too little address space: {needed:,} bytes are needed, and {limit}; raise ulimit -v")


def _reach() -> int:
    """How far a shared arena can ever extend. Freed spans use addresses but no memory, hence the factor."""
    room, limit = os.statvfs(SHARED_MEMORY), _address_limit()
    wanted = 4 * room.f_blocks * room.f_frsize or MOST_BYTES
    return min(wanted, MOST_BYTES, limit // _SHARES_OF_ADDRESSES or MOST_BYTES)


def _hole_within(start: int, end: int) -> Span:
    """The part of a free span that has no memory. A small span keeps all of its own: it is soon needed again."""
    first = round_up(start, HUGE_PAGE)
    return first, end // HUGE_PAGE * HUGE_PAGE if end - start >= _LEAST_HOLE else first


class Arena:
    """The mapping lasts as long as this object or any array that came from it."""

    def __init__(self, descriptor: int | None, reach: int, writable: bool = True, moves: bool = False) -> None:
        self.descriptor, self._writable, self._moves, self._threads = descriptor, writable, moves, threading.Lock()
        if descriptor is not None:
            weakref.finalize(self, os.close, descriptor).atexit = False
            self._threads = _THREAD_LOCKS.setdefault(os.fstat(descriptor).st_ino, self._threads)
        self._map(reach)

    def _map(self, reach: int) -> None:
        reach = round_up(reach + FIRST_OFFSET, HUGE_PAGE)
        try:
            base = linux.reserve_addresses(reach)
        except OSError:
            raise _too_few_addresses(reach) from None
        weakref.finalize(self, linux.unmap, base, reach).atexit = False
        linux.map_at(base, reach, self.descriptor, self._writable)
        self.base, self.reach, self._ledger = base, reach, _Ledger.at(base)

    @classmethod
    def create(cls, path: Path, movable: bool = False) -> Self:
        return cls._shared(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), movable)._begin()

    @classmethod
    def open(cls, path: Path, movable: bool = False) -> Self:
        return cls._shared(os.open(path, os.O_RDWR), movable)

    @classmethod
    def _shared(cls, descriptor: int, movable: bool) -> Self:
        if movable and _address_limit():
            return cls(descriptor, os.fstat(descriptor).st_size, moves=True)
        return cls(descriptor, _reach())

    @classmethod
    def read_only(cls, descriptor: int) -> Self:
        """Takes over the descriptor of an arena that no longer changes."""
        return cls(descriptor, os.fstat(descriptor).st_size, writable=False)

    @classmethod
    def private(cls, most_bytes: int) -> Self:
        return cls(None, most_bytes)._begin()

    @classmethod
    def of_bytes(cls, content: "NDArray[Any]") -> Self:
        """A private arena from what `to_bytes` gave."""
        arena = cls(None, len(content))
        arena.array(0, "u1", content.shape)[:] = content
        return arena

    def to_bytes(self) -> "NDArray[Any]":
        """Of an arena that is standing still."""
        copy = Arena.private(self._ledger.committed)
        copy.copy_from(self, linux.usable_cpus())
        return copy.array(0, "u1", (self._ledger.committed,))

    def _begin(self) -> Self:
        self._commit(0, _SMALL_STEP)
        self._ledger.used, self._ledger.committed = FIRST_OFFSET, _SMALL_STEP
        return self

    @property
    def size(self) -> int:
        """The bytes of memory that it holds."""
        return sum(end - start for start, end in self._extents(self._ledger.committed))

    def array(self, offset: int, dtype: Any, shape: tuple[int, ...], strides: Any = None) -> "NDArray[Any]":
        import numpy as np

        interface = {"data": (self.base + offset, not self._writable), "shape": shape, "strides": strides}
        return np.asarray(_View(self, {"version": 3, "typestr": np.dtype(dtype).str, **interface}))

    def read(self, offset: int, size: int) -> bytes:
        return bytes((ctypes.c_char * size).from_address(self.base + offset))

    def views(self) -> tuple[memoryview, memoryview]:
        """All of a shared arena as it is now: once read-only, and once copied on write."""
        assert self.descriptor is not None
        shared, own = (mmap.mmap(self.descriptor, 0, access=access) for access in (mmap.ACCESS_READ, mmap.ACCESS_COPY))
        return memoryview(shared), memoryview(own)

    def add(self, content: bytes | memoryview) -> Span:
        """Stores the bytes, and gives their offset and size."""
        offset, size = self.allocate(len(content)), len(content)
        memoryview((ctypes.c_char * size).from_address(self.base + offset)).cast("B")[:] = content
        return offset, size

    @property
    def note(self) -> bytes:
        return self.read(self._ledger.note, self._ledger.note_size)

    @note.setter
    def note(self, content: bytes) -> None:
        self.free(self._ledger.note, self._ledger.note_size)
        self._ledger.note, self._ledger.note_size = self.add(content)

    def allocate(self, size: int) -> int:
        """Gives the offset of `size` zeroed bytes at a cache line's start. Using them cannot raise SIGBUS."""
        size = round_up(size, LINE)
        with self._locked():
            spans = self._spans()
            for position, (start, end) in enumerate(spans):
                if end - start >= size:
                    for needed in _without(_hole_within(start, end), [_hole_within(start + size, end)]):
                        self._commit(*needed)
                    ctypes.memset(self.base + start, 0, size)
                    spans[position] = (start + size, end)
                    self._set_spans(spans)
                    return start
            start = self._ledger.used
            self.extend(start + size)
            self._ledger.used = start + size
            return start

    def free(self, offset: int, size: int) -> None:
        """A large free span goes back to the system; a small one waits to be allocated again."""
        if not size:
            return
        with self._locked():
            start, end, apart = offset, offset + round_up(size, LINE), []
            for span in self._spans():
                if span[0] == end or span[1] == start:
                    start, end = min(start, span[0]), max(end, span[1])
                else:
                    apart.append(span)
            self._set_spans([*apart, (start, end)])
            self._give_back(start, end)

    def extend(self, size: int) -> None:
        """Makes sure that there is memory up to offset `size`."""
        if size > self._ledger.committed:
            end = round_up(size, HUGE_PAGE if size > HUGE_PAGE // 2 else _SMALL_STEP)
            self._commit(self._ledger.committed, end)
            self._ledger.committed = end

    def clear(self) -> None:
        """Forgets the contents and keeps the memory, so later allocations are not zeroed."""
        self._ledger.used, self._ledger.note_size = FIRST_OFFSET, 0

    def has_room_for(self, source: "Arena") -> bool:
        """No more than that, either: what lies past the source's end would later pass for zeroed memory."""
        return self._spans() == source._spans() and self._ledger.committed == source._ledger.committed

    def make_room_for(self, source: "Arena") -> None:
        """Takes the allocations and page faults of `copy_from` beforehand. The source may be changing meanwhile."""
        with source._locked():
            committed, spans, extents = (
                source._ledger.committed,
                source._spans(),
                source._extents(source._ledger.committed),
            )
        self._commit(committed, committed)  # for the addresses
        had = self._extents(self._ledger.committed)
        for start, end in spans:
            self._give_back(start, end)
        for start, end in extents:
            for first, last in _without((start, end), had):
                self._commit(first, last)
            linux.fault_in(self.base + start, end - start)
        self._set_spans(spans)
        self._ledger.committed = committed
        if self.descriptor is not None:
            os.ftruncate(self.descriptor, committed)

    def copy_from(self, source: "Arena", threads: int) -> None:
        """Becomes a copy of a source that is standing still."""
        from concurrent.futures import ThreadPoolExecutor

        if not self.has_room_for(source):
            self.make_room_for(source)
        extents = source._extents(source._ledger.committed)
        pieces = [(at, min(_COPY_STEP, end - at)) for start, end in extents for at in range(start, end, _COPY_STEP)]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda piece: ctypes.memmove(self.base + piece[0], source.base + piece[0], piece[1]), pieces))

    def restore(self, source: "Arena", threads: int) -> None:
        """As `copy_from`, for an arena whose own ledger may have been left half written."""
        assert self.descriptor is not None
        self._ledger.committed, self._ledger.spans = os.fstat(self.descriptor).st_size, 0
        for start, end in source._extents(source._ledger.committed):
            self._fill(start, end)
        self.make_room_for(source)
        self.copy_from(source, threads)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """A POSIX record lock, which dies with its holder and leaves `flock` to mark a snapshot's readers."""
        with self._threads:
            if self.descriptor is None or not self._writable:
                yield
                return
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _spans(self) -> list[Span]:
        edges = (ctypes.c_int64 * (2 * self._ledger.spans)).from_address(self.base + _Ledger.SIZE)[:]
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _set_spans(self, spans: list[Span]) -> None:
        by_size = sorted((span for span in spans if span[0] < span[1]), key=lambda span: span[0] - span[1])
        for start, end in by_size[_MOST_SPANS:]:  # forgotten for good, so no longer known as a hole
            self._commit(*_hole_within(start, end))
        edges: list[Any] = [edge for span in sorted(by_size[:_MOST_SPANS]) for edge in span]
        (ctypes.c_int64 * len(edges)).from_address(self.base + _Ledger.SIZE)[:] = edges
        self._ledger.spans = len(edges) // 2

    def _extents(self, end: int) -> list[Span]:
        """The parts below `end` that have memory behind them."""
        return _without((0, end), [_hole_within(*span) for span in self._spans()])

    def _give_back(self, start: int, end: int) -> None:
        first, last = _hole_within(start, end)
        if first < last:
            linux.give_back(self.base + first, last - first, shared=self.descriptor is not None)

    def _commit(self, start: int, end: int) -> None:
        if end > self.reach and self._moves:
            self._map(end + end // 2)
        if end > self.reach:
            require_room(end - start, held=start)
            raise _too_few_addresses(_SHARES_OF_ADDRESSES * end) if _address_limit() else too_little(end - start, start)
        if start >= end or self.descriptor is None:
            return
        require_room(end - start, held=start)
        self._fill(start, end)

    def _fill(self, start: int, end: int) -> None:
        """May overwrite the range."""
        assert self.descriptor is not None
        try:
            if end % HUGE_PAGE == 0:
                self._commit_huge_pages(self.descriptor, start // HUGE_PAGE * HUGE_PAGE, end)
            os.posix_fallocate(self.descriptor, start, end - start)
        except OSError as error:
            raise (
                too_little(end - start, held=start) if error.errno in (errno.ENOSPC, errno.ENOMEM) else error
            ) from None

    def _commit_huge_pages(self, descriptor: int, start: int, end: int) -> None:
        """Random reads of a large table are bound by TLB misses, and a process faults once for 512 pages."""
        for page_end in range(start + HUGE_PAGE, end + 1, HUGE_PAGE):
            os.pwrite(descriptor, b"\0", page_end - 1)  # collapsing needs one page to start from
        linux.use_huge_pages(self.base + start, end - start)


def _without(span: Span, others: list[Span]) -> list[Span]:
    """What is left of a span after taking out the others, which are in order."""
    left, (at, end) = [], span
    for first, last in others:
        if first < last and first < end and last > at:
            left += [(at, first)] if at < first else []
            at = last
    return [*left, (at, end)] if at < end else left


class _View:
    """The base of an array, through which it keeps its arena mapped."""

    def __init__(self, arena: Arena, interface: dict[str, Any]) -> None:
        self.arena, self.__array_interface__ = arena, interface
