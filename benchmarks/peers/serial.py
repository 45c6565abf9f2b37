"""The example's clients in a plain loop in one process."""

import time
from types import SimpleNamespace

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Figures
from benchmarks.timing import steps_per_second
from examples import federated as example


def training_rounds(threads: int) -> Figures:
    data, weights, rng = example.load(), example.first_weights(), np.random.default_rng(0)

    def one_round() -> None:
        total, examples = {name: np.zeros_like(array) for name, array in weights.items()}, 0
        for number in rng.choice(example.CLIENTS, 10, replace=False):
            client = SimpleNamespace(id=number, rng=rng, log=lambda **_: None)
            trained, count = example.train(client, {name: array.copy() for name, array in weights.items()}, data)
            examples += count
            for name, array in trained.items():
                total[name] += count * array
        weights.update({name: array / examples for name, array in total.items()})

    with threadpool_limits(threads):
        return {"rounds/s": steps_per_second(one_round, time.monotonic)}
