"""A stretch of a file of lines, read and parsed."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmps.data.dialect import MAX_ROW_BYTES
from shmps.data.features import mix
from shmps.data.labels import show
from shmps.data.lines import parser
from shmps.data.lines.directory import Directory
from shmps.data.lines.table import LineTable
from shmps.data.pieces import TOO_LONG
from shmps.data.skipped import Skipped
from shmps.errors import InputError

UNNAMED = "features"  # libsvm's one field, and Vowpal Wabbit's default namespace, which has no name in the files

_PADDING = 128  # kernels load whole words and vectors past the end
_SYNTAXES = {"libsvm": parser.LIBSVM, "libffm": parser.LIBFFM, "vw": parser.VW}
_FEATURES = {"libsvm": "index:value", "libffm": "field:index:value"}
_PROBLEMS = {
    parser.BAD_LABEL: "the label {word} is not a number",
    parser.BAD_WEIGHT: "the weight {word} is not a number from 0 up",
    parser.BAD_HEAD: "expected only a label, a weight and a tag before the first |, found {word}",
    parser.BAD_FEATURE: "expected {feature}, found {word}",
    parser.BAD_VALUE: "expected a number, with a point for its decimals, in {word}",
    parser.NO_BAR: "expected a | before the features",
}


class Lines:
    """Row r has the features from ends[r - 1] to ends[r]. Each load reuses the arrays."""

    def __init__(self, format: str, fields: Mapping[str, int], other: int) -> None:
        """`fields` numbers the namespaces or fields by name, and any that it lacks gets the number `other`."""
        self._format, self._syntax = format, _SYNTAXES[format]
        self._salts = Directory(salts_of(format, list(fields)))
        self._salt_fields = np.append(np.array([*fields.values()])[self._salts.order], other).astype(np.uint16)
        self._report = np.zeros(2, np.int64)
        self._allocate(0)

    def load(self, table: LineTable, piece: int, pieces: int, skipped: Skipped, may_skip: bool, labels: bool) -> None:
        """Where `labels` are wanted, rows without one are left out, as are bad rows. Otherwise bad rows are emptied."""
        self._table, self._start = table, table.cut(piece)
        length = max(min(table.cut(piece + pieces), table.text.size) - self._start, 0)
        if length + _PADDING > len(self.text):
            self._allocate(length + length // 4)
        table.text.read_into(self.text.data[:length], self._start)
        self.text[length], self.length = ord("\n"), length
        if length > MAX_ROW_BYTES:
            self._check_lengths()
        salts = self._salts.keys, self._salts.starts, self._salt_fields
        outputs: list[Any] = [*self._features, *self._rows, self._report]
        parser.parse_lines(self.text, length + 1, self._syntax, *salts, self._bounds, *outputs)
        count, self.valued = self._report.tolist()
        self.ends, self.places, self.labels, self.weights, faults = (array[:count] for array in self._rows)
        self.keys, self.values, self.fields = (array[: self.ends[-1] if count else 0] for array in self._features)
        bad = faults != 0
        if np.count_nonzero(bad):
            row = int(bad.argmax())
            skipped.add(self.complaint(row, self._problem(row, int(faults[row]))), may_skip, int(bad.sum()))
        self.leave_out(bad | np.isnan(self.labels) if labels else bad, keep_rows=not labels)

    def leave_out(self, unwanted: NDArray[np.bool_], keep_rows: bool = False) -> None:
        if not np.count_nonzero(unwanted):
            return
        lengths = np.diff(self.ends, prepend=np.uint32(0))
        kept = np.repeat(~unwanted, lengths)
        self.keys, self.values, self.fields = self.keys[kept], self.values[kept], self.fields[kept]
        self.ends = np.cumsum(lengths * ~unwanted, dtype=np.uint32)
        if not keep_rows:
            rows = self.ends, self.places, self.labels, self.weights
            self.ends, self.places, self.labels, self.weights = (array[~unwanted] for array in rows)

    def label(self, row: int) -> str:
        return repr(float(self.labels[row])).removesuffix(".0")

    def offset(self, row: int) -> int:
        """In the file."""
        return self._start + int(self.places[row])

    def complaint(self, row: int, problem: str) -> Callable[[], str]:
        return partial(self._table.complain, self.offset(row), problem)

    def _problem(self, row: int, fault: int) -> str:
        rest = self.text[self.places[row] : self.length + 1][:100].tobytes().decode(errors="replace")
        word, format = re.split(r"[ \t\r\n]", rest.lstrip())[0], self._format
        if fault == parser.BAD_LABEL and re.fullmatch(r"[-+\d.]+(,[-+\d.]+)+", word):
            return f"the label {show(word)} has a comma: a row has one label, with a point for its decimals"
        return _PROBLEMS[fault].format(word=show(word), feature=_FEATURES.get(format)) + f" (read as {format})"

    def _check_lengths(self) -> None:
        text = self.text[: self.length + 1]
        breaks = np.flatnonzero((text == ord("\n")) | (text == ord("\r")))
        if (lengths := np.diff(breaks, prepend=0)).max() > MAX_ROW_BYTES:
            offset = self._start + int(breaks[lengths.argmax()]) - 1
            raise InputError(self._table.complain(offset, TOO_LONG))

    def _allocate(self, length: int) -> None:
        """A row or a feature takes at least two bytes. Pages that are never written cost nothing."""
        self.text = np.zeros(length + _PADDING, np.uint8)
        self._bounds = np.empty(length + _PADDING, np.uint32)
        most = length // 2 + _PADDING
        self._features: list[Any] = [np.empty(most, kind) for kind in (np.uint64, np.float64, np.uint16)]
        kinds = np.uint32, np.uint32, np.float64, np.float64, np.uint8
        self._rows: list[Any] = [np.empty(most, kind) for kind in kinds]


def salts_of(format: str, names: list[str]) -> NDArray[np.uint64]:
    """What the parser makes of these namespaces or fields."""
    codes = np.zeros(len(names), np.uint64)
    for number, name in enumerate(names):
        if format == "libffm":
            codes[number] = int(name) % 2**64
        elif name != UNNAMED:
            spelled = name.removeprefix("|").encode()
            for word in np.frombuffer(spelled + bytes(-len(spelled) % 8), "<u8"):
                codes[number] = mix(codes[number : number + 1])[0] ^ word  # type: ignore[arg-type,index]
    return mix(codes ^ parser.SALT)  # type: ignore[arg-type,return-value]
