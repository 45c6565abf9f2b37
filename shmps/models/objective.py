"""What a model's score means: how it is judged against a label, and how it becomes a prediction.

A score of zero predicts the average label. For a binary label a score is added to the log odds of that average; for a
regression it counts standard deviations from it. So models learn the same way whatever the label's balance or unit.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.schema import Label
from shmps.kernels import F32, F64, kernel


class Objective(NamedTuple):
    binary: bool
    centre: float
    scale: float

    @staticmethod
    def of(label: Label) -> "Objective":
        if label.task == "binary":
            return Objective(True, math.log(label.mean / (1 - label.mean)), 1.0)
        return Objective(False, label.mean, label.scale)

    def predict(self, scores: NDArray[np.float32]) -> NDArray[np.float64]:
        """The positive class's probability, or the value."""
        values = scores.astype(np.float64) * self.scale + self.centre
        return 1 / (1 + np.exp(-values.clip(-700, 700))) if self.binary else values

    def differentiate(self, scores: NDArray[np.float32], labels: NDArray[np.float64]) -> float:
        """Give the sum of the rows' losses, and replace each score with its loss's slope."""
        return scores_to_slopes(scores, labels, self.binary, self.centre, self.scale)

    def describe(self, mean_loss: float) -> str:
        return f"log loss {mean_loss:.5f}" if self.binary else f"RMSE {math.sqrt(mean_loss) * self.scale:.5g}"


@kernel
def scores_to_slopes(scores: F32, labels: F64, binary: int, centre: float, scale: float) -> float:
    """The loss is the log loss or the squared error. The slope is that of the log loss or of half the squared error."""
    total = 0.0
    for row in range(len(scores)):
        if binary:
            log_odds = scores[row] + centre
            tail = math.exp(-abs(log_odds))
            total += math.log(1.0 + tail) + max(log_odds, 0.0) - labels[row] * log_odds
            scores[row] = (1.0 if log_odds > 0 else tail) / (1.0 + tail) - labels[row]
        else:
            error = scores[row] - (labels[row] - centre) / scale
            total += error * error
            scores[row] = error
    return total
