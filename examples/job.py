"""Logistic regression on a stream: shmps launch --workers 2 examples/job.py:train --out runs/job"""

import numpy as np

import shmps

STEPS = 1000
tables = {"w": shmps.Dense(3, optimizer=shmps.Adam(shmps.Cosine(0.05, STEPS)))}


def chance(x, w):
    return 1 / (1 + np.exp(-x @ w))


def train(worker):
    while worker.steps < STEPS:  # so a resumed run goes on where it stopped
        x = worker.rng.standard_normal((64, 3))
        clicked = worker.rng.random(64) < chance(x, [1, -2, 3])
        errors = chance(x, worker.pull("w")) - clicked
        worker.push("w", x.T @ errors / len(x))
        if worker.steps % 250 == 0:
            worker.log(brier=np.mean(errors**2))
        worker.step()
