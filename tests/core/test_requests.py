import re

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shmps

DIM = 19
EVERY_PATH = pytest.mark.parametrize(
    "settings",
    [{}, {"mode": "async"}, {"servers_only": True}, {"mode": "bounded", "servers_only": True}],
    ids=["sync", "async", "sync-servers", "bounded-servers"],
)
BOTH_MODES = pytest.mark.parametrize("mode", ["sync", "async"])


@EVERY_PATH
def test_a_bad_request_is_refused_whole_and_an_empty_one_changes_nothing(settings):
    def train(worker):
        w, row, messages = np.ones((4, 5), "f4"), np.ones((1, DIM), "f4"), []

        def refused(named, call, *arguments, **keywords):
            try:
                call(*arguments, **keywords)
                messages.append((named, "it was accepted"))
            except shmps.InputError as error:
                messages.append((named, str(error)))

        def push_with(named, ids=(), **bad):
            good = {"fixed": [1], "keyed": [77]}
            refused(named, worker.push, {"w": w, "v": w, "fixed": row, "keyed": row} | bad, ids=good | dict(ids))

        for _ in range(2):  # the second time, sync mode has pushes pending
            for value in (np.nan, np.inf, -np.inf, 5e19, -5e19, 1e300):
                for name, shape in (("v", (4, 5)), ("fixed", (1, DIM)), ("keyed", (1, DIM))):
                    for place in (0, -1):
                        bad = np.ones(shape, "f8" if value == 1e300 else "f4")
                        bad.flat[place] = value
                        push_with(f"'{name}'.*NaN", **{name: bad})
            push_with(r"'v'.*\(4, 5\), not \(5, 4\)", v=w.T)
            push_with(r"'v'.*\(4, 5\), not \(\)", v=1.0)
            push_with("'v'.*real numbers", v=w * 1j)
            push_with("'v'.*real numbers", v=None)
            push_with("'v'.*no ids", {"v": [0]})
            push_with("'keyed'.*shape", keyed=np.ones((2, DIM)))
            push_with("'keyed'.*shape", {"keyed": []})
            push_with("'keyed'.*needs ids", {"keyed": None})
            push_with("'keyed'.*NaN", {"keyed": [77, 77]}, keyed=np.full((2, DIM), 1.5e19))
            for ids in ([1.0], ["a"], [True], [2**64], [None]):
                push_with("'keyed'.*integers", {"keyed": ids})
            for stray in (6, -1, 2**40):
                push_with(f"'fixed'.*id {stray} is outside", {"fixed": [stray]})
                refused(f"'fixed'.*id {stray} is outside", worker.pull, {"keyed": [78], "fixed": [stray]})
                refused(f"'fixed'.*id {stray} is outside", worker.set, "fixed", row, [stray])
            push_with("unknown table 'u'.*'keyed'", u=w)
            refused("'w'.*out must", worker.pull, ["keyed", "w"], {"keyed": [78]}, {"w": np.empty(3, "f4")})
            refused("'keyed'.*out must", worker.pull, "keyed", [78], np.empty((1, DIM), int))
            refused("twice", worker.pull, ["w", "w"])
            refused("'keyed'.*pool", worker.pull, "keyed", [78], pool="max")
            refused("'keyed'.*offsets", worker.pull, "keyed", [78], offsets=[0, 2], pool="sum")
            refused("'w'.*NaN", worker.set, "w", w * np.nan)
            refused("'keyed'.*needs ids", worker.set, "keyed", row)
            refused("'fixed'.*keyed", worker.shrink, "fixed", 1)
            refused("'keyed'.*idle", worker.shrink, "keyed", -1)
            refused("'keyed'.*dense", worker.gradient, "keyed")
            refused("weight", worker.step, np.ones(2))
            refused("loss", worker.log, loss=np.ones(2))
            refused("size", worker.batches, 10, 0)
            refused("unknown table", worker.size, ["w"])
            refused("name", worker.pull, [["w"]])
            refused("gather", worker.gather, (row for row in [1]))
            for bad in (np.nan, "1", np.ones(2)):
                refused("score", worker.checkpoint, bad)
            for bad in (-1, np.nan, None, "1", np.ones(2)):
                refused("weight", worker.step, bad)
                refused("'w'.*learning rate", worker.set_lr, "w", bad)
            worker.push({})
            worker.push("fixed", [], [])
            worker.push("adam", np.empty((0, DIM)), np.empty(0, int))
            assert worker.pull("keyed", []).shape == (0, DIM)
            assert worker.pull([]) == {}
            worker.push({"w": w, "v": w, "fixed": row, "keyed": row}, ids={"fixed": [0], "keyed": [0]})
        worker.step()
        return messages

    tables = {
        "w": shmps.Dense((4, 5)),
        "v": shmps.Dense((4, 5)),
        "fixed": shmps.Sparse(DIM, 6),
        "keyed": shmps.Sparse(DIM),
        "adam": shmps.Sparse(DIM, 6, optimizer=shmps.Adam(initial_state=1)),
    }
    with shmps.start(train, tables, workers=2, **settings) as job:
        result = job.wait(60)
    for named, message in result.returns[1]:
        assert re.match(f"worker 1\\b.*{named}", message), (named, message)
    snapshot = result.snapshot
    assert (snapshot["w"] == 4).all() and (snapshot["v"] == 4).all() and not snapshot["adam"].any()
    assert (snapshot["fixed"].T == [4, 0, 0, 0, 0, 0]).all()
    assert snapshot["keyed"].ids.tolist() == [0] and (snapshot["keyed"].weights == 4).all()


