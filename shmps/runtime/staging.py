"""From the caller's arrays to dense requests, for any number of tables in one call.

These kernels look into the tuple and the NumPy arrays themselves: a Python loop over 200 tensors would cost more than
the update. They answer 0, or CODES times the slot's index plus a code.
"""

from typing import Any

import numpy as np

from shmps.kernels import Struct, helper, kernel, pointer, prefetch
from shmps.kernels.primitives import fence, prefetch_far
from shmps.kernels.vectors import Vector, load, peak, store, stream, widest, zeros
from shmps.optimizers.rules import GRADIENT_LIMIT, LANES, RUN_AHEAD
from shmps.runtime.session import Context, reservoir_of, table_at
from shmps.tables.records import Request

UNFIT, NOT_FINITE, PUSHED_TWICE, CODES = 1, 2, 3, 4
_TUPLE_ITEMS = tuple.__basicsize__
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_CHECK, _COPY, _STREAM, _CHECK_SUM, _ADD = range(5)


class ArrayObject(Struct):
    """The start of an ndarray, which NumPy's ABI fixes. `axes` and `flags` are only 32 bits."""

    references: int
    kind: int
    data: int
    axes: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


class Slot(Struct):
    position: int  # in the tuple of arrays
    request: int
    size: int  # bytes
    model: int  # an ndarray with the type, dtype and shape that is wanted


@helper
def _data_if_fit(slot: Slot, arrays: int, flags: int) -> Any:
    given, model = ArrayObject.at(pointer(arrays + _TUPLE_ITEMS, np.int64)[slot.position]), ArrayObject.at(slot.model)
    if given.kind != model.kind or given.dtype != model.dtype or given.flags & flags != flags:
        return 0
    axes = np.int32(model.axes)
    if np.int32(given.axes) != axes:
        return 0
    for axis in range(axes):
        if pointer(given.shape, np.int64)[axis] != pointer(model.shape, np.int64)[axis]:
            return 0
    return given.data


@kernel
def aim_pulls(slots: int, count: int, arrays: int) -> int:
    """Points each request's reply at the caller's array."""
    for index in range(count):
        slot = Slot.nth(slots, index)
        data = _data_if_fit(slot, arrays, _C_CONTIGUOUS | _WRITEABLE)
        if not data:
            return CODES * index + UNFIT
        Request.at(slot.request).rows = data - slot.request
    return 0


@helper
def _take_lanes(buffer: int, source: int, action: int, largest: Vector) -> Vector:
    values = load(source, largest)
    if action >= _CHECK_SUM:
        values = values + load(buffer, largest)
    if action != _CHECK and action != _CHECK_SUM:
        store(buffer, values)
    return widest(largest, values)


@helper
def _take(buffer: int, source: int, size: int, action: int) -> bool:
    """One pass that moves the gradient and finds whether it and its square are finite."""
    largest, rest, at = zeros(LANES), zeros(1), 0
    if action == _STREAM:
        while at + 64 <= size:
            prefetch_far(source + at + RUN_AHEAD)
            values = load(source + at, largest)
            stream(buffer + at, values)
            largest, at = widest(largest, values), at + 64
        fence()
        action = _COPY
    while at + 64 <= size:
        prefetch(source + at + RUN_AHEAD)
        largest, at = _take_lanes(buffer + at, source + at, action, largest), at + 64
    while at < size:
        rest, at = _take_lanes(buffer + at, source + at, action, rest), at + 4
    return bool(peak(largest) <= GRADIENT_LIMIT and peak(rest) <= GRADIENT_LIMIT)


@kernel
def stage_pushes(context_at: int, slots: int, count: int, arrays: int) -> int:
    """Brings each gradient into its shared buffer. Those pending in the reservoir change only if all are sound."""
    context, adding = Context.at(context_at), False
    for second_pass in range(2):
        for index in range(count if adding or not second_pass else 0):
            slot = Slot.nth(slots, index)
            request, data = Request.at(slot.request), _data_if_fit(slot, arrays, _C_CONTIGUOUS)
            buffer, pending = slot.request + request.rows, reservoir_of(context, context.rank)[request.table] != 0
            if not data or (pending and data == buffer):
                return CODES * index + (PUSHED_TWICE if data else UNFIT)
            if pending:
                action, adding = _ADD if second_pass else _CHECK_SUM, True
            else:
                streams = table_at(context, request.table).streams_pushes
                action = _CHECK if data == buffer else _STREAM if streams else _COPY
            if (pending or not second_pass) and not _take(buffer, data, slot.size, action):
                return CODES * index + NOT_FINITE
    return 0
