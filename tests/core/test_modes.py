import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shmps
from tests.core.reference import Reference

DIM = 19


def test_sync_training_equals_a_serial_loop():
    x = np.random.default_rng(0).standard_normal((1000, 20), "f4")
    y = x @ np.arange(20, dtype="f4")

    def train(worker, x, y):
        shares = []
        for rows in worker.batches(len(x), size=37, epochs=2):
            worker.push("w", x[rows].T @ (x[rows] @ worker.pull("w") - y[rows]) / max(len(rows), 1))
            worker.step(weight=len(rows))
            shares.append(rows)
        return shares

    result = shmps.launch(train, {"w": shmps.Dense(20, optimizer=shmps.Adam(0.1))}, args=(x, y), workers=3)
    batches = [np.concatenate(shares) for shares in zip(*result.returns, strict=True)]
    reference = Reference("Adam", np.zeros(20), lr=0.1)
    for rows in batches:
        reference.update(x[rows].T @ (x[rows] @ reference.w - y[rows]) / len(rows))
    assert_allclose(result.snapshot["w"], reference.w, atol=1e-4)
    first, second = np.concatenate(batches).reshape(2, 1000)
    assert sorted(first) == sorted(second) == list(range(1000)) != list(first) != list(second)
    assert (result.steps, result.staleness) == (56, (0, 0))


@pytest.mark.parametrize(("rows", "shares"), [(10, [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]), (2, [[0], [1], [], []])])
def test_few_rows_are_each_counted_once(rows, shares):
    def count(worker):
        for share in worker.batches(rows, size=3, epochs=2):
            worker.push("seen", np.ones((len(share), DIM)), share)
            worker.step(len(share))
        assert list(worker.batches(0, 5)) == []
        return next(worker.batches(rows, size=100, shuffle=False)).tolist()

    result = shmps.launch(count, {"seen": shmps.Sparse(DIM, rows)}, workers=len(shares))
    assert (result.snapshot["seen"] == 2).all()
    assert result.returns == shares


def test_the_rules_of_a_sync_step():
    def train(worker):
        seen, rank = [], worker.rank

        def step(weight, **pushes):
            worker.push(pushes)
            assert worker.pull("mean") == (seen[-1][0] if seen else 0)
            worker.step(weight)
            seen.append([float(value) for value in worker.pull(["mean", "sum", "counts"]).values()])

        step(np.int64(1 + 2 * rank), mean=4 + 4 * rank, sum=4 + 4 * rank, counts=1)
        step(np.float32(1), **{"mean": 6} if rank else {})
        step(0, mean=100, sum=100, counts=1)
        worker.push("mean", 1)
        step(1, mean=1, counts=1)
        if rank:
            worker.push("mean", 10)
            return seen
        step(1, mean=20)
        step(1, mean=1)
        return seen

    tables = {
        "mean": shmps.Dense((), optimizer=shmps.SGD(1)),
        "sum": shmps.Dense((), optimizer=shmps.SGD(1), reduce="sum"),
        "counts": shmps.Dense((), optimizer=shmps.SGD(lambda t: 10**t)),
    }
    expected = [[-7, -12, -10], [-10, -12, -10], [-10, -12, -10], [-12, -12, -110], [-27, -12, -110], [-28, -12, -110]]
    assert shmps.launch(train, tables, workers=2).returns == [expected, expected[:4]]


@pytest.mark.parametrize("mode", ["sync", "async", "bounded"])
def test_uneven_workers_meet_at_barriers_gather_and_log(mode):
    def train(worker):
        worker.log(rank=worker.rank)
        totals = []
        for _ in range(3):
            for _ in range(10 * worker.rank):
                worker.push("n", 1)
                worker.step()
            worker.barrier()
            totals.append(worker.gather(float(worker.pull("n"))))
        return totals, worker.rank and worker.gather(worker.steps)

    result = shmps.launch(train, {"n": shmps.Dense(())}, workers=3, mode=mode)
    assert result.returns[1] == ([[30] * 3, [60] * 3, [90] * 3], [None, 30, 60])
    assert result.metrics == [{"step": 0, "rank": 1}]


