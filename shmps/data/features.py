"""Cells to 64-bit feature ids. Saved models depend on every bit of this: a change needs a new schema version.

An id is mix(code ^ salt), where the salt is a hash of the column's name, and the code is
- 0 for a missing value,
- the bytes themselves for up to eight bytes of text, and a hash of longer text,
- a tag and a number for a bin or a knot. The tag is not valid UTF-8, so no text has that code.
"""

import math

import numpy as np

from shmps.data.numerals import (
    COMMA,
    LARGEST_EXACT,
    POINT,
    ZERO,
    low_bytes,
    parse_number,
    parse_short_integer,
    strip_ornaments,
    write_integer,
)
from shmps.data.tokenizer import QUOTE, RETURN, SPACE, signed
from shmps.kernels import F64, I64, U8, U32, F32x2, F64x2, U64x2, address, helper, kernel, load_u64, trailing_zeros

BINS, CURVE, EXTENDED_CURVE, SCALED = 0, 1, 2, 3
NOT_A_NUMBER = 2**32
KNOTS_AT_ONCE = 8

_FARTHEST = 10.0  # how many of its own lengths a curve is extended
_MOST_DEVIATIONS = 5.0
_KNOT_TAG = np.uint64(0xFF << 56)
_NUMBER_TAG = np.uint64(0xFE << 56)
_ZEROS = np.uint64(0x3030303030303030)
_HIGH_BITS = np.uint64(0x8080808080808080)
_LOWER_CASE = np.uint64(0x2020202020202020)
_NA, _N_A, _NAN, _NULL, _SQL_NULL, _TRUE, _FALSE = (
    np.uint64(int.from_bytes(word, "little")) for word in (b"na", b"n/a", b"nan", b"null", b"\\N", b"true", b"false")
)
_SPECIAL_INITIALS = np.uint64(sum(1 << (letter & 31) for letter in b"ntf\\"))


