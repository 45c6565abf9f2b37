"""What every built-in model promises."""

import io
import time

import numpy as np
import pytest

import shmps
from shmps.config import train
from shmps.errors import InputError
from shmps.models import loop, training
from shmps.models.divergence import DivergenceError
from shmps.models.prediction import Predictor

NETWORKS = ["fm", "deepfm", "mlp"]
MODELS = ["lr", *NETWORKS]


def pairs(rows, seed):
    """Columns, and a score that depends on the two together and on neither alone."""
    user, item = np.random.default_rng(seed).integers(8, size=(2, rows))
    return {"user": [f"u{each}" for each in user], "item": [f"i{each}" for each in item]}, (user + item) % 2 * 2 - 1


@pytest.fixture
def write_pairs(write_csv):
    def write(name, rows, seed):
        columns, score = pairs(rows, seed)
        return write_csv(name, columns | {"label": (np.random.default_rng(9).logistic(size=rows) < 3 * score) * 1})

    return write


@pytest.mark.parametrize("model", NETWORKS)
def test_finds_a_planted_interaction(model, write_pairs):
    result = train(train=write_pairs("train.csv", 4000, 1), model=model, workers=1)
    assert (
        Predictor(result.snapshot).evaluate(write_pairs("test.csv", 4000, 2))["log_loss"] < 0.22
    )  # truth 0.19, lr 0.69


@pytest.mark.parametrize("model", MODELS)
def test_predicts_the_planted_class(model, write_csv):
    columns, score = pairs(2000, 1)
    classes = np.array(["ant", "bee", "cat, large"])[[int(user[1]) % 3 for user in columns["user"]]]
    if model != "lr":
        classes[score > 0] = "dog"
    path = write_csv("train.csv", columns | {"label": [f'"{each}"' for each in classes]})
    predictor, lines = (
        Predictor(train(train=path, model=model, workers=2, mode="async", epochs=20, batch_size=100).snapshot),
        io.BytesIO(),
    )
    predictor.write(path, lines)
    assert lines.getvalue().decode().splitlines() == classes.tolist()
    np.testing.assert_allclose(predictor.predict(path).sum(axis=1), 1)


@pytest.mark.parametrize(("model", "unit"), [("lr", 1e-4), ("deepfm", 1e4)])
def test_rows_count_by_their_weight_in_any_unit(model, unit, write_csv):
    label = np.arange(2000) % 2
    path = write_csv("train.csv", {"colour": ["red"] * 2000, "counts": unit * (1 + 3 * label), "label": label})
    predictor = Predictor(train(train=path, model=model, weight="counts", workers=2).snapshot)
    assert predictor.predict(path)[0] == pytest.approx(0.8, abs=0.02)
    assert predictor.evaluate(path)["accuracy"] == pytest.approx(0.8)


def test_a_network_that_gains_nothing_leaves_exactly_the_linear_model(clicks, write_csv):
    path = write_csv("train.csv", clicks(1000, seed=1)[0])
    linear, deep = (Predictor(train(train=path, model=name, workers=2).snapshot) for name in ("lr", "deepfm"))
    assert linear.predict(path).tobytes() == deep.predict(path).tobytes()


def fit_until_step(last, run):
    def fit(worker, model, *rest):
        learn = model.learn

        def learn_or_fail(*arguments):
            if worker.steps >= last:
                while not any(run.glob("checkpoints/checkpoint-????????")):  # it is written in the background
                    time.sleep(0.01)
                raise OSError("interrupted")
            return learn(*arguments)

        model.learn = learn_or_fail
        return loop.fit(worker, model, *rest)

    return fit


@pytest.mark.parametrize("model", MODELS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(model, write_pairs, tmp_path, monkeypatch):
    path = write_pairs("train.csv", 1000, 1)
    settings = {"train": path, "model": model, "workers": 2, "seed": 3, "batch_size": 100}
    whole = train(**settings, servers=2)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="interrupted"):
        patch.setattr(training, "fit", fit_until_step(whole.steps * 3 // 4, tmp_path / "run"))
        train(**settings, out=tmp_path / "run", checkpoint_every=whole.steps // 2)
    assert 0 < shmps.load(tmp_path / "run").step < whole.steps
    train(**settings, out=tmp_path / "run", resume=True)
    assert Predictor(tmp_path / "run").predict(path).tobytes() == Predictor(whole.snapshot).predict(path).tobytes()


@pytest.mark.parametrize("model", ["lr", "deepfm"])
def test_divergence_stops_with_advice_and_keeps_the_last_good_model(model, write_pairs, tmp_path):
    path, run = write_pairs("train.csv", 2000, 1), tmp_path / "run"
    train(train=path, model=model, workers=2, epochs=1, out=run)
    before = Predictor(run).predict(path)
    with pytest.raises(DivergenceError, match="--learning-rate"):
        train(train=path, workers=2, learning_rate=1e5, start_from=run, out=tmp_path / "next")
    assert Predictor(run).predict(path).tobytes() == before.tobytes()


def test_a_network_that_diverges_leaves_the_linear_part(clicks, write_csv, tmp_path):
    path = write_csv("train.csv", clicks(2000, seed=1)[0])
    with pytest.raises(DivergenceError):
        train(train=path, model="fm", workers=2, learning_rate=5, out=tmp_path / "run")
    assert Predictor(tmp_path / "run").evaluate(path)["auc"] > 0.8


def write_day(write_csv, day):
    """Ten ids of the day's own, and one of every day."""
    users = [f"u{day}-{row % 10}" if row % 3 else "regular" for row in range(300)]
    return write_csv(f"day-{day}.csv", {"user": users, "label": np.arange(300) % 2})


@pytest.mark.parametrize("settings", [{"model": "fm"}, {"mode": "async", "epochs": 2}], ids=str)
def test_ids_are_dropped_after_so_many_runs_without_them(settings, write_csv, tmp_path):
    sizes = []
    for day in range(4):
        earlier = {"start_from": tmp_path / str(day - 1)} if day else {}
        train(train=write_day(write_csv, day), workers=2, max_idle=2, out=tmp_path / str(day), **earlier, **settings)
        sizes.append(shmps.load(tmp_path / str(day)).size("weights").rows)
    assert sizes == [12, 22, 22, 22]  # with the bias


def test_admission_and_the_cap_bound_the_tables(write_csv):
    users = [f"u{row}" if row % 2 else "regular" for row in range(4000)]
    settings = {"train": write_csv("train.csv", {"user": users, "label": np.arange(4000) % 2}), "model": "fm"}
    admitted = train(**settings, workers=2, epochs=1, admit=2).snapshot
    assert (admitted.size("weights").rows, admitted.size("embeddings").rows) == (2, 1)
    capped = train(**settings, workers=2, epochs=1, max_size=0.05).snapshot
    assert 250 < capped.size("embeddings").rows < 450
    assert abs(capped.size("weights").rows - capped.size("embeddings").rows) < 40


def test_a_shape_must_suit_the_model_and_the_earlier_run(write_pairs, tmp_path):
    path = write_pairs("train.csv", 200, 1)
    with pytest.raises(InputError, match="factors is for the models fm and deepfm, not lr"):
        train(train=path, factors=8)
    with pytest.raises(InputError, match="hidden must be widths"):
        train(train=path, model="mlp", hidden="64,none")
    train(train=path, model="fm", epochs=1, workers=1, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"factors is 8, but .* was trained with 16"):
        train(train=path, factors=8, start_from=tmp_path / "run")
