import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shmps

DIM = 19


@pytest.mark.parametrize(
    ("declare", "named"),
    [
        (lambda: shmps.Dense(3, optimizer="adamw"), "adamw.*Adagrad"),
        (lambda: shmps.Sparse(3, optimizer=shmps.Adam), "unknown optimizer"),
        (lambda: shmps.Dense(3, init="xavier"), "xavier.*uniform_random"),
        (lambda: shmps.Dense(3, init="gaussian_random&0&1"), "unknown initializer"),
        (lambda: shmps.Dense(3, init="fill_constant&nan"), "not finite"),
        (lambda: shmps.Dense(3, init=np.zeros(4)), r"\(3,\).*\(4,\)"),
        (lambda: shmps.Dense(3, init=1e39), "not finite"),
        (lambda: shmps.Dense(3, reduce="max"), "reduce"),
        (lambda: shmps.Dense(-1), "axis"),
        (lambda: shmps.Dense(2.5), "axis"),
        (lambda: shmps.Sparse(0), "dim"),
        (lambda: shmps.Sparse(4, 0), "rows"),
        (lambda: shmps.Sparse(4, 10, admit=2), "keyed"),
        (lambda: shmps.Sparse(4, max_bytes=8), "max_bytes"),
        (lambda: shmps.SGD(-1), "lr"),
        (lambda: shmps.SGD(math.nan), "lr"),
        (lambda: shmps.SGD("0.1"), "lr"),
        (lambda: shmps.SGD(None), "lr"),
        (lambda: shmps.SGD(0.1, weight_decay=lambda t: 0.1), "weight_decay"),
        (lambda: shmps.Momentum(0.1, 1), "momentum"),
        (lambda: shmps.Momentum(0.1, nesterov="false"), "nesterov"),
        (lambda: shmps.Adam(0.1, 0.9), "betas"),
        (lambda: shmps.Adam(initial_state={"n": 1}), "m, v"),
        (lambda: shmps.Adagrad(initial_state=-1), "initial n"),
        (lambda: shmps.FTRL(lr_power=0.5), "lr_power"),
        (lambda: shmps.Cosine(0.1, 0), "steps"),
        (lambda: shmps.Uniform(1, -1), "negative"),
        (lambda: shmps.launch(print, {}, mode="geo"), "sync, async, bounded"),
        (lambda: shmps.launch(print, {}, workers=0), "workers"),
        (lambda: shmps.launch(print, {}, wrokers=2), "wrokers"),
        (lambda: shmps.launch(print, {"w": np.zeros(3)}), "'w'"),
        (lambda: shmps.launch(print, [shmps.Dense(3)]), "dict"),
        (lambda: shmps.launch("train", {}), "callable"),
        (lambda: shmps.launch(print, {}, args=np.zeros(3)), "tuple"),
        (lambda: shmps.launch(print, {}, args=((row for row in [1]),)), "cannot be sent"),
    ],
)
def test_a_bad_declaration_is_refused_by_name(declare, named):
    with pytest.raises(shmps.InputError, match=named):
        declare()


def first_weights(tables, **settings):
    def read(worker):
        order = worker.rng.permutation(3000)
        return worker.pull("keyed", order)[np.argsort(order)]

    result = shmps.launch(read, tables, **settings)
    for seen in result.returns:
        assert_array_equal(seen, result.snapshot["keyed"].weights)
    return {**result.snapshot, "keyed": result.returns[0]}


def test_initializers_have_their_distributions_and_depend_only_on_seed_name_id_and_column():
    from scipy import stats

    tables = {
        "keyed": shmps.Sparse(DIM, init="gaussian_random&0&1&2"),
        "uniform": shmps.Dense((3000, DIM), init="uniform_random&0&-1&3"),
        "twin": shmps.Dense((3000, DIM), init=shmps.Uniform(-1, 3)),
        "cut": shmps.Sparse(DIM, 3000, init="truncated_gaussian_random&7&1&0.5"),
        "constant": shmps.Dense(5, init="fill_constant&2.5"),
        "array": shmps.Sparse(DIM, 4, init=np.arange(DIM), optimizer=shmps.Adam()),
    }
    first = first_weights(tables, workers=1)
    laws = {"keyed": stats.norm(1, 2), "uniform": stats.uniform(-1, 4), "cut": stats.truncnorm(-2, 2, 1, 0.5)}
    for name, law in laws.items():
        assert stats.kstest(first[name].ravel(), law.cdf).pvalue > 0.001
        assert law.support()[0] <= first[name].min() <= first[name].max() <= law.support()[1]
        assert abs(np.corrcoef(first[name].T) - np.eye(DIM)).max() < 0.08
    assert abs(np.corrcoef(first["uniform"].ravel(), first["twin"].ravel())[0, 1]) < 0.02
    assert (first["constant"] == 2.5).all()
    assert (first["array"] == np.arange(DIM)).all()

    swapped = tables | {"uniform": shmps.Sparse(DIM, 3000, init=shmps.Uniform(-1, 3))}
    for name, weights in first_weights(swapped, workers=3, mode="async").items():
        assert_array_equal(weights, first[name])
    reseeded = first_weights(tables, workers=1, seed=5)
    assert [np.array_equal(reseeded[name], first[name]) for name in laws] == [False, False, True]
