import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import shmps
from shmps.runtime.events import Notice
from tests.federated.fashion import write_fashion
from tests.recovery.jobs import first_time, survive_endings

FIRST = {"w": np.arange(6, dtype="f4").reshape(2, 3), "bn.mean": np.zeros(3, "f4"), "count": np.array(5)}


def trained(number, round_, w):
    new = {
        "w": np.sin(w["w"] * (number + 1) + round_),
        "bn.mean": w["bn.mean"] / 2 + number,
        "count": w["count"] + number,
    }
    return new, number + 1


def recording(client, weights, folder):
    (folder / f"{client.round} {client.id} {client.version}").touch()
    return trained(client.id, client.round, weights)


def visits(folder, round_):
    return sorted(tuple(map(int, path.name.split()[1:])) for path in folder.glob(f"{round_} *"))


def mean_of(updates):
    total = sum(n for _, n in updates)
    return {name: (sum(n * np.float64(w[name]) for w, n in updates) / total).astype("f4") for name in FIRST}


def federate(fn, weights=FIRST, **settings):
    return shmps.federate(fn, weights, **{"clients": 12, "per_round": 4, "rounds": 6, "workers": 2} | settings)


def notices(events):
    return "\n".join(event.text for event in events if isinstance(event, Notice))


@pytest.mark.parametrize("server", ["mean", "momentum", "adam"])
def test_it_equals_a_serial_loop(server, tmp_path):
    optimizer = {"mean": None, "momentum": shmps.Momentum(0.7), "adam": shmps.Adam(0.1, eps=1e-3)}[server]
    result = federate(recording, args=(tmp_path,), optimizer=optimizer, averaged=["bn.*"])
    model, m, v = FIRST, 0, 0
    for t in range(1, 7):
        chosen = visits(tmp_path, t)
        assert len(chosen) == 4
        new = mean_of([trained(number, t, model) for number, _ in chosen])
        g = model["w"] - new["w"]
        if server == "momentum":
            new["w"] = model["w"] - 0.7 * (m := 0.9 * m + g)
        elif server == "adam":
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            new["w"] = model["w"] - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-3)
        model = new | {"count": np.rint(new["count"]).astype(int)}
    for name in FIRST:
        np.testing.assert_allclose(result.weights[name], model[name], atol=0 if server == "mean" else 2e-3, rtol=0)
    assert result.weights["count"].dtype == np.int64 and result.snapshot.step == 6


def test_async_rounds_weight_changes_by_their_age(tmp_path):
    result = federate(recording, args=(tmp_path,), mode="async", buffer=2, max_age=2, rounds=15, averaged=["bn.mean"])
    models, ages = [FIRST], []
    for t in range(1, 16):
        updates = []
        for number, version in visits(tmp_path, t):
            new, n = trained(number, t, models[version])
            ages.append(t - 1 - version)
            change = (new["w"] - models[version]["w"]) * np.float32((1 + ages[-1]) ** -0.5)
            updates.append((new | {"w": models[-1]["w"] + change} if ages[-1] else new, n))
        models.append((new := mean_of(updates)) | {"count": np.rint(new["count"]).astype(int)})
    assert all(np.array_equal(result.weights[name], models[-1][name]) for name in FIRST)
    assert len(ages) == 30 and max(ages) == 2 and result.stale == np.count_nonzero(ages) and result.dropped > 0


def restless(client, weights):
    time.sleep(os.urandom(1)[0] * 1e-5)
    assert client.state.setdefault("owner", client.id) == client.id
    client.state["seen"] = client.state.get("seen", np.zeros(2)) + 1
    client.log(seen=client.state["seen"][0])
    luck = client.rng.normal(size=3) + np.random.random()
    return [weights[0] * 0.9 + luck * client.state["seen"][0], weights[1] + 1], 1 + client.id % 3


def bits(result):
    return [each.tobytes() for each in result.weights], [{**entry, "seconds": 0} for entry in result.history]


