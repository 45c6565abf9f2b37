import json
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
from shmps.linux import SHARED_MEMORY
from tests.recovery.jobs import bits, checkpoints, command, wait_until

ROOT = Path(__file__).parents[2]
SUMS = {"all": shmps.Dense(5), "fixed": shmps.Sparse(2, rows=50), "seen": shmps.Sparse(1)}
ROWS = 6000


def count_rows(worker, pause=0.0):
    for rows in worker.batches(ROWS, 12, epochs=2):
        ones = np.ones((len(rows), 1))
        ids = {"fixed": rows % 50, "seen": rows * -(2**40)}
        worker.push({"all": np.full(5, len(rows)), "fixed": ones * [1, 2], "seen": ones}, ids=ids)
        worker.step()
        time.sleep(pause)
    worker.barrier()
    return (
        worker.rank,
        worker.count,
        worker.lookup("seen", np.arange(ROWS) * -(2**40)).sum(),
        worker.gather(worker.rank),
    )


def assert_each_row_counts_twice(snapshot):
    assert snapshot["all"].tolist() == [2 * ROWS] * 5 and snapshot["fixed"].tolist() == [[240, 480]] * 50
    assert snapshot["seen"].weights.ravel().tolist() == [2] * ROWS


def on(cluster, **options):
    return {"hosts": 2, "workers": 1, "ray_address": cluster.address} | options


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_sums_end_exact_and_ranks_span_the_hosts(cluster, mode):
    result = shmps.launch(count_rows, SUMS, **on(cluster, workers=2, mode=mode, exchange_every=7))
    assert_each_row_counts_twice(result.snapshot)
    assert result.returns == [(rank, 4, 2 * ROWS, [0, 1, 2, 3]) for rank in range(4)]
    assert result.traffic.exchanges > 50 and result.traffic.bytes > ROWS * 16


def test_the_geo_rule_matches_a_reference_and_ftrl_keeps_what_it_receives(cluster):
    def train(worker):
        for step in range(12):
            w = worker.pull({"dense": None, "rows": [0, 1 + worker.rank]})
            worker.push(
                {name: value - 1 - worker.rank * step for name, value in w.items()}, ids={"rows": [0, 1 + worker.rank]}
            )
            if worker.rank:
                worker.push({"ftrl": [-1.0, 1e-9], "ftrl rows": [[-1.0]]}, ids={"ftrl rows": [5]})
            worker.step()
        worker.barrier()
        before = worker.pull({"ftrl": None, "ftrl rows": [5]})
        worker.push({"ftrl": [0.0, 0.0], "ftrl rows": [[0.0]]}, ids={"ftrl rows": [5]})
        worker.step()
        return before, worker.pull({"ftrl": None, "ftrl rows": [5]})

    sgd, ftrl = shmps.SGD(0.25), shmps.FTRL(0.5, l1=0.1, l2=0.2)
    tables = {"dense": shmps.Dense(3, optimizer=sgd), "rows": shmps.Sparse(1, optimizer=sgd)}
    tables |= {"ftrl": shmps.Dense(2, optimizer=ftrl), "ftrl rows": shmps.Sparse(1, optimizer=ftrl)}
    result = shmps.launch(train, tables, **on(cluster, exchange_every=3))
    x, b, shared, alone = np.zeros(2), np.zeros(2), 0.0, np.zeros(2)
    for step in range(12):
        goal = 1 + np.arange(2) * step
        x, alone = x - 0.25 * (x - goal), alone - 0.25 * (alone - goal)
        if step % 3 == 2:
            x += shared - b  # the answer to the exchange before
            shared, b = shared + (x - shared).mean(), x.copy()
    np.testing.assert_allclose(result.snapshot["dense"], shared, rtol=1e-5)
    np.testing.assert_allclose(result.snapshot["rows"].weights.ravel(), [shared, *alone], rtol=1e-5)
    for before, after in result.returns:
        assert before["ftrl"][0] > 0.5 and after["ftrl"][1] == 0
        assert all(np.allclose(before[name], after[name], rtol=1e-5) for name in before)


def test_set_shrink_scores_and_an_early_end_reach_every_host(cluster):
    def train(worker):
        worker.push({"w": [1.0], "rows": [[1.0], [1.0]]}, ids={"rows": [7, 10 + worker.rank]})
        worker.step()
        worker.barrier()
        worker.set("w", [100.0])
        for _ in range(3):
            worker.push("rows", [[1.0]], [20 + worker.rank])
            worker.step()
        if worker.rank == 0:
            worker.shrink("rows", idle=2)
        worker.checkpoint(score=worker.rank)
        for _ in range(50 * worker.rank):
            worker.push({"w": [1.0], "rows": [[1.0]]}, ids={"rows": [7]})
            worker.step()
        return worker.pull("w").item(), worker.lookup("rows", [7, 10, 20, 21]).ravel().tolist()

    result = shmps.launch(train, {"w": shmps.Dense(1), "rows": shmps.Sparse(1)}, **on(cluster, exchange_every=4))
    assert result.returns == [(100, [0, 0, 3, 3]), (150, [50, 0, 3, 3])]
    assert result.snapshot["w"] == 100 and result.snapshot["rows"].ids.tolist() == [20, 21]


