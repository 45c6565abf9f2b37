"""Lookup and update on a table of 4 million rows, by two workers: ids a second, both together.

Unless stated, rows are 32 wide and a batch holds 106,496 Zipf(1.05) ids. Lazy Adam reads a row and takes a gradient
for each id. Adagrad sums bags of 26 ids, and takes a gradient for each bag. The peers run as Hogwild.
"""

import itertools
from typing import Any

import numpy as np

import shmps
from benchmarks.harness import Comparison, Figures, Trial, peer
from benchmarks.sparse_data import TABLE_ROWS, gradient_rows, id_batches, keys
from benchmarks.timing import job_steps_per_second

UNIT = "ids/s"
BATCH = 106_496
BAG = 26
TINY_BATCH = 64
TINY_BAG = 16


def training_loop(worker: Any, keyed: bool, width: int, size: int, bag: int) -> float:
    ids = id_batches(worker.rank, size)
    if keyed:
        ids = keys(ids)
        # Every row exists beforehand, as in the peer's table.
        for rows in np.split(np.arange(worker.rank, TABLE_ROWS, worker.count), 20):
            worker.push("e", np.zeros((len(rows), width), np.float32), keys(rows))
            worker.step()
    batches = itertools.cycle(ids)
    gradient = gradient_rows(worker.rank, size // bag, width)
    out = np.empty_like(gradient)
    pooling = {"offsets": np.arange(0, size + 1, bag), "pool": "sum"} if bag > 1 else {}

    def step() -> None:
        batch = next(batches)
        worker.pull("e", batch, out=out, **pooling)
        worker.push("e", gradient, batch, **pooling)
        worker.step()

    return size * job_steps_per_second(worker, step, warm_up=len(ids))


def train(rule: str, mode: str, width: int, size: int, bag: int) -> Figures:
    keyed = rule == "keyed-adam"
    optimizer = shmps.LazyAdam(1e-3) if "adam" in rule else shmps.Adagrad(0.01, rowwise=rule == "rowwise-adagrad")
    initializer = "uniform_random&0&-0.01&0.01"
    table = shmps.Sparse(width, rows=None if keyed else TABLE_ROWS, init=initializer, optimizer=optimizer)
    result = shmps.launch(training_loop, {"e": table}, args=(keyed, width, size, bag), workers=2, mode=mode)
    return {UNIT: result.returns[0]}


def both_modes(case: str, rule: str, width: int, size: int, *bounds: float) -> list[Comparison]:
    if "adam" in rule:
        bag, other = 1, peer("torch unique + index_add", "torch_sparse.lazy_adam", width, size)
    else:
        bag = BAG if size == BATCH else TINY_BAG
        other = peer("FBGEMM", "torch_sparse.fbgemm", rule == "rowwise-adagrad", width, size, bag)
    return [
        Comparison(f"sparse/{case}/{mode}", UNIT, Trial("shmps", train, (rule, mode, width, size, bag)), other, *bounds)
        for mode in ("async", "sync")
    ]


def comparisons(quick: bool) -> list[Comparison]:
    bounds = {"adam": (2.5, 4), "keyed-adam": (2, 4), "adagrad": (2, 4), "rowwise-adagrad": (1, 2)}
    rows = [row for rule in bounds for row in both_modes(rule, rule, 32, BATCH, *bounds[rule])]
    for rule in ("adam", "rowwise-adagrad"):
        for width in (17,) if quick else (17, 100):
            rows += both_modes(f"width-{width}/{rule}", rule, width, BATCH, *bounds[rule])
        rows += both_modes(f"{TINY_BATCH}-ids/{rule}", rule, 32, TINY_BATCH, *bounds[rule])
    return rows
