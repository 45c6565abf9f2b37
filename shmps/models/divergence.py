"""Notices that training has blown up."""

import math

import numpy as np

from shmps.data.batch import Batch
from shmps.errors import ShmpsError
from shmps.models.objective import Objective
from shmps.models.plan import Plan

FAR_WORSE = 20  # times the loss of predicting the average
MOST_STRIKES = 3  # batches in a row: one alone may hold an outlier


class DivergenceError(ShmpsError):
    """A built-in model's loss grew without bound."""


def divergence(plan: Plan, symptom: str) -> DivergenceError:
    return DivergenceError(
        f"training diverged ({symptom}): set --learning-rate well below {plan.learning_rate:.3g}, or scale down very "
        "large values; any earlier checkpoint is kept"
    )


class Watch:
    def __init__(self, objective: Objective, plan: Plan) -> None:
        self._objective, self._plan, self._strikes = objective, plan, 0

    def check(self, loss: float, batch: Batch) -> None:
        """Comes before the batch's push."""
        if not math.isfinite(loss):
            raise divergence(self._plan, "the loss is no longer finite")
        far_worse = loss > FAR_WORSE * batch.rows and loss > FAR_WORSE * self._loss_of_the_average(batch)
        self._strikes = self._strikes + 1 if far_worse else 0
        if self._strikes == MOST_STRIKES:
            raise divergence(self._plan, f"the loss is over {FAR_WORSE} times that of guessing")

    def _loss_of_the_average(self, batch: Batch) -> float:
        scores = np.zeros((batch.rows, self._objective.outputs), np.float32)
        return self._objective.differentiate(scores, batch.labels, batch.weights)
