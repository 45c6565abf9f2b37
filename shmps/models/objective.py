"""What a model's scores mean: how they are judged against a label, and how they become a prediction.

A score of zero predicts the average label. For classes a score is added to the log odds of that average; for a
regression it counts standard deviations from it. Rows' weights count in multiples of their mean. So models learn the
same way whatever the label's balance or unit.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.batch import Batch
from shmps.data.schema import Label
from shmps.kernels import F32, F64, F32x2, Kernel, kernel
from shmps.models.scratch import Floats


class Objective(NamedTuple):
    task: str
    centres: NDArray[np.float64]  # one for each output
    scale: float = 1.0
    mean_weight: float = 1.0

    @staticmethod
    def of(label: Label, mean_weight: float = 1.0) -> "Objective":
        if label.task == "regression":
            return Objective(label.task, np.array([label.mean]), label.scale, mean_weight)
        odds = [label.mean / (1 - label.mean)] if label.task == "binary" else label.shares
        return Objective(label.task, np.array([math.log(each) for each in odds]), 1.0, mean_weight)

    @property
    def outputs(self) -> int:
        return len(self.centres)

    @property
    def kernel(self) -> Kernel[Any, Any]:
        return class_scores_to_slopes if self.task == "multiclass" else scores_to_slopes

    def predict(self, scores: Floats) -> NDArray[np.float64]:
        """For each row the value, the positive class's probability, or a line with every class's."""
        values = scores.astype(np.float64) * self.scale + self.centres
        if self.task == "multiclass":
            odds: NDArray[np.float64] = np.exp(values - values.max(axis=1, keepdims=True))
            odds /= odds.sum(axis=1, keepdims=True)
            return odds
        return 1 / (1 + np.exp(-values.ravel().clip(-700, 700))) if self.task == "binary" else values.ravel()

    def differentiate(self, scores: Floats, labels: NDArray[np.float64], weights: Floats) -> float:
        """Give the weighted sum of the rows' losses, and replace each score with that sum's slope."""
        unit = 1 / self.mean_weight
        if self.task == "multiclass":
            return class_scores_to_slopes(scores, labels, weights, unit, self.centres)
        binary = self.task == "binary"
        return scores_to_slopes(scores.ravel(), labels, weights, unit, binary, float(self.centres[0]), self.scale)

    def weigh(self, batch: Batch) -> float:
        """What a sum of losses is divided by."""
        return float(batch.weights.sum(dtype=np.float64) if len(batch.weights) else batch.rows) / self.mean_weight

    def describe(self, mean_loss: float) -> str:
        if self.task == "regression":
            return f"RMSE {math.sqrt(mean_loss) * self.scale:.5g}"
        return f"log loss {mean_loss:.5f}"


@kernel
def scores_to_slopes(
    scores: F32, labels: F64, weights: F32, unit: float, binary: int, centre: float, scale: float
) -> float:
    """The loss is the log loss or the squared error. The slope is that of the log loss or of half the squared error."""
    total = 0.0
    for row in range(len(scores)):
        weight = weights[row] * unit if len(weights) else unit
        if binary:
            log_odds = scores[row] + centre
            tail = math.exp(-abs(log_odds))
            total += weight * (math.log(1.0 + tail) + max(log_odds, 0.0) - labels[row] * log_odds)
            scores[row] = weight * ((1.0 if log_odds > 0 else tail) / (1.0 + tail) - labels[row])
        else:
            error = scores[row] - (labels[row] - centre) / scale
            total += weight * error * error
            scores[row] = weight * error
    return total


@kernel
def class_scores_to_slopes(scores: F32x2, labels: F64, weights: F32, unit: float, centres: F64) -> float:
    """The log loss of the softmax."""
    total = 0.0
    for row in range(len(scores)):
        weight, label = weights[row] * unit if len(weights) else unit, int(labels[row])
        greatest, odds = -math.inf, 0.0
        for output in range(len(centres)):
            greatest = max(greatest, scores[row, output] + centres[output])
        own = scores[row, label] + centres[label] - greatest
        for output in range(len(centres)):
            # Bounded, since a denormal slope would slow every product that it enters.
            scores[row, output] = math.exp(max(scores[row, output] + centres[output] - greatest, -30.0))
            odds += scores[row, output]
        total += weight * (math.log(odds) - own)
        for output in range(len(centres)):
            scores[row, output] = weight * (scores[row, output] / odds - (output == label))
    return total
