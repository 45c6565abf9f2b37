import numpy as np
import pytest

import shmps

DIM = 19
pytestmark = pytest.mark.parametrize("mode", ["sync", "async"])


def test_lookup_creates_nothing_and_admission_counts_pushes(mode):
    def train(worker):
        assert not worker.lookup("plain", [1, 2]).any()
        assert (worker.pull("plain", [2]) == 5).all()
        seen = []
        for _ in range(4):
            worker.pull("shy", [7, 8])
            worker.push("shy", np.ones((2, DIM)), [7, 7])
            worker.step()
            seen.append((float(worker.pull("shy", [7])[0, 0]), worker.size("shy").rows))
        for _ in range(3):
            worker.push("shy", np.zeros((1, DIM)), [9])
        before_the_step = float(worker.pull("shy", [9])[0, 0])
        worker.push("shy", np.ones((1, DIM)), [10])
        worker.step()
        return seen, before_the_step

    tables = {"plain": shmps.Sparse(DIM, init=5), "shy": shmps.Sparse(DIM, init=5, admit=3)}
    result = shmps.launch(train, tables, workers=1, mode=mode)
    assert result.returns[0] == ([(0, 0), (0, 0), (7, 1), (9, 1)], 0 if mode == "sync" else 5)
    assert result.snapshot.lookup("plain", [1, 2])[:, 0].tolist() == [0, 5]
    assert result.snapshot["plain"].ids.tolist() == [2]
    assert result.snapshot["shy"].ids.tolist() == [7, 9]


def test_shrink_drops_idle_rows_and_new_ids_reuse_them_afresh(mode):
    def train(worker):
        sizes = []
        for step in range(60):
            ids = np.r_[-1, np.arange(5000) + 5000 * (step % 10)]
            worker.push("e", np.ones((len(ids), DIM), "f4"), ids)
            worker.step()
            worker.shrink("e", idle=3)
            worker.barrier()
            sizes.append(worker.size("e"))
        return sizes

    table = shmps.Sparse(DIM, init=1, optimizer=shmps.Momentum(1, 0.5, lazy=True))
    result = shmps.launch(train, {"e": table}, workers=1, mode=mode)
    sizes, (ids, weights) = result.returns[0], result.snapshot["e"]
    assert [size.rows for size in sizes] == [5001, 10_001, *[15_001] * 58]
    assert sizes[-1].bytes < 1.1 * sizes[5].bytes
    assert ids.tolist() == [*range(35_000, 50_000), 2**64 - 1]
    assert not weights[:-1].any()
    assert weights[-1] == pytest.approx(1 - 118)


def test_a_push_that_others_overtook_does_not_make_busy_rows_idle(mode):
    def train(worker):
        gradient, ids = np.ones((2000, 1), "f4"), np.arange(2000)
        for _ in range(1000):
            worker.push("e", gradient, ids)
            if worker.rank == 0:
                worker.shrink("e", idle=worker.count + 1)  # each worker has at most one push under way
            worker.step()

    snapshot = shmps.launch(train, {"e": shmps.Sparse(1)}, workers=6, mode=mode).snapshot
    assert (snapshot.lookup("e", range(2000)) == 6000).all()


def test_shrinking_and_setting_lose_no_push_of_other_workers(mode):
    def train(worker):
        for step in range(100):
            worker.push("e", np.ones((300, DIM), "f4"), np.r_[:100, 1000 + worker.rng.integers(0, 2**40, 200)])
            if worker.rank == 0:
                worker.shrink("e", idle=10**4 if step % 2 else 50)
            if worker.rank == 1:
                worker.set("e", np.full((1, DIM), step), [-1])
            worker.step()
            if step == 90:
                worker.barrier()  # or an async worker could do all its shrinking before the others begin

    snapshot = shmps.launch(train, {"e": shmps.Sparse(DIM)}, workers=3, mode=mode).snapshot
    assert (snapshot.lookup("e", range(100)) == 300).all()
    assert snapshot.size("e").rows < 40_000


def test_a_capped_table_ignores_new_ids_until_shrink_makes_room(mode):
    cap = 2_000_000

    def train(worker):
        for step in range(20):
            ids = np.r_[0, 1 + np.arange(1000) + 1000 * (2 * step + worker.rank)]
            worker.push("e", np.ones((len(ids), DIM)), ids)
            worker.step()
        worker.barrier()
        full, newcomer, veteran = worker.size("e"), worker.pull("e", [-1]), worker.pull("e", [0])
        worker.barrier()
        worker.shrink("e", idle=1)
        worker.barrier()
        worker.push("e", np.ones((1, DIM)), [-1])
        return full, newcomer.max(), veteran.min()

    result = shmps.launch(train, {"e": shmps.Sparse(DIM, init=1, max_bytes=cap)}, workers=2, mode=mode)
    full, newcomer, veteran = result.returns[0]
    assert cap / 2 < full.rows * 4 * DIM < full.bytes <= 1.15 * cap
    assert (newcomer, veteran) == (0, 41)
    assert (result.snapshot.lookup("e", [-1]) == 3).all()