@EVERY_PATH
def test_any_sequence_of_requests_equals_a_plain_array(settings):
    """Whole numbers keep it exact. The same ids often recur, as the worker reuses what it made from them."""
    sync = "mode" not in settings

    def train(worker):
        rng, names = worker.rng, ["fixed", "keyed"]
        visible, pending, created = np.zeros((3000, DIM)), np.zeros((3000, DIM)), set()
        ids = np.arange(3)
        for _ in range(1500):
            if rng.random() < 0.4:
                ids = rng.integers(0, rng.choice([10, 3000]), rng.choice([0, 1, 3, 3, 40]))
            elif rng.random() < 0.2 and len(ids):
                ids[rng.integers(len(ids))] = rng.integers(3000)
            action = rng.choice(["pull", "lookup", "push", "refuse", "step"])
            gradient = rng.integers(-3, 4, (len(ids), DIM)).astype("f4")
            if action == "step":
                worker.step()
                visible, pending = visible + pending, 0 * pending
                assert worker.size("keyed").rows == len(created)
            elif action == "push":
                worker.push(dict.fromkeys(names, gradient), ids=ids)
                np.add.at(pending if sync else visible, ids, gradient)
                gradient[:] = np.nan
            elif action == "refuse":
                try:
                    worker.push({"keyed": gradient, "fixed": gradient * np.nan}, ids=ids)
                except shmps.InputError:
                    continue
                assert not len(ids)
            else:
                for rows in getattr(worker, action)(names, ids).values():
                    assert np.array_equal(rows, visible[ids])
            created.update(ids.tolist() if action in ("pull", "push") else [])
        return visible + pending

    result = shmps.launch(train, {"fixed": shmps.Sparse(DIM, 3000), "keyed": shmps.Sparse(DIM)}, workers=1, **settings)
    for name in result.snapshot:
        assert_array_equal(result.snapshot.lookup(name, np.arange(3000)), result.returns[0])


