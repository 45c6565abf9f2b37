"""A keyed table that one worker grows from nothing, with rows of 8 weights under Adagrad.

An id costs a pull, a push and its share of a step: once when it is new, and then when it is drawn uniformly from those
known. The baseline reads and writes back one random row in as much shared memory, and for a new id adds the first touch
of that memory: it shows what cache misses and page faults explain.
The budget for a row is 1.1 times its weights and optimizer state plus 32 bytes, with nothing added for room to grow.
"""

import itertools
import mmap
import time
from typing import Any

import numpy as np

import shmps
from benchmarks.harness import Comparison, Figures, Trial
from benchmarks.sparse_data import gradient_rows, keys
from benchmarks.timing import job_steps_per_second, steps_per_second

SIZES = {"1M": 1_000_000, "10M": 10_000_000, "50M": 50_000_000}
WIDTH = 8
ROW_BYTES = 2 * 4 * WIDTH
BUDGET_BYTES = 1.1 * ROW_BYTES + 32
BATCH = 50_000
BATCHES = 80


def random_batches(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(rows, size=(BATCHES, BATCH))


def growing_loop(worker: Any, rows: int) -> Figures:
    gradient = gradient_rows(0, BATCH, WIDTH)
    out = np.empty_like(gradient)

    def train(ids: np.ndarray) -> None:
        worker.pull("e", ids, out=out)
        worker.push("e", gradient, ids)
        worker.step()

    start = time.monotonic()
    for first in range(0, rows, BATCH):
        train(keys(np.arange(first, first + BATCH)))
    seconds = time.monotonic() - start
    batches = itertools.cycle(keys(random_batches(rows)))
    rate = BATCH * job_steps_per_second(worker, lambda: train(next(batches)), warm_up=BATCHES)
    size = worker.size("e")
    assert size.rows == rows
    return {"ns a new id": 1e9 * seconds / rows, "ns a known id": 1e9 / rate, "bytes a row": size.bytes / rows}


def grow(rows: int) -> Figures:
    tables = {"e": shmps.Sparse(WIDTH, optimizer=shmps.Adagrad(0.01))}
    return dict(shmps.launch(growing_loop, tables, args=(rows,), workers=1).returns[0])


def random_access(rows: int) -> Figures:
    slots = int(rows * BUDGET_BYTES) // ROW_BYTES
    memory = np.frombuffer(mmap.mmap(-1, slots * ROW_BYTES), f"V{ROW_BYTES}")
    start = time.monotonic()
    memory.view(np.uint8).fill(1)
    first_touch = (time.monotonic() - start) / rows
    batches = itertools.cycle(random_batches(slots))
    out = np.empty(BATCH, memory.dtype)

    def step() -> None:
        places = next(batches)
        memory.put(places, memory.take(places, out=out, mode="clip"))

    access = 1 / (BATCH * steps_per_second(step, time.monotonic))
    return {"ns a new id": 1e9 * (first_touch + access), "ns a known id": 1e9 * access}


def comparisons(quick: bool) -> list[Comparison]:
    budget = Trial("budget", lambda: {"bytes a row": BUDGET_BYTES})
    rows = []
    for name, size in list(SIZES.items())[: 2 if quick else None]:
        ours, plain = Trial("shmps", grow, (size,)), Trial("plain random access", random_access, (size,))
        rows += [Comparison(f"growth/{name}", unit, ours, plain) for unit in ("ns a new id", "ns a known id")]
        rows.append(Comparison(f"growth/{name}", "bytes a row", ours, budget, floor=1))
    return rows