@pytest.mark.parametrize("mode", [{"threshold": 0.5, "window": 2.0}, {"mode": "async"}], ids=["sync", "async"])
def test_the_same_bits_on_any_number_of_workers_and_after_a_resume(mode, tmp_path):
    def run(**more):
        settings = {"rounds": 20, "dropout": 0.2, "delay": 1.0, "clip": 3.0, "noise": 0.01, "evaluate_every": 4} | mode
        hooks = {"optimizer": shmps.Adam(0.1), "evaluate": lambda weights: {"size": weights[0].sum()}}
        return federate(restless, [np.zeros(3), np.zeros(())], **settings | hooks | more)

    one = run(workers=1)
    assert bits(one) == bits(run(workers=2)) == bits(run(workers=4)) != bits(run(seed=1))
    run(rounds=8, out=tmp_path / "run")
    assert bits(run(workers=3, out=tmp_path / "run", resume=True)) == bits(one)
    assert one.dropouts and one.history[-1]["eval_size"] == one.weights[0].sum()
    assert [entry["round"] for entry in one.history if "eval_size" in entry] == [4, 8, 12, 16, 20]
    assert max(entry.get("seen", 0) for entry in one.history) > 3


def test_thresholds_are_exact_and_a_window_can_fail_a_round(tmp_path):
    settings = {"clients": 100, "per_round": 100, "rounds": 1, "delay": lambda number, rng: 100 - number}
    result = federate(recording, args=(tmp_path,), threshold=0.07, **settings)
    assert [number for number, _ in visits(tmp_path, 1)] == list(range(93, 100)) and result.history[0]["clock"] == 7
    late = federate(recording, args=(tmp_path,), threshold=0.07, window=6.5, **settings)
    assert (late.failed, late.history[0]["clock"]) == (1, 6.5) and np.array_equal(late.weights["w"], FIRST["w"])


def test_an_own_aggregation_clipping_and_noise():
    def median(updates, weights):
        assert [update.client for update in updates] == [0, 1, 2]
        return np.median([update.weights for update in updates], 0)

    three = {"clients": 3, "per_round": 3, "rounds": 1}
    assert federate(lambda c, w: (w + 10**c.id, 1), np.ones(2), aggregate=median, **three).weights.tolist() == [11, 11]
    clipped = federate(lambda c, w: ([w[0] + 3, w[1] + 4], 1), [np.ones(1), np.ones(1)], clip=1.0, **three)
    np.testing.assert_allclose(clipped.weights, [[1.6], [1.8]])
    assert federate(lambda c, w: (w, 1), np.zeros(40_000), noise=0.6, **three).weights.std() == pytest.approx(
        0.6 / 3**0.5, rel=0.02
    )


