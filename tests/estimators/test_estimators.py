import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import dump_svmlight_file
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import shmps
from shmps.models.prediction import Predictor

QUICK = {"workers": 1, "epochs": 4}


@pytest.fixture(scope="module")
def orders():
    random = np.random.default_rng(0)
    shops, prices = random.integers(0, 12, 2000), random.normal(50, 15, 2000).round(2)
    chances = 1 / (1 + np.exp(-(shops % 3 - 1) * 2 - (prices - 50) / 10))
    frame = pd.DataFrame({"shop": [f'shop, "{n}"' for n in shops], "price": prices, "size": shops % 2})
    frame.loc[::50, "price"] = np.nan
    return frame, pd.Series(np.where(random.random(2000) < chances, "bought", "left"), name="outcome"), chances


@pytest.fixture(scope="module")
def fitted(orders):
    return shmps.Classifier(**QUICK).fit(*orders[:2])


def test_a_classifier_comes_close_to_the_true_chances(orders, fitted):
    frame, outcomes, chances = orders
    assert fitted.classes_.tolist() == ["bought", "left"]
    assert log_loss(outcomes, fitted.predict_proba(frame)) < 1.08 * log_loss(outcomes == "bought", chances)
    assert fitted.score(frame, outcomes) > 0.78


def test_every_form_of_the_rows_gives_the_same_predictions(orders, fitted, tmp_path):
    frame, expected = orders[0], fitted.predict_proba(orders[0])
    retyped = frame.astype({"shop": "category", "size": float, "price": object})[["size", "price", "shop"]]
    for other in (
        retyped.assign(extra=[{"a": 1}] * 2000),
        pl.from_pandas(frame),
        frame.to_numpy(),
        frame.to_numpy().tolist(),
    ):
        np.testing.assert_array_equal(fitted.predict_proba(other), expected)
    fitted.save(tmp_path / "run")
    frame.to_csv(tmp_path / "rows.csv", index=False)
    predictor = Predictor(tmp_path / "run")
    positive = fitted.classes_.tolist().index(predictor.schema.label.classes[1])
    np.testing.assert_array_equal(predictor.predict(tmp_path / "rows.csv"), expected[:, positive])
    assert fitted.predict_proba(frame[:0]).shape == (0, 2)


def test_predictions_use_no_files_and_suit_threads(orders, fitted, monkeypatch):
    frame, expected = orders[0], fitted.predict_proba(orders[0])
    monkeypatch.setattr(tempfile, "mkdtemp", None)
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda start: fitted.predict_proba(frame[start : start + 20]), range(0, 2000, 20)))
    np.testing.assert_array_equal(np.vstack(parts), expected)
    np.testing.assert_array_equal(fitted.predict_proba(pd.concat([frame] * 60))[-2000:], expected)


def test_pickling_and_saving_keep_the_model(orders, fitted, tmp_path):
    fitted.save(tmp_path / "run")
    with pytest.raises(shmps.RunFolderError, match="already holds a run"):
        fitted.save(tmp_path / "run")
    fitted.save(tmp_path / "run", overwrite=True)
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 1
    for copy in (pickle.loads(pickle.dumps(fitted)), shmps.Classifier.load(tmp_path / "run")):
        assert copy.get_params() == fitted.get_params()
        np.testing.assert_array_equal(copy.predict(orders[0]), fitted.predict(orders[0]))
    with pytest.raises(shmps.InputError, match="Classifier"):
        shmps.Regressor.load(tmp_path / "run")


