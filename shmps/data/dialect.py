"""How a delimited file is written, worked out from its beginning: separator, header, titles and number marks."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from shmps.data.settings import DataSettings
from shmps.errors import InputError

MAX_ROW_BYTES = 4 << 20
MAX_COLUMNS = 50_000
_SEPARATORS = "\t;|,"  # on a tie the first wins, since commas also occur in numbers and prose
_ROWS_EXAMINED = 100

_COMMA_DECIMAL = re.compile(r"\d+,(\d\d?|\d{4,})|(0|\d{4,}),\d+|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2,}")
_TWO_POINTS = re.compile(r"\.\d{3}\.")
_EITHER = re.compile(r"\d{1,3},\d{3}")
_ORNAMENTS = " +-()$€£¥%\N{MINUS SIGN}\xa0"
_SWAP_MARKS = str.maketrans(".,", ",.")


class Dialect(NamedTuple):
    separator: str
    newline: str
    thousands: str  # the mark that groups digits, or "" if both marks are decimal marks
    names: tuple[str, ...]
    start: int  # the offset of the first row of data
    row_bytes: float  # mean length of the first rows
    titles: int = 0  # rows of text above the table
    date_order: str = ""  # dmy or mdy, if that is known
    lenient: bool = False  # bad rows are skipped


class _Row(NamedTuple):
    cells: list[str]
    start: int
    stop: int


def fold(name: str) -> str:
    return name.strip().casefold()


def find_name(name: str, names: Sequence[str]) -> int | None:
    """The position of a column, whatever its letter case unless that tells two columns apart."""
    if name in names:
        return names.index(name)
    return next((position for position, other in enumerate(names) if fold(other) == fold(name)), None)


def distinct_names(cells: Sequence[str]) -> tuple[str, ...]:
    """Column names, with the second `a` called `a.1`."""
    seen: Counter[str] = Counter()
    names = []
    for name in map(str.strip, cells):
        names.append(f"{name}.{seen[name]}" if name and seen[name] else name)
        seen[name] += 1
    return tuple(names)


def sniff(head: bytes, whole: bool, file: str, settings: DataSettings, expected: Sequence[str], usual: str) -> Dialect:
    """Read the dialect from `head`, which is the `whole` file or not. The header is the row with `expected` names.

    `usual` is the thousands mark to assume where the file leaves that open.
    """
    if b"\0" in head[:1024].partition(b"\n")[0]:
        raise InputError(f"{file} is not UTF-8 text: save it as CSV in UTF-8, gzipped or not, or as Parquet")
    newline = "\r" if head.count(b"\r") > 2 * head.count(b"\n") else "\n"
    lines = head.split(newline.encode(), 20 * _ROWS_EXAMINED)
    if not whole or len(lines) > 20 * _ROWS_EXAMINED:
        lines.pop()
    wanted = {fold(name) for name in expected}
    separator, rows = _best_split(head, lines, _candidates(settings), set() if settings.no_header else wanted)
    if not rows:
        raise InputError(f"{file} is empty" if whole else f"{file} has a row longer than {MAX_ROW_BYTES >> 20} MiB")
    titles = _count_titles(rows) if settings.no_header else _find_header(rows, wanted)
    first = rows[titles]
    if len(first.cells) > MAX_COLUMNS:
        raise InputError(f"{file} has {len(first.cells):,} columns, and the limit is {MAX_COLUMNS:,}")
    if settings.no_header:
        names, start, body = tuple(map(str, range(len(first.cells)))), first.start, rows[titles:]
    else:
        names, start, body = distinct_names(first.cells), first.stop, rows[titles + 1 :]
    row_bytes = (rows[-1].stop - start) / len(body) if body else first.stop - first.start
    thousands = _thousands(body, separator, file, settings, usual)
    return Dialect(separator, newline, thousands, names, start, row_bytes, titles, lenient=settings.skip_bad_rows)


def _candidates(settings: DataSettings) -> str:
    if settings.separator is None:
        return _SEPARATORS
    separator = {"tab": "\t", "\\t": "\t", "space": " "}.get(settings.separator.lower(), settings.separator)
    if len(separator.encode()) != 1 or separator in '"\r\n\0':
        raise InputError(f"separator must be one ASCII character or 'tab', not {settings.separator!r}")
    return separator


def _best_split(head: bytes, lines: list[bytes], candidates: str, wanted: set[str]) -> tuple[str, list[_Row]]:
    """A separator that does not occur gives rows of one cell, so it cannot beat one that gives wider rows."""
    tables = {separator: _split(lines, separator) for separator in candidates if separator.encode() in head}
    if not any(_usual_width(rows)[0] > 1 for rows in tables.values()):
        tables = {separator: tables.get(separator) or _split(lines, separator) for separator in candidates}
    if len(tables) == 1:
        return tables.popitem()
    return max(tables.items(), key=lambda item: _merit(item[1], wanted))


def _split(lines: list[bytes], separator: str) -> list[_Row]:
    """The first rows that are not blank, each with its place in the file."""
    start = stop = len(codecs.BOM_UTF8) if lines and lines[0].startswith(codecs.BOM_UTF8) else 0

    def decode(numbered: tuple[int, bytes]) -> str:
        nonlocal stop
        line = numbered[1] if numbered[0] else numbered[1].removeprefix(codecs.BOM_UTF8)
        stop += len(line) + 1
        return line.decode(errors="replace").replace("\r", "") + "\n"

    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_BYTES))
    rows = []
    for cells in csv.reader(map(decode, enumerate(lines)), delimiter=separator, skipinitialspace=separator != " "):
        if any(map(str.strip, cells)):
            rows.append(_Row(cells, start, stop))
        if len(rows) == _ROWS_EXAMINED:
            break
        start = stop
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """The commonest number of cells, and how many rows have it."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts.items(), key=lambda item: item[::-1], default=(0, 0))


