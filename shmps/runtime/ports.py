"""A worker's buffers for one table, and the checks on what goes into them."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.errors import InputError
from shmps.memory import LINE, Arena, round_up
from shmps.optimizers.rules import GRADIENT_LIMIT, LANES
from shmps.runtime.session import Session
from shmps.tables import rows
from shmps.tables.records import PUSH, Request
from shmps.tables.specs import as_float32
from shmps.tables.storage import as_ids

Floats = NDArray[np.float32]
MOST_IDS = 2**30
NOT_FINITE = f"the gradient holds NaN, infinity or a value above {GRADIENT_LIMIT:.2g}, whose square overflows float32"
_FLOAT32, _INT64 = np.dtype(np.float32), np.dtype(np.int64)


class Port:
    def __init__(self, session: Session, name: str, number: int) -> None:
        self.name, self.number, self.storage = name, number, session.image.tables[name]
        self._arena, self._rank = session.requests, session.context.rank

    def refusal(self, reason: str) -> InputError:
        return InputError(f"worker {self._rank}, table {self.name!r}: {reason}")

    def floats(self, values: Any, shape: tuple[int, ...], what: str) -> Floats:
        """As a plain C-contiguous float32 array, which is `values` itself if it is one."""
        try:
            array: Floats = as_float32(values)
        except (TypeError, ValueError):
            raise self.refusal(f"{what} must be an array of real numbers, not {_describe(values)}") from None
        if array.shape != shape:
            raise self.refusal(f"{what} must have shape {shape}, not {array.shape}")
        return array if array.dtype is _FLOAT32 else array.view(_FLOAT32)

    def check_out(self, out: Any, shape: tuple[int, ...]) -> None:
        if not isinstance(out, np.ndarray) or out.shape != shape or out.dtype.kind != "f" or not out.flags.writeable:
            raise self.refusal(f"out must be a writable float array of shape {shape}, not {_describe(out)}")


def _describe(value: Any) -> str:
    return f"{value.dtype} of shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__


class DensePort(Port):
    """Buffers are made on first use, so a worker pays only for what it does."""

    def __init__(self, session: Session, name: str, number: int) -> None:
        super().__init__(session, name, number)
        self.shape, self.size = self.storage.form.shape, self.storage.table.size
        self.table_view = self.storage.tensors()["weights"]
        self.table_view.flags.writeable = False
        self.pull_request, self.push_request = (self._arena.base + self._arena.allocate(Request.SIZE) for _ in range(2))
        Request.at(self.pull_request).table = Request.at(self.push_request).table = number
        Request.at(self.push_request).kind = PUSH

    def _buffer(self) -> Floats:
        return self._arena.array(self._arena.allocate(self.size + 1), np.float32, self.shape)

    @cached_property
    def gradient(self) -> Floats:
        buffer = self._buffer()
        Request.at(self.push_request).rows = buffer.ctypes.data - self.push_request
        return buffer

    @cached_property
    def reply(self) -> Floats:
        """Where a server leaves the weights, as it cannot reach the caller's array."""
        return self._buffer()

    @cached_property
    def mirror(self) -> Floats:
        """A copy that each async push refreshes while the new weights are still in the cache."""
        buffer = self._buffer()
        Request.at(self.push_request).mirror = buffer.ctypes.data - self.push_request
        return buffer


class Parcel:
    """A sparse request with room for so many ids, and the worker's private notes on the ids that it was made from."""

    def __init__(self, arena: Arena, number: int, capacity: int, dim: int, shards: int) -> None:
        ids = Request.SIZE + round_up(8 * (shards + 2), LINE)
        places = ids + round_up(8 * capacity, LINE)
        first_row = places + round_up(8 * capacity, LINE)
        self.capacity, self.size = capacity, first_row + 4 * dim * capacity
        self.offset = arena.allocate(self.size)
        self.address = arena.base + self.offset
        self.places, self.rows = self.address + places, self.address + first_row
        request = self.request = Request.at(self.address)
        request.table, request.bounds, request.ids, request.places, request.rows = (
            number,
            Request.SIZE,
            ids,
            places,
            first_row,
        )
        self._notes = np.empty(3 * capacity, np.uint32)
        self.given = self._notes.ctypes.data
        self.inverse, self.given_count = self.given + 8 * capacity, -1


