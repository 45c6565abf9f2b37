"""Federated rounds on two workers: idle clients beside Flower, real training beside a plain loop, and memory.

Memory is the proportional set size of the job's processes, shared memory included, as a round ends. Training needs
Debian's dataset-fashion-mnist.
"""

import time
from typing import Any

import numpy as np
import psutil

import shmps
from benchmarks.harness import Comparison, Figures, Trial, peer
from examples import federated as example

UNIT = "rounds/s"
# Parameters, tensors, clients, clients in a round; and the rounds to time.
IDLE = {
    "1e5": ((100_000, 1, 100, 10), 1500),
    "100-tensors": ((1_000_000, 100, 100, 10), 150),
    "100-a-round": ((1000, 1, 1000, 100), 400),
}


def idle(client: Any, weights: Any) -> Any:
    return weights, 1


def rate(function: Any, weights: Any, **settings: Any) -> Figures:
    history = shmps.federate(function, weights, workers=2, **settings).history
    first, last = history[len(history) // 5], history[-1]
    return {UNIT: (last["round"] - first["round"]) / (last["seconds"] - first["seconds"])}


def idle_rounds(size: int, tensors: int, clients: int, per_round: int, rounds: int) -> Figures:
    return rate(idle, np.split(np.ones(size, np.float32), tensors), clients=clients, per_round=per_round, rounds=rounds)


def training_rounds() -> Figures:
    settings = {"clients": example.CLIENTS, "per_round": 10, "rounds": 30}
    return rate(example.train, example.first_weights(), args=(example.load(),), **settings)


def accuracy(alpha: float | None, mu: float) -> Figures:
    data, settings = example.load(alpha=alpha, mu=mu), {"clients": example.CLIENTS, "per_round": 10, "rounds": 100}
    result = shmps.federate(example.train, example.first_weights(), args=(data,), **settings)
    return {"accuracy": example.test(result.weights, data)["accuracy"]}


def memory(clients: int, at_round: int) -> Figures:
    def lingering(client: Any, weights: Any) -> Any:
        time.sleep(0.05 * (client.round > at_round))  # so that the job still runs when it is measured
        return weights, 1

    def measure(event: Any) -> None:
        if getattr(event, "step", None) == at_round:
            figures["MB"] = sum(child.memory_full_info().pss for child in psutil.Process().children()) / 1e6

    figures: Figures = {}
    settings = {"clients": clients, "per_round": 10, "rounds": at_round + 3, "workers": 2}
    shmps.federate(lingering, np.ones(100_000), on_event=measure, **settings)
    return figures


def comparisons(quick: bool) -> list[Comparison]:
    rows = []
    for name, (shape, rounds) in list(IDLE.items())[: 1 if quick else None]:
        ours, flower = Trial("shmps", idle_rounds, (*shape, rounds)), peer("Flower", "flower.idle_rounds", *shape)
        rows.append(Comparison(f"federated/idle/{name}", UNIT, ours, flower, *(20, 50) * (name == "1e5")))
    serial, threaded = (peer(f"a serial loop, {n} BLAS thread", "serial.training_rounds", n) for n in (1, 2))
    few = Trial("100 clients, round 100", memory, (100, 100))
    iid = Trial("IID clients", accuracy, (None, 0.0))
    return [
        *rows,
        Comparison("federated/training", UNIT, Trial("shmps", training_rounds), serial, 1.7, 1.9),
        Comparison("federated/training", UNIT, Trial("shmps", training_rounds), threaded),
        Comparison("federated/memory/10000-clients", "MB", Trial("shmps", memory, (10_000, 100)), few, 1.02),
        Comparison("federated/memory/round-1000", "MB", Trial("shmps", memory, (100, 1000)), few, 1.02),
        Comparison("federated/accuracy/alpha-0.1", "accuracy", Trial("shmps", accuracy, (0.1, 0.0)), iid),
        Comparison("federated/accuracy/alpha-0.1-fedprox", "accuracy", Trial("shmps", accuracy, (0.1, 0.1)), iid),
    ]