def _merit(rows: list[_Row], wanted: set[str]) -> tuple[bool, bool, float]:
    width, count = _usual_width(rows)
    named = any(len(row.cells) > 1 and not wanted.isdisjoint(map(fold, row.cells)) for row in islice(rows, 30))
    return named, width > 1, round(count / max(len(rows), 1), 1)


def _count_titles(rows: list[_Row]) -> int:
    """Leading rows that are narrower than the table and hold one piece of text."""
    width, _ = _usual_width(rows)
    for number, row in enumerate(rows):
        if len(row.cells) >= width or sum(bool(cell.strip()) for cell in row.cells) > 1:
            return number
    return 0


def _find_header(rows: list[_Row], wanted: set[str]) -> int:
    width, _ = _usual_width(rows)

    def merit(number: int) -> tuple[int, bool]:
        cells = rows[number].cells
        return len(wanted.intersection(map(fold, cells))), len(cells) == width

    # A full row is no title, so the header cannot come after one, whatever words the data holds.
    full = (n for n, row in enumerate(rows) if len(row.cells) == width < 2 * sum(map(bool, map(str.strip, row.cells))))
    best = max(range(next(full, len(rows) - 1) + 1), key=merit)
    return best if merit(best)[0] else _count_titles(rows)


def _thousands(rows: list[_Row], separator: str, file: str, settings: DataSettings, usual: str) -> str:
    if settings.decimal:
        return settings.decimal.translate(_SWAP_MARKS)
    text = "\n".join(["\n".join(row.cells) for row in rows])
    if separator == "," and "," not in text and not _TWO_POINTS.search(text):  # nothing speaks for a decimal comma
        return ","
    cells = {cell.strip(_ORNAMENTS) for row in rows for cell in row.cells if "," in cell or "." in cell}
    comma = any(map(_COMMA_DECIMAL.fullmatch, cells))
    point = any(_COMMA_DECIMAL.fullmatch(cell.translate(_SWAP_MARKS)) for cell in cells if cell.count(".") < 3)
    if comma != point:
        return "." if comma else ","
    if comma:
        return ""
    if separator == ",":
        return ","
    if mark := _mark_among_integers(rows) or usual:
        return mark
    if unclear := min(filter(_EITHER.fullmatch, cells), default=None):
        raise InputError(f"{file}: the comma in {unclear} may mark decimals or thousands: set decimal to ',' or '.'")
    return ""


def _mark_among_integers(rows: list[_Row]) -> str:
    """In a column like 87, 1.018, 520, 2.340 only values from a thousand up have a mark, so it groups digits."""
    for column in zip(*(row.cells for row in rows), strict=False):
        cells = {cell.strip(_ORNAMENTS) for cell in column}
        for mark in ".,":
            marked = [cell for cell in cells if mark in cell and _EITHER.fullmatch(cell.replace(mark, ","))]
            if marked and sum(len(cell) == 3 and cell.isdigit() for cell in cells) >= 3:
                return mark
    return ""
