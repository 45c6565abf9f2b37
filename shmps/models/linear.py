"""The linear part of every model: a bias plus the sum of a row's features' weights times their values.

Scores, slopes and gradients are three passes over a batch. Fused row by row they take twice as long, because each
part then waits for the one before it.
"""

from typing import Any

import numpy as np

from shmps.data.batch import Batch
from shmps.kernels import F32, U32, Kernel, kernel
from shmps.models.pooling import Pooling
from shmps.models.scratch import Floats, Scratch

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


class Linear:
    """`weights` has a line for each of the batch's ids and then the bias, and a column for each output."""

    def __init__(self, outputs: int) -> None:
        self._pooling = Pooling(outputs) if outputs > 1 else None
        self.kernels: list[Kernel[Any, Any]] = (
            self._pooling.kernels if self._pooling else [linear_scores, linear_gradient]
        )

    def forward(self, weights: Floats, batch: Batch, scratch: Scratch, scores: Floats) -> None:
        if self._pooling:
            self._pooling.forward(weights[:-1], batch, scratch, scores)
            scores += weights[-1]
        else:
            linear_scores(weights.ravel(), batch.offsets, batch.index, batch.values, scores.ravel())

    def backward(self, slopes: Floats, batch: Batch, scratch: Scratch, gradient: Floats) -> None:
        """Fills `gradient`."""
        if self._pooling:
            self._pooling.backward(slopes, batch, scratch, gradient[:-1])
            slopes.sum(axis=0, out=gradient[-1])
        else:
            gradient.fill(0)
            linear_gradient(slopes.ravel(), batch.offsets, batch.index, batch.values, gradient.ravel())
