import runpy
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from shmps.config import read_toml, train
from shmps.data import DataSettings, Feed, open_dataset
from shmps.errors import InputError
from shmps.models.linear import BIAS_ID
from shmps.models.prediction import Predictor

ROOT = Path(__file__).parents[2]


def predictions(test_file, **settings):
    return Predictor(train(**settings).snapshot).predict(test_file)


@pytest.mark.parametrize(
    "settings",
    [
        {"workers": 1},
        {"workers": 5},
        {"workers": 2, "mode": "async"},
        {"workers": 2, "optimizer": "ftrl"},
        {"workers": 2, "optimizer": "adam"},
        {"workers": 2, "epochs": 1},
    ],
    ids=str,
)
def test_finds_the_planted_probabilities(settings, clicks, write_csv):
    test, truth = clicks(5000, seed=2)
    found = predictions(
        write_csv("test.csv", test), train=write_csv("train.csv", clicks(20_000, seed=1)[0]), **settings
    )
    assert log_loss(test["label"], found) < 1.025 * log_loss(test["label"], truth)


@pytest.mark.parametrize("key", ["label", "shop"])
def test_a_sorted_file_trains_as_well_in_one_pass(key, clicks, write_csv):
    (columns, _), (test, truth) = clicks(20_000, seed=1), clicks(5000, seed=2)
    path = write_csv("train.csv", columns, order=np.argsort(columns[key], kind="stable"))
    found = predictions(write_csv("test.csv", test), train=path, workers=2, epochs=1)
    assert log_loss(test["label"], found) < 1.025 * log_loss(test["label"], truth)


def test_labels_without_signal_are_not_learned_by_heart(write_csv):
    rng = np.random.default_rng(0)

    def noise(name):
        columns = {f"c{number}": [f"v{value}" for value in rng.integers(300, size=1000)] for number in range(20)}
        return write_csv(name, {**columns, "label": rng.integers(2, size=1000)})

    report = Predictor(train(train=noise("train.csv"), workers=2).snapshot).evaluate(noise("test.csv"))
    assert report["log_loss"] < 1.05 * np.log(2)


@pytest.mark.parametrize(("offset", "unit"), [(0, 1e-30), (1.7e9, 5), (-3e25, 1e24)])
def test_regression_is_accurate_at_any_scale(offset, unit, planted, write_csv):
    def write(name, seed):
        columns, score, rng = planted(4000, seed)
        return write_csv(name, {**columns, "label": offset + unit * rng.normal(score, 0.3)})

    report = Predictor(train(train=write("train.csv", 1), workers=2).snapshot).evaluate(write("test.csv", 2))
    assert 0.29 < report["rmse"] / unit < 0.325  # the label's own deviation is 1.8


def test_sync_training_equals_a_serial_reference(clicks, write_csv):
    path, workers, rate = write_csv("train.csv", clicks(1000, seed=1)[0]), 3, 0.1
    result = train(train=path, workers=workers, epochs=2, batch_size=60, learning_rate=rate, seed=7)
    damping, weights, squares = result.snapshot.about["plan"]["damping"], {}, {}

    def add_gradient(batch, log_odds, gradient):
        for row, label in enumerate(batch.labels):
            span = slice(*batch.offsets[row : row + 2])
            features = [*zip(batch.ids[batch.index[span]].tolist(), batch.values[span].tolist(), strict=True)]
            features.append((int(BIAS_ID[0]), 1))
            error = 1 / (1 + np.exp(-log_odds - sum(weights.get(key, 0) * value for key, value in features))) - label
            for key, value in features:
                gradient[key] = gradient.get(key, 0) + error * value

    with open_dataset(path, DataSettings()) as data:
        share = data.schema.label.mean
        feeds = [Feed(data, rank=rank, count=workers, batch_size=20, seed=7) for rank in range(workers)]
        for epoch, pace in enumerate([4 / 3, 2 / 3]):
            streams = [feed.batches(epoch) for feed in feeds]
            while batches := [item[0] for stream in streams if (item := next(stream, None))]:
                gradient = {}
                for batch in batches:
                    add_gradient(batch, np.log(share / (1 - share)), gradient)
                for key, slope in gradient.items():
                    squares[key] = squares.get(key, damping) + slope**2
                    weights[key] = weights.get(key, 0) - rate * pace * slope / np.sqrt(squares[key])

    found = result.snapshot.lookup("weights", np.array(list(weights), np.uint64)).ravel()
    np.testing.assert_allclose(found, list(weights.values()), atol=1e-5)


