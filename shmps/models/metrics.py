"""How good predictions are, gathered batch by batch. The definitions are scikit-learn's."""

import math

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
Report = dict[str, float | None]

EPSILON = float(np.finfo(np.float64).eps)
CHUNK_ROWS = 1 << 20


class BinaryMetrics:
    """An exact AUC needs every prediction, so this keeps eight bytes for each row."""

    def __init__(self) -> None:
        self.positives: list[Numbers] = []
        self.negatives: list[Numbers] = []
        self.rows = self.correct = 0
        self.log_loss = self.squared_error = 0.0

    def add(self, probabilities: Numbers, labels: Numbers) -> None:
        positive = labels == 1
        self.positives.append(probabilities.compress(positive))
        self.negatives.append(probabilities.compress(~positive))
        self.rows += len(labels)
        self.correct += int(np.count_nonzero((probabilities > 0.5) == positive))
        for likelihoods in (self.positives[-1], 1 - self.negatives[-1]):
            self.log_loss -= float(np.log(likelihoods.clip(EPSILON, 1 - EPSILON)).sum())
        self.squared_error += float(np.square(probabilities - labels).sum())

    def report(self) -> Report:
        return {
            "rows": self.rows,
            "auc": area_under_curve(np.concatenate(self.positives), np.concatenate(self.negatives)),
            "log_loss": self.log_loss / self.rows,
            "accuracy": self.correct / self.rows,
            "rmse": math.sqrt(self.squared_error / self.rows),
        }


class RegressionMetrics:
    """Errors are added up in multiples of `unit`, so that their squares stay in range whatever the label's scale."""

    def __init__(self, unit: float) -> None:
        self.unit = unit
        self.rows = 0
        self.squared_error = self.absolute_error = 0.0

    def add(self, values: Numbers, labels: Numbers) -> None:
        errors = (values - labels) / self.unit
        self.rows += len(labels)
        self.squared_error += float(np.square(errors).sum())
        self.absolute_error += float(np.abs(errors).sum())

    def report(self) -> Report:
        return {
            "rows": self.rows,
            "rmse": math.sqrt(self.squared_error / self.rows) * self.unit,
            "mae": self.absolute_error / self.rows * self.unit,
        }


def area_under_curve(positives: Numbers, negatives: Numbers) -> float | None:
    """The share of pairs that are in the right order, with a tie as half. None without pairs. Sorts its arguments."""
    if not len(positives) or not len(negatives):
        return None
    positives.sort()
    negatives.sort()
    halves = 0
    for start in range(0, len(positives), CHUNK_ROWS):
        chunk = positives[start : start + CHUNK_ROWS]
        halves += int(negatives.searchsorted(chunk, "left").sum() + negatives.searchsorted(chunk, "right").sum())
    return halves / (2 * len(positives) * len(negatives))
