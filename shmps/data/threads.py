"""Work on a stream in several threads, with bounded read-ahead."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from shmps.linux import usable_cpus

_BYTES_WORTH_A_HANDOVER = 1 << 14

Item = TypeVar("Item")
Result = TypeVar("Result")


def threads_for(items: int, size: int) -> int:
    """For items of `size` bytes in all. Small ones are mostly work for the interpreter, which threads only slow."""
    return min(usable_cpus(), items) if size >= items * _BYTES_WORTH_A_HANDOVER else 1


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Like Executor.map, which however would take in all the items, and keep all the results."""
    if threads <= 1:
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