def test_the_same_seed_gives_the_same_bits_for_any_number_of_servers(clicks, write_csv):
    path = write_csv("train.csv", clicks(2000, seed=1)[0])
    first = predictions(path, train=path, workers=3, servers=1, seed=1)
    assert first.tobytes() == predictions(path, train=path, workers=3, servers=2, seed=1).tobytes()
    assert first.tobytes() != predictions(path, train=path, workers=3, servers=1, seed=2).tobytes()


def test_the_best_epoch_on_the_validation_file_is_kept(clicks, write_csv, tmp_path):
    path, valid = write_csv("train.csv", clicks(300, seed=1)[0]), write_csv("valid.csv", clicks(2000, seed=2)[0])
    losses = train(train=path, valid=valid, workers=2, epochs=40, learning_rate=2, out=tmp_path / "run").returns[0]
    assert min(losses) < losses[-1] - 1e-4
    assert Predictor(tmp_path / "run").evaluate(valid)["log_loss"] == pytest.approx(min(losses), rel=1e-6)


def test_a_refit_forgets_the_search(clicks, write_csv):
    columns, _ = clicks(2000, seed=1)
    result = train(train=write_csv("train.csv", columns), workers=2)
    epochs = [values for values in result.metrics if "refit" in values]
    first_of_refit = next(epoch for epoch in epochs if epoch["refit"])
    assert epochs[0]["rows"] < first_of_refit["rows"] == 2000
    assert first_of_refit["loss"] == pytest.approx(epochs[0]["loss"], rel=0.07)


def test_a_few_rows_on_more_workers_than_rows(write_csv):
    path = write_csv("train.csv", {"colour": ["red", "blue", "red"], "label": [1, 0, 1]})
    red, blue, _ = predictions(path, train=path, workers=4)
    assert red > blue


def test_training_goes_on_from_an_earlier_run(clicks, write_csv, tmp_path):
    test, _ = clicks(3000, seed=3)
    test_file, today = write_csv("test.csv", test), write_csv("today.csv", clicks(100, seed=2)[0])
    train(train=write_csv("yesterday.csv", clicks(5000, seed=1)[0]), workers=2, out=tmp_path / "old")
    old = roc_auc_score(test["label"], Predictor(tmp_path / "old").predict(test_file))
    new = predictions(test_file, train=today, workers=2, epochs=1, start_from=tmp_path / "old")
    assert roc_auc_score(test["label"], new) == pytest.approx(old, abs=0.005)
    with pytest.raises(InputError, match="label is 'noise'"):
        train(train=today, label="noise", start_from=tmp_path / "old")


def test_flights_meets_the_floor_with_the_shipped_settings(tmp_path):
    runpy.run_path(str(ROOT / "examples/flights.py"))["write_flights"](tmp_path)
    settings = read_toml(str(ROOT / "configs/flights.toml")) | {
        "train": tmp_path / "train.csv",
        "out": tmp_path / "run",
    }
    train(**settings, workers=2)
    report = Predictor(tmp_path / "run").evaluate(tmp_path / "test.csv")
    # scikit-learn's logistic regression with a tuned penalty has 0.7023 and 0.5032.
    assert report["rows"] == 65_469
    assert report["auc"] > 0.7023 - 0.005
    assert report["log_loss"] < 0.5032 * 1.05
