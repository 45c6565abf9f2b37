"""Every call that only Linux has."""

import ctypes
import fcntl
import math
import mmap
import os
import platform
import signal
from contextlib import suppress
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
HUGE_PAGE = 2 << 20
FUTEX_CALL = {"x86_64": 202, "aarch64": 98}[platform.machine()]
FUTEX_WAIT, FUTEX_WAKE = 0, 1
HUGE_PAGE_MALLOC = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # read only as a process starts

_MAP_FIXED, _MAP_NORESERVE, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 0x4000, 23, 25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
for _function, _count in ((_libc.mmap, 6), (_libc.munmap, 2), (_libc.madvise, 3), (_libc.syscall, 4)):
    _function.argtypes = [ctypes.c_ssize_t] * _count


def usable_cpus() -> int:
    """The least of the affinity mask and of every cgroup quota above this process."""
    quotas = _cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text())
    return max(1, min([len(os.sched_getaffinity(0)), *quotas]))


def _cpu_quotas(root: Path, memberships: str) -> list[int]:
    quotas = []
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (Path(group), *Path(group).parents):
            folder = root / controllers / level.relative_to("/")
            with suppress(OSError, ValueError):  # no such controller, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return quotas


def reserve_addresses(size: int) -> int:
    """Gives `size` bytes of address space at a huge-page boundary, with no memory behind them."""
    start = _checked(_libc.mmap(0, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
    aligned = -(-start // HUGE_PAGE) * HUGE_PAGE
    _libc.munmap(start, aligned - start)
    _libc.munmap(aligned + size, start + HUGE_PAGE - aligned)
    return aligned


def map_at(address: int, size: int, descriptor: int | None, writable: bool = True) -> None:
    """Maps a file, which may be shorter than `size` and grow later, or else private memory."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if descriptor is None:
        _checked(_libc.mmap(address, size, protection, _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    else:
        _checked(_libc.mmap(address, size, protection, _MAP_FIXED | mmap.MAP_SHARED, descriptor, 0))


def sparse_memory(size: int) -> mmap.mmap:
    """Private zeros, of which only the pages that are used count as memory."""
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def use_huge_pages(address: int, size: int) -> None:
    """Best effort. Collapsing works on shared memory even where transparent huge pages are off for it."""
    _libc.madvise(address, size, _MADV_COLLAPSE)


def fault_in(address: int, size: int) -> None:
    """Best effort: takes a mapping's page faults now."""
    _libc.madvise(address, size, _MADV_POPULATE_WRITE)


def give_back(address: int, size: int, shared: bool) -> None:
    """Frees the memory behind whole pages, which then read as zeros."""
    _libc.madvise(address, size, mmap.MADV_REMOVE if shared else mmap.MADV_DONTNEED)


def reuse_freed_memory() -> None:
    """Starts malloc at the limits that it would only grow into. Else each temporary array is faulted in anew."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def wake_all(address: int) -> None:
    _libc.syscall(FUTEX_CALL, address, FUTEX_WAKE, 2**31 - 1)


def die_with(lifeline: int) -> None:
    """Has the kernel kill this process's group once the pipe's other end closes, whatever the group is doing."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(lifeline, 1)
        os._exit(1)  # it had closed already


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def path_for_others(descriptor: int) -> str:
    """By which the user's other processes can open a file that has no name."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"
