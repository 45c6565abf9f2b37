"""Each optimizer's arithmetic, written once over vectors, and the one loop that runs it on any table.

A rule takes a weight, its gradient and up to two pieces of state, and gives the new weight and state. The loop sums
the workers' gradients and updates in the same pass over memory.
"""

from typing import Any

import numpy as np

from shmps.kernels import Struct, helper, kernel, pointer, prefetch
from shmps.kernels.primitives import local, prefetch_to_write
from shmps.kernels.vectors import (
    Vector,
    at_least,
    at_most,
    fused,
    load,
    power,
    sqrt,
    store,
    total,
    zeros,
)

LANES = 16
GRADIENT_LIMIT = 1.8446742e19  # the largest float32 whose square is finite
_TINY = 1e-30
_MOST_DAMPING = 1e30  # of FTRL's n^q / lr, by which z holds w. No gradient moves a weight that is damped so much
RUN_AHEAD = 4096  # bytes to prefetch along a long run: the hardware starts anew at each page


class Hyper(Struct):
    """An optimizer's numbers, private to a process. `tables.apply.advance` sets the second group for each update."""

    base_lr: float
    schedule: int  # a C function of t that writes `base_lr`, or 0
    decay: float
    decoupled_decay: float
    limit: float
    clip_norm: float
    joint: int
    beta1: float
    beta2: float
    eps: float
    of_gradient: float  # with `of_state`, the mix that makes a Nesterov or a plain step
    of_state: float
    l1: float
    l2: float
    power: float

    t: int
    scheduled_for: int
    lr: float
    first_correction: float
    second_correction: float
    scale: float  # of the summed gradient: the mean, and the clipping by norm


class Item(Struct, align=64):
    """A run of weights to update, and the first of the gradients to sum for it. Further ones hang on `next`."""

    weights: int  # address, or 0 to skip this item
    state: int
    gradient: int  # address, or 0 for none
    share: float
    next: int
    last: int


@helper
def _flush(vector: Vector) -> Vector:
    """A decaying average would otherwise end as a denormal, which many CPUs handle a hundred times slower."""
    return (vector + _TINY) - _TINY


@helper
def add(w: Vector, g: Vector, first: Vector, second: Vector, h: Hyper) -> Any:
    return fused(h.lr, g, w), first, second


@helper
def sgd(w: Vector, g: Vector, first: Vector, second: Vector, h: Hyper) -> Any:
    return fused(-h.lr, g, w), first, second


@helper
def momentum(w: Vector, g: Vector, a: Vector, second: Vector, h: Hyper) -> Any:
    a = _flush(fused(h.beta1, a, g))
    return fused(-h.lr, fused(h.of_gradient, g, a * h.of_state), w), a, second


@helper
def adam(w: Vector, g: Vector, m: Vector, v: Vector, h: Hyper) -> Any:
    m = _flush(fused(h.beta1, m, g * (1 - h.beta1)))
    v = fused(g * (1 - h.beta2), g, v * h.beta2)
    direction = fused(h.of_gradient, g, m * h.of_state) / fused(h.second_correction, sqrt(v), h.eps)
    return fused(-h.lr * h.first_correction, direction, w), m, v


@helper
def adagrad(w: Vector, g: Vector, n: Vector, second: Vector, h: Hyper) -> Any:
    if not ROWWISE:  # the loop has already fed a row's shared n
        n = fused(g, g, n)
    return fused(g, -h.lr / (sqrt(n) + h.eps), w), n, second


@helper
def ftrl(w: Vector, g: Vector, n: Vector, z: Vector, h: Hyper) -> Any:
    grown, inverse = at_most(fused(g, g, n), 3e38), 1 / (h.lr + 1e-18)
    if h.power == 0.5:
        before, after = sqrt(n), sqrt(grown)
    else:
        most = _MOST_DAMPING / inverse
        before, after = at_most(power(n, h.power), most), at_most(power(grown, h.power), most)
    z = z + (g - w * ((after - before) * inverse))
    return (at_most(at_least(z, -h.l1), h.l1) - z) / at_least(after * inverse + 2 * h.l2, _TINY), grown, z


# What `update.specialize` replaces.
rule = sgd
STATES = 0
ROWWISE = False
TAIL = 0  # the run's length modulo LANES


@helper
def _summed(item: Item, at: int, like: Vector) -> Vector:
    """In the order of the chain, which is the workers' rank order."""
    summed = like
    if item.gradient:
        summed = fused(item.share, load(item.gradient + at, like), like)
        link = item.next
        while link:
            more = Item.at(link)
            summed, link = fused(more.share, load(more.gradient + at, like), summed), more.next
    return summed