def test_a_set_is_final_and_barriers_do_not_put_checkpoints_off(cluster, tmp_path):
    def train(worker):
        for _ in range(3):
            for _ in range(15):
                worker.push({"w": [1.0], "rows": [[1.0]]}, ids={"rows": [7]})
                worker.step()
            worker.set("w", [0.0])
            worker.set("rows", [[0.0]], [7])
            worker.barrier()

    options = on(cluster, exchange_every=10, checkpoint_every=10, keep=9, out=tmp_path / "run")
    snapshot = shmps.launch(train, {"w": shmps.Dense(1), "rows": shmps.Sparse(1)}, **options).snapshot
    assert snapshot["w"] == 0 == snapshot.lookup("rows", 7) and len(checkpoints(tmp_path / "run")) >= 3


@pytest.fixture(scope="module")
def flights(tmp_path_factory):
    subprocess.run(
        [sys.executable, ROOT / "examples/flights.py", folder := tmp_path_factory.mktemp("flights")], check=True
    )
    return folder


@pytest.mark.parametrize("model", ["lr", "fm"])
def test_flights_come_within_half_a_point_of_one_host(cluster, flights, model, tmp_path):
    def auc(run, *flags):
        done = command(
            "launch",
            ROOT / "configs/flights.toml",
            "--train",
            flights / "train.csv",
            "--model",
            model,
            "--out",
            run,
            *flags,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(command("evaluate", run, flights / "test.csv", "--json").stdout)["auc"]

    two = auc(tmp_path / "two", "--workers", 1, "--hosts", 2, "--ray-address", cluster.address)
    one = auc(tmp_path / "one", "--workers", 2)
    assert two > one - 0.005 > 0.69


def test_sync_repeats_and_the_run_resumes_without_ray(cluster, tmp_path):
    def train(worker, last):
        for rows in worker.batches(last, 8, shuffle=False):
            worker.push("w", worker.pull("w", rows % 9) - worker.rng.normal(), rows % 9)
            worker.step()

    tables, options = (
        {"w": shmps.Sparse(3, optimizer=shmps.Adam(0.1), init=shmps.Gaussian())},
        on(cluster, exchange_every=5),
    )
    first = shmps.launch(train, tables, args=(800,), out=tmp_path / "run", **options)
    assert bits(first.snapshot) == bits(shmps.launch(train, tables, args=(800,), **options).snapshot)
    script = "import shmps, sys; print(shmps.load(sys.argv[1]).step, 'ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "run"], text=True) == "100 False\n"
    again = shmps.launch(train, tables, args=(800,), out=tmp_path / "run", resume=True, workers=2)
    assert bits(again.snapshot) == bits(first.snapshot)


def test_errors_name_their_cause(cluster, tmp_path):
    with pytest.raises(shmps.InputError, match="needs 3 nodes, and the Ray cluster has 2"):
        shmps.launch(count_rows, SUMS, **on(cluster, hosts=3))
    with pytest.raises(shmps.InputError, match=r"cannot reach Ray at 127.0.0.1:9: .*refused"):
        shmps.launch(count_rows, SUMS, **on(cluster, ray_address="127.0.0.1:9"))
    with pytest.raises(ZeroDivisionError) as raised:
        shmps.launch(lambda worker: 1 / (1 - worker.rank) and worker.barrier(), SUMS, **on(cluster))
    assert "1 / (1 - worker.rank)" in str(raised.value.__cause__)
    (tmp_path / "rows.csv").write_text("x,y\n" + "1,0\n2,1\n" * 50)
    with open(tmp_path / "rows.csv") as file:  # a path that only this process has
        number = os.dup2(file.fileno(), 777)
        with pytest.raises(shmps.InputError, match=r"host \d: cannot read /proc/self/fd/777"):
            shmps.train(train=f"/proc/self/fd/{number}", **on(cluster))
        os.close(number)


def test_a_stop_saves_and_a_killed_node_loses_no_data_and_leaves_nothing(cluster, tmp_path):
    run, events = tmp_path / "run", []
    options = on(
        cluster, args=(0.004,), out=run, checkpoint_every=100, exchange_every=10, resume=True, on_event=events.append
    )
    with shmps.start(count_rows, SUMS, **options) as job:
        wait_until(lambda: len(job.pids) == 6)
        stopped = job.stop()
    assert stopped.stopped and 0 < stopped.steps == shmps.load(run).step < 500
    with shmps.start(count_rows, SUMS, **options) as job:
        wait_until(lambda: shmps.load(run).step > stopped.steps and len(job.pids) == 6)
        pids, [node] = set(job.pids.values()), cluster.worker_nodes
        raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
        for process in [*raylet.children(recursive=True), raylet]:
            process.send_signal(signal.SIGKILL)
        result = job.wait()
        pids |= set(job.pids.values())
    cluster.remove_node(node, allow_graceful=False)  # so this test comes last
    assert_each_row_counts_twice(result.snapshot)
    assert result.restarts == 1 and checkpoints(run)[-1].manifest["step"] == 1000
    assert any("was lost; restart 1 of 3, from step" in event.text for event in events)
    alive = [each for each in psutil.process_iter(["status"]) if each.pid in pids and each.info["status"] != "zombie"]
    assert not alive and not list(SHARED_MEMORY.glob("shmps-*"))
