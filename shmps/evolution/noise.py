"""One table of Gaussian noise, of which each sample's noise is a window. A sample's key says which."""

from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from shmps.initializers import Gaussian, draw_rows
from shmps.kernels import F32, I64, address, helper, kernel
from shmps.kernels.vectors import Vector, load, store, zeros
from shmps.optimizers.rules import LANES
from shmps.structs import address_of
from shmps.tables.storage import run_chores

_LEAST_WINDOWS, _WINDOWS_A_WEIGHT = 1 << 20, 4  # with fewer, some directions would hardly ever be tried
_ROW = 1024
_TOGETHER, _BLOCK = 8, 1 << 15  # windows summed in one pass, and the floats that it covers
_FLOATS_A_THREAD = 1 << 20


def table_length(size: int) -> int:
    """Stored keys rely on this, and on `Noise.place`."""
    return -(-(size + max(_LEAST_WINDOWS, _WINDOWS_A_WEIGHT * size)) // _ROW) * _ROW


@helper
def _perturb_at(out: int, centre: int, noise: int, scale: float, like: Vector) -> None:
    store(out, load(centre, like) + load(noise, like) * scale)


@kernel
def perturb(out: F32, centre: F32, table: F32, place: int, scale: float) -> None:
    """out = centre + scale * window, in float32."""
    target, source, noise, size = address(out), address(centre), address(table) + 4 * place, 4 * len(out)
    first = min(size, -target & 63)
    end = first + (size - first) // 64 * 64
    for at in range(0, first, 4):
        _perturb_at(target + at, source + at, noise + at, scale, zeros(1))
    for at in range(first, end, 64):
        _perturb_at(target + at, source + at, noise + at, scale, zeros(LANES))
    for at in range(end, size, 4):
        _perturb_at(target + at, source + at, noise + at, scale, zeros(1))


@helper
def _add_windows(
    out: int, table: int, places: Any, scales: Any, at: int, first: int, end: int, like: Vector, step: int
) -> None:
    p0, p1, p2, p3 = (
        table + 4 * places[at],
        table + 4 * places[at + 1],
        table + 4 * places[at + 2],
        table + 4 * places[at + 3],
    )
    p4, p5, p6, p7 = (
        table + 4 * places[at + 4],
        table + 4 * places[at + 5],
        table + 4 * places[at + 6],
        table + 4 * places[at + 7],
    )
    s0, s1, s2, s3 = scales[at], scales[at + 1], scales[at + 2], scales[at + 3]
    s4, s5, s6, s7 = scales[at + 4], scales[at + 5], scales[at + 6], scales[at + 7]
    for i in range(4 * first, 4 * end, 4 * step):
        low = (load(p0 + i, like) * s0 + load(p1 + i, like) * s1) + (load(p2 + i, like) * s2 + load(p3 + i, like) * s3)
        high = (load(p4 + i, like) * s4 + load(p5 + i, like) * s5) + (load(p6 + i, like) * s6 + load(p7 + i, like) * s7)
        store(out + i, load(out + i, like) + (low + high))


@kernel
def combine(out: F32, table: F32, places: I64, scales: F32) -> None:
    """Adds each window times its scale. In the order of their places, most of each is still in the cache."""
    for first in range(0, len(out), _BLOCK):
        end = min(first + _BLOCK, len(out))
        whole = end - (end - first) % LANES
        for at in range(0, len(places), _TOGETHER):
            _add_windows(address(out), address(table), places, scales, at, first, whole, zeros(LANES), LANES)
            _add_windows(address(out), address(table), places, scales, at, whole, end, zeros(1), 1)


KERNELS = (combine, perturb, draw_rows)


class Noise:
    """With `mirrored`, keys 2k and 2k + 1 share a window, and the second takes it with a minus."""

    def __init__(self, table: Any, size: int, seed: int, mirrored: bool) -> None:
        self.table, self.size, self._seed, self.pair_bit = table, size, seed, int(mirrored)
        self._windows, self._perturb = len(table) - size + 1, perturb.function

    def fill(self) -> None:
        draw, rows, step = Gaussian().draw("noise", self._seed), len(self.table) // _ROW, _FLOATS_A_THREAD // _ROW
        start = self.table.ctypes.data
        run_chores(
            partial(draw_rows, address_of(draw), row, min(step, rows - row), _ROW, 4 * _ROW, start + 4 * _ROW * row)
            for row in range(0, rows, step)
        )

    def place(self, key: int) -> int:
        return xxh3_64_intdigest((key >> self.pair_bit).to_bytes(8, "little"), self._seed) % self._windows

    def point(self, centre: Any, sigma: float, key: int) -> Any:
        """A new array. `centre` is flat."""
        out = np.empty(self.size, np.float32)
        self._perturb(out, centre, self.table, self.place(key), -sigma if key & self.pair_bit else sigma)
        return out

    def add_sum(self, out: Any, keys: Any, scales: Any) -> None:
        """Adds each key's noise times its scale, with the same bits on any number of CPUs."""
        pairs, pair_of = np.unique(keys >> self.pair_bit, return_inverse=True)
        merged = np.bincount(pair_of, np.where(keys & self.pair_bit, -scales, scales))
        places = np.array([self.place(key) for key in (pairs << self.pair_bit).tolist()])
        order, padded = np.argsort(places, kind="stable"), len(places) + -len(places) % _TOGETHER
        ordered_places, ordered_scales = np.full(padded, places.max()), np.zeros(padded, np.float32)
        ordered_places[: len(order)], ordered_scales[: len(order)] = places[order], merged[order]
        run_chores(
            partial(combine, out[first : first + _FLOATS_A_THREAD], self.table[first:], ordered_places, ordered_scales)
            for first in range(0, self.size, _FLOATS_A_THREAD)
        )
