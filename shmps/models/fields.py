"""DeepFM's first layer, multiplied once for each distinct id of a batch instead of once for each row.

The layer's input is an embedding for each field, so a row's product is the sum of its ids' products, each with its own
field's lines of the matrix. Ids repeat within a batch, and adding a product up is far cheaper than making it. The work
goes through the units a block at a time, so that the ids' products stay in the processor's cache.
"""

import math
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from shmps.data.batch import Batch
from shmps.kernels import I64, U16, U32, F32x2, Kernel, address, helper, kernel, pointer
from shmps.kernels.primitives import clear_bytes
from shmps.kernels.vectors import Vector, fused, load, store, zeros
from shmps.models.pooling import spread_slopes, sum_vectors
from shmps.models.scratch import Floats, Scratch

# What `specialize` replaces: an embedding's width, and how many units or factors make a line of a tile.
WIDTH = 16
UNITS = FACTORS = 8

BLOCK = 32  # units
TILE = 8  # lines of a product that stay in registers
_COST_OF_ADDING = 5  # a feature's product to its row, in multiplications by one factor


@kernel
def arrange(vectors: F32x2, index: U32, fields: U16, places: U32, ends: I64, moved: U32, arranged: F32x2) -> bool:
    """Orders the vectors by field, with zeros to fill each field's last tile. Refuses an id that is in two fields.

    Field f ends at ends[f + 1], which has one spare item. `places` and `moved` say where each id and feature went.
    """
    count, clash = np.uint32(len(ends) - 2), False
    clear_bytes(address(places), 4 * len(places))
    clear_bytes(address(ends), 8 * len(ends))
    for feature in range(len(index)):
        places[index[feature]] = fields[feature]
    for feature in range(len(index)):
        clash |= places[index[feature]] != fields[feature]
    if clash:
        return False
    for at in range(len(places)):
        places[at] = places[at] if places[at] < count else places[at] % count
        ends[places[at] + 2] += 1
    for field in range(count):
        ends[field + 2] = ends[field + 1] + (ends[field + 2] + TILE - 1) // TILE * TILE
    for at in range(len(places)):
        place = ends[places[at] + 1]
        ends[places[at] + 1], places[at] = place + 1, place
        store(address(arranged) + 4 * WIDTH * place, load(address(vectors) + 4 * WIDTH * at, zeros(WIDTH)))
    for field in range(count):
        spare = -ends[field + 1] % TILE
        clear_bytes(address(arranged) + 4 * WIDTH * ends[field + 1], 4 * WIDTH * spare)
        ends[field + 1] += spare
    for feature in range(len(index)):
        moved[feature] = places[index[feature]]
    return True


@helper
def _put(target: int, vector: Vector, adding: bool) -> None:
    store(target, load(target, vector) + vector if adding else vector)


@helper
def _tile(out: Any, left: Any, right: Any, depth: int, column: int, zero: Vector, adding: bool) -> None:
    """TILE lines of a product, from `column` on. A matrix is its address and its strides, in floats."""
    a = b = c = d = e = f = g = h = zero
    down = left[1]
    for step in range(depth):
        line, x = (
            load(right[0] + 4 * (right[1] * step + column), zero),
            pointer(left[0] + 4 * left[2] * step, np.float32),
        )
        a, b = fused(x[0], line, a), fused(x[down], line, b)
        c, d = fused(x[2 * down], line, c), fused(x[3 * down], line, d)
        e, f = fused(x[4 * down], line, e), fused(x[5 * down], line, f)
        g, h = fused(x[6 * down], line, g), fused(x[7 * down], line, h)
    at, size = out[0] + 4 * column, 4 * out[1]
    _put(at, a, adding)
    _put(at + size, b, adding)
    _put(at + 2 * size, c, adding)
    _put(at + 3 * size, d, adding)
    _put(at + 4 * size, e, adding)
    _put(at + 5 * size, f, adding)
    _put(at + 6 * size, g, adding)
    _put(at + 7 * size, h, adding)


@kernel
def multiply_ids(arranged: F32x2, ends: I64, matrix: F32x2, first_unit: int, products: F32x2) -> None:
    units = matrix.shape[1]
    for field in range(len(ends) - 2):
        lines = address(matrix) + 4 * (field * WIDTH * units + first_unit), units
        for at in range(ends[field], ends[field + 1], TILE):
            out, left = (address(products) + 4 * BLOCK * at, BLOCK), (address(arranged) + 4 * WIDTH * at, WIDTH, 1)
            for column in range(0, BLOCK, UNITS):
                _tile(out, left, lines, WIDTH, column, zeros(UNITS), False)