def test_bad_clients_are_named_and_lost_alone():
    def mixed(client, w):
        if client.id == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(100 * (client.id == 5))
        bad = [({"w": w["w"]}, 1), (w | {"w": w["w"].T}, 1), (w | {"w": w["w"] * np.nan}, 1), (w, -1)]
        return bad[client.id] if client.id < 4 else (w | {"w": w["w"] + 10 // (client.id - 6)}, 1)

    events, everyone = [], {"clients": 9, "per_round": 9, "rounds": 1, "timeout": 1.5, "delay": lambda n, rng: n}
    result = federate(mixed, threshold=0.2, on_event=events.append, **everyone)
    assert np.array_equal(result.weights["w"], FIRST["w"] + 7.5)
    assert (result.refused, result.dropouts, result.updates, result.restarts) == (4, 3, 2, 0)
    causes = [
        "'bn.mean' is missing",
        "must have shape (2, 3)",
        "'w' holds NaN",
        "not -1",
        "SIGKILL",
        "time limit",
        "Zero",
    ]
    for number, cause in enumerate(causes):
        assert any(f"client {number} " in line and cause in line for line in notices(events).splitlines())
    assert "10 // (client.id - 6)" in notices(events)


def test_a_failed_round_keeps_the_model_and_failing_on_stops_the_job():
    def moody(client, w):
        time.sleep(100 * (client.round == 3 and client.id == 1))
        return w + 1, client.round != 2

    result = federate(moody, np.zeros(2), clients=2, per_round=2, rounds=4, timeout=1.5)
    assert [entry["failed"] for entry in result.history] == [0, 1, 1, 0] and result.weights.tolist() == [2, 2]
    with pytest.raises(shmps.JobFailedError, match=r"(?s)10 rounds in a row.*KeyError.*w\[.typo.\]"):
        federate(lambda c, w: w["typo"], rounds=10**6)
    with pytest.raises(shmps.JobFailedError, match=r"no client gave an update.*\(weights, examples\)"):
        federate(lambda c, w: w, rounds=2)


def test_memory_grows_with_neither_clients_nor_rounds():
    def measuring(client, weights):
        if client.round in (50, 1000):
            client.log(used=sum(each.memory_full_info().uss for each in psutil.Process().parent().children()))
        return weights, 1

    few, many = (federate(measuring, np.ones(50_000), clients=n, rounds=1000, workers=1).history for n in (100, 10**7))
    assert abs(many[49]["used"] - few[49]["used"]) < 3e6 and many[999]["used"] - many[49]["used"] < 3e6


JOB = """
import os, time, numpy as np
first = {"w": np.zeros(4)}
def train(client, weights):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    client.state["n"] = client.state.get("n", 0) + 1
    return {"w": weights["w"] + client.rng.normal(size=4) * client.state["n"]}, 1
"""
TOML = """checkpoint_every = 3
mode = "async"
[federate]
client = "job.py:train"
weights = "job.py:first"
optimizer = { name = "momentum", lr = 0.5 }
clients = 20
per_round = 8
rounds = 100
"""


def test_a_job_file_survives_a_kill_and_a_stop_with_the_same_bits(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "job.toml").write_text(TOML)
    survive_endings(tmp_path, 100)


def test_a_killed_server_is_a_restart_with_the_same_bits(tmp_path):
    def killing(client, weights):
        if client.round == 9 and first_time(tmp_path / "kill"):
            sorted(psutil.Process().parent().children(), key=lambda child: (child.create_time(), child.pid))[2].kill()
            time.sleep(100)
        return restless(client, weights)

    first, settings = [np.zeros(3), np.zeros(())], {"rounds": 12, "mode": "async", "checkpoint_every": 4}
    result = federate(killing, first, **settings)
    assert result.restarts == 1 and bits(result) == bits(federate(restless, first, **settings))


@pytest.mark.parametrize("alpha", [0.01, 100])
def test_partitions_deal_each_row_once(alpha):
    labels = np.random.default_rng(0).integers(10, size=5000)
    shares = shmps.dirichlet_partition(labels, 50, alpha)
    for dealt in (shares, shmps.iid_partition(5000, 50)):
        assert len(dealt) == 50 and min(map(len, dealt)) >= 1 and sorted(np.concatenate(dealt)) == list(range(5000))
    commonest = sum(np.bincount(labels[rows]).max() for rows in shares) / 5000
    assert commonest > 0.7 if alpha < 1 else commonest < 0.2


def test_the_example_learns_from_a_folder_that_the_user_names(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "federated.py"
    options = ["--data", write_fashion(tmp_path, 1000), "--alpha", "1", "--mu", "0.1", "--rounds", "30"]
    assert float(subprocess.check_output([sys.executable, example, *options]).split()[-1]) > 0.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"per_round": 13}, "more than 12 clients"),
        ({"window": 1.0}, "needs a delay"),
        ({"buffer": 2}, "async"),
        ({"averaged": ["bm.*"]}, "matches no tensor"),
        ({"weights": {}}, "empty"),
        ({"weights": {"w": [np.nan]}}, "'w' holds NaN"),
        ({"weights": {"w": ["a"]}}, "real numbers"),
        ({"delay": -1}, "a delay must be"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(shmps.InputError, match=message):
        federate(restless, **settings)
