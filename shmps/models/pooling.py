"""The product of a batch, as a sparse matrix, with a vector for each of its ids; and that product's gradient."""

from typing import Any

import numpy as np

from shmps.data.batch import Batch
from shmps.kernels import F32, U32, F32x2, Kernel, address, helper, kernel
from shmps.kernels.vectors import fused, load, store, zeros
from shmps.models.scratch import Floats, Scratch

WIDTH = 16  # of a vector: what `specialize` replaces
LEAST_DENSE_WIDTH = 32
LEAST_DENSITY = 0.2  # from here on BLAS is faster, zeros and all


@helper
def value_of(values: F32, feature: int) -> np.float32:
    return values[np.uint64(feature)] if len(values) else np.float32(1)


@helper
def place_of(index: U32, feature: int) -> int:
    """Of a feature's vector, in bytes."""
    return 4 * WIDTH * np.int64(index[np.uint64(feature)])  # type: ignore[return-value]


@kernel
def sum_vectors(vectors: F32x2, offsets: U32, index: U32, values: F32, sums: F32x2, first: int) -> None:
    """Fills WIDTH columns of `sums`, from `first` on."""
    for row in range(len(sums)):
        total = zeros(WIDTH)
        for feature in range(offsets[row], offsets[row + 1]):
            total = fused(value_of(values, feature), load(address(vectors) + place_of(index, feature), total), total)
        store(address(sums) + 4 * (sums.shape[1] * row + first), total)


@kernel
def spread_slopes(slopes: F32x2, first: int, offsets: U32, index: U32, values: F32, gradient: F32x2) -> None:
    for row in range(len(slopes)):
        slope = load(address(slopes) + 4 * (slopes.shape[1] * row + first), zeros(WIDTH))
        for feature in range(offsets[row], offsets[row + 1]):
            target = address(gradient) + place_of(index, feature)
            store(target, fused(value_of(values, feature), slope, load(target, slope)))


@kernel
def fill_matrix(offsets: U32, index: U32, values: F32, matrix: F32x2) -> None:
    for row in range(len(matrix)):
        for feature in range(offsets[row], offsets[row + 1]):
            matrix[row, index[feature]] += value_of(values, feature)


class Pooling:
    def __init__(self, width: int) -> None:
        self.width = width
        self._sum, self._spread = sum_vectors.specialize(WIDTH=width), spread_slopes.specialize(WIDTH=width)
        self.kernels: list[Kernel[Any, Any]] = [self._sum, self._spread, *[fill_matrix] * (width >= LEAST_DENSE_WIDTH)]

    def forward(self, vectors: Floats, batch: Batch, scratch: Scratch, sums: Floats) -> None:
        if self._is_dense(batch):
            matrix = scratch.zeros("batch", batch.rows, len(batch.ids))
            fill_matrix(batch.offsets, batch.index, batch.values, matrix)
            np.matmul(matrix, vectors, out=sums)
        else:
            self._sum(vectors, batch.offsets, batch.index, batch.values, sums, 0)

    def backward(self, slopes: Floats, batch: Batch, scratch: Scratch, gradient: Floats) -> None:
        """Fills `gradient`."""
        if self._is_dense(batch):
            np.matmul(scratch.array("batch", batch.rows, len(batch.ids)).T, slopes, out=gradient)
        else:
            gradient.fill(0)
            self._spread(slopes, 0, batch.offsets, batch.index, batch.values, gradient)

    def _is_dense(self, batch: Batch) -> bool:
        return self.width >= LEAST_DENSE_WIDTH and len(batch.index) > LEAST_DENSITY * batch.rows * len(batch.ids)
