"""A file divided into pieces of whole rows, which can be read in any order by any worker."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmps.data.cells import Cells
from shmps.data.dialect import MAX_ROW_BYTES, Dialect, sniff
from shmps.data.files import Text
from shmps.data.settings import DataSettings
from shmps.data.threads import map_in_order
from shmps.errors import InputError
from shmps.linux import usable_cpus

_ALWAYS_SCANNED_BYTES = 8 << 20
_SCAN_BYTES = 1 << 18
_PROBES, _PROBE_BYTES = 64, 1 << 14
_SEARCH_BYTES, _SECTION_BYTES = 1 << 19, 32 << 20
TOO_LONG = f"the row is longer than {MAX_ROW_BYTES >> 20} MiB"


class Table(NamedTuple):
    """A delimited text and its pieces.

    Whether a line break ends a row depends on every quote before it. So a file is scanned for its cuts, unless it is
    large and has no quote at all: then each worker finds its own, at the next line break.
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
        return line_start_after(self.text, offset, self.dialect.newline, self.dialect.row_bytes) if piece else offset

    def spans(self, size: int) -> list[tuple[int, int]]:
        """Runs of consecutive pieces of about `size` bytes, each as its first piece and their number."""
        step = max(size // self.piece_bytes, 1)
        return [(piece, min(step, self.pieces - piece)) for piece in range(0, self.pieces, step)]

    def load(self, cells: Cells, piece: int, pieces: int = 1, keep_bad: bool = False) -> None:
        cells.load(self.text, self.dialect, self.keep_empty, self.cut(piece), self.cut(piece + pieces))
        if cells.skipped.count and keep_bad:
            cells.empty_bad()
        elif cells.skipped.count:
            cells.leave_out_bad()


def line_start_after(text: Text, offset: int, newline: str, row_bytes: float) -> int:
    reach = int(2 * row_bytes) + 64
    while (found := text.read(offset, reach).find(ord(newline))) < 0:
        if offset + reach >= text.size:
            return text.size
        if reach > MAX_ROW_BYTES:
            raise InputError(f"{text.locate(offset, newline)}: {TOO_LONG}")
        reach = min(4 * reach, MAX_ROW_BYTES + 1)
    return offset + found + 1


def read_dialect(text: Text, settings: DataSettings, expected: list[str], usual: str) -> Dialect:
    head = text.read(0, 1 << 16)
    while len(head) < min(text.size, 2 * MAX_ROW_BYTES) and max(head.count(b"\n"), head.count(b"\r")) < 8:
        head = text.read(0, 4 * len(head))
    if text.columns is not None:
        row_bytes = max(len(head), 1) / max(head.count(b"\n"), 1)
        return Dialect(",", "\n", "", text.columns, 0, row_bytes, lenient=settings.skip_bad_rows)
    return sniff(bytes(head), len(head) == text.size, text.name, settings, expected, usual)


def divide(
    text: Text,
    dialect: Dialect,
    keep_empty: bool,
    piece_bytes: int,
    known_unquoted: Callable[[Text], bool] = lambda _: False,
) -> Table:
    if text.size > _ALWAYS_SCANNED_BYTES:
        step = (text.size - dialect.start) // _PROBES
        probes = b"".join(text.read(dialect.start + probe * step, _PROBE_BYTES) for probe in range(_PROBES))
        lines = probes.count(ord(dialect.newline))
        if b'"' not in probes and lines > _PROBES and (known_unquoted(text) or not _has_quote(text, dialect.start)):
            return Table(text, dialect, keep_empty, piece_bytes, None, text.size * lines // len(probes))
    return _scan(text, dialect, keep_empty, piece_bytes)


def _has_quote(text: Text, start: int) -> bool:
    def search(section: int) -> bool:
        buffer = bytearray(_SEARCH_BYTES)
        for offset in range(section, min(section + _SECTION_BYTES, text.size), _SEARCH_BYTES):
            length = min(_SEARCH_BYTES, text.size - offset)
            text.read_into(memoryview(buffer)[:length], offset)
            if buffer.find(b'"', 0, length) >= 0:
                return True
        return False

    return any(map_in_order(search, range(start, text.size, _SECTION_BYTES), usable_cpus()))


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