def test_bad_input_is_named(orders, fitted):
    frame, outcomes, _ = orders
    for call, message in [
        (lambda: fitted.predict(frame.drop(columns="price")), "X has no column 'price'"),
        (lambda: fitted.predict(np.zeros((3, 2))), "2 columns"),
        (lambda: fitted.predict(np.zeros(3)), "rows and columns"),
        (lambda: clone(fitted).fit(frame, outcomes[:5]), "one label for each"),
        (lambda: clone(fitted).fit(frame, outcomes.mask(frame.index == 7)), "missing at position 7"),
        (lambda: clone(fitted).fit(frame, frame.index / 7), "Regressor"),
        (lambda: clone(fitted).fit(frame, outcomes, sample_weight=-frame["size"]), "sample_weight"),
        (lambda: shmps.Classifier(model="tree").fit(frame, outcomes), "choose from"),
        (lambda: fitted.partial_fit(frame[:1], ["stolen"]), "'stolen'"),
    ]:
        with pytest.raises(shmps.InputError, match=message):
            call()
    with pytest.raises(NotFittedError):
        clone(fitted).predict(frame)
    with pytest.raises(TypeError, match="did you mean 'epochs'"):
        shmps.Regressor(epoch=3)


def test_a_pipeline_with_sparse_features_is_cross_validated(orders):
    pipeline = make_pipeline(OneHotEncoder(), shmps.Classifier(**QUICK))
    assert cross_val_score(pipeline, orders[0][["shop"]], orders[1], cv=2, scoring="roc_auc").min() > 0.75


def test_partial_fit_learns_classes_that_come_later():
    colours = np.tile(np.array(["a", "A", "NA"]), 300)  # which a file could not tell apart
    features = np.tile(np.eye(3), (300, 1))
    model = shmps.Classifier(**QUICK).partial_fit(features[::3], colours[::3], classes=["a", "A", "NA"])
    assert model.score(features, colours) < 0.4
    later = colours != "a"
    assert model.partial_fit(features[later], colours[later]).score(features[later], colours[later]) == 1


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_weights_move_a_regression(form):
    features, amounts = np.tile([[1.0, 0], [1, 0], [0, 1], [0, 1]], (300, 1)), np.tile([10.0, 20, 40, 50], 300)
    model = shmps.Regressor(workers=1, epochs=12).fit(form(features), amounts, np.tile([9, 1, 1, 9], 300))
    np.testing.assert_allclose(model.predict(form(features[1:3])), [11, 49], atol=0.7)


def test_a_matrix_means_what_libsvm_text_means(tmp_path):
    random = np.random.default_rng(1)
    units = 10.0 ** random.integers(-9, 9, 30)
    matrix = sparse.random_array((3000, 30), density=0.2, rng=random, format="csr") @ sparse.diags_array(units)
    amounts = matrix @ (random.normal(size=30) / units)
    dump_svmlight_file(matrix, amounts, str(tmp_path / "rows"))
    shmps.train(train=tmp_path / "rows", out=tmp_path / "run", **QUICK)
    loaded, expected = shmps.Regressor.load(tmp_path / "run"), Predictor(tmp_path / "run").predict(tmp_path / "rows")
    for form in (matrix, matrix.tocsc(), matrix.toarray()):
        np.testing.assert_allclose(loaded.predict(form), expected, atol=1e-5)
    assert loaded.score(matrix, amounts) > 0.98
    assert shmps.Regressor(**QUICK).fit(matrix, amounts).score(matrix, amounts) > 0.98


def test_weights_may_come_only_with_later_rows():
    features, amounts = np.tile(np.eye(2), (300, 1)), np.tile([0.0, 10], 300)
    model = shmps.Regressor(**QUICK).fit(features, amounts)
    model.partial_fit(features, amounts[::-1], sample_weight=np.tile([1, 0], 300))
    assert model.predict(np.eye(2)).min() > 7


def test_dates_lists_and_intervals_mean_the_same_in_one_row():
    days = pd.date_range("2024-01-01", periods=400)
    frame = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "tags": [["a", "b"], []] * 200, "at": days})
    frame["band"] = pd.cut(np.arange(400), 3)
    model = shmps.Classifier(**QUICK).fit(frame, days.day_of_week > 4)
    assert model.score(frame, days.day_of_week > 4) > 0.95
    np.testing.assert_array_equal(model.predict_proba(frame[4:5]), model.predict_proba(frame)[4:5])
