import numpy as np
import pytest
from sklearn import metrics as reference

from shmps.models.metrics import BinaryMetrics, MulticlassMetrics, RegressionMetrics


def report(metrics, *columns):
    for part in np.array_split(np.arange(len(columns[0])), 7):
        metrics.add(*(column[part] for column in columns))
    return metrics.report()


def test_weighted_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    exact, weights = rng.uniform(0.01, 0.99, 5000), rng.exponential(size=5000)
    labels, probabilities = (rng.random(5000) < exact) * 1.0, exact.round(2)
    found = report(BinaryMetrics(), probabilities, labels, weights)
    assert found["auc"] == pytest.approx(reference.roc_auc_score(labels, probabilities, sample_weight=weights))
    assert found["log_loss"] == pytest.approx(reference.log_loss(labels, probabilities, sample_weight=weights))
    labels, probabilities = rng.integers(4, size=5000), rng.dirichlet(np.ones(4), 5000)
    assert report(MulticlassMetrics(), probabilities, labels * 1.0, weights) == pytest.approx(
        {
            "rows": 5000,
            "log_loss": reference.log_loss(labels, probabilities, sample_weight=weights),
            "accuracy": reference.accuracy_score(labels, probabilities.argmax(1), sample_weight=weights),
        }
    )


@pytest.mark.parametrize("digits", [1, 3, 15])
def test_binary_metrics_equal_scikit_learns_with_ties_and_certainties(digits):
    rng = np.random.default_rng(digits)
    exact = rng.random(300_000)
    labels, probabilities = (rng.random(len(exact)) < exact).astype(float), exact.round(digits)
    assert report(BinaryMetrics(), probabilities, labels) == pytest.approx(
        {
            "rows": 300_000,
            "auc": reference.roc_auc_score(labels, probabilities),
            "log_loss": reference.log_loss(labels, probabilities),
            "accuracy": reference.accuracy_score(labels, probabilities > 0.5),
            "rmse": reference.root_mean_squared_error(labels, probabilities),
        },
        rel=1e-11,
    )


def test_one_class_has_no_auc():
    assert report(BinaryMetrics(), np.full(10, 0.7), np.ones(10))["auc"] is None


def test_regression_metrics_equal_scikit_learns():
    labels, values = np.random.default_rng(0).normal(1e9, 3, (2, 1000))
    assert report(RegressionMetrics(unit=3), values, labels) == pytest.approx(
        {
            "rows": 1000,
            "rmse": reference.root_mean_squared_error(labels, values),
            "mae": reference.mean_absolute_error(labels, values),
        },
        rel=1e-11,
    )
