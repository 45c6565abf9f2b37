"""A stretch of a file, read and split into rows of cells."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shmps.data import tokenizer
from shmps.data.dialect import MAX_ROW_BYTES, Dialect
from shmps.data.files import Text
from shmps.data.skipped import Skipped
from shmps.errors import InputError

_PADDING = 128  # kernels load whole words and vectors past the end
_UNCLOSED = "a quote opens a cell, and none closes it"


class Cells:
    """Cell c of row r is text[bounds[k] : bounds[k + 1] - 1], where k = firsts[r] + c. Each load reuses the arrays."""

    def __init__(self) -> None:
        self.count = self.length = 0
        self.skipped = Skipped()
        self._report = np.zeros(4, np.int64)
        self.words = np.zeros((2, 64), np.uint64)
        self._allocate(0)

    def load(self, text: Text, dialect: Dialect, keep_empty: bool, start: int, stop: int, partial: bool = False) -> int:
        """Take the rows between two offsets, and return their bytes. With `partial`, a row may run on past `stop`.

        Where the dialect lets bad rows be skipped, `leave_out_bad` or `empty_bad` must follow before cells are read.
        """
        self._source, self._dialect, self._start, self.skipped = text, dialect, start, Skipped()
        self.thousands = ord(dialect.thousands or "\0")
        length = max(min(stop, text.size) - start, 0)
        if length > 4 * MAX_ROW_BYTES:
            raise self._too_long(0)
        if length + len(dialect.names) + _PADDING > len(self.text):
            self._allocate(length + length // 2 + len(dialect.names))
        text.read_into(self.text.data[:length], start)
        if not partial:
            self.text[length] = ord(dialect.newline)  # the last line may lack its own; otherwise this adds a blank one
            length += 1
        self.length = length
        used = self._split(keep_empty, partial)
        if length > MAX_ROW_BYTES:
            self._check_lengths(length - (not partial))
        return min(used, stop - start)

    def leave_out_bad(self) -> None:
        good = self.firsts[: self.count][self.firsts[: self.count] < tokenizer.MARKED]
        self.count = len(good)
        self.firsts[: self.count] = good

    def empty_bad(self) -> None:
        """Give the bad rows cells of no length."""
        spare, columns, firsts = self.length + 1, len(self._dialect.names), self.firsts[: self.count]
        self.bounds[spare : spare + columns + 1] = np.arange(columns + 1)
        firsts[firsts >= tokenizer.MARKED] = spare

    def _split(self, keep_empty: bool, partial: bool) -> int:
        dialect, quoted = self._dialect, set[int]()
        marks, columns = (ord(dialect.separator), ord(dialect.newline)), len(dialect.names)
        self._report[3] = dialect.lenient
        while True:
            status = tokenizer.split_cells(
                self.text, self.length, *marks, columns, keep_empty, self.bounds, self.firsts, self._report
            )
            self.count, used, cells, _ = self._report.tolist()
            if status == tokenizer.WRONG_WIDTH:
                raise self._error(used, f"expected {columns} cells, found {cells}")
            hopeless = not partial or (dialect.lenient and self.length - used > MAX_ROW_BYTES)
            if status != tokenizer.STRAY_QUOTE and not (used < self.length and hopeless):
                break
            if not dialect.lenient:
                raise self._error(used, _UNCLOSED)
            self._spoil_line(used)
            quoted.add(used)
        if cells:
            bad = np.flatnonzero(self.firsts[: self.count] >= tokenizer.MARKED)
            offset = int(self.row_offsets()[bad[0]])
            problem = _UNCLOSED if offset - self._start in quoted else f"expected {columns} cells, found {cells}"
            source = self._source
            self.skipped.add(lambda: f"{source.locate(offset, dialect.newline)}: {problem}", True, len(bad))
        return int(used)

    def _spoil_line(self, start: int) -> None:
        """Make a line into one cell without quotes, so that it is a bad row and the next line starts another."""
        line = self.text[start : self.length].tobytes().find(ord(self._dialect.newline))
        if line <= 0:
            raise self._too_long(start)
        self.text[start : start + line] = ord("y" if self._dialect.separator == "x" else "x")

    def row_offsets(self) -> NDArray[np.int64]:
        """Where each row starts in the file."""
        return self.bounds[self.firsts[: self.count] % tokenizer.MARKED].astype(np.int64) + self._start

    def locator(self, row: int) -> Callable[[], str]:
        """Gives the row's file and line, also after another load."""
        return partial(self._source.locate, self._start + int(self.bounds[self.firsts[row]]), self._dialect.newline)

    def locate(self, row: int) -> str:
        return self.locator(row)()

    def cell(self, row: int, column: int) -> str:
        first = int(self.firsts[row]) + column
        cell = self.text[self.bounds[first] : self.bounds[first + 1] - 1].tobytes().decode(errors="replace").strip()
        return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell

    def _allocate(self, length: int) -> None:
        self.text = np.zeros(length + _PADDING, np.uint8)
        self.scratch = np.zeros(length + _PADDING, np.uint8)
        self.bounds = np.empty(length + _PADDING, np.uint32)
        self.firsts = np.empty(length + _PADDING, np.uint32)

    def _check_lengths(self, length: int) -> None:
        starts = np.concatenate([[0], self.row_offsets() - self._start, [length]])
        if (longest := np.diff(starts)).max() > MAX_ROW_BYTES:
            raise self._too_long(int(starts[longest.argmax()]))

    def _too_long(self, offset: int) -> InputError:
        return self._error(offset, f"the row is longer than {MAX_ROW_BYTES >> 20} MiB, or a quote is never closed")

    def _error(self, offset: int, problem: str) -> InputError:
        return InputError(f"{self._source.locate(self._start + offset, self._dialect.newline)}: {problem}")