class SparsePort(Port):
    """`prepare` comes first. Pulling and then pushing the same ids merges them once."""

    def __init__(self, session: Session, name: str, number: int) -> None:
        super().__init__(session, name, number)
        self.dim, self._table = self.storage.form.dim, self.storage.address
        self._gather = rows.gather.specialize(TAIL=self.dim % LANES).function
        self._scatter = rows.scatter.specialize(TAIL=self.dim % LANES).function
        self._same_ids, self._merge_ids = rows.same_ids.function, rows.merge_ids.function
        self._parcels, self._current = [self._new_parcel(0)], 0
        self.parcel = self._parcels[0]
        self.shape: tuple[int, ...] = ()  # of the rows that go with the prepared ids
        self._offsets: NDArray[np.int64] | None = None
        self._mean = False

    def _new_parcel(self, capacity: int) -> Parcel:
        return Parcel(self._arena, self.number, capacity, self.dim, self.storage.table.shard_count)

    def checked_ids(self, ids: Any) -> NDArray[np.int64]:
        if ids is None:
            raise self.refusal("a sparse table needs ids")
        try:
            return as_ids(ids)
        except ValueError as error:
            raise self.refusal(str(error)) from None

    def prepare(self, ids: Any, offsets: Any, pool: Any) -> int:
        """Gives how many ids there are. The request for them is then at `parcel.address`."""
        if type(ids) is not np.ndarray or ids.dtype is not _INT64:
            ids = self.checked_ids(ids)
        self.shape, self._offsets = (*ids.shape, self.dim), None
        if offsets is not None or pool is not None:
            self._prepare_bags(ids, offsets, pool)
        flat, parcel = ids.ravel(), self.parcel
        count = len(flat)
        if count and (
            count != parcel.given_count or parcel.request.linked == PUSH or not self._same_ids(flat, parcel.given)
        ):
            if count > parcel.capacity or parcel.request.linked or self._current:
                parcel = self._choose_parcel(count)
            parcel.given_count = -1
            if (stray := self._merge_ids(self._table, parcel.address, flat, parcel.given, parcel.inverse)) >= 0:
                raise self.refusal(self.storage.outside(flat[stray]))
            parcel.given_count = count
        return count

    def _prepare_bags(self, ids: NDArray[np.int64], offsets: Any, pool: Any) -> None:
        if pool not in ("sum", "mean"):
            raise self.refusal(f"pool must be 'sum' or 'mean', not {pool!r}")
        self._mean = pool == "mean"
        if offsets is None:
            if not ids.ndim:
                raise self.refusal("pooling needs an array of ids")
            self.shape = (*ids.shape[:-1], self.dim)
            self._offsets = np.arange(math.prod(ids.shape[:-1]) + 1) * ids.shape[-1]
            return
        edges = np.asarray(offsets)
        sound = edges.dtype.kind in "iu" and edges.ndim == ids.ndim == 1 and len(edges) and edges[0] == 0
        if not sound or edges[-1] != len(ids) or (edges[1:] < edges[:-1]).any():
            raise self.refusal(f"offsets must be integers that rise from 0 to {ids.size}, the length of one row of ids")
        self.shape, self._offsets = (len(edges) - 1, self.dim), np.ascontiguousarray(edges, np.int64)

    def _choose_parcel(self, count: int) -> Parcel:
        """One that is not in the reservoir, starting over from the first after a pour."""
        if count > MOST_IDS:
            raise self.refusal(f"a request may hold at most {MOST_IDS:,} ids, not {count:,}")
        parcels = self._parcels
        if self._current and not parcels[0].request.linked:
            self._current = 0
        while self._current < len(parcels) and parcels[self._current].request.linked:
            self._current += 1
        if self._current == len(parcels):
            parcels.append(self._new_parcel(count))
        if count > (small := parcels[self._current]).capacity:
            parcels[self._current] = self._new_parcel(count + count // 4)
            self._arena.free(small.offset, small.size)
        self.parcel = parcels[self._current]
        return self.parcel

    def stage(self, count: int, gradient: Any) -> None:
        if not count and not np.size(gradient):
            return
        if (
            type(gradient) is not np.ndarray
            or gradient.dtype is not _FLOAT32
            or not gradient.flags.c_contiguous
            or gradient.shape != self.shape
        ):
            gradient = self.floats(gradient, self.shape, "the gradient")
        offsets, bags = (0, count) if self._offsets is None else (self._offsets.ctypes.data, len(self._offsets) - 1)
        parcel = self.parcel
        if count and not self._scatter(
            self._table, parcel.rows, parcel.inverse, offsets, bags, self._mean, gradient.ravel()
        ):
            raise self.refusal(NOT_FINITE)

    def deliver(self, count: int, out: Any) -> Floats:
        """Spreads a served pull's rows over the ids as they were given."""
        direct = type(out) is np.ndarray and out.dtype is _FLOAT32 and out.flags.c_contiguous
        target = out if direct else np.empty(self.shape, np.float32)
        parcel, start = self.parcel, rows.start_of.function(target.ravel())
        if not count:
            target.fill(0)
        elif self._offsets is None:
            self._gather(parcel.address, parcel.places, parcel.inverse, count, self.dim, start)
        else:
            bags = (self._offsets.ctypes.data, len(self._offsets) - 1, self._mean)
            self._gather_bags(parcel.address, parcel.places, parcel.inverse, *bags, self.dim, start)
        if out is not None and not direct:
            out[...] = target
        return target if out is None else out

    @cached_property
    def _gather_bags(self) -> Any:
        return rows.gather_bags.specialize(TAIL=self.dim % LANES).function