@pytest.mark.parametrize("servers_only", [False, True])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_five_workers_add_up_exactly_and_see_no_torn_row_while_a_table_grows(mode, servers_only):
    def ids_of(rank, step):
        return np.random.default_rng([rank, step]).integers(0, 40 + 2000 * step, 1500) // [1, 1000][step % 2]

    def train(worker):
        for step in range(60 + 5 * worker.rank):
            ids = ids_of(worker.rank, step)
            pulled = worker.pull({"keyed": ids << 40, "fixed": ids, "dense": None})
            for rows in (pulled["keyed"], pulled["fixed"], pulled["dense"][None]):
                assert (rows == rows[:, :1]).all()
            ones = np.ones((len(ids), DIM), "f4")
            gradients = {"keyed": ones, "fixed": ones, "dense": np.ones(50_001, "f4")}
            worker.push(gradients, ids={"keyed": ids << 40, "fixed": ids})
            worker.step()

    tables = {"keyed": shmps.Sparse(DIM), "fixed": shmps.Sparse(DIM, 200_000), "dense": shmps.Dense(50_001)}
    result = shmps.launch(train, tables, workers=5, servers=2, mode=mode, servers_only=servers_only)
    pushed = [ids_of(rank, step) for rank in range(5) for step in range(60 + 5 * rank)]
    counts = np.bincount(np.concatenate(pushed), minlength=200_000)
    assert (result.snapshot["dense"] == len(pushed)).all()
    assert (counts == result.snapshot["fixed"].T).all()
    assert_array_equal(result.snapshot["keyed"].ids, np.flatnonzero(counts) << 40)
    assert (counts[counts > 0] == result.snapshot["keyed"].weights.T).all()
    if servers_only:
        assert result.served.pulls == len(pushed) <= result.served.pushes


def test_sync_bits_depend_on_the_seed_and_not_on_the_servers():
    def train(worker):
        for step in range(30 + worker.rank):
            ids = dict.fromkeys(["keyed", "capped", "fixed"], worker.rng.zipf(1.2, 300) % 5000)
            pulled = worker.pull([*ids, "dense"], ids)
            time.sleep(np.random.default_rng().random() / 1000)
            worker.push({name: np.sin(9 * w + worker.rank) for name, w in pulled.items()}, ids=ids)
            if step % 10 == 9:
                worker.shrink("capped", idle=3)
            worker.step(worker.rng.random())

    def bits(**settings):
        result = shmps.launch(train, tables, workers=3, **settings)
        assert not settings.get("servers_only") or min(result.served) > 90
        return [np.asarray(part).tobytes() for table in result.snapshot.values() for part in parts(table)]

    def parts(table):
        return table if isinstance(table, tuple) else [table]

    init = shmps.Gaussian()
    tables = {
        "dense": shmps.Dense(70_001, init=init, optimizer=shmps.Adam(0.01, clip_norm=1)),
        "fixed": shmps.Sparse(DIM, 5000, init=init, optimizer=shmps.Adam(0.01, clip_norm=1)),
        "keyed": shmps.Sparse(DIM, init=init, optimizer=shmps.FTRL(0.1), admit=2),
        "capped": shmps.Sparse(DIM, init=init, optimizer=shmps.Adagrad(0.1), max_bytes=150_000),
    }
    first = bits(servers=1)
    assert first == bits(servers=3) == bits(servers=1, servers_only=True) == bits(servers=3, servers_only=True)
    assert all(ours != theirs for ours, theirs in zip(first, bits(seed=1), strict=True))


@pytest.mark.parametrize("staleness", [0, 3])
def test_no_worker_runs_further_ahead_than_the_staleness_even_after_a_barrier(staleness):
    def train(worker):
        leads = []
        for step in range(400):
            if step % 10 == 0:
                worker.barrier()
            leads.append(step - worker.pull("clocks").min())
            if worker.rng.random() < 0.1:
                time.sleep(0.001)
            worker.push("clocks", np.eye(worker.count)[worker.rank])
            worker.step()
        return max(leads)

    result = shmps.launch(train, {"clocks": shmps.Dense(4)}, workers=4, mode="bounded", staleness=staleness)
    assert max(result.returns) == result.staleness.most == staleness
    assert 0 <= result.staleness.mean <= staleness


def test_async_workers_do_not_wait_and_their_lead_is_reported():
    def train(worker):
        while worker.rank and worker.pull("done") == 0:
            time.sleep(0.001)
        for _ in range(50):
            worker.step()
        worker.push("done", 1)

    result = shmps.launch(train, {"done": shmps.Dense(())}, workers=2, mode="async")
    assert (result.staleness.most, result.steps) == (50, 100)
