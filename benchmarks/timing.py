"""The one timed loop that shmps's workers and the peers' processes both run."""

import time
from collections.abc import Callable
from typing import Any

SECONDS = 1.0


def steps_per_second(step: Callable[[], object], clock: Callable[[], float], warm_up: int = 3) -> float:
    """One process's rate, by the time that the slowest process took.

    `clock` waits for all processes and gives them the same reading, so they all take the same number of steps.
    """
    for _ in range(warm_up):
        step()
    count = 2
    while True:
        start = clock()
        for _ in range(count):
            step()
        elapsed = clock() - start
        if elapsed >= SECONDS:
            return count / elapsed
        count = int(count * (10 if elapsed < SECONDS / 20 else 1.2 * SECONDS / elapsed)) + 1


def job_steps_per_second(worker: Any, step: Callable[[], object], warm_up: int = 3) -> float:
    """The steps of all of a job's workers together."""

    def clock() -> float:
        worker.barrier()
        return float(max(worker.gather(time.monotonic())))

    return float(worker.count * steps_per_second(step, clock, warm_up))
