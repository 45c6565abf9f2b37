"""Times a peer in two forked processes, each with a core of its own."""

import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import wait

from benchmarks.timing import steps_per_second

PROCESSES = 2


def pair_steps_per_second(make_step: Callable[[int], Callable[[], object]], warm_up: int = 3) -> float:
    """The steps of both processes together. `make_step(rank)` runs in each process."""
    context = multiprocessing.get_context("fork")
    now, rate = context.RawValue("d"), context.RawValue("d")
    barrier = context.Barrier(PROCESSES, action=lambda: setattr(now, "value", time.monotonic()))

    def clock() -> float:
        barrier.wait()
        return float(now.value)

    def work(rank: int) -> None:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        rate.value = PROCESSES * steps_per_second(make_step(rank), clock, warm_up)

    # Daemons, so that one process's failure ends the other when this one exits.
    processes = [context.Process(target=work, args=(rank,), daemon=True) for rank in range(PROCESSES)]
    for process in processes:
        process.start()
    wait([process.sentinel for process in processes])
    if not rate.value:
        raise RuntimeError("a peer's process failed")
    for process in processes:
        process.join()
    return float(rate.value)
