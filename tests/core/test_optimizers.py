import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shmps
from tests.core.reference import Reference

ROWS, DIM, STEPS = 70, 19, 40
KEYS = np.random.default_rng(0).integers(-(2**63), 2**63, ROWS)
RULES = [
    ("Sum", {}),
    ("SGD", {"lr": 0.1}),
    ("Momentum", {"lr": 0.02}),
    ("Momentum", {"lr": 0.02, "momentum": 0.7, "nesterov": True}),
    ("Momentum", {"lr": 0.02, "lazy": True, "initial_state": 0.5}),
    ("Adam", {"lr": 0.02}),
    ("Adam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.01, "nesterov": True}),
    ("Adam", {"lr": 0.02, "initial_state": {"m": -0.5, "v": 2.0}}),
    ("LazyAdam", {"lr": 0.02}),
    ("Adagrad", {"lr": 0.1}),
    ("Adagrad", {"lr": 0.1, "initial_state": 0.3, "eps": 0.01}),
    ("Adagrad", {"lr": 0.1, "rowwise": True}),
    ("FTRL", {"lr": 0.1}),
    ("FTRL", {"lr": 0.1, "l1": 0.7, "l2": 0.4, "initial_state": 1.0}),
    ("FTRL", {"lr": 0.1, "lr_power": -0.3}),
    ("FTRL", {"lr": 0.1, "lr_power": 0}),
]
EXTRAS = [
    {},
    {"weight_decay": 0.05},
    {"weight_decay": 0.05, "decoupled": True},
    {"clip_value": 0.4},
    {"clip_norm": 9.0, "weight_decay": 0.01},
    {"lr": lambda t: 0.1 / t},
]
CASES = [(name, base | extra) for name, base in RULES for extra in EXTRAS if base or "lr" not in extra]
KINDS = ("dense", "fixed", "keyed")


def tables_for(cases, init, rows=ROWS, dim=DIM):
    tables = {}
    for number, (name, options) in enumerate(cases):
        common = {"init": init, "optimizer": getattr(shmps, name)(**options)}
        tables[f"dense {number}"] = shmps.Dense((rows, dim), **common)
        tables[f"fixed {number}"] = shmps.Sparse(dim, rows, **common)
        tables[f"keyed {number}"] = shmps.Sparse(dim, **common)
    return tables


def random_pushes(workers):
    """By step and rank: rows with repeats, their gradients, and the step's weight."""
    rng = np.random.default_rng(1)
    return [
        [
            (rng.integers(0, ROWS - 5, 12), rng.standard_normal((12, DIM), "f4"), rng.integers(1, 9))
            for _ in range(workers)
        ]
        for _ in range(STEPS)
    ]


def replay(tables, pushes, keys=KEYS, **settings):
    """Each table's first and last weights."""

    def train(worker, names):
        def ids_of(rows):
            return {name: keys[rows] if "keyed" in name else rows for name in names if "dense" not in name}

        first = worker.pull(names, ids_of(np.arange(len(keys))))
        worker.step(0)
        for step in pushes:
            rows, gradient, weight = step[worker.rank]
            whole = np.zeros((len(keys), gradient.shape[1]), "f4")
            np.add.at(whole, rows, gradient)
            worker.push({name: whole if "dense" in name else gradient for name in names}, ids=ids_of(rows))
            worker.step(weight)
        return first, worker.pull(names, ids_of(np.arange(len(keys))))

    return shmps.launch(train, tables, args=(list(tables),), workers=len(pushes[0]), **settings).returns[0]


def combined(step, averages):
    gradient, touched = np.zeros((ROWS, DIM)), np.zeros(ROWS, bool)
    total = sum(weight for *_, weight in step)
    for rows, values, weight in step:
        np.add.at(gradient, rows, values.astype("f8") * (weight / total if averages else 1))
        touched[rows] = True
    return gradient, touched


@pytest.mark.parametrize(("mode", "workers"), [("sync", 3), ("async", 1)])
def test_every_optimizer_and_option_follows_the_reference(mode, workers):
    pushes = random_pushes(workers)
    first, last = replay(tables_for(CASES, shmps.Gaussian()), pushes, mode=mode)
    steps = {averages: [combined(step, averages) for step in pushes] for averages in (False, True)}
    for number, (name, options) in enumerate(CASES):
        for table in (f"{kind} {number}" for kind in KINDS):
            reference = Reference(name, first[table], **options)
            for gradient, touched in steps[name != "Sum"]:
                reference.update(gradient, None if "dense" in table else touched)
            assert_allclose(last[table], reference.w, rtol=2e-4, atol=2e-4, err_msg=f"{table}: {name} {options}")
            if name == "LazyAdam" and "dense" not in table:
                assert_array_equal(last[table][-5:], first[table][-5:])


TORCH_CASES = [
    ("SGD", {"lr": 0.1, "weight_decay": 0.05}, "SGD", {"lr": 0.1, "weight_decay": 0.05}),
    ("Momentum", {"lr": 0.02}, "SGD", {"lr": 0.02, "momentum": 0.9}),
    ("Momentum", {"lr": 0.02, "nesterov": True}, "SGD", {"lr": 0.02, "momentum": 0.9, "nesterov": True}),
    ("Adam", {}, "Adam", {}),
    ("Adam", {"lr": 0.02, "weight_decay": 0.05}, "Adam", {"lr": 0.02, "weight_decay": 0.05}),
    ("Adam", {"lr": 0.02, "weight_decay": 0.5, "decoupled": True}, "AdamW", {"lr": 0.02, "weight_decay": 0.5}),
    ("Adagrad", {}, "Adagrad", {}),
    ("Adagrad", {"lr": 0.1, "initial_state": 0.3}, "Adagrad", {"lr": 0.1, "initial_accumulator_value": 0.3}),
    ("SGD", {"lr": 0.1, "clip_norm": 3.0}, "SGD", {"lr": 0.1}),
]
# From torch 2.13 in float64, for TORCH_CASES: the last of the weights after `waves`.
TORCH_NUMBERS = [
    0.73090172,
    0.80687569,
    0.80365444,
    0.99895226,
    0.92894598,
    0.65580253,
    0.99224872,
    0.91330147,
    0.92314238,
]


def waves():
    return [np.sin(0.37 * step + np.arange(2 * DIM)).reshape(2, DIM).astype("f4") for step in range(STEPS)]


def after_waves():
    pushes = [[(np.arange(2), gradient, 1)] for gradient in waves()]
    return replay(tables_for([case[:2] for case in TORCH_CASES], 1.0, rows=2), pushes, KEYS[:2])[1]


def torch_after_waves(torch, ours, name, options):
    weights = torch.ones(2, DIM, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(torch.optim, name)([weights], **options)
    for gradient in waves():
        weights.grad = torch.from_numpy(gradient).double()
        torch.nn.utils.clip_grad_norm_(weights, ours.get("clip_norm", math.inf))
        optimizer.step()
    return weights.detach().numpy()


def test_shmps_and_the_reference_equal_torch():
    torch, last = pytest.importorskip("torch"), after_waves()
    for number, (name, options, *theirs) in enumerate(TORCH_CASES):
        expected = torch_after_waves(torch, options, *theirs)
        reference = Reference(name, np.ones((2, DIM)), **{"lr": 0.01 if name == "Adagrad" else 0.001} | options)
        for gradient in waves():
            reference.update(gradient.astype("f8"))
        assert_allclose(reference.w, expected, atol=1e-6)
        assert expected[-1, -1] == pytest.approx(TORCH_NUMBERS[number], abs=1e-7)
        for kind in KINDS:
            assert_allclose(last[f"{kind} {number}"], expected, atol=5e-6)


def test_numbers_recorded_from_torch():
    last = after_waves()
    for kind in KINDS:
        assert_allclose([last[f"{kind} {n}"][-1, -1] for n in range(len(TORCH_CASES))], TORCH_NUMBERS, atol=5e-6)


def test_mindspores_numbers():
    """From MindSpore's unit tests of its sparse Adam, lazy Adam and FTRL (Apache-2.0): one step, all from ones."""
    adam, ftrl = {"lr": 0.001, "initial_state": 1.0}, {"lr": 0.001, "initial_state": {"n": 1.0, "z": 1.0}}
    cases = [
        (shmps.Adam(**adam), [0, 1, 2], [0.999684, 0.999684, 0.999684]),
        (shmps.Adam(**adam), [0, 2], [0.999684, 0.999715, 0.999684]),
        (shmps.Adam(**adam), [2, 2, 1], [0.999715, 0.999684, 0.999653]),
        (shmps.LazyAdam(**adam), [0, 1, 2], [0.999684, 0.999684, 0.999684]),
        (shmps.LazyAdam(**adam), [0, 2], [0.999684, 1, 0.999684]),
        (shmps.LazyAdam(**adam), [2, 2, 1], [1, 0.999684, 0.999653]),
        (shmps.FTRL(**ftrl), [0, 1, 2], [0.291479, 0.291479, 0.291479]),
        (shmps.FTRL(**ftrl), [0, 2], [0.291479, 1, 0.291479]),
        (shmps.FTRL(**ftrl), [2, 2, 1], [1, 0.291479, 0.551445]),
    ]

    def train(worker):
        for number, (_, ids, _) in enumerate(cases):
            worker.push(str(number), np.ones((len(ids), DIM)), ids)
        worker.push("merged", np.arange(12).reshape(6, 2) @ np.eye(2, DIM), [0, 0, 1, 1, 0, 3])
        worker.step()

    tables = {str(number): shmps.Sparse(DIM, 3, init=1, optimizer=case[0]) for number, case in enumerate(cases)}
    snapshot = shmps.launch(train, tables | {"merged": shmps.Sparse(DIM, 6)}, workers=1).snapshot
    for number, (*_, expected) in enumerate(cases):
        assert_allclose(snapshot[str(number)].T, [expected] * DIM, rtol=0, atol=1e-6)
        assert (snapshot[str(number)][np.equal(expected, 1)] == 1).all()
    assert (snapshot["0"] == np.float32(0.9996838)).all()
    assert snapshot["merged"][:, :2].tolist() == [[10, 13], [10, 12], [0, 0], [10, 11], [0, 0], [0, 0]]


def test_schedules():
    assert [shmps.Linear(1, 4, end=0.2, warmup=2)(t) for t in range(1, 9)] == pytest.approx(
        [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]
    )
    assert [shmps.Cosine(2, 3)(t) for t in range(1, 6)] == pytest.approx([2, 1.5, 0.5, 0, 0])
    assert [shmps.Exponential(1, 2, 0.5)(t) for t in range(1, 6)] == [1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_set_leaves_the_state_and_set_lr_replaces_a_schedule(mode):
    def train(worker):
        ones, both = np.ones((2, DIM)), {"fixed 0": [0, 1], "keyed 0": [0, 1]}
        for step in range(3):
            for name in ("dense 0", *both):
                if step == 1:
                    worker.set(name, 10 * ones, both.get(name))
                if step == 2:
                    worker.set_lr(name, 0.25)
                worker.push(name, ones, both.get(name))
            worker.step()
        return worker.pull(["dense 0", *both], both)

    tables = tables_for([("Momentum", {"lr": shmps.Exponential(1, 1, 2), "momentum": 0.5})], 0, rows=2)
    for weights in shmps.launch(train, tables, workers=1, mode=mode).returns[0].values():
        assert (weights == 10 - 2 * 1.5 - 0.25 * 1.75).all()


def test_the_largest_gradients_leave_weights_finite():
    pushes = [[(np.arange(2), np.full((2, DIM), 1.8e19, "f4"), 1e6)] * 2] * 20
    cases = [*RULES, ("Adam", {"clip_norm": 1.0}), *(("FTRL", {"lr_power": power}) for power in (-1, -0.95))]
    for table, weights in replay(tables_for(cases, 1.0, rows=2), pushes, KEYS[:2])[1].items():
        assert np.isfinite(weights).all(), cases[int(table.split()[1])]


def test_a_schedule_that_goes_wrong_ends_the_job():
    tables = {"w": shmps.Dense((), optimizer=shmps.SGD(lambda t: math.nan))}
    with pytest.raises(shmps.InputError, match="learning rate"):
        shmps.launch(lambda worker: (worker.push("w", 1), worker.step()), tables, workers=2)
