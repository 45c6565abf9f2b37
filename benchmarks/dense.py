"""Dense tables under Adam, by number of parameters: gradients applied a second, by all workers together.

Two workers unless stated. A step pushes a gradient and pulls the weights into the worker's own array; on the no-copy
path the gradient is in its shared buffer and the weights are read in place, as Hogwild's are.
"""

from typing import Any

import numpy as np

import shmps
from benchmarks.harness import Comparison, Figures, Trial, peer
from benchmarks.timing import job_steps_per_second

UNIT = "gradients/s"
SIZES = {"1e4": 10_000, "1e6": 1_000_000, "2.5e7": 25_000_000}
FUSED_TENSORS = 200


def copying_loop(worker: Any, names: list[str], size: int) -> float:
    gradient, weights = worker.rng.standard_normal(size, np.float32), np.empty(size, np.float32)

    def step() -> None:
        worker.push("w0", gradient)
        worker.step()
        worker.pull("w0", out=weights)

    return job_steps_per_second(worker, step)


def no_copy_loop(worker: Any, names: list[str], size: int) -> float:
    gradient = worker.gradient("w0")
    gradient[:] = worker.rng.standard_normal(size, np.float32)

    def step() -> None:
        worker.push("w0", gradient)
        worker.step()

    return job_steps_per_second(worker, step)


def fused_loop(worker: Any, names: list[str], size: int) -> float:
    gradients = {name: worker.rng.standard_normal(size, np.float32) for name in names}
    weights = {name: np.empty(size, np.float32) for name in names}

    def step() -> None:
        worker.push(gradients)
        worker.step()
        worker.pull(names, out=weights)

    return job_steps_per_second(worker, step)


LOOPS = {"copying": copying_loop, "no-copy": no_copy_loop, "fused": fused_loop}


def train(loop: str, mode: str, size: int, workers: int, tensors: int) -> Figures:
    tables = {f"w{n}": shmps.Dense(size // tensors, optimizer=shmps.Adam(1e-3)) for n in range(tensors)}
    result = shmps.launch(LOOPS[loop], tables, args=(list(tables), size // tensors), workers=workers, mode=mode)
    return {UNIT: result.returns[0]}


def ours(loop: str, mode: str, size: int, workers: int = 2, tensors: int = 1) -> Trial:
    return Trial(f"shmps, {workers} workers, {tensors} tensor", train, (loop, mode, size, workers, tensors))


def comparisons(quick: bool) -> list[Comparison]:
    rows = []
    for name, size in list(SIZES.items())[: 2 if quick else None]:
        gloo = peer("gloo + fused Adam", "torch_dense.gloo", size)
        hogwild = peer("torch Hogwild", "torch_dense.hogwild", size)
        rows += [
            Comparison(f"dense/sync/{name}", UNIT, ours("copying", "sync", size), gloo, 3, 6),
            Comparison(f"dense/sync-no-copy/{name}", UNIT, ours("no-copy", "sync", size), gloo),
            Comparison(f"dense/async/{name}", UNIT, ours("copying", "async", size), hogwild),
            Comparison(f"dense/async-no-copy/{name}", UNIT, ours("no-copy", "async", size), hogwild, 0.7, 1.2),
        ]
    for name in ("1e4", "1e6"):
        size = SIZES[name]
        for mode in ("sync", "async"):
            eight, two = ours("copying", mode, size, workers=8), ours("copying", mode, size)
            rows.append(Comparison(f"dense/eight-workers/{mode}/{name}", UNIT, eight, two, 0.6))
        many, one = ours("fused", "sync", size, tensors=FUSED_TENSORS), ours("copying", "sync", size)
        rows.append(Comparison(f"dense/{FUSED_TENSORS}-tensors/{name}", UNIT, many, one, goal=1))
    return rows
