"""A bounded sample of rows, spread evenly over the files."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.cells import Cells
from shmps.data.encoder import read_cells
from shmps.data.features import NOT_A_NUMBER
from shmps.data.pieces import Table
from shmps.data.positions import find_all
from shmps.data.targets import MAX_CLASSES, LabelSample, Spelling
from shmps.data.threads import map_in_order
from shmps.linux import usable_cpus

_CELLS, _MOST_CELLS = 750_000, 8_000_000
_FEWEST_ROWS, _MOST_ROWS = 1_000, 60_000
_MOST_SPELLINGS = 50
_SPAN_BYTES = 1 << 19


class Part(NamedTuple):
    """Consecutive rows of the sample, as text."""

    table: int
    cells: Cells
    positions: list[int]  # of the sample's columns


class Sample(NamedTuple):
    keys: NDArray[np.uint64]  # (columns, rows): equal for equal words, and 0 where missing
    numbers: NDArray[np.float64]  # (columns, rows): NaN where the cell is no number
    labels: LabelSample
    parts: list[Part]
    edges: NDArray[np.int64]  # the first row of each part

    def texts(self, column: int, most: int) -> list[str]:
        """Some cells that are not missing, from all over the sample."""
        rows = np.flatnonzero(self.keys[column])
        rows = rows[np.arange(most) * len(rows) // most] if len(rows) > most else rows
        numbers = self.edges.searchsorted(rows, side="right") - 1
        places = zip(numbers.tolist(), (rows - self.edges[numbers]).tolist(), strict=True)
        return [self.parts[part].cells.cell(row, self.parts[part].positions[column]) for part, row in places]


def draw_sample(tables: list[Table], names: list[str], label: str) -> Sample:
    wanted, parts, blocks = [*names, label], [], []
    spellings: dict[int, Spelling] = {}
    plans: dict[tuple[str, ...], tuple[list[int], NDArray[np.uint64]]] = {}
    for number, piece, pieces in _choose(tables):
        table, cells = tables[number], Cells()
        if table.dialect.names not in plans:
            positions = find_all(wanted, table.dialect.names, table.text.name)
            plans[table.dialect.names] = positions, _plan(positions)
        positions, plan = plans[table.dialect.names]
        table.load(cells, piece, pieces)
        keys, numbers = np.empty((cells.count, len(wanted)), np.uint64), np.empty((len(wanted), cells.count))
        read_cells(cells, plan, keys, numbers)
        if len(spellings) < _MOST_SPELLINGS:
            spellings |= _spell(cells, positions[-1], keys[:, -1], spellings, _MOST_SPELLINGS)
        parts.append(Part(number, cells, positions))
        blocks.append((np.ascontiguousarray(keys.T), numbers))
    all_keys, all_numbers = (np.hstack(arrays) for arrays in zip(*blocks, strict=True))
    labels = LabelSample(all_keys[-1], all_numbers[-1], spellings, partial(_scan_labels, tables, label, spellings))
    edges = np.cumsum([0] + [part.cells.count for part in parts[:-1]])
    return Sample(all_keys[:-1], all_numbers[:-1], labels, parts, edges)


def _choose(tables: list[Table]) -> list[tuple[int, int, int]]:
    """Each span as its table's number, its first piece and how many it has."""
    columns = len(tables[0].dialect.names)
    wanted = min(max(_CELLS // columns, _FEWEST_ROWS), _MOST_ROWS, _MOST_CELLS // columns)
    pieces = [(number, piece, 1) for number, table in enumerate(tables) for piece in range(table.pieces)]
    count = max(len(pieces) * wanted // sum(table.rows for table in tables), 2)
    if count >= len(pieces):
        return [(number, *span) for number, table in enumerate(tables) for span in table.spans(_SPAN_BYTES)]
    return [pieces[number] for number in np.linspace(0, len(pieces) - 1, count).round().astype(int)]


def _scan_labels(tables: list[Table], label: str, known: dict[int, Spelling]) -> Iterator[dict[int, Spelling]]:
    """The spellings of the label found so far, after each stretch of the files."""
    spellings, idle = dict(known), [Cells() for _ in range(usable_cpus())]

    def read(span: tuple[Table, int, int]) -> dict[int, Spelling]:
        table, cells = span[0], idle.pop()
        try:
            position = find_all([label], table.dialect.names, table.text.name)[0]
            table.load(cells, *span[1:])
            keys = np.empty((cells.count, 1), np.uint64)
            read_cells(cells, np.array([[position, 0, 0, NOT_A_NUMBER]], np.uint64), keys, np.empty((0, 0)))
            return _spell(cells, position, keys[:, 0], spellings, MAX_CLASSES + 1)
        finally:
            idle.append(cells)

    spans = [(table, *span) for table in tables for span in table.spans(_SPAN_BYTES)]
    for found in map_in_order(read, spans, min(len(idle), len(spans))):
        for key, spelling in found.items():
            spellings.setdefault(key, spelling)
        yield spellings


def _spell(
    cells: Cells, position: int, keys: NDArray[np.uint64], known: dict[int, Spelling], most: int
) -> dict[int, Spelling]:
    """The labels that are not `known`, in the order of their first rows."""
    distinct, rows = np.unique(keys, return_index=True)
    firsts = [pair for pair in sorted(zip(rows.tolist(), distinct.tolist(), strict=True)) if pair[1] not in known]
    return {key: Spelling(cells.cell(row, position), cells.locator(row)) for row, key in firsts[:most]}


def _plan(positions: list[int]) -> NDArray[np.uint64]:
    """Every column as a number, and the label once more as a category."""
    plan = [(position, slot, 0, slot) for slot, position in enumerate(positions)]
    return np.array([*plan, (positions[-1], len(positions) - 1, 0, NOT_A_NUMBER)], np.uint64)
