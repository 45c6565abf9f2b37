import numpy as np
import pytest
from sklearn import metrics as reference

from shmps.models.metrics import BinaryMetrics, RegressionMetrics


def report(metrics, predictions, labels):
    for part in np.array_split(np.arange(len(labels)), 7):
        metrics.add(predictions[part], labels[part])
    return metrics.report()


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
