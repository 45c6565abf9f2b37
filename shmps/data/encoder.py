"""Pieces of text to rows of feature ids."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from shmps.data import derived
from shmps.data.cells import Cells
from shmps.data.classes import ClassReader, explain_label
from shmps.data.date_order import explain_date, read_in_order
from shmps.data.dialect import fold
from shmps.data.features import (
    BINS,
    CURVE,
    EXTENDED_CURVE,
    KNOTS_AT_ONCE,
    NOT_A_NUMBER,
    SCALED,
    place_numbers,
    read_values,
)
from shmps.data.labels import show
from shmps.data.lists import spread_lists
from shmps.data.pieces import Table
from shmps.data.positions import Positions, find_columns
from shmps.data.ragged import RaggedRows
from shmps.data.rows import Rows
from shmps.data.schema import Schema

_HEAVIEST = 1e30


class _Plan(NamedTuple):
    """For the files that have one order of columns."""

    positions: Positions
    reading: NDArray[np.uint64]
    lists: NDArray[np.uint64]


class Encoder:
    """Encodes pieces by one schema. It reuses its buffers, so each thread needs its own."""

    def __init__(self, schema: Schema, labels: bool) -> None:
        self._schema, self._labels = schema, labels
        self._cells, self._classes = Cells(), ClassReader(schema.label)
        self._plans: dict[tuple[str, ...], _Plan] = {}
        columns = list(enumerate(schema.columns))
        self._fields = {column.name: field for field, column in reversed(columns)}
        self._slots = np.cumsum([0] + [column.width for column in schema.columns]).tolist()
        self._salts = _salts([column.name for column in schema.columns])
        numeric = [field for field, column in columns if column.kind in ("bins", "curve", "scaled")]
        self._lines = {field: line for line, field in enumerate(numeric)}  # of _numbers; weight and label follow
        self._dates = [field for field, column in columns if column.dates]
        self._derived = [field for field, column in columns if column.of]
        padding = (np.inf,) * KNOTS_AT_ONCE
        self._knots = np.array([knot for field in numeric for knot in schema.columns[field].knots + padding])
        self._placement = self._plan_placement()
        self._numbers = np.empty((len(numeric) + 2, 0))
        self._below = np.empty(0, np.int64)
        self._bad: NDArray[np.bool_] | None = None
        self._fixed, self._row_fields = Rows(schema), schema.slot_fields()

    def append(self, rows: Rows | RaggedRows, table: Table, piece: int, pieces: int = 1) -> None:
        """Add the rows of some consecutive pieces. Without labels, a bad row keeps its place, with missing values."""
        cells = self._cells
        table.load(cells, piece, pieces, keep_bad=not self._labels)
        if table.dialect.names not in self._plans:
            self._plans[table.dialect.names] = self._plan_reading(table)
        plan = self._plans[table.dialect.names]
        self._fixed.clear()
        fixed = rows if isinstance(rows, Rows) else self._fixed
        self._bad, self._skipped = None, rows.skipped
        if cells.skipped.count:
            rows.skipped.add(cells.skipped.first, True, cells.skipped.count)
        self._encode(plan, table, *fixed.extend(cells.count))
        firsts = cells.firsts[: cells.count]
        if self._bad is not None and self._labels:
            fixed.keep_of_last(~self._bad)
            firsts = firsts[~self._bad]
        if isinstance(rows, RaggedRows):
            self._spread(rows, plan, firsts)

    def _encode(
        self,
        plan: _Plan,
        table: Table,
        keys: NDArray[np.uint64],
        values: NDArray[np.float32],
        labels: NDArray[np.float64],
        weights: NDArray[np.float32],
    ) -> None:
        count, order = len(keys), table.dialect.date_order
        if len(self._below) < count:
            self._numbers = np.empty((len(self._numbers), 2 * count))
            self._below = np.empty(2 * count, np.int64)
        read_cells(self._cells, plan.reading, keys, self._numbers)
        for field in self._dates:
            position = plan.positions.columns[field]
            self._numbers[self._lines[field], :count], unfit = read_in_order(self._cells, position, order)
            self._refuse(unfit, position, partial(explain_date, order=order))
        place_numbers(self._numbers, self._placement, self._knots, keys, values, self._below)
        for field in self._derived:
            keys[:, self._slots[field]] = self._derive(field, keys, values)
        if self._labels:
            self._read_labels(plan.positions.label, keys, labels)
        if self._labels and self._schema.weight:
            self._read_weights(plan.positions.weight, weights)

    def _derive(self, field: int, keys: NDArray[np.uint64], values: NDArray[np.float32]) -> NDArray[np.uint64]:
        columns = self._schema.columns
        members = [self._fields[name] for name in columns[field].of]
        if columns[field].kind == "cross":
            return derived.cross([(columns[member], self._slots[member]) for member in members], keys, values)
        seconds = self._numbers[self._lines[members[0]], : len(keys)]
        return derived.date_part(columns[field].kind, seconds, self._salts[field])

    def _read_labels(self, position: int, keys: NDArray[np.uint64], labels: NDArray[np.float64]) -> None:
        if self._schema.label.task == "regression":
            labels[:] = self._numbers[-1, : len(labels)]
            bad = np.isnan(labels)
        else:
            labels[:] = found = self._classes.read(keys[:, -1].copy(), lambda row: self._cells.cell(row, position))
            bad = found < 0
        self._refuse(bad, position, partial(explain_label, label=self._schema.label))

    def _read_weights(self, position: int, weights: NDArray[np.float32]) -> None:
        if position < 0:
            weights[:] = 1
            return
        numbers = self._numbers[-2, : len(weights)]
        good = (numbers >= 0) & (numbers <= _HEAVIEST)
        weights[:] = np.where(good, numbers, 0)
        self._refuse(~good, position, lambda text: f"the weight {show(text)} is not a number from 0 to {_HEAVIEST:g}")

    def _refuse(self, bad: NDArray[np.bool_], position: int, explain: Callable[[str], str]) -> None:
        """Stop at the first of the `bad` rows, or skip them."""
        if self._bad is not None:
            bad = bad & ~self._bad
        if count := int(np.count_nonzero(bad)):
            row = int(bad.argmax())
            locate, problem = self._cells.locator(row), explain(self._cells.cell(row, position))
            self._skipped.add(lambda: f"{locate()}: {problem}", self._schema.settings.skip_bad_rows, count)
            self._bad = bad if self._bad is None else bad | self._bad

    def _spread(self, rows: RaggedRows, plan: _Plan, firsts: NDArray[np.uint32]) -> None:
        cells, fixed, count = self._cells, self._fixed, len(firsts)
        room = rows.reserve(count, count * (len(self._row_fields) + len(plan.lists)) + cells.length // 2 + 1)
        lists = cells.text, cells.bounds, firsts, plan.lists, cells.scratch
        spread_lists(*lists, fixed.keys, fixed.values, self._row_fields, *room[:4])
        room.labels[:], room.weights[:] = fixed.labels[:count], fixed.weights[:count]
        rows.commit(count)

    def _plan_placement(self) -> NDArray[np.uint64]:
        curve = EXTENDED_CURVE if self._schema.label.task == "regression" else CURVE
        plan, first = [], 0
        for field in self._lines:
            column = self._schema.columns[field]
            shape = {"bins": BINS, "scaled": SCALED}.get(column.kind, curve)
            plan.append((self._slots[field], self._salts[field], shape, column.codes, first, len(column.knots)))
            first += len(column.knots) + KNOTS_AT_ONCE
        return np.array(plan, np.uint64).reshape(-1, 6)

    def _plan_reading(self, table: Table) -> _Plan:
        positions, reading, lists = find_columns(table, self._schema, self._labels), [], []
        for field, position in positions.columns.items():
            column = self._schema.columns[field]
            if column.kind == "list":
                lists.append((position, field, self._salts[field], ord(" " if column.spaced else "|")))
            else:
                line = NOT_A_NUMBER if column.dates else self._lines.get(field, NOT_A_NUMBER)
                reading.append((position, self._slots[field], self._salts[field], line))
        if positions.weight >= 0:  # its key goes where the label's then replaces it
            reading.append((positions.weight, self._slots[-1], 0, len(self._lines)))
        if self._labels:
            line = len(self._lines) + 1 if self._schema.label.task == "regression" else NOT_A_NUMBER
            reading.append((positions.label, self._slots[-1], 0, line))
        return _Plan(positions, *(np.array(plan, np.uint64).reshape(-1, 4) for plan in (reading, lists)))


def read_cells(cells: Cells, plan: NDArray[np.uint64], keys: NDArray[np.uint64], numbers: NDArray[np.float64]) -> None:
    read_values(
        cells.text, cells.bounds, cells.firsts, plan, cells.thousands, keys, numbers, cells.scratch, cells.words
    )


def _salts(names: list[str]) -> list[int]:
    """Ids depend on a column's name, not on its position, nor on letter case unless that tells two columns apart."""
    counts = Counter(map(fold, names))
    return [xxh64_intdigest((fold(name) if counts[fold(name)] == 1 else name).encode()) for name in names]
