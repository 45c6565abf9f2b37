"""A bounded sample of rows, spread evenly over the files."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.cells import Cells
from shmps.data.encoder import find_column, read_cells
from shmps.data.features import NOT_A_NUMBER
from shmps.data.pieces import Table
from shmps.data.targets import LabelSample, Spelling

_CELLS, _MOST_CELLS = 750_000, 8_000_000
_FEWEST_ROWS, _MOST_ROWS = 1_000, 60_000
_MOST_SPELLINGS = 50


class Sample(NamedTuple):
    keys: NDArray[np.uint64]  # (columns, rows): equal for equal words, and 0 where missing
    numbers: NDArray[np.float64]  # (columns, rows): NaN where the cell is no number
    labels: LabelSample


def draw_sample(tables: list[Table], names: list[str], label: str) -> Sample:
    columns = len(tables[0].dialect.names)
    wanted = min(max(_CELLS // columns, _FEWEST_ROWS), _MOST_ROWS, _MOST_CELLS // columns)
    pieces = _all_pieces(tables)
    count = min(max(len(pieces) * wanted // sum(table.rows for table in tables), 2), len(pieces))
    chosen = [pieces[number] for number in np.linspace(0, len(pieces) - 1, count).round().astype(int)]
    spellings: dict[int, Spelling] = {}
    keys, numbers = zip(*_read(chosen, names, label, spellings), strict=True)
    all_keys, all_numbers = np.hstack([np.ascontiguousarray(part.T) for part in keys]), np.hstack(numbers)
    labels = LabelSample(all_keys[-1], all_numbers[-1], spellings, partial(_scan_labels, tables, label))
    return Sample(all_keys[:-1], all_numbers[:-1], labels)


def _scan_labels(tables: list[Table], label: str) -> Iterator[dict[int, Spelling]]:
    """The spellings of the label found so far, after each piece of the files."""
    spellings: dict[int, Spelling] = {}
    return (spellings for _ in _read(_all_pieces(tables), [], label, spellings))


def _all_pieces(tables: list[Table]) -> list[tuple[Table, int]]:
    return [(table, piece) for table in tables for piece in range(table.pieces)]


def _read(
    pieces: list[tuple[Table, int]], names: list[str], label: str, spellings: dict[int, Spelling]
) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.float64]]]:
    cells, plans = Cells(), {}
    for table, piece in pieces:
        if table.dialect.names not in plans:
            plans[table.dialect.names] = _plan(table, names, label)
        plan = plans[table.dialect.names]
        cells.load(table.text, table.dialect, table.keep_empty, table.cut(piece), table.cut(piece + 1))
        keys, numbers = np.empty((cells.count, len(names) + 1), np.uint64), np.empty((len(names) + 1, cells.count))
        read_cells(cells, plan, keys, numbers)
        if len(spellings) < _MOST_SPELLINGS or not names:
            distinct, rows = np.unique(keys[:, -1], return_index=True)
            for key, row in zip(distinct.tolist(), rows.tolist(), strict=True):
                if key not in spellings:
                    spellings[key] = Spelling(cells.cell(row, int(plan[-1, 0])), cells.locator(row))
        yield keys, numbers


def _plan(table: Table, names: list[str], label: str) -> NDArray[np.uint64]:
    """Every column as a number, and the label once more as a category."""
    known = {name: position for position, name in enumerate(table.dialect.names)}
    positions = [known.get(name) or find_column(name, table.dialect.names, table.text.name) for name in [*names, label]]
    plan = [(position, slot, 0, slot) for slot, position in enumerate(positions)]
    return np.array([*plan, (positions[-1], len(names), 0, NOT_A_NUMBER)], np.uint64)