@EVERY_PATH
def test_arrays_of_any_layout_fused_requests_and_the_no_copy_path(settings):
    shapes = {f"t{n}": (n % 7, n % 5 + 1) for n in range(200)} | {"large": (4_200_003,), "scalar": ()}

    def train(worker, frozen_ids):
        values = {name: worker.rng.integers(1, 9, shape).astype("f4") for name, shape in shapes.items()}
        outs = {name: np.empty(shape, "f4") for name, shape in reversed(shapes.items())}
        worker.push(values)
        worker.step()
        pulled = worker.pull(list(shapes), out=outs)
        assert all(pulled[name] is outs[name] and np.array_equal(outs[name], values[name]) for name in shapes)
        assert list(worker.pull(["t1"], out=np.empty((1, 2), "f4"))) == ["t1"]

        base, weights = np.arange(12).reshape(3, 4), worker.weights("w")
        wide = np.repeat(base.astype("f4"), 2, axis=1)
        layouts = [base, base.tolist(), base.astype("f8"), base.astype("f2"), base.astype(">f4"), wide[:, ::2]]
        for gradient in [*layouts, np.asfortranarray(base, "f4")]:
            worker.push("w", gradient)
        worker.step()
        for out in (None, np.empty((3, 4)), np.empty((4, 3), "f4").T):
            worker.pull("w")[:] = -1
            assert np.array_equal(worker.pull("w", out=out), 7 * base)
        for step in range(1, 4):
            worker.gradient("w")[:] = base
            worker.push("w", worker.gradient("w"))
            worker.step()
            assert np.array_equal(weights, (7 + step) * base)
        assert not weights.flags.writeable

        edges = [0, 2**63 - 1, 2**63, 2**64 - 1]
        worker.push("keyed", np.outer([1, 2, 3, 4], np.ones(DIM)), edges)
        worker.step()
        for ids in (
            np.array(edges, "u8"),
            np.array(edges, ">u8"),
            np.array(edges, object),
            [0, 2**63 - 1, -(2**63), -1],
        ):
            assert worker.pull("keyed", ids)[:, 0].tolist() == [1, 2, 3, 4]
        assert worker.pull("keyed", np.array([[-1, 0], [0, 0]], "i1").T)[..., 0].tolist() == [[4, 1], [1, 1]]
        assert worker.pull("keyed", -1, out=np.empty(DIM)).tolist() == [4] * DIM
        assert (worker.pull("keyed", frozen_ids) == 1).all()
        assert (worker.pull("keyed", [0, 0], out=np.empty((2, DIM), "f4").view(np.matrix)) == 1).all()
        return edges

    tables = {name: shmps.Dense(shape) for name, shape in shapes.items()}
    tables |= {"w": shmps.Dense((3, 4)), "keyed": shmps.Sparse(DIM)}
    result = shmps.launch(train, tables, args=(np.zeros(10_000, int),), workers=1, **settings)
    assert result.snapshot["keyed"].ids.tolist() == result.returns[0]


@pytest.mark.parametrize("mode", ["sync", "async", "bounded"])
def test_weights_in_place_show_the_other_workers_pushes(mode):
    def train(worker):
        weights = worker.weights("w")
        for step in range(1, 30):
            worker.gradient("w")[:] = 1
            worker.push("w", worker.gradient("w"))
            worker.step()
            assert weights.min() == weights.max() >= (3 * step if mode != "async" else step)
        worker.barrier()
        return weights.min()

    assert shmps.launch(train, {"w": shmps.Dense(20_001)}, workers=3, mode=mode, staleness=0).returns == [87] * 3


