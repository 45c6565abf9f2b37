"""Runs that an earlier commit left unfinished must go on to what it would have made of them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import shmps

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def evolve(out, evaluations):
    settings = {"population": 6, "sigma": shmps.Linear(0.2, 10, end=0.1), "workers": 1, "resume": True}
    result = shmps.evolve(lambda t, _: -abs(t - 1).sum(), np.zeros(3), evaluations=evaluations, out=out, **settings)
    return [*result.snapshot["theta"], result.best.reward, len(result.history)]


def federate(out, rounds):
    def train(client, weights):
        client.state["n"] = client.state.get("n", 0) + 1
        return weights * 0.5 + client.id + client.state["n"], 1 + client.id

    settings = {"clients": 6, "per_round": 4, "mode": "async", "delay": lambda number, _: 1 + number, "workers": 1}
    result = shmps.federate(
        train, np.zeros(2), rounds=rounds, optimizer=shmps.Momentum(0.5), out=out, resume=True, **settings
    )
    return [*result.weights, result.stale, len(result.history)]


def tell(out):
    search = shmps.Evolution.open(out)
    search.tell(samples := search.pending(), [-abs(sample.theta - 1).sum() for sample in samples])
    return [*search.centre, search.counts["stale"], search.generations]


@pytest.mark.parametrize(
    ("name", "go_on", "expected"),
    [
        ("evolve", lambda run: evolve(run, 48), [0.277388, 0.281778, 0.256666, -1.676918, 8.0]),
        ("federate", lambda run: federate(run, 9), [23.5217, 23.5217, 11.0, 9.0]),
        ("ask-and-tell", tell, [0.174208, -0.170327, -0.078846, 2.0, 2.0]),
    ],
)
def test_it_goes_on(name, go_on, expected, tmp_path):
    assert go_on(shutil.copytree(FIXTURES / name, tmp_path / "run")) == pytest.approx(expected, abs=1e-5)
