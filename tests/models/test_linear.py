import numpy as np
import pytest
from sklearn.metrics import log_loss

from shmps.models.linear import linear_gradient, linear_scores
from shmps.models.objective import Objective


@pytest.mark.parametrize("with_values", [False, True])
@pytest.mark.parametrize("objective", [Objective(True, -1.3, 1.0), Objective(False, 250.0, 40.0)])
def test_kernels_match_a_dense_product_and_finite_differences(objective, with_values):
    rng = np.random.default_rng(0)
    rows, distinct = 150, 12
    lengths = rng.integers(0, 20, rows)  # with empty rows, and ids that repeat in a row
    offsets = np.r_[0, lengths.cumsum()].astype(np.uint32)
    index = rng.integers(distinct, size=offsets[-1]).astype(np.uint32)
    values = rng.normal(size=len(index) * with_values).astype(np.float32)
    labels = rng.integers(2, size=rows).astype(float) if objective.binary else rng.normal(250, 40, rows)
    weights = rng.normal(0, 0.5, distinct + 1).astype(np.float32)
    matrix = np.c_[np.zeros((rows, distinct)), np.ones(rows)]
    np.add.at(matrix, (np.arange(rows).repeat(lengths), index), values if with_values else 1)

    scores, gradient = np.empty(rows, np.float32), np.zeros_like(weights)
    linear_scores(weights, offsets, index, values, scores)
    slopes = scores.copy()
    loss = objective.differentiate(slopes, labels)
    linear_gradient(slopes, offsets, index, values, gradient)

    def loss_at(point):
        predictions = objective.predict(matrix @ point)
        if objective.binary:
            return log_loss(labels, predictions, normalize=False)
        return (((predictions - labels) / objective.scale) ** 2).sum()

    differences = np.array([loss_at(weights + step) - loss_at(weights - step) for step in 1e-5 * np.eye(distinct + 1)])
    np.testing.assert_allclose(scores, matrix @ weights, atol=1e-5)
    assert loss == pytest.approx(loss_at(weights), rel=1e-5)
    np.testing.assert_allclose(gradient, differences / 2e-5 / (1 if objective.binary else 2), rtol=1e-4, atol=1e-4)


def test_a_confident_mistake_has_a_finite_loss_and_a_slope_of_one():
    scores = np.array([5000, -3000], np.float32)
    loss = Objective(True, 0.0, 1.0).differentiate(scores, np.array([0.0, 1.0]))
    assert (loss, scores.tolist()) == (8000, [1, -1])
