"""Pieces of text to rows of feature ids."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from shmps.data.cells import Cells
from shmps.data.dialect import find_name, fold
from shmps.data.features import BINS, CURVE, EXTENDED_CURVE, KNOTS_AT_ONCE, NOT_A_NUMBER, place_numbers, read_values
from shmps.data.labels import class_of, is_number, normalize, show
from shmps.data.pieces import Table
from shmps.data.rows import Rows
from shmps.data.schema import Schema
from shmps.errors import InputError


class Encoder:
    """Encodes pieces by one schema. It reuses its buffers, so each thread needs its own."""

    def __init__(self, schema: Schema, labels: bool) -> None:
        self._schema, self._labels = schema, labels
        self._cells = Cells()
        self._plans: dict[tuple[str, ...], NDArray[np.uint64]] = {}
        self._class_of_key: dict[int, int] = {}
        self._slots = np.cumsum([0] + [column.width for column in schema.columns]).tolist()
        self._salts = _salts([column.name for column in schema.columns])
        self._numeric = [field for field, column in enumerate(schema.columns) if column.kind != "category"]
        padding = (np.inf,) * KNOTS_AT_ONCE
        self._knots = np.array([knot for field in self._numeric for knot in schema.columns[field].knots + padding])
        self._placement = self._plan_placement()
        self._numbers = np.empty((len(self._numeric) + 1, 0))
        self._below = np.empty(0, np.int64)

    def append(self, rows: Rows, table: Table, piece: int, pieces: int = 1) -> None:
        """Add the rows of some consecutive pieces to `rows`."""
        cells, dialect = self._cells, table.dialect
        cells.load(table.text, dialect, table.keep_empty, table.cut(piece), table.cut(piece + pieces))
        if len(self._below) < cells.count:
            self._numbers = np.empty((len(self._numbers), 2 * cells.count))
            self._below = np.empty(2 * cells.count, np.int64)
        keys, values, labels, _ = rows.extend(cells.count)
        if dialect.names not in self._plans:
            self._plans[dialect.names] = self._plan_reading(table)
        read_cells(cells, self._plans[dialect.names], keys, self._numbers)
        place_numbers(self._numbers, self._placement, self._knots, keys, values, self._below)
        if self._labels and self._schema.label.task == "binary":
            self._read_classes(table, keys[:, -1].copy(), labels)
        elif self._labels:
            self._read_amounts(table, self._numbers[-1, : cells.count], labels)

    def _plan_placement(self) -> NDArray[np.uint64]:
        curve = EXTENDED_CURVE if self._schema.label.task == "regression" else CURVE
        plan, first = [], 0
        for field in self._numeric:
            column = self._schema.columns[field]
            shape = BINS if column.kind == "bins" else curve
            plan.append((self._slots[field], self._salts[field], shape, column.codes, first, len(column.knots)))
            first += len(column.knots) + KNOTS_AT_ONCE
        return np.array(plan, np.uint64).reshape(-1, 6)

    def _plan_reading(self, table: Table) -> NDArray[np.uint64]:
        *positions, label = find_columns(table, self._schema, self._labels)
        numbers = {field: number for number, field in enumerate(self._numeric)}
        plan = [
            (position, self._slots[field], self._salts[field], numbers.get(field, NOT_A_NUMBER))
            for field, position in enumerate(positions)
        ]
        if self._labels:
            number = NOT_A_NUMBER if self._schema.label.task == "binary" else len(numbers)
            plan.append((label, self._slots[-1], 0, number))
        return np.array(plan, np.uint64)

    def _read_classes(self, table: Table, keys: NDArray[np.uint64], labels: NDArray[np.float64]) -> None:
        """Each spelling of a label is looked at once, and known by its key from then on."""
        found_as = np.zeros(len(keys), np.uint8)  # 1 + the class
        for key, number in self._class_of_key.items():
            found_as += (keys == key).view(np.uint8) << number
        while np.count_nonzero(found_as) < len(keys):
            row = int(found_as.argmin())
            classes, label = self._schema.label.classes, self._label(table, row)
            found = class_of(label, classes)
            if found is None:
                problem = f"the label {show(label)} is neither {show(classes[0])} nor {show(classes[1])}"
                advice = "; to predict numbers, train with task regression" if is_number(normalize(label)) else ""
                raise InputError(f"{self._cells.locate(row)}: {problem}{advice}")
            self._class_of_key[int(keys[row])] = found
            found_as[keys == keys[row]] = 1 + found
        labels[:] = found_as >> 1

    def _read_amounts(self, table: Table, numbers: NDArray[np.float64], labels: NDArray[np.float64]) -> None:
        if (words := np.isnan(numbers)).any():
            row = int(words.argmax())
            raise InputError(f"{self._cells.locate(row)}: the label {show(self._label(table, row))} is not a number")
        labels[:] = numbers

    def _label(self, table: Table, row: int) -> str:
        label = self._cells.cell(row, int(self._plans[table.dialect.names][-1, 0]))
        if not normalize(label):
            raise InputError(f"{self._cells.locate(row)}: the label {self._schema.label.name!r} is missing")
        return label


def read_cells(cells: Cells, plan: NDArray[np.uint64], keys: NDArray[np.uint64], numbers: NDArray[np.float64]) -> None:
    read_values(
        cells.text, cells.bounds, cells.firsts, plan, cells.thousands, keys, numbers, cells.scratch, cells.words
    )


def find_column(name: str, names: Sequence[str], file: str) -> int:
    position = find_name(name, names)
    if position is None:
        listed = ", ".join(map(show, names[:20])) + (", ..." if len(names) > 20 else "")
        advice = " (if that row is data, set no_header)" if name.isdecimal() and "0" not in names else ""
        raise InputError(f"{file} has no column {name!r}; its columns are {listed}{advice}")
    return position


def lacks_label(names: Sequence[str], schema: Schema, numbered: bool) -> bool:
    if numbered:
        return len(names) == len(schema.columns) + len(schema.ignored)
    return find_name(schema.label.name, names) is None


def find_columns(table: Table, schema: Schema, labels: bool) -> list[int]:
    """Where this file has each of the schema's columns, and lastly the label, or -1 if that is not wanted."""
    names, file = table.dialect.names, table.text.name
    if schema.settings.no_header and table.text.columns is None:
        width = len(schema.columns) + len(schema.ignored) + 1
        if not labels and lacks_label(names, schema, numbered=True):
            names = tuple(name for name in map(str, range(width)) if name != schema.label.name)
        elif len(names) != width:
            raise InputError(f"{file} has {len(names)} columns, but the training data has {width} with its label")
    known = {name: position for position, name in enumerate(names)}
    positions = [known.get(column.name) or find_column(column.name, names, file) for column in schema.columns]
    return [*positions, find_column(schema.label.name, names, file) if labels else -1]


def _salts(names: list[str]) -> list[int]:
    """Ids depend on a column's name, not on its position, nor on letter case unless that tells two columns apart."""
    counts = Counter(map(fold, names))
    return [xxh64_intdigest((fold(name) if counts[fold(name)] == 1 else name).encode()) for name in names]
