"""Finds the cells of delimited text, 64 bytes at a time.

A quote opens a quoted cell only as the cell's first character after spaces. Elsewhere it is text, as in `5" nail`.
"""

from typing import Any

import numpy as np

from shmps.kernels import I64, U8, U32, address, helper, kernel, match_bytes, popcount, trailing_zeros

WRONG_WIDTH, STRAY_QUOTE = 1, 2
MARKED = 1 << 31
QUOTE, SPACE, RETURN = b'" \r'
signed: Any = np.int64  # in a kernel that is what int means, which the type checker cannot know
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
    If report[3] is set, a row of the wrong width is no error, and has MARKED added to its first cell.
    """
    cells = rows = first = status = 0
    opened, closed = -1, -2  # the quote that opened the current cell or -1, and the last one that closed a cell
    broken = -1  # the first closing quote that cannot be one
    bounds[0] = report[2] = 0
    for block in range(0, length, 64):
        valid = ~_NONE if block + 64 <= length else (_ONE << np.uint64(length - block)) - _ONE
        at = address(text) + block
        breaks = match_bytes(at, newline) & valid
        ends = match_bytes(at, separator) & valid | breaks
        quotes = match_bytes(at, QUOTE) & valid
        if quotes or opened >= 0:
            inside = ~_NONE if opened >= 0 else _NONE
            alternating = inside ^ _running_parity(quotes)
            if block and _are_regular(at, quotes, alternating, separator, newline):
                inside = alternating
                if quotes:
                    place = block + _highest_bit(quotes)
                    opened, closed = (place, closed) if inside >> np.uint64(63) else (-1, place)
                quotes = _NONE
            while quotes:
                bit = trailing_zeros(quotes)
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
        cells += popcount(ends)
        for group in range(before + 1, cells + 1, 12):  # a fixed count is predictable; the excess is overwritten
            for step in range(12):
                bounds[np.uint64(group + step)] = block + 1 + trailing_zeros(rest)
                rest &= rest - _ONE
        while breaks and not status:
            after = before + popcount(ends & (breaks ^ (breaks - _ONE)))
            breaks &= breaks - _ONE
            start, stop, width = signed(bounds[first]), signed(bounds[after]), after - first
            if 0 <= broken < stop:
                status = STRAY_QUOTE
            elif not _is_blank(text, start, stop, separator, QUOTE) or (
                keep_empty and width == columns and (width > 1 or text[start] == QUOTE)
            ):
                firsts[rows] = first
                if width < columns or (
                    width > columns and not _is_blank(text, signed(bounds[first + columns]), stop, separator, -1)
                ):
                    status, report[2] = 0 if report[3] else WRONG_WIDTH, report[2] or width
                    firsts[rows] = first + MARKED
                rows += 1
            if not status:
                first = after
        if status:
            break
    report[0], report[1] = rows, bounds[first]
    return status


@helper
def _running_parity(bits: np.uint64) -> np.uint64:
    """Bit i is set if an odd number of the bits up to i are."""
    for power in range(6):
        bits ^= bits << np.uint64(1 << power)
    return bits


@helper
def _highest_bit(bits: np.uint64) -> int:
    for power in range(6):
        bits |= bits >> np.uint64(1 << power)
    return int(popcount(bits)) - 1


@helper
def _are_regular(at: int, quotes: np.uint64, inside: np.uint64, separator: int, newline: int) -> bool:
    """Whether the quotes simply alternate: each that would open a cell starts one, and each other ends one."""
    starts = match_bytes(at - 1, separator) | match_bytes(at - 1, newline)
    stops = match_bytes(at + 1, separator) | match_bytes(at + 1, newline) | match_bytes(at + 1, RETURN)
    return not quotes & (inside & ~starts | ~inside & ~stops)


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