@BOTH_MODES
def test_bags_are_pooled_and_their_gradients_spread(mode):
    rng = np.random.default_rng(0)
    init, ids, gradient = rng.standard_normal((30, DIM), "f4"), rng.integers(0, 30, 24), rng.standard_normal((6, DIM))
    ragged, even = np.array([0, 0, 1, 9, 9, 24, 24]), np.arange(0, 25, 4)
    cases = {
        f"{rows} {pool} {edges[1]}": (rows, pool, edges)
        for rows in (30, None)
        for pool in ("sum", "mean")
        for edges in (ragged, even)
    }

    def train(worker):
        for name in cases:
            worker.set(name, init, np.arange(30))
        worker.barrier()
        pulled = {}
        for name, (_, pool, edges) in cases.items():
            bags = {"ids": ids.reshape(6, 4)} if edges[1] else {"ids": ids, "offsets": edges}
            pulled[name] = worker.pull(name, pool=pool, **bags)
            assert np.array_equal(worker.lookup(name, pool=pool, **bags), pulled[name])
            assert worker.pull(name, [], offsets=[0, 0], pool=pool).tolist() == [[0] * DIM]
            worker.push(name, gradient, pool=pool, **bags)
        return pulled

    result = shmps.launch(
        train, {name: shmps.Sparse(DIM, case[0]) for name, case in cases.items()}, workers=1, mode=mode
    )
    for name, (_, pool, edges) in cases.items():
        holds = np.array([np.bincount(bag, minlength=30) for bag in np.split(ids, edges[1:-1])], float)
        holds /= np.maximum(holds.sum(1, keepdims=True), 1) if pool == "mean" else 1
        assert_allclose(result.returns[0][name], holds @ init, atol=1e-5)
        assert_allclose(result.snapshot.lookup(name, range(30)), init + holds.T @ gradient, atol=1e-5)


def test_rows_of_other_widths():
    widths = (1, 3, 16, 48, 1027)

    def train(worker):
        for width in widths:
            worker.push(str(width), np.outer([1, 2, 4], np.arange(1, width + 1)), [5, 6, 5])

    snapshot = shmps.launch(train, {str(width): shmps.Sparse(width, init=1) for width in widths}, workers=2).snapshot
    for width in widths:
        assert_array_equal(snapshot[str(width)].weights, 1 + np.outer([10, 4], np.arange(1, width + 1)))


def test_request_buffers_do_not_grow_with_the_length_of_the_run():
    def train(worker):
        ids, gradient, sizes = np.arange(1000), np.ones((1000, DIM), "f4"), []
        for _ in range(50):
            for _ in range(3):
                worker.push("e", gradient, ids)
            worker.step()
            sizes.append(worker._session.requests.size)
        return sizes

    result = shmps.launch(train, {"e": shmps.Sparse(DIM)}, workers=1)
    assert result.returns[0][-1] == result.returns[0][1]
    assert (result.snapshot["e"].weights == 150).all()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_memory_levels_off_under_ever_different_batch_sizes(mode):
    def train(worker):
        held, rng = [], np.random.default_rng(0)
        for _ in range(5):
            for _ in range(150):
                for _ in range(rng.integers(1, 4)):
                    ids = rng.integers(0, 5000, rng.integers(0, 10_000))
                    worker.push("e", worker.pull("e", ids), ids)
                worker.step()
            held.append((worker._session.requests.size, psutil.Process().memory_info().data))
        return held

    early, *_, late = shmps.launch(train, {"e": shmps.Sparse(DIM)}, workers=1, mode=mode).returns[0]
    assert np.subtract(late, early).max() < 5e6, (early, late)


@pytest.mark.parametrize("size", [800_003, 4_200_003], ids=["pushes", "pulls too"])
def test_copies_that_go_around_the_cache_are_whole_and_checked(size):
    def train(worker):
        gradient, out = np.empty(size + 1, "f4")[1:], np.empty(size + 3, "f4")[3:]  # neither begins a cache line
        for place in (0, size // 2, size - 1):
            gradient[:], gradient[place] = 1, np.nan
            with pytest.raises(shmps.InputError, match="'w'"):
                worker.push("w", gradient)
        for step in (1, 2):
            gradient[:] = np.arange(size) % 1001 * (worker.rank + 1)
            worker.push("w", gradient)
            worker.step()
            assert_array_equal(worker.pull("w", out=out), np.arange(size) % 1001 * 3 * step)

    shmps.launch(train, {"w": shmps.Dense(size, init=0.0, optimizer=shmps.Sum())}, workers=2)
