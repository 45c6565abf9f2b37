import numpy as np
import pytest


@pytest.fixture
def write_csv(tmp_path):
    def write(name, columns, order=slice(None)):
        rows = zip(*(np.asarray(values)[order].tolist() for values in columns.values()), strict=True)
        path = tmp_path / name
        path.write_text("\n".join([",".join(columns), *(",".join(map(str, row)) for row in rows)]) + "\n")
        return path

    return write


@pytest.fixture
def planted():
    """Makes feature columns of every usual kind, and the score that is planted in them."""

    def make(rows, seed):
        answer, rng = np.random.default_rng(0), np.random.default_rng([seed, 1])
        shop, colour = rng.integers(30, size=rows), rng.integers(4, size=rows)
        amount, age = rng.lognormal(3, 1, rows).round(2), rng.uniform(18, 80, rows).round(1)
        score = answer.normal(size=30)[shop] + answer.normal(size=4)[colour] + np.log(amount) - 3 + (age - 50) / 20
        columns = {
            "shop": [f"shop-{number}" for number in shop],
            "colour": np.array(["red", "green", "blue", ""])[colour],
            "amount": amount,
            "age": age,
            "noise": rng.integers(5, size=rows),
        }
        return columns, score, rng

    return make


@pytest.fixture
def clicks(planted):
    """Makes columns with a binary label, and each row's true probability."""

    def make(rows, seed):
        columns, score, rng = planted(rows, seed)
        probability = 1 / (1 + np.exp(1 - score))
        return {**columns, "label": (rng.random(rows) < probability).astype(int)}, probability

    return make