@helper
def _gradient(item: Item, at: int, w: Vector, h: Hyper, like: Vector) -> Vector:
    return fused(h.decay, w, at_most(at_least(_summed(item, at, like) * h.scale, -h.limit), h.limit))


@helper
def _update_lanes(item: Item, at: int, gap: int, row_state: Any, h: Hyper, like: Vector) -> None:
    w = load(item.weights + at, like)
    first = load(item.state + at, like) if STATES > 0 else like + row_state
    second = load(item.state + gap + at, like) if STATES > 1 else like
    w, first, second = rule(w * (1 - h.lr * h.decoupled_decay), _gradient(item, at, w, h, like), first, second, h)
    store(item.weights + at, w)
    if STATES > 0:
        store(item.state + at, first)
    if STATES > 1:
        store(item.state + gap + at, second)


@helper
def _prefetch_lanes(item: Item, at: int, gap: int) -> None:
    prefetch_to_write(item.weights + at)
    if STATES > 0:
        prefetch(item.state + at)
    if STATES > 1:
        prefetch(item.state + gap + at)
    prefetch(item.gradient + at)
    link = item.next
    while link:
        prefetch(Item.at(link).gradient + at)
        link = Item.at(link).next


@helper
def _feed_row_state(item: Item, whole: int, dim: int, h: Hyper) -> Any:
    squares = zeros(LANES)
    for at in range(0, whole, 4 * LANES):
        g = _gradient(item, at, load(item.weights + at, squares), h, zeros(LANES))
        squares = fused(g, g, squares)
    fed, state = total(squares), pointer(item.state, np.float32)
    if TAIL:
        rest = _gradient(item, whole, load(item.weights + whole, zeros(TAIL)), h, zeros(TAIL))
        fed += total(rest * rest)
    state[0] += fed * np.float32(1 / dim)
    return state[0]


@helper
def rows_ahead(size: int) -> int:
    """How far to prefetch rows of this many bytes: enough cache lines under way to cover the memory's latency."""
    return max(10, 64 // (1 + size // 64))


@helper
def _prefetch_line(at: int, writing: bool) -> None:
    if writing:
        prefetch_to_write(at)
    else:
        prefetch(at)


@helper
def prefetch_run(start: int, size: int, writing: bool = False) -> None:
    """The hardware follows a longer run by itself."""
    at, last = start, start + min(size, 512) - 1
    while at < last:
        _prefetch_line(at, writing)
        at += 64
    _prefetch_line(last, writing)


@kernel
def update(items: int, count: int, dim: int, gap: int, stride: int, hyper: int) -> None:
    """Updates `count` runs of `dim` floats. The two pieces of state lie `gap` bytes apart; a row takes `stride`."""
    h, whole = local(Hyper.at(hyper)), 4 * (dim - TAIL)
    lead = min(count, rows_ahead(stride))
    for index in range(-lead, count):
        ahead = index + lead
        if ahead < count:
            coming = Item.nth(items, ahead)
            prefetch_run(coming.weights, stride, True)
            if dim > 4:
                prefetch_run(coming.gradient, 4 * dim)
        if index >= 0 and Item.nth(items, index).weights:
            item = local(Item.nth(items, index))
            row_state = _feed_row_state(item, whole, dim, h) if ROWWISE else np.float32(0)
            at = 0
            while at < whole:
                if at + RUN_AHEAD < whole:
                    _prefetch_lanes(item, at + RUN_AHEAD, gap)
                _update_lanes(item, at, gap, row_state, h, zeros(LANES))
                at += 4 * LANES
            if TAIL:
                _update_lanes(item, whole, gap, row_state, h, zeros(TAIL))


@kernel
def measure(items: int, count: int, dim: int, gap: int, stride: int, result: int) -> None:
    """Adds the squared norm of the summed gradients to the float64 at `result`. Called as `update` is."""
    whole, squares = 4 * (dim - TAIL), 0.0
    for index in range(count):
        item = local(Item.nth(items, index))
        for at in range(0, whole, 4 * LANES):
            squares += _squared(_summed(item, at, zeros(LANES)))
        if TAIL:
            squares += _squared(_summed(item, whole, zeros(TAIL)))
    pointer(result, np.float64)[0] += squares


@helper
def _squared(vector: Vector) -> float:
    plain = float(np.float64(total(vector * vector)))
    if plain < 1e38:
        return plain
    small = vector * 2.0**-64
    return float(np.float64(total(small * small)) * 2.0**128)
