"""A file divided into pieces of whole rows, which can be read in any order by any worker."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.cells import Cells
from shmps.data.dialect import MAX_ROW_BYTES, Dialect, sniff
from shmps.data.files import Text
from shmps.data.settings import DataSettings

_ALWAYS_SCANNED_BYTES = 8 << 20
_SCAN_BYTES = 1 << 18
_PROBES, _PROBE_BYTES = 64, 1 << 14
_WITNESSES = 4


class Table(NamedTuple):
    """A delimited text and its pieces.

    Whether a line break ends a row depends on every quote before it. So a file is scanned for its cuts, unless it is
    large and shows no quotes: then each worker finds its own, at lines that are plainly rows. That guess is checked,
    since the piece before a wrong cut would end inside quotes.
    """

    text: Text
    dialect: Dialect
    keep_empty: bool  # a row of nothing but separators is data, not a spreadsheet's blank row
    piece_bytes: int
    cuts: NDArray[np.int64] | None
    rows: int  # exact if scanned

    @property
    def pieces(self) -> int:
        if self.cuts is None:
            return -((self.dialect.start - self.text.size) // self.piece_bytes)
        return len(self.cuts) - 1

    def cut(self, piece: int) -> int:
        """Where a piece starts, and the one before it stops."""
        if self.cuts is not None:
            return int(self.cuts[piece])
        offset = self.dialect.start + piece * self.piece_bytes
        return self._row_start_after(offset) if piece else offset

    def _row_start_after(self, offset: int) -> int:
        newline = self.dialect.newline.encode()
        reach = int(self.dialect.row_bytes * 2 * _WITNESSES) + 64
        while True:
            window = self.text.read(offset, reach)
            lines = window.split(newline)
            at, plain = offset + len(lines[0]) + 1, 0
            for line in lines[1:-1]:
                plain = plain + 1 if _is_plain_row(line, self.dialect) else 0
                if plain == _WITNESSES:
                    return at
                at += len(line) + 1
            if len(window) < reach:
                return self.text.size
            if reach >= MAX_ROW_BYTES:  # as many lines on as witnesses would take, so that cuts stay in order
                return offset + sum(len(line) + 1 for line in lines[:-1][:_WITNESSES])
            reach = min(4 * reach, MAX_ROW_BYTES)


def _is_plain_row(line: bytes | bytearray, dialect: Dialect) -> bool:
    return line.count(ord(dialect.separator)) == len(dialect.names) - 1 and b'"' not in line


def read_dialect(text: Text, settings: DataSettings, expected: list[str], usual: str) -> Dialect:
    head = text.read(0, 1 << 16)
    while len(head) < min(text.size, 2 * MAX_ROW_BYTES) and max(head.count(b"\n"), head.count(b"\r")) < 8:
        head = text.read(0, 4 * len(head))
    if text.columns is not None:
        return Dialect(",", "\n", "", text.columns, 0, max(len(head), 1) / max(head.count(b"\n"), 1))
    return sniff(bytes(head), len(head) == text.size, text.name, settings, expected, usual)


def divide(text: Text, dialect: Dialect, keep_empty: bool, piece_bytes: int) -> Table:
    if text.size > _ALWAYS_SCANNED_BYTES:
        step = (text.size - dialect.start) // _PROBES
        probes = b"".join(text.read(dialect.start + probe * step, _PROBE_BYTES) for probe in range(_PROBES))
        lines = probes.count(ord(dialect.newline))
        first_lines = probes[:_PROBE_BYTES].split(dialect.newline.encode())[:-1]
        if b'"' not in probes and lines > _PROBES and all(_is_plain_row(line, dialect) for line in first_lines):
            return Table(text, dialect, keep_empty, piece_bytes, None, text.size * lines // len(probes))
    return _scan(text, dialect, keep_empty, piece_bytes)


def _scan(text: Text, dialect: Dialect, keep_empty: bool, piece_bytes: int) -> Table:
    cells = Cells()
    cuts: list[int] = []
    offset, reach, rows = dialect.start, _SCAN_BYTES, 0
    while offset < text.size:
        stop = min(offset + reach, text.size)
        used = cells.load(text, dialect, keep_empty, offset, stop, partial=stop < text.size)
        starts = cells.row_offsets()
        numbers = starts // piece_bytes
        cuts += starts[np.diff(numbers, prepend=cuts[-1] // piece_bytes if cuts else -1) > 0].tolist()
        offset, rows = offset + used, rows + cells.count
        reach = _SCAN_BYTES if used else 2 * reach
    return Table(text, dialect, keep_empty, piece_bytes, np.array([*cuts, text.size], np.int64), rows)
