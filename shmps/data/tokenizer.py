"""Finds the cells of delimited text, 64 bytes at a time.

A quote opens a quoted cell only as the cell's first character after spaces. Elsewhere it is text, as in `5" nail`.
"""

import numpy as np

from shmps.kernels import I64, U8, U32, address, helper, kernel, match_bytes, popcount, trailing_zeros

WRONG_WIDTH, STRAY_QUOTE = 1, 2
QUOTE, SPACE = 34, 32
_ONE = np.uint64(1)
_NONE = np.uint64(0)


@kernel
def split_cells(
    text: U8,
    length: int,
    separator: int,
    newline: int,
    columns: int,
    keep_empty: int,
    bounds: U32,
    firsts: U32,
    report: I64,
) -> int:
    """Fill `bounds` with where each cell starts, and `firsts` with the first cell of each row that is not blank.

    `report` gets the number of rows, the offset after the last whole row, and the number of cells in a wrong row.
    """
    cells = rows = first = status = 0
    opened, closed = -1, -2  # the quote that opened the current cell or -1, and the last one that closed a cell
    broken = -1  # the first closing quote that cannot be one
    bounds[0] = 0
    for block in range(0, length, 64):
        valid = ~_NONE if block + 64 <= length else (_ONE << np.uint64(length - block)) - _ONE
        at = address(text) + block
        breaks = match_bytes(at, newline) & valid
        ends = match_bytes(at, separator) & valid | breaks
        quotes = match_bytes(at, QUOTE) & valid
        if quotes or opened >= 0:
            inside = ~_NONE if opened >= 0 else _NONE
            while quotes:
                bit = np.int64(trailing_zeros(quotes))
                quotes &= quotes - _ONE
                place = block + bit
                if opened >= 0:
                    if broken < 0 and _swallows_rows(text, length, opened, place, separator, newline):
                        broken = place
                    opened, closed = -1, place
                elif place == closed + 1 or _starts_cell(text, place, separator, newline):
                    opened = place
                else:
                    continue
                inside ^= ~_NONE << np.uint64(bit)
            ends &= ~inside
            breaks &= ~inside
        before, rest = cells, ends
        cells += np.int64(popcount(ends))
        for group in range(before + 1, cells + 1, 12):  # a fixed count is predictable; the excess is overwritten
            for step in range(12):
                bounds[np.uint64(group + step)] = block + 1 + np.int64(trailing_zeros(rest))
                rest &= rest - _ONE
        while breaks and not status:
            after = before + np.int64(popcount(ends & (breaks ^ (breaks - _ONE))))
            breaks &= breaks - _ONE
            start, stop, width = np.int64(bounds[first]), np.int64(bounds[after]), after - first
            if 0 <= broken < stop:
                status = STRAY_QUOTE
            elif not _is_blank(text, start, stop, separator, QUOTE) or (
                keep_empty and width == columns and (width > 1 or text[start] == QUOTE)
            ):
                if width < columns or (
                    width > columns and not _is_blank(text, np.int64(bounds[first + columns]), stop, separator, -1)
                ):
                    status, report[2] = WRONG_WIDTH, width
                firsts[rows] = first
                rows += 1
            if not status:
                first = after
        if status:
            break
    report[0], report[1] = rows, bounds[first]
    return status


@helper
def _starts_cell(text: U8, place: int, separator: int, newline: int) -> bool:
    while place > 0 and text[place - 1] == SPACE and separator != SPACE:
        place -= 1
    return bool(place == 0 or text[place - 1] == separator or text[place - 1] == newline)


@helper
def _swallows_rows(text: U8, length: int, opened: int, place: int, separator: int, newline: int) -> bool:
    """Text after a closing quote is tolerated within a line. Across lines, two stray quotes have met."""
    following = text[place + 1]
    if place + 1 == length or following <= SPACE or (following == separator) | (following == QUOTE):
        return False
    while opened < place and text[opened] != newline:
        opened += 1
    return opened < place


@helper
def _is_blank(text: U8, start: int, stop: int, separator: int, quote: int) -> bool:
    while start < stop and (text[start] <= SPACE or text[start] == separator or text[start] == quote):
        start += 1
    return start == stop
