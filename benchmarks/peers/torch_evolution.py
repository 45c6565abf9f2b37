"""EvoTorch's SNES on the sphere, with the whole population in one vectorised call and both cores."""

import logging
import time

import torch
from evotorch import Problem
from evotorch.algorithms import SNES

from benchmarks.harness import Figures
from benchmarks.timing import steps_per_second


def snes(size: int, population: int) -> Figures:
    logging.getLogger("evotorch").setLevel(logging.ERROR)
    rates = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        problem = Problem(
            "max",
            lambda rows: -torch.linalg.vector_norm(rows, dim=-1).square(),
            solution_length=size,
            initial_bounds=(-1, 1),
            vectorized=True,
        )
        searcher = SNES(problem, popsize=population, stdev_init=0.1, center_init=torch.ones(size))
        rates.append(steps_per_second(searcher.step, time.monotonic))
    return {"generations/s": max(rates)}