@kernel
def ids_gradient(
    arranged: F32x2,
    ends: I64,
    matrix: F32x2,
    first_unit: int,
    slopes: F32x2,
    turned: F32x2,
    of_matrix: F32x2,
    of_arranged: F32x2,
) -> None:
    """Fills the block's columns of `of_matrix`, adds to `of_arranged`, and clears the products' `slopes`."""
    units = matrix.shape[1]
    for field in range(len(ends) - 2):
        first, end = ends[field], ends[field + 1]
        for factor in range(0, WIDTH, TILE):
            out = address(of_matrix) + 4 * ((field * WIDTH + factor) * units + first_unit), units
            left = address(arranged) + 4 * (WIDTH * first + factor), 1, WIDTH
            for column in range(0, BLOCK, UNITS):
                _tile(out, left, (address(slopes) + 4 * BLOCK * first, BLOCK), end - first, column, zeros(UNITS), False)
        for factor in range(WIDTH):
            line = pointer(address(matrix) + 4 * ((field * WIDTH + factor) * units + first_unit), np.float32)
            for unit in range(BLOCK):
                pointer(address(turned), np.float32)[unit * WIDTH + factor] = line[unit]
        for at in range(first, end, TILE):
            out, left = (address(of_arranged) + 4 * WIDTH * at, WIDTH), (address(slopes) + 4 * BLOCK * at, BLOCK, 1)
            for column in range(0, WIDTH, FACTORS):
                _tile(out, left, (address(turned), WIDTH), BLOCK, column, zeros(FACTORS), True)
            clear_bytes(left[0], 4 * BLOCK * TILE)


class Arranged(NamedTuple):
    vectors: Floats
    ends: Any
    places: Any  # of the batch's ids
    features: tuple[Any, Any, Any]  # the batch's offsets, its index into `vectors`, and its values


class FieldLayer:
    def __init__(self, width: int, fields: int, units: int) -> None:
        self._width, self._fields, self._units = width, fields, units
        self._fits = not (width % TILE or units % BLOCK)
        line = BLOCK if llvm.get_host_cpu_features().get("avx512f") else 8  # so that a tile fits the registers
        sizes = {"WIDTH": width, "UNITS": line, "FACTORS": math.gcd(width, line)}
        self._arrange, self._multiply = arrange.specialize(WIDTH=width), multiply_ids.specialize(**sizes)
        self._sum, self._spread = sum_vectors.specialize(WIDTH=BLOCK), spread_slopes.specialize(WIDTH=BLOCK)
        self._gradient = ids_gradient.specialize(**sizes)
        kernels: list[Kernel[Any, Any]] = [self._arrange, self._multiply, self._sum, self._spread, self._gradient]
        self.kernels = kernels if self._fits else []

    def arrange(self, vectors: Floats, batch: Batch, scratch: Scratch) -> Arranged | None:
        """None where one product for each row is the better way."""
        most = len(vectors) + TILE * self._fields
        cost = most * self._width + _COST_OF_ADDING * len(batch.index)
        if not self._fits or cost > batch.rows * self._fields * self._width:
            return None
        places = scratch.array("places", len(vectors)).view(np.uint32)
        moved = scratch.array("moved", len(batch.index)).view(np.uint32)
        ends, arranged = np.empty(self._fields + 2, np.int64), scratch.array("arranged", most, self._width)
        if not self._arrange(vectors, batch.index, batch.fields, places, ends, moved, arranged):
            return None
        return Arranged(arranged[: ends[-1]], ends, places, (batch.offsets, moved, batch.values))

    def forward(self, ids: Arranged, matrix: Floats, scratch: Scratch) -> Floats:
        units = scratch.array("first units", len(ids.features[0]) - 1, self._units)
        products = scratch.array("products", len(ids.vectors), BLOCK)
        for first in range(0, self._units, BLOCK):
            self._multiply(ids.vectors, ids.ends, matrix, first, products)
            self._sum(products, *ids.features, units, first)
        return units

    def backward(self, ids: Arranged, matrix: Floats, slopes: Floats, scratch: Scratch, gradient: Floats) -> Floats:
        """Fills `gradient`, which is the matrix's, and gives that of the arranged vectors."""
        of_products, turned = (
            scratch.zeros("products", len(ids.vectors), BLOCK),
            scratch.array("turned", BLOCK, self._width),
        )
        of_vectors = scratch.zeros("of arranged", *ids.vectors.shape)
        for first in range(0, self._units, BLOCK):
            self._spread(slopes, first, *ids.features, of_products)
            self._gradient(ids.vectors, ids.ends, matrix, first, of_products, turned, gradient, of_vectors)
        return of_vectors
