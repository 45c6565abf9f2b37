"""How dense and fixed tables lie in an arena, and what can be done to any table as a whole."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.errors import InputError
from shmps.initializers import Draw, draw_rows
from shmps.linux import usable_cpus
from shmps.memory import LINE, Arena, round_up
from shmps.optimizers.rules import LANES
from shmps.structs import address_of
from shmps.tables.records import DENSE, FIXED, Header, Table
from shmps.tables.specs import Form

Tensors = Mapping[str, NDArray[Any]]
Chore = Callable[[], Any]

_MOST_DENSE_SHARDS = 64
_LEAST_SHARD_FLOATS = 4096
_PIECE_FLOATS = 1 << 22
_WORDS_WORTH_THREADS = 1 << 17


class Size(NamedTuple):
    rows: int
    bytes: int


def bundled(chores: Iterable[Chore], words: int) -> Iterator[Chore]:
    """As one chore, if they touch so few `words` that starting threads would take longer."""
    if words > _WORDS_WORTH_THREADS:
        yield from chores
    elif listed := list(chores):
        yield partial(_run_in_turn, listed)


def _run_in_turn(chores: list[Chore]) -> None:
    for chore in chores:
        chore()


def run_chores(chores: Iterable[Chore]) -> None:
    listed = list(chores)
    if len(listed) <= 1:
        _run_in_turn(listed)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(lambda chore: chore(), listed))


def as_ids(ids: Any) -> NDArray[np.int64]:
    """As int64 in the same shape. A uint64 and an int64 with the same bits are the same id."""
    array = np.asarray(ids)
    if array.size and array.dtype.kind in ("fO" if isinstance(ids, list | tuple) else "O"):  # as ids around 2**63 give
        items = np.array(ids, object)
        if all(isinstance(item, int | np.integer) and -(2**63) <= item < 2**64 for item in items.flat):
            array = np.array([int(item) % 2**64 for item in items.flat], np.uint64).reshape(items.shape)
    if array.dtype.kind not in "iu" and array.size:
        raise InputError(f"ids must be integers of at most 64 bits, not {array.dtype}")
    return array.view(np.int64) if array.dtype == np.uint64 else array.astype(np.int64, copy=False)


class Storage:
    """One table in one arena. Whoever calls a method that changes it must have the table to itself.

    Work that can be shared among threads is given back as chores.
    """

    def __init__(self, arena: Arena, form: Form, header_offset: int) -> None:
        self.arena, self.form, self.header = arena, form, Header.at(arena.base + header_offset)
        self.table = Table.new(base=arena.base, header=arena.base + header_offset, rowwise=form.rowwise)
        self.address = address_of(self.table)

    @classmethod
    def bytes_needed(cls, form: Form, shards: int) -> int:
        return math.prod(form.shape[:1]) * form.row_bytes + 16 * LINE

    def allocate(self, shards: int) -> None:
        self.header.shard_count, self.header.lr = shards, -1
        self.header.updates = self.header.origin = self.header.held = 0
        self.header.data = self.arena.allocate(self.bytes_needed(self.form, shards))

    def bind(self) -> None:
        """Fills in this process's handle."""
        self.table.data, self.table.shard_count = self.arena.base + self.header.data, self.header.shard_count

    def tensors(self) -> dict[str, NDArray[Any]]:
        """The weights and each piece of state, whatever the shards. They may be views."""
        raise NotImplementedError

    def size(self) -> Size:
        rows = math.prod(self.form.shape[:1])
        return Size(rows, rows * self.form.row_bytes)

    def initialize(self, init: NDArray[np.float32] | float | Draw, state: Mapping[str, float]) -> Iterator[Chore]:
        tensors = self.tensors()
        fills = {**state} if isinstance(init, Draw) else {**state, "weights": init}
        yield from _copies(tensors, {name: fill for name, fill in fills.items() if np.ndim(fill) or fill})
        if isinstance(init, Draw):
            rows, dim, stride = self._drawn_rows()
            step = max(1, _PIECE_FLOATS // dim)
            for row in range(0, rows, step):
                yield partial(_draw, init, row, min(step, rows - row), dim, stride, self.table.data + row * stride)

    def _drawn_rows(self) -> tuple[int, int, int]:
        return self.table.rows, self.table.dim, self.table.stride

    def load(self, tensors: Tensors) -> Iterator[Chore]:
        """Takes what another table's `tensors` gave. State that is not among them stays as initialized."""
        own = self.tensors()
        return _copies(own, {name: tensors[name] for name in own if name in tensors})

    def copy_weights(self, source: "Storage") -> Iterator[Chore]:
        return self.load({"weights": source.tensors()["weights"]})

    def check_ids(self, ids: NDArray[np.int64]) -> None:
        if ids.size and ids.view(np.uint64).max() >= self.form.shape[0]:
            raise InputError(self.outside(ids[ids.view(np.uint64) >= self.form.shape[0]][0]))

    def outside(self, stray: int) -> str:
        return f"id {stray} is outside the table, whose ids are 0 to {self.form.shape[0] - 1}"

    def lookup(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        self.check_ids(ids)
        return self.tensors()["weights"][ids]

    def assign(self, values: NDArray[np.float32], ids: NDArray[np.int64] | None) -> None:
        self.tensors()["weights"][... if ids is None else ids] = values


def _draw(draw: Draw, *arguments: int) -> None:
    draw_rows(address_of(draw), *arguments)


def _copies(targets: Tensors, sources: Mapping[str, Any]) -> Iterator[Chore]:
    return bundled(_piecewise_copies(targets, sources), sum(targets[name].size for name in sources))


def _piecewise_copies(targets: Tensors, sources: Mapping[str, Any]) -> Iterator[Chore]:
    for name, source in sources.items():
        target = np.atleast_1d(targets[name])
        whole, step = np.broadcast_to(source, target.shape), max(1, _PIECE_FLOATS * len(target) // max(target.size, 1))
        for row in range(0, len(target), step):
            yield partial(copy_rows, target[row : row + step], whole[row : row + step])


def copy_arrays(targets: Tensors, sources: Tensors) -> None:
    """On all CPUs, if there is enough to be worth starting threads."""
    if sum(target.size for target in targets.values()) > _PIECE_FLOATS:
        run_chores(_copies(targets, sources))
    else:
        for name, target in targets.items():
            copy_rows(target, sources[name])


def copy_rows(target: NDArray[Any], source: NDArray[Any]) -> None:
    """As whole rows where it can, since NumPy copies short strided rows slowly."""
    if target.ndim == 2 and target.size and target.strides[1] == source.strides[1] == target.itemsize:
        row = np.dtype((np.void, target.shape[1] * target.itemsize))
        target, source = target.view(row), source.view(row)
    np.copyto(target, source)


class DenseStorage(Storage):
    """The weights, then each piece of state, padded to whole cache lines."""

    @staticmethod
    def _plane_bytes(form: Form) -> int:
        size = round_up(4 * math.prod(form.shape), LINE)
        return size + 5 * LINE * (size % 4096 == 0)  # planes a whole number of pages apart would share cache sets

    def allocate(self, shards: int) -> None:
        shards = min(math.prod(self.form.shape) // _LEAST_SHARD_FLOATS, _MOST_DENSE_SHARDS)
        super().allocate(max(1, min(shards, self.form.shape[0]) if self.form.rowwise else shards))

    def bind(self) -> None:
        super().bind()
        table, form = self.table, self.form
        table.kind, table.size, table.dim = DENSE, 4 * math.prod(form.shape), form.dim if form.rowwise else LANES
        table.stride, table.state, table.gap = 4 * table.dim, self._plane_bytes(form), self._plane_bytes(form)
        table.rows = -(-table.size // table.stride)

    def tensors(self) -> dict[str, NDArray[Any]]:
        form, start, plane = self.form, self.header.data, self.table.gap
        shapes = {"weights": form.shape} | dict.fromkeys(form.state, (form.shape[0], 1) if form.rowwise else form.shape)
        return {
            name: self.arena.array(start + index * plane, np.float32, shape)
            for index, (name, shape) in enumerate(shapes.items())
        }

    def _drawn_rows(self) -> tuple[int, int, int]:
        rows = math.prod(self.form.shape[:1]) if self.form.dim else 0
        return rows, max(self.form.dim, 1), 4 * self.form.dim

    def lookup(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        raise InputError("a dense table has no ids")


class FixedStorage(Storage):
    """Each row has its weights and its state side by side."""

    def bind(self) -> None:
        super().bind()
        table, form = self.table, self.form
        table.kind, table.rows, table.dim, table.stride = FIXED, form.shape[0], form.dim, form.row_bytes
        table.state, table.gap = 4 * form.dim, 4 * form.state_dim

    def tensors(self) -> dict[str, NDArray[Any]]:
        return self._columns(self.arena.array(self.header.data, np.float32, (self.table.rows, self.table.stride // 4)))

    def all_ids(self) -> NDArray[np.int64]:
        return np.arange(self.table.rows)

    def addresses(self, ids: NDArray[np.int64], create: bool, touch: bool = False) -> NDArray[np.int64]:
        """Of the rows. In a keyed table, 0 for one that is missing; `touch` counts as a push for `shrink`."""
        return self.table.data + ids * self.table.stride

    def _columns(self, rows: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        edges = [self.form.dim + index * self.form.state_dim for index in range(len(self.form.state))]
        return dict(zip(("weights", *self.form.state), np.split(rows, edges, axis=1), strict=True))
