"""Logistic and linear regression: a row's score is a bias plus the sum of its features' weights times their values.

Scores, slopes and gradients are three passes over a batch. Fused row by row they take twice as long, because each
part then waits for the one before it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import shmps
from shmps.data.batch import Batch
from shmps.data.schema import Schema
from shmps.kernels import F32, U32, Kernel, kernel
from shmps.models.objective import Objective, scores_to_slopes
from shmps.models.plan import Plan

if TYPE_CHECKING:
    from shmps.models.model import Lookup

WEIGHTS = "weights"
BIAS_ID = np.array([0xB1A5_B1A5_B1A5_B1A5], np.uint64)  # a row like any other, so a step is one request


@kernel
def linear_scores(weights: F32, offsets: U32, index: U32, values: F32, scores: F32) -> None:
    """The bias is the last weight."""
    for row in range(len(scores)):
        total = weights[len(weights) - 1]
        if len(values):
            for feature in range(offsets[row], offsets[row + 1]):
                total += weights[index[feature]] * values[feature]
        else:
            for feature in range(offsets[row], offsets[row + 1]):
                total += weights[index[feature]]
        scores[row] = total


@kernel
def linear_gradient(slopes: F32, offsets: U32, index: U32, values: F32, gradient: F32) -> None:
    """Add each row's part to `gradient`, which is laid out like the weights."""
    total = 0.0
    for row in range(len(slopes)):
        slope = slopes[row]
        total += slope
        if len(values):
            for feature in range(offsets[row], offsets[row + 1]):
                gradient[index[feature]] += slope * values[feature]
        else:
            for feature in range(offsets[row], offsets[row + 1]):
                gradient[index[feature]] += slope
    gradient[len(gradient) - 1] += total


def score_rows(weights: NDArray[np.float32], batch: Batch) -> NDArray[np.float32]:
    scores = np.empty(batch.rows, np.float32)
    linear_scores(weights.ravel(), batch.offsets, batch.index, batch.values, scores)
    return scores


class LinearModel:
    kernels: ClassVar[Sequence[Kernel[Any, Any]]] = (linear_scores, scores_to_slopes, linear_gradient)

    def __init__(self, schema: Schema, plan: Plan) -> None:
        self.objective = Objective.of(schema.label)
        self.plan = plan

    @staticmethod
    def likely_tables() -> "dict[str, shmps.Dense | shmps.Sparse]":
        return {WEIGHTS: shmps.Sparse(1, optimizer=shmps.Adagrad())}

    def tables(self) -> "dict[str, shmps.Dense | shmps.Sparse]":
        return {WEIGHTS: shmps.Sparse(1, init=0.0, optimizer=self.plan.make_optimizer(), reduce="sum")}

    def set_pace(self, worker: "shmps.Worker", pace: float) -> None:
        # FTRL derives each weight from the rate, so a new rate would rescale all that it has learned.
        if self.plan.optimizer != "ftrl":
            worker.set_lr(WEIGHTS, self.plan.learning_rate * pace)

    def learn(self, worker: "shmps.Worker", batch: Batch) -> float:
        ids = np.concatenate((batch.ids, BIAS_ID))
        slopes = score_rows(worker.pull(WEIGHTS, ids), batch)
        loss = self.objective.differentiate(slopes, batch.labels)
        gradient = np.zeros((len(ids), 1), np.float32)
        linear_gradient(slopes, batch.offsets, batch.index, batch.values, gradient.ravel())
        worker.push(WEIGHTS, gradient, ids)
        return loss

    def score(self, lookup: "Lookup", batch: Batch) -> NDArray[np.float32]:
        return score_rows(lookup(WEIGHTS, np.concatenate((batch.ids, BIAS_ID))), batch)
