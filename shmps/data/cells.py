"""A stretch of a file, read and split into rows of cells."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shmps.data import tokenizer
from shmps.data.dialect import MAX_ROW_BYTES, Dialect
from shmps.data.files import Text
from shmps.errors import InputError

_PADDING = 128  # kernels load whole words and vectors past the end


class Cells:
    """Cell c of row r is text[bounds[k] : bounds[k + 1] - 1], where k = firsts[r] + c. Each load reuses the arrays."""

    def __init__(self) -> None:
        self.count = 0
        self._report = np.zeros(3, np.int64)
        self.words = np.zeros((2, 64), np.uint64)
        self._allocate(0)

    def load(self, text: Text, dialect: Dialect, keep_empty: bool, start: int, stop: int, partial: bool = False) -> int:
        """Take the rows between two offsets, and return their bytes. With `partial`, a row may run on past `stop`."""
        self._source, self._dialect, self._start = text, dialect, start
        self.thousands = ord(dialect.thousands or "\0")
        length = max(min(stop, text.size) - start, 0)
        if length > 4 * MAX_ROW_BYTES:
            raise self._too_long(0)
        if length + _PADDING > len(self.text):
            self._allocate(2 * length)
        text.read_into(self.text.data[:length], start)
        separator, newline, columns = ord(dialect.separator), ord(dialect.newline), len(dialect.names)
        if not partial:
            self.text[length] = newline  # the last line may lack its own; otherwise this adds a blank one
            length += 1
        status = tokenizer.split_cells(
            self.text, length, separator, newline, columns, keep_empty, self.bounds, self.firsts, self._report
        )
        self.count, used, cells = self._report.tolist()
        if status == tokenizer.WRONG_WIDTH:
            raise self._error(used, f"expected {columns} cells, found {cells}")
        if status == tokenizer.STRAY_QUOTE or (used < length and not partial):
            raise self._error(used, "a quote opens a cell, and none closes it")
        if length > MAX_ROW_BYTES:
            self._check_lengths(length)
        return min(used, stop - start)

    def row_offsets(self) -> NDArray[np.int64]:
        """Where each row starts in the file."""
        return self.bounds[self.firsts[: self.count]].astype(np.int64) + self._start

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
