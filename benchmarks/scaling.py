"""What would cap a larger host, as the workers go from 2 to 32 or to all CPUs. `make scaling` runs this alone.

Rates are of all workers together: sync Adam on a million weights in 20 tensors, and async Adagrad on 4,096 of a million
keyed rows. With fewer CPUs than workers they can only show the cost of crowding. The other figures do not depend on
that: the time in a sync step for which its leader works alone, the time for which an async push holds one shard's lock,
and the scheduler's share of one CPU. A step of t microseconds has the serial share leader / t, and a table takes at
most one push for each time that a lock is held.
"""

import time
from typing import Any

import numpy as np
import psutil

import shmps
from benchmarks.harness import Comparison, Figures, Trial, markdown_table, measure
from benchmarks.timing import job_steps_per_second
from shmps.linux import usable_cpus

TENSORS, IDS, ALONE = 20, 4096, 200
UNITS = ("sync steps/s", "async pushes/s", "µs of the leader", "µs of a lock", "% of the scheduler")


def dense_loop(worker: Any) -> Figures:
    gradients, leading = {str(n): np.ones(1_000_000 // TENSORS, np.float32) for n in range(TENSORS)}, []
    seat = worker._session.control.seats[worker.rank]

    def step() -> None:
        before = seat.leading
        worker.push(gradients)
        worker.step()
        leading.append(seat.leading - before)

    rate = job_steps_per_second(worker, step)
    led = [each for listed in worker.gather(leading) for each in listed if each]
    return {"sync steps/s": rate, "µs of the leader": float(np.median(led)) / 1e3}


def sparse_loop(worker: Any) -> Figures:
    ids, gradient = worker.rng.integers(1_000_000, size=IDS), np.ones((IDS, 16), np.float32)
    scheduler = max(psutil.Process().parent().children(), key=lambda child: (child.create_time(), child.pid))

    def step() -> None:
        worker.push("e", gradient, ids)
        worker.step()

    worker.barrier()
    scheduler.cpu_percent()
    figures = {"async pushes/s": job_steps_per_second(worker, step), "% of the scheduler": scheduler.cpu_percent()}
    started = time.thread_time()
    for _ in range(ALONE * (worker.rank == 0)):
        step()
    seconds, shards = (time.thread_time() - started) / ALONE, worker._session.image.tables["e"].header.shard_count
    worker.barrier()
    return figures | {"µs of a lock": 1e6 * seconds / shards}  # at most, since a push also works outside the locks


def with_workers(workers: int) -> Figures:
    dense = {str(n): shmps.Dense(1_000_000 // TENSORS, optimizer=shmps.Adam()) for n in range(TENSORS)}
    sparse = {"e": shmps.Sparse(16, optimizer=shmps.Adagrad())}
    return dict(
        shmps.launch(dense_loop, dense, workers=workers).returns[0]
        | shmps.launch(sparse_loop, sparse, workers=workers, mode="async").returns[0]
    )


def comparisons(quick: bool) -> list[Comparison]:
    counts, two = sorted({8, 32, usable_cpus()} - {1, 2}), Trial("2 workers", with_workers, (2,))
    trials = {count: Trial("shmps", with_workers, (count,)) for count in counts[: 1 if quick else None]}
    return [
        Comparison(f"scaling/{count}-workers", unit, trial, two) for unit in UNITS for count, trial in trials.items()
    ]


if __name__ == "__main__":
    cases = comparisons(quick=False)
    print(
        __doc__,
        markdown_table(cases, measure([*dict.fromkeys(t for c in cases for t in (c.ours, c.other))], 1)),
        sep="\n",
    )