@helper
def mix(code: np.uint64) -> np.uint64:
    """One-to-one, so that short values of one column never collide."""
    code *= np.uint64(0x9E3779B97F4A7C15)
    code = (code ^ (code >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    return code ^ (code >> np.uint64(32))


@kernel
def read_values(
    text: U8,
    bounds: U32,
    firsts: U32,
    plan: U64x2,
    thousands: int,
    keys: U64x2,
    numbers: F64x2,
    scratch: U8,
    words: U64x2,
) -> None:
    """Give each cell its id as a category, and those of numeric columns their number, or NaN.

    A line of `plan` is: position in the file, slot in `keys`, salt, line of `numbers` or NOT_A_NUMBER.
    It takes 64 rows of a column at a time: first every cell as if short and plain, in loops that vectorize over
    `words` (2 x 64), then the few that are not.
    """
    for block in range(0, len(keys), 64):
        rows = min(len(keys) - block, 64)
        for line in range(len(plan)):
            position, slot, salt, target = plan[line, 0], plan[line, 1], plan[line, 2], plan[line, 3]
            numeric, unusual = target != NOT_A_NUMBER, np.uint64(0)
            start, length = _span(bounds, firsts[block] + position)
            wrapped = length > 0 and min(text[start], text[start + length - 1]) <= QUOTE  # then the others will be too
            for step in range(rows):
                start, length = _span(bounds, firsts[np.uint64(block + step)] + position)
                if wrapped:
                    start, length = _unwrap(text, start, length)
                words[0, step], words[1, step] = load_u64(address(text) + start), length
            if numeric:
                for step in range(rows):
                    number, plain = parse_short_integer(words[0, step], words[1, step])
                    numbers[target, np.uint64(block + step)] = number
                    unusual |= np.uint64(not plain) << np.uint64(step)
            for step in range(rows):
                code, plain = _read_short_word(words[0, step], words[1, step])
                words[0, step] = mix(code ^ salt)
                unusual |= np.uint64(not plain) << np.uint64(step)
            for step in range(rows):
                keys[np.uint64(block + step), slot] = words[0, step]
            while unusual:
                row = np.uint64(block + trailing_zeros(unusual))
                unusual &= unusual - np.uint64(1)
                start, length = _span(bounds, firsts[row] + position)
                code, number = read_cell(text, start, start + length, thousands, numeric, scratch)
                keys[row, slot] = mix(code ^ salt)
                if numeric:
                    numbers[target, row] = number


@helper
def _span(bounds: U32, cell: np.uint64) -> tuple[int, int]:
    start = signed(bounds[cell])
    return start, signed(bounds[cell + np.uint64(1)]) - 1 - start


@helper
def _unwrap(text: U8, start: int, length: int) -> tuple[int, int]:
    """Take off a leading space, a carriage return and a pair of quotes, where there are any."""
    space = (text[np.uint64(start)] == SPACE) & (length > 0)
    start, length = start + space, length - space
    length -= (text[np.uint64(start + max(length - 1, 0))] == RETURN) & (length > 0)
    last = start + max(length - 1, 0)
    quoted = (text[np.uint64(start)] == QUOTE) & (text[np.uint64(last)] == QUOTE) & (length > 1)
    return start + quoted, length - 2 * quoted


@helper
def _read_short_word(word: np.uint64, length: np.uint64) -> tuple[np.uint64, bool]:
    """The code of a cell, and whether that is right: it is short, has no marks, and is no word like `NA` or `True`."""
    mask = low_bytes(length)
    code = word & mask
    special = (_SPECIAL_INITIALS >> (code & np.uint64(31))) & np.uint64(length < np.uint64(6))
    return code, (_has_marks(code, mask) | special | np.uint64(length > np.uint64(8))) == np.uint64(0)


@helper
def _has_marks(word: np.uint64, mask: np.uint64) -> np.uint64:
    """Not 0 if a byte is below '0', as spaces, quotes, signs and decimal marks are."""
    return (word - _ZEROS) & ~word & _HIGH_BITS & mask


@helper
def read_cell(text: U8, start: int, stop: int, thousands: int, numeric: bool, scratch: U8) -> tuple[np.uint64, float]:
    """The code and the number of any cell. All spellings of a number that have marks in them share a code."""
    start, stop = _trim(text, start, stop)
    if stop - start > 1 and text[start] == QUOTE and text[stop - 1] == QUOTE:
        start, stop = _trim(text, start + 1, stop - 1)
    code, marks = _hash(text, start, stop)
    number = math.nan
    if marks or numeric:
        number = parse_number(text, start, stop, thousands)
    if numeric and math.isnan(number):
        number = parse_number(scratch, 0, strip_ornaments(text, start, stop, scratch), thousands)
    length = stop - start
    if marks and not abs(number) < LARGEST_EXACT:
        length = _write_plainly(text, start, stop, not math.isnan(number), scratch)
    elif marks and (numeric or number != math.floor(number)):
        return _number_code(number), number
    elif marks:
        length = write_integer(signed(number), scratch)
    if marks:
        code = _hash(scratch, 0, length)[0]
    return _unify_words(code, length), number


@helper
def _trim(text: U8, start: int, stop: int) -> tuple[int, int]:
    while start < stop and text[np.uint64(start)] <= SPACE:
        start += 1
    while start < stop and text[np.uint64(stop - 1)] <= SPACE:
        stop -= 1
    return start, stop


@helper
def _hash(text: U8, start: int, stop: int) -> tuple[np.uint64, np.uint64]:
    """The text's code, and whether it has marks."""
    code = marks = np.uint64(0)
    for at in range(start, stop, 8):
        mask = low_bytes(np.uint64(stop - at))
        word = load_u64(address(text) + at) & mask
        marks |= _has_marks(word, mask)
        code = mix(code) ^ word
    return code, marks


@helper
def _write_plainly(text: U8, start: int, stop: int, is_number: bool, scratch: U8) -> int:
    """Copy without what depends on the export: doubled quotes, carriage returns, and `.0` after a long id."""
    if is_number and text[stop - 1] == ZERO and (text[stop - 2] == POINT) | (text[stop - 2] == COMMA):
        stop -= 2
    length, previous = 0, 0
    for at in range(start, stop):
        byte = signed(text[np.uint64(at)])
        scratch[np.uint64(length)] = byte
        length += (byte != RETURN) & ((byte != QUOTE) | (previous != QUOTE))
        previous = byte
    return length


@helper
def _unify_words(code: np.uint64, length: int) -> np.uint64:
    """One code for the usual words for a missing value, and one each for true and false in any letter case."""
    lower = code | (_LOWER_CASE & low_bytes(np.uint64(length)))
    if (lower == _NA) | (lower == _N_A) | (lower == _NAN) | (lower == _NULL) | (code == _SQL_NULL):
        return np.uint64(0)
    return lower if (lower == _TRUE) | (lower == _FALSE) else code


@helper
def _number_code(number: float) -> np.uint64:
    return mix(np.float64(number + 0.0).view(np.uint64)) | _NUMBER_TAG  # adding zero makes -0 into 0


@kernel
def place_numbers(numbers: F64x2, plan: U64x2, knots: F64, keys: U64x2, values: F32x2, below: I64) -> None:
    """Replace the ids of numeric cells by those of their bins or knots. A word keeps its id, in the first slot.

    Line c of `plan` is for line c of `numbers`: first slot, salt, shape, has codes, first knot, number of knots.
    Each column's knots are followed by at least KNOTS_AT_ONCE infinities. `below` is scratch, one for each row.
    """
    for column in range(len(plan)):
        slot, salt, shape, codes = plan[column, 0], plan[column, 1], plan[column, 2], plan[column, 3]
        first, count = signed(plan[column, 4]), signed(plan[column, 5])
        if shape == SCALED:
            _scale(numbers, column, knots[first], knots[first + 1], mix(_KNOT_TAG ^ salt), slot, keys, values)
            continue
        second = slot + np.uint64(1)
        _count_below(knots, first, count, numbers, column, len(keys), below)
        for row in range(len(keys)):
            number, word = numbers[column, row], keys[row, slot]
            keep = np.uint64(-signed(number != number))  # a mask, since missing values cannot be predicted
            low = below[row]
            if shape != BINS:
                low, high, share = _between(knots, first, count, low, number, shape == EXTENDED_CURVE)
                keys[row, second] = word & keep | mix(np.uint64(high) ^ _KNOT_TAG ^ salt) & ~keep
                values[row, slot], values[row, second] = 1 - share, share
            keys[row, slot] = word & keep | mix(np.uint64(low) ^ _KNOT_TAG ^ salt) & ~keep
            if codes:
                code = _number_code(number) if abs(number) < LARGEST_EXACT else word
                keys[row, second + np.uint64(shape != BINS)] = mix(code ^ ~salt)


@helper
def _scale(
    numbers: F64x2, column: int, mean: float, scale: float, key: np.uint64, slot: np.uint64, keys: U64x2, values: F32x2
) -> None:
    for row in range(len(keys)):
        number = numbers[column, row]
        if number == number:
            keys[row, slot] = key
            values[row, slot] = min(max((number - mean) / scale, -_MOST_DEVIATIONS), _MOST_DEVIATIONS)
        else:
            values[row, slot] = 1


@helper
def _count_below(knots: F64, first: int, count: int, numbers: F64x2, column: int, rows: int, below: I64) -> None:
    """How many knots are at most each number. Comparing with all of them vectorizes, and so beats a search."""
    for group in range(first, first + count + 1, KNOTS_AT_ONCE):
        for row in range(rows):
            total = below[np.uint64(row)] if group > first else 0
            for step in range(KNOTS_AT_ONCE):
                total += knots[np.uint64(group + step)] <= numbers[np.uint64(column), np.uint64(row)]
            below[np.uint64(row)] = total


@helper
def _between(knots: F64, first: int, count: int, below: int, number: float, extend: bool) -> tuple[int, int, float]:
    """Two knots and the second one's share. Past either end, an extended curve follows the line through both ends."""
    low = min(max(below - 1, 0), count - 2)
    high, reach = low + 1, 0.0
    if extend and (number < knots[first] or number > knots[first + count - 1]):
        low, high, reach = 0, count - 1, _FARTHEST
    left, right = knots[np.uint64(first + low)], knots[np.uint64(first + high)]
    share = (number - left) / (right - left)
    return low, high, min(max(share, -reach), 1 + reach) if share == share else 0.0
