"""Evolution strategies: generations a second on the sphere, and runs whose evaluation times vary a hundredfold.

The uneven runs have sixteen workers and a population of 32, and an evaluation sleeps for 1 to 100 ms. Each figure of
theirs is the median of three seeds. In `bias` the reward ignores one weight, which only sets how long the evaluation
takes on a simulated clock: its drift towards short evaluations in 30 generations is the mean of 40 seeds.
"""

import heapq
import statistics
import time
from collections.abc import Callable
from functools import partial
from random import SystemRandom
from typing import Any

import numpy as np

import shmps
from benchmarks.harness import Comparison, Figures, Trial, peer

UNIT = "generations/s"
SHAPES = {"1e5x256": (100_000, 256), "100x32": (100, 32), "1e6x32": (1_000_000, 32)}
SIGMA, SEEDS = 0.1, range(3)
DRIFT = ("sigma", "standard error")
UNEVEN = {"workers": 16, "population": 32, "sigma": SIGMA}


def sphere(theta: Any, rng: Any) -> float:
    return -float(theta @ theta)


def uneven_sphere(theta: Any, rng: Any) -> float:
    time.sleep(1e-3 * 100 ** SystemRandom().random())  # a seeded generator would make a pair's times equal
    return sphere(theta, rng)


def rate(size: int, population: int, mode: str) -> Figures:
    history = shmps.evolve(sphere, np.ones(size), population=population, seconds=2, mode=mode, workers=2).history
    first, last = history[len(history) // 5], history[-1]
    return {UNIT: (last["generation"] - first["generation"]) / (last["seconds"] - first["seconds"])}


def to_target(seed: int, **settings: Any) -> Figures:
    result = shmps.evolve(uneven_sphere, np.ones(100), target=-25, seed=seed, **UNEVEN | settings)
    first, last = result.history[0], result.history[-1]  # by the first update, all workers have started
    return {"s": last["seconds"] - first["seconds"], "evaluations": result.evaluations}


def busy(seed: int, **settings: Any) -> Figures:
    result = shmps.evolve(uneven_sphere, np.ones(100), seconds=3, seed=seed, **UNEVEN | settings)
    return {"% busy": 100 * result.busy}


def drift_of(seed: int, at_once: int, stale: str) -> float:
    """On a simulated clock. `at_once` of 0 stands for sync generations."""
    search = shmps.Evolution(np.concatenate([[0], np.ones(100)]), population=32, seed=seed, keep=17, stale=stale)
    running, now = [], 0.0
    while search.generations < 30:
        while not running or len(running) < at_once - 1:
            for sample in search.ask(2 if at_once else None):
                seconds = 10 ** np.tanh(-(sample.theta[0] - search.centre[0]) / SIGMA)
                heapq.heappush(running, (now + seconds, sample.key, sphere(sample.theta[1:], None)))
        now, key, reward = heapq.heappop(running)
        search.tell(key, reward)
    return float(search.centre[0]) / SIGMA


def drift(at_once: int, stale: str) -> Figures:
    drifts = [drift_of(seed, at_once, stale) for seed in range(40)]
    return {"sigma": statistics.mean(drifts), "standard error": statistics.stdev(drifts) / len(drifts) ** 0.5}


def over_seeds(measure: Callable[..., Figures], settings: tuple[tuple[str, Any], ...]) -> Figures:
    runs = list(map(partial(measure, **dict(settings)), SEEDS))
    return {unit: statistics.median(run[unit] for run in runs) for unit in runs[0]}


def uneven(label: str, measure: Callable[..., Figures], **settings: Any) -> Trial:
    return Trial(label, over_seeds, (measure, tuple(settings.items())))


def comparisons(quick: bool) -> list[Comparison]:
    rows = []
    for name, shape in list(SHAPES.items())[: 2 if quick else None]:
        snes, bounds = peer("EvoTorch SNES", "torch_evolution.snes", *shape), (8, 20) if name == "1e5x256" else ()
        for mode in ("sync", "async"):
            rows.append(
                Comparison(f"evolution/{mode}/{name}", UNIT, Trial("shmps", rate, (*shape, mode)), snes, *bounds)
            )
    shift, sync = uneven("shift", to_target, mode="async"), uneven("sync", to_target, mode="sync")
    drop = uneven("dropping stale samples", to_target, mode="async", stale="drop")
    rows += [
        Comparison("evolution/uneven/target", "s", shift, sync, 1),
        Comparison("evolution/uneven/stale", "s", shift, drop),
        Comparison("evolution/uneven/stale", "evaluations", shift, drop),
    ]
    for workers in (2, 16):
        modes = (uneven(mode, busy, mode=mode, workers=workers) for mode in ("async", "sync"))
        rows.append(Comparison(f"evolution/uneven/busy-{workers}-workers", "% busy", *modes))
    ours, others = Trial("shift", drift, (16, "shift")), {"sync": (0, "shift"), "dropping stale samples": (16, "drop")}
    for label, arguments in others.items():
        rows += [Comparison("evolution/bias", unit, ours, Trial(label, drift, arguments)) for unit in DRIFT]
    return rows
