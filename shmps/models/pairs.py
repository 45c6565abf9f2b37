"""The factorization machine's part: the products of the embeddings of every two features in a row.

With s the sum of a row's embeddings, each times its value, the pairs add up to (s² - the sum of their squares) / 2.
The same passes serve DeepFM's layers, whose input is that sum for each field.
"""

from typing import Any

import numpy as np

from shmps.data.batch import Batch
from shmps.kernels import F32, U16, U32, F32x2, Kernel, address, helper, kernel, prefetch
from shmps.kernels.vectors import fused, load, store, zeros
from shmps.models.pooling import place_of, value_of
from shmps.models.scratch import Floats, Scratch

FEATURES_AHEAD = 48

WIDTH = 16  # what `specialize` replaces


@helper
def _field_of(inputs: F32x2, row: int, fields: U16, feature: int) -> Any:
    """Its address. Fields past the last start over from the first."""
    place, size = 4 * WIDTH * np.int64(fields[np.uint64(feature)]), 4 * inputs.shape[1]
    return address(inputs) + size * row + (place if place < size else place % size)


@helper
def _coming(index: U32, feature: int) -> int:
    return place_of(index, min(feature + FEATURES_AHEAD, len(index) - 1))


@kernel
def multiply_pairs(
    vectors: F32x2, offsets: U32, index: U32, values: F32, fields: U16, sums: F32x2, pairs: F32x2, inputs: F32x2
) -> None:
    """Fills `sums` and `pairs`, which have a vector for each row, and `inputs`, which may have no columns."""
    for row in range(len(sums)):
        total, squares = zeros(WIDTH), zeros(WIDTH)
        for column in range(inputs.shape[1]):
            inputs[row, column] = 0
        for feature in range(offsets[row], offsets[row + 1]):
            prefetch(address(vectors) + _coming(index, feature))
            term = value_of(values, feature) * load(address(vectors) + place_of(index, feature), total)
            total, squares = total + term, fused(term, term, squares)
            if inputs.shape[1]:
                target = _field_of(inputs, row, fields, feature)
                store(target, load(target, term) + term)
        store(address(sums) + 4 * WIDTH * row, total)
        store(address(pairs) + 4 * WIDTH * row, (total * total - squares) * 0.5)


@kernel
def pairs_gradient(
    vectors: F32x2,
    offsets: U32,
    index: U32,
    values: F32,
    fields: U16,
    sums: F32x2,
    slopes: F32x2,
    input_slopes: F32x2,
    gradient: F32x2,
) -> None:
    """Adds to `gradient`."""
    for row in range(len(sums)):
        slope = load(address(slopes) + 4 * WIDTH * row, zeros(WIDTH))
        shared, own = slope * load(address(sums) + 4 * WIDTH * row, slope), 0 - slope
        for feature in range(offsets[row], offsets[row + 1]):
            coming, place, value = _coming(index, feature), place_of(index, feature), value_of(values, feature)
            prefetch(address(vectors) + coming)
            prefetch(address(gradient) + coming)
            change = fused(own, value * load(address(vectors) + place, slope), shared)
            if input_slopes.shape[1]:
                change += load(_field_of(input_slopes, row, fields, feature), slope)
            store(address(gradient) + place, fused(value, change, load(address(gradient) + place, slope)))


class Pairs:
    def __init__(self, width: int) -> None:
        self.width = width
        self._multiply, self._gradient = multiply_pairs.specialize(WIDTH=width), pairs_gradient.specialize(WIDTH=width)
        self.kernels: list[Kernel[Any, Any]] = [self._multiply, self._gradient]

    def forward(self, vectors: Floats, batch: Batch, fields: int, scratch: Scratch) -> tuple[Floats, Floats]:
        """Each row's pairs, factor by factor, and its inputs for layers, if there are any `fields`."""
        sums, pairs = (scratch.array(name, batch.rows, self.width) for name in ("sums", "pairs"))
        inputs = scratch.array("inputs", batch.rows, fields * self.width)
        self._multiply(vectors, batch.offsets, batch.index, batch.values, batch.fields, sums, pairs, inputs)
        return pairs, inputs

    def backward(
        self, vectors: Floats, slopes: Floats, input_slopes: Floats, batch: Batch, scratch: Scratch, gradient: Floats
    ) -> None:
        """Adds to `gradient`."""
        sums = scratch.array("sums", batch.rows, self.width)
        features = batch.offsets, batch.index, batch.values, batch.fields
        self._gradient(vectors, *features, sums, slopes, input_slopes, gradient)
